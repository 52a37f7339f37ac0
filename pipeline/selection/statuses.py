"""Decide each document's status: trained on, held out, or left out and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from itertools import pairwise

import msgspec
import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.jobs.work import TaskReceipt, Work
from pipeline.progress import advance
from pipeline.selection.filters import Filter
from pipeline.selection.filters.quality import MEASURES
from pipeline.selection.holdout_ledger import sorted_keys
from pipeline.selection.signatures import Signatures
from pipeline.selection.sources import DocumentRange, PartGroup, Sources
from pipeline.selection.split import hash_split, keys_of, position_keys
from pipeline.stats.model import REASONS
from pipeline.storage.parts import Part
from pipeline.words.phrases import NONE


class Status(IntEnum):
    """Of a document that no step leaves out. The others have the status of their reason."""

    TRAIN = 0
    VALIDATION = 1
    NOT_INCLUDED = 2


STATUS_OF = {reason: len(Status) + number for number, reason in enumerate(REASONS)}
_STATUSES = len(Status) + len(REASONS)


@dataclass(frozen=True)
class Decisions:
    """A value for each of some documents. A match is the number of the copy that stayed, or of what a filter found.

    `trained` counts the tokens that have a loss, and `cut` those that `pack.too_long` takes off the end.
    Only documents of the same one of the `groups` can be copies. A mix draws documents by their `places`.
    """

    statuses: Ints
    lengths: Ints
    matches: Ints
    follows: Ints
    trained: Ints
    cut: Ints
    groups: Ints
    places: Ints

    @property
    def are_compared(self) -> Mask:
        return self.stay & (self.follows < 1)

    def as_one(self) -> "Decisions":
        """With the further rows of each document given the status of its first, unless they are left out themselves."""
        if not self.follows.any():
            return self
        places = np.arange(len(self.follows))
        firsts = np.maximum.accumulate(np.where(self.follows, 0, places))
        deciding = np.where(self.stay | self.are_copies, firsts, places)
        return replace(self, statuses=self.statuses[deciding], matches=self.matches[deciding])

    @property
    def stay(self) -> Mask:
        return self.statuses <= Status.VALIDATION

    @property
    def are_copies(self) -> Mask:
        return np.isin(self.statuses, [STATUS_OF["exact"], STATUS_OF["near"]])

    @property
    def beyond_limit(self) -> int:
        """The tokens that are lost because a pack's rows are too short."""
        are_too_long = (self.statuses == STATUS_OF["length"]) & (self.matches > 0)
        return int(self.lengths[are_too_long].sum() + self.cut[are_too_long | self.stay].sum())

    def rows(self, start: int, end: int) -> "Decisions":
        return Decisions(*(getattr(self, name)[start:end] for name in _COLUMNS))

    @classmethod
    def joined(cls, pieces: Sequence["Decisions"]) -> "Decisions":
        return cls(*(np.concatenate([getattr(piece, name) for piece in pieces]) for name in _COLUMNS))


_COLUMNS = [column.name for column in fields(Decisions)]


class FilterCounts(TaskReceipt, frozen=True, kw_only=True):
    """A group's documents and tokens of each status, and for each filter how many documents had each match."""

    documents: list[int]
    tokens: list[int]
    trained: list[int]
    matches: dict[str, dict[int, int]]
    unspaced: int = 0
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
        """Where nothing is left out or held out, no task need look at the documents."""
        others = [0] * (_STATUSES - 1)
        tokens = [group.cost, *others]
        return cls(documents=[group.rows, *others], tokens=tokens, trained=tokens, matches={})

    @classmethod
    def write(cls, work: Work, stem: str, decisions: Decisions) -> "FilterCounts":
        decisions = decisions.as_one()
        rows = arrays.record_batch({name: arrays.numbers(getattr(decisions, name)) for name in _COLUMNS})
        filtered = np.flatnonzero((decisions.statuses >= len(Status)) & ~decisions.are_copies)
        return cls(
            decisions=work.write(rows, stem),
            documents=np.bincount(decisions.statuses, minlength=_STATUSES).tolist(),
            tokens=np.bincount(decisions.statuses, decisions.lengths, _STATUSES).astype(np.int64).tolist(),
            trained=np.bincount(decisions.statuses, decisions.trained, _STATUSES).astype(np.int64).tolist(),
            matches={
                reason: Counter(decisions.matches[filtered[decisions.statuses[filtered] == status]].tolist())
                for reason, status in STATUS_OF.items()
            },
            shortened=int(np.count_nonzero(decisions.cut[decisions.stay])),
            beyond_limit=decisions.beyond_limit,
        )

    def read(self, work: Work) -> Decisions:
        if self.decisions is None:
            count = sum(self.documents)
            nothing = np.zeros(count, np.uint8)
            return Decisions(nothing, nothing, np.full(count, NONE), nothing, nothing, nothing, nothing, nothing)
        rows = work.read_whole(self.decisions)
        return Decisions(*(arrays.view(rows[name]) for name in _COLUMNS))


