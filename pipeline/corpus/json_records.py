"""Parse a block of JSON records: all at once with Arrow or, if one of them is odd, one by one."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json
from jiter import from_json

from pipeline.arrays import Ints, Ragged
from pipeline.corpus.fields import Fields, lookup, spelling
from pipeline.corpus.records import INVALID_UTF8, Bad, Columns, Record, as_strings

# Below this, a call of Arrow's reader costs more than it saves.
LEAST_BYTES = 2048
_LARGE_RECORD_BYTES = 1 << 20
_SHALLOW = msgspec.json.Decoder(dict[str, msgspec.Raw])
_LABEL_TYPES = {int: pa.int64(), bool: pa.bool_()}


@dataclass(frozen=True)
class JsonBlock:
    """Records that lie in `data` from `starts` to `ends`, with only whitespace between them."""

    data: bytes
    starts: Ints
    ends: Ints
    lines: Ints

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]]

    def parse(self, fields: Fields) -> Columns | list[Record]:
        if len(self.data) >= LEAST_BYTES and fields.are_strings and (columns := self._columns(fields)):
            return columns
        return [(line, parse_record(self[index], fields)) for index, line in enumerate(self.lines.tolist())]

    def _columns(self, fields: Fields) -> Columns | None:
        """None unless Arrow is sure to give what `parse_record` would."""
        data = np.frombuffer(self.data, np.uint8)
        # Within a JSON value, `}` is never followed by `{`. So no record runs on into the next.
        if (data[self.starts] != ord("{")).any() or (data[self.ends - 1] != ord("}")).any():
            return None
        if (self.ends - self.starts).max() > fields.corpus.max_record_bytes:
            return None
        if as_strings(Ragged(data, np.array([0, len(data)])).as_strings()) is None:
            return None
        first = parse_record(self[0], fields)
        kinds = {path: _LABEL_TYPES.get(type(lookup(first, path)), pa.string()) for path in fields.labels.values()}
        values = _read(self.data, kinds | dict.fromkeys(fields.text_paths, pa.string()))
        if values is None or any(len(column) != len(self.lines) for column in values.values()):
            return None
        doubtful = [path for path, column in values.items() if column.null_count or "." in path]
        columns = Columns.of(values, self.lines, fields)
        return None if columns and doubtful and self._may_be_spelled_otherwise(doubtful, values) else columns

    def _may_be_spelled_otherwise(self, paths: list[str], values: dict[str, pa.Array]) -> bool:
        """Arrow takes names literally. We also take `ID` for `id`, and a key with a dot in it for a nested one."""
        if any("." in path and values[path].null_count for path in paths):
            return True
        try:
            names = set().union(*_SHALLOW.decode_lines(self.data))
        except (ValueError, RecursionError):
            return True
        return any(spelling([name], path) and (name != path or "." in path) for name in names for path in paths)


def _read(data: bytes, kinds: dict[str, pa.DataType]) -> dict[str, pa.Array] | None:
    """The strings at these paths, or None if Arrow refuses a record."""
    if b"\0" in data:  # Arrow would take it for the end
        return None
    tree: dict[str, Any] = {}
    for path, kind in kinds.items():
        *outer, name = path.split(".")
        branch = tree
        for step in outer:
            branch = branch.setdefault(step, {})
            if not isinstance(branch, dict):
                return None
        if branch.setdefault(name, kind) is not kind:
            return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(pa.schema(_members(tree)), unexpected_field_behavior="ignore"),
        )
    except pa.ArrowException:
        return None
    (batch,) = table.combine_chunks().to_batches()
    values = {path: as_strings(member(batch, path.split("."))) for path in kinds}
    return None if any(column is None for column in values.values()) else values


def _members(tree: dict[str, Any]) -> list[tuple[str, pa.DataType]]:
    return [(name, pa.struct(_members(kind)) if isinstance(kind, dict) else kind) for name, kind in tree.items()]


def member(batch: pa.RecordBatch, names: list[str]) -> pa.Array:
    """A column, or a member of a struct in it."""
    column = batch.column(names[0])
    for name in names[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def _shallow(data: bytes) -> dict[str, msgspec.Raw] | None:
    try:
        return _SHALLOW.decode(data) if data.isascii() or data.decode() else None
    except (ValueError, RecursionError):
        return None


def _glimpse(value: msgspec.Raw) -> object:
    """Enough of it for an error to say which key would read it."""
    return {b'"': " " * min(len(value), 100), b"[": [None]}.get(bytes(memoryview(value)[:1]))


def parse_record(data: bytes, fields: Fields) -> Any:
    """A record's value, or `Bad`."""
    try:
        if len(data) > _LARGE_RECORD_BYTES and not fields.whole and (shallow := _shallow(data)) is not None:
            starts = {start.casefold() for path in fields.paths for start in (path, path.partition(".")[0])}
            is_wanted = {name: name.strip().casefold() in starts for name in shallow}
            # As objects, a field that nobody reads could take thirty times its size.
            return {
                name: from_json(bytes(value)) if is_wanted[name] else _glimpse(value) for name, value in shallow.items()
            }
        return from_json(data, cache_mode="keys")
    except ValueError:
        pass
    # The slower parser also takes raw control characters, deeper nesting, and lone surrogates,
    # which do no harm in a field that is not read.
    try:
        return json.loads(data.decode("utf-8-sig"), strict=False)
    except UnicodeDecodeError:
        return Bad(INVALID_UTF8)
    except RecursionError:
        reason = "the JSON is nested too deeply"
    except json.JSONDecodeError as error:
        reason = f"malformed JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError:
        reason = "malformed JSON: a number has thousands of digits"
    return _as_arrow_reads_it(data, fields) or Bad(reason)


def _as_arrow_reads_it(data: bytes, fields: Fields) -> dict[str, str | None] | None:
    """Arrow also takes `Inf` and any depth in a field that is not read. A record's fate must not hang on its block."""
    if not (data.startswith(b"{") and data.endswith(b"}") and fields.are_strings):
        return None
    kinds = dict.fromkeys(fields.paths, pa.string())
    values = _read(data, kinds) or _read(data, kinds | {fields.corpus.id_field: pa.int64()})
    if values is None or any(len(column) != 1 for column in values.values()):
        return None
    return {path: column[0].as_py() for path, column in values.items()}
