"""Refuse a mix in which two sources take the same documents, which would be trained on twice."""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from pipeline.arrays import Mask, offsets_of
from pipeline.corpus.items import name_of_row
from pipeline.errors import RefusedError
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import TaskReceipt, Work, WorkPhase
from pipeline.selection.sources import PartGroup, Sources
from pipeline.selection.statuses import FilterCounts
from pipeline.storage.parts import Part


@dataclass(frozen=True)
class _Shared:
    """A task: the parts that two groups of different sources both have."""

    name: str
    cost: int
    one: PartGroup
    other: PartGroup
    parts: tuple[Part, ...]


class _Found(TaskReceipt, frozen=True, kw_only=True):
    document: str | None = None


@dataclass(frozen=True)
class Overlap:
    work: Work
    sources: Sources
    counts: list[FilterCounts]

    def refuse(self) -> Generator[Phase[Any], None, None]:
        tasks = self._tasks()
        if not tasks:
            return
        found = yield from WorkPhase(self.work, "comparing sources", tasks, self._first_shared, _Found).run()
        for task, receipt in zip(tasks, found, strict=True):
            if receipt.document:
                one, other = (self.sources.inputs[group.source].name for group in (task.one, task.other))
                raise RefusedError(
                    f"The sources {one} and {other} would both take the same documents, such as {receipt.document}.",
                    "Keep them apart by their include or where, or set select.dedup=exact, which gives such "
                    "documents to the first. To repeat documents, give epochs.",
                )

    def _tasks(self) -> list[_Shared]:
        """A source that is given `epochs` is meant to repeat."""
        holders: dict[Part, list[int]] = defaultdict(list)
        for group in self.sources.groups:
            if self.sources.inputs[group.source].options.epochs is None:
                for part in group.parts:
                    holders[part].append(group.number)
        shared: dict[tuple[int, int], list[Part]] = defaultdict(list)
        for part, numbers in holders.items():
            for pair in combinations(numbers, 2):
                shared[pair].append(part)
        groups = self.sources.groups
        return [
            _Shared(f"groups {one} and {other}", sum(p.rows for p in parts), groups[one], groups[other], tuple(parts))
            for (one, other), parts in shared.items()
        ]

    def _taken(self, group: PartGroup) -> dict[Part, Mask]:
        borders = offsets_of([part.rows for part in group.parts])[1:-1]
        return dict(zip(group.parts, np.split(self.counts[group.number].read(self.work).stay, borders), strict=True))

    def _first_shared(self, task: _Shared, stem: str) -> _Found:
        ours, theirs = map(self._taken, (task.one, task.other))
        for part in task.parts:
            if (both := ours[part] & theirs[part]).any():
                return _Found(document=self._name(task.one, part, int(both.argmax())))
        return _Found()

    def _name(self, group: PartGroup, part: Part, place: int) -> str:
        batches = self.sources.inputs[group.source].snapshot.batches(parts=[part])
        while place >= len(rows := next(batches)):
            place -= len(rows)
        return name_of_row(rows, place)
