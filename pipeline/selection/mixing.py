"""Decide which documents each stage of a mix takes from each source, given the quotas of `quotas.py`.

Every document has a random but fixed *sampling key*. A source is gone through in the order of those keys, again and
again. So whatever has been taken of it so far is a `Position`: some complete passes, and then all documents whose keys
lie below a cut. A stage takes what lies between two positions, and so continues where the stage before it stopped.

For example, a source has four documents of 100 tokens, with the keys 12, 40, 71 and 95. A quota of 650 tokens is one
pass, and 250 tokens more. Two documents fit into those, so the position is "1 pass, cut at 71". The documents with the
keys 12 and 40 are taken twice, and the others once.

Finding a cut is like finding a median, among more documents than can be sorted in memory. It takes two phases:

1. Add up the tokens in each of 65,536 *bins*, by the keys' first 16 bits. That shows which bin the cut is in.
2. List the documents of that bin alone, sort them by key, and find the cut among them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints, in_groups
from pipeline.config import MixConfig
from pipeline.execution.work import Work
from pipeline.selection.documents import seeded_keys
from pipeline.selection.quotas import quotas
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.selection.statuses import FilterCounts, Status
from pipeline.storage.parts import Part

# What is counted of the documents that are taken. `trained` is the number of their tokens that have a loss.
FIGURES = ("documents", "tokens", "trained")
_BIN_BITS = 16
_BINS = 1 << _BIN_BITS
# Each task writes a whole histogram, so tasks are large and few.
_LEAST_TASK_DOCUMENTS = 1 << 22
_MOST_TASKS = 256


@dataclass(frozen=True)
class Position:
    """A point in a source: after so many complete `passes`, and after the documents whose keys are below `cut`.

    The other fields are the `FIGURES` of all that lies before that point.
    """

    passes: int = 0
    cut: int = 0
    documents: int = 0
    tokens: int = 0
    trained: int = 0

    def copies(self, keys: Ints) -> Ints:
        """Return how often the documents with these sampling keys have been taken up to here."""
        return self.passes + (keys < self.cut)


def measure_of(mix: MixConfig) -> str:
    """Return which of the `FIGURES` the weights and the budget count."""
    return "trained" if mix.by == "trained_tokens" else "tokens"


def sampling_keys(source: MixInput, seed: int, position_keys: Ints) -> Ints:
    """Return the documents' sampling keys, given the hashes of their files and rows.

    A purge or a new file changes no other document's file and row, so it hardly changes the sample. All rows of one
    conversation get the same key, and so are taken together.
    """
    return seeded_keys(xxhash.xxh3_64_intdigest(source.name.encode(), seed), position_keys)


@dataclass(frozen=True)
class _Groups:
    """A task: some groups of parts, all from one source."""

    groups: list[PartGroup]

    @property
    def name(self) -> str:
        return self.groups[0].name

    @property
    def cost(self) -> int:
        return sum(group.rows for group in self.groups)

    @property
    def source(self) -> int:
        return self.groups[0].source


@dataclass(frozen=True)
class PositionFinder:
    """Finds the position at which each stage ends. Arrays of figures have a row for each of the `FIGURES`."""

    work: Work
    sources: Sources
    counts: list[FilterCounts]
    mix: MixConfig

    def find(self, totals: list[list[int]]) -> list[list[Position]]:
        """Return, for each source, where each stage ends. `totals` has the figures of one pass over each source."""
        available = [total[self._measure] for total in totals]
        source_quotas = quotas(self.sources.inputs, available, self.mix)

        # What is left of a quota after its complete passes is its remainder. Only a remainder needs a cut.
        remainders: dict[int, set[int]] = {}
        for source, stage_quotas in enumerate(source_quotas):
            if needed := {quota % (available[source] or 1) for quota in stage_quotas} - {0}:
                remainders[source] = needed
        cuts = self._find_cuts(remainders)

        ends: list[list[Position]] = [[] for _ in totals]
        for source, stage_quotas in enumerate(source_quotas):
            for quota in stage_quotas:
                passes, remainder = divmod(quota, available[source] or 1)
                last_pass = cuts[source, remainder] if remainder else Position()
                figures = passes * np.array(totals[source]) + [getattr(last_pass, name) for name in FIGURES]
                ends[source].append(Position(passes, last_pass.cut, *figures.tolist()))
        return ends

    @property
    def _measure(self) -> int:
        """The row of the figure that quotas count."""
        return FIGURES.index(measure_of(self.mix))

    def _find_cuts(self, remainders: dict[int, set[int]]) -> dict[tuple[int, int], Position]:
        """Return, for each source and remainder, the last position in a first pass that does not exceed it."""
        tasks = [task for source in remainders for task in self._tasks_of(source)]

        histograms = self.work.map("mixing", tasks, self._write_histogram, Part)
        before_bin = {source: np.zeros((len(FIGURES), _BINS + 1), np.int64) for source in remainders}
        for task, file in zip(tasks, histograms, strict=True):
            before_bin[task.source][:, 1:] += np.cumsum(_stack(self.work.read_numbers(file)), axis=1)
        bins: dict[int, dict[int, int]] = {}
        for source, needed in remainders.items():
            bins[source] = {remainder: self._last_within(before_bin[source], remainder) for remainder in needed}

        listings = self.work.map("mixing exactly", tasks, partial(self._list_documents, bins), Part)
        cuts = {}
        for source in remainders:
            files = [file for task, file in zip(tasks, listings, strict=True) if task.source == source]
            listed = [self.work.read_numbers(file) for file in files]
            keys = np.concatenate([columns["key"] for columns in listed])
            figures = np.concatenate([_stack(columns) for columns in listed], axis=1)
            for remainder, bin in bins[source].items():
                is_in_bin = _bin_of(keys) == bin
                before = before_bin[source][:, bin]
                cuts[source, remainder] = self._cut_in_bin(keys[is_in_bin], figures[:, is_in_bin], before, remainder)
        return cuts

    def _cut_in_bin(self, keys: Ints, figures: Ints, before_bin: Ints, remainder: int) -> Position:
        order = np.argsort(keys)
        keys = keys[order]
        before_document = before_bin[:, None] + np.stack([arrays.offsets_of(row[order]) for row in figures])
        first_left_out = self._last_within(before_document, remainder)
        # The rows of a conversation share a key. If one does not fit, all are left out.
        first_left_out = int(np.searchsorted(keys, keys[first_left_out]))
        return Position(0, int(keys[first_left_out]), *before_document[:, first_left_out].tolist())

    def _last_within(self, running_totals: Ints, limit: int) -> int:
        """Return the last column of these running totals of figures that does not exceed the limit."""
        return int(np.searchsorted(running_totals[self._measure], limit, side="right")) - 1

    def _tasks_of(self, source: int) -> Iterator[_Groups]:
        groups = [group for group in self.sources.groups if group.source == source]
        size = max(_LEAST_TASK_DOCUMENTS, sum(group.rows for group in groups) // _MOST_TASKS)
        return map(_Groups, in_groups(groups, lambda group: group.rows, size))

    def _write_histogram(self, task: _Groups, prefix: str) -> Part:
        histogram = np.zeros((len(FIGURES), _BINS), np.int64)
        for keys, figures in self._training_documents(task):
            bins = _bin_of(keys)
            for sums, values in zip(histogram, figures, strict=True):
                np.add.at(sums, bins, values)
        return self.work.write_numbers(prefix, **dict(zip(FIGURES, histogram, strict=True)))

    def _list_documents(self, bins: dict[int, dict[int, int]], task: _Groups, prefix: str) -> Part:
        """Write the key and the figures of each document in the bins that hold a cut."""
        wanted_bins = list(bins[task.source].values())
        listed_keys = []
        listed_figures = []
        for keys, figures in self._training_documents(task):
            is_wanted = np.isin(_bin_of(keys), wanted_bins)
            listed_keys.append(keys[is_wanted])
            listed_figures.append(figures[:, is_wanted])
        columns = dict(zip(FIGURES, np.concatenate(listed_figures, axis=1), strict=True))
        return self.work.write_numbers(prefix, key=np.concatenate(listed_keys), **columns)

    def _training_documents(self, task: _Groups) -> Iterator[tuple[Ints, Ints]]:
        """Yield, a group at a time, the sampling keys and the figures of the documents that may be trained on."""
        source = self.sources.inputs[task.source]
        for group in task.groups:
            decisions = self.counts[group.number].read(self.work)
            indices = np.flatnonzero(decisions.statuses == Status.TRAIN)
            keys = sampling_keys(source, self.mix.seed, decisions.position_keys[indices])
            yield keys, np.stack([np.ones_like(indices), decisions.lengths[indices], decisions.trained[indices]])


def _bin_of(keys: Ints) -> Ints:
    return (keys >> np.uint64(64 - _BIN_BITS)).astype(np.int64)


def _stack(columns: dict[str, Ints]) -> Ints:
    return np.stack([columns[name] for name in FIGURES])
