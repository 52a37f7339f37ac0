"""Split a conversation into pieces (contents, reasonings, calls and so on), and find out which a template writes.

Templates are made for serving, and many silently drop reasoning, a second tool call or an unknown role. There are two
tests for that, which `planning.py` and `rows.py` use.

The *skeleton* is the conversation with a unique placeholder for each piece:

    user: What is 2+2?                       user: zqmessages1n0z
    assistant: 4 (reasoning: Add.)           assistant: zqmessages2n0z (reasoning: zqreasoning2n0z)

If the rendered skeleton lacks `zqreasoning2n0z`, the template drops that reasoning. The real text could not show this
for certain, since a piece such as `4` may occur anywhere.

`appears_in` then looks for the real piece in the real text. That catches losses which depend on the content, as when a
template cuts an answer at a `</think>` inside it.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.encode.chat import probes
from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.messages import HAS_REASONING_PARTS, REASONING, THINK_END, THINK_START, Message, is_plain
from pipeline.encode.chat.tool_format import parameters_of

SYSTEM_ROLES = ("system", "developer")
# The `message` of a piece that belongs to the whole conversation: the tools, or the documents.
NO_MESSAGE = -1

_WORD = re.compile(r"\w+")
# A piece is first looked for by this many characters, which is much quicker than searching for all of it.
_SEARCH_PREFIX = 24


class Piece(NamedTuple):
    """Identifies one thing that a conversation says.

    These fields are a stored format: they go into the hash that `encode/compared.py` stores for a conversation.
    """

    kind: str  # as in `chat.allow_loss`: "messages" (a message's content), "reasoning", "calls", "tools" or "documents"
    message: int  # the index of its message, or NO_MESSAGE
    number: int = 0  # tells apart the calls of one message

    @property
    def placeholder(self) -> str:
        """The word that stands for this piece in a skeleton. No template contains it, or would escape it."""
        return f"zq{self.kind}{self.message + 1}n{self.number}z"

    def describe(self, conversation: Conversation) -> str:
        """Name the piece for the user, who counts from 1."""
        if self.message == NO_MESSAGE:
            return f'the "{self.kind}"'
        role = conversation.messages[self.message]["role"]
        message = f"message {self.message + 1} (role {role!r:.40})"
        if self.kind == "reasoning":
            return f"the reasoning of {message}"
        if self.kind == "calls":
            return f"tool call {self.number + 1} of {message}"
        return f"the content of {message}"


def pieces_of(conversation: Conversation) -> dict[Piece, Any]:
    """Map each piece that is not blank to what a rendering must contain: a string, or nested values with strings."""
    pieces: dict[Piece, Any] = {}
    for index, message in enumerate(conversation.messages):
        content = message["content"]
        if not is_plain(message):
            if HAS_REASONING_PARTS in message:  # the template may write other markers in place of the tags
                content = content.replace(THINK_START, " ").replace(THINK_END, " ")
            if reasoning := message.get(REASONING, "").strip():
                pieces[Piece("reasoning", index)] = reasoning
            for number, call in enumerate(message.get("tool_calls", ())):
                pieces[Piece("calls", index, number)] = [call["function"]["name"], call["function"]["arguments"]]
        if content := content.strip():
            pieces[Piece("messages", index)] = content
    if conversation.tools:
        pieces[Piece("tools", NO_MESSAGE)] = list(map(_names_in_tool, conversation.tools))
    if documents := conversation.variables.get("documents"):
        pieces[Piece("documents", NO_MESSAGE)] = list(map(_text_of_document, documents))
    return pieces


def skeleton(conversation: Conversation, pieces: dict[Piece, Any]) -> Conversation:
    """Return the conversation with each of its pieces replaced by that piece's placeholder."""
    messages = [_skeleton_message(message, index, pieces) for index, message in enumerate(conversation.messages)]
    tools = conversation.tools
    if tools:
        tools = [probes.tool(_placeholder(Piece("tools", NO_MESSAGE), pieces))]
    variables = dict(conversation.variables)
    if text := _placeholder(Piece("documents", NO_MESSAGE), pieces):
        variables["documents"] = [{"title": text, "text": text, "content": text}]
    return replace(conversation, messages=messages, tools=tools, variables=variables)


def appears_in(value: Any, text: str) -> bool:
    """Return whether a rendered text has every string in a piece's value.

    A template may trim a string, escape it as JSON or write it in capitals, so it is enough that each word is there.
    """
    if not isinstance(value, str):
        return all(appears_in(string, text) for string in _strings_in(value))
    # Comparing at one position is quick. The search for the whole string is needed only if that guess is wrong.
    likely_start = max(0, text.find(value[:_SEARCH_PREFIX]))
    if text.startswith(value, likely_start) or value in text:
        return True
    # Templates drop the text before a message's last `</think>`. The dropped words may well occur elsewhere in the
    # rendering, so the test by words would miss that loss.
    if THINK_END in value:
        return False
    return all(word in text or json.dumps(word)[1:-1] in text or word.upper() in text for word in _WORD.findall(value))


def compared_text(conversation: Conversation, pieces: dict[Piece, Any]) -> str:
    """Return the text by which `pipeline/selection/` compares conversations, as when it looks for near copies.

    It leaves out system messages, tools and documents, which many different records share.
    """
    texts = []
    for piece, value in pieces.items():
        if piece.message == NO_MESSAGE or conversation.messages[piece.message]["role"] in SYSTEM_ROLES:
            continue
        texts.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return "\n".join(texts)


def background_text(conversation: Conversation, pieces: dict[Piece, Any]) -> str:
    """Return the system messages and the documents, which `compared_text` leaves out. Each ends with a line break."""
    texts = []
    for piece, value in pieces.items():
        if piece.kind == "documents":
            texts += value
        elif piece.kind == "messages" and conversation.messages[piece.message]["role"] in SYSTEM_ROLES:
            texts.append(value)
    return "".join(f"{text}\n" for text in texts)


def _placeholder(piece: Piece, pieces: dict[Piece, Any]) -> str:
    """Return the piece's placeholder, or "" if the conversation has no such piece."""
    return piece.placeholder if piece in pieces else ""


def _skeleton_message(message: Message, index: int, pieces: dict[Piece, Any]) -> Message:
    replaced: Message = message | {"content": _placeholder(Piece("messages", index), pieces)}
    if REASONING in message:
        replaced[REASONING] = _placeholder(Piece("reasoning", index), pieces)
    if "tool_calls" in message:
        replaced["tool_calls"] = []
        for number, call in enumerate(message["tool_calls"]):
            arguments = {probes.PARAMETER: _placeholder(Piece("calls", index, number), pieces)}
            replaced["tool_calls"].append(call | {"function": call["function"] | {"arguments": arguments}})
    return replaced


def _names_in_tool(tool: dict[str, Any]) -> list[Any]:
    """Return the names of a tool and of its parameters, which may be a JSON schema or a plain object."""
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    return [function.get("name"), *parameters_of(function)]


def _text_of_document(document: Any) -> str:
    """Return a document's longest string, which is taken for its text. A template need not write a title or an id."""
    values = list(document.values()) if isinstance(document, dict) else document
    return max(_strings_in(values), key=len, default="")


def _strings_in(value: Any) -> Iterator[str]:
    """Yield every string in nested lists and dicts, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in([*value.keys(), *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
