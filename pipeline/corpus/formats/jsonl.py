"""JSON Lines and JSON arrays. One bad record costs that record alone."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, short_strings, strings
from pipeline.corpus.fields import MISSING, Fields, lookup, spelling
from pipeline.corpus.formats.json_structure import lists_at, record_ends
from pipeline.corpus.formats.plain import LongLine, read_lines
from pipeline.corpus.records import (
    INVALID_UTF8,
    BadRecordError,
    Block,
    Columns,
    Record,
    as_string,
    in_blocks,
    is_utf8,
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
_SHALLOW = msgspec.json.Decoder(dict[str, msgspec.Raw])
_MOST_NAMES = 200
_LONG_RECORD = 1024


@dataclass(frozen=True)
class JsonBlock:
    """Records that lie in `data` from `starts` to `ends`, with only whitespace between them."""

    data: bytes
    starts: Ints
    ends: Ints
    lines: Ints

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]]

    def records(self) -> list[Record]:
        return [(line, _parse_record(self[index])) for index, line in enumerate(self.lines.tolist())]

    def columns(self, fields: Fields) -> Columns | None:
        """None unless msgspec is sure to give what `records` would."""
        data = np.frombuffer(self.data, np.uint8)
        # Within a JSON value, `}` is never followed by `{`. So no record runs on into the next.
        if fields.whole or (data[self.starts] != ord("{")).any() or (data[self.ends - 1] != ord("}")).any():
            return None
        if (self.ends - self.starts).max() > fields.corpus.max_record_bytes:
            return None
        try:
            try:
                return self._decode(tuple(_SHALLOW.decode(self[0])), fields)
            except msgspec.ValidationError:  # a later record has further names
                return self._decode(tuple(sorted(set().union(*_SHALLOW.decode_lines(self.data)))), fields)
        except (ValueError, RecursionError):
            return None

    def _decode(self, names: tuple[str, ...], fields: Fields) -> Columns | None:
        """`names` has all the fields of all records. Only with them is it known how a wanted one is spelled."""
        spellings = {path: _spellings(names, path) for path in fields.paths}
        if len(names) > _MOST_NAMES or any(len(found) > 1 for found in spellings.values()):
            return None
        wanted = {path: found[0] for path, found in spellings.items() if found}
        records = _decoder(names, frozenset(wanted.values())).decode_lines(self.data)
        # msgspec checks only the UTF-8 that it decodes.
        unread = [attrgetter(f"field{number}") for number, name in enumerate(names) if name not in wanted.values()]
        are_long = len(self.data) > _LONG_RECORD * len(self.lines)
        rest = b" ".join(filter(None, (get(record) for get in unread for record in records))) if are_long else self.data
        if len(records) != len(self.lines) or (unread and not is_utf8(rest)):
            return None
        columns = {}
        for path, name in wanted.items():
            values = list(map(attrgetter(f"field{names.index(name)}"), records))
            if not spelling([name], path):
                values = [None if (found := lookup({name: value}, path)) is MISSING else found for value in values]
            if (column := _column(values, path, fields)) is None:
                return None
            columns[path] = column
        return Columns.of_paths(columns, self.lines, fields)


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


def _spellings(names: tuple[str, ...], path: str) -> list[str]:
    """The names that may lead to the path. We take `ID` for `id`, and a key with a dot in it for a nested one."""
    return [name for name in names if f"{path.casefold()}.".startswith(f"{name.strip().casefold()}.")]


@lru_cache(maxsize=16)
def _decoder(names: tuple[str, ...], wanted: frozenset[str]) -> msgspec.json.Decoder[Any]:
    """A field that nobody reads is not parsed: as objects, it could take thirty times its size."""
    fields = [
        (f"field{number}", Any if name in wanted else msgspec.Raw, msgspec.field(default=None, name=name))
        for number, name in enumerate(names)
    ]
    return msgspec.json.Decoder(msgspec.defstruct("Record", fields, forbid_unknown_fields=True, gc=False))


def _column(values: list[Any], path: str, fields: Fields) -> pa.Array | None:
    """None if a text is of another type than it should be."""
    if any(text.as_json and path in text.paths for text in fields.texts):
        if path in fields.metadata.values():
            return None
        return strings([None if value is None else msgspec.json.encode(value).decode() for value in values])
    if (short := short_strings(values)) is not None:
        return short
    if set(map(type, values)) <= {str, type(None)}:
        return strings(values)
    return None if path in fields.text_paths else strings(list(map(as_string, values)))


def _parse_record(data: bytes) -> Any:
    """`json` also takes raw control characters and lone surrogates, which do no harm in a field that is not read."""
    try:
        return json.loads(data.decode("utf-8-sig"), strict=False)
    except UnicodeDecodeError:
        return BadRecordError(INVALID_UTF8)
    except RecursionError:
        return BadRecordError("the JSON is nested too deeply")
    except json.JSONDecodeError as error:
        return BadRecordError(f"malformed JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}")
    except ValueError:
        return BadRecordError("malformed JSON: a number has thousands of digits")
