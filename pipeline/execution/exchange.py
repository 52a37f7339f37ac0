"""Group rows into numbered buckets on disk, when they do not fit in memory. This is the "shuffle" of MapReduce.

A bucket here is a number that each row is given, and has nothing to do with S3. One phase writes the rows, by a call of
`Exchange.partition`, and any task of a later phase can then read one bucket:

1. A task takes about `PASS_BYTES` of its rows, sorts them by bucket, and writes them as one file, a *spill*. The rows
   of one bucket in one spill are a *partition*. The file ends with a *table* of where each partition lies:

       spill 1:  | bucket 0 | bucket 1 | bucket 3 | table |
       spill 2:  | bucket 1 | bucket 2 | table |

2. The driver joins the tables of all spills.
3. A reader looks its bucket up in that table, and fetches the bucket's partition from each spill.

Three refinements keep this cheap for a corpus of any size:

- **Passes.** A spill has at most `FAN_OUT` partitions, or they would be tiny. With more buckets than that, a partition
  holds a *group* of neighbouring buckets, and a further pass divides each group in the same way.
- **Index files.** With more than `FAN_OUT` spills, the joined table would be huge. So the tables of each `FAN_OUT`
  spills are themselves partitioned into an index file, and only the tables of the index files are joined.
- **Bands.** A reader asks for up to `BAND` neighbouring partitions at once. They lie side by side in a spill, so S3
  returns them in one request.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice, pairwise
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints, in_groups
from pipeline.errors import DamagedWorkError
from pipeline.execution.phase import Task
from pipeline.execution.work import RUN_AGAIN, Range, TaskReceipt, Work
from pipeline.storage.parts import FileWriter, Part
from pipeline.storage.ranges import ByteRange

T = TypeVar("T", bound=Task)
FAN_OUT = 256
BAND = 16
PASS_BYTES = 32 << 20
# The column that says where a row goes, unless the exchange is given a function for that.
BUCKET = "bucket"

# A table has an entry for each partition: where it lies, its checksum, and how much it holds.
Table = npt.NDArray[np.void]
_NUMBER_FIELDS = ("group", "start", "end", "checksum", "bytes", "rows", "tokens")
_TABLE_ENTRY = np.dtype([("file", "S32"), *((name, "<u8") for name in _NUMBER_FIELDS)])


class IdsColumn(NamedTuple):
    """A binary column that holds token ids, each of `item_size` bytes."""

    name: str
    item_size: int


class _Chunk(NamedTuple):
    """A range of bytes in a file, with their checksum: a partition or a table."""

    path: str
    start: int
    end: int
    checksum: int


class _Partition(NamedTuple):
    """A partition that is about to be written. In an index file, the counts are those of the rows it points to."""

    group: int
    data: Any
    bytes: int
    rows: int
    tokens: int


class _Spill(msgspec.Struct, frozen=True):
    """A spill or an index file, and where its table lies."""

    file: Part
    table: _Chunk


class _Spills(TaskReceipt, frozen=True, kw_only=True):
    """The spills that one task has written."""

    spills: list[_Spill]


class _Contents(TaskReceipt, frozen=True, kw_only=True):
    """What a filled exchange holds. If there is an `index_folder`, the `table` points to index files, not to spills."""

    files: list[Part] = msgspec.field(default_factory=list)
    table: bytes = b""
    spill_folder: str = ""
    index_folder: str | None = None


@dataclass(frozen=True)
class _IndexTask:
    """A task that writes one index file, from the tables of some spills."""

    name: str
    cost: int
    tables: list[_Chunk]


def _bucket_column(rows: pa.RecordBatch) -> Ints:
    return arrays.view(rows[BUCKET])


@dataclass(frozen=True)
class Exchange:
    """Rows of one schema, in a fixed number of buckets. It starts empty, and `partition` returns a filled copy."""

    work: Work
    schema: pa.Schema
    buckets: int
    # If this is given, `totals` can also count the tokens in each bucket.
    token_column: IdsColumn | None = None
    bucket_of: Callable[[pa.RecordBatch], Ints] = _bucket_column
    # How many buckets a partition holds. It is more than 1 in all passes but the last.
    group_size: int = 1
    contents: _Contents = _Contents()  # noqa: RUF009 (the default is frozen, so instances can share it)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the long list of files. A task needs only the table."""
        return vars(self) | {"contents": msgspec.structs.replace(self.contents, files=[])}

    def partition(self, title: str, tasks: Sequence[T], rows_of: Callable[[T], Iterable[pa.RecordBatch]]) -> "Exchange":
        """Put the rows of all these tasks into their buckets. Within a bucket, rows keep their order."""
        return self.checkpoint(title, lambda work: replace(self, work=work)._run_passes(title, tasks, rows_of))

    def checkpoint(self, name: str, steps: Callable[[Work], "Exchange"]) -> "Exchange":
        """Return the filled exchange that `steps` ends with, and delete the files that it needed on the way."""
        contents = self.work.checkpoint(name, lambda work: steps(work).contents, _Contents)
        return replace(self, contents=contents)

    def totals(self, figure: str) -> Ints:
        """Return the number of `rows` or of `tokens` in each bucket."""
        totals = np.zeros(self.buckets, np.int64)
        np.add.at(totals, self._table["group"].astype(np.int64), self._table[figure].astype(np.int64))
        return totals

    def read(self, bucket: int) -> Iterator[pa.RecordBatch]:
        """Yield a bucket's rows, in the order of the tasks that wrote them."""
        return chain.from_iterable(self.read_each(range(bucket, bucket + 1)))

    def read_each(self, buckets: range) -> Iterator[Iterator[pa.RecordBatch]]:
        """Yield the rows of each of these buckets. One bucket must be read to its end before the next."""
        groups = self._table["group"]
        for band, buckets_in_band in groupby(buckets, lambda bucket: bucket // BAND):
            # The table is sorted by band, and within a band by file, so `groups` is not fully sorted. Bisecting at a
            # band's border still works: all entries before that border are lower, and none after it is.
            start = bisect_left(groups, band * BAND)
            end = bisect_left(groups, (band + 1) * BAND)
            yield from self._read_groups(self._table[start:end], list(buckets_in_band))

    # Writing.

    def _run_passes(
        self, title: str, tasks: Sequence[T], rows_of: Callable[[T], Iterable[pa.RecordBatch]]
    ) -> "Exchange":
        """Run one pass if that can reach all buckets. If not, first partition the rows into larger groups.

        With 1,000 buckets, the first pass makes 4 groups of up to 256 buckets, and the second divides each of those.
        This call runs the last pass, and leaves the earlier ones to a coarser copy of the exchange.
        """
        passes = 1
        while self.buckets > self.group_size * FAN_OUT**passes:
            passes += 1
        if passes == 1:
            return self._run_pass(title, tasks, partial(_large_batches_of, rows_of))
        coarse = replace(self, group_size=self.group_size * FAN_OUT).partition(title, tasks, rows_of)
        return self._run_pass(f"{title} {passes}", coarse._next_pass_tasks(), coarse._next_pass_batches)

    def _run_pass(
        self, title: str, tasks: Sequence[T], batches_of: Callable[[T], Iterable[pa.RecordBatch]]
    ) -> "Exchange":
        receipts = self.work.map(title, tasks, partial(self._write_spills, batches_of), _Spills)
        spills = [spill for receipt in receipts for spill in receipt.spills]
        indexes = self._write_indexes(title, spills) if len(spills) > FAN_OUT else []
        top_level = indexes or spills
        table = self._join_tables([spill.table for spill in top_level], BAND)
        contents = _Contents(
            files=[spill.file for spill in spills + indexes],
            table=table.tobytes(),
            spill_folder=_folder_of(spills[0].file) if spills else "",
            index_folder=_folder_of(indexes[0].file) if indexes else None,
        )
        return replace(self, contents=contents)

    def _write_spills(self, batches_of: Callable[[T], Iterable[pa.RecordBatch]], task: T, prefix: str) -> _Spills:
        return _Spills(spills=[self._write_file(self._partitions_of(rows), prefix) for rows in batches_of(task)])

    def _partitions_of(self, rows: pa.RecordBatch) -> Iterator[_Partition]:
        """Cut a batch by group. Its groups lie within a range of `FAN_OUT`, so 16 bits can tell them apart."""
        groups = self.bucket_of(rows) // self.group_size
        first_group = int(groups.min())
        groups = groups - first_group
        order = np.argsort(groups.astype(np.uint16), kind="stable")  # NumPy sorts 16-bit numbers in linear time.
        counts = np.bincount(groups)
        offsets = arrays.offsets_of(counts)
        for group in np.flatnonzero(counts).tolist():
            partition = arrays.take(rows, order[offsets[group] : offsets[group + 1]])
            data = partition.serialize()
            yield _Partition(first_group + group, data, len(data), len(partition), self._count_tokens(partition))

    def _count_tokens(self, rows: pa.RecordBatch) -> int:
        if self.token_column is None:
            return 0
        return len(arrays.Ragged.of(rows[self.token_column.name]).values) // self.token_column.item_size

    def _write_indexes(self, title: str, spills: list[_Spill]) -> list[_Spill]:
        tasks = []
        for start in range(0, len(spills), FAN_OUT):
            tables = [spill.table for spill in spills[start : start + FAN_OUT]]
            table_bytes = sum(table.end - table.start for table in tables)
            tasks.append(_IndexTask(tables[0].path, table_bytes, tables))
        return self.work.map(f"indexing {title}", tasks, self._write_index, _Spill)

    def _write_index(self, task: _IndexTask, prefix: str) -> _Spill:
        """Write a file like a spill, whose partitions hold the table entries of a group in place of its rows."""
        table = self._join_tables(task.tables, band=1)
        group_starts = np.flatnonzero(arrays.changes(table["group"]))
        partitions = []
        for entries in np.split(table, group_starts[1:]):
            totals = (entries[figure].sum() for figure in ("bytes", "rows", "tokens"))
            partitions.append(_Partition(entries["group"][0], entries.tobytes(), *totals))
        return self._write_file(partitions, prefix)

    def _write_file(self, partitions: Iterable[_Partition], prefix: str) -> _Spill:
        writer = FileWriter(self.work.storage, read_soon=True)
        entries = []
        for group, data, *totals in partitions:
            start = writer.size
            writer.write(data)
            # The file's name depends on its checksum, so `_join_tables` fills that in.
            entries.append((b"", group, start, writer.size, xxhash.xxh3_64_intdigest(data), *totals))
        table = np.array(entries, _TABLE_ENTRY).tobytes()
        table_start = writer.size
        writer.write(table)
        file = writer.store(prefix, "spill")
        return _Spill(file, _Chunk(file.path, table_start, file.bytes, xxhash.xxh3_64_intdigest(table)))

    def _join_tables(self, chunks: list[_Chunk], band: int) -> Table:
        """Read these tables, and return their entries ordered by bands of so many groups, and then by file."""
        tables = [np.zeros(0, _TABLE_ENTRY)]
        for chunk, data in zip(chunks, self._fetch(chunks), strict=True):
            table = np.frombuffer(data, _TABLE_ENTRY).copy()
            table["file"] = chunk.path.rpartition("/")[2]
            tables.append(table)
        entries = np.concatenate(tables)
        return entries[np.argsort(entries["group"] // band, kind="stable")]

    # Reading.

    @property
    def _table(self) -> Table:
        return np.frombuffer(self.contents.table, _TABLE_ENTRY)

    def _next_pass_tasks(self) -> list[Range]:
        """Cut the table into ranges of entries, which are the tasks of the next pass.

        A task starts with each band, and each time the partitions add up to another `BAND * PASS_BYTES`.
        """
        table = self._table
        offsets = arrays.offsets_of(table["bytes"].astype(np.int64))
        starts_a_band = arrays.changes(table["group"] // BAND)
        passes_a_size_limit = arrays.changes(offsets[:-1] // (BAND * PASS_BYTES))
        starts = np.flatnonzero(starts_a_band | passes_a_size_limit).tolist()
        return [
            Range(f"partitions {start + 1} to {end}", int(offsets[end] - offsets[start]), start, end)
            for start, end in pairwise([*starts, len(table)])
        ]

    def _next_pass_batches(self, task: Range) -> Iterator[pa.RecordBatch]:
        """Yield a task's rows. No batch mixes two groups, or its spill would have too many partitions."""
        table = self._table[task.start : task.end]
        for rows_of_group in self._read_groups(table, np.unique(table["group"]).tolist()):
            yield from in_large_batches(rows_of_group)

    def _read_groups(self, table: Table, groups: list[int]) -> Iterator[Iterator[pa.RecordBatch]]:
        """Yield the rows of each of these groups, as far as this range of the table has them."""
        entries = np.concatenate([table[table["group"] == group] for group in groups])
        if self.contents.index_folder is not None:
            indexed = self._fetch(_chunks_of(entries, self.contents.index_folder))
            entries = np.frombuffer(b"".join(indexed), _TABLE_ENTRY)
        partitions = self._fetch(_chunks_of(entries, self.contents.spill_folder))
        # All groups draw on this one stream of partitions, which is why each must be read to its end.
        for group in groups:
            count = int(np.count_nonzero(entries["group"] == group))
            yield (pa.ipc.read_record_batch(pa.py_buffer(data), self.schema) for data in islice(partitions, count))

    def _fetch(self, chunks: list[_Chunk]) -> Iterator[bytes]:
        """Yield the bytes of each chunk. A damaged file is deleted, so that the next plan writes it again."""
        storage = self.work.storage
        ranges = (ByteRange(chunk.path, chunk.start, chunk.end) for chunk in chunks)
        for data, chunk in zip(storage.read_ranges(ranges), chunks, strict=True):
            if xxhash.xxh3_64_intdigest(data) != chunk.checksum:
                storage.delete([chunk.path])
                raise DamagedWorkError(f"{storage.root}/{chunk.path} is missing or damaged.", RUN_AGAIN)
            yield data


def in_large_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches into ones of about `PASS_BYTES`, and drop empty ones."""
    return map(pa.concat_batches, in_groups(filter(len, batches), attrgetter("nbytes"), PASS_BYTES))


def _large_batches_of(rows_of: Callable[[T], Iterable[pa.RecordBatch]], task: T) -> Iterator[pa.RecordBatch]:
    return in_large_batches(rows_of(task))


def _chunks_of(entries: Table, folder: str) -> list[_Chunk]:
    rows = entries[["file", "start", "end", "checksum"]].tolist()
    return [_Chunk(f"{folder}/{name.decode()}", start, end, checksum) for name, start, end, checksum in rows]


def _folder_of(file: Part) -> str:
    return file.path.rpartition("/")[0]
