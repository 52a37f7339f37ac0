"""The phases that find exact copies, and then near ones among the rest."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.jobs.job import Phase
from pipeline.jobs.work import Range, Receipt, Work, WorkPhase
from pipeline.progress import advance
from pipeline.selection.census import STATUS_OF, Census, Fate, Verdicts, verdicts_of
from pipeline.selection.exchange import Exchange
from pipeline.selection.pairs import Keys, Pairing
from pipeline.selection.signatures import Signatures
from pipeline.selection.sources import Sources, Span
from pipeline.selection.survivors import Survivors
from pipeline.words import sketches

# The first document with a band's key may share only a page's template with the later ones.
_NEIGHBOURS = 2
_PAIRS_AT_A_TIME = 512
_HASHES_AT_A_TIME = 1 << 16
Recounting = Generator[Phase[Any], None, list[Census]]


class _Recount(Receipt, frozen=True, kw_only=True):
    """New censuses of consecutive groups."""

    censuses: list[Census]

    @classmethod
    def of(cls, censuses: list[Census]) -> "_Recount":
        return cls(files=[file for census in censuses for file in census.files], censuses=censuses)


@dataclass(frozen=True)
class Duplicates:
    """Only documents that `censuses` lets stay are compared."""

    work: Work
    sources: Sources
    signatures: Signatures
    censuses: list[Census]

    def remove(self, similarity: float | None) -> Recounting:
        """Without a similarity, only exact copies go."""
        censuses = yield from self._remove_exact()
        return (
            censuses if similarity is None else (yield from replace(self, censuses=censuses)._remove_near(similarity))
        )

    @property
    def _staying(self) -> int:
        return sum(census.documents[Fate.TRAIN] + census.documents[Fate.VALIDATION] for census in self.censuses)

    def _verdicts(self, span: Span) -> Verdicts:
        return verdicts_of(span, self.work, self.censuses)

    def _recount(self, span: Span, verdicts: Verdicts, stem: str) -> list[Census]:
        borders = arrays.offsets_of([group.rows for group in span.groups]).tolist()
        return [Census.write(self.work, stem, verdicts.rows(start, end)) for start, end in pairwise(borders)]

    def _remove_exact(self) -> Recounting:
        pairing = Pairing(self.work, self.sources)
        copies = yield from pairing.sharing_a_key("hashes", self._hashes, self._staying, 0, by="number")
        phase = WorkPhase(self.work, "removing copies", self.sources.spans, partial(self._mark, copies), _Recount)
        return [census for recount in (yield from phase.run()) for census in recount.censuses]

    def _hashes(self, span: Span) -> Iterator[Keys]:
        hashes = np.concatenate([Ragged.of(piece, "<u8").values for piece in self.signatures.read(span, "exact")])
        own = np.flatnonzero(self._verdicts(span).stay)
        yield Keys(span.start + own, hashes[0::2][own], hashes[1::2][own])

    def _mark(self, copies: Exchange, span: Span, stem: str) -> _Recount:
        verdicts = self._verdicts(span)
        for pairs in copies.read(span.number):
            places = arrays.view(pairs["number"]) - span.start
            verdicts.fates[places], verdicts.matches[places] = STATUS_OF["exact"], arrays.view(pairs["match"])
        return _Recount.of(self._recount(span, verdicts, stem))

    def _remove_near(self, similarity: float) -> Recounting:
        pairing, spans = Pairing(self.work, self.sources), self.sources.spans
        bands = partial(self._bands, sketches.band_size(similarity))
        pairs = yield from pairing.sharing_a_key(
            "bands", bands, self._staying * sketches.BANDS, _NEIGHBOURS, by="match"
        )
        pairs = yield from pairing.look_up("fetching sketches", pairs, self._sketches, {"sketch": pa.large_binary()})
        comparing = WorkPhase(self.work, "comparing", spans, partial(self._compare, pairs, similarity), Receipt)
        choose, task = partial(self._choose, (yield from comparing.run())), Range("all documents", self._staying)
        (recount,) = yield from WorkPhase(self.work, "removing near copies", [task], choose, _Recount).run()
        return recount.censuses

    def _bands(self, size: int, span: Span) -> Iterator[Keys]:
        stay, start = self._verdicts(span).stay, 0
        for piece in self.signatures.read(span, "near"):
            for chunk in Ragged.of(piece, "<u4").chunks(_HASHES_AT_A_TIME):
                own = np.flatnonzero(stay[start : start + len(chunk)])
                rows, keys = sketches.band_keys(chunk.take(own), size)
                yield Keys(span.start + start + own[rows], keys, keys)
                start += len(chunk)

    def _sketches(self, span: Span) -> pa.RecordBatch:
        return arrays.record_batch({"sketch": pa.concat_arrays(list(self.signatures.read(span, "near")))})

    def _compare(self, candidates: Exchange, similarity: float, span: Span, stem: str) -> Receipt:
        """Writes the pairs that reach the threshold."""
        own, found = self._sketches(span)["sketch"], [np.zeros((2, 0), np.int64)]
        for pairs in candidates.read(span.number):
            for start in range(0, len(pairs), _PAIRS_AT_A_TIME):
                some = pairs[start : start + _PAIRS_AT_A_TIME]
                ours = Ragged.of(arrays.take(own, arrays.view(some["number"]) - span.start), "<u4")
                reached = sketches.similarities(ours, Ragged.of(some["sketch"], "<u4")) >= similarity
                found.append(np.stack([arrays.view(some[name])[reached] for name in ("number", "match")]))
        numbers, matches = np.concatenate(found, axis=1)
        order = np.lexsort((matches, numbers))
        columns = {"number": arrays.numbers(numbers[order]), "match": arrays.numbers(matches[order])}
        return Receipt(files=[self.work.write(arrays.record_batch(columns), stem)])

    def _choose(self, similar: list[Receipt], task: Range, stem: str) -> _Recount:
        """One task, since a document's fate hangs on those before it. It reads only the similar pairs."""
        survivors, censuses = Survivors(self.sources.spans[-1].end), []
        for span, receipt in zip(self.sources.spans, similar, strict=True):
            pairs, verdicts = self.work.read_whole(receipt.files[0]), self._verdicts(span)
            advance(int(verdicts.stay.sum()))
            removed = survivors.judge(arrays.view(pairs["number"]), arrays.view(pairs["match"]))
            verdicts.fates[removed - span.start], verdicts.matches[removed - span.start] = STATUS_OF["near"], removed
            copies = np.flatnonzero(verdicts.are_copies)
            verdicts.matches[copies] = survivors.standing_for(verdicts.matches[copies])
            censuses += self._recount(span, verdicts, stem)
        return _Recount.of(censuses)
