"""Decide each document's fate: left out and why, held out, or trained on."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError
from pipeline.jobs.pool import Report
from pipeline.jobs.work import Receipt, Work
from pipeline.selection.documents import IDS
from pipeline.selection.sources import PartGroup, Source, Sources
from pipeline.store.parts import PartWriter


class Fate(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    NOT_INCLUDED = 2
    LENGTH = 3
    BENCHMARK = 4
    EXACT = 5
    NEAR = 6


class Census(Receipt, frozen=True, kw_only=True):
    """The documents and tokens of each fate. The file has the fate and the length of each document."""

    documents: list[int]
    tokens: list[int]

    @classmethod
    def of_all(cls, group: PartGroup) -> "Census":
        """Where nothing is left out or held out, no task need look at the documents."""
        others = [0] * (len(Fate) - 1)
        return cls(documents=[group.rows, *others], tokens=[group.cost, *others])

    def read(self, work: Work) -> Iterator[tuple[Ints, Ints]]:
        for file in self.files:
            for batch in work.read(file):
                yield arrays.view(batch["fate"]), arrays.view(batch["length"])


def first_fates(rows: pa.RecordBatch, source: Source, options: SelectConfig) -> Ints:
    """What a document's own length and file decide."""
    lengths, fates = arrays.view(rows["length"]), np.full(rows.num_rows, Fate.TRAIN, np.uint8)
    fates[(lengths < (options.min_tokens or 0)) | (lengths > (options.max_tokens or 2**62))] = Fate.LENGTH
    fates[~source.includes(rows)] = Fate.NOT_INCLUDED
    return fates


@dataclass(frozen=True)
class CensusTaker:
    work: Work
    sources: Sources
    options: SelectConfig

    def __call__(self, group: PartGroup, stem: str, report: Report) -> Census:
        source, writer = self.sources.each[group.source], PartWriter(self.work.storage, stem, 2**62, "zstd")
        documents, tokens = np.zeros((2, len(Fate)), np.int64)
        for _, rows in self.sources.batches(group):
            fates, lengths = first_fates(rows, source, self.options), arrays.view(rows["length"])
            if self.options.validation_fraction:
                fates[self._held_out(rows, source, fates == Fate.TRAIN)] = Fate.VALIDATION
            writer.add(arrays.record_batch({"fate": arrays.numbers(fates), "length": rows["length"]}), 0)
            documents += np.bincount(fates, minlength=len(Fate))
            tokens += np.bincount(fates, lengths, len(Fate)).astype(np.int64)
            report(int(lengths.sum()), 0, 0)
        return Census(files=writer.finish(), documents=documents.tolist(), tokens=tokens.tolist())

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
