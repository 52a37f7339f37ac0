"""Compare the cells of a kept field with the values of a condition, each as what it is.

An output stores every kept field as a string, and the string shows the cell's type:

    Cell                     It is                      So it meets
    3.0                      a number                   == 3
    0.8999999761581421       a 32-bit float             >= 0.9, since the value is rounded to 32 bits too
    True                     a truth value              == true, == 1, == yes
    5 Mar 2024 10:00         a date (`dates.py`)        == 2024-03-05, < 2025
    ["mit", "gpl-3.0"]       a list                     == mit; but not != mit, which needs every member to differ
    TEXT#masked-id:HASH      masked (`read/kept.py`)    == the value that has this hash

A cell that cannot be compared, such as `n/a` with `>= 3`, raises `IncomparableError`. To count that as true or as false
would keep or drop documents without a sign. A value in quotes is text, and any plain cell can be compared with that.
"""

import json
import operator
import re
from array import array
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.read.identity import masked_id
from pipeline.read.kept import hash_in
from pipeline.selection.filters.dates import Period, read_date

ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_RELATIONS = ORDERINGS | {"==": operator.eq, "in": operator.eq, "!=": operator.ne, "not in": operator.ne}
# The verdict on a cell that `clear_verdicts` leaves to `is_met_by`.
UNCLEAR = -1

_NUMBER = re.compile(r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?|inf(inity)?)\s*", re.ASCII | re.IGNORECASE)
# These two words are truth values wherever they stand. The others are only if the other side is one of these two.
TRUTHS = {"true": True, "false": False}
_LOOSE_TRUTHS = TRUTHS | {"yes": True, "y": True, "t": True, "1": True, "1.0": True}
_LOOSE_TRUTHS |= {"no": False, "n": False, "f": False, "0": False, "0.0": False}
# What pandas writes for a missing number or date.
MISSING_WORDS = ("nan", "nat", "")
# A list of strings as Python or NumPy prints it, which is how pandas saves one in a CSV file: ['a', 'b'] or ['a' 'b'].
_PRINTED_STRING = r"""'([^']*)'|"([^"]*)\""""
_PRINTED_LIST = re.compile(rf"\[(?:(?:{_PRINTED_STRING}),?\s*)+\]")
# Crawls are named by year and week, as in 2023-14, which looks like a month. As text, both sort rightly.
YEAR_AND_PART = re.compile(r"\d{4}-\d\d")
# For RE2: a number that Arrow can convert, and a day or a moment in ISO's form.
_PLAIN_NUMBER = r"^-?\d{1,30}(\.\d+)?(e-\d\d?)?$"
_ISO_DATE = r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?$"
# Numbers stay as they are written, so that a member of a list is read just as a cell is.
_JSON = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


