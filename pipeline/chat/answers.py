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
from pipeline.chat.sandbox import Rendered, Span, Template
from pipeline.errors import TokenizerError

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_NEXT_MARKER = re.compile(rf"\s*(?:{MARKER.pattern})")
_OPEN_MARKER = re.compile(r"(<[^<>]*|\[[^\[\]]*)\Z")
_QUESTIONS, _ANSWERS, _RESULT, _ARGUMENT = ("Quince", "Walnut"), ("Apricot", "Damson"), "Raisin", "Medlar"
_PLAIN = [
    {"role": role, "content": text}
    for pair in zip(_QUESTIONS, _ANSWERS, strict=True)
    for role, text in zip(("user", ASSISTANT), pair, strict=True)
]
_PARAMETERS = {
    "type": "object",
    "properties": {"kind": {"type": "string", "description": "A kind."}},
    "required": ["kind"],
}
_TOOLS = [{"type": "function", "function": {"name": "pick", "description": "Picks.", "parameters": _PARAMETERS}}]
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "pick", "arguments": {"kind": _ARGUMENT}}}
_WITH_TOOLS: list[Message] = [
    _PLAIN[0],
    {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "pick", "tool_call_id": _CALL["id"], "content": _RESULT},
    _PLAIN[3],
]


def _common_start(texts: list[str]) -> str:
    """Cut back so that it does not end inside a marker."""
    first, last = min(texts), max(texts)
    same = next((place for place, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return _OPEN_MARKER.sub("", first[:same])


def _first_probe(template: Template) -> tuple[Rendered, list[Any] | None]:
    """Some templates are for conversations with tools alone, and some read content only as a list of parts."""
    errors = []
    for wants_parts, tools in product((False, True), (None, _TOOLS)):
        template.wants_parts = wants_parts
        try:
            return template.render(_PLAIN, tools), tools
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
        self._needs_next = bool(passes) and passes[0].rstrip().endswith(_ANSWERS[0])

    def _generation_prompt(self) -> str:
        with suppress(BadConversationError):
            bare, prompted = (
                self.template.render(_PLAIN[:3], self._tools, add_generation_prompt=on).text for on in (False, True)
            )
            return prompted[len(_common_start([bare, prompted])) :]
        return ""

    def answers(self, rendered: Rendered, messages: list[Message]) -> list[tuple[int, int, int]]:
        """Each answer's message, start and end. The message is -1 for a generation block outside every pass."""
        if self.template.has_tags:
            passes, found = iter(rendered.passes), []
            index, first, last = -1, 0, 0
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

    def _span(self, text: str, start: int, end: int) -> Span:
        written = text[start:end]
        header = self._header if written.startswith(self._header) else _common_start([self._header, written])
        marker = _NEXT_MARKER.match(text, end) if self._needs_next else None
        return start + len(header), marker.end() if marker else start + len(written.rstrip())

    @cached_property
    def probe_answers(self) -> list[str]:
        return [self.probe.text[start:end] for _, start, end in self.answers(self.probe, _PLAIN)]

    @cached_property
    def doubt(self) -> str | None:
        """Why the answers of a plain conversation cannot be found with certainty, if they cannot."""
        trained = "".join(self.probe_answers)
        if not all(answer in trained for answer in _ANSWERS if answer in self.probe.text) or _ANSWERS[1] not in trained:
            return "it does not write the answers in a loop over the messages"
        is_leaking = not self.template.has_tags and any(question in trained for question in _QUESTIONS)
        return "it writes the user's words along with an answer" if is_leaking else None

    @cached_property
    def _with_tools(self) -> Rendered | None:
        """Some templates take a call's arguments only as a JSON string."""
        function = {"name": "pick", "arguments": f'{{"kind": "{_ARGUMENT}"}}'}
        as_string = _WITH_TOOLS[1] | {"tool_calls": [_CALL | {"function": function}]}
        for messages in (_WITH_TOOLS, [_WITH_TOOLS[0], as_string, *_WITH_TOOLS[2:]]):
            with suppress(BadConversationError):
                return self.template.render(messages, _TOOLS)
        return None

    @cached_property
    def drops_tool_calls(self) -> bool:
        return self._with_tools is not None and _ARGUMENT not in self._with_tools.text

    @cached_property
    def _doubt_with_tools(self) -> str | None:
        if self._with_tools is None or self.template.has_tags:
            return None
        answers = [self._with_tools.text[start:end] for _, start, end in self.answers(self._with_tools, _WITH_TOOLS)]
        if not answers or _ANSWERS[1] not in answers[-1] or any(_RESULT in answer for answer in answers):
            return "it writes a tool's result along with an answer"
        # What leads up to the answer after a result may be less than in a plain turn, and no more.
        plain, lead = "".join(self.probe_answers), answers[-1].partition(_ANSWERS[1])[0]
        usual = set(MARKER.findall(plain))
        if not usual.issuperset(MARKER.findall(lead)) or MARKER.sub("", lead).strip() not in plain:
            return "it writes the end of a tool's result along with an answer"
        if not self.drops_tool_calls and (
            _ARGUMENT not in answers[0] or (usual and not MARKER.search(answers[0].rpartition(_ARGUMENT)[2]))
        ):
            return "it does not end a tool call"
        return None

    def require_certainty(self, conversation: Conversation) -> None:
        doubt, where = self.doubt, ""
        if doubt is None and any(
            message["role"] == "tool" or "tool_calls" in message for message in conversation.messages
        ):
            doubt, where = self._doubt_with_tools, " in a conversation with tools"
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
