"""What every format's reader yields: blocks of records, which parse into Arrow columns.

A block can be parsed in two ways, and both must give the same result:

- The fast path, `Columns.of_paths`, takes whole columns that a library has parsed, and runs no Python for each record.
  It works only if no record has to be rejected.
- The slow path, `Columns.of_records`, looks at one record after the other, and can say why one is rejected.

A reader tries the fast path, and falls back to the slow one for that block alone. The reasons that are worded here are
stored in the output with the rejects.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, in_groups, strings
from pipeline.config import CorpusConfig
from pipeline.read.field_advice import no_such_field
from pipeline.read.fields import MISSING, Field, Fields, lookup
from pipeline.read.shard import Shard
from pipeline.read.values import as_string, type_name

INVALID_UTF8 = "invalid UTF-8 (if the file is in Latin-1 or another encoding, set corpus.encoding)"
# The size of a block that is gathered record by record. Stored segments end where blocks do, so neither this number nor
# the next may change.
_RECORD_BLOCK_BYTES = 1 << 18
# What a record counts for beside its text, so that a block of tiny or bad records is bounded too.
_RECORD_OVERHEAD_BYTES = 128


class BadRecordError(Exception):
    """A record cannot become a document. The message is the reason of the reject.

    A reader does not raise this. It yields it in place of the record's value, and reads on.
    """


# A pair of (line, value). The line is where the record starts or, in a table, its number from 1. The value is what was
# parsed, normally a dict, or else a `BadRecordError`. It is a plain tuple because readers make one for every record.
Record = tuple[int, Any]


@dataclass(frozen=True)
class Block:
    """A run of `rows` consecutive records in about `size` bytes. They are not parsed until `parse` is called."""

    rows: int
    size: int
    parse: Callable[[], "Columns"]


@dataclass(frozen=True)
class FileBlock:
    """A block, with the file that it comes from and the row of its first record.

    Each file is first announced by a `FileBlock` without a block, so that a file with no records is counted too.
    """

    file: Shard
    first_row: int = 0
    block: Block | None = None


@dataclass(frozen=True)
class Columns:
    """A parsed block: columns of strings, with one entry for each record, including the rejected ones.

    Attributes:
        lines: The line where each record starts.
        texts: The columns for each of `Fields.texts`: one column or, for a template, one for each of its paths.
        metadata: One column for each of `Fields.metadata`.
        rejects: The reason for each bad record, by its index in the block. Its entries in the columns are null.
    """

    lines: Ints
    texts: list[list[pa.Array]]
    metadata: list[pa.Array]
    rejects: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of_paths(cls, columns_by_path: dict[str, pa.Array], lines: Ints, fields: Fields) -> "Columns | None":
        """Build from columns that are already parsed. Return None if a record lacks a text, and must be rejected."""
        if fields.first_missing(columns_by_path):
            return None
        all_null = pa.nulls(len(lines), pa.string())
        texts = []
        for text_field in fields.texts:
            columns = [columns_by_path[path] for path in text_field.paths if path in columns_by_path]
            if not columns:
                columns = [all_null]
            elif len(columns) > 1 and not text_field.is_template:
                import pyarrow.compute as pc

                columns = [pc.coalesce(*columns)]  # The paths are alternatives, and the first that is not null wins.
            if not text_field.is_optional and any(column.null_count for column in columns):
                return None
            texts.append(columns)
        metadata = [columns_by_path.get(path, all_null) for path in fields.metadata.values()]
        return cls(lines, texts, metadata)

    @classmethod
    def of_records(cls, records: list[Record], fields: Fields) -> "Columns":
        """Build from single records, and note the reason for each one that cannot become a document."""
        columns_per_text = [len(text.paths) if text.is_template else 1 for text in fields.texts]
        column_count = sum(columns_per_text) + len(fields.metadata)
        null_row: list[str | None] = [None] * column_count
        rows = []
        rejects = {}
        for index, (_, record) in enumerate(records):
            try:
                rows.append(_row_of(record, fields))
            except BadRecordError as error:
                rows.append(null_row)
                rejects[index] = str(error)

        # Each text takes its columns from this iterator in turn, and the metadata gets the rest.
        columns = (strings([row[number] for row in rows]) for number in range(column_count))
        texts = [list(islice(columns, count)) for count in columns_per_text]
        metadata = list(columns)
        lines = np.array([line for line, _ in records], np.int64)
        return cls(lines, texts, metadata, rejects)


def in_blocks(records: Iterable[Record], fields: Fields) -> Iterator[Block]:
    """Gather single records into blocks. Each value must be a dict of strings, or a `BadRecordError`."""
    for group in in_groups(records, _record_size, _RECORD_BLOCK_BYTES):
        yield Block(len(group), sum(map(_record_size, group)), partial(Columns.of_records, group, fields))


def _record_size(record: Record) -> int:
    _, value = record
    text_size = sum(map(len, value.values())) if type(value) is dict else 0
    return _RECORD_OVERHEAD_BYTES + text_size


def too_large(corpus: CorpusConfig, *, may_be_whole_file: bool = False) -> BadRecordError:
    """Return the error for a record past the size limit. `may_be_whole_file` adds advice for one big JSON object."""
    hint = " (if it holds a list of records, set corpus.records_field to that list's key)" if may_be_whole_file else ""
    return BadRecordError(f"the record is larger than corpus.max_record_mb={corpus.max_record_mb:g}{hint}")


def text_record(data: bytes | bytearray, fields: Fields) -> dict[str, str] | BadRecordError:
    """Wrap bare text as a record with one field, for a format that has no fields."""
    try:
        return {fields.plain_path: data.decode()}
    except UnicodeDecodeError:
        return BadRecordError(INVALID_UTF8)


def _row_of(record: Any, fields: Fields) -> list[str | None]:
    """Return a record's texts followed by its metadata, or raise `BadRecordError`."""
    if isinstance(record, BadRecordError):
        # Raise a copy. The original would get a traceback, and through it keep its whole block in memory.
        raise BadRecordError(*record.args)
    if fields.entire_record:
        return [json.dumps(record, default=_decode_if_text), None]  # The second entry is the id, which is not used.
    if type(record) is not dict:
        hint = " (if the file is one JSON array, set corpus.format=json)" if isinstance(record, list) else ""
        raise BadRecordError(f"the record is {type_name(record)}, not an object{hint}")
    row: list[str | None] = []
    for text_field in fields.texts:
        if text_field.is_template:
            row += _template_values(record, text_field)
        else:
            row.append(_field_value(record, text_field))
    return row + [as_string(lookup(record, path)) for path in fields.metadata.values()]