class Recount(TaskReceipt, frozen=True, kw_only=True):
    """New counts of consecutive groups."""

    counts: list[FilterCounts]

    @classmethod
    def write(cls, work: Work, stem: str, span: DocumentRange, decisions: Decisions) -> "Recount":
        borders = arrays.offsets_of([group.rows for group in span.groups]).tolist()
        counts = [FilterCounts.write(work, stem, decisions.rows(start, end)) for start, end in pairwise(borders)]
        return cls(counts=counts)


def decisions_of(span: DocumentRange, work: Work, counts: list[FilterCounts]) -> Decisions:
    """A copy, which may be changed."""
    return Decisions.joined([counts[group.number].read(work) for group in span.groups])


def apply_filters(
    work: Work,
    sources: Sources,
    filters: list[Filter],
    measures: Signatures,
    options: SelectConfig,
    group: PartGroup,
    stem: str,
    *,
    keyed: bool,
) -> FilterCounts:
    """A task. It decides all that a document's own content does. If `keyed`, it also writes the documents' keys."""
    source = sources.inputs[group.source]
    pieces = []
    keys = work.writer(stem)
    content_keys = []
    own_measures = measures.read([group], "quality") if measures.has(group, "quality") else None
    unspaced = 0
    for _, rows in sources.batches(group):
        if own_measures:
            rows = rows.append_column(MEASURES, next(own_measures).to_struct_array())
            unspaced += int(np.isnan(arrays.view(rows[MEASURES].field("words")))[source.includes(rows)].sum())
        statuses = np.where(source.includes(rows), Status.TRAIN, Status.NOT_INCLUDED).astype(np.uint8)
        matches = np.full(rows.num_rows, NONE)
        for filter in filters:
            if len(candidates := np.flatnonzero(statuses == Status.TRAIN)):
                matches[candidates] = filter.find(rows, source, candidates)
                statuses[candidates[matches[candidates] != NONE]] = STATUS_OF[filter.reason]
        if options.validation_fraction:
            statuses[hash_split(rows, source, statuses == Status.TRAIN, options)] = Status.VALIDATION
        if keyed:
            row_keys = keys_of(rows, source)
            keys.add(row_keys)
            content_keys.append(arrays.view(row_keys["content"]))
        lengths = sources.lengths(rows, source).copy()
        follows = source.follows(rows).view(np.uint8)
        groups = source.groups_by(rows, options.dedup_by) + source.contexts(rows)
        cut = arrays.view(rows["length"]) - lengths
        trained = source.trained(rows, lengths)
        is_mixed = sources.is_mix or source.options.weight is not None
        places = position_keys(rows) if is_mixed else np.zeros(len(rows), np.uint8)
        pieces.append(Decisions(statuses, lengths, matches, follows, trained, cut, groups, places))
        advance(int(pieces[-1].lengths.sum()))
    decisions = Decisions.joined(pieces).as_one()
    counts = msgspec.structs.replace(FilterCounts.write(work, stem, decisions), unspaced=unspaced)
    if not keyed:
        return counts
    (keys_file,) = keys.finish()
    chosen = sorted_keys([np.concatenate(content_keys)[decisions.statuses == Status.VALIDATION]])
    return msgspec.structs.replace(counts, keys=keys_file, validation_contents=work.write_numbers(stem, key=chosen))
