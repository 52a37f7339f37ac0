"""Find the assistant's answers in a rendered conversation: their content and their end, without the role's header.

A template's generation tags are obeyed. Without them, the answers are found from its loop over the
messages, and that is trusted only as far as it works on probe conversations.
"""

import re
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

from pipeline.chat.conversations import ASSISTANT, BadConversationError, Conversation, Message
from pipeline.chat.probes import ANSWERS, ARGUMENT, PLAIN, QUESTIONS, RESULT, TOOLS, WITH_CALL, WITH_CALL_AS_STRING
from pipeline.chat.sandbox import Rendered, Template, TextSpan
from pipeline.errors import TokenizerError

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_NEXT_MARKER = re.compile(rf"\s*(?:{MARKER.pattern})")
_OPEN_MARKER = re.compile(r"(<[^<>]*|\[[^\[\]]*)\Z")


def _common_start(texts: list[str]) -> str:
    """Cut back so that it does not end inside a marker."""
    first = min(texts)
    last = max(texts)
    same = next((place for place, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return _OPEN_MARKER.sub("", first[:same])


def _first_probe(template: Template) -> tuple[Rendered, list[Any] | None]:
    """Some templates are for conversations with tools alone, and some read content only as a list of parts."""
    errors = []
    for wants_parts, tools in product((False, True), (None, TOOLS)):
        template.wants_parts = wants_parts
        try:
            return template.render(PLAIN, tools), tools
        except BadConversationError as error:
            errors.append(error)
    raise TokenizerError(
        f"The chat template {template.name} cannot render a plain conversation: {errors[0]}.",
        "Give what it needs as chat.variables.NAME, or give another template as chat.template=FILE.",
    )


class AnswerFinder:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.probe, self._tools = _first_probe(template)
        passes = [self.probe.text[start:end] for index, start, end in self.probe.passes if index % 2]
        self._header = _common_start([self._generation_prompt(), *passes])
        # Some templates let the next turn's marker end an answer.
        self._needs_next = bool(passes) and passes[0].rstrip().endswith(ANSWERS[0])

    def _generation_prompt(self) -> str:
        with suppress(BadConversationError):
            bare, prompted = (
                self.template.render(PLAIN[:3], self._tools, add_generation_prompt=on).text for on in (False, True)
            )
            return prompted[len(_common_start([bare, prompted])) :]
        return ""

    def answers(self, rendered: Rendered, messages: list[Message]) -> list[tuple[int, int, int]]:
        """Each answer's message, start and end. The message is -1 for a generation block outside every pass."""
        if self.template.has_tags:
            passes = iter(rendered.passes)
            found = []
            index = -1
            first = 0
            last = 0
            for start, end in rendered.blocks:
                while last <= start:
                    index, first, last = next(passes, (-1, 0, len(rendered.text) + 1))
                found.append((index if first <= start else -1, start, end))
            return found
        spans = (
            (index, *self._span(rendered.text, start, end))
            for index, start, end in rendered.passes
            if messages[index]["role"] == ASSISTANT
        )
        return [span for span in spans if span[2] > span[1]]

    def _span(self, text: str, start: int, end: int) -> TextSpan:
        written = text[start:end]
        header = self._header if written.startswith(self._header) else _common_start([self._header, written])
        marker = _NEXT_MARKER.match(text, end) if self._needs_next else None
        return start + len(header), marker.end() if marker else start + len(written.rstrip())

    @cached_property
    def probe_answers(self) -> list[str]:
        return [self.probe.text[start:end] for _, start, end in self.answers(self.probe, PLAIN)]

    @cached_property
    def doubt(self) -> str | None:
        """Why the answers of a plain conversation cannot be found with certainty, if they cannot."""
        trained = "".join(self.probe_answers)
        if not all(answer in trained for answer in ANSWERS if answer in self.probe.text) or ANSWERS[1] not in trained:
            return "it does not write the answers in a loop over the messages"
        is_leaking = not self.template.has_tags and any(question in trained for question in QUESTIONS)
        return "it writes the user's words along with an answer" if is_leaking else None

    @cached_property
    def _with_tools(self) -> Rendered | None:
        for messages in (WITH_CALL, WITH_CALL_AS_STRING):
            with suppress(BadConversationError):
                return self.template.render(messages, TOOLS)
        return None

    @cached_property
    def drops_tool_calls(self) -> bool:
        return self._with_tools is not None and ARGUMENT not in self._with_tools.text

    @cached_property
    def _doubt_with_tools(self) -> str | None:
        if self._with_tools is None or self.template.has_tags:
            return None
        answers = [self._with_tools.text[start:end] for _, start, end in self.answers(self._with_tools, WITH_CALL)]
        if not answers or ANSWERS[1] not in answers[-1] or any(RESULT in answer for answer in answers):
            return "it writes a tool's result along with an answer"
        # What leads up to the answer after a result may be less than in a plain turn, and no more.
        plain = "".join(self.probe_answers)
        lead = answers[-1].partition(ANSWERS[1])[0]
        usual = set(MARKER.findall(plain))
        if not usual.issuperset(MARKER.findall(lead)) or MARKER.sub("", lead).strip() not in plain:
            return "it writes the end of a tool's result along with an answer"
        if not self.drops_tool_calls and (
            ARGUMENT not in answers[0] or (usual and not MARKER.search(answers[0].rpartition(ARGUMENT)[2]))
        ):
            return "it does not end a tool call"
        return None

    def require_certainty(self, conversation: Conversation) -> None:
        doubt = self.doubt
        where = ""
        if doubt is None and any(
            message["role"] == "tool" or "tool_calls" in message for message in conversation.messages
        ):
            doubt = self._doubt_with_tools
            where = " in a conversation with tools"
        if doubt:
            raise TokenizerError(
                f"With the chat template {self.template.name}, the assistant's tokens{where} "
                f"cannot be told for certain: {doubt}.",
                UNCERTAIN_REMEDY,
            )


UNCERTAIN_REMEDY = (
    "Copy the template, put {% generation %} and {% endgeneration %} around what the assistant writes, and give it as "
    "chat.template=FILE. Or train on every token with chat.train_on=all."
)
