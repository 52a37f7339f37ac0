"""Find what a document repeats within itself: lines, paragraphs and runs of words (n-grams).

The usual way is a Python set or Counter for each document, which is slow. Here every item gets a hash that includes its
document's index, and one sort of all those hashes brings each document's equal items together.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from pipeline import arrays
from pipeline.arrays import Ints, Mask

Floats = npt.NDArray[np.float64]
# Gopher's rules look at the commonest run of 2 to 4 words, and at all repeated runs of 5 to 10 words.
TOP_SIZES = range(2, 5)
REPEATED_SIZES = range(5, 11)
_BASE = 0x9E3779B97F4A7C15
# Shorter inputs all share the table of powers of this size.
_MIN_POWER_BITS = 18


class SpanHasher:
    """Hashes any span of an array in constant time. It keeps running sums of a polynomial, as runs.py explains."""

    def __init__(self, values: Ints) -> None:
        powers, self._inverse_powers = _powers(max(_MIN_POWER_BITS, len(values).bit_length()))
        self._sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(powers[: len(values)] * values, out=self._sums[1:])

    def hashes(self, starts: Ints, ends: Ints) -> Ints:
        """Return the hash of `values[starts[i]:ends[i]]`, for each i."""
        return arrays.scramble((self._sums[ends] - self._sums[starts]) * self._inverse_powers[starts])


def repeats(hashes: Ints, owners: Ints) -> Mask:
    """Say which items equal an earlier item of the same document. In "a b a a", those are the last two."""
    order, is_first = _group_equal(arrays.scramble(hashes + owners.astype(np.uint64)))
    is_repeat = np.zeros(len(hashes), bool)
    is_repeat[order] = ~is_first
    return is_repeat


class RunCharacters(NamedTuple):
    """How many characters of each document lie in runs of words that it repeats, by the size of the run."""

    # For TOP_SIZES: the length of the commonest run, with a space between its words, times how often it occurs.
    commonest: dict[int, Floats]
    # For REPEATED_SIZES: the length, without spaces, of all runs that have occurred before. None counts twice.
    repeated: dict[int, Floats]


def repeated_runs(words: Ints, lengths: Ints, owners: Ints, document_count: int) -> RunCharacters:
    """Measure the repeated runs of each document, from each word's hash, length in characters and document.

    In "to be or to be", the commonest run of two words is "to be". Its 5 characters occur twice, which gives 10.

    The sizes are handled in ascending order. A run can only occur twice if the run that is one word shorter does, so
    each size looks only at the starts that the size before it found repeated. In ordinary prose, few are left.
    """
    characters_before = arrays.offsets_of(lengths)
    document_offsets = np.searchsorted(owners, np.arange(document_count + 1))
    # The words at which a repeated run may still start, and the hash of the run so far from each.
    starts = np.arange(len(words))
    keys = arrays.scramble(words + owners.astype(np.uint64))
    result = RunCharacters({}, {})
    for size in (*TOP_SIZES, *REPEATED_SIZES):
        # Extend each run by one word, unless its document ends first.
        fits = starts + size <= document_offsets[owners[starts] + 1]
        starts = starts[fits]
        keys = arrays.scramble(keys[fits] * np.uint64(_BASE) + words[starts + size - 1])
        order, is_first = _group_equal(keys)
        occurrences = np.diff(np.flatnonzero(is_first), append=len(order))
        is_repeated = occurrences > 1

        if size in TOP_SIZES:
            # A run's score has its count in the upper 32 bits, and `len(words) - start` in the lower. So the highest
            # score is the commonest run, and of those the earliest. A document without a repeated run
            # keeps its initial score, which stands for its first run, counted once.
            first_starts = starts[order[is_first][is_repeated]]
            best = (1 << 32) + len(words) - document_offsets[:-1]
            np.maximum.at(best, owners[first_starts], (occurrences[is_repeated] << 32) + len(words) - first_starts)
            best_counts = best >> 32
            best_starts = len(words) - (best & (2**32 - 1))
            best_ends = np.minimum(best_starts + size, len(words))
            characters = characters_before[best_ends] - characters_before[best_starts] + (size - 1)
            has_a_run = np.diff(document_offsets) >= size
            result.commonest[size] = (best_counts * characters * has_a_run).astype(np.float64)
        else:
            later_starts = _without_overlaps(starts[np.sort(order[~is_first])], size)
            characters = characters_before[later_starts + size] - characters_before[later_starts]
            result.repeated[size] = np.bincount(owners[later_starts], characters, document_count).astype(float)

        still_repeated = np.sort(order[np.repeat(is_repeated, occurrences)])
        starts = starts[still_repeated]
        keys = keys[still_repeated]
    return result


def _group_equal(keys: Ints) -> tuple[Ints, Mask]:
    """Return the indices of the keys with equal keys together, and which of those indices is the first of its group.

    For the keys x y x, that is [0, 2, 1] and [True, False, True], if x sorts first.

    This is a stable `argsort`, done faster: the lowest bits of each key are replaced with its index, and the values are
    sorted. The keys are random hashes, so they can spare those bits.
    """
    index_bits = np.uint64(len(keys).bit_length())
    tagged = np.sort((keys >> index_bits << index_bits) | np.arange(len(keys), dtype=np.uint64))
    sorted_keys = tagged >> index_bits
    indices = tagged - (sorted_keys << index_bits)
    return indices.astype(np.int64), arrays.changes(sorted_keys)


def _without_overlaps(starts: Ints, size: int) -> Ints:
    """Take runs from left to right, and skip those that overlap one taken. Of [0, 1, 5, 6], size 5 keeps [0, 5]."""
    next_free = np.searchsorted(starts, starts + size).tolist()
    taken = []
    index = 0
    while index < len(next_free):
        taken.append(index)
        index = next_free[index]
    return starts[taken]


@cache
def _powers(bits: int) -> tuple[Ints, Ints]:
    """Return B^1, B^2, ... and B^-1, B^-2, ... for the base B, each with 2^bits entries."""
    powers = np.cumprod(np.full(1 << bits, _BASE, np.uint64))
    inverse_powers = np.cumprod(np.full(1 << bits, pow(_BASE, -1, 2**64), np.uint64))
    return powers, inverse_powers
