"""How often the model will see each token."""

from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import TaskReceipt, Work, WorkPhase
from pipeline.output.columns import IDS
from pipeline.progress import advance
from pipeline.selection.select import Selection
from pipeline.selection.sources import DocumentRange
from pipeline.stats.sources import to_parquet
from pipeline.storage.parts import Part

_AT_A_TIME = 1 << 18


class Seen:
    """A count for each id."""

    def __init__(self, vocabulary_size: int) -> None:
        self.counts = np.zeros(vocabulary_size, np.int64)

    @classmethod
    def sum_of(cls, files: Iterable[Part], work: Work, vocabulary_size: int) -> "Seen":
        seen = cls(vocabulary_size)
        for file in files:
            seen.counts += arrays.view(work.read_whole(file)["count"])
        return seen

    def add(self, ids: Ints) -> None:
        for start in range(0, len(ids), _AT_A_TIME):
            np.add.at(self.counts, ids[start : start + _AT_A_TIME], 1)

    def write(self, work: Work, stem: str) -> Part:
        return work.write_numbers(stem, count=self.counts)

    def as_parquet(self) -> bytes:
        ids = np.flatnonzero(self.counts)
        return to_parquet({"id": arrays.numbers(ids), "count": arrays.numbers(self.counts[ids])})


def count_seen(selection: Selection) -> Generator[Phase[Any], None, Seen]:
    """For a job that does not read the tokens anyway."""
    phase = WorkPhase(selection.work, "counting", selection.sources.spans, partial(_count, selection), TaskReceipt)
    files = [receipt.files[0] for receipt in (yield from phase.run())]
    return Seen.sum_of(files, selection.work, selection.sources.vocabulary_size)


def _count(selection: Selection, span: DocumentRange, stem: str) -> TaskReceipt:
    seen = Seen(selection.sources.vocabulary_size)
    for group in span.groups:
        for taken in selection.read(group, ["row"]):
            if taken.split < selection.stages:
                seen.add(taken.documents.tokens[IDS])
        advance(group.rows)
    return TaskReceipt(files=[seen.write(selection.work, stem)])
