"""The phases that find exact copies, and then near ones among the rest."""

import mmap
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.jobs.exchange import Exchange, Exchanging, in_passes
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import Range, TaskReceipt, Work, WorkPhase
from pipeline.progress import advance
from pipeline.selection.dedup.pairs import Keys, Pairing, rows_at
from pipeline.selection.signatures import Signatures
from pipeline.selection.sources import DocumentRange, Sources
from pipeline.selection.statuses import STATUS_OF, Decisions, FilterCounts, Recount, Status, decisions_of
from pipeline.storage.parts import Part
from pipeline.words import sketches

# The first document with a band's key may share only a page's template with the later ones.
_NEIGHBOURS = 2
_PAIRS_AT_A_TIME = 512
_HASHES_AT_A_TIME = 1 << 16
Recounting = Generator[Phase[Any], None, Recount]
_SKETCH = {"near": pa.large_binary()}


@dataclass(frozen=True)
class Duplicates:
    """Only documents that `counts` lets stay are compared."""

    work: Work
    sources: Sources
    signatures: Signatures
    counts: list[FilterCounts]

    def remove(self, similarity: float | None) -> Generator[Phase[Any], None, list[FilterCounts]]:
        """Without a similarity, only exact copies go."""
        exact = yield from self.work.once("exact copies", Recount, self._remove_exact)
        if similarity is None:
            return exact.counts
        steps = partial(replace(self, counts=exact.counts)._remove_near, similarity)
        return (yield from self.work.once("near copies", Recount, steps)).counts

    @property
    def _staying(self) -> int:
        return sum(counted.documents[Status.TRAIN] + counted.documents[Status.VALIDATION] for counted in self.counts)

    def _decisions(self, span: DocumentRange) -> Decisions:
        return decisions_of(span, self.work, self.counts)

    def _remove_exact(self, work: Work) -> Recounting:
        pairing = Pairing(work, self.sources)
        copies = yield from pairing.sharing_a_key("hashes", self._hashes, self._staying, 0, by="number")
        phase = WorkPhase(work, "removing copies", self.sources.spans, partial(self._mark, copies), Recount)
        return Recount.of_all((yield from phase.run()))

    def _hashes(self, span: DocumentRange) -> Iterator[Keys]:
        pieces = self.signatures.read(span.groups, "exact")
        hashes = np.concatenate([Ragged.of(piece["exact"], "<u8").values for piece in pieces])
        decisions = self._decisions(span)
        own = np.flatnonzero(decisions.are_compared)
        yield Keys(span.start + own, hashes[0::2][own], hashes[1::2][own] + decisions.groups[own])

    def _mark(self, copies: Exchange, span: DocumentRange, stem: str) -> Recount:
        decisions = self._decisions(span)
        for pairs in copies.read(span.number):
            places = arrays.view(pairs["number"]) - span.start
            decisions.statuses[places] = STATUS_OF["exact"]
            decisions.matches[places] = arrays.view(pairs["match"])
        return Recount.write(self.work, stem, span, decisions)

    def _remove_near(self, similarity: float, work: Work) -> Recounting:
        spans = self.sources.spans
        bands = partial(self._bands, sketches.band_size(similarity))

        def with_sketches(work: Work) -> Exchanging:
            pairing = Pairing(work, self.sources)
            most_keys = self._staying * sketches.BANDS
            pairs = yield from pairing.sharing_a_key("bands", bands, most_keys, _NEIGHBOURS, by="match")
            return (yield from pairing.look_up("fetching sketches", pairs, self._sketches, _SKETCH))

        pairs = yield from Pairing(work, self.sources).to_spans(_SKETCH, "number").once("candidates", with_sketches)
        compare = partial(self._compare, pairs, similarity)
        judge = partial(self._judge, (yield from WorkPhase(work, "comparing", spans, compare, TaskReceipt).run()))
        task = Range("the similar pairs", len(spans))
        (keepers,) = yield from WorkPhase(work, "choosing among copies", [task], judge, TaskReceipt).run()
        mark = partial(self._mark_near, keepers.files)
        return Recount.of_all((yield from WorkPhase(work, "removing near copies", spans, mark, Recount).run()))

    def _bands(self, size: int, span: DocumentRange) -> Iterator[Keys]:
        decisions = self._decisions(span)
        stay = decisions.are_compared
        start = 0
        for piece in self.signatures.read(span.groups, "near"):
            for chunk in Ragged.of(piece["near"], "<u4").chunks(_HASHES_AT_A_TIME):
                own = np.flatnonzero(stay[start : start + len(chunk)])
                rows, keys = sketches.band_keys(chunk.take(own), size)
                places = start + own[rows]
                yield Keys(span.start + places, keys + decisions.groups[places])
                start += len(chunk)

    def _sketches(self, span: DocumentRange, places: Ints) -> pa.RecordBatch:
        return rows_at(self.signatures.read(span.groups, "near"), places)

    def _compare(self, candidates: Exchange, similarity: float, span: DocumentRange, stem: str) -> TaskReceipt:
        """Writes the pairs that reach the threshold, and then the documents that stayed for the span's exact copies."""
        found = [np.zeros((2, 0), np.int64)]
        for pairs in in_passes(candidates.read(span.number)):
            places, sketch_of = np.unique(arrays.view(pairs["number"]) - span.start, return_inverse=True)
            own = self._sketches(span, places)["near"]
            for start in range(0, len(pairs), _PAIRS_AT_A_TIME):
                some = pairs[start : start + _PAIRS_AT_A_TIME]
                ours = Ragged.of(arrays.take(own, sketch_of[start : start + _PAIRS_AT_A_TIME]), "<u4")
                reached = sketches.similarities(ours, Ragged.of(some["near"], "<u4")) >= similarity
                found.append(np.stack([arrays.view(some[name])[reached] for name in ("number", "match")]))
        numbers, matches = np.concatenate(found, axis=1)
        order = np.lexsort((matches, numbers))
        decisions = self._decisions(span)
        stayed = np.unique(decisions.matches[decisions.are_copies])
        write = self.work.write_numbers
        return TaskReceipt(files=[write(stem, number=numbers[order], match=matches[order]), write(stem, number=stayed)])

    def _judge(self, similar: list[TaskReceipt], task: Range, stem: str) -> TaskReceipt:
        """One task, since a document's fate hangs on those before it. It reads only documents that have a pair.

        For each span it writes those that went, among its own and those that its exact copies name, with their keepers.
        """
        survivors = Survivors(self.sources.spans[-1].end)
        files = []
        for receipt in similar:
            pairs, stayed = map(self.work.read_whole, receipt.files)
            gone = survivors.judge(arrays.view(pairs["number"]), arrays.view(pairs["match"]))
            asked = np.union1d(gone, arrays.view(stayed["number"]))
            keepers = survivors.standing_for(asked)
            files.append(self.work.write_numbers(stem, number=asked[keepers != asked], match=keepers[keepers != asked]))
            advance(1)
        return TaskReceipt(files=files)

    def _mark_near(self, files: list[Part], span: DocumentRange, stem: str) -> Recount:
        gone, keepers = map(arrays.view, self.work.read_whole(files[span.number]).columns)
        decisions = self._decisions(span)
        own = gone[gone >= span.start]
        decisions.statuses[own - span.start] = STATUS_OF["near"]
        decisions.matches[own - span.start] = own
        moved = np.flatnonzero(decisions.are_copies & arrays.is_among(decisions.matches, gone))
        decisions.matches[moved] = keepers[np.searchsorted(gone, decisions.matches[moved])]
        return Recount.write(self.work, stem, span, decisions)


