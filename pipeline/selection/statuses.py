"""The status of each document: trained on, held out for validation, or left out for some reason.

A selection never copies tokens. It keeps a few numbers for each row, its `Decisions`, in one small file for each group
of parts. Beside that file is a receipt, `FilterCounts`, with totals that add up over groups. So the driver can report
on a corpus of any size without reading the files.

`filtering.py` writes both for the first time, from each document's own content. Deduplication and the validation split
then change some statuses, and write both again with `Recount`. Where several sources have a group, those steps change
its pooled decisions, and `Recount` passes the changes on to each source's own.

A conversation can have several rows. Statuses and counts are kept for each row, and `Decisions.by_document` makes the
rows of one conversation agree.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from itertools import pairwise

import msgspec
import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.execution.work import TaskReceipt, Work
from pipeline.selection.filters import COPY_REASONS, REASONS
from pipeline.selection.filters.filter import NO_MATCH
from pipeline.selection.filters.length import OUT_OF_RANGE, LengthFilter
from pipeline.selection.sources import DocumentRange, PartGroup
from pipeline.selection.strata import Stratum
from pipeline.storage.parts import Part


class Status(IntEnum):
    """The statuses of documents that no step has removed. A removed document has a higher one, from `STATUS_OF`."""

    TRAIN = 0
    VALIDATION = 1
    # Its file is outside the `include` patterns of its source, so it was never a candidate.
    NOT_INCLUDED = 2


# The status for the name of each reason to leave a document out.
STATUS_OF = {reason.name: len(Status) + index for index, reason in enumerate(REASONS)}
_STATUS_COUNT = len(Status) + len(REASONS)
_COPY_STATUSES = [STATUS_OF[reason.name] for reason in COPY_REASONS]
# What is counted of documents. `trained` is the number of their tokens that have a loss.
FIGURES = ("documents", "tokens", "trained")


@dataclass(frozen=True)
class Decisions:
    """What a selection knows of some consecutive rows. Each field has a value for each row."""

    statuses: Ints
    # For a copy, the number of the document that stayed. For a filtered row, the filter's match. Otherwise NO_MATCH.
    matches: Ints
    # The tokens that are taken of the row, those of them that have a loss, and those that `pack.too_long` cuts off.
    lengths: Ints
    trained: Ints
    cut: Ints
    # 1 if the row belongs to the same conversation as the row before it.
    is_continuation: Ints
    # Two rows can be copies only if they have the same value here.
    dedup_groups: Ints
    # A hash of the row's file and row number, by which a mix samples. It is 0 if there is no mix.
    position_keys: Ints
    # In pooled decisions, the index of the row's stratum in `FilterCounts.strata`. Otherwise 0.
    strata: Ints

    @classmethod
    def joined(cls, pieces: Sequence["Decisions"]) -> "Decisions":
        columns = {}
        for name in _FIELDS:
            columns[name] = np.concatenate([getattr(piece, name) for piece in pieces])
        return cls(**columns)

    def rows(self, start: int, end: int) -> "Decisions":
        return Decisions(**{name: getattr(self, name)[start:end] for name in _FIELDS})

    @property
    def stay(self) -> Mask:
        """Which rows are in train or in validation."""
        return self.statuses <= Status.VALIDATION

    @property
    def are_removed(self) -> Mask:
        return self.statuses >= len(Status)

    @property
    def are_copies(self) -> Mask:
        return np.isin(self.statuses, _COPY_STATUSES)

    @property
    def are_compared(self) -> Mask:
        """Which rows take part in deduplication: the first row of each document that is still there."""
        return self.stay & np.logical_not(self.is_continuation)

    def by_document(self) -> "Decisions":
        """Give the later rows of each conversation the status of its first, so that it is not split.

        A later row that a filter has removed, for example as too long, stays removed.
        """
        if not self.is_continuation.any():
            return self
        indices = np.arange(len(self.statuses))
        first_row_of_document = np.maximum.accumulate(np.where(self.is_continuation, 0, indices))
        deciding_row = np.where(self.stay | self.are_copies, first_row_of_document, indices)
        return replace(self, statuses=self.statuses[deciding_row], matches=self.matches[deciding_row])

    def following(self, pooled: "Decisions") -> "Decisions":
        """Return one view's decisions, with the pooled status of each row that its own filters have let through."""
        statuses = np.where(self.stay, pooled.statuses, self.statuses)
        return replace(self, statuses=statuses, matches=np.where(self.stay, pooled.matches, self.matches))

    @property
    def beyond_limit(self) -> int:
        """The number of tokens that are lost because a pack's rows are too short."""
        are_too_long = (self.statuses == STATUS_OF[LengthFilter.reason.name]) & (self.matches != OUT_OF_RANGE)
        # A stored row has `lengths` plus `cut` tokens. One that is left out loses both.
        # One that stays loses only `cut`.
        return int(self.lengths[are_too_long].sum() + self.cut[are_too_long | self.stay].sum())


_FIELDS = [field.name for field in fields(Decisions)]


