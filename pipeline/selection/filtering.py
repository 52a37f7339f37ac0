"""The first phase of a selection, which gives each document a status from its own content.

A task takes one group of parts. It applies the `include` patterns, the filters and the hash split, and writes the
group's `Decisions`. It also writes what later phases need of the rows, so that those need not read the parts again.

Several sources may be views of the same group (see `sources.py`). One task then decides for all of them, and also
writes *pooled* decisions, in which a document stays if any view has it. Dedup, the validation split and the mix work on
those, and so meet each document once:

    document    web      best     pooled   stratum
    0           train    where    train    (web)
    1           train    train    train    (web, best)
    2           length   length   length

A document's *stratum* is the set of sources that have it. The mix needs that to count its passes (see `strata.py`).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import SelectConfig
from pipeline.execution.work import Work
from pipeline.progress import advance
from pipeline.read.identity import holdout_keys, position_keys
from pipeline.selection.filters import FILTERS_OF_A_SOURCE
from pipeline.selection.filters.filter import NO_MATCH, Filter
from pipeline.selection.holdout_ledger import sorted_keys
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.selection.split import HashSplit
from pipeline.selection.statuses import STATUS_OF, Decisions, FilterCounts, Status
from pipeline.selection.strata import Stratum

# In place of a match: the filter has not seen this row yet.
_UNJUDGED = NO_MATCH - 1


@dataclass(frozen=True)
class Filtering:
    """What the tasks of the phase have in common. `run` is the task."""

    work: Work
    sources: Sources
    options: SelectConfig
    filters: list[Filter]
    # A document goes to validation if any of these draws it.
    splits: list[HashSplit]
    # Whether `held_out.py` will need the documents' keys, and whether a mix will sample the documents.
    holds_out: bool
    is_mixed: bool

    def run(self, group: PartGroup, prefix: str) -> FilterCounts:
        """Decide on an original group, for each of its views."""
        task = _GroupTask(self, group, prefix)
        views = self.sources.views_of(group)
        decisions, counts = task.decide(group)
        if len(views) == 1:
            return task.add_files(counts, decisions)

        view_counts = [counts]
        # At first, all rows are in the stratum of no source. The original is then added like any other view.
        pooled, strata = _add_view(pooled=decisions, strata=[()], view=decisions, source=group.source)
        for view in views[1:]:
            decisions, counts = task.decide(view)
            view_counts.append(counts)
            pooled, strata = _add_view(pooled, strata, decisions, view.source)
        counts = FilterCounts.write(self.work, prefix, pooled, strata)
        return task.add_files(msgspec.structs.replace(counts, views=view_counts), pooled)


def _add_view(
    pooled: Decisions, strata: list[Stratum], view: Decisions, source: int
) -> tuple[Decisions, list[Stratum]]:
    """Add one source's decisions to the pooled ones. That divides each stratum into the part it has and the rest."""
    # Stratum s has the halves 2s + 1, with the rows that the view has, and 2s. Only halves with rows become strata.
    halves, index_of_row = np.unique(2 * pooled.strata.astype(np.int64) + view.stay, return_inverse=True)
    divided = []
    for half in halves.tolist():
        index, is_in_view = divmod(half, 2)
        divided.append((*strata[index], source) if is_in_view else strata[index])
    statuses = np.where(view.stay, view.statuses, pooled.statuses)
    matches = np.where(view.stay, NO_MATCH, pooled.matches)
    return replace(pooled, statuses=statuses, matches=matches, strata=index_of_row.astype(np.int32)), divided


