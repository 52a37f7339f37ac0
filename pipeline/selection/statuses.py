"""The status of each document: trained on, held out for validation, or left out for some reason.

A selection never copies tokens. It keeps a few numbers for each row, its `Decisions`, in one small file for each group
of parts. Beside that file is a receipt, `FilterCounts`, with totals that add up over groups. So the driver can report
on a corpus of any size without reading the files.

`apply_filters` is the task that writes both for the first time, from each document's own content. Deduplication and the
validation split then change some statuses, and write both again with `Recount`.

A conversation can have several rows. Statuses and counts are kept for each row, and `Decisions.by_document` makes the
rows of one conversation agree.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.execution.work import TaskReceipt, Work
from pipeline.progress import advance
from pipeline.read.identity import holdout_keys, position_keys
from pipeline.selection.filters import COPY_REASONS, REASONS
from pipeline.selection.filters.filter import NO_MATCH, Filter
from pipeline.selection.filters.length import OUT_OF_RANGE, LengthFilter
from pipeline.selection.holdout_ledger import sorted_keys
from pipeline.selection.sources import DocumentRange, MixInput, PartGroup, Sources
from pipeline.selection.split import hash_split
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


def apply_filters(
    work: Work,
    sources: Sources,
    filters: list[Filter],
    options: SelectConfig,
    group: PartGroup,
    prefix: str,
    *,
    keyed: bool,
) -> "FilterCounts":
    """Run the filters and the hash split on one group of parts, and write its decisions. This is a task.

    With `keyed`, it also writes the keys by which a validation document is recognised again (see split.py).
    """
    source = sources.inputs[group.source]
    batches: Iterator[pa.RecordBatch] = (rows for _, rows in sources.batches(group))
    for each_filter in filters:
        batches = each_filter.add_columns(group, batches)

    decided = []
    unspaced = 0
    keys_writer = work.writer(prefix)
    content_keys = []
    for rows in batches:
        decisions = _decide(rows, source, sources, filters, options)
        decided.append(decisions)
        is_included = decisions.statuses != Status.NOT_INCLUDED
        unspaced += sum(each_filter.count_unspaced(rows, is_included) for each_filter in filters)
        if keyed:
            reader = source.reader
            keys = holdout_keys(rows, reader.contents(rows), source.name, by_position=reader.has_unstable_ids)
            keys_writer.add(keys)
            content_keys.append(arrays.view(keys["content"]))
        advance(int(decisions.lengths.sum()))

    decisions = Decisions.joined(decided).by_document()
    counts = msgspec.structs.replace(FilterCounts.write(work, prefix, decisions), unspaced=unspaced)
    if not keyed:
        return counts
    (keys_file,) = keys_writer.finish()
    validation_keys = sorted_keys([np.concatenate(content_keys)[decisions.statuses == Status.VALIDATION]])
    validation_file = work.write_numbers(prefix, key=validation_keys)
    return msgspec.structs.replace(counts, keys=keys_file, validation_contents=validation_file)


def _decide(
    rows: pa.RecordBatch, source: MixInput, sources: Sources, filters: list[Filter], options: SelectConfig
) -> "Decisions":
    """Return the decisions for one batch."""
    statuses = np.where(source.includes(rows), Status.TRAIN, Status.NOT_INCLUDED).astype(np.uint8)
    matches = np.full(len(rows), NO_MATCH)
    for each_filter in filters:
        candidates = np.flatnonzero(statuses == Status.TRAIN)
        if len(candidates):
            matches[candidates] = each_filter.find(rows, source, candidates)
            failing = candidates[matches[candidates] != NO_MATCH]
            statuses[failing] = STATUS_OF[each_filter.reason.name]
    if options.validation_fraction:
        statuses[hash_split(rows, source, statuses == Status.TRAIN, options)] = Status.VALIDATION

    # These may be views of the batch. Copy them, or they would keep all its tokens in memory.
    lengths = sources.taken_lengths(rows, source).copy()
    dedup_groups = source.dedup_groups(rows, options.dedup_by).copy()
    is_sampled = sources.is_mix or source.options.weight is not None
    return Decisions(
        statuses=statuses,
        matches=matches,
        lengths=lengths,
        trained=source.reader.trained_tokens(rows, lengths),
        cut=arrays.view(rows["length"]) - lengths,
        is_continuation=source.reader.is_continuation(rows).view(np.uint8),
        dedup_groups=dedup_groups,
        position_keys=position_keys(rows) if is_sampled else np.zeros(len(rows), np.uint8),
    )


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
        return self.stay & (self.is_continuation < 1)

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

    @property
    def beyond_limit(self) -> int:
        """The number of tokens that are lost because a pack's rows are too short."""
        are_too_long = (self.statuses == STATUS_OF[LengthFilter.reason.name]) & (self.matches != OUT_OF_RANGE)
        return int(self.lengths[are_too_long].sum() + self.cut[are_too_long | self.stay].sum())


_FIELDS = [field.name for field in fields(Decisions)]


class FilterCounts(TaskReceipt, frozen=True, kw_only=True):
    """The totals of one group's decisions, and its files."""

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
    # of those that the hash split chose.
    keys: Part | None = None
    validation_contents: Part | None = None

    @classmethod
    def of_all(cls, group: PartGroup) -> "FilterCounts":
        """Return the counts of a group that is all trained on. The manifest has them, so no task is needed."""
        other_statuses = [0] * (_STATUS_COUNT - 1)
        tokens = [group.cost, *other_statuses]
        return cls(documents=[group.rows, *other_statuses], tokens=tokens, trained=tokens, matches={})

    @classmethod
    def write(cls, work: Work, prefix: str, decisions: Decisions) -> "FilterCounts":
        """Write a group's decisions to a file, and count them."""
        decisions = decisions.by_document()

        def sum_by_status(values: Ints | None) -> list[int]:
            return list(np.bincount(decisions.statuses, values, _STATUS_COUNT).astype(np.int64).tolist())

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
        )

    def read(self, work: Work) -> Decisions:
        """Return the group's decisions, read-only. Without a file, only `statuses` and `matches` mean anything."""
        if self.decisions is not None:
            return Decisions(**work.read_numbers(self.decisions))
        row_count = sum(self.documents)
        # Status.TRAIN is 0.
        zeros = Decisions(**dict.fromkeys(_FIELDS, np.zeros(row_count, np.uint8)))
        return replace(zeros, matches=np.full(row_count, NO_MATCH))


class Recount(TaskReceipt, frozen=True, kw_only=True):
    """The new counts of each group of a span, after a step has changed its decisions."""

    counts: list[FilterCounts]

    @classmethod
    def write(cls, work: Work, prefix: str, span: DocumentRange, decisions: Decisions) -> "Recount":
        group_offsets = arrays.offsets_of([group.rows for group in span.groups]).tolist()
        counts = [FilterCounts.write(work, prefix, decisions.rows(*ends)) for ends in pairwise(group_offsets)]
        return cls(counts=counts)


def decisions_of(span: DocumentRange, work: Work, counts: list[FilterCounts]) -> Decisions:
    """Return a copy of a span's decisions, which the caller may change. `counts` has an entry for every group."""
    return Decisions.joined([counts[group.number].read(work) for group in span.groups])
