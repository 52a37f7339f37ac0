"""Parse a block of JSON records with the fastest parser that is sure to be right.

1. Arrow, if all records have the shape of the first, and no lists. It makes no Python object for a record.
2. msgspec, for other well-formed records. It decodes only the wanted fields.
3. Python's `json`, one record at a time. Only this can say what is wrong with a record, and it defines the result that
   the other two must match.

`JsonBlock.columns` tries the first two, and returns None at any doubt. The caller then uses `JsonBlock.records`.

A *key* here is a top-level name in a record, and a *path* is what the user asked for. The path `meta.url` is reached
through the key `meta`, and the path `id` may be reached through the key `ID`.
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
from pipeline.read.fields import MISSING, Fields, find_name, lookup
from pipeline.read.records import INVALID_UTF8, BadRecordError, Columns, Record
from pipeline.read.values import as_string, as_strings, is_utf8

# Decodes an object's keys, and leaves its values as unparsed JSON.
_KEYS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
# The fast parsers make room for every key in every record. With more keys than this, that could take too much memory.
_MAX_KEYS = 200
# Above this average size of a record, it pays to check the UTF-8 of only the fields that msgspec has not checked.
_LONG_RECORD_BYTES = 1024
# Arrow's JSON reader before version 27 lets invalid UTF-8 pass, and is no faster than msgspec.
_ARROW_IS_STRICT = int(pa.__version__.partition(".")[0]) >= 27
# The column type for each scalar that is not a string. A field that starts as null is expected to hold strings.
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), type(None): pa.string()}


@dataclass(frozen=True)
class JsonBlock:
    """Unparsed records. Record N is `data[starts[N]:ends[N]]`, and starts on `lines[N]`. The rest is whitespace."""

    data: bytes
    starts: Ints
    ends: Ints
    lines: Ints

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]]

    def records(self) -> list[Record]:
        """Parse the records one by one. A malformed one gives a `BadRecordError` as its value."""
        return [(line, _parse_record(self[index])) for index, line in enumerate(self.lines.tolist())]

    def columns(self, fields: Fields) -> Columns | None:
        """Parse all records at once. Return None unless the result is sure to be what `records` would lead to."""
        if fields.entire_record or not self._all_look_like_objects():
            return None
        if (self.ends - self.starts).max() > fields.corpus.max_record_bytes:
            return None
        try:
            first_record = _KEYS_DECODER.decode(self[0])
            if _ARROW_IS_STRICT and fields.are_strings and (columns := _parse_with_arrow(self, first_record, fields)):
                return columns
            try:
                return _parse_with_msgspec(self, tuple(first_record), fields)
            except msgspec.ValidationError:  # A later record has keys that the first lacks.
                return _parse_with_msgspec(self, self._all_keys(), fields)
        except (ValueError, RecursionError):
            return None

    def _all_look_like_objects(self) -> bool:
        """Return whether each record starts with `{` and ends with `}`.

        The fast parsers ignore our borders, and could read two broken records as one valid value. This rules that out,
        since `}` is never followed by `{` within a JSON value.
        """
        data = np.frombuffer(self.data, np.uint8)
        return bool((data[self.starts] == ord("{")).all() and (data[self.ends - 1] == ord("}")).all())

    def _all_keys(self) -> tuple[str, ...]:
        return tuple(sorted(set().union(*_KEYS_DECODER.decode_lines(self.data))))


def _parse_with_arrow(block: JsonBlock, first_record: dict[str, msgspec.Raw], fields: Fields) -> Columns | None:
    """Return None if a wanted path is nested, or a record has a key or a type that the first record does not."""
    key_of_path = _keys_for_paths(tuple(first_record), fields)
    if key_of_path is None or any(_is_nested(path, key) for path, key in key_of_path.items()):
        return None
    try:
        # With a schema, Arrow guesses no types. It would otherwise turn a string that looks like a date into one.
        schema = pa.schema(_arrow_fields(first_record, key_counter=count(1)))
        table = pyarrow.json.read_json(
            pa.BufferReader(block.data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        )
    except (_UnsuitableForArrowError, pa.ArrowException):
        return None
    if len(table) != len(block.lines):  # A line held two objects.
        return None

    (rows,) = table.combine_chunks().to_batches()
    columns = {}
    for path, key in key_of_path.items():
        column = rows[key]
        if column.type != pa.string():
            # Metadata is converted to strings. A text that is not a string must be rejected, by the slow path.
            column = None if path in fields.text_paths else as_strings(column)
        if column is None:
            return None
        columns[path] = column
    return Columns.of_paths(columns, block.lines, fields)


class _UnsuitableForArrowError(Exception):
    """The record has a list or very many keys. As columns, such records could take many times their size."""


def _arrow_fields(record: dict[str, msgspec.Raw], key_counter: Iterator[int]) -> Iterator[pa.Field]:
    """Yield the Arrow field for each key of a record. The counter counts the keys at all levels of nesting."""
    for key, value in record.items():
        first_byte = bytes(memoryview(value)[:1])
        if first_byte == b"[" or next(key_counter) > _MAX_KEYS:
            raise _UnsuitableForArrowError
        if first_byte == b"{":
            members = _arrow_fields(_KEYS_DECODER.decode(value), key_counter)
            yield pa.field(key, pa.struct(list(members)))
        elif first_byte == b'"':
            yield pa.field(key, pa.string())
        else:
            yield pa.field(key, _ARROW_TYPES[type(msgspec.json.decode(value))])


def _parse_with_msgspec(block: JsonBlock, keys: tuple[str, ...], fields: Fields) -> Columns | None:
    """Parse records that have only these keys. Raises `msgspec.ValidationError` if one has another."""
    key_of_path = _keys_for_paths(keys, fields)
    if key_of_path is None:
        return None
    wanted_keys = frozenset(key_of_path.values())
    records = _decoder(keys, wanted_keys).decode_lines(block.data)
    if len(records) != len(block.lines):  # A line held two objects.
        return None
    unread_attributes = [_attribute(index) for index, key in enumerate(keys) if key not in wanted_keys]
    if not _unread_fields_are_utf8(block, records, unread_attributes):
        return None

    columns = {}
    for path, key in key_of_path.items():
        values = list(map(attrgetter(_attribute(keys.index(key))), records))
        if _is_nested(path, key):
            found = (lookup({key: value}, path) for value in values)
            values = [None if value is MISSING else value for value in found]
        column = _column_of(values, path, fields)
        if column is None:
            return None
        columns[path] = column
    return Columns.of_paths(columns, block.lines, fields)


@lru_cache(maxsize=16)
def _decoder(keys: tuple[str, ...], wanted_keys: frozenset[str]) -> msgspec.json.Decoder[Any]:
    """Build a decoder that parses only the wanted keys. As objects, the others could take thirty times their size."""
    attributes = []
    for index, key in enumerate(keys):
        value_type = Any if key in wanted_keys else msgspec.Raw
        attributes.append((_attribute(index), value_type, msgspec.field(default=None, name=key)))
    return msgspec.json.Decoder(msgspec.defstruct("Record", attributes, forbid_unknown_fields=True, gc=False))


def _attribute(key_index: int) -> str:
    """Return the name of a key's attribute in a decoded record. The key itself may not be a Python identifier."""
    return f"field{key_index}"


