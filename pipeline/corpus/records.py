"""What every reader yields: blocks of records, which parse into Arrow columns and the reasons to reject some rows."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, in_groups, strings
from pipeline.config import CorpusConfig
from pipeline.corpus.fields import MISSING, Field, Fields, lookup, no_such_field

INVALID_UTF8 = "invalid UTF-8 (if the file is in Latin-1 or another encoding, set corpus.encoding)"
_BLOCK_BYTES = 1 << 18
_COST_OF_A_RECORD = 128


class BadRecordError(Exception):
    """A record cannot be made a document, for this reason. A reader gives it in place of the record."""


# The line where a record starts (its number from 1, in a table), and its value or a `BadRecordError`.
Record = tuple[int, Any]


@dataclass(frozen=True)
class Columns:
    """A row for each record, all strings. `texts` has for each field its column or, of a template, one for each path.

    `rejects` has the reason for each row that is no document, by its place.
    """

    lines: Ints
    texts: list[list[pa.Array]]
    metadata: list[pa.Array]
    rejects: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of_paths(cls, values: dict[str, pa.Array], lines: Ints, fields: Fields) -> "Columns | None":
        """From the column at each path. None if a record lacks a text, since only `of_records` can say why."""
        if fields.lacking(values):
            return None
        absent = pa.nulls(len(lines), pa.string())
        texts = []
        for wanted in fields.texts:
            columns = [values[path] for path in wanted.paths if path in values] or [absent]
            if len(columns) > 1 and not wanted.between:
                import pyarrow.compute as pc

                columns = [pc.coalesce(*columns)]
            if not wanted.is_optional and any(column.null_count for column in columns):
                return None
            texts.append(columns)
        return cls(lines, texts, [values.get(path, absent) for path in fields.metadata.values()])

    @classmethod
    def of_records(cls, records: list[Record], fields: Fields) -> "Columns":
        widths = [len(wanted.paths) if wanted.between else 1 for wanted in fields.texts]
        blank: list[str | None] = [None] * (sum(widths) + len(fields.metadata))
        rows = []
        rejects = {}
        for place, (_, record) in enumerate(records):
            try:
                rows.append(_values_of(record, fields))
            except BadRecordError as error:
                rows.append(blank)
                rejects[place] = str(error)
        columns = (strings([row[number] for row in rows]) for number in range(len(blank)))
        texts = [list(islice(columns, width)) for width in widths]
        return cls(np.array([line for line, _ in records], np.int64), texts, list(columns), rejects)


@dataclass(frozen=True)
class Block:
    """`rows` records in about `size` bytes. Until `parse` is called, passing over them costs little."""

    rows: int
    size: int
    parse: Callable[[], Columns]


def in_blocks(records: Iterable[Record], fields: Fields) -> Iterator[Block]:
    """For a reader that goes record by record, and whose records are flat."""

    def size_of(record: Record) -> int:
        return _COST_OF_A_RECORD + (sum(map(len, record[1].values())) if type(record[1]) is dict else 0)

    for group in in_groups(records, size_of, _BLOCK_BYTES):
        yield Block(len(group), sum(map(size_of, group)), partial(Columns.of_records, group, fields))


def too_large(corpus: CorpusConfig, *, is_all_json: bool = False) -> BadRecordError:
    hint = " (if it holds a list of records, set corpus.records_field to that list's key)" if is_all_json else ""
    return BadRecordError(f"the record is larger than corpus.max_record_mb={corpus.max_record_mb:g}{hint}")


def text_record(data: bytes | bytearray, fields: Fields) -> dict[str, str] | BadRecordError:
    """The record of a format that has no fields of its own."""
    try:
        return {fields.plain_path: data.decode()}
    except UnicodeDecodeError:
        return BadRecordError(INVALID_UTF8)


def _values_of(record: Any, fields: Fields) -> list[str | None]:
    """A record's texts, and then its metadata."""
    if isinstance(record, BadRecordError):
        raise BadRecordError(*record.args)  # the record itself would keep the traceback, and so its block, alive
    if fields.whole:
        return [json.dumps(record, default=_text_in), None]
    if type(record) is not dict:
        hint = " (if the file is one JSON array, set corpus.format=json)" if isinstance(record, list) else ""
        raise BadRecordError(f"the record is {type_name(record)}, not an object{hint}")
    values: list[str | None] = []
    for wanted in fields.texts:
        values += _all_of(record, wanted) if wanted.between else [_first_of(record, wanted)]
    return values + [as_string(lookup(record, path)) for path in fields.metadata.values()]


def _text_in(value: object) -> str | None:
    """A table gives its strings as bytes. Bytes that are no text, such as a picture, count as nothing."""
    if isinstance(value, bytes) and (text := value.decode(errors="ignore")).encode() == value:
        return text
    return None


def _first_of(record: dict[str, Any], wanted: Field) -> str | None:
    """In a table, a field that a record lacks is null. So null counts as lacking everywhere."""
    values = [(path, value) for path in wanted.paths if (value := lookup(record, path)) is not MISSING]
    path, value = next((found for found in values if found[1] is not None), values[0] if values else ("", None))
    if value is None and wanted.is_optional:
        return None
    if not values:
        raise BadRecordError(no_such_field(wanted, record))
    if not wanted.as_json:
        return _text(path, value)
    try:
        value = _text(path, value) if isinstance(value, bytes | None) else value
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (UnicodeEncodeError, RecursionError):
        raise BadRecordError(f"{path!r} holds a lone surrogate, or is nested too deeply") from None


def _all_of(record: dict[str, Any], wanted: Field) -> Iterator[str]:
    for path in wanted.paths:
        value = lookup(record, path)
        if value is MISSING:
            raise BadRecordError(no_such_field(wanted, record))
        yield _text(path, as_string(value) if isinstance(value, int | float) else value)


def _text(path: str, value: Any) -> str:
    try:
        if type(value) is bytes:
            return value.decode()
        if type(value) is str:
            return value if value.isascii() else value.encode().decode()
    except UnicodeDecodeError:
        raise BadRecordError(f"{path!r} is not valid UTF-8") from None
    except UnicodeEncodeError:
        raise BadRecordError(f"{path!r} holds a lone surrogate, which is not Unicode text") from None
    is_turns = isinstance(value, list) and value and isinstance(value[0], dict) and {"role", "from"} & value[0].keys()
    hint = f" (for conversations, set corpus.messages_field={path})" if is_turns else ""
    raise BadRecordError(f"{path!r} is {type_name(value)}, not a string{hint}")


def as_string(value: Any) -> str | None:
    """One type for a column, whatever types its field takes from row to row."""
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    if value is None or value is MISSING or value != value:  # NaN is how pandas writes "none"
        return None
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, bool | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def as_strings(column: pa.Array) -> pa.Array | None:
    """What `as_string` gives, for the types where Arrow gives the same. None for the others, and for bad UTF-8."""
    kind = column.type
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    if kind not in (*texts, pa.bool_(), pa.null()) and not pa.types.is_integer(kind):
        return None
    try:
        cast = column if kind == pa.string() else column.cast(pa.string())
        cast.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return cast


def is_utf8(data: bytes) -> bool:
    return data.isascii() or as_strings(Ragged.from_bytes([data]).as_strings()) is not None


def type_name(value: Any) -> str:
    names = {type(None): "null", dict: "an object", list: "a list", str: "a string", bool: "a boolean"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else f"of type {type(value).__name__}")
