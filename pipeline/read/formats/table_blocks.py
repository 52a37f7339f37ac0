"""Turn the record batches of a Parquet or Arrow file into blocks.

1. `locate_columns` finds each wanted path in the table's schema. It may be a column, or a member of a struct.
2. `blocks_of_batches` takes those columns from each batch, and halves them until each slice is about one block's size.
3. A block's string columns are used as they are. If a row must be rejected, or a value converted, the block is turned
   into Python records and takes the slow path.

A table must give the same documents as the JSON Lines that it was converted from. `_json_restorer` sees to that for
nested values, such as the messages of a conversation.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, view
from pipeline.read.field_advice import no_such_field
from pipeline.read.fields import MISSING, Fields, is_index, lookup
from pipeline.read.read_errors import UnreadableError
from pipeline.read.records import Block, Columns, Record, too_large
from pipeline.read.streams import BLOCK_BYTES
from pipeline.read.values import as_strings

# Where a value is in a table: the name of a column, followed by the names of the struct members that lead to it.
ColumnLocation = tuple[str, ...]

# The types that can hold text, each with the binary type that has the same layout.
_BINARY_TYPE_OF = {
    pa.string(): pa.binary(),
    pa.binary(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.large_binary(): pa.large_binary(),
}
# Arrow's size of a row includes offsets and validity bits. This allowance keeps a text just at the limit from being
# rejected for those. `batch.py` applies the exact limit later.
_ROW_OVERHEAD_BYTES = 64


def locate_columns(schema: pa.Schema, fields: Fields) -> dict[str, ColumnLocation]:
    """Return the location of each wanted path that the table has. Raise `UnreadableError` if it lacks a text.

    For a path into a list, such as `turns.0.text`, the result has the list's path, `turns`. The whole list is read, and
    the rest of the path is followed in each record.
    """
    if fields.entire_record:
        return {name: (name,) for name in schema.names}
    tree = _SchemaTree(schema, location=())
    locations = {}
    present_paths = set()
    for path in fields.paths:
        path_before_index = ".".join(takewhile(lambda step: not is_index(step), path.split(".")))
        for candidate in (path, path_before_index):
            found = lookup(tree, candidate)
            if found is not MISSING:
                locations[candidate] = found.location
                present_paths.add(path)
                break
    if missing := fields.first_missing(present_paths):
        raise UnreadableError(f"it has {no_such_field(missing, dict.fromkeys(schema.names))}")
    return locations


class _SchemaTree(dict[str, "_SchemaTree"]):
    """A schema as nested dicts, so that `lookup` finds a path in it by the same rules as in a JSON record."""

    def __init__(self, members: Iterable[pa.Field], location: ColumnLocation) -> None:
        super().__init__()
        self.location = location
        for member in members:
            inner_members = member.type if pa.types.is_struct(member.type) else ()
            self[member.name] = _SchemaTree(inner_members, (*location, member.name))


def blocks_of_batches(
    batches: Iterable[pa.RecordBatch], locations: dict[str, ColumnLocation], fields: Fields, rows_before: int
) -> Iterator[Block]:
    """Yield the wanted columns of these batches as blocks. `rows_before` rows of the file come before the first."""
    target_bytes = min(fields.corpus.max_record_bytes, BLOCK_BYTES)
    for batch in filter(len, batches):
        columns = [_without_views(_column_at(batch, location)) for location in locations.values()]
        for sliced in _small_slices(columns, target_bytes):
            row_count = len(sliced[0])
            columns_by_path = dict(zip(locations, map(_without_dictionary, sliced), strict=True))
            yield Block(row_count, _decoded_size(sliced), partial(_parse, columns_by_path, fields, rows_before))
            rows_before += row_count


def _column_at(batch: pa.RecordBatch, location: ColumnLocation) -> pa.Array:
    column_name, *member_names = location
    column = batch.column(column_name)
    for name in member_names:
        # Unlike `field`, `flatten` makes a member null where the struct itself is null.
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def _without_views(column: pa.Array) -> pa.Array:
    """Convert a string view, as Polars writes. Its slices report the size of all its buffers, and so all look huge."""
    return column.cast(pa.large_binary()) if column.type in (pa.string_view(), pa.binary_view()) else column


def _without_dictionary(column: pa.Array) -> pa.Array:
    return _without_views(column.dictionary_decode()) if pa.types.is_dictionary(column.type) else column


def _small_slices(columns: list[pa.Array], target_bytes: int) -> Iterator[list[pa.Array]]:
    """Halve the rows until each slice is small or a single row. An oversized row can then be rejected uncopied."""
    row_count = len(columns[0])
    if row_count > 1 and _decoded_size(columns) > 2 * target_bytes:
        middle = row_count // 2
        yield from _small_slices([column[:middle] for column in columns], target_bytes)
        yield from _small_slices([column[middle:] for column in columns], target_bytes)
    else:
        yield columns


def _decoded_size(columns: list[pa.Array]) -> int:
    """Return the bytes that these columns take once their dictionaries are decoded."""
    size = 0
    for column in columns:
        if not pa.types.is_dictionary(column.type):
            size += column.nbytes
        elif column.type.value_type in _BINARY_TYPE_OF:
            entry_sizes = Ragged.of(column.dictionary).lengths
            size += int(entry_sizes[view(column.indices.drop_null())].sum())
        else:  # For other types, the average entry will do.
            size += column.dictionary.nbytes * len(column) // max(1, len(column.dictionary))
    return size


def _parse(columns_by_path: dict[str, pa.Array], fields: Fields, rows_before: int) -> Columns:
    columns = list(columns_by_path.values())
    # A table has no lines, so a row's number from 1 takes the place of its line.
    lines = np.arange(rows_before + 1, rows_before + 1 + len(columns[0]))
    if len(lines) == 1 and _decoded_size(columns) > fields.corpus.max_record_bytes + _ROW_OVERHEAD_BYTES:
        return Columns.of_records([(rows_before + 1, too_large(fields.corpus))], fields)
    if parsed := _use_columns_directly(columns_by_path, lines, fields):
        return parsed
    return Columns.of_records(_as_records(columns_by_path, lines, fields), fields)


def _use_columns_directly(columns_by_path: dict[str, pa.Array], lines: Ints, fields: Fields) -> Columns | None:
    """Try the fast path. It needs valid strings as texts, metadata that Arrow can cast, and no path into a list."""
    if not fields.are_strings:
        return None
    string_columns = {}
    for path, column in columns_by_path.items():
        # For a wanted path such as `turns.0.text`, `locate_columns` has given the list `turns` instead.
        is_list_to_index = path not in fields.paths
        is_text_of_wrong_type = path in fields.text_paths and column.type not in _BINARY_TYPE_OF
        if is_list_to_index or is_text_of_wrong_type:
            return None
        string_columns[path] = as_strings(column)
        if string_columns[path] is None:
            return None
    return Columns.of_paths(string_columns, lines, fields)


def _as_records(columns_by_path: dict[str, pa.Array], lines: Ints, fields: Fields) -> list[Record]:
    json_paths = {path for field in fields.texts if field.as_json for path in field.paths}
    values_of_each_column = []
    for path, column in columns_by_path.items():
        if column.type in _BINARY_TYPE_OF:
            # Strings are taken as bytes. A file can hold invalid UTF-8, which must cost only the row that has it.
            values = column.view(_BINARY_TYPE_OF[column.type]).to_pylist()
        elif path in json_paths or fields.entire_record:
            values = list(map(_json_restorer(column.type), column.to_pylist()))
        elif column.type == pa.float16():
            # As a Python float, a half-precision 0.9 would be written as 0.89990234375. NumPy gives the shortest form.
            values = [None if value is None else float(str(np.float16(value))) for value in column.to_pylist()]
        else:
            values = column.to_pylist()
        values_of_each_column.append(values)
    records = [dict(zip(columns_by_path, row, strict=True)) for row in zip(*values_of_each_column, strict=True)]
    return list(zip(lines.tolist(), records, strict=True))


def _json_restorer(arrow_type: pa.DataType) -> Callable[[Any], Any]:
    """Return a function that turns a value of this type back into the JSON value that it was made from.

    Storing JSON in a table changes it in three ways. An object gets the keys of all other rows too, with null values. A
    map becomes a list of pairs. And values of mixed shapes are kept as JSON text.
    """

    def unless_null(restore: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda value: None if value is None else restore(value)

    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return unless_null(_parse_if_json)
    if pa.types.is_struct(arrow_type):
        restorers = {member.name: _json_restorer(member.type) for member in arrow_type}
        return unless_null(lambda row: {key: restorers[key](value) for key, value in row.items() if value is not None})
    if pa.types.is_map(arrow_type):
        restore_item = _json_restorer(arrow_type.item_type)
        return unless_null(lambda pairs: {key: restore_item(value) for key, value in pairs})
    if pa.types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):  # Any of Arrow's list types.
        restore_item = _json_restorer(arrow_type.value_type)
        return unless_null(lambda items: list(map(restore_item, items)))
    return lambda value: value


def _parse_if_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
