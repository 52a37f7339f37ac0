"""JSON Lines and JSON arrays. One bad record costs that record alone."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

import numpy as np

from pipeline.arrays import Ints
from pipeline.corpus.fields import Fields
from pipeline.corpus.formats.json_records import JsonBlock
from pipeline.corpus.formats.json_structure import lists_at, record_ends
from pipeline.corpus.formats.plain import LongLine, read_lines
from pipeline.corpus.records import (
    BadRecordError,
    Block,
    Columns,
    in_blocks,
    too_large,
)
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import UnreadableError, blocks

_ARRAY = re.compile(rb"\s*\[")
_NEXT_RECORD = re.compile(rb'\}\s*\{\s*"\w+"\s*:')
_INDENTED_ARRAY = re.compile(rb"\s*\[[ \t]*[\r\n]\s*\{")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t]*[\r\n]\s*"')
# Its first line ends between two members, or has just opened one.
_WRAPPED_OBJECT = re.compile(rb'\s*\{[^\r\n]*?(,[ \t]*[\r\n]\s*"|":\s*[\[{][ \t]*[\r\n])')
_STRINGS = re.compile(rb'\s*\[\s*"')
_SPACE, _LF = b" \n"


def is_lines(head: bytes, format: str) -> bool:
    """C4 and Dolma name JSON Lines `.json`, so the content decides. Under `.jsonl` it must leave no doubt."""
    shapes = [_INDENTED_ARRAY] if format == "jsonl" else [_ARRAY, _WRAPPED_OBJECT]
    return not any(shape.match(head) for shape in (*shapes, _INDENTED_OBJECT))


def read_json(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    source = blocks(file, fields.corpus.encoding)
    if fields.corpus.records_field is not None:
        source = lists_at(source, fields.corpus.records_field)
    head = next(source, b"")
    while (
        fields.corpus.records_field is not None and len(head.strip()) < 2 and (more := next(source, None)) is not None
    ):
        head += more
    source = chain([head], source)
    if fields.corpus.records_field is None and is_lines(head, shard.format):
        return read_json_lines(source, fields)
    return _read_values(source, fields, in_array=bool(_ARRAY.match(head)), of_strings=bool(_STRINGS.match(head)))


def read_json_lines(source: Iterator[bytes], fields: Fields, lines_before: int = 0) -> Iterator[Block]:
    for lines in read_lines(source, fields.corpus.max_record_bytes, lines_before):
        if isinstance(lines, LongLine):
            yield from in_blocks([(lines.first, too_large(fields.corpus, is_all_json=lines.first == 1))], fields)
        elif len(lines.filled):
            block = JsonBlock(lines.data, *lines.content(), lines.first + lines.filled)
            yield Block(len(lines.filled), lines.size, partial(_parse_lines, block, fields))


def _parse_lines(block: JsonBlock, fields: Fields) -> Columns:
    if columns := block.columns(fields):
        return columns
    records = block.records()
    if type(records[-1][1]) is BadRecordError and block.ends[-1] == len(block.data):
        raise EOFError(f"its last line, {records[-1][0]}, has no line end and is not whole ({records[-1][1]})")
    for index, (line, record) in enumerate(records):
        # Two, as an interrupted write leaves them, are one reject. More would hide a larger loss.
        if type(record) is BadRecordError and len(_NEXT_RECORD.findall(block[index])) > 1:
            raise UnreadableError(f"several records run together on line {line}; check its line ends")
    return Columns.of_records(records, fields)


def _read_values(source: Iterator[bytes], fields: Fields, *, in_array: bool, of_strings: bool) -> Iterator[Block]:
    """The elements of an array, or indented objects that follow each other."""
    pending: list[bytes] = []  # of the record that has not ended; given up when it passes the limit
    length = keys = 0
    line = first_line = 1
    key = f'"{fields.text_paths[0].rpartition(".")[2]}"'.encode().lower()
    for block, ends in record_ends(source, in_array=in_array):
        if len(ends):
            if length and not pending:
                bad = too_large(fields.corpus, is_all_json=not in_array)
                _refuse_joined(keys + block[: ends[0]].lower().count(key), first_line, bad)
                yield from in_blocks([(first_line, bad)], fields)
                line += block.count(b"\n", 0, ends[0])
                block = block[ends[0] :]
                ends = ends - ends[0]
                length = 0
            found = _records_in(b"".join([*pending, block[: ends[-1]]]), ends + length, first_line if length else line)
            if len(found.lines):
                yield Block(len(found.lines), len(found.data), partial(_parse_values, found, fields, key, of_strings))
            line += block.count(b"\n", 0, ends[-1])
            pending = []
            length = 0
            keys = 0
            block = block[ends[-1] :]
        if not length:
            first_line = line = line + block.count(b"\n", 0, len(block) - len(block.lstrip()))
            block = block.lstrip()
        if block:
            line += block.count(b"\n")
            length += len(block)
            keys += block.lower().count(key)
            pending = [*pending, block] if length <= fields.corpus.max_record_bytes else []


def _records_in(data: bytes, ends: Ints, first_line: int) -> JsonBlock:
    """The records that end at these places, without the whitespace around them."""
    values = np.frombuffer(data, np.uint8)
    starts = _past_whitespace(values, np.append(0, ends[:-1]), ends)
    filled = starts < ends
    starts = starts[filled]
    ends = len(values) - _past_whitespace(values[::-1], len(values) - ends[filled], len(values) - starts)
    return JsonBlock(data, starts, ends, first_line + np.searchsorted(np.flatnonzero(values == _LF), starts))


def _past_whitespace(values: Ints, starts: Ints, ends: Ints) -> Ints:
    """It looks only at each stretch's start, and twice as far each time, since a record can be huge."""
    starts = starts.copy()
    left = np.flatnonzero(starts < ends)
    width = 2
    while len(left):
        ahead = values[np.minimum(starts[left, None] + np.arange(width), len(values) - 1)]
        is_ink = (ahead != _SPACE) & ((ahead < 9) | (ahead > 13))
        has_ink = is_ink.any(axis=1)
        starts[left] = np.minimum(starts[left] + np.where(has_ink, is_ink.argmax(axis=1), width), ends[left])
        left = left[~has_ink & (starts[left] < ends[left])]
        width = min(2 * width, 1 << 16)
    return starts


def _parse_values(block: JsonBlock, fields: Fields, key: bytes, of_strings: bool) -> Columns:
    if columns := block.columns(fields):
        return columns
    records = []
    for index, (line, record) in enumerate(block.records()):
        if len(block[index]) > fields.corpus.max_record_bytes:
            record = too_large(fields.corpus)
        elif of_strings and type(record) is str:
            record = {fields.paths[0]: record}
        if type(record) is BadRecordError:
            _refuse_joined(block[index].lower().count(key), line, record)
        records.append((line, record))
    return Columns.of_records(records, fields)


def _refuse_joined(keys: int, line: int, bad: BadRecordError) -> None:
    """A stray quote joins many records into one, and rejecting that as one would hide the loss."""
    if keys > 1:
        raise UnreadableError(f"several records run together from line {line} ({bad})")
