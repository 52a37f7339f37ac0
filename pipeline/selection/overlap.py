"""Refuse a mix in which two sources take the same documents, which would then be trained on twice.

Two sources may name the same output, and divide it by their `include` or `where`. If those overlap by mistake, nothing
else would show it. A part's name comes from its content, so the check needs no tokens: it finds the parts that two
sources share, and looks for a row that both take.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from pipeline.arrays import Mask, offsets_of
from pipeline.errors import RefusedError
from pipeline.execution.work import TaskReceipt, Work
from pipeline.read.items import name_of_row
from pipeline.selection.sources import PartGroup, Sources
from pipeline.selection.statuses import FilterCounts
from pipeline.storage.parts import Part


@dataclass(frozen=True)
class _SharedParts:
    """A task: two groups from different sources, and the parts that both have."""

    one: PartGroup
    other: PartGroup
    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        return f"groups {self.one.number} and {self.other.number}"

    @property
    def cost(self) -> int:
        return sum(part.rows for part in self.parts)


class _Finding(TaskReceipt, frozen=True, kw_only=True):
    """The name of the first document that both groups take, if there is one."""

    document: str | None = None


@dataclass(frozen=True)
class Overlap:
    """The check. `counts` leads to the final status of each document."""

    work: Work
    sources: Sources
    counts: list[FilterCounts]

    def refuse(self) -> None:
        tasks = self._tasks()
        if not tasks:
            return
        findings = self.work.map("comparing sources", tasks, self._find_shared_document, _Finding)
        for task, finding in zip(tasks, findings, strict=True):
            if finding.document:
                one = self.sources.inputs[task.one.source].name
                other = self.sources.inputs[task.other.source].name
                raise RefusedError(
                    f"The sources {one} and {other} would both take the same documents, such as {finding.document}.",
                    "Keep them apart by their include or where, or set select.dedup=exact, which gives such "
                    "documents to the first. To repeat documents, give epochs.",
                )

    def _tasks(self) -> list[_SharedParts]:
        groups = self.sources.groups
        groups_with_part: dict[Part, list[int]] = defaultdict(list)
        for group in groups:
            is_meant_to_repeat = self.sources.inputs[group.source].options.epochs is not None
            if not is_meant_to_repeat:
                for part in group.parts:
                    groups_with_part[part].append(group.number)
        parts_of_pair: dict[tuple[int, int], list[Part]] = defaultdict(list)
        for part, numbers in groups_with_part.items():
            for pair in combinations(numbers, 2):
                parts_of_pair[pair].append(part)
        return [_SharedParts(groups[one], groups[other], tuple(parts)) for (one, other), parts in parts_of_pair.items()]

    def _find_shared_document(self, task: _SharedParts, prefix: str) -> _Finding:
        taken_by_one = self._rows_taken(task.one)
        taken_by_other = self._rows_taken(task.other)
        for part in task.parts:
            taken_by_both = np.flatnonzero(taken_by_one[part] & taken_by_other[part])
            if len(taken_by_both):
                return _Finding(document=self._document_name(task.one, part, int(taken_by_both[0])))
        return _Finding()

    def _rows_taken(self, group: PartGroup) -> dict[Part, Mask]:
        """Return, for each part of the group, which of its rows are trained on or held out."""
        is_taken = self.counts[group.number].read(self.work).stay
        part_starts = offsets_of([part.rows for part in group.parts])[1:-1]
        return dict(zip(group.parts, np.split(is_taken, part_starts), strict=True))

    def _document_name(self, group: PartGroup, part: Part, index: int) -> str:
        batches = self.sources.inputs[group.source].snapshot.batches(parts=[part])
        rows = next(batches)
        while index >= len(rows):
            index -= len(rows)
            rows = next(batches)
        return name_of_row(rows, index)
