"""Find out in which form a chat template wants tool calls.

Templates disagree on two points. Most want a call's arguments as an object, but DeepSeek's want a JSON string. And some
notice a call only if the message's content is None, while others would print that as "None". A wrong form rarely
raises an error: it gives text that is subtly wrong. So a probe is rendered in all four forms, and the best text wins.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.encode.chat import probes
from pipeline.encode.chat.markers import MARKER
from pipeline.encode.chat.messages import Message, ParsedArguments


@dataclass(frozen=True)
class CallFormat:
    """One way to hand a template a message with tool calls."""

    arguments_as_string: bool = False
    empty_content: str | None = ""  # the content of a message that has calls and no text

    def apply(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = message["tool_calls"]
        if self.arguments_as_string:
            calls = list(map(_with_string_arguments, calls))
        return message | {"content": message["content"] or self.empty_content, "tool_calls": calls}


class _Defects(NamedTuple):
    """What is wrong with a rendered probe, the gravest first, so that the least tuple is the best."""

    omits_the_call: bool
    prints_python_values: bool  # such as `None`, or a string in Python's single quotes
    # Objects are preferred, since a template that writes the arguments as JSON would encode a JSON string again.
    uses_string_arguments: bool
    # Fewer is better, since a template may write an empty content as an extra turn, with its own markers.
    marker_count: int


def probe_call_format(render: Callable[[list[Message]], str]) -> CallFormat:
    """Render the probe in each format, and return the best. Of equals, the first wins.

    `render` returns the text of some messages, or "" if the template raises an error.
    """
    texts = {}
    for arguments_as_string in (False, True):
        for empty_content in ("", None):
            call_format = CallFormat(arguments_as_string, empty_content)
            if text := render(list(map(call_format.apply, probes.WITH_CALL))):
                texts[call_format] = text
    return min(texts, key=lambda candidate: _defects(candidate, texts[candidate]), default=CallFormat())


def _defects(call_format: CallFormat, text: str) -> _Defects:
    return _Defects(
        omits_the_call=probes.ARGUMENT not in text,
        prints_python_values="None" in text or f"'{probes.ARGUMENT}'" in text,
        uses_string_arguments=call_format.arguments_as_string,
        marker_count=len(MARKER.findall(text)),
    )


def _with_string_arguments(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments.original if isinstance(arguments, ParsedArguments) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
