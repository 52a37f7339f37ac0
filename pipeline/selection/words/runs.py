"""Split texts into folded words (see fold.py), and hash each word and any run of consecutive words (an n-gram).

The hash of a run is a polynomial in the hashes of its words. For the words a, b, c and the base B:

    hash(a b c) = a*B + b*B^2 + c*B^3        modulo 2^64

So the hash of the next run follows from this one in a few steps, however long the runs are. That is a rolling hash:

    hash(b c d) = hash(a b c) / B - a + d*B^3

B is odd, so multiplying by its inverse divides by it. Stored sketches are made of these hashes.
"""

from dataclasses import dataclass

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.selection.words.compiled import Bytes, Hashes, Int64s, helper, kernel
from pipeline.selection.words.fold import fold
from pipeline.selection.words.hashing import BASE, scramble
from pipeline.selection.words.texts import BLOCK_BYTES, Texts, read_block

_INVERSE_BASE = np.uint64(pow(int(BASE), -1, 2**64))
_SPACE = ord(" ")
_ALL_BITS = np.uint64(2**64 - 1)


@dataclass(frozen=True)
class Words:
    """The words of some documents. A word's index counts through all the documents."""

    # A row for each document, with a hash for each of its words.
    hashes: Ragged
    # The first eight bytes of each word, as a little-endian number. They show the word's script, or a small number.
    heads: Ints
    # How many bytes the words of each document have together.
    sizes: Ints

    @classmethod
    def of(cls, texts: Texts, *, marks: bool = False) -> "Words":
        """Split texts. With `marks`, punctuation and symbols count as words too."""
        folded = fold(texts, marks=marks)
        hashes, heads, offsets, sizes = _split(folded.values, folded.offsets)
        return cls(Ragged(hashes, offsets), heads, sizes)

    def joined(self, borders: Ints) -> "Words":
        """Make one document of all those from each border up to the next."""
        hashes = Ragged(self.hashes.values, self.hashes.offsets[borders])
        return Words(hashes, self.heads, np.diff(arrays.offsets_of(self.sizes)[borders]))

    def runs_at(self, starts: Ints, sizes: Ints | int) -> Hashes:
        """Return the hash of the `sizes[i]` words from the word `starts[i]`, for each i."""
        return _hash_runs_at(self.hashes.values, starts, starts + sizes)

    def starts_that_fit(self, starts: Ints, size: int) -> Ints:
        """Return those of `starts` from which a run of `size` words ends within its document."""
        document_ends = self.hashes.offsets[self.hashes.owners(starts) + 1]
        return starts[starts + size <= document_ends]


@kernel
def _split(folded: Bytes, offsets: Int64s) -> tuple[Hashes, Hashes, Int64s, Int64s]:
    """Split folded texts at spaces, and return the fields of `Words`: hashes, heads, offsets and sizes.

    A word is read in blocks of eight bytes. The first is its head, and

        hash = scramble(head + the sum, over the later blocks, of scramble(block + its offset in the word * BASE))
    """
    hashes = np.empty(len(folded) // 2, np.uint64)
    heads = np.empty(len(folded) // 2, np.uint64)
    word_offsets = np.zeros(len(offsets), np.int64)
    sizes = np.zeros(len(offsets) - 1, np.int64)
    count = 0
    for document in range(len(offsets) - 1):
        text = folded[offsets[document] : offsets[document + 1]]
        edges = _edges_of_words(text)
        for edge in range(0, len(edges), 2):
            start = edges[edge]
            size = edges[edge + 1] - start
            hash = heads[count] = _block(text, start, size)
            for offset in range(BLOCK_BYTES, size, BLOCK_BYTES):
                hash += scramble(_block(text, start + offset, size - offset) + np.uint64(offset) * BASE)
            hashes[count] = scramble(hash)
            sizes[document] += size
            count += 1
        word_offsets[document + 1] = count
    return hashes[:count], heads[:count], word_offsets, sizes


@helper
def _edges_of_words(text: Bytes) -> Int64s:
    """Return where the text changes between spaces and a word. By turns, that is the start and the end of a word."""
    edges = np.empty(len(text), np.int64)
    count = 0
    was_space = True
    for index, byte in enumerate(text):
        is_space = byte == _SPACE
        # The processor could not predict an `if` here. So every index is written, and only an edge is kept.
        edges[count] = index
        count += is_space != was_space
        was_space = is_space
    return edges[:count]


@helper
def _block(text: Bytes, start: int, size: int) -> np.uint64:
    """Return the bytes from `start` as a little-endian number: eight of them, or `size` if that is less."""
    return read_block(text, np.uint64(start)) & (_ALL_BITS >> np.uint64(64 - 8 * min(size, BLOCK_BYTES)))


@helper
def hash_run(words: Hashes) -> np.uint64:
    """Return the hash of all these words as one run."""
    hash = np.uint64(0)
    for index in range(len(words) - 1, -1, -1):
        hash = (hash + words[index]) * BASE
    return hash


@helper
def hash_runs(words: Hashes, size: int) -> Hashes:
    """Return the hash of every run of `size` words, in order. There is none if the words are fewer."""
    runs = np.empty(max(0, len(words) - size + 1), np.uint64)
    if not len(runs):
        return runs
    highest_power = np.uint64(1)
    for _ in range(size):
        highest_power *= BASE
    hash = hash_run(words[:size])
    runs[0] = hash
    for start in range(1, len(runs)):
        hash = hash * _INVERSE_BASE + (words[start + size - 1] * highest_power - words[start - 1])
        runs[start] = hash
    return runs


@kernel
def _hash_runs_at(words: Hashes, starts: Int64s, ends: Int64s) -> Hashes:
    runs = np.empty(len(starts), np.uint64)
    for index in range(len(runs)):
        runs[index] = hash_run(words[starts[index] : ends[index]])
    return runs
