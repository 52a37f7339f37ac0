"""The fast engine: gigatoken, kept to the tokenizers and the texts on which it equals `tokenizers`."""

import os
import unicodedata
from typing import Any

import ahocorasick_rs
import msgspec
import numpy as np
import psutil
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, code_points, take
from pipeline.tokenizer.declared import FLAGS
from pipeline.tokenizer.engine import Engine
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.surfaces import Surfaces
from pipeline.tokenizer.template import steps

_CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Its cache of words has no bound, so the engine is loaded afresh when the process has grown this much.
_GROWTH_BYTES = 140 << 20
_CHECK_EVERY_CHARACTERS = 4 << 20
# Stands between texts as an added token. It is unassigned, so a text that holds it goes to the reference.
_SEPARATOR = "\U0010fffe"
_UNSEEN, _SAFE, _RISKY = 2, 0, 1


def unsupported(spec: Spec) -> str | None:
    """Why this tokenizer's shape is not one that the parity tests cover, or None if it is."""
    model = spec.model
    if spec.model_type != "BPE" or not spec.byte_level:
        return f"its {spec.model_type} model is not a byte-level BPE"
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"):
        if model.get(option):
            return f"its model sets {option}"
    # Of two equal merges, the engines give different ones the say.
    if len({merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]}) < len(model["merges"]):
        return "it lists a merge twice"
    if Surfaces.of_spec(spec).missing_bytes():
        return "its vocabulary lacks some bytes"
    if spec.step_types("normalizer") not in ([], ["NFC"]):
        return "it has a normalizer other than NFC"
    if not _known_split(list(steps(spec.stored.get("pre_tokenizer")))):
        return "it splits text in neither the GPT-2 nor the cl100k way"
    return None


def _known_split(split: list[dict[str, Any]]) -> bool:
    if not split or split[-1]["type"] != "ByteLevel" or split[-1].get("add_prefix_space", True):
        return False
    if split[-1].get("use_regex", True):
        return len(split) == 1
    first = split[0]
    return (
        len(split) == 2
        and first.get("pattern") == {"Regex": _CL100K}
        and (first.get("behavior"), first.get("invert")) in (("Isolated", False), ("Removed", True))
    )


class GigatokenEngine:
    """Hands a text to `reference` if it holds a character or an added token that the two treat apart."""

    name = "gigatoken"

    def __init__(self, spec: Spec, special_tokens: str, reference: Engine) -> None:
        self._reference = reference
        self._nfc = bool(spec.step_types("normalizer"))
        self._classes = np.full(0x110000, _UNSEEN, np.uint8)
        self._classes[:0x80] = _SAFE
        tokens = list(spec.added.values())
        # `tokenizers` matches in two passes, raw then normalized, and has flags that gigatoken
        # lacks. So gigatoken gets the plain tokens of one pass, and always matches those.
        plain = [
            token
            for token in tokens
            if not (token["lstrip"] or token["rstrip"] or token["single_word"])
            and (special_tokens == "match" or not token["special"])
            and unicodedata.is_normalized("NFC", token["content"])
        ]
        normalized = any(token["normalized"] for token in plain)
        given = [token for token in plain if token["normalized"] == normalized]
        # In text mode a special token's string matters only where it could hide a token that does match.
        matching = {character for t in tokens if not t["special"] for character in t["content"]}
        others = {
            form
            for token in tokens
            if token not in given
            for form in (token["content"], unicodedata.normalize("NFC", token["content"]))
            if special_tokens == "match" or not matching.isdisjoint(form)
        }
        self._others = ahocorasick_rs.BytesAhoCorasick(sorted(map(str.encode, others))) if others else None
        self._separator_id = spec.size
        given.append(dict.fromkeys(FLAGS, False) | {"id": spec.size, "content": _SEPARATOR})
        self._json = msgspec.json.encode(
            spec.effective | {"added_tokens": given, "normalizer": None, "post_processor": None}
        )
        self._backend = self._load()
        self._unchecked = 0
        self._ceilings: dict[int, int] = {}

    def _load(self) -> Any:
        import gigatoken

        return gigatoken.Tokenizer.from_json(self._json).backend

    def encode(self, texts: pa.Array) -> Ragged:
        data = Ragged.of(texts)
        self._bound_cache(len(data.values))
        is_odd = np.zeros(len(data), bool)
        is_odd[data.owners(self._odd_places(data.values))] = True
        odd, plain = np.flatnonzero(is_odd), np.flatnonzero(~is_odd)
        if not len(odd):
            return self._encode_joined(data)
        both = Ragged.joined([self._encode_joined(data.take(plain)), self._reference.encode(take(texts, odd))])
        return both.take(np.argsort(np.concatenate([plain, odd]), kind="stable"))

    def _encode_joined(self, texts: Ragged) -> Ragged:
        """One call for all: `encode_batch` is no faster, and imports awkward, which takes 0.3 s."""
        ids = self._backend.encode(texts.terminated(np.frombuffer(_SEPARATOR.encode(), np.uint8)).tobytes())
        ends = np.flatnonzero(ids == self._separator_id)
        return Ragged(ids, np.append(0, np.column_stack([ends, ends + 1]))).take(np.arange(0, 2 * len(ends), 2))

    def _odd_places(self, data: Ints) -> Ints:
        places, points = code_points(data)
        for point in np.flatnonzero(np.bincount(points[self._classes[points] == _UNSEEN])).tolist():
            self._classes[point] = _RISKY if self._is_risky(chr(point)) else _SAFE
        matches = self._others.find_matches_as_indexes(data.data, overlapping=True) if self._others else []
        return np.append(places[self._classes[points] == _RISKY], np.array(matches, np.int64).reshape(-1, 3)[:, 1])

    def _is_risky(self, character: str) -> bool:
        # The two libraries have the tables of different Unicode versions, both newer than Python's.
        category = unicodedata.category(character)
        if category == "Cn":
            return True
        # gigatoken runs without the normalizer, so it may only see text that NFC leaves alone:
        # no marks, no Hangul jamo (which compose too), and nothing that NFC replaces.
        return self._nfc and (
            category[0] == "M" or "\u1100" <= character <= "\u11ff" or not unicodedata.is_normalized("NFC", character)
        )

    def _bound_cache(self, characters: int) -> None:
        self._unchecked += characters
        if self._unchecked < _CHECK_EVERY_CHARACTERS:
            return
        self._unchecked = 0
        resident = psutil.Process().memory_info().rss
        if resident > self._ceilings.setdefault(os.getpid(), resident + _GROWTH_BYTES):
            self._backend = None
            self._backend = self._load()
            # What the allocator keeps is not cache, and must not cause a reload at every check.
            floor = psutil.Process().memory_info().rss + _GROWTH_BYTES // 4
            self._ceilings[os.getpid()] = max(self._ceilings[os.getpid()], floor)
