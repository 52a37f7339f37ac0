"""Parse a block of JSON records: as columns where that is sure to be right, and otherwise one by one.

Arrow reads records that all have the first one's shape, and makes no object for each. msgspec reads other shapes.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from pipeline.arrays import Ints, encoded_strings, strings
from pipeline.corpus.fields import MISSING, Fields, lookup, spelling
from pipeline.corpus.records import INVALID_UTF8, BadRecordError, Columns, Record, as_string, as_strings, is_utf8

_SHALLOW = msgspec.json.Decoder(dict[str, msgspec.Raw])
_MOST_NAMES = 200
_LONG_RECORD = 1024
# Earlier versions let invalid UTF-8 pass, and are no faster than msgspec.
_ARROW_IS_STRICT = int(pa.__version__.partition(".")[0]) >= 27
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), type(None): pa.string()}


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
        """None unless they are sure to hold what `records` would give."""
        data = np.frombuffer(self.data, np.uint8)
        # Within a JSON value, `}` is never followed by `{`. So no record runs on into the next.
        if fields.whole or (data[self.starts] != ord("{")).any() or (data[self.ends - 1] != ord("}")).any():
            return None
        if (self.ends - self.starts).max() > fields.corpus.max_record_bytes:
            return None
        try:
            first = _SHALLOW.decode(self[0])
            if _ARROW_IS_STRICT and fields.are_strings and (columns := self._read_alike(first, fields)):
                return columns
            try:
                return self._decode(tuple(first), fields)
            except msgspec.ValidationError:  # a later record has further names
                return self._decode(tuple(sorted(set().union(*_SHALLOW.decode_lines(self.data)))), fields)
        except (ValueError, RecursionError):
            return None

    def _read_alike(self, first: dict[str, msgspec.Raw], fields: Fields) -> Columns | None:
        """None if a record has a field that the first lacks, or has it with another type."""
        wanted = _wanted_names(tuple(first), fields)
        if wanted is None or not all(spelling([name], path) for path, name in wanted.items()):
            return None
        try:
            schema = pa.schema(_arrow_fields(first, count(1)))
            table = pyarrow.json.read_json(
                pa.BufferReader(self.data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(self.data) + 1),
                pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
            )
        except (_NoSchemaError, pa.ArrowException):
            return None
        if len(table) != len(self.lines):
            return None
        (rows,) = table.combine_chunks().to_batches()
        columns = {path: rows[name] for path, name in wanted.items()}
        for path, column in columns.items():
            if column.type != pa.string():
                columns[path] = None if path in fields.text_paths else as_strings(column)
        is_whole = all(column is not None for column in columns.values())
        return Columns.of_paths(columns, self.lines, fields) if is_whole else None

    def _decode(self, names: tuple[str, ...], fields: Fields) -> Columns | None:
        if (wanted := _wanted_names(names, fields)) is None:
            return None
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


class _NoSchemaError(Exception):
    """A list, or so many fields, could take many times its size as columns."""


def _arrow_fields(record: dict[str, msgspec.Raw], numbers: Iterator[int]) -> Iterator[pa.Field]:
    for name, value in record.items():
        start = bytes(memoryview(value)[:1])
        if start == b"[" or next(numbers) > _MOST_NAMES:
            raise _NoSchemaError
        if start == b"{":
            yield pa.field(name, pa.struct(list(_arrow_fields(_SHALLOW.decode(value), numbers))))
        else:
            yield pa.field(name, pa.string() if start == b'"' else _ARROW_TYPES[type(msgspec.json.decode(value))])


def _wanted_names(names: tuple[str, ...], fields: Fields) -> dict[str, str] | None:
    """The name that leads to each path, given those of all records. None if that is in doubt."""
    spellings = {path: _spellings(names, path) for path in fields.paths}
    if len(names) > _MOST_NAMES or any(len(found) > 1 for found in spellings.values()):
        return None
    return {path: found[0] for path, found in spellings.items() if found}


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
        return encoded_strings([None if value is None else msgspec.json.encode(value) for value in values])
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
