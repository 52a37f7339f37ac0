"""Find the document at which a queue of a mix has given so many tokens.

Every document has a random but fixed *sampling key*, and a queue (see `strata.py`) goes through its documents in the
order of those keys. So whatever it has given is a `Position`: some complete passes, and then all documents whose keys
lie below a *cut*.

For example, a queue has four documents of 100 tokens, with the keys 12, 40, 71 and 95. 650 tokens are one pass, and 250
tokens more. Two documents fit into those, so the position is "1 pass, cut at 71". The documents with the keys 12 and 40
have been taken twice, and the others once.

Finding a cut is like finding a median, among more documents than can be sorted in memory. It takes two phases:

1. Add up the tokens in each of 65,536 *bins*, by the keys' first 16 bits. That shows which bin the cut is in.
2. List the documents of that bin alone, sort them by key, and find the cut among them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, in_groups
from pipeline.execution.work import TaskReceipt, Work
from pipeline.selection.documents import seeded_keys
from pipeline.selection.sources import PartGroup, Sources
from pipeline.selection.statuses import FIGURES, CountsByGroup, Status
from pipeline.selection.strata import Stratum
from pipeline.storage.parts import Part

_BIN_BITS = 16
_BINS = 1 << _BIN_BITS
# Each task writes whole histograms, so tasks are large and few.
_LEAST_TASK_DOCUMENTS = 1 << 22
_MOST_TASKS = 256


@dataclass(frozen=True)
class Position:
    """A point in a stratum: after so many complete `passes`, and after the documents whose keys are below `cut`.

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


class Point(NamedTuple):
    """A point in the queue of these strata: after so many tokens, counted through all passes."""

    strata: tuple[Stratum, ...]
    tokens: int


class _Cut(NamedTuple):
    """A sampling key, and for each stratum of a queue the figures of the documents below it."""

    key: int
    figures: dict[Stratum, Ints]


class CutFinder:
    """Turns points into positions. An array of figures has a row for each of the `FIGURES`.

    `totals` has the figures of one pass over each stratum, and `measure` is the index of the figure that points count.
    """

    def __init__(self, documents: "SampledDocuments", totals: dict[Stratum, Ints], measure: int) -> None:
        self._documents = documents
        self._totals = totals
        self._measure = measure
        # For each stratum, the figures of all bins before each bin.
        self._before_bin: dict[Stratum, Ints] = {}
        self._cuts: dict[Point, _Cut] = {}
        self._searches = 0

    def search(self, points: Iterable[Point]) -> None:
        """Run the phases that `position` needs for these points. A point at the end of a pass needs none."""
        in_first_pass = {self._split_off_passes(point)[1] for point in points}
        unknown = sorted(point for point in in_first_pass if point.tokens and point not in self._cuts)
        if not unknown:
            return
        self._searches += 1
        title = "mixing" if self._searches == 1 else f"mixing {self._searches}"

        uncounted = {stratum for point in unknown for stratum in point.strata} - self._before_bin.keys()
        if uncounted:
            self._before_bin |= self._documents.running_totals(title, uncounted)

        bin_of_point = {}
        wanted_bins: dict[Stratum, list[int]] = defaultdict(list)
        for point in unknown:
            running_total = np.sum([self._before_bin[stratum][self._measure] for stratum in point.strata], axis=0)
            bin_of_point[point] = _last_within(running_total, point.tokens)
            for stratum in point.strata:
                wanted_bins[stratum].append(bin_of_point[point])

        listed = self._documents.in_bins(f"{title} exactly", dict(wanted_bins))
        for point, bin in bin_of_point.items():
            self._cuts[point] = self._cut_in_bin(point, bin, listed)

    def position(self, point: Point, stratum: Stratum) -> Position:
        """Return where one of the point's strata stands there. `search` must have been given the point."""
        passes, rest = self._split_off_passes(point)
        figures = passes * self._totals[stratum]
        if not rest.tokens:
            return Position(passes, 0, *figures.tolist())
        cut = self._cuts[rest]
        return Position(passes, cut.key, *(figures + cut.figures[stratum]).tolist())

    def _split_off_passes(self, point: Point) -> tuple[int, Point]:
        """Return the complete passes before a point, and the same point in the first pass."""
        size = sum(int(self._totals[stratum][self._measure]) for stratum in point.strata)
        passes, rest = divmod(point.tokens, size)
        return passes, Point(point.strata, rest)

    def _cut_in_bin(self, point: Point, bin: int, listed: dict[Stratum, "_Listing"]) -> _Cut:
        """Return the last cut that does not exceed the point."""
        in_bin = {stratum: listed[stratum].in_bins([bin]) for stratum in point.strata}
        before_bin = {stratum: self._before_bin[stratum][:, bin] for stratum in point.strata}
        together = _Listing.joined(list(in_bin.values()))
        order = np.argsort(together.keys)
        room = point.tokens - sum(int(figures[self._measure]) for figures in before_bin.values())
        first_left_out = _last_within(arrays.offsets_of(together.figures[self._measure][order]), room)
        # The rows of a conversation share a key. So if one does not fit, all are left out.
        key = together.keys[order[first_left_out]]
        below = {stratum: listing.figures[:, listing.keys < key].sum(axis=1) for stratum, listing in in_bin.items()}
        return _Cut(int(key), {stratum: before_bin[stratum] + below[stratum] for stratum in point.strata})


def _last_within(running_total: Ints, limit: int) -> int:
    """Return the index of the last entry of a running total that does not exceed the limit."""
    return int(np.searchsorted(running_total, limit, side="right")) - 1


