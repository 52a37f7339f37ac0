"""Keep a marker's string inside a message as text, while the template's own become tokens.

In the rare record that has one, its first character is swapped for a stand-in before rendering.
The markers that are then left are the template's. They get private names, the stand-ins
are swapped back, and a copy of the tokenizer that knows only the private names encodes the text.
"""

import json
import re
from dataclasses import replace
from functools import cached_property, partial

import ahocorasick_rs
import msgspec

from pipeline.arrays import Ragged, strings
from pipeline.chat.conversations import Conversation, with_strings
from pipeline.chat.messages import ASSISTANT, BadConversationError
from pipeline.chat.templates import ChatFormat
from pipeline.tokenizer.engines.reference import TokenizersEngine, private_names, renamed
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.spec import Spec

# Rare, and printable, so that neither `tojson` nor Python's own way of writing a string escapes them.
_STAND_INS = range(0x20000, 0x2A000)


def _in_json(text: str) -> str:
    return msgspec.json.encode(text)[1:-1].decode()


def _pattern(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Literals:
    """The markers are the special tokens, and the other added tokens that the template writes."""

    def __init__(self, spec: Spec, chat: ChatFormat) -> None:
        self._spec = spec
        plain = "".join(finder.probe.text for finder in chat.finders)
        written = plain + "".join(source for _, source in chat.sources)
        others = {token for token in spec.added.keys() - spec.special.keys() if len(token.strip()) > 2}
        others = {token for token in others if token in written and not token.strip().isalnum()}
        # An answer may spell its own reasoning and calls.
        calls = "".join(answer for finder in chat.finders for answer in finder.call_answers)
        spared = {token for token in others if "think" in token or (token in calls and token not in plain)}
        markers = others | set(spec.special)
        self._names = private_names(markers)
        self._tokens = _pattern(markers)
        self._in_answers = _pattern(markers - spared)
        self._finder = ahocorasick_rs.BytesAhoCorasick([_in_json(token).encode() for token in markers])

    def found_in(self, as_json: bytes) -> bool:
        return bool(self._finder.find_matches_as_indexes(as_json))

    def hide(self, talk: Conversation, as_json: str) -> tuple[Conversation, dict[int, str]]:
        """The conversation with stand-ins, and the table that swaps them back, which is empty if it needs none."""
        free = (chr(point) for point in _STAND_INS if chr(point) not in as_json)
        stand_ins = {first: next(free, "") for first in sorted({token[0] for token in self._names})}
        if "" in stand_ins.values():
            raise BadConversationError("it holds a special token's string, and every character that could stand in")

        def swapped(tokens: re.Pattern[str], text: str) -> str:
            count = 1
            while count:  # one string may start within another
                text, count = tokens.subn(lambda found: stand_ins[found[0][0]] + found[0][1:], text)
            return text

        anywhere, in_answers = (partial(swapped, tokens) for tokens in (self._tokens, self._in_answers))
        messages = [with_strings(m, in_answers if m["role"] == ASSISTANT else anywhere) for m in talk.messages]
        tools, variables = with_strings([talk.tools, talk.variables], anywhere)
        hidden = replace(talk, messages=messages, tools=tools, variables=variables)
        return (talk, {}) if hidden == talk else (hidden, {ord(new): first for first, new in stand_ins.items()})

    @cached_property
    def _engine(self) -> TokenizersEngine:
        return TokenizersEngine(
            compile_tokenizer(renamed(self._spec.effective, self._names)), self._spec.files.origin, "match"
        )

    def encode(self, texts: list[str], back: dict[int, str]) -> Ragged:
        """The ids of texts that were rendered with stand-ins."""
        return self._engine.encode(
            strings([self._tokens.sub(lambda found: self._names[found[0]], text).translate(back) for text in texts])
        )


def check_swapped_back(text: str, back: dict[int, str]) -> None:
    if any(json.dumps(chr(point))[1:-1] in text for point in back):
        raise BadConversationError("it holds a special token's string in a value that the template writes with escapes")
