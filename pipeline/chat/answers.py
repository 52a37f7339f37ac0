"""Find the assistant's answers in a rendered conversation: their content and their end, without the role's header.

A template's generation tags are obeyed. Without them, the answers are found from its loop over the
messages, and that is trusted only as far as it works on probe conversations.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from pipeline.chat.conversations import Conversation
from pipeline.chat.messages import ASSISTANT, Arguments, BadConversationError, Message
from pipeline.chat.probes import ANSWERS, ARGUMENT, PLAIN, QUESTIONS, RESULT, TOOLS, WITH_CALL
from pipeline.chat.sandbox import Rendered, Template, TextSpan
from pipeline.errors import TokenizerError

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
UNCERTAIN_REMEDY = (
    "Copy the template, put {% generation %} and {% endgeneration %} around what the assistant writes, and give it as "
    "chat.template=FILE. Or train on every token with chat.train_on=all."
)
_NEXT_MARKER = re.compile(rf"\s*(?:{MARKER.pattern})")
_OPEN_MARKER = re.compile(r"(<[^<>]*|\[[^\[\]]*)\Z")


def _common_start(texts: list[str]) -> str:
    """Cut back so that it does not end inside a marker."""
    first = min(texts)
    last = max(texts)
    same = next((place for place, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return _OPEN_MARKER.sub("", first[:same])


def _first_probe(template: Template, variables: dict[str, Any]) -> tuple[Rendered, list[Any] | None]:
    """Some templates are for conversations with tools alone, and some read content only as a list of parts."""
    errors = []
    for wants_parts, tools in product((False, True), (None, TOOLS)):
        template.wants_parts = wants_parts
        try:
            return template.render(PLAIN, tools, variables), tools
        except BadConversationError as error:
            errors.append(error)
    raise TokenizerError(
        f"The chat template {template.name} cannot render a plain conversation: {errors[0]}.",
        "Give what it needs as chat.variables.NAME, or give another template as chat.template=FILE.",
    )


@dataclass(frozen=True)
class _CallForm:
    """How a template wants a message with calls: their arguments as a JSON string or not, and what for no content."""

    as_string: bool = False
    no_content: str | None = ""

    def of(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = list(map(_with_string, message["tool_calls"])) if self.as_string else message["tool_calls"]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


def _with_string(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments.as_given if isinstance(arguments, Arguments) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


class AnswerFinder:
    """`variables` are those of a record that may change how the template lays out a turn."""

    def __init__(self, template: Template, variables: dict[str, Any]) -> None:
        self.template = template
        self._variables = variables
        self.probe, self.tools = _first_probe(template, variables)
        passes = [self.probe.text[start:end] for index, start, end in self.probe.passes if index % 2]
        self._header = _common_start([self._generation_prompt(), *passes])
        # Some templates let the next turn's marker end an answer.
        self._needs_next = bool(passes) and passes[0].rstrip().endswith(ANSWERS[0])
        self._form, self.with_call = self._probe_calls()
        self._result_end = self._end_of_results()
        self._around_result = self._marks_of_a_result()

    def _generation_prompt(self) -> str:
        with suppress(BadConversationError):
            bare, prompted = (
                self.template.render(PLAIN[:3], self.tools, self._variables | {"add_generation_prompt": on}).text
                for on in (False, True)
            )
            return prompted[len(_common_start([bare, prompted])) :]
        return ""

    def _probe_calls(self) -> tuple[_CallForm, Rendered | None]:
        """The first form that gives the call, not as Python writes values, and with no empty turn beside it."""
        found = {}
        for form in (_CallForm(*choice) for choice in product((False, True), ("", None))):
            with suppress(BadConversationError):
                found[form] = self.template.render(list(map(form.of, WITH_CALL)), TOOLS, self._variables)

        def faults(form: _CallForm) -> tuple[int, ...]:
            text = found[form].text
            is_python = "None" in text or f"'{ARGUMENT}'" in text
            return ARGUMENT not in text, is_python, form.as_string, len(MARKER.findall(text))

        best = min(found, key=faults, default=_CallForm())
        return best, found.get(best)

    def _pass_with_call(self, message: int) -> str:
        probe = self.with_call
        return "".join(probe.text[start:end] for index, start, end in probe.passes if index == message) if probe else ""

    def _end_of_results(self) -> str:
        """The marker that closes the tools' results, if the next answer's pass writes it."""
        opening = _NEXT_MARKER.match(self._pass_with_call(3))
        return opening[0] if opening and opening[0].strip() not in self.probe.text else ""

    def _marks_of_a_result(self) -> tuple[str, str] | None:
        """The pair of markers around a tool's result, if the call's pass writes it."""
        before, found, after = self._pass_with_call(1).partition(ARGUMENT)[2].partition(RESULT)
        for opener, closer in product(MARKER.findall(before), MARKER.findall(after)):
            if found and opener != closer and re.findall(r"\w+", opener) == re.findall(r"\w+", closer):
                return opener, closer
        return None

    def render(self, talk: Conversation) -> Rendered:
        """As `transformers` does. Only where that leaves the last answer without an end is one added."""
        rendered = self.template.render(list(map(self._form.of, talk.messages)), talk.tools, talk.variables)
        last = talk.messages[-1]
        if not self._needs_next or last["role"] != ASSISTANT or self.template.has_tags:
            return rendered
        probe = self.with_call if "tool_calls" in last and self.with_call else self.probe
        marker = next((_NEXT_MARKER.match(probe.text, end) for index, _, end in probe.passes if index == 1), None)
        is_open = marker and rendered.passes and not rendered.text[rendered.passes[-1][2] :].strip()
        return replace(rendered, text=rendered.text + marker[0]) if marker and is_open else rendered

    def spans(self, rendered: Rendered, messages: list[Message], answers: Collection[int]) -> list[TextSpan]:
        """The text of these answers."""
        if self.template.has_tags:
            return list(_tagged(rendered, messages, answers))
        spans = (self._span(rendered.text, start, end) for index, start, end in rendered.passes if index in answers)
        if self._around_result:
            spans = (piece for span in spans for piece in _outside(rendered.text, span, *self._around_result))
        return [span for span in spans if span[1] > span[0]]

    def _span(self, text: str, start: int, end: int) -> TextSpan:
        start += len(self._result_end) * text.startswith(self._result_end, start)
        written = text[start:end]
        header = self._header if written.startswith(self._header) else _common_start([self._header, written])
        marker = _NEXT_MARKER.match(text, end) if self._needs_next else None
        return start + len(header), marker.end() if marker else start + len(written.rstrip())

    @cached_property
    def probe_answers(self) -> list[str]:
        return [self.probe.text[start:end] for start, end in self.spans(self.probe, PLAIN, (1, 3))]

    @cached_property
    def call_answers(self) -> list[str]:
        probe = self.with_call
        return [probe.text[start:end] for start, end in self.spans(probe, WITH_CALL, (1, 3))] if probe else []

    @cached_property
    def doubt(self) -> str | None:
        """Why the answers of a plain conversation cannot be found with certainty, if they cannot."""
        trained = "".join(self.probe_answers)
        if not all(answer in trained for answer in ANSWERS if answer in self.probe.text) or ANSWERS[1] not in trained:
            return "it does not write the answers in a loop over the messages"
        is_leaking = not self.template.has_tags and any(question in trained for question in QUESTIONS)
        return "it writes the user's words along with an answer" if is_leaking else None

    @cached_property
    def _doubt_with_tools(self) -> str | None:
        if self.with_call is None or self.template.has_tags:
            return None
        answers = self.call_answers
        if not answers or ANSWERS[1] not in answers[-1] or any(RESULT in answer for answer in answers):
            return "it writes a tool's result along with an answer"
        # What leads up to the answer after a result may be less than in a plain turn, and no more.
        plain = "".join(self.probe_answers)
        lead = answers[-1].partition(ANSWERS[1])[0]
        usual = set(MARKER.findall(plain))
        if not usual.issuperset(MARKER.findall(lead)) or MARKER.sub("", lead).strip() not in plain:
            return "it writes the end of a tool's result along with an answer"
        if ARGUMENT in self.with_call.text and (
            ARGUMENT not in answers[0] or (usual and not MARKER.search(answers[0].rpartition(ARGUMENT)[2]))
        ):
            return "it does not end a tool call"
        return None

    def require_certainty(self, talk: Conversation) -> None:
        doubt = self.doubt
        where = ""
        if doubt is None and any(message["role"] == "tool" or "tool_calls" in message for message in talk.messages):
            doubt = self._doubt_with_tools
            where = " in a conversation with tools"
        if doubt:
            raise TokenizerError(
                f"With the chat template {self.template.name}, the assistant's tokens{where} "
                f"cannot be told for certain: {doubt}.",
                UNCERTAIN_REMEDY,
            )
        for marker in self._around_result or ():
            if marker in str(talk.messages):
                raise BadConversationError(f"a message holds {marker}, by which the tools' results are found")


def _tagged(rendered: Rendered, messages: list[Message], answers: Collection[int]) -> Iterator[TextSpan]:
    """A generation block belongs to the last pass that starts before it. Without passes, blocks count answers."""
    untrained = {place for place, message in enumerate(messages) if message["role"] == ASSISTANT} - set(answers)
    if rendered.passes or not untrained:
        starts = [start for _, start, _ in rendered.passes]
        indexes = [-1, *(index for index, _, _ in rendered.passes)]
        owners = [indexes[bisect_right(starts, start)] for start, _ in rendered.blocks]
    elif len(owners := sorted([*untrained, *answers])) != len(rendered.blocks):
        raise BadConversationError("only some answers are trained on, and the template does not tell them apart")
    return (block for block, owner in zip(rendered.blocks, owners, strict=True) if owner not in untrained)


def _outside(text: str, span: TextSpan, opener: str, closer: str) -> Iterator[TextSpan]:
    """Without the results. The first one's opener stays, since the model stops with it."""
    start, end = span
    results = re.compile(f"(?:{re.escape(opener)}.*?{re.escape(closer)})+", re.DOTALL)
    for found in results.finditer(text, start, end):
        yield start, found.start() + len(opener)
        start = found.end()
    yield start, end
