"""Keep a special token's string inside a message as text, while the template's own become tokens.

In the rare record that has one, its first character is swapped for a stand-in before rendering.
The special strings that are then left are the template's. They get private names, the stand-ins
are swapped back, and a copy of the tokenizer that knows only the private names encodes the text.
"""

import json
import re
from dataclasses import replace
from functools import cached_property

import ahocorasick_rs
import msgspec

from pipeline.arrays import Ragged, strings
from pipeline.chat.conversations import BadConversationError, Conversation
from pipeline.tokenizer.engines.reference import TokenizersEngine, private_names, renamed
from pipeline.tokenizer.spec import Spec, compile_tokenizer

# Rare, and printable, so that neither `tojson` nor Python's own way of writing a string escapes them.
_STAND_INS = range(0x20000, 0x2A000)


def _in_json(text: str) -> str:
    return msgspec.json.encode(text)[1:-1].decode()


class Literals:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._names = private_names(set(spec.special))
        self._finder = ahocorasick_rs.BytesAhoCorasick([_in_json(token).encode() for token in spec.special])
        self._tokens = re.compile("|".join(map(re.escape, sorted(spec.special, key=len, reverse=True))))

    def found_in(self, conversation: Conversation) -> str:
        """The conversation as JSON if it holds a special token's string, and otherwise nothing."""
        try:
            data = msgspec.json.encode((conversation.messages, conversation.tools))
        except UnicodeEncodeError:
            raise BadConversationError("it holds a lone surrogate, which is not Unicode text") from None
        return data.decode() if self._finder.find_matches_as_indexes(data) else ""

    def hide(self, conversation: Conversation, as_json: str) -> tuple[Conversation, dict[int, str]]:
        """The conversation with stand-ins, and the table that swaps them back."""
        free = (chr(point) for point in _STAND_INS if chr(point) not in as_json)
        stand_ins = {first: next(free, "") for first in {token[0] for token in self._names}}
        if "" in stand_ins.values():
            raise BadConversationError("it holds a special token's string, and every character that could stand in")

        def swapped(value: object) -> object:
            if isinstance(value, str):
                count = 1
                while count:  # one string may start within another
                    value, count = self._tokens.subn(lambda found: stand_ins[found[0][0]] + found[0][1:], value)
                return value
            if isinstance(value, dict):
                return {swapped(key): swapped(item) for key, item in value.items()}
            return list(map(swapped, value)) if isinstance(value, list) else value

        hidden = replace(conversation, messages=swapped(conversation.messages), tools=swapped(conversation.tools))  # type: ignore[arg-type]
        return hidden, {ord(stand_in): first for first, stand_in in stand_ins.items()}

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