def _decode_if_text(value: object) -> str | None:
    """Decode the bytes in which a table gives its strings. Anything else, such as a picture, becomes null."""
    if not isinstance(value, bytes):
        return None
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None


def _field_value(record: dict[str, Any], text_field: Field) -> str | None:
    """Return the value at the first of the field's paths that is present and not null.

    Null counts as absent because a table cannot tell the two apart, and all formats must give the same documents.
    """
    found_path = None
    value = None
    for path in text_field.paths:
        candidate = lookup(record, path)
        if candidate is MISSING:
            continue
        if candidate is not None:
            found_path, value = path, candidate
            break
        if found_path is None:  # If all are null, the reject names the first.
            found_path = path

    if value is None and text_field.is_optional:
        return None
    if found_path is None:
        raise BadRecordError(no_such_field(text_field, record))
    return _checked_json(found_path, value) if text_field.as_json else _checked_text(found_path, value)


def _template_values(record: dict[str, Any], template: Field) -> Iterator[str]:
    """Yield the text at each path of a template. Unlike a text field, a template also takes numbers."""
    for path in template.paths:
        value = lookup(record, path)
        if value is MISSING:
            raise BadRecordError(no_such_field(template, record))
        if isinstance(value, int | float):
            value = as_string(value)
        yield _checked_text(path, value)


def _checked_json(path: str, value: Any) -> str:
    """Return the value as JSON, or raise `BadRecordError`."""
    if isinstance(value, bytes | None):
        value = _checked_text(path, value)  # This decodes a table's string, and rejects null.
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (UnicodeEncodeError, RecursionError):
        raise BadRecordError(f"{path!r} holds a lone surrogate, or is nested too deeply") from None


def _checked_text(path: str, value: Any) -> str:
    """Return the value as valid Unicode text, or raise `BadRecordError`."""
    try:
        if type(value) is bytes:
            return value.decode()
        if type(value) is str:
            if not value.isascii():
                value.encode()  # This fails on half of a surrogate pair, which JSON can write as an escape.
            return value
    except UnicodeDecodeError:
        raise BadRecordError(f"{path!r} is not valid UTF-8") from None
    except UnicodeEncodeError:
        raise BadRecordError(f"{path!r} holds a lone surrogate, which is not Unicode text") from None
    hint = f" (for conversations, set corpus.messages_field={path})" if _is_conversation(value) else ""
    raise BadRecordError(f"{path!r} is {type_name(value)}, not a string{hint}")


def _is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    message = value[0]
    return isinstance(message, dict) and ("role" in message or "from" in message)
