"""Pairs of documents, through exchanges: find those that share a key, and bring what is known of one to the other.

A pair is the `number` of a document and its `match`, an earlier one. No task holds more than a bucket's
distinct keys, or a span's documents, however many copies of a document there are.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.jobs import exchange
from pipeline.jobs.exchange import BUCKET, Exchange, in_passes
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import Range, Work
from pipeline.selection.sources import DocumentRange, Sources

_PAIR = dict.fromkeys(("number", "match", BUCKET), pa.int64())
_KEYED = {"number": pa.int64(), "key": pa.uint64(), "check": pa.uint64(), BUCKET: pa.int64()}
_PAIRS_AT_A_TIME = 1 << 14
Exchanging = Generator[Phase[Any], None, Exchange]


@dataclass(frozen=True)
class Keys:
    """Documents in order, each with any number of keys. Two keys are equal if their `checks` are too."""

    numbers: Ints
    keys: Ints
    checks: Ints


@dataclass(frozen=True)
class Pairing:
    work: Work
    sources: Sources

    def sharing_a_key(
        self, title: str, keys_of: Callable[[DocumentRange], Iterable[Keys]], most_keys: int, neighbours: int, by: str
    ) -> Exchanging:
        """Pair each document with the first that has its key, and with so many just before it.

        The pairs are dealt to the span of their `number` or of their `match`, as `by` says.
        """
        count = 1 + most_keys * 8 * len(_KEYED) // exchange.PASS_BYTES
        keyed = Exchange.of(self.work, pa.schema(_KEYED), count)
        keyed = yield from keyed.deal(f"dealing {title}", self.sources.spans, partial(_keyed, keys_of, count))
        tasks = [Range(f"bucket {n + 1}", rows, n) for n, rows in enumerate(keyed.totals("rows", count).tolist())]
        return (yield from self.deal(f"matching {title}", tasks, partial(_pairs_in, keyed, neighbours), by))

    def deal(
        self, title: str, tasks: list[Any], pairs_of: Callable[[Any], Iterable[tuple[Ints, Ints]]], by: str
    ) -> Exchanging:
        return self._to_spans({}).deal(title, tasks, partial(self._dealt, pairs_of, by))

    def look_up(
        self,
        title: str,
        pairs: Exchange,
        rows_of: Callable[[DocumentRange], pa.RecordBatch],
        columns: dict[str, pa.DataType],
    ) -> Exchanging:
        """From pairs at the span of their match, to pairs at their own span with these columns of their match."""
        return self._to_spans(columns).deal(title, self.sources.spans, partial(self._answered, pairs, rows_of))

    def _to_spans(self, columns: dict[str, pa.DataType]) -> Exchange:
        return Exchange.of(self.work, pa.schema(_PAIR | columns), len(self.sources.spans))

    def _rows(self, numbers: Ints, matches: Ints, by: str) -> pa.RecordBatch:
        spans = self.sources.spans_of(numbers if by == "number" else matches)
        return arrays.record_batch(dict(zip(_PAIR, map(arrays.numbers, (numbers, matches, spans)), strict=True)))

    def _dealt(
        self, pairs_of: Callable[[Any], Iterable[tuple[Ints, Ints]]], by: str, task: Any
    ) -> Iterator[pa.RecordBatch]:
        return (self._rows(numbers, matches, by) for numbers, matches in pairs_of(task))

    def _answered(
        self, pairs: Exchange, rows_of: Callable[[DocumentRange], pa.RecordBatch], span: DocumentRange
    ) -> Iterator[pa.RecordBatch]:
        known = None
        for asked in in_passes(pairs.read(span.number)):
            known = rows_of(span) if known is None else known
            both = np.sort(arrays.view(asked["number"]) * span.cost + (arrays.view(asked["match"]) - span.start))
            both = both[arrays.changes(both)]  # a pair that shares many keys is found many times
            for start in range(0, len(both), _PAIRS_AT_A_TIME):
                numbers, places = np.divmod(both[start : start + _PAIRS_AT_A_TIME], span.cost)
                rows = self._rows(numbers, span.start + places, "number")
                answers = arrays.take(known, places)
                yield pa.RecordBatch.from_arrays(rows.columns + answers.columns, rows.schema.names + known.schema.names)


def _keyed(
    keys_of: Callable[[DocumentRange], Iterable[Keys]], buckets: int, span: DocumentRange
) -> Iterator[pa.RecordBatch]:
    for found in keys_of(span):
        own = ((found.checks >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)).astype(np.int64)
        columns = map(arrays.numbers, (found.numbers, found.keys, found.checks, own))
        yield arrays.record_batch(dict(zip(_KEYED, columns, strict=True)))


def _pairs_in(keyed: Exchange, neighbours: int, task: Range) -> Iterator[tuple[Ints, Ints]]:
    """A bucket's rows come in the order of their numbers. Of each key, only those that can still pair are held."""
    held: list[pa.RecordBatch] = []
    for new in in_passes(keyed.read(task.start)):
        rows = pa.concat_batches([*held, new]) if held else new
        numbers, keys, checks = (arrays.view(rows[name]) for name in ("number", "key", "check"))
        shared = _with_shared_keys(keys)
        sizes = np.diff(np.flatnonzero(arrays.changes(keys[shared])), append=len(shared))
        ranks = arrays.ranks(sizes)
        is_new = shared >= len(rows) - len(new)
        for back in range(neighbours + 1):
            later = np.flatnonzero(is_new & (ranks > back))
            ours = shared[later]
            theirs = shared[later - (back or ranks[later])]
            same = checks[ours] == checks[theirs]
            yield numbers[ours[same]], numbers[theirs[same]]
        spent = shared[(ranks > 0) & (ranks < np.repeat(sizes, sizes) - neighbours)]
        held = [arrays.take(rows, np.delete(np.arange(len(rows)), spent))]


def _with_shared_keys(keys: Ints) -> Ints:
    """The places of the keys that repeat, by key and then by place. A stable sort of all would take thrice as long."""
    order = np.argsort(keys)
    is_first = arrays.changes(keys[order])
    shared = np.sort(order[~(is_first & np.append(is_first[1:], True))])
    return shared[np.argsort(keys[shared], kind="stable")]
