"""Plain text: a document for each file, for each line, or between separator lines."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from pipeline.arrays import Ragged
from pipeline.corpus.fields import Fields
from pipeline.corpus.lines import Lines, LongLine, read_lines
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
    data, length, first = bytearray(), 0, 0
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
            data, length = bytearray(), 0
