"""Plain text: a document for each file, for each line, or between separator lines. Lines are found by blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import IO

import numpy as np

from pipeline.arrays import Ints, Ragged
from pipeline.corpus.fields import Fields
from pipeline.corpus.records import (
    BadRecordError,
    Block,
    Columns,
    Record,
    as_strings,
    in_blocks,
    text_record,
    too_large,
)
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import NotTextError, blocks

_IS_SPACE = np.array([bytes([byte]).isspace() for byte in range(256)])
_LF, _CR = b"\n\r"
_LONG_LINE = 1024


@dataclass(frozen=True)
class Lines:
    """Whole lines, of which the first has the number `first`. `borders` has their starts, and the last one's end."""

    data: bytes
    borders: Ints
    first: int

    def __len__(self) -> int:
        return len(self.borders) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.borders[index] : self.borders[index + 1]]

    @property
    def size(self) -> int:
        return len(self.data)

    @cached_property
    def filled(self) -> Ints:
        """The indexes of the lines that are not blank."""
        data = np.frombuffer(self.data, np.uint8)
        starts = self.borders[:-1]
        blank = _IS_SPACE[data[starts]]
        for index in np.flatnonzero(blank & (np.diff(self.borders) > 1)).tolist():
            blank[index] = self[index].isspace()
        return np.flatnonzero(~blank)

    def content(self) -> tuple[Ints, Ints]:
        """Where each line that is not blank starts, and where it ends without its line end."""
        data = np.frombuffer(self.data, np.uint8)
        ends = self.borders[self.filled + 1]
        ends = ends - (data[ends - 1] == _LF)
        return self.borders[self.filled], ends - (data[ends - 1] == _CR)


@dataclass(frozen=True)
class LongLine:
    """A line past the limit, which was not kept."""

    size: int
    first: int

    def __len__(self) -> int:
        return 1


def read_lines(source: Iterator[bytes], limit: int, before: int = 0) -> Iterator[Lines | LongLine]:
    """Lines end with LF or, where the first block that has a line end has no LF, with CR too."""
    pending: list[bytes] = []
    length = 0
    bare_cr = None
    limit += 2  # for the line end
    for block in source:
        if bare_cr is None and (b"\n" in block or b"\r" in block[:-1]):
            bare_cr = b"\n" not in block
        ends = _line_ends(block, bare_cr=bool(bare_cr))
        if len(ends):
            borders = np.append(0, ends + length)
            last = int(ends[-1])
            if borders[1] > limit:
                yield LongLine(int(borders[1]), before + 1)
                found = Lines(block[ends[0] : last], ends - ends[0], before + 2)
            else:
                found = Lines(b"".join([*pending, memoryview(block)[:last]]), borders, before + 1)
            pending = []
            length = 0
            block = block[last:]
            before += len(ends)
            yield from _without_long(found, limit)
        length += len(block)
        pending = [*pending, block] if length <= limit else []
    if length:
        yield Lines(b"".join(pending), np.array([0, length]), before + 1) if pending else LongLine(length, before + 1)


def _line_ends(block: bytes, *, bare_cr: bool) -> Ints:
    if bare_cr:
        return np.array([match.end() for match in re.finditer(rb"\r\n?|\n", block)], np.int64)
    ends = [0]
    while end := block.find(b"\n", ends[-1]) + 1:
        ends.append(end)
        if len(ends) > 8 + end // _LONG_LINE:  # then NumPy's look at each byte costs less than a call for each line
            return np.flatnonzero(np.frombuffer(block, np.uint8) == _LF) + 1
    return np.array(ends[1:], np.int64)


def _without_long(lines: Lines, limit: int) -> Iterator[Lines | LongLine]:
    start = 0
    for end in [*np.flatnonzero(np.diff(lines.borders) > limit).tolist(), len(lines)]:
        if end > start:
            borders = lines.borders[start : end + 1]
            yield Lines(lines.data[borders[0] : borders[-1]], borders - borders[0], lines.first + start)
        if end < len(lines):
            yield LongLine(len(lines[end]), lines.first + end)
        start = end + 1


def read_plain(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    corpus = fields.corpus
    source = blocks(file, corpus.encoding)
    if corpus.separator is not None:
        yield from in_blocks(_separated(source, corpus.separator.strip().encode(), fields), fields)
    elif corpus.text_unit == "file":
        yield from in_blocks([(1, _whole(source, fields))], fields)
    else:
        for lines in read_lines(source, corpus.max_record_bytes):
            if isinstance(lines, LongLine):
                yield from in_blocks([(lines.first, too_large(corpus))], fields)
            elif len(lines.filled):
                yield Block(len(lines.filled), lines.size, partial(_parse_lines, lines, fields))


def _parse_lines(lines: Lines, fields: Fields) -> Columns:
    texts = Ragged.from_bytes([lines.data]).slices(*lines.content())
    numbers = lines.first + lines.filled
    column = as_strings(texts.as_strings()) if fields.are_strings else None
    if column is not None and (columns := Columns.of_paths({fields.plain_path: column}, numbers, fields)):
        return columns
    records = [(line, text_record(texts[index].tobytes(), fields)) for index, line in enumerate(numbers.tolist())]
    return Columns.of_records(records, fields)


def _whole(source: Iterator[bytes], fields: Fields) -> dict[str, str] | BadRecordError:
    data = bytearray()
    try:
        for block in source:
            data += block
            if len(data) > fields.corpus.max_record_bytes:
                return too_large(fields.corpus)
    except NotTextError as error:  # a source tree has the odd binary file, which is one bad record
        return BadRecordError(str(error))
    return text_record(data, fields)


def _each_line(source: Iterator[bytes], limit: int) -> Iterator[bytes | LongLine]:
    for lines in read_lines(source, limit):
        if isinstance(lines, LongLine):
            yield lines
        else:
            borders = lines.borders.tolist()
            yield from map(lines.data.__getitem__, map(slice, borders, borders[1:]))


def _separated(source: Iterator[bytes], separator: bytes, fields: Fields) -> Iterator[Record]:
    limit = fields.corpus.max_record_bytes
    data = bytearray()
    length = 0
    first = 0
    for number, line in enumerate(chain(_each_line(source, limit), [separator]), 1):
        if isinstance(line, LongLine) or line.strip() != separator:
            first = first if length else number
            length += line.size if isinstance(line, LongLine) else len(line)
            if length <= limit and not isinstance(line, LongLine):
                data += line
        elif length:
            if length > limit:
                yield first, too_large(fields.corpus)
            elif not data.isspace():
                yield first, text_record(data.removesuffix(b"\n").removesuffix(b"\r"), fields)
            data = bytearray()
            length = 0
