"""Count how often the model will see each token id in training. Held-out documents do not count; repeats do.

A pack and an export count while they write their files. `select` writes no tokens, so it has a phase for this.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.execution.work import Work
from pipeline.output.columns import IDS
from pipeline.progress import advance
from pipeline.selection.select import Selection
from pipeline.selection.sources import DocumentRange
from pipeline.stats.sources import to_parquet
from pipeline.storage.parts import Part

# NumPy widens the ids that it counts to 8 bytes each, so they are counted in chunks.
_IDS_AT_A_TIME = 1 << 18


class Seen:
    """A count for each id of the vocabulary. Each task writes its counts to a file, and the driver adds those up."""

    def __init__(self, vocabulary_size: int) -> None:
        self.counts = np.zeros(vocabulary_size, np.int64)

    @classmethod
    def sum_of(cls, files: Iterable[Part], work: Work, vocabulary_size: int) -> "Seen":
        seen = cls(vocabulary_size)
        for file in files:
            seen.counts += work.read_numbers(file)["count"]
        return seen

    def add(self, ids: Ints) -> None:
        for start in range(0, len(ids), _IDS_AT_A_TIME):
            np.add.at(self.counts, ids[start : start + _IDS_AT_A_TIME], 1)

    def write(self, work: Work, prefix: str) -> Part:
        return work.write_numbers(prefix, count=self.counts)

    def as_parquet(self) -> bytes:
        """Return the table that users get, with a row for each id that occurs."""
        ids = np.flatnonzero(self.counts)
        return to_parquet({"id": arrays.numbers(ids), "count": arrays.numbers(self.counts[ids])})


def count_seen(selection: Selection) -> Seen:
    """Read all selected documents just to count their tokens."""
    files = selection.work.map("counting", selection.sources.spans, partial(_count_span, selection), Part)
    return Seen.sum_of(files, selection.work, selection.sources.vocabulary_size)


def _count_span(selection: Selection, span: DocumentRange, prefix: str) -> Part:
    seen = Seen(selection.sources.vocabulary_size)
    for group in span.groups:
        for batch in selection.read(group, ["row"]):
            is_training_split = batch.split < selection.stages
            if is_training_split:
                seen.add(batch.documents.tokens[IDS])
        advance(group.rows)
    return seen.write(selection.work, prefix)
