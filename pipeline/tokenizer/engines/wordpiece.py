"""The fast engine for WordPiece: `tokenizers` with a table in place of BERT's normalizer, which takes most of its time.

That normalizer treats each character by itself: it may turn "É" into "e", and remove a control character. So it is
asked only once about each character, and its answers are applied to whole batches:

1. Translate the ASCII bytes with a table of 256 entries.
2. Replace each other character with the normalizer's answer for it.
3. Encode the result with a copy of the tokenizer that has no normalizer and no added tokens.

Text needs fallback if it contains an added token, or a character whose result depends on its neighbours.
"""

import unicodedata
from collections.abc import Callable
from functools import cache

import numpy as np

from pipeline.arrays import Ints, Ragged, view
from pipeline.tokenizer.byte_alphabet import BYTE_ALPHABET
from pipeline.tokenizer.engines.fallback import FallbackFinder
from pipeline.tokenizer.engines.reference import TokenizersEngine, specials_found_by_lookup
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.spec import Spec

# Step 1 cannot delete a byte, so it writes this one for step 2 to remove. It never occurs in UTF-8.
_REMOVED = 0xFF
# Overrides for a tokenizer.json, which leave only its normalizer, pre-tokenizer and model at work.
_NO_ADDED_TOKENS: Json = {"added_tokens": [], "post_processor": None}


class TableEngine:
    """A `FastEngine` for the tokenizers for which `families.has_bert_normalizer` is true."""

    name = "tokenizers+table"

    def __init__(self, spec: Spec, special_tokens: str) -> None:
        if specials_found_by_lookup(spec):
            raise ValueError("its model finds a special token in ordinary text")
        without_normalizer = compile_tokenizer(spec.effective | _NO_ADDED_TOKENS | {"normalizer": None})
        # This copy has no added tokens, so it encodes alike in both modes of `special_tokens`.
        self._model = TokenizersEngine(without_normalizer, spec.files.origin, "match")
        self._normalize_character = _character_normalizer(spec)
        self._ascii_table = self._build_ascii_table()
        self._fallback_finder = FallbackFinder(set(spec.matched_tokens(special_tokens)), self._needs_fallback)

    def fallback_offsets(self, utf8: Ints) -> Ints:
        return self._fallback_finder.find(utf8)

    def encode(self, texts: Ragged) -> Ragged:
        return self._model.encode(self._normalize(texts).as_strings())

    def encode_ended(self, texts: Ragged, end: int) -> Ragged:
        return self.encode(texts).ended(end)

    def _normalize(self, texts: Ragged) -> Ragged:
        utf8 = np.frombuffer(texts.values.tobytes().translate(self._ascii_table), np.uint8)
        translated = Ragged(utf8, texts.offsets)

        # Find the characters beyond ASCII, and the removed ones. The first byte of each says how long it is.
        starts = np.flatnonzero(utf8 >= 0xC0)
        lead_bytes = utf8[starts]
        utf8_lengths = 2 + (lead_bytes >= 0xE0).astype(np.int64) + (lead_bytes >= 0xF0)
        ends = starts + np.where(lead_bytes == _REMOVED, 1, utf8_lengths)

        # Python loops only over the distinct characters of the batch.
        characters = translated.slices(starts, ends).as_binary().dictionary_encode()
        answers = []
        for character in characters.dictionary.to_pylist():
            is_removed = character[0] == _REMOVED
            answers.append(b"" if is_removed else self._normalize_character(character.decode()))
        replacements = Ragged.from_bytes(answers).take(view(characters.indices))
        return translated.substitute(starts, ends, replacements)

    def _build_ascii_table(self) -> bytes:
        """Return the table for `bytes.translate` that normalizes ASCII, and leaves the other bytes as they are."""
        table = bytearray(range(256))
        for byte in range(0x80):
            normalized = self._normalize_character(chr(byte))
            table[byte] = normalized[0] if normalized else _REMOVED
        return bytes(table)

    def _needs_fallback(self, character: str) -> bool:
        """Return whether the normalizer leaves a combining mark, which it would sort among the neighbouring marks.

        A character that Python does not know ("Cn") may be such a mark too.
        """
        normalized = self._normalize_character(character).decode()
        return any(unicodedata.combining(part) or unicodedata.category(part) == "Cn" for part in normalized)


def _character_normalizer(spec: Spec) -> Callable[[str], bytes]:
    """Return a cached function that applies the tokenizer's normalizer to a character, and gives the UTF-8 result.

    It encodes with a model that has no merges, and in which each byte's id is its value. The ids are then the text.
    """
    bytes_as_ids = {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        "model": {"type": "BPE", "vocab": {letter: byte for byte, letter in BYTE_ALPHABET.items()}, "merges": []},
    }
    compiled = compile_tokenizer(spec.effective | _NO_ADDED_TOKENS | bytes_as_ids)
    return cache(lambda character: bytes(compiled.encode(character)))