class FilterCounts(TaskReceipt, frozen=True, kw_only=True):
    """The totals of one group's decisions, after the filters or after a later step, and the group's files."""

    # For each status: the count of rows, of their tokens, and of the tokens that have a loss.
    documents: list[int]
    tokens: list[int]
    trained: list[int]
    # For the name of each filter's reason: how many rows had each match.
    matches: dict[str, dict[int, int]]
    # The rows that a filter could not fully judge, because their script has no spaces.
    unspaced: int = 0
    # The rows that `pack.too_long` has cut, and the tokens that it has cut off or left out.
    shortened: int = 0
    beyond_limit: int = 0
    # The file of the group's `Decisions`. There is none if every document is trained on.
    decisions: Part | None = None
    # Where documents are held out: the file with the keys of each document, and the one with the sorted content keys
    # of those that the hash split drew.
    keys: Part | None = None
    drawn_contents: Part | None = None
    # With `select.keep_best`, the file with each row's value of that field.
    values: Part | None = None
    # Where several sources have the group, these counts are the pooled ones. They then have those of each view, in the
    # order of `Sources.views_of`, and each stratum with the `FIGURES` of its rows in train.
    views: "list[FilterCounts]" = msgspec.field(default_factory=list)
    strata: list[tuple[Stratum, list[int]]] = msgspec.field(default_factory=list)

    @classmethod
    def of_all(cls, group: PartGroup) -> "FilterCounts":
        """Return the counts of a group that is all trained on. The manifest has them, so no task is needed."""
        other_statuses = [0] * (_STATUS_COUNT - 1)
        tokens = [group.cost, *other_statuses]
        return cls(documents=[group.rows, *other_statuses], tokens=tokens, trained=tokens, matches={})

    @classmethod
    def write(cls, work: Work, prefix: str, decisions: Decisions, strata: Sequence[Stratum] = ()) -> "FilterCounts":
        """Write a group's decisions to a file, and count them. Pooled ones come with the strata that they index."""
        decisions = decisions.by_document()

        def sum_by_status(values: Ints | None) -> list[int]:
            return list(np.bincount(decisions.statuses, values, _STATUS_COUNT).astype(np.int64).tolist())

        def figures_of_stratum(index: int) -> list[int]:
            is_counted = (decisions.strata == index) & (decisions.statuses == Status.TRAIN)
            return [int(values[is_counted].sum()) for values in (is_counted, decisions.lengths, decisions.trained)]

        matches: dict[str, dict[int, int]] = {}
        for reason, status in STATUS_OF.items():
            if status not in _COPY_STATUSES:
                matches[reason] = Counter(decisions.matches[decisions.statuses == status].tolist())
        return cls(
            decisions=work.write_numbers(prefix, **{name: getattr(decisions, name) for name in _FIELDS}),
            documents=sum_by_status(None),
            tokens=sum_by_status(decisions.lengths),
            trained=sum_by_status(decisions.trained),
            matches=matches,
            shortened=int(np.count_nonzero(decisions.cut[decisions.stay])),
            beyond_limit=decisions.beyond_limit,
            strata=[(stratum, figures_of_stratum(index)) for index, stratum in enumerate(strata)],
        )

    def rewritten(self, work: Work, prefix: str, decisions: Decisions) -> "FilterCounts":
        """Write and count the decisions that a later step has made of this group's, and those of each view."""
        counts = FilterCounts.write(work, prefix, decisions, [stratum for stratum, _ in self.strata])
        views = [view.rewritten(work, prefix, view.read(work).following(decisions)) for view in self.views]
        return msgspec.structs.replace(counts, unspaced=self.unspaced, views=views)

    def by_stratum(self, group: PartGroup) -> dict[Stratum, list[int]]:
        """Return the `FIGURES` in train of each stratum of an original group, in the order of `Decisions.strata`."""
        return dict(self.strata) or {(group.source,): [getattr(self, figure)[Status.TRAIN] for figure in FIGURES]}

    def read(self, work: Work) -> Decisions:
        """Return the group's decisions, read-only. Without a file, only `statuses` and `matches` mean anything."""
        if self.decisions is not None:
            return Decisions(**work.read_numbers(self.decisions))
        row_count = sum(self.documents)
        # Status.TRAIN is 0.
        zeros = Decisions(**dict.fromkeys(_FIELDS, np.zeros(row_count, np.uint8)))
        return replace(zeros, matches=np.full(row_count, NO_MATCH))


# The counts of groups, by `PartGroup.number`. The pooled counts are those of the original groups alone.
CountsByGroup = dict[int, FilterCounts]


class Recount(TaskReceipt, frozen=True, kw_only=True):
    """The new counts of each group of a span, after a step has changed its decisions."""

    counts: list[FilterCounts]

    @classmethod
    def write(
        cls, work: Work, prefix: str, span: DocumentRange, decisions: Decisions, filtered: CountsByGroup
    ) -> "Recount":
        decisions = decisions.by_document()
        group_offsets = arrays.offsets_of([group.rows for group in span.groups]).tolist()
        counts = []
        for group, (start, end) in zip(span.groups, pairwise(group_offsets), strict=True):
            counts.append(filtered[group.number].rewritten(work, prefix, decisions.rows(start, end)))
        return cls(counts=counts)


def decisions_of(span: DocumentRange, work: Work, counts: CountsByGroup | list[FilterCounts]) -> Decisions:
    """Return a copy of a span's decisions, which the caller may change."""
    return Decisions.joined([counts[group.number].read(work) for group in span.groups])