class IncomparableError(Exception):
    """A cell cannot be compared. `reason` completes the sentence "The cell is CELL, which ..."."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        self.reason = reason
        self.remedy = remedy


@dataclass(frozen=True)
class Value:
    """A value of a condition, with what it can be read as. The year 2024 is both a number and a date."""

    text: str
    is_quoted: bool
    # A decimal, since a float would make long ids that differ in their last digit equal.
    number: Decimal | None
    dates: tuple[Period, ...]

    @classmethod
    def parse(cls, written: str) -> "Value":
        text = written.strip()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1]
            # SQL puts dates in quotes, so a quoted date is still compared in time with a cell that is one.
            return cls(text, True, None, () if _NUMBER.fullmatch(text) else read_date(text))
        # The word inf may also be a name.
        is_number = _NUMBER.fullmatch(text) and not text.isalpha()
        return cls(text, False, Decimal(text) if is_number else None, read_date(text))

    @cached_property
    def type_name(self) -> str | None:
        """What a cell must be to be compared with this value, or None if the value is text."""
        if self.is_quoted:
            return None
        if self.number is not None:
            return "a number"
        if self.dates:
            return "a date"
        return "true or false" if self.text.lower() in TRUTHS else None


@dataclass(frozen=True)
class Comparison:
    """An operator with its values, of which only `in` and `not in` have several.

    `of_names` says that the cells are ids or the names of files. Those are text, even if some look like something else.
    """

    operator: str
    values: tuple[Value, ...]
    of_names: bool

    def clear_verdicts(self, cells: pa.Array) -> Ints:
        """Return 1 for each cell that clearly meets the comparison, 0 for each that clearly does not, or `UNCLEAR`.

        Scores and timestamps differ in every row, and `is_met_by` is too slow for that many. But most are so far from
        the value that neither their precision nor their time zone matters, and those are judged all at once.
        """
        value = self.values[0]
        has_one_value = len(self.values) == 1
        if has_one_value and value.number is not None:
            sides = _clear_sides_of_numbers(cells, float(value.number))
        elif has_one_value and len(value.dates) == 1:
            sides = _clear_sides_of_dates(cells, value.dates[0])
        else:
            return np.full(len(cells), UNCLEAR)
        # The side is -1 below the value and 1 above it. So `cell < value` is `side < 0`, and likewise for any operator.
        return np.where(sides == 0, UNCLEAR, _RELATIONS[self.operator](sides, 0))

    def is_met_by(self, cell: str | None) -> bool:
        if not cell or (not self._has_text and cell.strip().lower() in MISSING_WORDS):
            return False
        members = [cell] if self.of_names or cell in self._texts else _members_of(cell)
        if self.operator in ORDERINGS:
            return any(map(self._is_in_order, members))
        return any(map(self._equals_a_value, members)) == (self.operator in ("==", "in"))

    def _is_in_order(self, cell: str) -> bool:
        (value,) = self.values
        if hash_in(cell):
            raise IncomparableError("is masked, and so has no order", "Compare it with ==, !=, in or not in.")
        is_bare_word = value.type_name is None and not value.is_quoted
        if is_bare_word and not self.of_names and (_NUMBER.fullmatch(cell) or read_date(cell)):
            raise IncomparableError(f"is a number or a date, whereas {value.text!r} is not")
        is_truth = cell.strip().lower() in TRUTHS
        if is_bare_word and not self.of_names and is_truth and value.text.lower() not in _LOOSE_TRUTHS:
            raise IncomparableError(f"is true or false, whereas {value.text!r} is not")
        try:
            return _holds(ORDERINGS[self.operator], cell, value)
        except IncomparableError:
            if self.of_names and value.number is None and not read_date(cell):
                return bool(ORDERINGS[self.operator](cell, value.text))
            raise

    def _equals_a_value(self, cell: str) -> bool:
        if cell in self._texts:
            return True
        if masked_hash := hash_in(cell):
            return masked_hash in self._hashes
        if not self._values_beyond_text:
            return False
        # A long list of ids is looked up, and not gone through.
        if self._has_only_numbers_beyond_text and isinstance(number := _read_number(cell), Decimal):
            return number in self._numbers

        errors = []
        for value in self._values_beyond_text:
            try:
                if _holds(operator.eq, cell, value):
                    return True
            except IncomparableError as error:
                errors.append(error)
        # The cell is refused only if no value at all could be compared with it. A value that is text always can.
        if len(errors) == len(self.values) and not self.of_names:
            raise errors[0]
        return False

    @cached_property
    def _texts(self) -> frozenset[str]:
        return frozenset(value.text for value in self.values)

    @cached_property
    def _hashes(self) -> frozenset[str]:
        return frozenset(map(masked_id, self._texts))

    @cached_property
    def _numbers(self) -> frozenset[Decimal]:
        return frozenset(value.number for value in self.values if value.number is not None)

    @cached_property
    def _has_text(self) -> bool:
        return self.of_names or any(value.type_name is None for value in self.values)

    @cached_property
    def _values_beyond_text(self) -> list[Value]:
        """The values that may equal a cell which is written in another way."""
        return [value for value in self.values if value.type_name or value.dates or value.text.lower() in _LOOSE_TRUTHS]

    @cached_property
    def _has_only_numbers_beyond_text(self) -> bool:
        return all(value.number is not None for value in self._values_beyond_text)


def _clear_sides_of_numbers(cells: pa.Array, bound: float) -> Ints:
    """Return -1 for each number that is well below the bound, 1 for each that is well above, and 0 for other cells."""
    plain = _indices_matching(cells, _PLAIN_NUMBER)
    numbers = arrays.view(arrays.take(cells, plain).cast(pa.float64()))
    margin = 1e-6 * abs(bound) + 1e-30  # This is more than a 32-bit float's rounding.
    sides = np.zeros(len(cells), np.int64)
    sides[plain[numbers < bound - margin]] = -1
    sides[plain[numbers > bound + margin]] = 1
    return sides


def _clear_sides_of_dates(cells: pa.Array, bound: Period) -> Ints:
    """Return -1 for each ISO date that is well before the period, 1 for each well after, and 0 for other cells."""
    import pyarrow.compute as pc

    sides = np.zeros(len(cells), np.int64)
    with suppress(OverflowError):  # The bound is at an end of the calendar.
        margin = timedelta(days=2)  # This is more than any time zone's offset.
        before, after = arrays.strings([str(bound.first - margin), str(bound.last + margin)])
        iso = _indices_matching(cells, _ISO_DATE)
        dates = arrays.take(cells, iso)  # As text, these sort by their days.
        sides[iso[arrays.view(pc.indices_nonzero(pc.less(dates, before)))]] = -1
        sides[iso[arrays.view(pc.indices_nonzero(pc.greater(dates, after)))]] = 1
    return sides


def _indices_matching(cells: pa.Array, pattern: str) -> Ints:
    import pyarrow.compute as pc  # It is slow to import, and few commands need it.

    return arrays.view(pc.indices_nonzero(pc.match_substring_regex(cells, pattern)))


def _members_of(cell: str) -> list[str]:
    """Return the members of a list, at any depth and without its nulls. Any other cell is its own only member."""
    if not cell.startswith(("[", "{")):
        return [cell]
    with suppress(ValueError, RecursionError):
        return _flatten(_JSON.decode(cell))
    if _PRINTED_LIST.fullmatch(cell):
        return [single + double for single, double in re.findall(_PRINTED_STRING, cell)]
    return [cell]  # Such as [deleted].


def _flatten(value: Any) -> list[str]:
    if isinstance(value, dict):
        raise IncomparableError(
            "holds an object", "Tokenize again with the path of one value, such as meta.score, in corpus.keep_fields."
        )
    if isinstance(value, list):
        return [member for item in value for member in _flatten(item)]
    return [] if value in (None, "NaN") else [str(value)]


def _holds(relation: Any, cell: str, value: Value) -> bool:
    """Return whether a relation such as `operator.lt` holds between a cell and a value, in the type that they share."""
    if value.number is not None and (number := _read_number(cell)) is not None:
        bound = value.number if isinstance(number, Decimal) else _round_to_32_bits(float(value.number))
        return bool(relation(number, bound))

    cell_word = cell.strip().lower()
    value_word = value.text.lower()
    if cell_word in TRUTHS and value.number is not None:
        return bool(relation(int(TRUTHS[cell_word]), value.number))
    is_truth = cell_word in TRUTHS or value.type_name == "true or false"
    if is_truth and cell_word in _LOOSE_TRUTHS and value_word in _LOOSE_TRUTHS:
        return bool(relation(_LOOSE_TRUTHS[cell_word], _LOOSE_TRUTHS[value_word]))

    if YEAR_AND_PART.fullmatch(value.text) and YEAR_AND_PART.fullmatch(cell):
        return bool(relation(cell, value.text))
    if len(value.dates) == 1 and (readings := read_date(cell)):
        return _holds_in_time(relation, readings, value.dates[0])
    if value.type_name:
        raise IncomparableError(f"is not {value.type_name}")
    return bool(relation(cell, value.text))


def _read_number(cell: str) -> Decimal | float | None:
    """Return the number in a cell, or None. It is a Python float only if the cell was a 32-bit float.

    Such a cell was widened to 64 bits before it was written. That shows: it is exact in 32 bits, and yet is written
    with more digits than 32 bits need. A short one such as 2.5 compares alike at either precision.
    """
    if not _NUMBER.fullmatch(cell):
        return None
    is_long_fraction = len(cell) > 9 and "." in cell and not cell.endswith(".0")
    if is_long_fraction:
        wide = float(cell)
        if _round_to_32_bits(wide) == wide and float(str(np.float32(wide))) != wide:
            return wide
    return Decimal(cell)


def _round_to_32_bits(number: float) -> float:
    return array("f", [number])[0]


def _holds_in_time(relation: Any, readings: tuple[Period, ...], bound: Period) -> bool:
    """Compare a cell's date with a value's. Any moment within the value's period counts as equal to it."""
    if bound.order:  # The value shows how such dates are written.
        readings = tuple(reading for reading in readings if reading.order in (None, bound.order))
        if not readings:
            raise IncomparableError(
                f"does not have the {bound.order} first, as the condition's date does",
                "Write the condition's date as the cells write theirs.",
            )
    verdicts = set()
    for reading in readings:
        # A day counts as its start. Of a month or a year, the first and the last day must agree.
        last_day = reading.first + timedelta((reading.last - reading.first).days)
        for moment in (reading.first, last_day):
            side = -1 if moment < bound.first else int(moment > bound.last)
            verdicts.add(bool(relation(side, 0)))
    if len(verdicts) == 1:
        return verdicts.pop()
    if len(readings) > 1:
        raise IncomparableError(
            "may have the day or the month first",
            "Write the condition's date as the cells write theirs, with a day above 12: 12/31/2023 or 31/12/2023.",
        )
    raise IncomparableError("is too rough a date to tell", "Give the condition a month or a year, as the cell has.")
