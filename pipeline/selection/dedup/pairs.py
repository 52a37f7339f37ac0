"""Pairs of documents, through exchanges: find those that share a key, and bring what is known of one to the other.

A pair is the `number` of a document and its `match`, an earlier one. No task holds more than a bucket's
distinct keys, or a few numbers for each document of a span, however many copies of a document there are.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.jobs import exchange
from pipeline.jobs.exchange import Exchange, Exchanging, in_passes
from pipeline.jobs.work import Range, Work
from pipeline.selection.sources import DocumentRange, Sources

_PAIR = dict.fromkeys(("number", "match"), pa.int64())
# Twelve bytes: the upper half of a key, and its next 24 bits above the 40 of the document's number.
_KEYED = {"high": pa.uint32(), "low": pa.uint64()}
_NUMBER_BITS = np.uint64(40)
_HALF = np.uint64(32)
# As much as a key takes in memory while its bucket is matched.
_BYTES_OF_A_KEY = 32
_PAIRS_AT_A_TIME = 1 << 14
RowsOf = Callable[[DocumentRange, Ints], pa.RecordBatch]


@dataclass(frozen=True)
class Keys:
    """Documents in order, each with any number of keys. With `checks`, two keys are equal only if those are too."""

    numbers: Ints
    keys: Ints
    checks: Ints | None = None


@dataclass(frozen=True)
class Pairing:
    work: Work
    sources: Sources

    def sharing_a_key(
        self, title: str, keys_of: Callable[[DocumentRange], Iterable[Keys]], most_keys: int, neighbours: int, by: str
    ) -> Exchanging:
        """Pair each document with the first that has its key, and with so many just before it.

        Without neighbours, the keys must have checks. The pairs go to the span of their `number` or `match`, by `by`.
        """
        count = 1 + most_keys * _BYTES_OF_A_KEY // exchange.PASS_BYTES
        schema = pa.schema(_KEYED if neighbours else _KEYED | {"check": pa.uint64()})

        def steps(work: Work) -> Exchanging:
            keyed = Exchange(work, schema, count, bucket_of=partial(_bucket_of_key, count))
            keyed = yield from keyed.deal(f"dealing {title}", self.sources.spans, partial(_keyed, keys_of))
            tasks = [Range(f"bucket {n + 1}", rows, n) for n, rows in enumerate(keyed.totals("rows").tolist())]
            pairs_of = partial(_pairs_in, keyed, neighbours)
            return (yield from replace(self, work=work).deal(f"matching {title}", tasks, pairs_of, by))

        return self.to_spans({}, by).once(title, steps)

    def deal(
        self, title: str, tasks: list[Any], pairs_of: Callable[[Any], Iterable[tuple[Ints, Ints]]], by: str
    ) -> Exchanging:
        return self.to_spans({}, by).deal(title, tasks, partial(_dealt, pairs_of))

    def look_up(self, title: str, pairs: Exchange, rows_of: RowsOf, columns: dict[str, pa.DataType]) -> Exchanging:
        """From pairs at the span of their match, to pairs at their own span with these columns of their match.

        `rows_of` gives them for some places in a span, which are sorted.
        """
        return self.to_spans(columns, "number").deal(title, self.sources.spans, partial(_answered, pairs, rows_of))

    def to_spans(self, columns: dict[str, pa.DataType], by: str) -> Exchange:
        bucket_of = partial(_span_of, self.sources, by)
        return Exchange(self.work, pa.schema(_PAIR | columns), len(self.sources.spans), bucket_of=bucket_of)


def _span_of(sources: Sources, by: str, pairs: pa.RecordBatch) -> Ints:
    return sources.spans_of(arrays.view(pairs[by]))


def _bucket_of_key(buckets: int, rows: pa.RecordBatch) -> Ints:
    return (arrays.view(rows["high"]) * np.uint64(buckets) >> _HALF).astype(np.int64)


def _rows(numbers: Ints, matches: Ints) -> pa.RecordBatch:
    return arrays.record_batch({"number": arrays.numbers(numbers), "match": arrays.numbers(matches)})


def _dealt(pairs_of: Callable[[Any], Iterable[tuple[Ints, Ints]]], task: Any) -> Iterator[pa.RecordBatch]:
    return (_rows(numbers, matches) for numbers, matches in pairs_of(task))


def _answered(pairs: Exchange, rows_of: RowsOf, span: DocumentRange) -> Iterator[pa.RecordBatch]:
    for asked in in_passes(pairs.read(span.number)):
        both = np.sort(arrays.view(asked["number"]) * span.cost + (arrays.view(asked["match"]) - span.start))
        numbers, places = np.divmod(both[arrays.changes(both)], span.cost)  # a pair may share many keys
        wanted, answer_of = np.unique(places, return_inverse=True)
        known = rows_of(span, wanted)
        for start in range(0, len(numbers), _PAIRS_AT_A_TIME):
            some = slice(start, start + _PAIRS_AT_A_TIME)
            rows = _rows(numbers[some], span.start + places[some])
            answers = arrays.take(known, answer_of[some])
            yield pa.RecordBatch.from_arrays(rows.columns + answers.columns, rows.schema.names + known.schema.names)


def rows_at(batches: Iterable[pa.RecordBatch], places: Ints) -> pa.RecordBatch:
    """These rows of a stream, which need not fit in memory. The places are sorted."""
    found = []
    start = 0
    for batch in batches:
        first, end = np.searchsorted(places, [start, start + len(batch)]).tolist()
        found.append(arrays.take(batch, places[first:end] - start))
        start += len(batch)
    return pa.concat_batches(found)


def _keyed(keys_of: Callable[[DocumentRange], Iterable[Keys]], span: DocumentRange) -> Iterator[pa.RecordBatch]:
    for found in keys_of(span):
        low = found.keys << _HALF >> _NUMBER_BITS << _NUMBER_BITS | found.numbers.astype(np.uint64)
        columns = {"high": (found.keys >> _HALF).astype(np.uint32), "low": low, "check": found.checks}
        yield arrays.record_batch({name: arrays.numbers(c) for name, c in columns.items() if c is not None})


def _pairs_in(keyed: Exchange, neighbours: int, task: Range) -> Iterator[tuple[Ints, Ints]]:
    """A bucket's rows come in the order of their numbers. Of each key, only those that can still pair are held."""
    held: list[pa.RecordBatch] = []
    for new in in_passes(keyed.read(task.start)):
        rows = pa.concat_batches([*held, new]) if held else new
        low = arrays.view(rows["low"])
        numbers = (low & (np.uint64(1) << _NUMBER_BITS) - np.uint64(1)).astype(np.int64)
        checks = arrays.view(rows["high"]).astype(np.uint64) << _HALF | low >> _NUMBER_BITS
        keys = checks if neighbours else arrays.view(rows["check"])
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
