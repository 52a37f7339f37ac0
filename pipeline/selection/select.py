"""A finished selection: which documents go into which split, how often, and the figures of that.

`spec.py` runs the steps that produce a `Selection`. `pack`, `export` and `select` then use it in two ways:

- The driver asks for counts and figures. Those come from the tasks' receipts, so no file is read.
- A task calls `read` for a group of parts, and gets the chosen documents with their tokens.

Splits are numbered: first the training stages, and then the validation split of each source. A mix with the stages
`stable` and `anneal` and the sources `web` and `code` has:

    0 train_stable    1 train_anneal    2 validation_web    3 validation_code

A source, here, is always its index in `Sources.inputs`.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.config import MixConfig, SelectConfig
from pipeline.errors import plural
from pipeline.execution.work import Work
from pipeline.output.columns import IDS
from pipeline.read.identity import position_keys
from pipeline.selection.documents import Documents
from pipeline.selection.figures import Removed, RuleFigures, SelectFigures, SourceFigures, StageFigures
from pipeline.selection.filters import REASONS
from pipeline.selection.filters.filter import Filter
from pipeline.selection.filters.length import OUT_OF_RANGE, LengthFilter
from pipeline.selection.mixing import Mixture, measure_of
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.selection.statuses import STATUS_OF, CountsByGroup, FilterCounts, Status
from pipeline.stats.sources import ratio
from pipeline.storage.parts import Part

TRAIN = "train"


@dataclass(frozen=True)
class SelectedBatch:
    """Some documents that go into one split.

    A mix may take a document three times. It is then in three batches, whose `copy` is 0, 1 and 2.
    """

    split: int
    documents: Documents
    # The index of each document among its source's.
    positions: Ints
    copy: int
    # How often the split has each document in all.
    copies: Ints


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The result of filtering, deduplicating, splitting and mixing."""

    sources: Sources
    options: SelectConfig
    mix: MixConfig
    work: Work
    # The filters that are switched on, after `prepare`, by the name of their reason.
    filters: dict[str, Filter]
    # The final counts of each original group of parts, which have those of its views.
    pooled: CountsByGroup
    # Of the documents that pass the filters: how many the hash split itself drew, and how many it did not.
    drawn: int
    undrawn: int
    # The file by which the folder will remember its validation documents.
    new_ledger: Part | None
    mixture: Mixture

    @cached_property
    def counts(self) -> list[FilterCounts]:
        """The final counts of each group of parts, as its own source sees it."""
        counts = {}
        for group in self.sources.original_groups:
            pooled = self.pooled[group.number]
            for view, own in zip(self.sources.views_of(group), pooled.views or [pooled], strict=True):
                counts[view.number] = own
        return [counts[group.number] for group in self.sources.groups]

    @property
    def stages(self) -> int:
        """The number of training splits. Without `mix.stages` there is one."""
        return len(self.mix.stages) or 1

    @cached_property
    def splits(self) -> list[str]:
        """The name of each split."""
        names = [f"{TRAIN}_{stage}" for stage in self.mix.stages] or [TRAIN]
        if not self.options.validation_fraction:
            return names
        if self.sources.is_mix:
            return names + [f"validation_{source.name}" for source in self.sources.inputs]
        return [*names, "validation"]

    # Reading the chosen documents

    def read(self, group: PartGroup, metadata: list[str]) -> Iterator[SelectedBatch]:
        """Yield what each split takes of a group.

        The documents' metadata has the columns named in `metadata`, and their source as `origin`.
        """
        source = self.sources.inputs[group.source]
        group_statuses = self.statuses(group)
        pooled = self.pooled[group.original]
        strata = list(pooled.by_stratum(self.sources.groups[group.original]))
        stratum_of_row = pooled.read(self.work).strata if pooled.views else np.zeros(group.rows, np.uint8)
        for batch, rows in self.sources.batches(group):
            statuses = group_statuses[batch]
            positions = np.arange(group.first + batch.start, group.first + batch.stop)
            documents = _to_documents(rows, source, self.sources, metadata)
            documents = documents.with_metadata("origin", np.full(len(rows), group.source, np.int16))

            # How often each stage has each row.
            copies_by_stage = np.zeros((self.stages, len(rows)), np.int64)
            keys = position_keys(rows)
            for index, stratum in enumerate(strata):
                members = np.flatnonzero((statuses == Status.TRAIN) & (stratum_of_row[batch] == index))
                for stage, copies in self.mixture.copies(group.source, stratum, keys[members]):
                    copies_by_stage[stage, members] = copies
            for stage, copies in enumerate(copies_by_stage):
                for copy in range(int(copies.max(initial=0))):
                    taken = np.flatnonzero(copies > copy)
                    yield SelectedBatch(stage, documents.take(taken), positions[taken], copy, copies[taken])

            validation = np.flatnonzero(statuses == Status.VALIDATION)
            if len(validation):
                split = self.stages + group.source
                once = np.ones(len(validation), np.int64)
                yield SelectedBatch(split, documents.take(validation), positions[validation], 0, once)

    def statuses(self, group: PartGroup) -> Ints:
        return self.counts[group.number].read(self.work).statuses

    # Counts. A `figure` is "documents", "tokens" or "trained", which are the tokens that have a loss.

    def count(self, figure: str, source: int, status: int) -> int:
        """Add up a figure over a source's documents of one status."""
        return sum(getattr(counts, figure)[status] for counts in self._counts_by_source[source])

    def in_split(self, figure: str, split: int) -> int:
        """Add up a figure over a split, with every repetition."""
        if split >= self.stages:
            return self.count(figure, split - self.stages, Status.VALIDATION)
        return sum(self._taken(figure, source, range(split, split + 1)) for source in self._all_sources)

    def considered(self, source: int) -> int:
        """Count a source's documents, except those outside its `include` patterns."""
        all_rows = self.sources.inputs[source].snapshot.manifest.rows
        return all_rows - self.count("documents", source, Status.NOT_INCLUDED)

    def too_long(self, source: int) -> Counter[int]:
        """Count a source's rows that do not fit a packed row, by their length."""
        lengths = self._matches(LengthFilter.reason.name, [source])
        del lengths[OUT_OF_RANGE]  # Those are left out by the `select.*` keys. Every other match is a length.
        return lengths

    def why_empty(self, source: int) -> str:
        """Say where a source's documents went, as in "web has 9 documents, 7 exact copies, 2 held out"."""
        counts = {reason.label: self.count("documents", source, STATUS_OF[reason.name]) for reason in REASONS}
        counts["held out"] = self.count("documents", source, Status.VALIDATION)
        causes = "".join(f", {count:,} {label}" for label, count in counts.items() if count)
        return f"{self.sources.inputs[source].name} has {plural(self.considered(source), 'document')}{causes}"

    # Figures

    def figures(self) -> SelectFigures:
        figures_of_filters: dict[str, Any] = {}
        for reason, each_filter in self.filters.items():
            figures_of_filters |= each_filter.figures(self._matches(reason, self._all_sources))
        stages = [
            StageFigures(name, self._source_figures(range(stage, stage + 1)))
            for stage, name in enumerate(self.mix.stages)
        ]
        return SelectFigures(
            sources=self._source_figures(range(self.stages)),
            removed=self._removed(self._all_sources),
            rules=self.rules(self._all_sources),
            stages=stages,
            **figures_of_filters,
        )

    def rules(self, sources: Collection[int]) -> list[RuleFigures]:
        """Return the table of rules: the matches that each filter lists, with what each left out of these sources."""
        rules = []
        for reason, each_filter in self.filters.items():
            counts = self._matches(reason, sources)
            listed = each_filter.listed_matches(counts)
            descriptions = each_filter.describe(np.array(listed)) if listed else []
            for match, description in zip(listed, descriptions, strict=True):
                rules.append(RuleFigures(reason, description or each_filter.reason.label, counts[match]))
        return rules

    def _source_figures(self, stages: range) -> list[SourceFigures]:
        """Return the figures of each source, with what these stages take of it."""
        # Shares are in the figure by which the mix is weighted.
        amounts = [self._taken(measure_of(self.mix), source, stages) for source in self._all_sources]
        portions = [portion for portion in self.mixture.portions if portion.stage in stages]

        figures = []
        for source in self._all_sources:
            available_tokens = self.count("tokens", source, Status.TRAIN)
            # Other views of the same output take of its documents too.
            by_all_views = sum(portion.count("tokens") for portion in portions if source in portion.stratum)
            figures.append(
                SourceFigures(
                    name=self.sources.inputs[source].name,
                    available_tokens=available_tokens,
                    tokens=self._taken("tokens", source, stages),
                    trained_tokens=self._taken("trained", source, stages),
                    documents=self._taken("documents", source, stages),
                    epochs=ratio(by_all_views, available_tokens),
                    share=ratio(amounts[source], sum(amounts)),
                    validation_documents=self.count("documents", source, Status.VALIDATION),
                    validation_tokens=self.count("tokens", source, Status.VALIDATION),
                    removed=self._removed([source]),
                    removed_tokens=sum(self.count("tokens", source, status) for status in STATUS_OF.values()),
                    considered=self.considered(source),
                    unspaced=sum(counts.unspaced for counts in self._counts_by_source[source]),
                )
            )
        return figures

    def _removed(self, sources: Collection[int]) -> Removed:
        counts = {}
        for reason, status in STATUS_OF.items():
            counts[reason] = sum(self.count("documents", source, status) for source in sources)
        return msgspec.convert(counts, Removed)

    def _matches(self, reason: str, sources: Collection[int]) -> Counter[int]:
        """Count the documents of these sources that one filter has left out, by their match."""
        total: Counter[int] = Counter()
        for source in sources:
            for counts in self._counts_by_source[source]:
                total.update(counts.matches.get(reason, {}))
        return total

    def _taken(self, figure: str, source: int, stages: range) -> int:
        """Add up a figure over what some consecutive stages take of a source."""
        portions = self.mixture.portions
        return sum(
            portion.count(figure) for portion in portions if portion.source == source and portion.stage in stages
        )

    @property
    def _all_sources(self) -> range:
        return range(len(self.sources.inputs))

    @cached_property
    def _counts_by_source(self) -> list[list[FilterCounts]]:
        by_source: list[list[FilterCounts]] = [[] for _ in self._all_sources]
        for group, counts in zip(self.sources.groups, self.counts, strict=True):
            by_source[group.source].append(counts)
        return by_source


def _to_documents(rows: pa.RecordBatch, source: MixInput, sources: Sources, metadata: list[str]) -> Documents:
    """Convert stored rows to the form that all sources share, and cut them as `pack.too_long` says."""
    ids = Ragged.of(rows[IDS])
    tokens = {IDS: ids.values.astype(sources.dtypes[IDS], copy=False)}
    for column in sources.token_columns:
        if column in source.reader.token_columns:
            tokens[column.name] = Ragged.of(rows[column.name]).values
        else:
            # For example, text that is mixed with conversations gets a loss mask of ones.
            tokens[column.name] = np.full(len(ids.values), column.absent, column.dtype)
    lengths = sources.taken_lengths(rows, source)
    if lengths.sum() < len(ids.values):
        is_kept = arrays.ranks(ids.lengths) < np.repeat(lengths, ids.lengths)
        tokens = {name: values[is_kept] for name, values in tokens.items()}
    return Documents(tokens, arrays.offsets_of(lengths), rows.select(metadata))
