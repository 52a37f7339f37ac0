"""Keep a marker's string inside a message as ordinary text, while the template's markers become their tokens.

Such a string in the content is called a *literal*. If a user's literal `<|end|>` were encoded as the token, it would
forge the end of a turn. After rendering, though, it looks exactly like the template's. So the rare record that has a
literal takes these steps, in which `𠀀` is a stand-in character and `END` a private name:

1. Replace each literal's first character by a stand-in.     Say 𠀀|end|>
2. Render. Every marker in the text is the template's.       Say 𠀀|end|><|end|>
3. Give those markers private names.                         Say 𠀀|end|>END
4. Restore the first characters.                             Say <|end|>END
5. Encode with a copy of the tokenizer that knows the markers only by their private names.

The text is still encoded whole. Encoding the parts between markers separately would change the ids of tokenizers that
put a space before each text.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import ahocorasick_rs
import msgspec

from pipeline.arrays import Ragged, strings
from pipeline.encode.chat.conversations import Conversation, map_strings
from pipeline.encode.chat.messages import ASSISTANT, BadConversationError
from pipeline.encode.chat.templates import ChatFormat
from pipeline.tokenizer.engines.reference import TokenizersEngine, private_names, renamed
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.spec import Spec

# Rare Chinese characters. They are printable, so neither `tojson` nor Python's `repr` escapes them.
_STAND_IN_CODE_POINTS = range(0x20000, 0x2A000)
# An added token that is shorter than this, such as `##`, is taken for ordinary text.
_MIN_MARKER_CHARACTERS = 3


class Hidden(NamedTuple):
    """A conversation whose literals have stand-ins."""

    conversation: Conversation
    restore: dict[int, str]  # the table for `str.translate` that undoes the stand-ins; empty if there are none


class LiteralGuard:
    """Finds, hides and encodes the literals for one tokenizer and template.

    It guards two kinds of marker: every special token, and any other added token that the template writes.
    """

    def __init__(self, spec: Spec, chat: ChatFormat) -> None:
        self._spec = spec
        added_markers = _added_markers(spec, chat)
        markers = added_markers | set(spec.special)
        self._private_names = private_names(markers)
        self._any_marker = _pattern_of(markers)
        self._forbidden_in_answers = _pattern_of(markers - _allowed_in_answers(added_markers, chat))
        self._json_searcher = ahocorasick_rs.BytesAhoCorasick(list(map(_as_in_json, markers)))

    def found_in(self, conversation_json: bytes) -> bool:
        """Return whether a conversation has a literal. One search of its JSON is quicker than visiting each string."""
        return bool(self._json_searcher.find_matches_as_indexes(conversation_json))

    def hide(self, conversation: Conversation, conversation_json: str) -> Hidden:
        """Replace the first character of each literal by a stand-in (step 1)."""
        stand_ins = self._choose_stand_ins(conversation_json)
        hide_all = _hider(self._any_marker, stand_ins)
        hide_in_answer = _hider(self._forbidden_in_answers, stand_ins)
        messages = []
        for message in conversation.messages:
            messages.append(map_strings(message, hide_in_answer if message["role"] == ASSISTANT else hide_all))
        hidden = replace(
            conversation,
            messages=messages,
            tools=map_strings(conversation.tools, hide_all),
            variables=map_strings(conversation.variables, hide_all),
        )
        if hidden == conversation:
            return Hidden(conversation, {})
        return Hidden(hidden, {ord(stand_in): original for original, stand_in in stand_ins.items()})

    def encode(self, texts: list[str], restore: dict[int, str]) -> Ragged:
        """Return the ids of texts that were rendered with stand-ins (steps 3 to 5)."""
        prepared = []
        for text in texts:
            with_private_names = self._any_marker.sub(lambda marker: self._private_names[marker[0]], text)
            prepared.append(with_private_names.translate(restore))
        return self._private_engine.encode(strings(prepared))

    def _choose_stand_ins(self, conversation_json: str) -> dict[str, str]:
        """Map each character that starts a marker to a character that the conversation does not contain."""
        unused = (chr(point) for point in _STAND_IN_CODE_POINTS if chr(point) not in conversation_json)
        first_characters = sorted({marker[0] for marker in self._private_names})
        stand_ins = dict(zip(first_characters, unused, strict=False))
        if len(stand_ins) < len(first_characters):
            raise BadConversationError(
                "it contains a special token's string, and also every rare character that could stand in for it"
            )
        return stand_ins

    @cached_property
    def _private_engine(self) -> TokenizersEngine:
        """The tokenizer with renamed markers. It is slow to compile, and most corpora never need it."""
        tokenizer = compile_tokenizer(renamed(self._spec.effective, self._private_names))
        # In the mode "match", a special token's string becomes that token. Here, those strings are the private names.
        return TokenizersEngine(tokenizer, self._spec.files.origin, "match")


def check_restorable(text: str, restore: dict[int, str]) -> None:
    """Reject a record if the template wrote a stand-in as an escape, as `tojson(ensure_ascii=true)` does."""
    for code_point in restore:
        escaped = json.dumps(chr(code_point))[1:-1]
        if escaped in text:
            raise BadConversationError(
                "it contains a special token's string in a value that the chat template writes with escapes"
            )


def _added_markers(spec: Spec, chat: ChatFormat) -> set[str]:
    """Return the added tokens that are not special, but that the template uses as markers, such as `<think>`."""
    template_text = _plain_probe_text(chat) + "".join(source.text for source in chat.sources)
    markers = set()
    for token in spec.added.keys() - spec.special.keys():
        visible = token.strip()
        is_ordinary_text = len(visible) < _MIN_MARKER_CHARACTERS or visible.isalnum()
        if token in template_text and not is_ordinary_text:
            markers.add(token)
    return markers


def _allowed_in_answers(added_markers: set[str], chat: ChatFormat) -> set[str]:
    """Return the markers that become tokens even inside an answer: those of reasoning and of tool calls.

    A dataset that writes `<think>` into an answer intends the token, and not its string as text.
    """
    plain_text = _plain_probe_text(chat)
    call_text = "".join("".join(finder.call_answers) for finder in chat.finders)
    allowed = set()
    for marker in added_markers:
        marks_a_call = marker in call_text and marker not in plain_text
        marks_reasoning = "think" in marker  # `<think>` and `</think>`, or a model's variant of them
        if marks_a_call or marks_reasoning:
            allowed.add(marker)
    return allowed


def _plain_probe_text(chat: ChatFormat) -> str:
    return "".join(finder.probe.text for finder in chat.finders)


def _pattern_of(markers: set[str]) -> re.Pattern[str]:
    """Return a pattern for any of the markers. Like the tokenizer, it prefers the longest."""
    if not markers:
        return re.compile("(?!)")  # matches nothing
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)))


def _as_in_json(marker: str) -> bytes:
    """Return a marker as it is written inside a JSON string."""
    return msgspec.json.encode(marker)[1:-1]


def _hider(markers: re.Pattern[str], stand_ins: dict[str, str]) -> Callable[[str], str]:
    """Return a function that puts a stand-in at the start of each of these markers in a text."""

    def with_stand_in(match: re.Match[str]) -> str:
        literal = match[0]
        return stand_ins[literal[0]] + literal[1:]

    def hide(text: str) -> str:
        replaced = 1
        while replaced:  # one marker may start inside another, and a single pass skips it
            text, replaced = markers.subn(with_stand_in, text)
        return text

    return hide
