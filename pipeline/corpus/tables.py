"""Parquet and Arrow files, a few rows at a time and only the columns that are wanted."""

import io
import mmap
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from pipeline.config import CorpusConfig
from pipeline.corpus.records import MISSING, Record, lookup, no_such_field, text_fields, too_large, wanted_fields
from pipeline.corpus.streams import BLOCK_BYTES, UnreadableError

_MOST_ROWS = 1024
_ROWS_BETWEEN_RELEASES = 64


def open_parquet(file: IO[bytes]) -> Any:
    import pyarrow.parquet as pq

    # With a buffer size, a huge row group is read page by page, not whole.
    return pq.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True)


def read_parquet(
    file: IO[bytes], corpus: CorpusConfig, groups: range | None = None, rows_before: int = 0
) -> Iterator[Record]:
    parquet = open_parquet(file)
    paths = _paths(parquet.schema_arrow, corpus)
    columns = sorted({".".join(path) for path in paths.values()})

    def batches() -> Iterator[pa.RecordBatch]:
        for index in range(parquet.num_row_groups) if groups is None else groups:
            group = parquet.metadata.row_group(index)
            rows = min(_MOST_ROWS, 1 + BLOCK_BYTES * group.num_rows // max(1, group.total_byte_size))
            yield from parquet.iter_batches(rows, [index], columns, use_threads=False)

    return _records(batches(), paths, corpus, rows_before)


def read_arrow(file: Any, corpus: CorpusConfig) -> Iterator[Record]:
    """Either IPC form. A plain local file is mapped, since one batch of it can be gigabytes."""
    local = isinstance(getattr(file, "raw", None), io.FileIO)
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if local else None
    source = file if mapped is None else pa.BufferReader(pa.py_buffer(mapped))
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
    batches = (reader.get_batch(index) for index in range(reader.num_record_batches)) if is_file else reader
    for number, record in _records(batches, _paths(reader.schema, corpus), corpus, 0):
        yield number, record
        if mapped is not None and number % _ROWS_BETWEEN_RELEASES == 0:
            mapped.madvise(mmap.MADV_DONTNEED)  # pages that were read would count as our memory
    if not is_file:  # a stream that is cut between two batches reads without an error
        source.seek(source.tell() - 8)
        if source.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
            raise UnreadableError("its Arrow stream has no end marker")
        if source.read(1):
            raise UnreadableError("more data follows the end of its Arrow stream; were several files joined?")


def _paths(schema: pa.Schema, corpus: CorpusConfig) -> dict[str, tuple[str, ...]]:
    """For each wanted field that the table has, the column and the members that lead to it."""

    def tree(fields: Iterable[pa.Field], path: tuple[str, ...]) -> dict[str, Any]:
        return {
            f.name: _Struct(tree(f.type, (*path, f.name)), (*path, f.name))
            if pa.types.is_struct(f.type)
            else (*path, f.name)
            for f in fields
        }

    columns = tree(schema, ())
    found = {field: lookup(columns, field) for field in wanted_fields(corpus)}
    for field in text_fields(corpus):
        if found[field] is MISSING:
            raise UnreadableError(f"it has {no_such_field(field, schema.names)}")
    return {field: getattr(place, "path", place) for field, place in found.items() if place is not MISSING}


class _Struct(dict[str, Any]):
    def __init__(self, members: dict[str, Any], path: tuple[str, ...]) -> None:
        super().__init__(members)
        self.path = path


def _records(
    batches: Iterable[pa.RecordBatch], paths: dict[str, tuple[str, ...]], corpus: CorpusConfig, before: int
) -> Iterator[Record]:
    limit = corpus.max_record_bytes
    for batch in batches:
        columns = [_column(batch, path) for path in paths.values()]
        for piece in _slices(columns, min(limit, BLOCK_BYTES)):
            if len(piece[0]) == 1 and _bytes(piece) > limit + 64:
                before += 1
                yield before, too_large(corpus)
                continue
            for values in zip(*map(_values, piece), strict=True):
                before += 1
                yield before, dict(zip(paths, values, strict=True))


def _column(batch: pa.RecordBatch, path: tuple[str, ...]) -> pa.Array:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    # A view's slice reports the size of all its buffers, which would make every row look large.
    return column.cast(pa.large_binary()) if column.type in (pa.string_view(), pa.binary_view()) else column


def _bytes(columns: list[pa.Array]) -> int:
    return sum(column.nbytes for column in columns)


def _slices(columns: list[pa.Array], target: int) -> Iterator[list[pa.Array]]:
    """Halve until each slice is small or a single row, so that no large row is copied unseen."""
    rows = len(columns[0])
    if rows > 1 and _bytes(columns) > 2 * target:
        yield from _slices([column[: rows // 2] for column in columns], target)
        yield from _slices([column[rows // 2 :] for column in columns], target)
    else:
        yield columns


def _values(column: pa.Array) -> list[Any]:
    """Strings come as bytes: a file can hold invalid UTF-8, which must cost only its own row."""
    binary = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}.get(column.type)
    return list((column if binary is None else column.view(binary)).to_pylist())
