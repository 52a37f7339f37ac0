"""Hash the words of documents, and from those hashes any run of consecutive words (an n-gram).

`WordReader` turns token ids or UTF-8 into `Words`: it looks up each token's bytes, folds them (see fold.py), splits
them at spaces, and hashes each word.

The hash of a run is a polynomial in the hashes of its words. For the words a, b, c and the base B:

    hash(a b c) = a*B + b*B^2 + c*B^3        modulo 2^64

`Words` keeps the running sums of `word[i] * B^(i+1)` over all its words. The hash of the run from word i up to word j
is then `(sums[j] - sums[i]) * B^-i`, which takes the same time for a run of any length. B is odd, so it has an inverse.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.selection.words.fold import END, Normalizer, fold_ascii

# Working on this many tokens at a time keeps the arrays in the processor's cache.
_CHUNK_TOKENS = 1 << 16
_CHUNK_BYTES = 4 * _CHUNK_TOKENS
_BASE = 0x9E3779B97F4A7C15
_SPACE = ord(" ")
# Entry n keeps the first n bytes of a little-endian 64-bit number.
_FIRST_BYTES = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)


@dataclass(frozen=True)
class Words:
    """The words of some documents. A word's index counts through all the documents."""

    # A row for each document, with a hash for each of its words.
    hashes: Ragged
    # The first eight bytes of each word, as a little-endian number. They show the word's script, or a small number.
    heads: Ints

    def runs_at(self, starts: Ints, sizes: Ints | int) -> Ints:
        """Return the hash of the `sizes[i]` words from the word `starts[i]`, for each i."""
        sums, inverse_powers = self._running_sums
        ends = np.minimum(starts + sizes, len(sums) - 1)
        runs: Ints = (sums[ends] - sums[starts]) * inverse_powers[starts]
        return runs

    def runs(self, size: int) -> Ints:
        """Return the hash of the `size` words from every word.

        Near the end of a document, such a run reaches into the next one, or is 0. `starts_that_fit` tells which.
        """
        sums, inverse_powers = self._running_sums
        runs = np.zeros(len(self.hashes.values), np.uint64)
        complete = runs[: max(0, len(sums) - size)]
        np.subtract(sums[size:], sums[: len(complete)], out=complete)
        complete *= inverse_powers[: len(complete)]
        return runs

    def starts_that_fit(self, starts: Ints, size: int) -> Ints:
        """Return those of `starts` from which a run of `size` words ends within its document."""
        document_ends = self.hashes.offsets[self.hashes.owners(starts) + 1]
        return starts[starts + size <= document_ends]

    @cached_property
    def _running_sums(self) -> tuple[Ints, Ints]:
        """The sums that the module's docstring describes, and the powers of the base's inverse."""
        word_hashes = self.hashes.values
        powers, inverse_powers = _powers(len(word_hashes).bit_length())
        sums = np.zeros(len(word_hashes) + 1, np.uint64)
        np.cumsum(word_hashes * powers[: len(word_hashes)], out=sums[1:])
        return sums, inverse_powers


class WordReader:
    """Finds the words in documents of one tokenizer. `token_bytes` has, for each id, what it adds to a text."""

    def __init__(self, token_bytes: Iterable[bytes], *, marks: bool = False) -> None:
        self._marks = marks
        # The last row is END, under an id that no token has.
        self._folded_tokens = fold_ascii([*token_bytes, END], marks=marks)
        self._normalizer = Normalizer(marks=marks)

    def sizes(self, ids: Ragged) -> Ints:
        """Return about how many bytes the words of each tokenized document have, without finding the words."""
        sizes = [np.zeros(0, np.int64)]
        for chunk in ids.chunks(_CHUNK_TOKENS):
            sizes.append(np.diff(arrays.offsets_of(self._token_sizes.take(chunk.values))[chunk.offsets]))
        return np.concatenate(sizes)

    @cached_property
    def _token_sizes(self) -> Ints:
        return sizes_of_folded(self._folded_tokens)

    def of_ids(self, ids: Ragged) -> Iterator[Words]:
        """Yield the words of tokenized documents, a few documents at a time."""
        end_id = len(self._folded_tokens) - 1
        for chunk in ids.chunks(_CHUNK_TOKENS):
            # With a full vocabulary of 16-bit ids, END's id needs a wider type.
            widened = Ragged(chunk.values.astype(np.int32), chunk.offsets)
            yield self._split(widened.ended(end_id).decode(self._folded_tokens))

    def of_utf8(self, texts: Ragged) -> Iterator[Words]:
        """Yield the words of documents that are given as bytes, a few documents at a time."""
        for chunk in texts.chunks(_CHUNK_BYTES):
            ended = (text + END for text in chunk.as_binary().to_pylist())
            yield self._split(fold_ascii(ended, marks=self._marks))

    def _split(self, texts: Ragged) -> Words:
        """Finish folding the texts, split them at spaces, and hash the words."""
        texts = self._normalizer.fold(texts)
        # One space in front makes the first word start with a change. `_hash_words` needs eight at the end.
        padded = np.full(1 + len(texts.values) + 8, _SPACE, np.uint8)
        padded[1:-8] = texts.values
        in_word = padded != _SPACE
        # The changes between space and word are, by turns, the start and the end of a word in `texts`.
        edges = np.flatnonzero(in_word[1:] != in_word[:-1])
        starts = edges[0::2].copy()
        sizes = edges[1::2] - starts
        hashes, heads = _hash_words(padded[1:], starts, sizes)
        return Words(Ragged(hashes, np.searchsorted(starts, texts.offsets)), heads)


def sizes_of_folded(texts: Ragged) -> Ints:
    """Count the bytes of each folded text that are not spaces."""
    return texts.where(texts.values != _SPACE).lengths


def _hash_words(utf8: Ints, starts: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Return the hash and the first eight bytes of each word. `utf8` must have eight spare bytes at its end.

    A word is read as little-endian numbers of eight bytes, the last one padded with zeros. With `block[k]` for the
    number at byte 8k of the word:

        hash = scramble(block[0] + the sum of scramble(block[k] + 8k * BASE) for k >= 1)
    """
    # A view in which item i is the eight bytes from offset i. The items overlap.
    blocks = np.ndarray(len(utf8) - 7, "<u8", utf8.data, strides=(1,))
    hashes: Ints = blocks[starts] & _FIRST_BYTES.take(sizes, mode="clip")
    heads = hashes.copy()
    long_words = np.flatnonzero(sizes > 8)
    if len(long_words):
        block_counts = (sizes[long_words] - 1) >> 3
        block_offsets = 8 + 8 * arrays.ranks(block_counts)
        later_blocks = blocks[np.repeat(starts[long_words], block_counts) + block_offsets]
        later_blocks &= _FIRST_BYTES.take(np.repeat(sizes[long_words], block_counts) - block_offsets, mode="clip")
        # Adding the offset makes the order of the blocks count.
        later_blocks += block_offsets.astype(np.uint64) * np.uint64(_BASE)
        hashes[long_words] += np.add.reduceat(arrays.scramble(later_blocks), arrays.offsets_of(block_counts)[:-1])
    return arrays.scramble(hashes), heads


@cache
def _powers(bits: int) -> tuple[Ints, Ints]:
    """Return B^1, B^2, ... and B^0, B^-1, ... for the base B, each with 2^bits entries."""
    powers = np.cumprod(np.full(1 << bits, _BASE, np.uint64))
    inverse_powers = np.cumprod(np.full(1 << bits, pow(_BASE, -1, 2**64), np.uint64)) * np.uint64(_BASE)
    return powers, inverse_powers
