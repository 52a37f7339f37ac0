"""Put the selected documents in their final order, in *blocks* that tasks can read independently.

A split is too large to be shuffled in memory. So it is sorted by a random key instead:

1. Every copy of a document gets a 64-bit key, from the seed and the document's position in its source.
2. The range of all keys is cut into equal blocks, so many that each fits in memory. One phase sends each document to
   its block, through an `Exchange`.
3. A task that writes the result reads a block, and sorts it by key.

The split is then in the order of the keys. That order depends neither on the number of blocks nor on the number of
tasks or workers, so every executor writes the same rows.

A document that a mix takes three times gets one key in each third of the range, so that its copies lie far apart.
Without a shuffle, the keys are evenly spaced in place of random: each source keeps its order, and the sources are
interleaved. A single source that is not shuffled needs no keys and no phase at all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.execution.exchange import BUCKET, Exchange, IdsColumn
from pipeline.output.columns import IDS
from pipeline.selection import documents as windows  # Tests shrink `WINDOW`, so it is looked up at each use.
from pipeline.selection.documents import Documents, in_windows, seeded_keys, weight_of
from pipeline.selection.select import SelectedBatch, Selection
from pipeline.selection.sources import PartGroup
from pipeline.selection.statuses import Status

T = TypeVar("T")
_TRACE_COLUMNS = {"source": pa.string(), "row": pa.int64(), "id": pa.string()}
_LARGEST_KEY = np.uint64(2**64 - 1)
_HALF_KEY_BITS = np.uint64(32)
# A writing task gets one block, or several if its split would otherwise have this many tasks or more.
_ENOUGH_TASKS = 128
# It gets no more blocks than this, so that a kill loses little work, unless there would be more than `MOST_TASKS`.
_MOST_BLOCKS_A_TASK = 64
# Each task writes a file, and a reader must be able to map all files into memory at once.
MOST_TASKS = 8192


@dataclass(frozen=True)
class Order:
    """How the documents are to be arranged."""

    # The seed of the shuffle, or None for no shuffle.
    seed: int | None
    # The length of the rows that will be cut. Short rows take more memory, and so make blocks smaller.
    row_length: int
    # Whether each document carries its source file, row and id along.
    traced: bool

    @property
    def metadata(self) -> dict[str, pa.DataType]:
        return _TRACE_COLUMNS if self.traced else {}


class Blocks(Protocol):
    """The documents of every split, in their final order."""

    def tokens(self, split: int) -> Ints:
        """Return the number of tokens in each of the split's blocks."""

    def read(self, split: int, blocks: range) -> Iterator[Documents]:
        """Yield the documents of these blocks, in order. Their metadata has a random `key` for each."""


def arrange(selection: Selection, order: Order) -> Blocks:
    """Put the selected documents in order."""
    # A token budget can repeat documents, and their copies need keys.
    if order.seed is None and not selection.sources.is_mix and selection.mix.tokens is None:
        return _StoredBlocks(selection, order)
    shuffler = _Shuffler(selection, order)
    dtypes = selection.sources.dtypes
    columns = dict.fromkeys(dtypes, pa.large_binary()) | order.metadata
    schema = pa.schema(columns | {"origin": pa.int16(), "key": pa.uint64(), BUCKET: pa.int64()})
    ids_column = IdsColumn(IDS, np.dtype(dtypes[IDS]).itemsize)
    empty = Exchange(selection.work, schema, int(shuffler.first_buckets[-1]), ids_column)
    exchange = empty.partition("shuffling", selection.sources.groups, shuffler.rows_of)
    return _ShuffledBlocks(exchange, shuffler.first_buckets, exchange.totals("tokens"), dtypes)


@dataclass(frozen=True)
class WriteTask:
    """A task that writes some consecutive blocks of a split. They hold `cost` tokens, and follow `before` others."""

    name: str
    cost: int
    split: int
    blocks: range
    before: int


