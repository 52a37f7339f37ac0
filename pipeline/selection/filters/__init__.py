"""The filters, which leave a document out for what it is itself. To add one, write its class and list it here."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import SelectConfig
from pipeline.jobs.work import Work
from pipeline.selection.filters.benchmarks import Benchmarks
from pipeline.selection.filters.domains import DomainList
from pipeline.selection.filters.quality import QualityFilter
from pipeline.selection.filters.where import WhereFilter
from pipeline.selection.signatures import Signatures, sign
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


@dataclass(frozen=True)
class Filters:
    """All that can be checked of the filters' keys is checked when this is made, and so before any work."""

    sources: Sources
    length: LengthFilter
    where: WhereFilter
    domains: DomainList | None
    quality: QualityFilter
    benchmarks: Benchmarks | None

    @classmethod
    def of(cls, sources: Sources, options: SelectConfig) -> "Filters":
        return cls(
            sources,
            LengthFilter(options.min_tokens or 0, options.max_tokens or 2**62, sources.limit),
            WhereFilter.of(sources, options),
            DomainList.of(sources, options) if options.blocked_domains is not None else None,
            QualityFilter.of(sources, options),
            Benchmarks.of(options) if options.benchmarks else None,
        )

    def prepare(self, work: Work) -> tuple[list[Filter], Signatures]:
        """The phases that they need. Then the filters in the order in which they apply, and the quality measures."""
        filters: list[Filter] = [self.length, self.where]
        if self.domains:
            filters.append(self.domains.index(work))
        filters.append(self.quality)
        if self.benchmarks:
            filters.append(self.benchmarks.index(work, self.sources.inputs[0]))
        measures = Signatures({})
        if self.quality.thresholds:
            measures = sign(work, self.sources, ["quality"], "measuring", self.quality.thresholds)
        return filters, measures
