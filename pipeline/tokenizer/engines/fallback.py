"""Find the offsets in a batch at which a fast engine may differ from the reference.

Each fast engine names some strings, and has a test for single characters. Every byte of the corpus passes through
here, so Python never loops over the text. One Aho-Corasick search finds the strings. NumPy decodes the characters, and
looks them up in a table that remembers the test's answer for each code point.
"""

from collections.abc import Callable, Iterator

import ahocorasick_rs
import numpy as np

from pipeline.arrays import Ints, code_points

# The number of code points in Unicode.
_CODE_POINTS = 0x110000
# The first code point that takes three bytes in UTF-8.
_FIRST_OF_THREE_BYTES = 0x800
# Characters are decoded in blocks of this size, which bounds the memory that a very long text takes.
_BLOCK_BYTES = 3 << 20


class FallbackFinder:
    """Finds the given strings, and the characters beyond ASCII for which `needs_fallback` is true."""

    def __init__(self, strings: set[str], needs_fallback: Callable[[str], bool] | None) -> None:
        self._strings = ahocorasick_rs.BytesAhoCorasick(sorted(map(str.encode, strings))) if strings else None
        self._needs_fallback = needs_fallback
        # By code point: whether `needs_fallback` has been asked about it, and the answer.
        self._is_tested = np.zeros(_CODE_POINTS, bool)
        self._answers = np.zeros(_CODE_POINTS, bool)
        self._lowest_lead_byte = _lowest_lead_byte(needs_fallback)

    def find(self, utf8: Ints) -> Ints:
        """Return the byte offset at which each such string or character starts, in no particular order."""
        matches = self._strings.find_matches_as_indexes(utf8.data, overlapping=True) if self._strings else []
        # A match is the index of the string, its start and its end.
        string_starts = np.array(matches, np.int64).reshape(-1, 3)[:, 1]
        if self._needs_fallback is None:
            return string_starts
        found: list[Ints] = [string_starts]
        for block_start, block in _blocks_of_complete_characters(utf8):
            offsets, points = code_points(block, self._lowest_lead_byte)
            for point in set(points[~self._is_tested[points]].tolist()):
                self._is_tested[point] = True
                self._answers[point] = self._needs_fallback(chr(point))
            found.append(block_start + offsets[self._answers[points]])
        return np.concatenate(found)


def _lowest_lead_byte(needs_fallback: Callable[[str], bool] | None) -> int:
    """Return a first byte below which no character needs fallback, so that those need not be decoded at all.

    Accented Latin letters are common and seldom need fallback, so passing over them saves most of the work.
    """
    if needs_fallback:
        for point in range(0x80, _FIRST_OF_THREE_BYTES):
            if needs_fallback(chr(point)):
                return chr(point).encode()[0]
    return chr(_FIRST_OF_THREE_BYTES).encode()[0]


def _blocks_of_complete_characters(utf8: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield the offset and the bytes of each block. No block ends in the middle of a character."""
    start = 0
    while start < len(utf8):
        end = start + _BLOCK_BYTES
        while end < len(utf8) and utf8[end] & 0xC0 == 0x80:  # a continuation byte
            end += 1
        yield start, utf8[start:end]
        start = end
