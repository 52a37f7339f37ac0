"""Leave out documents whose fields fail a condition of `select.where`, such as `score>=3` or `language in en,de`.

An output stores every kept field as text, so the condition's value decides how to compare: as numbers if it is a
number, and as text otherwise or if it is in quotes. A missing value meets no condition.

The syntax is strict, because a misread condition keeps or drops documents without a sign. `score>=3k` or
`score>1 and score<4` could be taken as comparisons with a text, and are refused.

A match is the index of the first condition that a document fails.
"""

import operator
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError
from pipeline.selection.filters.filter import NO_MATCH, Filter, Reason
from pipeline.selection.sources import MixInput, Sources

# Numbers are decimals, since a float would make long ids that differ in their last digit equal.
Value = Decimal | str

_CONDITION = re.compile(
    r"""
    \s* (?P<field> [^<>=!]+? )
    \s* (?P<operator> == | != | <= | >= | < | > | (?<=\s) not \s+ in (?=\s) | (?<=\s) in (?=\s) )
    \s* (?P<value> [^<>=\s] .*? ) \s*
    """,
    re.VERBOSE,
)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?\s*", re.ASCII | re.IGNORECASE)
_QUOTED = re.compile(r"""\"[^"]*"|'[^']*'""")
# A list of values may be written in any of these.
_BRACKETS = "[](){}"
# Signs that a value holds a second condition.
_SECOND_CONDITION = re.compile(r"[<>]|[=!]=|&&|\|\||\s(and|or)\s", re.IGNORECASE)
# Such as 3k, 50% or 1,000.
_NEARLY_A_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(\s*[a-z%]+|([,_ ]\d+)+)", re.IGNORECASE)
# JSON, Python and spreadsheets each spell a boolean in their own way.
_BOOLEAN_SPELLINGS = {word: (word, word.title(), word.upper()) for word in ("true", "false")}


@dataclass(frozen=True)
class WhereFilter(Filter):
    """Leaves out the documents that fail a condition of `select.where`, or of their source's own `where`."""

    reason: ClassVar[Reason] = Reason("where", "failing a condition")

    # The distinct conditions of all sources.
    conditions: list["Condition"]
    # For each source's name, the indices of the conditions that apply to it.
    conditions_of_source: dict[str, list[int]]

    @classmethod
    def configure(cls, sources: Sources, options: SelectConfig) -> Self | None:
        index_of: dict[Condition, int] = {}
        conditions_of_source: dict[str, list[int]] = {}
        for source in sources.inputs:
            indices = conditions_of_source[source.name] = []
            texts_by_key = {"select.where": options.where, f"mix.sources.{source.name}.where": source.options.where}
            for key, texts in texts_by_key.items():
                for text in _rejoin_lists(texts):
                    condition = Condition.parse(text, key)
                    source.require_column(condition.field, f"{key} has {condition.text!r}, and", also=("length",))
                    indices.append(index_of.setdefault(condition, len(index_of)))
        return cls(list(index_of), conditions_of_source) if index_of else None

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        matches = np.full(len(rows), NO_MATCH)
        # Go backwards, so that the first failed condition is written last.
        for index in reversed(self.conditions_of_source[source.name]):
            condition = self.conditions[index]
            if condition.field == "length":
                column = arrays.numbers(source.reader.document_lengths(rows))
            else:
                column = rows[condition.field]
            matches[~condition.met_in(column)] = index
        return matches[candidates]

    def describe(self, matches: Ints) -> list[str | None]:
        return [self.conditions[index].text for index in matches.tolist()]

    def listed_matches(self, counts: Counter[int]) -> list[int]:
        """List every condition, also one that leaves nothing out."""
        return list(range(len(self.conditions)))


@dataclass(frozen=True)
class Condition:
    """One parsed condition. `values` has a single value unless the operator is `in` or `not in`."""

    text: str
    field: str
    operator: str
    values: tuple[Value, ...]

    @classmethod
    def parse(cls, text: str, key: str) -> "Condition":
        """Parse a condition that was given in the configuration key `key`."""
        parts = _CONDITION.fullmatch(text)
        if not parts or _is_likely_a_mistake(parts["operator"], parts["value"]):
            raise ConfigError(
                f"{key} has {text!r}, which is not a condition.",
                "Write each as FIELD OPERATOR VALUE, with one of ==, !=, <, <=, >, >=, in, not in: "
                f"{key}=['score>=3','language in en,de']. A value in quotes is text, whatever it holds.",
            )
        operator_text = " ".join(parts["operator"].split())
        if operator_text.endswith("in"):
            values = tuple(map(_parse_value, parts["value"].strip(_BRACKETS).split(",")))
        else:
            values = (_parse_value(parts["value"]),)
        if parts["field"] == "length" and any(isinstance(value, str) for value in values):
            raise ConfigError(f"{key} has {text!r}, and a length is a number.", "Write it in digits, as length<1000.")
        return cls(text.strip(), parts["field"], operator_text, values)

    def met_in(self, column: pa.Array) -> Mask:
        """Say which cells of a column meet the condition. Each distinct value is tested only once."""
        cells = column.dictionary_encode(null_encoding="encode")
        is_met = np.array([self._is_met_by(cell) for cell in cells.dictionary.to_pylist()], bool)
        return is_met[arrays.view(cells.indices)]

    def _is_met_by(self, cell: object) -> bool:
        if cell is None or cell == "":
            return False
        text = str(cell)
        if self.operator in _ORDERINGS:
            (bound,) = self.values
            value = text if isinstance(bound, str) else _number_or_text(text)
            # A cell that is not a number is neither above nor below one.
            return type(value) is type(bound) and bool(_ORDERINGS[self.operator](value, bound))
        readings = (text, _number_or_text(text), *_BOOLEAN_SPELLINGS.get(text.lower(), ()))
        is_among_values = any(reading in self.values for reading in readings)
        return is_among_values if self.operator in ("==", "in") else not is_among_values


def _number_or_text(text: str) -> Value:
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def _parse_value(text: str) -> Value:
    """Parse a value of a condition. In quotes, even digits are text."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else _number_or_text(text)


def _is_likely_a_mistake(operator_text: str, value: str) -> bool:
    """Whether a value could be compared as text, but was hardly meant so."""
    unquoted = _QUOTED.sub("x", value)
    if _SECOND_CONDITION.search(unquoted):
        return True
    if operator_text.endswith("in"):
        # A list without commas, such as `in en de`.
        return "," not in unquoted and len(unquoted.strip(_BRACKETS).split()) > 1
    return operator_text in _ORDERINGS and bool(_NEARLY_A_NUMBER.fullmatch(unquoted))


def _rejoin_lists(texts: list[str]) -> list[str]:
    """Turn ["language in en", "de"] back into ["language in en,de"].

    A shell removes the quotes in `select.where=['language in en,de']`, and the comma then splits the key's list.
    """
    joined: list[str] = []
    for text in map(str, texts):
        follows_a_list = bool(joined) and re.search(r"\sin\s", joined[-1])
        has_operator = re.search(r"[<>=]|\sin\s", text)
        if follows_a_list and not has_operator:
            joined[-1] += f",{text}"
        else:
            joined.append(text)
    return joined
