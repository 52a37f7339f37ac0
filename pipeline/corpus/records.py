"""What a format's reader yields: blocks of records, as columns where they are regular and one by one where not."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, strings
from pipeline.config import CorpusConfig
from pipeline.corpus.fields import MISSING, Field, Fields, lookup
from pipeline.corpus.hints import no_such_field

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
    """Regular records: each has all of its texts, and none is too large. `labels` is by path."""

    texts: list[pa.Array]
    labels: dict[str, pa.Array]
    lines: Ints

    @classmethod
    def of(cls, values: dict[str, pa.Array], lines: Ints, fields: Fields) -> "Columns | None":
        """From valid strings by path. None if a record is not regular."""
        if not fields.are_strings or fields.lacking(values):
            return None
        texts = [_text_column(field, values) for field in fields.texts]
        if any(text.null_count for text in texts):
            return None
        if sum(Ragged.of(text).lengths for text in texts).max() > fields.corpus.max_record_bytes:  # type: ignore[union-attr]
            return None
        return cls(texts, values, lines)


def _text_column(field: Field, values: dict[str, pa.Array]) -> pa.Array:
    columns = [values[path] for path in field.paths if path in values]
    if len(columns) == 1 and not field.between:
        return columns[0]
    import pyarrow.compute as pc

    if not field.between:
        return pc.coalesce(*columns)
    nothing, *between = strings(["", *field.between])
    return pc.binary_join_element_wise(*chain(*zip(between, columns, strict=False)), between[-1], nothing)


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


def too_large(corpus: CorpusConfig, *, is_all_json: bool = False) -> Bad:
    hint = " (if it holds a list of records, set corpus.records_field to that list's key)" if is_all_json else ""
    return Bad(f"the record is larger than corpus.max_record_mb={corpus.max_record_mb:g}{hint}")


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
        if fields.corpus.newlines == "lf" and not field.as_json:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        try:
            size += len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError:
            return Bad(f"{field.paths[0]!r} holds a lone surrogate, which is not Unicode text")
        values.append(text)
    if size > fields.corpus.max_record_bytes:
        return too_large(fields.corpus)
    return values + [_as_string(lookup(record, path)) for path in fields.labels.values()]


def _text(record: dict[str, Any], field: Field) -> str | Bad:
    value = _joined(record, field) if field.between else _first(record, field)
    if not field.as_json or isinstance(value, Bad):
        return value
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (UnicodeEncodeError, RecursionError):
        return Bad(f"{field.paths[0]!r} holds a lone surrogate, or is nested too deeply")


def _first(record: dict[str, Any], field: Field) -> Any:
    """In a table, a field that a record lacks is null. So null counts as lacking everywhere."""
    values = [(path, value) for path in field.paths if (value := lookup(record, path)) is not MISSING]
    path, value = next((found for found in values if found[1] is not None), values[0] if values else ("", None))
    if value is None and field.is_optional:
        return None
    if not values:
        return Bad(no_such_field(field, record))
    return value if field.as_json and not isinstance(value, bytes | None) else _decoded(path, value)


def _joined(record: dict[str, Any], field: Field) -> str | Bad:
    pieces = [field.between[0]]
    for path, after in zip(field.paths, field.between[1:], strict=True):
        value = lookup(record, path)
        if value is MISSING:
            return Bad(no_such_field(field, record))
        text = _decoded(path, _as_string(value) if isinstance(value, int | float) else value)
        if isinstance(text, Bad):
            return text
        pieces += [text, after]
    return "".join(pieces)


def _decoded(path: str, value: Any) -> str | Bad:
    if type(value) is str:
        return value
    if type(value) is not bytes:
        is_turns = (
            isinstance(value, list) and value and isinstance(value[0], dict) and {"role", "from"} & value[0].keys()
        )
        hint = f" (for conversations, set corpus.messages_field={path})" if is_turns else ""
        return Bad(f"{path!r} is {kind_of(value)}, not a string{hint}")
    try:
        return value.decode()
    except UnicodeDecodeError:
        return Bad(f"{path!r} is not valid UTF-8")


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
        cast = column if kind == pa.string() else column.cast(pa.string())
        cast.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return cast


def kind_of(value: Any) -> str:
    names = {type(None): "null", dict: "an object", list: "a list", str: "a string", bool: "a boolean"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else f"of type {type(value).__name__}")