class _GroupTask:
    """The work on one original group, which goes through its rows once for each view."""

    def __init__(self, phase: Filtering, group: PartGroup, prefix: str) -> None:
        self._phase = phase
        self._group = group
        self._prefix = prefix
        # For each filter that is the same for all sources, its match of each row. So no row is judged twice.
        self._known_matches = {
            each_filter.reason.name: np.full(group.rows, _UNJUDGED)
            for each_filter in phase.filters
            if not isinstance(each_filter, FILTERS_OF_A_SOURCE)
        }
        self._keys_writer = phase.work.writer(prefix)
        self._content_keys: list[Ints] = []
        self._values_writer = phase.work.writer(prefix)

    def decide(self, view: PartGroup) -> tuple[Decisions, FilterCounts]:
        """Return the decisions of one view, and write them."""
        phase = self._phase
        source = phase.sources.inputs[view.source]
        batches: Iterator[pa.RecordBatch] = (rows for _, rows in phase.sources.batches(view))
        for each_filter in phase.filters:
            batches = each_filter.add_columns(view, batches)

        decided = []
        unspaced = 0
        start = 0
        for rows in batches:
            decisions = self._decide_batch(rows, start, source)
            decided.append(decisions)
            is_included = decisions.statuses != Status.NOT_INCLUDED
            unspaced += sum(each_filter.count_unspaced(rows, is_included) for each_filter in phase.filters)
            if view.is_original:
                self._keep_for_later_phases(rows, source)
                advance(int(decisions.lengths.sum()))
            start += len(rows)
        decisions = Decisions.joined(decided).by_document()
        counts = FilterCounts.write(phase.work, self._prefix, decisions)
        return decisions, msgspec.structs.replace(counts, unspaced=unspaced)

    def add_files(self, counts: FilterCounts, decisions: Decisions) -> FilterCounts:
        """Finish the files for later phases, and return the counts with those."""
        if self._phase.options.ranks_copies:
            (values_file,) = self._values_writer.finish()
            counts = msgspec.structs.replace(counts, values=values_file)
        if self._phase.holds_out:
            (keys_file,) = self._keys_writer.finish()
            drawn = sorted_keys([np.concatenate(self._content_keys)[decisions.statuses == Status.VALIDATION]])
            drawn_file = self._phase.work.write_numbers(self._prefix, key=drawn)
            counts = msgspec.structs.replace(counts, keys=keys_file, drawn_contents=drawn_file)
        return counts

    def _decide_batch(self, rows: pa.RecordBatch, start: int, source: MixInput) -> Decisions:
        """Return the decisions for a batch that begins at row `start` of the group."""
        phase = self._phase
        statuses = np.where(source.includes(rows), Status.TRAIN, Status.NOT_INCLUDED).astype(np.uint8)
        matches = np.full(len(rows), NO_MATCH)
        for each_filter in phase.filters:
            candidates = np.flatnonzero(statuses == Status.TRAIN)
            matches[candidates] = self._find(each_filter, rows, start, source, candidates)
            failing = candidates[matches[candidates] != NO_MATCH]
            statuses[failing] = STATUS_OF[each_filter.reason.name]
        for split in phase.splits:
            statuses[split.draws(rows, source, statuses == Status.TRAIN)] = Status.VALIDATION

        # These may be views of the batch. Copy them, or they would keep all its tokens in memory.
        lengths = phase.sources.taken_lengths(rows, source).copy()
        dedup_groups = source.dedup_groups(rows, phase.options.dedup_by).copy()
        zeros = np.zeros(len(rows), np.uint8)
        return Decisions(
            statuses=statuses,
            matches=matches,
            lengths=lengths,
            trained=source.reader.trained_tokens(rows, lengths),
            cut=arrays.view(rows["length"]) - lengths,
            is_continuation=source.reader.is_continuation(rows).view(np.uint8),
            dedup_groups=dedup_groups,
            position_keys=position_keys(rows) if phase.is_mixed else zeros,
            strata=zeros,
        )

    def _find(self, each_filter: Filter, rows: pa.RecordBatch, start: int, source: MixInput, candidates: Ints) -> Ints:
        """Return a filter's match for each candidate. It is not asked again about a row of an earlier view."""
        known = self._known_matches.get(each_filter.reason.name)
        # The slice shares its memory with `known`, so what is written to it below is remembered for the next view.
        matches = np.full(len(rows), _UNJUDGED) if known is None else known[start : start + len(rows)]
        unjudged = candidates[matches[candidates] == _UNJUDGED]
        if len(unjudged):
            matches[unjudged] = each_filter.find(rows, source, unjudged)
        return matches[candidates]

    def _keep_for_later_phases(self, rows: pa.RecordBatch, source: MixInput) -> None:
        options = self._phase.options
        if options.keep_best and options.ranks_copies:
            self._values_writer.add(arrays.record_batch({"value": source.cells(rows, options.keep_best)}))
        if self._phase.holds_out:
            reader = source.reader
            keys = holdout_keys(rows, reader.contents(rows), source.name, by_position=reader.has_unstable_ids)
            self._keys_writer.add(keys)
            self._content_keys.append(arrays.view(keys["content"]))
