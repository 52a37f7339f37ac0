r"""Find the lines in a stream of chunks, without making a Python object for each line.

A chunk may end in the middle of a line. `read_lines` holds that start back, and joins it to the next chunk:

    chunks   b"one\ntw"                  b"o\n\nthree\n"
    yields   Lines(b"one\n", [0, 4], 1)  Lines(b"two\n\nthree\n", [0, 4, 5, 11], 2)

A line past the size limit is never held in memory whole. Only its size is reported, as a `LongLine`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.arrays import Ints

_LF, _CR = b"\n\r"
# For each value of a byte, whether it is whitespace.
_IS_WHITESPACE = np.array([bytes([byte]).isspace() for byte in range(256)])
# Where lines are shorter than this on average, NumPy's look at every byte costs less than a `find` for every line.
_SHORT_LINE_BYTES = 1024
# The average is judged only after this many lines.
_MIN_LINES_TO_JUDGE = 8


@dataclass(frozen=True)
class Lines:
    """A run of complete lines, with their line ends. Only a file's last line may lack one.

    Attributes:
        data: The lines' bytes.
        borders: The offset where each line starts, followed by the end of the last.
        first_number: The first line's number in the file, from 1.
    """

    data: bytes
    borders: Ints
    first_number: int

    def __len__(self) -> int:
        return len(self.borders) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.borders[index] : self.borders[index + 1]]

    @property
    def size(self) -> int:
        return len(self.data)

    @cached_property
    def non_blank(self) -> Ints:
        """The indices of the lines that hold more than whitespace."""
        data = np.frombuffer(self.data, np.uint8)
        first_bytes = data[self.borders[:-1]]
        # Only a line that starts with whitespace can be blank, and only those longer than one byte need a closer look.
        is_blank = _IS_WHITESPACE[first_bytes]
        for index in np.flatnonzero(is_blank & (np.diff(self.borders) > 1)).tolist():
            is_blank[index] = self[index].isspace()
        return np.flatnonzero(~is_blank)

    def content_ranges(self) -> tuple[Ints, Ints]:
        """Return the starts and the ends of the non-blank lines, without their line ends."""
        data = np.frombuffer(self.data, np.uint8)
        starts = self.borders[self.non_blank]
        ends = self.borders[self.non_blank + 1]
        ends = ends - (data[ends - 1] == _LF)
        ends = ends - (data[ends - 1] == _CR)
        return starts, ends


@dataclass(frozen=True)
class LongLine:
    """Stands for one line past the size limit, whose bytes were dropped."""

    size: int
    number: int

    def __len__(self) -> int:
        return 1


def read_lines(chunks: Iterator[bytes], max_bytes: int, lines_before: int = 0) -> Iterator[Lines | LongLine]:
    """Yield the lines in these chunks. `max_bytes` limits a line's size without its line end.

    Lines end with LF or CRLF. A CR by itself ends a line only in a file from an old Mac, which is recognized because
    the first chunk that has a line end has no LF.
    """
    max_line_bytes = max_bytes + len(b"\r\n")
    # The start of the line that has not ended yet. Past the limit its bytes are dropped, and only its size is counted.
    pending: list[bytes] = []
    pending_size = 0
    cr_ends_lines: bool | None = None  # It is None until the first line end has been seen.
    for chunk in chunks:
        # A CR at the very end proves nothing, since an LF may follow in the next chunk.
        if cr_ends_lines is None and (b"\n" in chunk or b"\r" in chunk[:-1]):
            cr_ends_lines = b"\n" not in chunk
        ends = _any_line_ends(chunk) if cr_ends_lines else _lf_line_ends(chunk)
        if len(ends):
            last_end = int(ends[-1])
            first_line_size = pending_size + int(ends[0])
            if first_line_size > max_line_bytes:
                yield LongLine(first_line_size, lines_before + 1)
                lines = Lines(chunk[ends[0] : last_end], ends - ends[0], lines_before + 2)
            else:
                borders = np.append(0, ends + pending_size)
                lines = Lines(b"".join([*pending, memoryview(chunk)[:last_end]]), borders, lines_before + 1)
            pending = []
            pending_size = 0
            chunk = chunk[last_end:]
            lines_before += len(ends)
            yield from _split_at_long_lines(lines, max_line_bytes)
        pending_size += len(chunk)
        pending = [*pending, chunk] if pending_size <= max_line_bytes else []

    # The last line may lack a line end.
    if pending_size > max_line_bytes:
        yield LongLine(pending_size, lines_before + 1)
    elif pending_size:
        yield Lines(b"".join(pending), np.array([0, pending_size]), lines_before + 1)


def _lf_line_ends(chunk: bytes) -> Ints:
    """Return the offset after each LF. This starts with `find`, and changes to NumPy if the lines prove short."""
    ends: list[int] = []
    end = 0
    while end := chunk.find(b"\n", end) + 1:
        ends.append(end)
        if len(ends) >= _MIN_LINES_TO_JUDGE + end // _SHORT_LINE_BYTES:
            return np.flatnonzero(np.frombuffer(chunk, np.uint8) == _LF) + 1
    return np.array(ends, np.int64)


def _any_line_ends(chunk: bytes) -> Ints:
    """Return the offset after each LF, CRLF or CR."""
    return np.array([match.end() for match in re.finditer(rb"\r\n?|\n", chunk)], np.int64)


def _split_at_long_lines(lines: Lines, max_line_bytes: int) -> Iterator[Lines | LongLine]:
    """Yield the lines again, with a `LongLine` in place of each that is too long."""
    long_indices = np.flatnonzero(np.diff(lines.borders) > max_line_bytes).tolist()
    start = 0
    for end in [*long_indices, len(lines)]:
        if end > start:
            borders = lines.borders[start : end + 1]
            yield Lines(lines.data[borders[0] : borders[-1]], borders - borders[0], lines.first_number + start)
        if end < len(lines):
            yield LongLine(len(lines[end]), lines.first_number + end)
        start = end + 1
