"""The words of documents as hashes, and from those the hash of any run of words."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.words.fold import END, Normalizer, fold_ascii

# So many tokens at a time keep the arrays in the processor's cache.
_CHUNK_TOKENS = 1 << 16
_BASE = 0x9E3779B97F4A7C15
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)


@cache
def _powers(bits: int) -> tuple[Ints, Ints]:
    """Of the base from the first, and of its inverse from the zeroth, modulo 2^64."""
    inverse = np.cumprod(np.full(1 << bits, pow(_BASE, -1, 2**64), np.uint64)) * np.uint64(_BASE)
    return np.cumprod(np.full(1 << bits, _BASE, np.uint64)), inverse


@dataclass(frozen=True)
class Words:
    """A hash for each word of each document. A run's hash is a polynomial in those, so running sums give any.

    `heads` has the first eight bytes of each word, as a little-endian number.
    """

    hashes: Ragged
    heads: Ints

    @cached_property
    def _sums(self) -> tuple[Ints, Ints]:
        values = self.hashes.values
        powers, inverse = _powers(len(values).bit_length())
        sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(values * powers[: len(values)], out=sums[1:])
        return sums, inverse

    def runs_at(self, starts: Ints, sizes: Ints | int) -> Ints:
        sums, inverse = self._sums
        runs: Ints = (sums[np.minimum(starts + sizes, len(sums) - 1)] - sums[starts]) * inverse[starts]
        return runs

    def runs(self, size: int) -> Ints:
        """The run from each word on. Ask `fit` which of them end within their document."""
        (sums, inverse) = self._sums
        runs = np.zeros(len(self.hashes.values), np.uint64)
        whole = runs[: max(0, len(sums) - size)]
        np.subtract(sums[size:], sums[: len(whole)], out=whole)
        whole *= inverse[: len(whole)]
        return runs

    def fit(self, starts: Ints, size: int) -> Ints:
        """Those of the starts that have so many words left in their document."""
        return starts[starts + size <= self.hashes.offsets[self.hashes.owners(starts) + 1]]


class WordReader:
    """`spellings` has, for each id, the bytes that it adds to a text."""

    def __init__(self, spellings: Iterable[bytes], *, signs: bool = False) -> None:
        self._signs = signs
        self._spellings = fold_ascii([*spellings, END], signs=signs)
        self._normalizer = Normalizer(signs=signs)

    def of_ids(self, ids: Ragged) -> Iterator[Words]:
        """A few documents at a time."""
        for chunk in ids.chunks(_CHUNK_TOKENS):
            ended = np.insert(chunk.values.astype(np.int32), chunk.offsets[1:], len(self._spellings) - 1)
            yield self._split(Ragged(ended, chunk.offsets + np.arange(len(chunk) + 1)).spell(self._spellings))

    def of_utf8(self, texts: Ragged) -> Iterator[Words]:
        for chunk in texts.chunks(4 * _CHUNK_TOKENS):
            yield self._split(fold_ascii((text + END for text in chunk.as_binary().to_pylist()), signs=self._signs))

    def _split(self, text: Ragged) -> Words:
        text = self._normalizer.fold(text)
        data = np.full(len(text.values) + 9, 0x20, np.uint8)
        data[1:-8] = text.values
        is_letter = data != 0x20
        edges = np.flatnonzero(is_letter[1:] != is_letter[:-1])
        starts = edges[0::2].copy()
        hashes, heads = _hash_words(data[1:], starts, edges[1::2] - starts)
        return Words(Ragged(hashes, np.searchsorted(starts, text.offsets)), heads)


def _hash_words(data: Ints, starts: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Their hashes and their heads. Eight bytes at a time. `data` has that many to spare at its end."""
    eights = np.ndarray(len(data) - 7, "<u8", data.data, strides=(1,))
    hashes: Ints = eights[starts] & _MASKS.take(sizes, mode="clip")
    heads = hashes.copy()
    if len(long := np.flatnonzero(sizes > 8)):
        counts = (sizes[long] - 1) >> 3
        steps = 8 + 8 * arrays.ranks(counts)
        rest = eights[np.repeat(starts[long], counts) + steps]
        rest &= _MASKS.take(np.repeat(sizes[long], counts) - steps, mode="clip")
        rest += steps.astype(np.uint64) * np.uint64(_BASE)
        hashes[long] += np.add.reduceat(arrays.scramble(rest), arrays.offsets_of(counts)[:-1])
    return arrays.scramble(hashes), heads
