"""Put the chosen documents in their final order, in blocks that tasks can read apart.

Every copy of a document gets a key, and a split is in the order of the keys, however many blocks it has.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.jobs.exchange import BUCKET, Exchange
from pipeline.jobs.runner import Phase
from pipeline.output.columns import IDS
from pipeline.selection import documents as windows
from pipeline.selection.documents import Documents, in_windows, seeded_keys, weight_of
from pipeline.selection.select import SelectedBatch, Selection
from pipeline.selection.sources import PartGroup
from pipeline.selection.statuses import Status

_METADATA = {"source": pa.string(), "row": pa.int64(), "id": pa.string()}
_LARGEST_KEY = np.uint64(2**64 - 1)
_ENOUGH_TASKS = 128
_MOST_BLOCKS = 64
MOST_TASKS = 8192


@dataclass(frozen=True)
class Order:
    """`seed` shuffles, unless it is None. `traced` keeps each document's source, row and id."""

    seed: int | None
    row_length: int
    traced: bool

    @property
    def metadata(self) -> dict[str, pa.DataType]:
        return _METADATA if self.traced else {}


class Buckets(Protocol):
    def tokens(self, split: int) -> Ints:
        """Of each of the split's blocks."""

    def read(self, split: int, blocks: range) -> Iterator[Documents]: ...


def arrange(selection: Selection, order: Order) -> Generator[Phase[Any], None, Buckets]:
    if order.seed is None and not selection.sources.is_mix and selection.mix.tokens is None:
        return _AsStored(selection, order)
    dealer = _Dealer(selection, order)
    dtypes = selection.sources.dtypes
    columns = dict.fromkeys(dtypes, pa.large_binary()) | order.metadata
    schema = pa.schema(columns | {"origin": pa.int16(), "key": pa.uint64(), BUCKET: pa.int64()})
    exchange = Exchange(selection.work, schema, int(dealer.first_buckets[-1]), (IDS, np.dtype(dtypes[IDS]).itemsize))
    exchange = yield from exchange.deal("shuffling", selection.sources.groups, dealer.rows_of)
    return _Shuffled(exchange, dealer.first_buckets, exchange.totals("tokens"), dtypes)


@dataclass(frozen=True)
class _AsStored:
    """One source in its own order needs no shuffle: a block is what the split takes of a group of parts."""

    selection: Selection
    order: Order

    def tokens(self, split: int) -> Ints:
        return np.array(
            [counted.tokens[Status.VALIDATION if split else Status.TRAIN] for counted in self.selection.counts],
            np.int64,
        )

    def read(self, split: int, blocks: range) -> Iterator[Documents]:
        for block in blocks:
            taken = self.selection.read(self.selection.sources.groups[block], list(self.order.metadata))
            keyed = (t.documents.with_metadata("key", seeded_keys(0, t.positions)) for t in taken if t.split == split)
            yield from in_windows(keyed, self.order.row_length)


@dataclass(frozen=True)
class _Dealer:
    selection: Selection
    order: Order

    @cached_property
    def first_buckets(self) -> Ints:
        """Each split has a range of buckets, and each bucket a range of keys."""
        totals = (
            (self.selection.in_split("tokens", n), self.selection.in_split("documents", n))
            for n in range(len(self.selection.splits))
        )
        return arrays.offsets_of([1 + weight_of(*total, self.order.row_length) // windows.WINDOW for total in totals])

    @cached_property
    def _documents_before(self) -> Ints:
        """For each group and status, how many documents the earlier groups of its source have."""
        counts = np.array([counted.documents for counted in self.selection.counts], np.int64)
        before = np.cumsum(counts, axis=0) - counts
        sources = np.array([group.source for group in self.selection.sources.groups])
        found: Ints = before - before[np.searchsorted(sources, sources)]
        return found

    def rows_of(self, group: PartGroup) -> Iterator[pa.RecordBatch]:
        statuses = self.selection.statuses(group)
        for taken in self.selection.read(group, list(self.order.metadata)):
            yield self._keyed(taken, group, statuses).to_arrow()

    def _keyed(self, taken: SelectedBatch, group: PartGroup, statuses: Ints) -> Documents:
        """The copies of a document fall into equal stretches of the split, one in each."""
        sources = self.selection.sources
        copies = taken.copies.astype(np.uint64)
        if self.order.seed is None:
            places = self._even_places(taken, group, statuses)
        else:
            stage = f" in {self.selection.splits[taken.split]}" if self.selection.mix.stages else ""
            salt = f"copy {taken.copy} of {sources.inputs[group.source].name}{stage}".encode()
            seed = xxhash.xxh3_64_intdigest(salt, self.order.seed) if sources.is_mix or taken.copy else self.order.seed
            places = seeded_keys(seed, taken.positions)
        keys = _LARGEST_KEY // copies * np.uint64(taken.copy) + places // copies
        first, end = self.first_buckets[taken.split : taken.split + 2].tolist()
        buckets = first + (((keys >> np.uint64(32)) * np.uint64(end - first)) >> np.uint64(32)).astype(np.int64)
        return taken.documents.with_metadata("key", keys).with_metadata(BUCKET, buckets)

    def _even_places(self, taken: SelectedBatch, group: PartGroup, statuses: Ints) -> Ints:
        """Without a shuffle, each source keeps its order and is spread evenly among the others."""
        status = Status.VALIDATION if taken.split >= self.selection.stages else Status.TRAIN
        before = int(self._documents_before[group.number, status])
        ranks = before + np.searchsorted(np.flatnonzero(statuses == status), taken.positions - group.first)
        step = _LARGEST_KEY // np.uint64(self.selection.count("documents", group.source, status))
        return ranks.astype(np.uint64) * step + step // np.uint64(2)


@dataclass(frozen=True)
class _Shuffled:
    exchange: Exchange
    first_buckets: Ints
    totals: Ints
    dtypes: dict[str, str]

    def tokens(self, split: int) -> Ints:
        return self.totals[self.first_buckets[split] : self.first_buckets[split + 1]]

    def read(self, split: int, blocks: range) -> Iterator[Documents]:
        first = int(self.first_buckets[split])
        buckets = self.exchange.read_each(range(first + blocks.start, first + blocks.stop))
        return chain.from_iterable(map(self._in_order, buckets))

    def _in_order(self, bucket: Iterator[pa.RecordBatch]) -> Iterator[Documents]:
        if partitions := list(bucket):
            rows = pa.concat_batches(partitions).drop_columns([BUCKET])
            del partitions
            rows = arrays.take(rows, np.argsort(arrays.view(rows["key"]), kind="stable"))
            yield Documents.from_arrow(rows, self.dtypes)


@dataclass(frozen=True)
class WriteTask:
    """A task: some consecutive blocks of a split, which hold `cost` tokens and follow `before` others."""

    name: str
    cost: int
    split: int
    blocks: range
    before: int


def write_tasks(blocks: Buckets, splits: list[str]) -> list[WriteTask]:
    """Enough for many workers, and few enough that their files can all be mapped. Each split has one at least."""
    tasks = []
    for split, name in enumerate(splits):
        before = arrays.offsets_of(blocks.tokens(split)).tolist()
        count = len(before) - 1
        step = max(min(_MOST_BLOCKS, 1 + count // _ENOUGH_TASKS), -(-count // MOST_TASKS))
        for start in range(0, max(1, count), step):
            end = min(count, start + step)
            tasks.append(
                WriteTask(
                    f"{name}, from block {start + 1}",
                    before[end] - before[start],
                    split,
                    range(start, end),
                    before[start],
                )
            )
    return tasks
