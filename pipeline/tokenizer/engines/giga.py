"""The fast engine for BPE: gigatoken, kept to the texts on which it equals `tokenizers`."""

import os
import re
import string
import unicodedata
from typing import Any

import msgspec
import numpy as np
import psutil

from pipeline.arrays import Ints, Ragged
from pipeline.tokenizer.engines.families import STARCODER, Prefix, prefix_of, split_of
from pipeline.tokenizer.engines.routing import Oddities
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import IS_OLD
from pipeline.tokenizer.roles import FLAGS
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import steps
from pipeline.tokenizer.token_text import BYTE_ALPHABET, TokenText, is_whitespace

# Its cache of words has no bound, so the engine is loaded afresh when the process has grown this much.
_GROWTH_BYTES = 140 << 20
_CHECK_EVERY_BYTES = 4 << 20
# Stands between texts as an added token. It is no character, and a text that holds it goes to the reference.
_SEPARATOR = "\U0010fffe"


class GigatokenEngine:
    name = "gigatoken"

    def __init__(self, spec: Spec, special_tokens: str) -> None:
        matched = [token for token in spec.added.values() if special_tokens == "match" or not token["special"]]
        given = _plain_tokens(spec, matched)
        has_nfc = "NFC" in spec.step_types("normalizer")
        self._has_old_nfc = has_nfc and IS_OLD
        # In text mode a special token's string matters only where it could hide a token that does match.
        others = [
            content
            for content, token in spec.added.items()
            if token not in given and (token in matched or any(_can_overlap(content, t["content"]) for t in matched))
        ]
        # NFC can make a token that is matched after it, and which the text as it was does not show.
        self._avoids_nfc = has_nfc and any(t["normalized"] and t["content"].strip(" \t\r\n") for t in matched)
        forms = {form for content in others for form in (content, unicodedata.normalize("NFC", content))}
        self._isolates_digits = split_of(spec) == STARCODER
        self._missing = set(TokenText.of_spec(spec).missing_bytes())
        unspelled = {chr(byte) for byte in self._missing if byte < 0x80}
        self._oddities = Oddities({_SEPARATOR} | forms | unspelled, self._is_odd if spec.byte_level else None)
        # After the separator, a text would not count as a first stretch.
        self._joins = spec.byte_level or prefix_of(spec) is not Prefix.FIRST_UNLESS_THERE
        self._separator_id = max(spec.model_size, *(token["id"] + 1 for token in spec.added.values()), 0)
        self._tokenizer = self._adapted(spec, given)
        self._backend = self._load()
        inked = [re.escape(t["content"]) for t in matched if not is_whitespace(t["content"].replace("▁", " "))]
        self._other_tokens = re.compile("|".join(sorted(inked, key=len, reverse=True)) or "(?!)")
        self.skips_tokens = not spec.byte_level and prefix_of(spec) is Prefix.NEVER and len(given) == len(matched)
        self._unchecked = 0
        self._ceilings: dict[int, int] = {}

    def _adapted(self, spec: Spec, given: list[Json]) -> Json:
        """The tokenizer in a form that gigatoken takes."""
        tokenizer: Json = spec.effective | {"post_processor": None}
        added = {token["content"]: token["id"] for token in given} | {_SEPARATOR: self._separator_id}
        if self._isolates_digits:  # as an added token, a digit parts the text in the same way
            added = {digit: spec.model_vocab[digit] for digit in string.digits} | added
            tokenizer["pre_tokenizer"] = list(steps(tokenizer["pre_tokenizer"]))[-1]
        if self._missing:  # it demands every byte, although it is never given these
            fillers = {BYTE_ALPHABET[byte]: id for id, byte in enumerate(self._missing, self._separator_id + 1)}
            tokenizer["model"] = tokenizer["model"] | {"vocab": spec.model_vocab | fillers}
        flags = dict.fromkeys(FLAGS, False)
        return tokenizer | {"added_tokens": [flags | {"id": id, "content": text} for text, id in added.items()]}

    def _load(self) -> Any:
        from gigatoken.gigatoken_rs import load_hf_json

        return load_hf_json(msgspec.json.encode(self._tokenizer))

    def odd_places(self, utf8: Ints) -> Ints:
        return self._oddities.places(utf8)

    def _is_odd(self, character: str) -> bool:
        # The two libraries have the tables of different Unicode versions, both newer than Python's.
        category = unicodedata.category(character)
        may_change = (
            category[0] == "M" or "\u1100" <= character <= "\u11ff" or not unicodedata.is_normalized("NFC", character)
        )
        is_recent = unicodedata.ucd_3_2_0.category(character) == "Cn"
        is_new_to_nfc = self._has_old_nfc and is_recent and (may_change or bool(unicodedata.decomposition(character)))
        is_unspelled = not self._missing.isdisjoint(character.encode())
        is_other_digit = self._isolates_digits and category[0] == "N"
        return category == "Cn" or (self._avoids_nfc and may_change) or is_new_to_nfc or is_unspelled or is_other_digit

    def encode(self, texts: Ragged) -> Ragged:
        return self.encode_ended(texts, 0).without_last()

    def encode_ended(self, texts: Ragged, end: int) -> Ragged:
        """One call for all the texts: `encode_batch` is no faster, and imports awkward, which takes 0.3 s."""
        self._bound_cache(len(texts.values))
        if not self._joins:
            rows = list(map(self._backend.encode, texts.as_binary().to_pylist()))
            return Ragged.from_rows(rows, np.uint32).ended(end)
        ids = self._backend.encode(texts.terminated(_SEPARATOR.encode()))
        ends = np.flatnonzero(ids == self._separator_id)
        ids[ends] = end
        return Ragged(ids, np.append(0, ends + 1))

    def count_without_whitespace_tokens(self, text: str) -> int:
        """If `skips_tokens`, the length that a text would have if no whitespace were an added token."""
        stretches = self._other_tokens.split(text)
        return len(stretches) - 1 + sum(len(self._backend.encode_no_normalize(s.replace(" ", "▁"))) for s in stretches)

    def _bound_cache(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked < _CHECK_EVERY_BYTES:
            return
        self._unchecked = 0
        resident = psutil.Process().memory_info().rss
        if resident > self._ceilings.setdefault(os.getpid(), resident + _GROWTH_BYTES):
            self._backend = None
            self._backend = self._load()
            # What the allocator keeps is not cache, and must not cause a reload at every check.
            floor = psutil.Process().memory_info().rss + _GROWTH_BYTES // 4
            self._ceilings[os.getpid()] = max(self._ceilings[os.getpid()], floor)


def _plain_tokens(spec: Spec, matched: list[Json]) -> list[Json]:
    """`tokenizers` matches in two passes, raw then normalized, and has flags that gigatoken lacks.

    So gigatoken gets the plain tokens of one pass, and always matches those.
    """
    plain = [
        token
        for token in matched
        if not (token["lstrip"] or token["rstrip"] or token["single_word"])
        and unicodedata.is_normalized("NFC", token["content"])
        and (spec.byte_level or not token["normalized"])
    ]
    normalized = any(token["normalized"] for token in plain)
    return [token for token in plain if token["normalized"] == normalized]


def _can_overlap(one: str, other: str) -> bool:
    ends = range(1, min(len(one), len(other)))
    return one in other or other in one or any(one.endswith(other[:n]) or other.endswith(one[:n]) for n in ends)