class Survivors:
    """Decide, in their order, which of the documents that have a similar earlier one stay.

    A document goes if it is similar to one that stayed. Taking whole connected groups would be simpler, but
    in a chain of small edits the last document may have nothing in common with the first.

    Not every similar pair is known, since a key pairs a document with only three others. So the first
    document that stays although it is similar to a removed one becomes that one's heir, and later documents
    that are similar to the removed one go in its favour.

    Two numbers for each document, plus one so that 0 is none. They lie in a sparse file, not in memory.
    """

    def __init__(self, documents: int) -> None:
        with tempfile.TemporaryFile() as file:
            file.truncate(16 * documents)
            self._mapped = mmap.mmap(file.fileno(), 0)
        self._keepers, self._heirs = np.frombuffer(self._mapped, np.int64).reshape(2, -1)

    def judge(self, numbers: Ints, matches: Ints) -> Ints:
        """The next similar pairs, sorted by both their sides. Returns the documents that go."""
        self._mapped.madvise(mmap.MADV_DONTNEED)
        borders = np.append(np.flatnonzero(arrays.changes(numbers)), len(numbers))
        documents = numbers[borders[:-1]]
        earliest = matches[borders[:-1]]
        is_plain = (self._keepers[earliest] == 0) & ~np.isin(earliest, documents)
        self._keepers[documents[is_plain]] = earliest[is_plain] + 1
        for index in np.flatnonzero(~is_plain).tolist():
            self._judge_one(int(documents[index]), matches[borders[index] : borders[index + 1]].tolist())
        gone: Ints = documents[self._keepers[documents] != 0]
        return gone

    def _judge_one(self, document: int, matches: list[int]) -> None:
        stayed = (match + 1 for match in matches if not self._keepers[match])
        self._keepers[document] = next(stayed, 0) or next(filter(None, map(self._heirs.__getitem__, matches)), 0)
        if not self._keepers[document]:
            self._heirs[matches] = document + 1

    def standing_for(self, documents: Ints) -> Ints:
        """Each document itself or, if it went, the one that it went for."""
        keepers = self._keepers[documents]
        return np.where(keepers, keepers - 1, documents)
