"""Read Parquet and Arrow files, a few rows at a time.

This module gets Arrow record batches out of a file, and `table_blocks.py` turns them into blocks. The work here is to
keep memory small however the file was written, and to notice a file that is cut short.
"""

import io
import mmap
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

import pyarrow as pa

from pipeline.read.fields import Fields
from pipeline.read.formats.table_blocks import blocks_of_batches, locate_columns
from pipeline.read.read_errors import UnreadableError
from pipeline.read.records import Block
from pipeline.read.shard import Shard
from pipeline.read.streams import BLOCK_BYTES

# A batch from Parquet has as many rows as make about one block by the row group's average, and at most this many.
_MAX_BATCH_ROWS = 8192
# The most that is read into memory in one piece: a batch of an Arrow file, or a column's dictionary in Parquet.
_MAX_READ_BYTES = 96 << 20
# Parquet's data pages are taken to hold only dictionary indices if they have less than this for each value.
_MAX_INDEX_BYTES = 4
# That test allows this much more for the pages' headers.
_PAGE_HEADER_BYTES = 4096
_ARROW_FILE_SIGNATURE = b"ARROW1"
_ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


def read_parquet(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    return read_row_groups(file, fields, row_groups=None, rows_before=0)


def read_row_groups(file: IO[bytes], fields: Fields, row_groups: range | None, rows_before: int) -> Iterator[Block]:
    """Yield the blocks of these row groups of a Parquet file, or of all. Only the wanted columns are read."""
    parquet = open_parquet(file)
    if not parquet.metadata.num_rows:
        return iter(())
    locations = locate_columns(parquet.schema_arrow, fields)
    columns = sorted({".".join(location) for location in locations.values()})
    if row_groups is None:
        row_groups = range(parquet.num_row_groups)
    return blocks_of_batches(_parquet_batches(file, parquet, row_groups, columns), locations, fields, rows_before)


def open_parquet(file: IO[bytes], dictionary_columns: list[str] | None = None, metadata: Any = None) -> Any:
    """Open a Parquet file. The `dictionary_columns` stay dictionary-encoded when they are read."""
    import pyarrow.parquet as pq

    # With a buffer size and no pre-buffering, a huge row group is read page by page, and not all at once.
    return pq.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=dictionary_columns,
        buffer_size=BLOCK_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _parquet_batches(file: IO[bytes], parquet: Any, row_groups: range, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield batches of about one block's size.

    Parquet stores a repeated text once, in a dictionary, and the sizes in its footer count it once. Decoded, a batch of
    such rows could be a thousand times larger than expected. Those row groups are read through a second reader that
    leaves them encoded, and `table_blocks.py` decodes them a slice at a time.
    """
    leaf_columns = [leaf.path for leaf in parquet.schema if leaf.path in columns]
    dictionary_reader = open_parquet(file, leaf_columns, parquet.metadata)
    for index in row_groups:
        group = parquet.metadata.row_group(index)
        rows_per_block = 1 + BLOCK_BYTES * group.num_rows // max(1, group.total_byte_size)
        reader = dictionary_reader if _has_dictionary_only_column(group, columns) else parquet
        yield from reader.iter_batches(min(_MAX_BATCH_ROWS, rows_per_block), [index], columns, use_threads=False)


def _has_dictionary_only_column(row_group: Any, columns: list[str]) -> bool:
    """Return whether a wanted string column has all its values in its dictionary.

    That a column has a dictionary says little. Writers start one for every column, and give it up when it grows, after
    which the data pages hold the texts themselves. So the test is whether the data pages are small.
    """
    for column in map(row_group.column, range(row_group.num_columns)):
        is_wanted_string = column.path_in_schema in columns and column.physical_type == "BYTE_ARRAY"
        if not is_wanted_string or not column.has_dictionary_page:
            continue
        dictionary_bytes = column.data_page_offset - column.dictionary_page_offset
        data_page_bytes = column.total_compressed_size - dictionary_bytes
        has_only_indices = data_page_bytes < _MAX_INDEX_BYTES * column.num_values + _PAGE_HEADER_BYTES
        if has_only_indices and column.total_uncompressed_size < _MAX_READ_BYTES:
            return True
    return False


def read_arrow(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    """Yield the blocks of an Arrow IPC file (Feather), or of an IPC stream such as `datasets` saves."""
    source = _FileWithMappedLargeReads(file)
    is_file_format = source.read(len(_ARROW_FILE_SIGNATURE)) == _ARROW_FILE_SIGNATURE
    source.seek(0)
    batches: Iterator[pa.RecordBatch]
    if is_file_format:
        reader = pa.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pa.ipc.open_stream(source)
        batches = _batches_of_complete_stream(reader, source)

    # A table without rows need not have the wanted columns, so those are looked up only once a row is seen.
    non_empty = (batch for batch in batches if batch.num_rows)
    first_batch = next(non_empty, None)
    if first_batch is None:
        return
    locations = locate_columns(reader.schema, fields)
    for block in blocks_of_batches(chain([first_batch], non_empty), locations, fields, rows_before=0):
        yield block
        source.release_mapped_pages()


def _batches_of_complete_stream(reader: Any, source: Any) -> Iterator[pa.RecordBatch]:
    """Yield a stream's batches, and check that it ends with its end marker and nothing more.

    Arrow itself raises no error for a stream that is cut between two batches, or that has a second stream after it.
    """
    end_of_last_batch = source.tell()
    for batch in reader:
        end_of_last_batch = source.tell()
        yield batch
    end = source.tell()
    source.seek(end - len(_ARROW_STREAM_END))
    if end == end_of_last_batch or source.read(len(_ARROW_STREAM_END)) != _ARROW_STREAM_END:
        raise UnreadableError("its Arrow stream has no end marker")
    if source.read(1):
        raise UnreadableError("more data follows the end of its Arrow stream; were several files joined?")


class _FileWithMappedLargeReads:
    """A file for Arrow's IPC readers, which memory-maps a large read of a local file instead of copying it.

    Arrow reads a batch with one call, and a batch can be gigabytes. Mapping every read would be simpler, but if a
    mapped file is truncated, the process dies of SIGBUS without a message.
    """

    closed = False  # Arrow asks for this.

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self._mapped: mmap.mmap | None = None

    def read(self, size: int) -> bytes | memoryview:
        is_local_file = isinstance(getattr(self._file, "raw", None), io.FileIO)
        if size < _MAX_READ_BYTES or not is_local_file:
            return self._file.read(size)
        self._mapped = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
        start = self._file.tell()
        self._file.seek(min(start + size, len(self._mapped)))
        return memoryview(self._mapped)[start : start + size]

    def release_mapped_pages(self) -> None:
        """Give back the pages that were read, which count as our memory. Raise if the file has shrunk meanwhile."""
        if self._mapped is None:
            return
        if self._mapped.size() < len(self._mapped):
            raise EOFError("it was cut while it was being read")
        self._mapped.madvise(mmap.MADV_DONTNEED)