class _Listing(NamedTuple):
    """The sampling keys and the figures of some documents."""

    keys: Ints
    figures: Ints

    @classmethod
    def joined(cls, pieces: list["_Listing"]) -> "_Listing":
        keys, figures = zip(*pieces, strict=True)
        return cls(np.concatenate(keys), np.concatenate(figures, axis=1))

    @property
    def bins(self) -> Ints:
        return (self.keys >> np.uint64(64 - _BIN_BITS)).astype(np.int64)

    def in_bins(self, bins: list[int]) -> "_Listing":
        is_wanted = np.isin(self.bins, bins)
        return _Listing(self.keys[is_wanted], self.figures[:, is_wanted])


@dataclass(frozen=True)
class _Groups:
    """A task: some original groups of parts, all from one source."""

    groups: list[PartGroup]

    @property
    def name(self) -> str:
        return self.groups[0].name

    @property
    def cost(self) -> int:
        return sum(group.rows for group in self.groups)


class _StrataFiles(TaskReceipt, frozen=True, kw_only=True):
    """A task's file for each stratum that it has met."""

    strata: list[Stratum]
    files: list[Part]


@dataclass(frozen=True)
class SampledDocuments:
    """The documents that may be trained on, and the two phases that go through them."""

    work: Work
    sources: Sources
    pooled: CountsByGroup
    # The seed of each stratum's sampling keys.
    seeds: dict[Stratum, int]

    def running_totals(self, title: str, strata: set[Stratum]) -> dict[Stratum, Ints]:
        """Return, for each stratum, the figures of all bins before each bin."""
        totals = {stratum: _no_figures(_BINS + 1) for stratum in strata}
        write = partial(self._write_histograms, strata)
        for stratum, columns in self._read(self.work.map(title, self._tasks(strata), write, _StrataFiles)):
            totals[stratum][:, 1:] += np.cumsum(_stack(columns), axis=1)
        return totals

    def in_bins(self, title: str, bins: dict[Stratum, list[int]]) -> dict[Stratum, _Listing]:
        """Return each stratum's documents in some of its bins."""
        pieces: dict[Stratum, list[_Listing]] = defaultdict(list)
        write = partial(self._write_listings, bins)
        for stratum, columns in self._read(self.work.map(title, self._tasks(bins), write, _StrataFiles)):
            pieces[stratum].append(_Listing(columns["key"], _stack(columns)))
        return {stratum: _Listing.joined(pieces[stratum]) for stratum in bins}

    def _tasks(self, strata: Collection[Stratum]) -> list[_Groups]:
        groups_of_source: dict[int, list[PartGroup]] = defaultdict(list)
        for group in self.sources.original_groups:
            if any(stratum in strata for stratum in self.pooled[group.number].by_stratum(group)):
                groups_of_source[group.source].append(group)
        tasks: list[_Groups] = []
        for groups in groups_of_source.values():
            size = max(_LEAST_TASK_DOCUMENTS, sum(group.rows for group in groups) // _MOST_TASKS)
            tasks += map(_Groups, in_groups(groups, lambda group: group.rows, size))
        return tasks

    def _write_histograms(self, strata: set[Stratum], task: _Groups, prefix: str) -> _StrataFiles:
        histograms: dict[Stratum, Ints] = defaultdict(partial(_no_figures, _BINS))
        for stratum, documents in self._documents(task, strata):
            bins = documents.bins
            for sums, values in zip(histograms[stratum], documents.figures, strict=True):
                np.add.at(sums, bins, values)
        files = [self.work.write_numbers(prefix, **_unstack(histogram)) for histogram in histograms.values()]
        return _StrataFiles(strata=list(histograms), files=files)

    def _write_listings(self, bins: dict[Stratum, list[int]], task: _Groups, prefix: str) -> _StrataFiles:
        pieces: dict[Stratum, list[_Listing]] = defaultdict(list)
        for stratum, documents in self._documents(task, bins):
            pieces[stratum].append(documents.in_bins(bins[stratum]))
        listings = map(_Listing.joined, pieces.values())
        files = [self.work.write_numbers(prefix, key=keys, **_unstack(figures)) for keys, figures in listings]
        return _StrataFiles(strata=list(pieces), files=files)

    def _documents(self, task: _Groups, strata: Collection[Stratum]) -> Iterator[tuple[Stratum, _Listing]]:
        """Yield the documents of these strata, a group at a time."""
        for group in task.groups:
            counts = self.pooled[group.number]
            decisions = counts.read(self.work)
            for index, stratum in enumerate(counts.by_stratum(group)):
                if stratum in strata:
                    rows = np.flatnonzero((decisions.statuses == Status.TRAIN) & (decisions.strata == index))
                    keys = seeded_keys(self.seeds[stratum], decisions.position_keys[rows])
                    figures = np.stack([np.ones_like(rows), decisions.lengths[rows], decisions.trained[rows]])
                    yield stratum, _Listing(keys, figures)

    def _read(self, receipts: list[_StrataFiles]) -> Iterator[tuple[Stratum, dict[str, Ints]]]:
        for receipt in receipts:
            yield from zip(receipt.strata, map(self.work.read_numbers, receipt.files), strict=True)


def _no_figures(columns: int) -> Ints:
    return np.zeros((len(FIGURES), columns), np.int64)


def _stack(columns: dict[str, Ints]) -> Ints:
    return np.stack([columns[name] for name in FIGURES])


def _unstack(figures: Ints) -> dict[str, Ints]:
    return dict(zip(FIGURES, figures, strict=True))
