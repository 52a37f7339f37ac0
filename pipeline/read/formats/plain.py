"""Read plain text. The settings say what one document is:

    corpus.text_unit=file    the whole file
    corpus.text_unit=line    each line that is not blank
    corpus.separator=---     the lines between two separator lines. An empty separator means blank lines.

Plain text has no fields, so each text is wrapped as a record with one field (see `Fields.plain_path`).
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from pipeline.arrays import Ragged
from pipeline.read.fields import Fields
from pipeline.read.formats.lines import Lines, LongLine, read_lines
from pipeline.read.read_errors import NotTextError
from pipeline.read.records import BadRecordError, Block, Columns, Record, in_blocks, text_record, too_large
from pipeline.read.shard import Shard
from pipeline.read.streams import text_chunks
from pipeline.read.values import as_strings


def read_plain(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    corpus = fields.corpus
    chunks = text_chunks(file, corpus.encoding)
    if corpus.separator is not None:
        separator = corpus.separator.strip().encode()
        yield from in_blocks(_records_between_separators(chunks, separator, fields), fields)
    elif corpus.text_unit == "file":
        yield from in_blocks([(1, _file_as_record(chunks, fields))], fields)
    else:
        yield from _blocks_of_lines(chunks, fields)


def _file_as_record(chunks: Iterator[bytes], fields: Fields) -> dict[str, str] | BadRecordError:
    data = bytearray()
    try:
        for chunk in chunks:
            data += chunk
            if len(data) > fields.corpus.max_record_bytes:
                return too_large(fields.corpus)
    except NotTextError as error:
        # A source tree has a few binary files. Each is known to cost one record, so it need not stop the run.
        return BadRecordError(str(error))
    return text_record(data, fields)


def _blocks_of_lines(chunks: Iterator[bytes], fields: Fields) -> Iterator[Block]:
    for lines in read_lines(chunks, fields.corpus.max_record_bytes):
        if isinstance(lines, LongLine):
            yield from in_blocks([(lines.number, too_large(fields.corpus))], fields)
        elif len(lines.non_blank):
            yield Block(len(lines.non_blank), lines.size, partial(_parse_lines, lines, fields))


def _parse_lines(lines: Lines, fields: Fields) -> Columns:
    """Make one column of all the lines at once or, if one of them is not valid UTF-8, go line by line."""
    starts, ends = lines.content_ranges()
    texts = Ragged.from_bytes([lines.data]).slices(starts, ends)
    line_numbers = lines.first_number + lines.non_blank
    column = as_strings(texts.as_strings()) if fields.are_strings else None
    if column is not None and (columns := Columns.of_paths({fields.plain_path: column}, line_numbers, fields)):
        return columns
    records = []
    for index, number in enumerate(line_numbers.tolist()):
        records.append((number, text_record(texts[index].tobytes(), fields)))
    return Columns.of_records(records, fields)


def _records_between_separators(chunks: Iterator[bytes], separator: bytes, fields: Fields) -> Iterator[Record]:
    max_bytes = fields.corpus.max_record_bytes
    # The current record. Past the limit its text stops growing, and only its size is counted.
    text = bytearray()
    size = 0
    first_line = 0
    # One more separator after the last line ends the last record.
    for number, line in enumerate(chain(_single_lines(chunks, max_bytes), [separator]), 1):
        if size == 0:
            first_line = number
        if isinstance(line, LongLine):
            size += line.size
        elif line.strip() != separator:
            size += len(line)
            if size <= max_bytes:
                text += line
        elif size:
            if size > max_bytes:
                yield first_line, too_large(fields.corpus)
            elif not text.isspace():
                yield first_line, text_record(text.removesuffix(b"\n").removesuffix(b"\r"), fields)
            text = bytearray()
            size = 0


def _single_lines(chunks: Iterator[bytes], max_bytes: int) -> Iterator[bytes | LongLine]:
    for lines in read_lines(chunks, max_bytes):
        if isinstance(lines, LongLine):
            yield lines
        else:
            borders = lines.borders.tolist()
            line_slices = map(slice, borders, borders[1:])
            yield from map(lines.data.__getitem__, line_slices)  # With `map`, no Python runs here for each line.
