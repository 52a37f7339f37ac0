"""Deal rows into numbered buckets on disk, when they do not fit in memory.

A task sorts a window of rows by bucket, and writes it as one file, a spill, of at most 256 partitions.
If there are more buckets than that, a partition holds a range of them, and a further pass deals each
range again. So the cost of a window does not grow with the number of buckets.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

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
from pipeline.storage.parts import FileWriter, Part

T = TypeVar("T", bound=Task)
FAN_OUT = 256
PASS_BYTES = 32 << 20
BUCKET = "bucket"
_PARTITION = np.dtype([(name, "<u8") for name in ("spill", "group", "start", "end", "checksum", "rows", "tokens")])


class SpillFiles(TaskReceipt, frozen=True, kw_only=True):
    """`partitions` has a table for each of the files."""

    partitions: list[bytes] = msgspec.field(default_factory=list)


@dataclass(frozen=True)
class Exchange:
    """Rows have a column `bucket`. A partition holds `width` buckets, and `partitions` is ordered by those groups.

    The bytes of the column `counted`, over `itemsize`, are added up for each partition as its tokens.
    """

    work: Work
    schema: pa.Schema
    width: int
    counted: tuple[str, int] | None = None
    spills: Sequence[Part] = ()
    partitions: npt.NDArray[np.void] | None = None

    @classmethod
    def of(cls, work: Work, schema: pa.Schema, buckets: int, counted: tuple[str, int] | None = None) -> "Exchange":
        width = 1
        while buckets > width * FAN_OUT:
            width *= FAN_OUT
        return cls(work, schema, width, counted)

    def write(self, rows: pa.RecordBatch, stem: str, into: SpillFiles) -> None:
        """Add a spill of these rows to a task's receipt. Rows of one bucket stay in their order."""
        if not rows.num_rows:
            return
        groups = arrays.view(rows[BUCKET]) // self.width
        order = np.argsort((groups - groups.min()).astype(np.uint16), kind="stable")
        first = int(groups.min())
        counts = np.bincount(groups - first)
        borders = arrays.offsets_of(counts)
        file = FileWriter(self.work.storage, read_soon=True)
        table = np.zeros(np.count_nonzero(counts), _PARTITION)
        for index, group in enumerate(np.flatnonzero(counts).tolist()):
            partition = arrays.take(rows, order[borders[group] : borders[group + 1]])
            data = partition.serialize()
            start = file.size
            file.write(data)
            tokens = len(arrays.Ragged.of(partition[self.counted[0]]).values) // self.counted[1] if self.counted else 0
            table[index] = 0, first + group, start, file.size, xxhash.xxh3_64_intdigest(data), len(partition), tokens
        into.files.append(file.store(stem, "spill"))
        into.partitions.append(table.tobytes())

    def finish(self, title: str, receipts: Sequence[SpillFiles]) -> Generator[Phase[Any], None, "Exchange"]:
        """The further passes, if any are needed, and then the exchange from which single buckets can be read."""
        exchange = self._with(receipts)
        number = 1
        while exchange.width > 1:
            number += 1
            following = replace(exchange, width=exchange.width // FAN_OUT)
            phase = WorkPhase(
                self.work, f"{title} {number}", list(exchange._passes()), following._deal_again, SpillFiles
            )
            exchange = following._with((yield from phase.run()))
        return exchange

    def deal(
        self, title: str, tasks: Sequence[T], rows_of: Callable[[T], Iterable[pa.RecordBatch]]
    ) -> Generator[Phase[Any], None, "Exchange"]:
        """The phases that deal the rows of these tasks."""
        receipts = yield from WorkPhase(self.work, title, tasks, partial(self._deal_task, rows_of), SpillFiles).run()
        return (yield from self.finish(title, receipts))

    def _deal_task(self, rows_of: Callable[[T], Iterable[pa.RecordBatch]], task: T, stem: str) -> SpillFiles:
        spills = SpillFiles()
        for rows in in_passes(rows_of(task)):
            self.write(rows, stem, spills)
        return spills

    def _with(self, receipts: Sequence[SpillFiles]) -> "Exchange":
        tables = [np.frombuffer(table, _PARTITION) for receipt in receipts for table in receipt.partitions]
        partitions = np.concatenate([np.zeros(0, _PARTITION), *tables])
        partitions["spill"] = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        spills = [file for receipt in receipts for file in receipt.files]
        return replace(self, spills=spills, partitions=partitions[np.argsort(partitions["group"], kind="stable")])

    @property
    def _table(self) -> npt.NDArray[np.void]:
        assert self.partitions is not None
        return self.partitions

    def _passes(self) -> Iterator[Range]:
        before = arrays.offsets_of((self._table["end"] - self._table["start"]).astype(np.int64))
        is_first = np.diff(self._table["group"].astype(np.int64), prepend=-1) > 0
        starts = np.flatnonzero(is_first | (np.diff(before[:-1] // PASS_BYTES, prepend=-1) > 0)).tolist()
        for start, end in zip(starts, [*starts[1:], len(self._table)], strict=False):
            yield Range(f"partitions {start + 1} to {end}", int(before[end] - before[start]), start, end)

    def _deal_again(self, task: Range, stem: str) -> SpillFiles:
        spills = SpillFiles()
        self.write(pa.concat_batches(list(self._read(task.start, task.end))), stem, spills)
        return spills

    def totals(self, figure: str, buckets: int) -> Ints:
        """The `rows` or `tokens` of each bucket."""
        totals = np.zeros(buckets, np.int64)
        np.add.at(totals, self._table["group"].astype(np.int64), self._table[figure].astype(np.int64))
        return totals

    def read(self, bucket: int) -> Iterator[pa.RecordBatch]:
        """A bucket's rows, in the order of the tasks that wrote them."""
        start, end = np.searchsorted(self._table["group"], np.array([bucket, bucket + 1], np.uint64)).tolist()
        return self._read(start, end)

    def _read(self, start: int, end: int) -> Iterator[pa.RecordBatch]:
        partitions = self._table[start:end]
        storage = self.work.storage
        ranges = [(self.spills[spill].path, a, b) for spill, a, b in partitions[["spill", "start", "end"]].tolist()]
        for data, (path, _, _), checksum in zip(
            storage.read_ranges(ranges), ranges, partitions["checksum"], strict=True
        ):
            if xxhash.xxh3_64_intdigest(data) != checksum:
                storage.delete([path])
                raise DamagedWorkError(f"{storage.root}/{path} is missing or damaged.", RUN_AGAIN)
            yield pa.ipc.read_record_batch(pa.py_buffer(data), self.schema)


def in_passes(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joined into batches of about PASS_BYTES."""
    return map(pa.concat_batches, in_groups(filter(len, batches), attrgetter("nbytes"), PASS_BYTES))