def _unread_fields_are_utf8(block: JsonBlock, records: list[Any], unread_attributes: list[str]) -> bool:
    """Check the bytes that msgspec has skipped. It checks only what it decodes, and the slow path checks everything."""
    if not unread_attributes:
        return True
    if len(block.data) <= _LONG_RECORD_BYTES * len(records):
        return is_utf8(block.data)
    raw_values: list[Any] = []
    for attribute in unread_attributes:
        raw_values += filter(None, map(attrgetter(attribute), records))
    return is_utf8(b" ".join(raw_values))


def _column_of(values: list[Any], path: str, fields: Fields) -> pa.Array | None:
    """Return the values at one path as a column of strings, or None if the slow path must look at them."""
    if any(text.as_json and path in text.paths for text in fields.texts):
        if path in fields.metadata.values():  # It is needed in two forms, and a path has only one column.
            return None
        return encoded_strings([None if value is None else msgspec.json.encode(value) for value in values])
    if set(map(type, values)) <= {str, type(None)}:
        return strings(values)
    if path in fields.text_paths:  # A text that is not a string must be rejected.
        return None
    return strings(list(map(as_string, values)))


def _keys_for_paths(keys: tuple[str, ...], fields: Fields) -> dict[str, str] | None:
    """Return the key that leads to each wanted path that the records have.

    Return None if there are too many keys, or if two could lead to one path, as `id` and `ID` do. The choice would then
    have to be made for each record.
    """
    if len(keys) > _MAX_KEYS:
        return None
    key_of_path = {}
    for path in fields.paths:
        candidates = [key for key in keys if _may_lead_to(key, path)]
        if len(candidates) > 1:
            return None
        if candidates:
            key_of_path[path] = candidates[0]
    return key_of_path


def _may_lead_to(key: str, path: str) -> bool:
    """Return whether the key is the path or its first steps, apart from letter case and surrounding spaces."""
    return f"{path.casefold()}.".startswith(f"{key.strip().casefold()}.")


def _is_nested(path: str, key: str) -> bool:
    """Return whether the path goes on inside the value of the key that leads to it."""
    key_is_whole_path = find_name([key], path)
    return not key_is_whole_path


def _parse_record(data: bytes) -> Any:
    """Parse one record, or return a `BadRecordError` that says why it is malformed.

    Unlike the fast parsers, `json` takes raw control characters and lone surrogates. So a record is not lost for having
    one in a field that is not read.
    """
    try:
        return json.loads(data.decode("utf-8-sig"), strict=False)
    except UnicodeDecodeError:
        return BadRecordError(INVALID_UTF8)
    except RecursionError:
        return BadRecordError("the JSON is nested too deeply")
    except json.JSONDecodeError as error:
        return BadRecordError(f"malformed JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}")
    except ValueError:  # Python refuses to convert such an integer.
        return BadRecordError("malformed JSON: a number has thousands of digits")
