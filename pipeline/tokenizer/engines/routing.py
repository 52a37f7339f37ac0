"""Share a batch out between a fast engine and the reference, and encode large texts in pieces."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import ahocorasick_rs
import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, code_points, offsets_of
from pipeline.tokenizer.engines.families import Prefix, prefix_of, split_of
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import steps

# The last byte of a character that is neither whitespace nor `▁`. Some blocks of punctuation are left out with them.
_AFTER_INK = rb"(?<=[!-~\x80-\xbf])(?<!\xc2[\x85\xa0])(?<![\xe1-\xe3][\x80\x81\x96\x9a].)"
_LETTER = rb"[A-Za-z\xc3-\xdf\xe0\xe4-\xed]"
# An engine needs tens of times the memory of the text that it is given at once.
PIECE_BYTES = 1 << 20
_CALL_BYTES = 3 * PIECE_BYTES
# What is cut out around an odd place, at the least.
_MARGIN = 512


@dataclass(frozen=True)
class Cuts:
    """A cut falls at the start of `pattern`'s group. The `dropped` bytes there are put back by the tokenizer itself."""

    pattern: re.Pattern[bytes]
    dropped: int = 0


def find_cuts(spec: Spec, special_tokens: str) -> Cuts | None:
    """Where a text can be cut in two without changing its ids.

    Every split that is listed here starts a new word at a space that follows something else, and no
    word looks further ahead than its own run of whitespace. A byte-level split also ends a word at a
    lone line break. Where there is no split, as in SentencePiece, the vocabulary must have no entry
    that spans the place. Added tokens are matched first, so none may span it or reach across it.

    None if no place is known to be safe.
    """
    cuts = _for_model(spec)
    if cuts is None:
        return None
    for content, token in spec.added.items():
        data = content.encode()
        if any(0 < match.start(1) - 1 < len(data) for match in cuts.pattern.finditer(b"a%sa" % data)):
            return None
        is_matched = special_tokens == "match" or not token["special"]
        if is_matched and (token["rstrip"] or token["single_word"] or (token["lstrip"] and re.match(_LETTER, data))):
            return None
        if not spec.byte_level and b" " in data:
            return None
    return cuts


def _for_model(spec: Spec) -> Cuts | None:
    normalizers = spec.step_types("normalizer")
    split = list(steps(spec.stored.get("pre_tokenizer")))
    kinds = [step["type"] for step in split]
    if spec.byte_level:
        has_digits = (
            kinds == ["Digits", "ByteLevel"]
            and split[1].get("use_regex", True)
            and not split[1].get("add_prefix_space", True)
        )
        if normalizers in ([], ["NFC"]) and (has_digits or split_of(spec)):
            return Cuts(re.compile(rb"%s\n?((?<!\n) |(?<=\n)%s)" % (_AFTER_INK, _LETTER), re.DOTALL))
        return None
    # Beside an added token, a stretch of text may get a `▁` of its own.
    before, after = ({content.encode()[end] for content in spec.added} for end in (-1, 0))
    if kinds == ["BertPreTokenizer"] and normalizers in ([], ["BertNormalizer"]):
        return Cuts(_between(set(), set()))
    if spec.model_type == "BPE" and (prefix := prefix_of(spec)) and not spec.model.get("ignore_merges"):
        spanning = (
            match[0] for token in spec.model_vocab if "▁" in token[1:] for match in re.finditer("[^▁](?=▁)", token)
        )
        before |= {character.encode()[-1] for character in spanning}
        has_marks = "▁" in spec.model_vocab  # or it would be spelled in bytes, or fused into an unk
        return Cuts(_between(before, after), dropped=int(prefix is Prefix.EVERY_STRETCH)) if has_marks else None
    if (
        kinds in (["Metaspace"], ["WhitespaceSplit", "Metaspace"])
        and split[-1].get("split", True)
        and normalizers in ([], ["Precompiled"])
    ):
        beyond_ascii = set(range(0x80, 0x100))  # a precompiled map may turn those into anything
        return Cuts(_between(before | beyond_ascii, after | beyond_ascii))
    return None


def _between(not_before: set[int], not_after: set[int]) -> re.Pattern[bytes]:
    before, after = (b"".join(rb"\x%02x" % byte for byte in sorted({0, *side})) for side in (not_before, not_after))
    return re.compile(rb"%s(?<![%s])( )(?![%s])(?=%s)" % (_AFTER_INK, before, after, _LETTER), re.DOTALL)


class FastEngine(Protocol):
    name: str

    def odd_places(self, utf8: Ints) -> Ints:
        """Where the text has something on which the engine may differ from the reference."""

    def encode(self, texts: Ragged) -> Ragged:
        """Of texts that have no odd place."""

    def encode_ended(self, texts: Ragged, end: int) -> Ragged: ...


