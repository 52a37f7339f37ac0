"""What a conversation says, piece by piece, and whether a rendered text has each piece."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.chat import probes
from pipeline.chat.conversations import Conversation
from pipeline.chat.messages import ASSISTANT, Message

_THOUGHT_END = "</think>"
_WORD = re.compile(r"\w+")
# Looking for so many characters is much quicker than looking for a whole message.
_START = 24
_SCHEMAS = ("parameters", "input_schema", "inputSchema")
SYSTEM_ROLES = ("system", "developer")
NO_MESSAGE = -1
# The number of a reasoning that stands before the answer, and not in a field of its own.
IN_CONTENT = 1


class Piece(NamedTuple):
    """`kind` is what `chat.allow_loss` calls it. `number` tells apart the pieces of one kind in a message."""

    kind: str
    message: int
    number: int = 0

    @property
    def marker(self) -> str:
        """A word that no template has."""
        return f"zq{self.kind}{self.message + 1}n{self.number}z"

    def describe(self, talk: Conversation) -> str:
        if self.message == NO_MESSAGE:
            return f'the "{self.kind}"'
        message = f"message {self.message + 1} (role {talk.messages[self.message]['role']!r:.40})"
        parts = {"reasoning": "the reasoning of ", "calls": f"tool call {self.number + 1} of "}
        return parts.get(self.kind, "the content of ") + message


def pieces_of(talk: Conversation) -> dict[Piece, Any]:
    """Each piece with its value: a string, or anything that holds strings."""
    pieces: dict[Piece, Any] = {}
    for place, message in enumerate(talk.messages):
        content = message["content"]
        if message["role"] == ASSISTANT and _THOUGHT_END in content:
            thought, _, content = content.partition(_THOUGHT_END)
            if thought := thought.strip().removeprefix("<think>").strip():
                pieces[Piece("reasoning", place, IN_CONTENT)] = thought
        if len(message) > 2:
            if reasoning := message.get("reasoning_content", "").strip():
                pieces[Piece("reasoning", place)] = reasoning
            for number, call in enumerate(message.get("tool_calls", ())):
                pieces[Piece("calls", place, number)] = [call["function"]["name"], call["function"]["arguments"]]
        if content := content.strip():
            pieces[Piece("messages", place)] = content
    if talk.tools:
        pieces[Piece("tools", NO_MESSAGE)] = [_names_in(_function(tool)) for tool in talk.tools]
    if documents := talk.variables.get("documents"):
        pieces[Piece("documents", NO_MESSAGE)] = [_longest(document) for document in documents]
    return pieces


def _longest(document: Any) -> str:
    """Its text. A template need not write a title or an id."""
    return max(_strings([*document.values()] if isinstance(document, dict) else document), key=len, default="")


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def _names_in(function: dict[str, Any]) -> list[Any]:
    """Its own, and those of its parameters, whether these are a JSON schema or a plain object."""
    schema = next(filter(None, map(function.get, _SCHEMAS)), None)
    if isinstance(schema, dict) and ("properties" in schema or schema.get("type") in ("object", "dict")):
        schema = schema.get("properties")
    return [function.get("name"), *(schema if isinstance(schema, dict) else ())]


def skeleton(talk: Conversation, pieces: dict[Piece, Any]) -> Conversation:
    """The same turns, with each piece's marker in its place. A real `4` or `ok` could be found anywhere."""

    def marker(kind: str, place: int, number: int = 0) -> str:
        piece = Piece(kind, place, number)
        return piece.marker if piece in pieces else ""

    def marked(place: int, message: Message) -> Message:
        own: Message = message | {"content": marker("messages", place)}
        if thought := marker("reasoning", place, IN_CONTENT):
            own["content"] = f"<think>\n{thought}\n{_THOUGHT_END}\n\n{own['content']}"
        own |= {key: marker("reasoning", place) for key in ("reasoning_content", "thinking", "reasoning") if key in own}
        if "tool_calls" in own:
            own["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {probes.PARAMETER: marker("calls", place, n)}}}
                for n, call in enumerate(own["tool_calls"])
            ]
        return own

    variables = dict(talk.variables)
    if text := marker("documents", NO_MESSAGE):
        variables["documents"] = [dict.fromkeys(("title", "text", "content"), text)]
    return replace(
        talk,
        messages=[marked(place, message) for place, message in enumerate(talk.messages)],
        tools=talk.tools and [probes.tool(marker("tools", NO_MESSAGE))],
        variables=variables,
    )


def is_in(value: Any, text: str) -> bool:
    """A template may trim or escape a string, so it is enough that each of its words is there."""
    if isinstance(value, str):
        if text.startswith(value, max(0, text.find(value[:_START]))) or value in text:
            return True
        return (
            _THOUGHT_END not in value
            and all(  # templates cut an answer at its last one
                word in text or json.dumps(word)[1:-1] in text or word.upper() in text for word in _WORD.findall(value)
            )
        )
    return all(is_in(string, text) for string in _strings(value))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def own_words(talk: Conversation, pieces: dict[Piece, Any]) -> str:
    """What selection compares: all but the system messages, tools and documents, which many records share."""
    shared = {place for place, turn in enumerate(talk.messages) if turn["role"] in SYSTEM_ROLES}
    return "\n".join(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for piece, value in pieces.items()
        if piece.message != NO_MESSAGE and piece.message not in shared
    )
