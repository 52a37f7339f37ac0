"""A selection: the status of each document, what each stage takes of each source, and the figures of that."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.config import MixConfig, SelectConfig
from pipeline.errors import plural
from pipeline.jobs.work import Work
from pipeline.output.columns import IDS
from pipeline.selection.documents import Documents
from pipeline.selection.filters import Filter
from pipeline.selection.filters.benchmarks import Index
from pipeline.selection.filters.quality import QualityFilter
from pipeline.selection.filters.where import WhereFilter
from pipeline.selection.mixing import Position, measure_of, sampling_keys
from pipeline.selection.signatures import Signatures
from pipeline.selection.sources import PartGroup, Sources
from pipeline.selection.split import position_keys
from pipeline.selection.statuses import STATUS_OF, FilterCounts, Status
from pipeline.stats.model import REASONS, Removed, RuleFigures, SelectFigures, SourceFigures, StageFigures
from pipeline.stats.sources import ratio
from pipeline.storage.parts import Part

TRAIN = "train"
_MOST_DOMAINS = 20


@dataclass(frozen=True)
class SelectedBatch:
    """Documents of one split. The `copy`-th of the `copies` of each, and their `positions` in their snapshot."""

    split: int
    documents: Documents
    positions: Ints
    copy: int
    copies: Ints


@dataclass(frozen=True, kw_only=True)
class Selection:
    """`ends` says for each source where each stage ends. Without `mix.stages` there is one.

    The splits are numbered: first the stages, and then what is held out of each source.
    `held_out` is the file by which the folder will remember that.
    """

    sources: Sources
    options: SelectConfig
    mix: MixConfig
    work: Work
    filters: dict[str, Filter]
    measures: Signatures
    counts: list[FilterCounts]
    unspaced: list[int]
    held_out: Part | None
    ends: list[list[Position]]

    @property
    def stages(self) -> int:
        return len(self.mix.stages) or 1

    @cached_property
    def splits(self) -> list[str]:
        sources = self.sources
        held_out = [f"validation_{source.name}" for source in sources.inputs] if sources.is_mix else ["validation"]
        trained = [f"{TRAIN}_{name}" for name in self.mix.stages] or [TRAIN]
        return trained + held_out if self.options.validation_fraction else trained

    @property
    def index(self) -> Index | None:
        return next((filter for filter in self.filters.values() if isinstance(filter, Index)), None)

    @property
    def quality(self) -> QualityFilter:
        return next(filter for filter in self.filters.values() if isinstance(filter, QualityFilter))

    @cached_property
    def _counts_by_source(self) -> list[list[FilterCounts]]:
        found: list[list[FilterCounts]] = [[] for _ in self.sources.inputs]
        for group, counted in zip(self.sources.groups, self.counts, strict=True):
            found[group.source].append(counted)
        return found

    def matches(self, reason: str, sources: Collection[int]) -> Counter[int]:
        found: Counter[int] = Counter()
        for source in sources:
            for counted in self._counts_by_source[source]:
                found.update(counted.matches.get(reason, {}))
        return found

    def too_long(self, source: int) -> Counter[int]:
        """The lengths of its rows that do not fit a pack's."""
        lengths = self.matches("length", [source])
        del lengths[0]
        return lengths

    def count(self, figure: str, source: int, status: int) -> int:
        return sum(getattr(counted, figure)[status] for counted in self._counts_by_source[source])

    def considered(self, source: int) -> int:
        return self.sources.inputs[source].snapshot.manifest.rows - self.count("documents", source, Status.NOT_INCLUDED)

    def why_empty(self, source: int) -> str:
        counts = {words: self.count("documents", source, STATUS_OF[reason]) for reason, words in REASONS.items()}
        counts["held out"] = self.count("documents", source, Status.VALIDATION)
        causes = "".join(f", {count:,} {words}" for words, count in counts.items() if count)
        return f"{self.sources.inputs[source].name} has {plural(self.considered(source), 'document')}{causes}"

    def in_split(self, figure: str, split: int) -> int:
        """Its `documents` or `tokens`."""
        if split >= self.stages:
            return self.count(figure, split - self.stages, Status.VALIDATION)
        return sum(self._taken(figure, source, range(split, split + 1)) for source in range(len(self.ends)))

    def _taken(self, figure: str, source: int, stages: range) -> int:
        positions = [Position(), *self.ends[source]]
        return int(getattr(positions[stages.stop], figure) - getattr(positions[stages.start], figure))

    def _removed(self, sources: Collection[int]) -> Removed:
        return Removed(**{r: sum(self.count("documents", n, STATUS_OF[r]) for n in sources) for r in STATUS_OF})

    def rules(self, sources: Collection[int]) -> list[RuleFigures]:
        """Every condition and quality rule, and the domains that leave out the most."""
        where = next(filter for filter in self.filters.values() if isinstance(filter, WhereFilter))
        counts = {reason: self.matches(reason, sources) for reason in ("where", "domain", "quality")}
        shown = {
            "where": list(range(len(where.conditions))),
            "domain": [number for number, _ in counts["domain"].most_common(_MOST_DOMAINS)],
            "quality": list(self.quality.in_force),
        }
        return [
            RuleFigures(reason, str(name), counts[reason][number])
            for reason, numbers in shown.items()
            if numbers
            for number, name in zip(numbers, self.filters[reason].describe(np.array(numbers)), strict=True)
        ]

    def _source_figures(self, stages: range) -> list[SourceFigures]:
        numbers = range(len(self.ends))
        measured = [self._taken(measure_of(self.mix), number, stages) for number in numbers]
        unspaced: Counter[int] = Counter()
        for group, count in zip(self.sources.groups, self.unspaced, strict=True):
            unspaced[group.source] += count
        return [
            SourceFigures(
                name=source.name,
                available_tokens=self.count("tokens", number, Status.TRAIN),
                tokens=self._taken("tokens", number, stages),
                trained_tokens=self._taken("trained", number, stages),
                documents=self._taken("documents", number, stages),
                epochs=ratio(self._taken("tokens", number, stages), self.count("tokens", number, Status.TRAIN)),
                share=ratio(measured[number], sum(measured)),
                validation_documents=self.count("documents", number, Status.VALIDATION),
                validation_tokens=self.count("tokens", number, Status.VALIDATION),
                removed=self._removed([number]),
                removed_tokens=sum(self.count("tokens", number, status) for status in STATUS_OF.values()),
                considered=self.considered(number),
                unspaced=unspaced[number],
            )
            for number, source in enumerate(self.sources.inputs)
        ]

    def figures(self) -> SelectFigures:
        numbers = range(len(self.ends))
        return SelectFigures(
            sources=self._source_figures(range(self.stages)),
            removed=self._removed(numbers),
            benchmarks=self.index.figures(self.matches("benchmark", numbers)) if self.index else [],
            rules=self.rules(numbers),
            stages=[
                StageFigures(name, self._source_figures(range(n, n + 1))) for n, name in enumerate(self.mix.stages)
            ],
        )

    def statuses(self, group: PartGroup) -> Ints:
        return self.counts[group.number].read(self.work).statuses

    def read(self, group: PartGroup, metadata: list[str]) -> Iterator[SelectedBatch]:
        """What is taken of a group, with the number of its source as `origin`, and these columns."""
        sources = self.sources
        statuses = self.statuses(group)
        for place, rows in sources.batches(group):
            documents = _documents(rows, sources, group.source, metadata).with_metadata(
                "origin", np.full(rows.num_rows, group.source, np.int16)
            )
            positions = np.arange(group.first + place.start, group.first + place.stop)
            keys = sampling_keys(sources.inputs[group.source], self.mix.seed, position_keys(rows))
            for stage, (start, end) in enumerate(pairwise([Position(), *self.ends[group.source]])):
                copies = (statuses[place] == Status.TRAIN) * (end.copies(keys) - start.copies(keys))
                for copy in range(int(copies.max(initial=0))):
                    own = np.flatnonzero(copies > copy)
                    yield SelectedBatch(stage, documents.take(own), positions[own], copy, copies[own])
            if len(own := np.flatnonzero(statuses[place] == Status.VALIDATION)):
                once = np.ones(len(own), np.int64)
                yield SelectedBatch(self.stages + group.source, documents.take(own), positions[own], 0, once)


def _documents(rows: pa.RecordBatch, sources: Sources, source: int, metadata: list[str]) -> Documents:
    ids = Ragged.of(rows[IDS])
    tokens = {IDS: ids.values.astype(sources.dtypes[IDS], copy=False)}
    for column in sources.columns:
        if column in sources.inputs[source].encoder.token_columns:
            tokens[column.name] = Ragged.of(rows[column.name]).values
        else:
            tokens[column.name] = np.full(len(ids.values), column.absent, column.dtype)
    lengths = sources.lengths(rows, sources.inputs[source])
    if lengths.sum() < len(ids.values):
        is_kept = arrays.ranks(ids.lengths) < np.repeat(lengths, ids.lengths)
        tokens = {name: values[is_kept] for name, values in tokens.items()}
    return Documents(tokens, arrays.offsets_of(lengths), rows.select(metadata))
