"""The filters, which leave a document out for what it is itself. To add one, write its class and list it here."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import SelectConfig
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import Work
from pipeline.selection.benchmarks import Benchmarks
from pipeline.selection.sources import MixInput, Sources
from pipeline.selection.too_long import RowLimit
from pipeline.words.phrases import NONE


class Filter(Protocol):
    reason: ClassVar[str]

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        """For each of the candidates among the rows, the number of what it fails on, or NONE if it passes."""

    def describe(self, matches: Ints) -> list[str | None]:
        """Those numbers in words."""


@dataclass(frozen=True)
class LengthFilter:
    """A match is 0, or the length of a conversation's row that does not fit a pack's."""

    reason: ClassVar[str] = "length"
    least: int
    most: int
    limit: RowLimit | None

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        longest = source.longest(rows)
        matches = np.where((longest < self.least) | (longest > self.most), 0, NONE)
        if self.limit and not source.encoder.may_cut:
            is_long = self.limit.kept(rows) == 0 if self.limit.cuts else longest > self.limit.length
            matches = np.where(is_long & (matches == NONE), arrays.view(rows["length"]), matches)
        return matches[candidates]

    def describe(self, matches: Ints) -> list[str | None]:
        return [
            f"{length} tokens, in a conversation too long for pack.length" if length else None for length in matches
        ]


def make_filters(
    work: Work, sources: Sources, options: SelectConfig, benchmarks: Benchmarks | None
) -> Generator[Phase[Any], None, list[Filter]]:
    """The phases that prepare the filters, and then the filters in the order in which they apply."""
    filters: list[Filter] = [LengthFilter(options.min_tokens or 0, options.max_tokens or 2**62, sources.limit)]
    if benchmarks:
        filters.append((yield from benchmarks.index(work, sources.inputs[0])))
    return filters
