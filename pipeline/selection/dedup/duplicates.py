"""Find exact copies, and then near copies among the remaining documents. Of each set of copies, the earliest stays.

Both work on signatures (see `signers.py`), and read no tokens.

**Exact copies** have the same 128-bit hash. Each is paired with the first document that has its hash.

**Near copies** are found by locality-sensitive hashing. A document's signature is a sketch: a small sample of the
hashes of its runs of words. Two sketches tell how similar their documents are, but comparing all pairs would take
quadratic time. So:

1. Each sketch gives a few *band keys*, chosen so that similar documents very likely share one.
2. Documents that share a key become candidate pairs (`pairs.py`).
3. The sketch of each pair's earlier document is brought to the span of the later one.
4. The two sketches are compared: with punctuation if both documents are short, and else without. Pairs
   below `select.similarity` are dropped.
5. One task goes through the remaining pairs in order, and decides who stays (`survivors.py`).

For example, take documents 0 to 3, where 2 equals 1, and 1 is a light edit of 0. The exact step pairs 2 with 1. The
near step compares only 0, 1 and 3, and removes 1 in favour of 0. In the end, both 1 and 2 name 0 as their match.

With `select.keep_best`, `best.py` then chooses another document of each set to stay.

No phase here rewrites the documents' statuses. `Duplicates.decisions` applies the findings whenever a later task
reads a span, which saves a phase for each kind of copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.config import SelectConfig
from pipeline.execution.exchange import Exchange, in_large_batches
from pipeline.execution.work import TaskReceipt, Work
from pipeline.progress import advance
from pipeline.selection.dedup.best import BestCopies, apply_changes
from pipeline.selection.dedup.pairs import Keys, Pairing, rows_at
from pipeline.selection.dedup.survivors import Survivors
from pipeline.selection.signatures import Signatures
from pipeline.selection.sources import DocumentRange, Sources
from pipeline.selection.statuses import STATUS_OF, CountsByGroup, Decisions, FilterCounts, Recount, Status, decisions_of
from pipeline.selection.words import sketches
from pipeline.selection.words.quality import Floats
from pipeline.storage.parts import Part

# A document is paired with the first one that has its band key, and with so many just before it. The first alone is
# not enough, since it may share no more than a page's template with the later ones.
_NEIGHBOURS = 2
_PAIRS_AT_A_TIME = 512
_HASHES_AT_A_TIME = 1 << 16
_SKETCH_COLUMNS = dict.fromkeys(("words", "marked"), pa.large_binary())


def find_duplicates(
    work: Work, sources: Sources, signatures: Signatures, filtered: CountsByGroup, options: SelectConfig
) -> "Duplicates":
    """Find the copies among the documents that the filters have left, as `select.dedup` asks."""
    remaining = sum(own.documents[Status.TRAIN] + own.documents[Status.VALIDATION] for own in filtered.values())
    hashes_of = partial(_hashes, work, signatures, filtered)
    exact_pairs = Pairing(work, sources).sharing_a_key("hashes", hashes_of, remaining, neighbours=0, by="number")
    found = exact = Duplicates(work, sources, filtered, exact_pairs)
    if options.dedup_mode == "near":
        remaining -= int(exact_pairs.totals("rows").sum())
        search = _NearSearch(exact, signatures, options.similarity, remaining)
        found = replace(exact, near_copies=work.checkpoint("near copies", search.run, _NearCopies).by_span)
    if options.keep_best:
        best = BestCopies(work, sources, filtered, exact.decisions, found.decisions, options.keep_best)
        found = replace(found, changes_for_best=best.choose())
    return found


@dataclass(frozen=True)
class Duplicates:
    """The copies that were found."""

    work: Work
    sources: Sources
    # The decisions of the filters, for each original group of parts.
    filtered: CountsByGroup
    # Each exact copy with its match, in the bucket of the copy's span.
    exact_pairs: Exchange
    # For each span, the file that `_NearSearch._choose_survivors` wrote.
    near_copies: list[Part] | None = None
    # What `BestCopies.choose` has returned.
    changes_for_best: Exchange | None = None

    def decisions(self, span: DocumentRange) -> Decisions:
        """Return the span's decisions with all copies marked. The caller may change them."""
        decisions = decisions_of(span, self.work, self.filtered)
        for pairs in self.exact_pairs.read(span.number):
            indices = arrays.view(pairs["number"]) - span.start
            decisions.statuses[indices] = STATUS_OF["exact"]
            decisions.matches[indices] = arrays.view(pairs["match"])
        if self.near_copies is not None:
            self._mark_near_copies(decisions, span, self.near_copies[span.number])
        if self.changes_for_best is not None:
            apply_changes(self.changes_for_best, span, decisions, self.filtered)
        return decisions.by_document()

    def _mark_near_copies(self, decisions: Decisions, span: DocumentRange, file: Part) -> None:
        """The file has the span's near copies, and those of earlier spans that its exact copies name as their match."""
        columns = self.work.read_numbers(file)
        removed, survivors = columns["number"], columns["match"]
        removed_here = removed[removed >= span.start]
        decisions.statuses[removed_here - span.start] = STATUS_OF["near"]
        # A near copy first names itself. Then every copy that names a removed document gets that one's survivor.
        decisions.matches[removed_here - span.start] = removed_here
        indices = np.flatnonzero(decisions.are_copies & arrays.is_among(decisions.matches, removed))
        decisions.matches[indices] = survivors[np.searchsorted(removed, decisions.matches[indices])]

    def remove(self) -> list[FilterCounts]:
        """Store the decisions with the copies marked, and return the new counts of each original group."""
        recounts = self.work.map("removing copies", self.sources.spans, self._recount, Recount)
        return [counts for recount in recounts for counts in recount.counts]

    def _recount(self, span: DocumentRange, prefix: str) -> Recount:
        return Recount.write(self.work, prefix, span, self.decisions(span), self.filtered)


