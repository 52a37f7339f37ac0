"""Decide each document's fate: left out and why, held out, or trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError
from pipeline.jobs.pool import Report
from pipeline.jobs.work import Receipt, Work
from pipeline.selection.benchmarks import Index
from pipeline.selection.sources import PartGroup, Source, Sources, Span
from pipeline.store.parts import IDS
from pipeline.words.phrases import NONE


class Fate(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    NOT_INCLUDED = 2
    LENGTH = 3
    BENCHMARK = 4
    EXACT = 5
    NEAR = 6


REASONS = {fate: fate.name.lower() for fate in Fate if fate >= Fate.LENGTH}


@dataclass(frozen=True)
class Verdicts:
    """A value for each of some documents. A match is the number of the copy that stayed, or of a benchmark's item."""

    fates: Ints
    lengths: Ints
    matches: Ints

    @property
    def stay(self) -> Mask:
        return self.fates <= Fate.VALIDATION

    def rows(self, start: int, end: int) -> "Verdicts":
        return Verdicts(self.fates[start:end], self.lengths[start:end], self.matches[start:end])

    @classmethod
    def joined(cls, pieces: Sequence["Verdicts"]) -> "Verdicts":
        return cls(*(np.concatenate([getattr(piece, name) for piece in pieces]) for name in _COLUMNS))


_COLUMNS = [column.name for column in fields(Verdicts)]


class Census(Receipt, frozen=True, kw_only=True):
    """A group's documents and tokens of each fate, and its documents that leak each benchmark file."""

    documents: list[int]
    tokens: list[int]
    leaks: list[int]

    @classmethod
    def of_all(cls, group: PartGroup) -> "Census":
        """Where nothing is left out or held out, no task need look at the documents."""
        others = [0] * (len(Fate) - 1)
        return cls(documents=[group.rows, *others], tokens=[group.cost, *others], leaks=[])

    @classmethod
    def write(cls, work: Work, stem: str, verdicts: Verdicts, leaks: list[int]) -> "Census":
        rows = arrays.record_batch({name: arrays.numbers(getattr(verdicts, name)) for name in _COLUMNS})
        return cls(
            files=[work.write(rows, stem)],
            documents=np.bincount(verdicts.fates, minlength=len(Fate)).tolist(),
            tokens=np.bincount(verdicts.fates, verdicts.lengths, len(Fate)).astype(np.int64).tolist(),
            leaks=leaks,
        )

    def read(self, work: Work) -> Verdicts:
        if not self.files:
            count = sum(self.documents)
            return Verdicts(np.zeros(count, np.uint8), np.zeros(count, np.int64), np.full(count, NONE))
        rows = work.read_whole(self.files[0])
        return Verdicts(*(arrays.view(rows[name]) for name in _COLUMNS))


def verdicts_of(span: Span, work: Work, censuses: list[Census]) -> Verdicts:
    """A copy, which may be changed."""
    return Verdicts.joined([censuses[group.number].read(work) for group in span.groups])


@dataclass(frozen=True)
class CensusTaker:
    """Decides all that a document's own content does."""

    work: Work
    sources: Sources
    options: SelectConfig
    benchmarks: Index | None

    def __call__(self, group: PartGroup, stem: str, report: Report) -> Census:
        pieces = []
        for _, rows in self.sources.batches(group):
            pieces.append(self._judge(rows, self.sources.each[group.source]))
            report(int(pieces[-1].lengths.sum()), 0, 0)
        verdicts = Verdicts.joined(pieces)
        leaks = self.benchmarks.count_by_file(verdicts.matches[verdicts.matches != NONE]) if self.benchmarks else []
        return Census.write(self.work, stem, verdicts, leaks)

    def _judge(self, rows: pa.RecordBatch, source: Source) -> Verdicts:
        options, lengths = self.options, arrays.view(rows["length"]).copy()
        fates, matches = np.full(rows.num_rows, Fate.TRAIN, np.uint8), np.full(rows.num_rows, NONE)
        fates[(lengths < (options.min_tokens or 0)) | (lengths > (options.max_tokens or 2**62))] = Fate.LENGTH
        fates[~source.includes(rows)] = Fate.NOT_INCLUDED
        if self.benchmarks and len(left := np.flatnonzero(fates == Fate.TRAIN)):
            chunks = source.word_reader.of_ids(Ragged.of(rows[IDS]).take(left))
            matches[left] = np.concatenate([self.benchmarks.phrases.search(words) for words in chunks])
            fates[matches != NONE] = Fate.BENCHMARK
        if options.validation_fraction:
            fates[self._held_out(rows, source, fates == Fate.TRAIN)] = Fate.VALIDATION
        return Verdicts(fates, lengths, matches)

    def _held_out(self, rows: pa.RecordBatch, source: Source, candidates: Mask) -> Mask:
        """One value decides, so a refresh moves no document, and equal values stay together."""
        by = self.options.split_by
        if by == "ids":
            ids = Ragged.of(rows[IDS])
            values = Ragged(ids.values.astype(self.sources.dtypes[IDS], copy=False), ids.offsets).as_binary()
        else:
            values = rows[by].view(pa.binary())
            if values.null_count:
                blank = np.flatnonzero(candidates & (arrays.view(values.is_null().cast(pa.uint8())) > 0))
                if len(blank):
                    place = f"row {rows['row'][int(blank[0])]} of {rows['source'][int(blank[0])]}"
                    raise ConfigError(
                        f"select.split_by={by}, and {place} in {source.snapshot.storage.root} has no {by}.",
                        "Choose a column that every document has. An id is read from corpus.id_field.",
                    )
                values = Ragged.of(values).as_binary()
        threshold = int((self.options.validation_fraction or 0) * 2**64)
        return candidates & (arrays.row_hashes(values, self.options.split_seed or 0) < threshold)