class Oddities:
    """Finds strings, and characters for which `is_odd` holds. That is asked once for each, when it is first seen."""

    def __init__(self, strings: set[str], is_odd: Callable[[str], bool] | None) -> None:
        self._strings = ahocorasick_rs.BytesAhoCorasick(sorted(map(str.encode, strings))) if strings else None
        self._is_odd = is_odd
        self._seen = np.zeros(0x110000, bool)
        self._odd = np.zeros(0x110000, bool)
        # Accented Latin letters are common, and seldom odd. Leaving them out spares most of the work.
        first = next((chr(point) for point in range(0x80, 0x800) if is_odd and is_odd(chr(point))), "\u0800")
        self._least_lead = first.encode()[0]

    def places(self, utf8: Ints) -> Ints:
        matches = self._strings.find_matches_as_indexes(utf8.data, overlapping=True) if self._strings else []
        found: list[Ints] = [np.array(matches, np.int64).reshape(-1, 3)[:, 1]]
        if self._is_odd is None:
            return found[0]
        for start, block in _whole_characters(utf8):
            places, points = code_points(block, self._least_lead)
            for point in set(points[~self._seen[points]].tolist()):
                self._seen[point] = True
                self._odd[point] = self._is_odd(chr(point))
            found.append(start + places[self._odd[points]])
        return np.concatenate(found)


def _whole_characters(utf8: Ints) -> Iterator[tuple[int, Ints]]:
    start = 0
    while start < len(utf8):
        end = start + _CALL_BYTES
        while end < len(utf8) and utf8[end] & 0xC0 == 0x80:
            end += 1
        yield start, utf8[start:end]
        start = end


class Router:
    """Only the piece of a text around an odd place goes to the reference."""

    def __init__(self, reference: Engine, fast: FastEngine | None, cuts: Cuts | None) -> None:
        self.name = (fast or reference).name
        self._reference = reference
        self._fast = fast
        self._cuts = cuts

    def encode(self, texts: pa.Array) -> Ragged:
        data = Ragged.of(texts)
        return self._in_pieces(data, self._odd_places(data))

    def encode_ended(self, texts: pa.Array, end: int) -> Ragged:
        data = Ragged.of(texts)
        odd = self._odd_places(data)
        if self._fast and not len(odd) and data.lengths.max(initial=0) <= PIECE_BYTES:
            return self._fast.encode_ended(data, end)
        return self._in_pieces(data, odd).ended(end)

    def _odd_places(self, data: Ragged) -> Ints:
        return self._fast.odd_places(data.values) if self._fast else np.zeros(0, np.int64)

    def _in_pieces(self, data: Ragged, odd: Ints) -> Ragged:
        cuts = self._cut_places(data, odd)
        dropped = self._cuts.dropped if self._cuts else 0
        borders = (
            np.sort(np.concatenate([data.offsets, cuts, cuts + dropped]), kind="stable") if len(cuts) else data.offsets
        )
        pieces = Ragged(data.values, borders)
        ways = np.full(len(borders) - 1, int(self._fast is None), np.int8)
        ways[pieces.owners(odd)] = 1
        ways[np.searchsorted(borders, cuts)] = -1  # what lies between a cut and the next piece
        ends = (np.flatnonzero(np.diff(borders[:-1] // _CALL_BYTES)) + 1).tolist() if len(cuts) else []
        calls = zip([0, *ends], [*ends, len(pieces)], strict=True)
        ids = Ragged.joined([self._encode(pieces.rows(start, end), ways[start:end]) for start, end in calls])
        return Ragged(ids.values, ids.offsets[np.arange(len(data) + 1) + 2 * np.searchsorted(cuts, data.offsets)])

    def _encode(self, pieces: Ragged, ways: Ints) -> Ragged:
        if self._fast and not ways.any():
            return self._fast.encode(pieces)
        fast = np.flatnonzero(ways == 0)
        slow = np.flatnonzero(ways == 1)
        found = [self._fast.encode(pieces.take(fast))] if self._fast else []
        found.append(self._reference.encode((pieces if len(slow) == len(pieces) else pieces.take(slow)).as_strings()))
        order = np.concatenate([fast, slow])
        ids = Ragged.joined(found)
        lengths = np.zeros(len(pieces), np.int64)
        lengths[order] = ids.lengths
        return Ragged(
            ids.take(np.argsort(order, kind="stable")).values if len(fast) else ids.values, offsets_of(lengths)
        )

    def _cut_places(self, data: Ragged, odd: Ints) -> Ints:
        """The first safe place after each one where a cut is wanted."""
        if self._cuts is None:
            return np.zeros(0, np.int64)
        lengths = data.lengths
        wanted: set[int] = set()
        for row in np.flatnonzero(lengths > PIECE_BYTES).tolist():
            wanted.update(range(data.offsets[row] + PIECE_BYTES, data.offsets[row + 1], PIECE_BYTES))
        near = set((odd[lengths[data.owners(odd)] > 4 * _MARGIN] // _MARGIN).tolist())
        wanted.update(step * _MARGIN for cell in near for step in (cell - 1, cell + 1) if step > 0 and step not in near)
        cuts = [-2]
        text = data.values.data
        places = sorted(place for place in wanted if place < len(data.values))
        for place, limit in zip(places, [*places[1:], len(text)], strict=False):
            row = int(data.owners(np.array([place]))[0])
            start, end = data.offsets[row : row + 2].tolist()
            # Within the text alone, so that the pattern sees nothing of its neighbours.
            found = self._cuts.pattern.search(text[start:end], max(place, cuts[-1] + 2) - start, limit + 2 - start)
            if found:
                cuts.append(start + found.start(1))
        return np.array(cuts[1:], np.int64)