def _hashes(work: Work, signatures: Signatures, filtered: CountsByGroup, span: DocumentRange) -> Iterator[Keys]:
    """Yield the hash of each document that is to be compared, as a key and a check of 64 bits each."""
    batches = signatures.read(span.groups, "exact")
    halves = np.concatenate([Ragged.of(batch["exact"], "<u8").values for batch in batches]).reshape(-1, 2)
    decisions = decisions_of(span, work, filtered)
    indices = np.flatnonzero(decisions.are_compared)
    # Adding the hash of its group (from `select.dedup_by`) keeps a document from matching those of other groups.
    yield Keys(span.start + indices, halves[indices, 0], checks=halves[indices, 1] + decisions.dedup_groups[indices])


class _Compared(TaskReceipt, frozen=True, kw_only=True):
    """The result of comparing the candidate pairs of a span."""

    # The pairs that reach the threshold, sorted by `number` and then by `match`.
    similar_pairs: Part
    # The documents that the span's exact copies name. If one of those is removed, its copies need a new match.
    exact_matches: Part


class _NearCopies(TaskReceipt, frozen=True, kw_only=True):
    by_span: list[Part]


@dataclass(frozen=True)
class _NearSearch:
    """The search for near copies among the documents that `exact` has left."""

    exact: Duplicates
    signatures: Signatures
    similarity: float
    document_count: int

    def run(self, work: Work) -> _NearCopies:
        sources = self.exact.sources
        # The checkpoint gives `empty` the rows that `_find_candidates` ends with. It then deletes the keys and the
        # pairs without sketches, which are large.
        empty = Pairing(work, sources).exchange(_SKETCH_COLUMNS, by="number")
        candidates = empty.checkpoint("candidates", self._find_candidates)
        compared = work.map("comparing", sources.spans, partial(self._compare, candidates), _Compared)
        choose = partial(self._choose_survivors, compared)
        return work.run_one("choosing among copies", choose, _NearCopies, cost=len(compared))

    def _find_candidates(self, work: Work) -> Exchange:
        """Return the pairs that share a band key, each at the span of its later document, with the other's sketch."""
        pairing = Pairing(work, self.exact.sources)
        most_keys = self.document_count * sketches.BANDS
        pairs = pairing.sharing_a_key("bands", self._band_keys, most_keys, neighbours=_NEIGHBOURS, by="match")
        return pairing.look_up("fetching sketches", pairs, self._sketches, _SKETCH_COLUMNS)

    def _band_keys(self, span: DocumentRange) -> Iterator[Keys]:
        band_size = sketches.band_size(self.similarity)
        decisions = self.exact.decisions(span)
        are_compared = decisions.are_compared
        start = 0
        for batch in self.signatures.read(span.groups, "near"):
            words, marked = (Ragged.of(batch[name], "<u4") for name in _SKETCH_COLUMNS)
            # To bound the memory, a chunk ends where the batch's hashes pass a multiple of `_HASHES_AT_A_TIME`.
            borders = np.flatnonzero(arrays.changes((words.offsets + marked.offsets)[:-1] // _HASHES_AT_A_TIME))
            for first, end in pairwise([*borders.tolist(), len(batch)]):
                compared = first + np.flatnonzero(are_compared[start + first : start + end])
                owners, keys = sketches.band_keys_of_both(words.take(compared), marked.take(compared), band_size)
                indices = start + compared[owners]
                yield Keys(span.start + indices, keys + decisions.dedup_groups[indices])
            start += len(batch)

    def _sketches(self, span: DocumentRange, indices: Ints) -> pa.RecordBatch:
        return rows_at(self.signatures.read(span.groups, "near"), indices)

    def _compare(self, candidates: Exchange, span: DocumentRange, prefix: str) -> _Compared:
        similar: list[Ints] = [np.zeros((2, 0), np.int64)]
        for pairs in in_large_batches(candidates.read(span.number)):
            similar += self._similar_among(pairs, span)
        numbers, matches = np.concatenate(similar, axis=1)
        order = np.lexsort((matches, numbers))
        decisions = self.exact.decisions(span)
        exact_matches = np.unique(decisions.matches[decisions.are_copies])
        work = self.exact.work
        return _Compared(
            similar_pairs=work.write_numbers(prefix, number=numbers[order], match=matches[order]),
            exact_matches=work.write_numbers(prefix, number=exact_matches),
        )

    def _similar_among(self, pairs: pa.RecordBatch, span: DocumentRange) -> Iterator[Ints]:
        """Yield the pairs that reach the threshold, as arrays of two rows: their numbers and their matches."""
        indices, sketch_of_pair = np.unique(arrays.view(pairs["number"]) - span.start, return_inverse=True)
        span_sketches = self._sketches(span, indices)
        for start in range(0, len(pairs), _PAIRS_AT_A_TIME):
            chunk = slice(start, start + _PAIRS_AT_A_TIME)
            later = arrays.take(span_sketches, sketch_of_pair[chunk])
            is_similar = _similarities(later, pairs[chunk]) >= self.similarity
            numbers = arrays.view(pairs["number"][chunk])
            matches = arrays.view(pairs["match"][chunk])
            yield np.stack([numbers[is_similar], matches[is_similar]])

    def _choose_survivors(self, compared: list[_Compared], prefix: str) -> _NearCopies:
        """Decide which documents are removed. This is a single task, since each decision depends on the earlier ones.

        A span's file lists removed documents with their survivors: those in the span, and those that its exact copies
        name. The task reads only documents that have a similar one, so it is short unless most are copies.
        """
        work = self.exact.work
        survivors = Survivors(self.exact.sources.spans[-1].end)
        files = []
        for receipt in compared:
            pairs = work.read_numbers(receipt.similar_pairs)
            removed = survivors.decide(pairs["number"], pairs["match"])
            numbers = np.union1d(removed, work.read_numbers(receipt.exact_matches)["number"])
            matches = survivors.survivor_of(numbers)
            is_removed = matches != numbers
            files.append(work.write_numbers(prefix, number=numbers[is_removed], match=matches[is_removed]))
            advance(1)
        return _NearCopies(by_span=files)


def _similarities(later: pa.RecordBatch, earlier: pa.RecordBatch) -> Floats:
    """Compare each pair of rows by their marked sketches if both have one, and else by those of their words."""
    marked = [Ragged.of(side["marked"], "<u4") for side in (later, earlier)]
    words = [Ragged.of(side["words"], "<u4") for side in (later, earlier)]
    are_both_short = (marked[0].lengths > 0) & (marked[1].lengths > 0)
    similarities = np.zeros(len(later))
    for (ours, theirs), is_compared in ((marked, are_both_short), (words, ~are_both_short)):
        pairs = np.flatnonzero(is_compared)
        if len(pairs):
            similarities[pairs] = sketches.similarities(ours.take(pairs), theirs.take(pairs))
    return similarities
