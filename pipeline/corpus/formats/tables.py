"""Parquet and Arrow files, a few rows at a time and only the columns that are wanted."""

import io
import json
import mmap
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import IO, Any

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ragged, view
from pipeline.corpus.fields import MISSING, Fields, is_index, lookup, no_such_field
from pipeline.corpus.records import Block, Columns, as_strings, too_large
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import BLOCK_BYTES, UnreadableError

_MOST_ROWS = 8192
_BYTES_OF_AN_INDEX = 4
_MAPPED_BYTES = 96 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def open_parquet(file: IO[bytes], as_dictionaries: list[str] | None = None, metadata: Any = None) -> Any:
    import pyarrow.parquet as pq

    # With a buffer size, a huge row group is read page by page, not whole.
    return pq.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=as_dictionaries,
        buffer_size=BLOCK_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def read_parquet(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    return read_row_groups(file, fields, None, 0)


def read_row_groups(file: IO[bytes], fields: Fields, groups: range | None, rows_before: int) -> Iterator[Block]:
    parquet = open_parquet(file)
    if not parquet.metadata.num_rows:
        return iter(())
    places = _places(parquet.schema_arrow, fields)
    columns = sorted({".".join(place) for place in places.values()})
    # Encoded, a text that repeats takes its room once, and a batch of it could be a thousand times what it seems.
    packed = open_parquet(file, [leaf.path for leaf in parquet.schema if leaf.path in columns], parquet.metadata)

    def batches() -> Iterator[pa.RecordBatch]:
        for index in range(parquet.num_row_groups) if groups is None else groups:
            group = parquet.metadata.row_group(index)
            rows = min(_MOST_ROWS, 1 + BLOCK_BYTES * group.num_rows // max(1, group.total_byte_size))
            is_packed = _mostly_repeats(parquet, index, columns)
            yield from (packed if is_packed else parquet).iter_batches(rows, [index], columns, use_threads=False)

    return _blocks(batches(), places, fields, rows_before)


def _mostly_repeats(parquet: Any, index: int, columns: list[str]) -> bool:
    """Whether a row group's columns are little but their dictionaries, which a writer gives up when they grow."""
    group = parquet.metadata.row_group(index)
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema in columns and chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
            pages = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
            if pages < _BYTES_OF_AN_INDEX * chunk.num_values + 4096 and chunk.total_uncompressed_size < _MAPPED_BYTES:
                return True
    return False


def read_arrow(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    """Either IPC form."""
    source = _MapsLargeReads(file)
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else _whole_stream(reader, source)
    filled = (batch for batch in batches if batch.num_rows)
    first = next(filled, None)
    if first is None:
        return
    for block in _blocks(chain([first], filled), _places(reader.schema, fields), fields, 0):
        yield block
        source.release()


class _MapsLargeReads:
    """One batch can be gigabytes. Only such a one is mapped: if a mapped file is cut, its reader dies of SIGBUS."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self._mapped: mmap.mmap | None = None

    def read(self, size: int) -> bytes | memoryview:
        if size < _MAPPED_BYTES or not isinstance(getattr(self._file, "raw", None), io.FileIO):
            return self._file.read(size)
        self._mapped = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
        start = self._file.tell()
        self._file.seek(min(start + size, len(self._mapped)))
        return memoryview(self._mapped)[start : start + size]

    def release(self) -> None:
        if self._mapped is not None:
            if self._mapped.size() < len(self._mapped):
                raise EOFError("it was cut while it was being read")
            self._mapped.madvise(mmap.MADV_DONTNEED)  # pages that were read would count as our memory


def _whole_stream(reader: Any, source: Any) -> Iterator[pa.RecordBatch]:
    """A stream that is cut between two batches reads without an error."""
    end_of_batches = source.tell()
    for batch in reader:
        end_of_batches = source.tell()
        yield batch
    end = source.tell()
    source.seek(end - len(_END_OF_STREAM))
    if end == end_of_batches or source.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
        raise UnreadableError("its Arrow stream has no end marker")
    if source.read(1):
        raise UnreadableError("more data follows the end of its Arrow stream; were several files joined?")


def _places(schema: pa.Schema, fields: Fields) -> dict[str, list[str]]:
    """For each wanted path that the table has, the column and the members that lead to it."""

    def tree(members: Iterable[pa.Field], above: tuple[str, ...]) -> dict[str, Any]:
        return {
            f.name: _Struct(tree(f.type, (*above, f.name)), (*above, f.name))
            if pa.types.is_struct(f.type)
            else (*above, f.name)
            for f in members
        }

    if fields.whole:
        return {name: [name] for name in schema.names}
    columns = tree(schema, ())
    places = {}
    present = set()
    for path in fields.paths:
        # For a path into a list, the list is read, and each record looks into its own.
        outer = ".".join(takewhile(lambda step: not is_index(step), path.split(".")))
        for wanted in (path, outer):
            if (place := lookup(columns, wanted)) is not MISSING:
                places[wanted] = list(getattr(place, "place", place))
                present.add(path)
                break
    if field := fields.lacking(present):
        raise UnreadableError(f"it has {no_such_field(field, dict.fromkeys(schema.names))}")
    return places


class _Struct(dict[str, Any]):
    def __init__(self, members: dict[str, Any], place: tuple[str, ...]) -> None:
        super().__init__(members)
        self.place = place


def _blocks(
    batches: Iterable[pa.RecordBatch], places: dict[str, list[str]], fields: Fields, before: int
) -> Iterator[Block]:
    target = min(fields.corpus.max_record_bytes, BLOCK_BYTES)
    for batch in filter(len, batches):
        columns = [_member(batch, place) for place in places.values()]
        for piece in _slices([_without_views(column) for column in columns], target):
            plain = (_without_views(c.dictionary_decode()) if pa.types.is_dictionary(c.type) else c for c in piece)
            values = dict(zip(places, plain, strict=True))
            yield Block(len(piece[0]), _bytes(piece), partial(_parse, values, fields, before))
            before += len(piece[0])


def _parse(values: dict[str, pa.Array], fields: Fields, before: int) -> Columns:
    columns = list(values.values())
    lines = np.arange(before + 1, before + 1 + len(columns[0]))
    if len(lines) == 1 and _bytes(columns) > fields.corpus.max_record_bytes + 64:
        return Columns.of_records([(before + 1, too_large(fields.corpus))], fields)
    has_strings = all(values[path].type in _AS_BYTES for path in fields.text_paths if path in values)
    if fields.are_strings and has_strings and values.keys() <= set(fields.paths):
        strings = {path: as_strings(column) for path, column in values.items()}
        is_valid = all(column is not None for column in strings.values())
        if is_valid and (regular := Columns.of_paths(strings, lines, fields)):
            return regular
    # Strings come as bytes: a file can hold invalid UTF-8, which must cost only its own row.
    cells = [(c.view(_AS_BYTES[c.type]) if c.type in _AS_BYTES else c).to_pylist() for c in columns]
    as_json = {path for field in fields.texts if field.as_json for path in field.paths}
    for number, (path, column) in enumerate(values.items()):
        if (path in as_json or fields.whole) and column.type not in _AS_BYTES:
            cells[number] = list(map(_as_it_was(column.type), cells[number]))
    records = [dict(zip(values, row, strict=True)) for row in zip(*cells, strict=True)]
    return Columns.of_records(list(zip(lines.tolist(), records, strict=True)), fields)


def _as_it_was(kind: pa.DataType) -> Callable[[Any], Any]:
    """Undo what Arrow does to JSON: a struct has the keys of all rows, a map is pairs, and mixed shapes are text."""

    def unless_null(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda value: None if value is None else convert(value)

    if getattr(kind, "extension_name", None) == "arrow.json":
        return unless_null(_json_value)
    if pa.types.is_struct(kind):
        members = {field.name: _as_it_was(field.type) for field in kind}
        return unless_null(lambda row: {key: members[key](value) for key, value in row.items() if value is not None})
    if pa.types.is_map(kind):
        item = _as_it_was(kind.item_type)
        return unless_null(lambda pairs: {key: item(value) for key, value in pairs})
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _as_it_was(kind.value_type)
        return unless_null(lambda values: list(map(item, values)))
    return lambda value: value


def _json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _member(batch: pa.RecordBatch, names: list[str]) -> pa.Array:
    """A column, or a member of a struct in it."""
    column = batch.column(names[0])
    for name in names[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


_AS_BYTES = {
    pa.string(): pa.binary(),
    pa.binary(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.large_binary(): pa.large_binary(),
}


def _without_views(column: pa.Array) -> pa.Array:
    """A view's slice reports the size of all its buffers, which would make every row look large."""
    return column.cast(pa.large_binary()) if column.type in (pa.string_view(), pa.binary_view()) else column


def _bytes(columns: list[pa.Array]) -> int:
    """Their size when they are decoded."""
    return sum(map(_decoded_bytes, columns))


def _decoded_bytes(column: pa.Array) -> int:
    if not pa.types.is_dictionary(column.type):
        return int(column.nbytes)
    if column.type.value_type not in _AS_BYTES:
        return int(column.dictionary.nbytes * len(column) // max(1, len(column.dictionary)))
    return int(Ragged.of(column.dictionary).lengths[view(column.indices.drop_null())].sum())


def _slices(columns: list[pa.Array], target: int) -> Iterator[list[pa.Array]]:
    """Halve until each slice is small or a single row, so that no large row is copied unseen."""
    rows = len(columns[0])
    if rows > 1 and _bytes(columns) > 2 * target:
        yield from _slices([column[: rows // 2] for column in columns], target)
        yield from _slices([column[rows // 2 :] for column in columns], target)
    else:
        yield columns
