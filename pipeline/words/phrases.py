"""A table of the runs of words in many strings, and the search for them in documents."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.words.runs import Words

# A string with fewer words is likely to occur by chance.
LEAST_WORDS = 8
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


def phrases_of(words: Words, size: int) -> tuple[Ints, Ints, Ints]:
    """Every run of `size` words, and every whole string that is shorter and has at least LEAST_WORDS.

    Returns their hashes, the string that each is from, and the hashes of the shorter strings' starts.
    """
    rows = words.hashes
    starts = words.fit(np.arange(len(rows.values)), size)
    short = np.flatnonzero((rows.lengths >= LEAST_WORDS) & (rows.lengths < size))
    hashes = np.concatenate([words.runs_at(starts, size), words.runs_at(rows.offsets[short], rows.lengths[short])])
    return hashes, np.concatenate([rows.owners(starts), short]), words.runs_at(rows.offsets[short], LEAST_WORDS)


@dataclass(frozen=True)
class Phrases:
    """`hashes` is sorted, and `labels` has a number for each. `openings` has the starts of the shorter strings."""

    size: int
    hashes: Ints
    labels: Ints
    openings: Ints

    @classmethod
    def sorted(cls, size: int, hashes: Ints, labels: Ints, openings: Ints) -> "Phrases":
        """A phrase that has several labels keeps the lowest."""
        order = np.argsort(hashes)
        hashes = hashes[order]
        labels = labels[order]
        del order
        firsts = np.flatnonzero(arrays.changes(hashes))
        return cls(size, hashes[firsts], np.minimum.reduceat(labels, firsts), np.sort(openings))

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
            opened = self._sieves[1].passing(words.runs(LEAST_WORDS))
            for size in range(LEAST_WORDS, self.size):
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
