"""What a format's reader yields: blocks of records, as columns where they are regular and one by one where not."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from pipeline.arrays import Ints
from pipeline.config import CorpusConfig
from pipeline.corpus.fields import MISSING, Field, Fields, lookup, no_such_field

INVALID_UTF8 = "invalid UTF-8 (if the file is in Latin-1 or another encoding, set corpus.encoding)"
_BLOCK_BYTES = 1 << 18
_COST_OF_A_RECORD = 128


class Bad(msgspec.Struct):
    """A record that cannot be made a document."""

    reason: str


# The line where a record starts (its number from 1, in a table), and its value or `Bad`.
Record = tuple[int, Any]


@dataclass(frozen=True)
class Columns:
    """Regular records: valid strings by path, none too large, and no null among the texts."""

    values: dict[str, pa.Array]
    lines: Ints


@dataclass(frozen=True)
class Block:
    """`rows` records in about `size` bytes. Until `parse` is called, passing over them costs little."""

    rows: int
    size: int
    parse: Callable[[], Columns | list[Record]]


def in_blocks(records: Iterable[Record]) -> Iterator[Block]:
    """For a reader that goes record by record, and whose records are flat."""
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += _COST_OF_A_RECORD + (sum(map(len, record[1].values())) if type(record[1]) is dict else 0)
        if size >= _BLOCK_BYTES:
            yield Block(len(held), size, held.copy)
            held, size = [], 0
    if held:
        yield Block(len(held), size, held.copy)


def too_large(corpus: CorpusConfig) -> Bad:
    return Bad(f"the record is larger than corpus.max_record_mb={corpus.max_record_mb:g}")


def values_of(record: Any, fields: Fields) -> list[str | None] | Bad:
    """A record's texts and then its labels, or the reason to reject it."""
    if type(record) is not dict:
        hint = " (if the file is one JSON array, set corpus.format=json)" if isinstance(record, list) else ""
        return record if isinstance(record, Bad) else Bad(f"the record is {kind_of(record)}, not an object{hint}")
    values: list[str | None] = []
    size = 0
    for field in fields.texts:
        text = _text(record, field)
        if isinstance(text, Bad):
            return text
        if fields.corpus.newlines == "lf":
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        try:
            size += len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError:
            return Bad(f"{field.path!r} holds a lone surrogate, which is not Unicode text")
        values.append(text)
    if size > fields.corpus.max_record_bytes:
        return too_large(fields.corpus)
    return values + [_as_string(lookup(record, path)) for path in fields.labels.values()]


def _text(record: dict[str, Any], field: Field) -> str | Bad:
    text = lookup(record, field.path)
    if type(text) is str:
        return text
    if text is MISSING:
        return Bad(no_such_field(field, record))
    if type(text) is not bytes:
        return Bad(f"{field.path!r} is {kind_of(text)}, not a string")
    try:
        return text.decode()
    except UnicodeDecodeError:
        return Bad(f"{field.path!r} is not valid UTF-8")


def _as_string(value: Any) -> str | None:
    """One type for a column, whatever types its field takes from row to row."""
    if type(value) is str:
        return value
    if value is None or value is MISSING or value != value:  # NaN is how pandas writes "none"
        return None
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, bool | int | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def as_strings(column: pa.Array) -> pa.Array | None:
    """What `_as_string` gives, for the types where Arrow gives the same. None for the others, and for bad UTF-8."""
    kind = column.type
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    if kind not in (*texts, pa.bool_(), pa.null()) and not pa.types.is_integer(kind):
        return None
    try:
        strings = column if kind == pa.string() else column.cast(pa.string())
        strings.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return strings


def kind_of(value: Any) -> str:
    names = {type(None): "null", dict: "an object", list: "a list", str: "a string", bool: "a boolean"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else f"of type {type(value).__name__}")
