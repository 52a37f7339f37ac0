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
from pipeline.jobs.exchange import Exchange
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import Range, TaskReceipt, Work, WorkPhase
from pipeline.progress import advance
from pipeline.selection.dedup.pairs import Keys, Pairing
from pipeline.selection.dedup.signatures import Signatures
from pipeline.selection.sources import DocumentRange, Sources
from pipeline.selection.statuses import STATUS_OF, Decisions, FilterCounts, Recount, Status, decisions_of
from pipeline.words import sketches

# The first document with a band's key may share only a page's template with the later ones.
_NEIGHBOURS = 2
_PAIRS_AT_A_TIME = 512
_HASHES_AT_A_TIME = 1 << 16
Recounting = Generator[Phase[Any], None, list[FilterCounts]]


@dataclass(frozen=True)
class Duplicates:
    """Only documents that `counts` lets stay are compared."""

    work: Work
    sources: Sources
    signatures: Signatures
    counts: list[FilterCounts]

    def remove(self, similarity: float | None) -> Recounting:
        """Without a similarity, only exact copies go."""
        counts = yield from self._remove_exact()
        return counts if similarity is None else (yield from replace(self, counts=counts)._remove_near(similarity))

    @property
    def _staying(self) -> int:
        return sum(counted.documents[Status.TRAIN] + counted.documents[Status.VALIDATION] for counted in self.counts)

    def _decisions(self, span: DocumentRange) -> Decisions:
        return decisions_of(span, self.work, self.counts)

    def _remove_exact(self) -> Recounting:
        pairing = Pairing(self.work, self.sources)
        copies = yield from pairing.sharing_a_key("hashes", self._hashes, self._staying, 0, by="number")
        phase = WorkPhase(self.work, "removing copies", self.sources.spans, partial(self._mark, copies), Recount)
        return Recount.joined((yield from phase.run()))

    def _hashes(self, span: DocumentRange) -> Iterator[Keys]:
        hashes = np.concatenate([Ragged.of(piece, "<u8").values for piece in self.signatures.read(span, "exact")])
        own = np.flatnonzero(self._decisions(span).are_compared)
        yield Keys(span.start + own, hashes[0::2][own], hashes[1::2][own])

    def _mark(self, copies: Exchange, span: DocumentRange, stem: str) -> Recount:
        decisions = self._decisions(span)
        for pairs in copies.read(span.number):
            places = arrays.view(pairs["number"]) - span.start
            decisions.statuses[places] = STATUS_OF["exact"]
            decisions.matches[places] = arrays.view(pairs["match"])
        return Recount.write(self.work, stem, span, decisions)

    def _remove_near(self, similarity: float) -> Recounting:
        pairing = Pairing(self.work, self.sources)
        spans = self.sources.spans
        bands = partial(self._bands, sketches.band_size(similarity))
        pairs = yield from pairing.sharing_a_key(
            "bands", bands, self._staying * sketches.BANDS, _NEIGHBOURS, by="match"
        )
        pairs = yield from pairing.look_up("fetching sketches", pairs, self._sketches, {"sketch": pa.large_binary()})
        comparing = WorkPhase(self.work, "comparing", spans, partial(self._compare, pairs, similarity), TaskReceipt)
        choose = partial(self._choose, (yield from comparing.run()))
        task = Range("all documents", self._staying)
        (recount,) = yield from WorkPhase(self.work, "removing near copies", [task], choose, Recount).run()
        return recount.counts

    def _bands(self, size: int, span: DocumentRange) -> Iterator[Keys]:
        stay = self._decisions(span).are_compared
        start = 0
        for piece in self.signatures.read(span, "near"):
            for chunk in Ragged.of(piece, "<u4").chunks(_HASHES_AT_A_TIME):
                own = np.flatnonzero(stay[start : start + len(chunk)])
                rows, keys = sketches.band_keys(chunk.take(own), size)
                yield Keys(span.start + start + own[rows], keys, keys)
                start += len(chunk)

    def _sketches(self, span: DocumentRange) -> pa.RecordBatch:
        return arrays.record_batch({"sketch": pa.concat_arrays(list(self.signatures.read(span, "near")))})

    def _compare(self, candidates: Exchange, similarity: float, span: DocumentRange, stem: str) -> TaskReceipt:
        """Writes the pairs that reach the threshold."""
        own = self._sketches(span)["sketch"]
        found = [np.zeros((2, 0), np.int64)]
        for pairs in candidates.read(span.number):
            for start in range(0, len(pairs), _PAIRS_AT_A_TIME):
                some = pairs[start : start + _PAIRS_AT_A_TIME]
                ours = Ragged.of(arrays.take(own, arrays.view(some["number"]) - span.start), "<u4")
                reached = sketches.similarities(ours, Ragged.of(some["sketch"], "<u4")) >= similarity
                found.append(np.stack([arrays.view(some[name])[reached] for name in ("number", "match")]))
        numbers, matches = np.concatenate(found, axis=1)
        order = np.lexsort((matches, numbers))
        columns = {"number": arrays.numbers(numbers[order]), "match": arrays.numbers(matches[order])}
        return TaskReceipt(files=[self.work.write(arrays.record_batch(columns), stem)])

    def _choose(self, similar: list[TaskReceipt], task: Range, stem: str) -> Recount:
        """One task, since a document's status hangs on those before it. It reads only the similar pairs."""
        survivors = Survivors(self.sources.spans[-1].end)
        counts = []
        for span, receipt in zip(self.sources.spans, similar, strict=True):
            pairs = self.work.read_whole(receipt.files[0])
            decisions = self._decisions(span)
            advance(int(decisions.stay.sum()))
            removed = survivors.judge(arrays.view(pairs["number"]), arrays.view(pairs["match"]))
            decisions.statuses[removed - span.start] = STATUS_OF["near"]
            decisions.matches[removed - span.start] = removed
            copies = np.flatnonzero(decisions.are_copies)
            decisions.matches[copies] = survivors.standing_for(decisions.matches[copies])
            counts += Recount.write(self.work, stem, span, decisions).counts
        return Recount(files=[file for counted in counts for file in counted.files], counts=counts)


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
