"""Find the pairs of documents that share a key, and bring data from one document of a pair to the other.

A *pair* is a row of two document numbers: `number`, and its `match`, an earlier document. Pairs are kept in an
`Exchange` (buckets on disk) that has a bucket for each span. `by` says which of the two documents picks the bucket.

Finding pairs takes two phases:

1. Each span puts its (key, document) rows into buckets by key, so that equal keys meet in one bucket.
2. Each bucket is sorted by key. A document is paired with the first that has its key, and with a few *neighbours* just
   before it. With two neighbours, if documents 3, 5, 8, 9 and 12 share a key, 12 is paired with 3, 8 and 9.

Pairing every document with all others of its key would make a thousand copies of a page cost half a million pairs.
This way they cost three thousand, and no task holds more than a bucket's distinct keys.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.execution import exchange
from pipeline.execution.exchange import Exchange, in_large_batches
from pipeline.execution.phase import Task
from pipeline.execution.work import Range, Work
from pipeline.selection.sources import DocumentRange, Sources

T = TypeVar("T", bound=Task)
Side = Literal["number", "match"]
# Returns a row for each of some documents, given their sorted indices in a span.
RowsOf = Callable[[DocumentRange, Ints], pa.RecordBatch]
_PAIR_COLUMNS = dict.fromkeys(("number", "match"), pa.int64())
# There are many keys for each document, so a key and its document are squeezed into 12 bytes:
#     high: bits 63 to 32 of the key        low: bits 31 to 8 of the key, then the 40 bits of the document's number
_KEY_COLUMNS = {"high": pa.uint32(), "low": pa.uint64()}
_NUMBER_BITS = np.uint64(40)
_NUMBER_MASK = np.uint64(2**40 - 1)
_HALF = np.uint64(32)
# How much memory a key takes while its bucket is matched.
_BYTES_OF_A_KEY = 32
_PAIRS_AT_A_TIME = 1 << 14


@dataclass(frozen=True)
class Keys:
    """Keys of 64 bits, each with the number of its document. The numbers ascend, and may repeat.

    `checks` extends each key by another 64 bits, for pairs that nothing else will verify.
    """

    numbers: Ints
    keys: Ints
    checks: Ints | None = None


@dataclass(frozen=True)
class Pairing:
    """Runs the phases that make exchanges of pairs."""

    work: Work
    sources: Sources

    def sharing_a_key(
        self,
        title: str,
        keys_of: Callable[[DocumentRange], Iterable[Keys]],
        most_keys: int,
        *,
        neighbours: int,
        by: Side,
    ) -> Exchange:
        """Pair each document with the first that has its key, and with so many neighbours.

        `most_keys` decides the number of buckets. Without neighbours, equal keys are taken to mean equal documents, so
        they must have checks. With neighbours, the pairs are only candidates, and the keys have none.
        """
        buckets = 1 + most_keys * _BYTES_OF_A_KEY // exchange.PASS_BYTES
        schema = pa.schema(_KEY_COLUMNS if neighbours else _KEY_COLUMNS | {"check": pa.uint64()})

        def steps(work: Work) -> Exchange:
            empty = Exchange(work, schema, buckets, bucket_of=partial(_bucket_of_key, buckets))
            keys = empty.partition(f"partitioning {title}", self.sources.spans, partial(_key_rows, keys_of))
            sizes = keys.totals("rows").tolist()
            tasks = [Range(f"bucket {bucket + 1}", size, start=bucket) for bucket, size in enumerate(sizes)]
            pairs_of = partial(_pairs_in_bucket, keys, neighbours)
            return replace(self, work=work).partition(f"matching {title}", tasks, pairs_of, by)

        return self.exchange({}, by).checkpoint(title, steps)

    def partition(
        self, title: str, tasks: Sequence[T], pairs_of: Callable[[T], Iterable[tuple[Ints, Ints]]], by: Side
    ) -> Exchange:
        """Put pairs into the buckets of their spans. `pairs_of` yields them as arrays of numbers and of matches."""
        return self.exchange({}, by).partition(title, tasks, partial(_pair_rows_of, pairs_of))

    def look_up(self, title: str, pairs: Exchange, rows_of: RowsOf, columns: dict[str, pa.DataType]) -> Exchange:
        """Add to each pair these columns about its match, and move it from the span of its match to its own."""
        with_columns = partial(_with_columns_of_match, pairs, rows_of)
        return self.exchange(columns, "number").partition(title, self.sources.spans, with_columns)

    def exchange(self, columns: dict[str, pa.DataType], by: Side) -> Exchange:
        """Return an empty exchange for pairs that have these further columns."""
        bucket_of = partial(_span_of, self.sources, by)
        return Exchange(self.work, pa.schema(_PAIR_COLUMNS | columns), len(self.sources.spans), bucket_of=bucket_of)


def rows_at(batches: Iterable[pa.RecordBatch], indices: Ints) -> pa.RecordBatch:
    """Return the rows at these sorted indices of a stream, which need not fit in memory."""
    found = []
    start = 0
    for batch in batches:
        first, end = np.searchsorted(indices, [start, start + len(batch)]).tolist()
        found.append(arrays.take(batch, indices[first:end] - start))
        start += len(batch)
    return pa.concat_batches(found)


def _key_rows(keys_of: Callable[[DocumentRange], Iterable[Keys]], span: DocumentRange) -> Iterator[pa.RecordBatch]:
    for found in keys_of(span):
        high = (found.keys >> _HALF).astype(np.uint32)
        low = ((found.keys << _HALF) & ~_NUMBER_MASK) | found.numbers.astype(np.uint64)
        columns = {"high": arrays.numbers(high), "low": arrays.numbers(low)}
        if found.checks is not None:
            columns["check"] = arrays.numbers(found.checks)
        yield arrays.record_batch(columns)


def _bucket_of_key(buckets: int, rows: pa.RecordBatch) -> Ints:
    """Scale the upper 32 bits of each key to the number of buckets."""
    return ((arrays.view(rows["high"]) * np.uint64(buckets)) >> _HALF).astype(np.int64)


def _pairs_in_bucket(keys: Exchange, neighbours: int, task: Range) -> Iterator[tuple[Ints, Ints]]:
    """Yield the pairs in one bucket of keys, as arrays of numbers and of matches.

    Rows arrive in document order, a batch at a time. Of each key, only the rows that a later one can still be paired
    with are carried over to the next batch: the first, and the last `neighbours`.
    """
    carried: pa.RecordBatch | None = None
    for batch in in_large_batches(keys.read(task.start)):
        rows = batch if carried is None else pa.concat_batches([carried, batch])
        low = arrays.view(rows["low"])
        numbers = (low & _NUMBER_MASK).astype(np.int64)
        short_keys = (arrays.view(rows["high"]).astype(np.uint64) << _HALF) | (low >> _NUMBER_BITS)
        # A check has more bits than what is stored of a key, so it is the better one to sort by.
        sort_keys = arrays.view(rows["check"]) if "check" in rows.schema.names else short_keys

        # `repeated` lists rows in runs of equal keys. A row's rank is its position in its run.
        repeated = _indices_of_repeated(sort_keys)
        run_starts = np.flatnonzero(arrays.changes(sort_keys[repeated]))
        run_lengths = np.diff(run_starts, append=len(repeated))
        ranks = arrays.ranks(run_lengths)
        is_new = repeated >= len(rows) - len(batch)

        # Distance 0 stands for the first row of the run. The others are the neighbours, if they are not that row.
        for distance in range(neighbours + 1):
            positions = np.flatnonzero(is_new & (ranks > distance))
            steps_back = ranks[positions] if distance == 0 else distance
            later = repeated[positions]
            earlier = repeated[positions - steps_back]
            is_same_key = short_keys[later] == short_keys[earlier]
            yield numbers[later[is_same_key]], numbers[earlier[is_same_key]]

        is_in_the_middle = (ranks > 0) & (ranks < np.repeat(run_lengths, run_lengths) - neighbours)
        carried = arrays.take(rows, np.delete(np.arange(len(rows)), repeated[is_in_the_middle]))


def _indices_of_repeated(keys: Ints) -> Ints:
    """Return the indices of the keys that occur more than once, sorted by key and then by index.

    A stable sort of all keys would take three times as long. So an unstable one finds the few that repeat first.
    """
    order = np.argsort(keys)
    starts_a_run = arrays.changes(keys[order])
    ends_a_run = np.append(starts_a_run[1:], True)
    repeated = np.sort(order[~(starts_a_run & ends_a_run)])
    return repeated[np.argsort(keys[repeated], kind="stable")]


def _with_columns_of_match(pairs: Exchange, rows_of: RowsOf, span: DocumentRange) -> Iterator[pa.RecordBatch]:
    """Yield the pairs whose match is in this span, each with the columns that `rows_of` gives for that match."""
    for batch in in_large_batches(pairs.read(span.number)):
        numbers, match_indices = _distinct_pairs(batch, span)
        wanted, row_of_pair = np.unique(match_indices, return_inverse=True)
        match_rows = rows_of(span, wanted)
        for start in range(0, len(numbers), _PAIRS_AT_A_TIME):
            chunk = slice(start, start + _PAIRS_AT_A_TIME)
            rows = _pair_rows(numbers[chunk], span.start + match_indices[chunk])
            added = arrays.take(match_rows, row_of_pair[chunk])
            yield pa.RecordBatch.from_arrays(rows.columns + added.columns, rows.schema.names + added.schema.names)


def _distinct_pairs(pairs: pa.RecordBatch, span: DocumentRange) -> tuple[Ints, Ints]:
    """Return each pair once, however many keys it shares: its number, and the index of its match in the span."""
    span_length = span.end - span.start
    # One integer for each pair sorts much faster than two columns.
    packed = np.sort(arrays.view(pairs["number"]) * span_length + (arrays.view(pairs["match"]) - span.start))
    return np.divmod(packed[arrays.changes(packed)], span_length)


def _span_of(sources: Sources, by: Side, pairs: pa.RecordBatch) -> Ints:
    return sources.spans_of(arrays.view(pairs[by]))


def _pair_rows(numbers: Ints, matches: Ints) -> pa.RecordBatch:
    return arrays.record_batch({"number": arrays.numbers(numbers), "match": arrays.numbers(matches)})


def _pair_rows_of(pairs_of: Callable[[T], Iterable[tuple[Ints, Ints]]], task: T) -> Iterator[pa.RecordBatch]:
    for numbers, matches in pairs_of(task):
        yield _pair_rows(numbers, matches)
