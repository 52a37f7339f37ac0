"""Deal rows into numbered buckets on disk, when they do not fit in memory.

A task sorts a window of rows by bucket, and writes it as one file, a spill: at most 256 partitions, and then their
table. If there are more buckets than that, a partition holds a range of them, and a further pass deals each range
again. If there are more than 256 spills, the tables of each 256 are dealt into an index file in the same way, and
only the tables of those files are held in memory.

A task asks for a band of neighbouring partitions at once. They lie side by side, so S3 gives them in one request.
"""

from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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
from pipeline.jobs.runner import Phase, Task
from pipeline.jobs.work import RUN_AGAIN, Range, TaskReceipt, Work, WorkPhase
from pipeline.storage.parts import FileWriter
from pipeline.storage.ranges import ByteRange

T = TypeVar("T", bound=Task)
Table = npt.NDArray[np.void]
Exchanging = Generator[Phase[Any], None, "Exchange"]
FAN_OUT = 256
BAND = 16
PASS_BYTES = 32 << 20
BUCKET = "bucket"
_TOTALS = ("bytes", "rows", "tokens")
_ENTRY = np.dtype([("file", "S32"), *((name, "<u8") for name in ("group", "start", "end", "checksum", *_TOTALS))])


class _Stretch(NamedTuple):
    path: str
    start: int
    end: int
    checksum: int


class _Spills(TaskReceipt, frozen=True, kw_only=True):
    """`tables` says where each file's table lies."""

    tables: list[_Stretch] = msgspec.field(default_factory=list)


class _Dealt(TaskReceipt, frozen=True, kw_only=True):
    """`table` is ordered by band. With a folder of `indexes`, it points into those files, and they into the spills."""

    table: bytes = b""
    spills: str = ""
    indexes: str | None = None


@dataclass(frozen=True)
class _Indexing:
    name: str
    cost: int
    tables: list[_Stretch]


def _bucket_column(rows: pa.RecordBatch) -> Ints:
    return arrays.view(rows[BUCKET])


