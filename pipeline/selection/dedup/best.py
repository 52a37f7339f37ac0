"""Of each set of copies, let the one with the highest value of `select.keep_best` stay, in place of the first.

A *set* is a document that has stayed with all the copies that name it as their match. The sets are found as they are
without the key, and two more phases then choose within each:

1. Each span sends its copies, with their values, to the span of the document that stayed.
2. That span finds the best of each set. Where that is not the first, it sends every member its new match.

For example, 4 and 9 are copies of 2, and the scores of 2, 4 and 9 are 1.5, 4.5 and 4.5. Then 4 stays, since it is the
first of the best, and 2 and 9 name it as their match. Values are read only for documents that have a copy.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.errors import ConfigError
from pipeline.execution.exchange import Exchange
from pipeline.execution.work import Work
from pipeline.output.snapshot import STATS
from pipeline.read.kept import hash_in
from pipeline.selection.dedup.pairs import Pairing, rows_at
from pipeline.selection.filters.cells import MISSING_WORDS, TRUTHS, YEAR_AND_PART
from pipeline.selection.filters.dates import Order, read_date
from pipeline.selection.filters.filter import NO_MATCH
from pipeline.selection.sources import DocumentRange, Sources
from pipeline.selection.statuses import STATUS_OF, CountsByGroup, Decisions, decisions_of
from pipeline.stats.model import Stats

# A member's `first_equal` is the first document with the same content, which may be the member itself.
_MEMBER_COLUMNS = {"first_equal": pa.int64(), "value": pa.string()}
_CHANGE_COLUMNS = {"is_exact": pa.uint8()}
_COPIES_AT_A_TIME = 1 << 16
_MAX_QUOTED_CHARACTERS = 80


def require_field(sources: Sources, field: str) -> None:
    """Refuse a field that no document has. One source may lack it, and its copies then rank lowest."""
    with_column = [source for source in sources.inputs if field in source.text_columns]
    if not with_column:
        sources.inputs[0].require_column(field, f"select.keep_best={field}, and", also=("length",))
    elif all(source.snapshot.read_json(STATS, Stats).kept_fields.get(field) == 0 for source in with_column):
        raise ConfigError(
            f"select.keep_best={field}, and no document of {with_column[0].snapshot.storage.root} has that field.",
            "Check its spelling in corpus.keep_fields, or choose another field.",
        )


class _Member(NamedTuple):
    number: int
    first_equal: int
    value: str | None


@dataclass(frozen=True)
class BestCopies:
    """The two phases. `exact` and `found` give a span's decisions with the exact copies marked, and with all."""

    work: Work
    sources: Sources
    filtered: CountsByGroup
    exact: Callable[[DocumentRange], Decisions]
    found: Callable[[DocumentRange], Decisions]
    field: str

    def choose(self) -> Exchange:
        """Return a pair for each member of a set that changes, at its span. The one that stays is its own match."""
        pairing = Pairing(self.work, self.sources)
        spans = self.sources.spans
        copies = pairing.exchange(_MEMBER_COLUMNS, by="match").partition("gathering values", spans, self._copies)
        changes = pairing.exchange(_CHANGE_COLUMNS, by="number")
        return changes.partition("choosing the best copies", spans, partial(self._changes, copies))

    def _copies(self, span: DocumentRange) -> Iterator[pa.RecordBatch]:
        decisions = self.found(span)
        indices = np.flatnonzero(decisions.are_copies & (decisions.is_continuation == 0))
        if not len(indices):
            return
        exact = self.exact(span)
        first_equal = np.where(exact.are_copies[indices], exact.matches[indices], span.start + indices)
        numbers = {"number": span.start + indices, "match": decisions.matches[indices], "first_equal": first_equal}
        columns = {name: arrays.numbers(values) for name, values in numbers.items()}
        yield arrays.record_batch(columns | {"value": self._values(span, indices)})

    def _changes(self, copies: Exchange, span: DocumentRange) -> Iterator[pa.RecordBatch]:
        best_of_set = self._best_of_sets(copies, span)
        firsts = np.array([first for first, best in best_of_set.items() if best.number != first], np.int64)
        if not len(firsts):
            return
        best_numbers = np.array([best_of_set[first].number for first in firsts.tolist()], np.int64)
        best_contents = np.array([best_of_set[first].first_equal for first in firsts.tolist()], np.int64)

        def changes_of(numbers: Ints, matches: Ints, first_equal: Ints) -> pa.RecordBatch:
            """Return the new match and the kind of copy for those of these members whose set changes."""
            changed = np.flatnonzero(arrays.is_among(matches, firsts))
            sets = np.searchsorted(firsts, matches[changed])
            # If the best was an exact copy of a member, the two swap roles. So the count of each kind of copy stays.
            was_exact_copy = first_equal[changed] != numbers[changed]
            has_content_of_best = first_equal[changed] == best_contents[sets]
            is_exact = was_exact_copy | has_content_of_best
            columns = {"number": numbers[changed], "match": best_numbers[sets], "is_exact": is_exact.view(np.uint8)}
            return arrays.record_batch({name: arrays.numbers(values) for name, values in columns.items()})

        # The first of a set is a member too, but is not among the copies.
        yield changes_of(numbers=firsts, matches=firsts, first_equal=firsts)
        for rows in copies.read(span.number):
            yield changes_of(*(arrays.view(rows[name]) for name in ("number", "match", "first_equal")))

    def _best_of_sets(self, copies: Exchange, span: DocumentRange) -> dict[int, _Member]:
        """Return the best member of each set whose first is in the span, by that first and in ascending order."""
        has_copies = np.zeros(span.end - span.start, bool)
        for rows in copies.read(span.number):
            has_copies[arrays.view(rows["match"]) - span.start] = True
        indices = np.flatnonzero(has_copies)
        if not len(indices):
            return {}
        firsts = zip((span.start + indices).tolist(), self._values(span, indices).to_pylist(), strict=True)
        best = {first: _Member(first, first, value) for first, value in firsts}

        # Copies arrive in the order of their numbers, so of equal ones the earliest stays.
        for rows in copies.read(span.number):
            for start in range(0, len(rows), _COPIES_AT_A_TIME):
                columns = (column.to_pylist() for column in rows.slice(start, _COPIES_AT_A_TIME).columns)
                for number, first, first_equal, value in zip(*columns, strict=True):
                    if _is_higher(value, best[first].value, self.field):
                        best[first] = _Member(number, first_equal, value)
        return best

    def _values(self, span: DocumentRange, indices: Ints) -> pa.Array:
        files = (self.filtered[group.number].values for group in span.groups)
        return rows_at((rows for file in files if file for rows in self.work.read(file)), indices)["value"]


