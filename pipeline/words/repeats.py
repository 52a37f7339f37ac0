"""Find what a document repeats: lines, paragraphs and runs of words. All is done by sorting hashes."""

from functools import cache

import numpy as np
import numpy.typing as npt

from pipeline import arrays
from pipeline.arrays import Ints, Mask

Floats = npt.NDArray[np.float64]
TOP_SIZES = range(2, 5)
REPEATED_SIZES = range(5, 11)
_BASE = 0x9E3779B97F4A7C15


@cache
def _powers(bits: int) -> tuple[Ints, Ints]:
    """Of the base and of its inverse."""
    up, down = (np.cumprod(np.full(1 << bits, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64)))
    return up, down


class Spans:
    """The hash of any stretch of these values, from one sum of their prefixes."""

    def __init__(self, values: Ints) -> None:
        powers, self._inverses = _powers(max(18, len(values).bit_length()))
        self._sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(powers[: len(values)] * values, out=self._sums[1:])

    def hashes(self, starts: Ints, ends: Ints) -> Ints:
        return arrays.scramble((self._sums[ends] - self._sums[starts]) * self._inverses[starts])


def _in_groups(keys: Ints) -> tuple[Ints, Mask]:
    """The places, with equal keys together and in order, and which of them is the first of its key."""
    bits = np.uint64(len(keys).bit_length())
    tagged = np.sort(keys >> bits << bits | np.arange(len(keys), dtype=np.uint64))
    return (tagged - (tagged >> bits << bits)).astype(np.int64), arrays.changes(tagged >> bits)


def repeats(hashes: Ints, owners: Ints) -> Mask:
    """Which items equal an earlier one of their document."""
    order, is_first = _in_groups(arrays.scramble(hashes + owners.astype(np.uint64)))
    is_repeat = np.zeros(len(hashes), bool)
    is_repeat[order] = ~is_first
    return is_repeat


def repeated_runs(words: Ints, lengths: Ints, owners: Ints, count: int) -> tuple[dict[int, Floats], dict[int, Floats]]:
    """By the size of a run: the characters that each document's commonest one takes, and those of all repeated ones.

    A run can only occur twice if its start does, so each size looks at fewer places.
    """
    before = arrays.offsets_of(lengths)
    borders = np.searchsorted(owners, np.arange(count + 1))
    places = np.arange(len(words))
    keys = arrays.scramble(words + owners.astype(np.uint64))
    tops = {}
    repeated = {}
    for size in (*TOP_SIZES, *REPEATED_SIZES):
        fits = places + size <= borders[owners[places] + 1]
        places = places[fits]
        keys = arrays.scramble(keys[fits] * np.uint64(_BASE) + words[places + size - 1])
        order, is_first = _in_groups(keys)
        occurrences = np.diff(np.flatnonzero(is_first), append=len(order))
        if size in TOP_SIZES:
            firsts = places[order[is_first][occurrences > 1]]
            best = (1 << 32) + len(words) - borders[:-1]  # the first run, once
            np.maximum.at(best, owners[firsts], (occurrences[occurrences > 1] << 32) + len(words) - firsts)
            starts = len(words) - (best & 2**32 - 1)
            characters = before[np.minimum(starts + size, len(words))] - before[starts] + size - 1
            tops[size] = ((best >> 32) * characters * (np.diff(borders) >= size)).astype(np.float64)
        else:
            starts = _without_overlaps(places[np.sort(order[~is_first])], size)
            repeated[size] = np.bincount(owners[starts], before[starts + size] - before[starts], count).astype(float)
        twice = np.sort(order[np.repeat(occurrences > 1, occurrences)])
        places = places[twice]
        keys = keys[twice]
    return tops, repeated


def _without_overlaps(starts: Ints, size: int) -> Ints:
    """Walking forward, a run that is taken is jumped over."""
    following = np.searchsorted(starts, starts + size).tolist()
    taken = []
    place = 0
    while place < len(following):
        taken.append(place)
        place = following[place]
    return starts[taken]