@dataclass(frozen=True)
class Exchange:
    """A partition holds a group of `width` buckets.

    The bytes of the column `counted`, over its item size, are added up for each partition as its tokens.
    """

    work: Work
    schema: pa.Schema
    buckets: int
    counted: tuple[str, int] | None = None
    bucket_of: Callable[[pa.RecordBatch], Ints] = _bucket_column
    width: int = 1
    dealt: _Dealt = _Dealt()  # noqa: RUF009

    def __getstate__(self) -> dict[str, Any]:
        """A task needs no list of all files."""
        return vars(self) | {"dealt": msgspec.structs.replace(self.dealt, files=[])}

    def once(self, name: str, steps: Callable[[Work], Exchanging]) -> Exchanging:
        """The exchange that these phases end with. What they needed on the way is freed."""

        def result(work: Work) -> Generator[Phase[Any], None, _Dealt]:
            return (yield from steps(work)).dealt

        return replace(self, dealt=(yield from self.work.once(name, _Dealt, result)))

    def deal(self, title: str, tasks: Sequence[T], rows_of: Callable[[T], Iterable[pa.RecordBatch]]) -> Exchanging:
        """The phases that deal the rows of these tasks. A bucket's rows stay in their order."""
        passes = 1
        while self.buckets > self.width * FAN_OUT**passes:
            passes += 1

        def steps(work: Work) -> Exchanging:
            own = replace(self, work=work)
            if self.buckets <= self.width * FAN_OUT:
                return (yield from own._pass(title, tasks, partial(_windows_of, rows_of)))
            before = yield from replace(own, width=self.width * FAN_OUT).deal(title, tasks, rows_of)
            return (yield from own._pass(f"{title} {passes}", list(before._ranges()), before._windows_in))

        return self.once(title, steps)

    def _pass(self, title: str, tasks: Sequence[T], windows_of: Callable[[T], Iterable[pa.RecordBatch]]) -> Exchanging:
        receipts = yield from WorkPhase(self.work, title, tasks, partial(self._spill, windows_of), _Spills).run()
        tables = [table for receipt in receipts for table in receipt.tables]
        folder = tables[0].path.rpartition("/")[0] if tables else ""
        indexes = None
        if len(tables) > FAN_OUT:
            groups = (tables[start : start + FAN_OUT] for start in range(0, len(tables), FAN_OUT))
            indexing = [_Indexing(group[0].path, len(group), group) for group in groups]
            indexed = yield from WorkPhase(self.work, f"indexing {title}", indexing, self._index, _Spills).run()
            tables = [receipt.tables[0] for receipt in indexed]
            indexes = tables[0].path.rpartition("/")[0]
            receipts += indexed
        files = [file for receipt in receipts for file in receipt.files]
        dealt = _Dealt(files=files, table=self._joined(tables, BAND).tobytes(), spills=folder, indexes=indexes)
        return replace(self, dealt=dealt)

    def _spill(self, windows_of: Callable[[T], Iterable[pa.RecordBatch]], task: T, stem: str) -> _Spills:
        spills = _Spills()
        for rows in windows_of(task):
            self._write(self._partitions(rows), stem, spills)
        return spills

    def _partitions(self, rows: pa.RecordBatch) -> Iterator[tuple[int, Any, Sequence[int]]]:
        groups = self.bucket_of(rows) // self.width
        first = int(groups.min())
        order = np.argsort((groups - first).astype(np.uint16), kind="stable")
        counts = np.bincount(groups - first)
        borders = arrays.offsets_of(counts)
        for group in np.flatnonzero(counts).tolist():
            partition = arrays.take(rows, order[borders[group] : borders[group + 1]])
            data = partition.serialize()
            tokens = len(arrays.Ragged.of(partition[self.counted[0]]).values) // self.counted[1] if self.counted else 0
            yield first + group, data, (len(data), len(partition), tokens)

    def _index(self, task: _Indexing, stem: str) -> _Spills:
        table = self._joined(task.tables, 1)
        groups = np.split(table, np.flatnonzero(arrays.changes(table["group"]))[1:])
        spills = _Spills()
        self._write(((own["group"][0], own.tobytes(), [own[n].sum() for n in _TOTALS]) for own in groups), stem, spills)
        return spills

    def _write(self, partitions: Iterable[tuple[int, Any, Sequence[int]]], stem: str, into: _Spills) -> None:
        file = FileWriter(self.work.storage, read_soon=True)
        entries = []
        for group, data, totals in partitions:
            entries.append((b"", group, file.size, file.size + len(data), xxhash.xxh3_64_intdigest(data), *totals))
            file.write(data)
        table = np.array(entries, _ENTRY).tobytes()
        file.write(table)
        part = file.store(stem, "spill")
        into.files.append(part)
        into.tables.append(_Stretch(part.path, part.bytes - len(table), part.bytes, xxhash.xxh3_64_intdigest(table)))

    def _joined(self, tables: list[_Stretch], band: int) -> Table:
        """Ordered by bands of so many groups, and then by file."""
        found = [np.frombuffer(data, _ENTRY).copy() for data in self._fetch(tables)]
        for table, stretch in zip(found, tables, strict=True):
            table["file"] = stretch.path.rpartition("/")[2]
        entries = np.concatenate([np.zeros(0, _ENTRY), *found])
        return entries[np.argsort(entries["group"] // band, kind="stable")]

    @property
    def _table(self) -> Table:
        return np.frombuffer(self.dealt.table, _ENTRY)

    def _ranges(self) -> Iterator[Range]:
        """Stretches of the table, each within one band."""
        before = arrays.offsets_of(self._table["bytes"].astype(np.int64))
        is_first = arrays.changes(self._table["group"] // BAND) | arrays.changes(before[:-1] // (BAND * PASS_BYTES))
        for start, end in pairwise([*np.flatnonzero(is_first).tolist(), len(self._table)]):
            yield Range(f"partitions {start + 1} to {end}", int(before[end] - before[start]), start, end)

    def totals(self, figure: str) -> Ints:
        """The `rows` or `tokens` of each bucket."""
        totals = np.zeros(self.buckets, np.int64)
        np.add.at(totals, self._table["group"].astype(np.int64), self._table[figure].astype(np.int64))
        return totals

    def read(self, bucket: int) -> Iterator[pa.RecordBatch]:
        """A bucket's rows, in the order of the tasks that wrote them."""
        return chain.from_iterable(self.read_each(range(bucket, bucket + 1)))

    def read_each(self, buckets: range) -> Iterator[Iterator[pa.RecordBatch]]:
        """The rows of each bucket. Those of one must be read to their end before the next."""
        groups = self._table["group"]
        for band, own in groupby(buckets, lambda bucket: bucket // BAND):
            start, end = (bisect_left(groups, first * BAND) for first in (band, band + 1))
            yield from self._rows_in(self._table[start:end], list(own))

    def _windows_in(self, task: Range) -> Iterator[pa.RecordBatch]:
        """A window stays within one group, or its spill would have too many partitions."""
        table = self._table[task.start : task.end]
        return chain.from_iterable(map(in_passes, self._rows_in(table, np.unique(table["group"]).tolist())))

    def _rows_in(self, table: Table, groups: list[int]) -> Iterator[Iterator[pa.RecordBatch]]:
        """The rows of each of these groups, as far as this stretch of the table has them."""
        table = np.concatenate([table[table["group"] == group] for group in groups])
        if self.dealt.indexes is not None:
            table = np.frombuffer(b"".join(self._fetch(_stretches(self.dealt.indexes, table))), _ENTRY)
        partitions = self._fetch(_stretches(self.dealt.spills, table))
        for group in groups:
            own = islice(partitions, int(np.count_nonzero(table["group"] == group)))
            yield (pa.ipc.read_record_batch(pa.py_buffer(data), self.schema) for data in own)

    def _fetch(self, stretches: list[_Stretch]) -> Iterator[bytes]:
        storage = self.work.storage
        ranges = (ByteRange(own.path, own.start, own.end) for own in stretches)
        for data, stretch in zip(storage.read_ranges(ranges), stretches, strict=True):
            if xxhash.xxh3_64_intdigest(data) != stretch.checksum:
                storage.delete([stretch.path])
                raise DamagedWorkError(f"{storage.root}/{stretch.path} is missing or damaged.", RUN_AGAIN)
            yield data


def _stretches(folder: str, table: Table) -> list[_Stretch]:
    entries = table[["file", "start", "end", "checksum"]].tolist()
    return [_Stretch(f"{folder}/{name.decode()}", *rest) for name, *rest in entries]


def _windows_of(rows_of: Callable[[T], Iterable[pa.RecordBatch]], task: T) -> Iterator[pa.RecordBatch]:
    return in_passes(rows_of(task))


def in_passes(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joined into batches of about PASS_BYTES."""
    return map(pa.concat_batches, in_groups(filter(len, batches), attrgetter("nbytes"), PASS_BYTES))