def apply_changes(changes: Exchange, span: DocumentRange, decisions: Decisions, filtered: CountsByGroup) -> None:
    """Change a span's decisions as `BestCopies.choose` has said."""
    statuses_before_dedup = decisions_of(span, changes.work, filtered).statuses
    for rows in changes.read(span.number):
        indices = arrays.view(rows["number"]) - span.start
        matches = arrays.view(rows["match"])
        stays = matches == span.start + indices
        copy_statuses = np.where(arrays.view(rows["is_exact"]), STATUS_OF["exact"], STATUS_OF["near"])
        decisions.statuses[indices] = np.where(stays, statuses_before_dedup[indices], copy_statuses)
        decisions.matches[indices] = np.where(stays, NO_MATCH, matches)


def _is_higher(cell: str | None, other: str | None, field: str) -> bool:
    """Compare two cells as numbers, as dates or as texts. A missing value is lower than any other."""
    if cell == other or cell is None or cell.strip().lower() in MISSING_WORDS:
        return False
    if other is None or other.strip().lower() in MISSING_WORDS:
        return True
    number, other_number = _read_number(cell), _read_number(other)
    if number is not None and other_number is not None:
        return number > other_number
    if YEAR_AND_PART.fullmatch(cell) and YEAR_AND_PART.fullmatch(other):
        return cell > other

    moments, other_moments = _read_moments(cell), _read_moments(other)
    verdicts = {moments[order] > other_moments[order] for order in moments.keys() & other_moments.keys()}
    if len(verdicts) == 1:
        return verdicts.pop()
    if moments and other_moments:
        cause = "which is later depends on whether the day or the month comes first"
    elif moments or other_moments or number is not None or other_number is not None:
        cause = "they are not both numbers, both dates or both texts"
    elif any(hash_in(text) or text.startswith(("[", "{")) for text in (cell, other)):
        cause = "lists, objects and masked values have no order"
    else:
        return cell > other
    raise ConfigError(
        f"select.keep_best={field} cannot compare the values {other[:_MAX_QUOTED_CHARACTERS]!r} and "
        f"{cell[:_MAX_QUOTED_CHARACTERS]!r} of two copies: {cause}.",
        "Choose another field, or leave such documents out with select.where.",
    )


def _read_number(cell: str) -> float | None:
    """Return the number in a cell, or None. Integers stay exact, however long they are, and true counts as 1."""
    with suppress(ValueError):
        number = float(cell)
        return int(cell) if cell.isdigit() and math.isfinite(number) else number
    return TRUTHS.get(cell.strip().lower())


@lru_cache(maxsize=1 << 12)
def _read_moments(cell: str) -> dict[Order, datetime]:
    """Return when a date begins, for each way of reading 03/05/2024 that it allows. It is empty if this is no date."""
    orders: tuple[Order, ...] = ("month", "day")
    return {order: period.first for period in read_date(cell) for order in orders if period.order in (None, order)}
