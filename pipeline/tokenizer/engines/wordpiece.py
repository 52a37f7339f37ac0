"""The fast engine for WordPiece: `tokenizers` without BERT's normalizer, which takes most of its time.

That normalizer works a character at a time. So it is asked once what it makes of each, and its
answers are applied to whole batches.
"""

import unicodedata
from functools import cache

import numpy as np

from pipeline.arrays import Ints, Ragged, view
from pipeline.tokenizer.engines.reference import TokenizersEngine, reachable_specials
from pipeline.tokenizer.engines.routing import Oddities
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import BYTE_ALPHABET

_REMOVED = 0xFF  # no byte of UTF-8


class TableEngine:
    name = "tokenizers+table"

    def __init__(self, spec: Spec, special_tokens: str) -> None:
        if reachable_specials(spec):
            raise ValueError("its model spells a special token")
        bare: Json = {"added_tokens": [], "post_processor": None}
        self._model = TokenizersEngine(
            compile_tokenizer(spec.effective | bare | {"normalizer": None}), spec.files.origin, "match"
        )
        # With a vocabulary of bytes and no merges, the ids are the normalized text.
        spelling = {
            "pre_tokenizer": {
                "type": "ByteLevel",
                "add_prefix_space": False,
                "trim_offsets": False,
                "use_regex": False,
            },
            "model": {"type": "BPE", "vocab": {letter: byte for byte, letter in BYTE_ALPHABET.items()}, "merges": []},
        }
        speller = compile_tokenizer(spec.effective | bare | spelling)
        self._normalized = cache(lambda character: bytes(speller.encode(character)))
        self._ascii = bytes(
            (self._normalized(chr(byte)) or [_REMOVED])[0] if byte < 0x80 else byte for byte in range(256)
        )
        matched = {
            content for content, token in spec.added.items() if special_tokens == "match" or not token["special"]
        }
        self._oddities = Oddities(matched, self._is_odd)

    def _is_odd(self, character: str) -> bool:
        """Marks that stay are put in order among their neighbours. Of a new character we cannot tell if it is one."""
        return any(
            unicodedata.combining(c) or unicodedata.category(c) == "Cn" for c in self._normalized(character).decode()
        )

    def odd_places(self, utf8: Ints) -> Ints:
        return self._oddities.places(utf8)

    def encode(self, texts: Ragged) -> Ragged:
        data = np.frombuffer(texts.values.tobytes().translate(self._ascii), np.uint8)
        text = Ragged(data, texts.offsets)
        # The characters that are beyond ASCII, or removed.
        starts = np.flatnonzero(data >= 0xC0)
        first = data[starts]
        ends = starts + np.where(first == _REMOVED, 1, 2 + (first >= 0xE0).astype(np.int64) + (first >= 0xF0))
        found = text.slices(starts, ends).as_binary().dictionary_encode()
        answers = [b"" if c[0] == _REMOVED else self._normalized(c.decode()) for c in found.dictionary.to_pylist()]
        normalized = text.substitute(starts, ends, Ragged.from_bytes(answers).take(view(found.indices)))
        return self._model.encode(normalized.as_strings())

    def encode_ended(self, texts: Ragged, end: int) -> Ragged:
        return self.encode(texts).ended(end)
