"""A table of the runs of words in many strings, and the search for them in documents."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.words.runs import Words

# A string with fewer words is likely to occur by chance.
LEAST_WORDS = 8
# In twentieths of a word: what a Chinese character, a Thai letter, and a number that only counts on say.
_WORD, _CHARACTER, _LETTER, _COUNTING = 20, 14, 8, 5
_NUMBERS = {int.from_bytes(b"%d" % number, "little"): number for number in range(1000)}
# By the first two bytes of their UTF-8.
_UNSPACED = (
    (0xE0B8, 0xE0BF, _LETTER),
    (0xE180, 0xE182, _LETTER),
    (0xE19E, 0xE19F, _LETTER),
    (0xE380, 0xE9BF, _CHARACTER),
    (0xF0A0, 0xF0BF, _CHARACTER),
)
NONE = -1
_SCRAMBLE = np.uint64(0xBF58476D1CE4E5B9)


class _Sieve:
    """Two tables with a bit for each value of a hash's first bits, the second after a scramble.

    Each passes all members and about 2% of other hashes, so few are left to search for.
    """

    def __init__(self, members: Ints) -> None:
        bits = min(34, len(members).bit_length() + 5)
        self._shift = np.uint64(64 - bits)
        self._tables = np.zeros((2, 1 << bits - 3), np.uint8)
        for start in range(0, len(members), 1 << 20):
            some = members[start : start + (1 << 20)]
            np.bitwise_or.at(self._tables[0], *self._places(some))
            np.bitwise_or.at(self._tables[1], *self._places(some * _SCRAMBLE))

    def _places(self, hashes: Ints) -> tuple[Ints, Ints]:
        first = (hashes >> self._shift).view(np.int64)
        return first >> 3, np.uint8(1) << (first.astype(np.uint8) & np.uint8(7))

    def _passing(self, table: int, hashes: Ints) -> Ints:
        places, bit = self._places(hashes)
        return np.flatnonzero((self._tables[table].take(places) & bit) != 0)

    def passing(self, hashes: Ints) -> Ints:
        first = self._passing(0, hashes)
        return first[self._passing(1, hashes[first] * _SCRAMBLE)]


def _weights(words: Words) -> Ints:
    lead = words.heads & np.uint64(0xFF)
    pair = lead << np.uint64(8) | words.heads >> np.uint64(8) & np.uint64(0xFF)
    weights = np.full(len(lead), _WORD)
    for first, last, weight in _UNSPACED:
        weights[(pair >= first) & (pair <= last)] = weight
    digits = np.flatnonzero((lead >= ord("0")) & (lead <= ord("9")))
    numbers = np.full(len(lead), np.nan)
    numbers[digits] = [_NUMBERS.get(head, np.nan) for head in words.heads[digits].tolist()]
    weights[1:][np.abs(np.diff(numbers)) == 1] = _COUNTING
    return weights


@dataclass(frozen=True)
class StringPhrases:
    """The phrases of some strings, each with the string that it is from. Those of an odd size also have `openings`."""

    hashes: Ints
    owners: Ints
    openings: Ints
    odd_sizes: set[int]
    is_too_short: Mask


def phrases_of(words: Words, size: int) -> StringPhrases:
    """Every shortest run that says as much as `size` words, and each whole string that says less, but enough."""
    rows = words.hashes
    before = arrays.offsets_of(_weights(words))
    starts = np.arange(len(rows.values))
    ends = np.searchsorted(before, before[:-1] + size * _WORD)
    fits = ends <= rows.offsets[rows.owners(starts) + 1]
    totals = np.diff(before[rows.offsets])
    is_too_short = totals < min(LEAST_WORDS, size) * _WORD
    short = np.flatnonzero(~is_too_short & (totals < size * _WORD))
    sizes = np.concatenate([(ends - starts)[fits], rows.lengths[short]])
    starts = np.concatenate([starts[fits], rows.offsets[short]])
    openings = words.runs_at(starts[sizes != size], min(LEAST_WORDS, size))
    odd_sizes = set(np.unique(sizes).tolist()) - {size}
    return StringPhrases(words.runs_at(starts, sizes), rows.owners(starts), openings, odd_sizes, is_too_short)


@dataclass(frozen=True)
class Phrases:
    """`hashes` is sorted, and `labels` has a number for each. `openings` has the starts of those of `odd_sizes`."""

    size: int
    odd_sizes: list[int]
    hashes: Ints
    labels: Ints
    openings: Ints

    @classmethod
    def sorted(cls, size: int, odd_sizes: list[int], hashes: Ints, labels: Ints, openings: Ints) -> "Phrases":
        """A phrase that has several labels keeps the lowest."""
        order = np.argsort(hashes)
        hashes = hashes[order]
        labels = labels[order]
        del order
        firsts = np.flatnonzero(arrays.changes(hashes))
        return cls(size, odd_sizes, hashes[firsts], np.minimum.reduceat(labels, firsts), np.sort(openings))

    @cached_property
    def _sieves(self) -> tuple[_Sieve, _Sieve]:
        return _Sieve(self.hashes), _Sieve(self.openings)

    def search(self, words: Words) -> Ints:
        """For each document, the lowest label among the phrases that it holds, or NONE."""
        found = np.full(len(words.hashes), NONE, np.int64)
        if not len(self.hashes):
            return found
        candidates = [(self._sieves[0].passing(words.runs(self.size)), self.size)]
        if len(self.openings):
            opened = self._sieves[1].passing(words.runs(min(LEAST_WORDS, self.size)))
            for size in self.odd_sizes:
                candidates.append((opened[self._sieves[0].passing(words.runs_at(opened, size))], size))
        for starts, size in candidates:
            starts = words.fit(starts, size)
            hashes = words.runs_at(starts, size)
            order = np.argsort(hashes)  # a search in order spares the cache
            places = np.minimum(np.searchsorted(self.hashes, hashes[order]), len(self.hashes) - 1)
            hits = np.flatnonzero(self.hashes[places] == hashes[order])
            owners = words.hashes.owners(starts[order[hits]])
            # Without its sign, NONE is the largest number.
            np.minimum.at(found.view(np.uint64), owners, self.labels[places[hits]].astype(np.uint64))
        return found