def write_tasks(blocks: Blocks, splits: list[str]) -> list[WriteTask]:
    """Divide the blocks among tasks. Even an empty split gets one task."""
    tasks = []
    for split, split_name in enumerate(splits):
        offsets = arrays.offsets_of(blocks.tokens(split)).tolist()
        block_count = len(offsets) - 1
        preferred_size = min(_MOST_BLOCKS_A_TASK, 1 + block_count // _ENOUGH_TASKS)
        least_size = (block_count + MOST_TASKS - 1) // MOST_TASKS
        size = max(preferred_size, least_size)
        for start in range(0, max(1, block_count), size):
            end = min(block_count, start + size)
            name = f"{split_name}, from block {start + 1}"
            tasks.append(WriteTask(name, offsets[end] - offsets[start], split, range(start, end), offsets[start]))
    return tasks


def by_split(splits: list[str], tasks: list[WriteTask], receipts: list[T]) -> dict[str, list[T]]:
    """Sort the receipts of `write_tasks` by the names of their splits."""
    found: dict[str, list[T]] = {name: [] for name in splits}
    for task, receipt in zip(tasks, receipts, strict=True):
        found[splits[task.split]].append(receipt)
    return found


@dataclass(frozen=True)
class _Shuffler:
    """Gives each selected document its key and its bucket. Each block of each split is one bucket of the exchange."""

    selection: Selection
    order: Order

    @cached_property
    def first_buckets(self) -> Ints:
        """The first bucket of each split, and then the number of all buckets."""
        block_counts = []
        for split in range(len(self.selection.splits)):
            tokens = self.selection.in_split("tokens", split)
            documents = self.selection.in_split("documents", split)
            block_counts.append(1 + weight_of(tokens, documents, self.order.row_length) // windows.WINDOW)
        return arrays.offsets_of(block_counts)

    def rows_of(self, group: PartGroup) -> Iterator[pa.RecordBatch]:
        statuses = self.selection.statuses(group) if self.order.seed is None else None
        for batch in self.selection.read(group, list(self.order.metadata)):
            keys = self._random_keys(batch, group) if statuses is None else self._even_keys(batch, group, statuses)
            # Copy i of n gets its key in the i-th of n equal ranges.
            copies = batch.copies.astype(np.uint64)
            keys = _LARGEST_KEY // copies * np.uint64(batch.copy) + keys // copies
            buckets = self._buckets_of(keys, batch.split)
            yield batch.documents.with_metadata("key", keys).with_metadata(BUCKET, buckets).to_arrow()

    def _random_keys(self, batch: SelectedBatch, group: PartGroup) -> Ints:
        """Return shuffled keys. Each source, copy and stage has a seed of its own, or their orders would be alike."""
        sources = self.selection.sources
        seed = self.order.seed
        assert seed is not None
        if sources.is_mix or batch.copy:
            salt = f"copy {batch.copy} of {sources.inputs[group.source].name}"
            if self.selection.mix.stages:
                salt += f" in {self.selection.splits[batch.split]}"
            seed = xxhash.xxh3_64_intdigest(salt.encode(), seed)
        return seeded_keys(seed, batch.positions)

    def _even_keys(self, batch: SelectedBatch, group: PartGroup, statuses: Ints) -> Ints:
        """Return keys that keep the source's order, and spread its documents evenly over the range of all keys."""
        status = Status.VALIDATION if batch.split >= self.selection.stages else Status.TRAIN
        ranks_in_group = np.searchsorted(np.flatnonzero(statuses == status), batch.positions - group.first)
        ranks = int(self._documents_before[group.number, status]) + ranks_in_group
        step = _LARGEST_KEY // np.uint64(self.selection.count("documents", group.source, status))
        return ranks.astype(np.uint64) * step + step // np.uint64(2)

    @cached_property
    def _documents_before(self) -> Ints:
        """For each group and status, how many such documents the earlier groups of the same source have."""
        counts = np.array([counted.documents for counted in self.selection.counts], np.int64)
        before_group = np.cumsum(counts, axis=0) - counts
        source_of_group = np.array([group.source for group in self.selection.sources.groups])
        first_group_of_source = np.searchsorted(source_of_group, source_of_group)
        within_source: Ints = before_group - before_group[first_group_of_source]
        return within_source

    def _buckets_of(self, keys: Ints, split: int) -> Ints:
        """Scale the upper 32 bits of each key to the split's range of buckets."""
        first, end = self.first_buckets[split : split + 2].tolist()
        blocks = ((keys >> _HALF_KEY_BITS) * np.uint64(end - first)) >> _HALF_KEY_BITS
        buckets: Ints = first + blocks.astype(np.int64)
        return buckets


@dataclass(frozen=True)
class _ShuffledBlocks:
    """The blocks that `_Shuffler` has filled."""

    exchange: Exchange
    first_buckets: Ints
    bucket_tokens: Ints
    dtypes: dict[str, str]

    def tokens(self, split: int) -> Ints:
        return self.bucket_tokens[self.first_buckets[split] : self.first_buckets[split + 1]]

    def read(self, split: int, blocks: range) -> Iterator[Documents]:
        first = int(self.first_buckets[split])
        for bucket in self.exchange.read_each(range(first + blocks.start, first + blocks.stop)):
            yield from self._sorted(bucket)

    def _sorted(self, bucket: Iterator[pa.RecordBatch]) -> Iterator[Documents]:
        """Yield the bucket's documents as one batch, sorted by key, unless it is empty."""
        partitions = list(bucket)
        if partitions:
            rows = pa.concat_batches(partitions).drop_columns([BUCKET])
            del partitions  # Or sorting would hold a third copy of the block.
            rows = arrays.take(rows, np.argsort(arrays.view(rows["key"]), kind="stable"))
            yield Documents.from_arrow(rows, self.dtypes)


@dataclass(frozen=True)
class _StoredBlocks:
    """The blocks of a single source in its stored order. A block is what the split takes of one group of parts."""

    selection: Selection
    order: Order

    def tokens(self, split: int) -> Ints:
        status = Status.VALIDATION if split else Status.TRAIN
        return np.array([counted.tokens[status] for counted in self.selection.counts], np.int64)

    def read(self, split: int, blocks: range) -> Iterator[Documents]:
        for block in blocks:
            yield from in_windows(self._documents_in(split, block), self.order.row_length)

    def _documents_in(self, split: int, block: int) -> Iterator[Documents]:
        group = self.selection.sources.groups[block]
        for batch in self.selection.read(group, list(self.order.metadata)):
            if batch.split == split:
                yield batch.documents.with_metadata("key", seeded_keys(0, batch.positions))
