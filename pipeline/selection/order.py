"""Put the chosen documents in their final order, in blocks that tasks can read apart.

Every copy of a document gets a key, and a split is in the order of the keys, however many blocks it has.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.jobs.job import Phase
from pipeline.jobs.work import WorkPhase
from pipeline.selection import documents as windows
from pipeline.selection.census import Fate
from pipeline.selection.documents import Documents, in_windows, seeded_keys, weight_of
from pipeline.selection.exchange import BUCKET, Exchange, Runs
from pipeline.selection.select import Choice, Taken
from pipeline.selection.sources import PartGroup
from pipeline.store.columns import IDS

_ABOUT = {"source": pa.string(), "row": pa.int64(), "id": pa.string()}
_LARGEST_KEY = np.uint64(2**64 - 1)
_ENOUGH_TASKS = 128
_MOST_BLOCKS = 64


@dataclass(frozen=True)
class Order:
    """`seed` shuffles, unless it is None. `traced` keeps each document's source, row and id."""

    seed: int | None
    row_length: int
    traced: bool

    @property
    def about(self) -> dict[str, pa.DataType]:
        return _ABOUT if self.traced else {}


class Blocks(Protocol):
    def tokens(self, split: int) -> Ints:
        """Of each of the split's blocks."""

    def read(self, split: int, block: int) -> Iterator[Documents]: ...


def arrange(choice: Choice, order: Order) -> Generator[Phase[Any], None, Blocks]:
    if order.seed is None and not choice.selection.is_mixed:
        return _AsStored(choice, order)
    dealer = _Dealer(choice, order)
    phase = WorkPhase(choice.work, "shuffling", choice.selection.sources.groups, dealer, Runs)
    yield phase
    return _Buckets(dealer, (yield from dealer.exchange.finish("shuffling", phase.receipts())))


@dataclass(frozen=True)
class _AsStored:
    """One source in its own order needs no shuffle: a block is what the split takes of a group of parts."""

    choice: Choice
    order: Order

    def tokens(self, split: int) -> Ints:
        return np.array(
            [census.tokens[Fate.VALIDATION if split else Fate.TRAIN] for census in self.choice.censuses], np.int64
        )

    def read(self, split: int, block: int) -> Iterator[Documents]:
        taken = self.choice.read(self.choice.selection.sources.groups[block], list(self.order.about))
        keyed = (t.documents.with_about("key", seeded_keys(0, t.positions)) for t in taken if t.split == split)
        return in_windows(keyed, self.order.row_length)


@dataclass(frozen=True)
class _Dealer:
    choice: Choice
    order: Order

    @cached_property
    def first_buckets(self) -> Ints:
        """Each split has a range of buckets, and each bucket a range of keys."""
        totals = (
            (self.choice.in_split("tokens", n), self.choice.in_split("documents", n))
            for n in range(len(self.choice.splits))
        )
        return arrays.offsets_of([1 + weight_of(*total, self.order.row_length) // windows.WINDOW for total in totals])

    @cached_property
    def exchange(self) -> Exchange:
        dtypes = self.choice.selection.sources.dtypes
        columns = dict.fromkeys(dtypes, pa.large_binary()) | self.order.about
        schema = pa.schema(columns | {"origin": pa.int16(), "key": pa.uint64(), BUCKET: pa.int64()})
        return Exchange.of(self.choice.work, schema, int(self.first_buckets[-1]), (IDS, np.dtype(dtypes[IDS]).itemsize))

    def __call__(self, group: PartGroup, stem: str) -> Runs:
        runs, fates = Runs(), self.choice.fates(group)
        keyed = (self._keyed(taken, group, fates) for taken in self.choice.read(group, list(self.order.about)))
        for window in in_windows(keyed, self.order.row_length):
            self.exchange.write(window.to_arrow(), stem, runs)
        return runs

    def _keyed(self, taken: Taken, group: PartGroup, fates: Ints) -> Documents:
        """The copies of a document fall into equal stretches of the split, one in each."""
        sources, copies = self.choice.selection.sources, taken.copies.astype(np.uint64)
        if self.order.seed is None:
            places = self._even_places(taken, group, fates)
        else:
            salt = f"copy {taken.copy} of {sources.each[group.source].name}".encode()
            seed = xxhash.xxh3_64_intdigest(salt, self.order.seed) if sources.is_mix or taken.copy else self.order.seed
            places = seeded_keys(seed, taken.positions)
        keys = _LARGEST_KEY // copies * np.uint64(taken.copy) + places // copies
        first, end = self.first_buckets[taken.split : taken.split + 2].tolist()
        buckets = first + (((keys >> np.uint64(32)) * np.uint64(end - first)) >> np.uint64(32)).astype(np.int64)
        return taken.documents.with_about("key", keys).with_about(BUCKET, buckets)

    def _even_places(self, taken: Taken, group: PartGroup, fates: Ints) -> Ints:
        """Without a shuffle, each source keeps its order and is spread evenly among the others."""
        fate, sources = Fate.VALIDATION if taken.split else Fate.TRAIN, self.choice.selection.sources
        earlier = (g.number for g in sources.groups[: group.number] if g.source == group.source)
        before = sum(self.choice.censuses[number].documents[fate] for number in earlier)
        ranks = before + np.searchsorted(np.flatnonzero(fates == fate), taken.positions - group.first)
        step = _LARGEST_KEY // np.uint64(self.choice.count("documents", group.source, fate))
        return ranks.astype(np.uint64) * step + step // np.uint64(2)


@dataclass(frozen=True)
class _Buckets:
    dealer: _Dealer
    exchange: Exchange

    def tokens(self, split: int) -> Ints:
        first = self.dealer.first_buckets
        return self.exchange.totals("tokens", int(first[-1]))[first[split] : first[split + 1]]

    def read(self, split: int, block: int) -> Iterator[Documents]:
        if segments := list(self.exchange.read(int(self.dealer.first_buckets[split]) + block)):
            rows = pa.concat_batches(segments).drop_columns([BUCKET])
            del segments
            rows = arrays.take(rows, np.argsort(arrays.view(rows["key"]), kind="stable"))
            yield Documents.from_arrow(rows, self.dealer.choice.selection.sources.dtypes)


@dataclass(frozen=True)
class Stretch:
    """A task: some consecutive blocks of a split, which hold `cost` tokens and follow `before` others."""

    name: str
    cost: int
    split: int
    blocks: range
    before: int


def stretches(blocks: Blocks, splits: list[str]) -> list[Stretch]:
    """Enough for many workers, and few enough that their files can all be mapped. Each split has one at least."""
    tasks = []
    for split, name in enumerate(splits):
        before = arrays.offsets_of(blocks.tokens(split)).tolist()
        count = len(before) - 1
        step = min(_MOST_BLOCKS, 1 + count // _ENOUGH_TASKS)
        for start in range(0, max(1, count), step):
            end = min(count, start + step)
            tasks.append(
                Stretch(
                    f"{name}, from block {start + 1}",
                    before[end] - before[start],
                    split,
                    range(start, end),
                    before[start],
                )
            )
    return tasks
