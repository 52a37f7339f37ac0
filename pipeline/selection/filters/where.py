"""Leave out documents whose fields fail a condition of `select.where`, such as `score>=3` or `language in en,de`.

This module parses the conditions, and applies them in their order. `cells.py` says how a cell is compared with a value.
A missing value meets no condition.

The syntax is strict, because a misread condition keeps or drops documents without a sign. `score>=3k` or
`score>1 and score<4` could be taken as comparisons with a text, and are refused.

A match is the index of the first condition that a document fails.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError
from pipeline.output.legacy import placeholders_in_kept_fields
from pipeline.read.items import name_of_row
from pipeline.selection.filters.cells import ORDERINGS, UNCLEAR, Comparison, IncomparableError, Value
from pipeline.selection.filters.filter import NO_MATCH, Filter, Reason
from pipeline.selection.sources import MixInput, Sources

_CONDITION = re.compile(
    r"""
    \s* (?P<field> [^<>=!]+? )
    \s* (?P<operator> == | != | <= | >= | < | > | (?<=\s) not \s+ in (?=\s) | (?<=\s) in (?=\s) )
    \s* (?P<value> [^<>=\s] .*? ) \s*
    """,
    re.VERBOSE,
)
_QUOTED = re.compile(r"""\"[^"]*"|'[^']*'""")
# A list of values may be written in any of these.
_BRACKETS = "[](){}"
# Signs that a value holds a second condition.
_SECOND_CONDITION = re.compile(r"[<>]|[=!]=|&&|\|\||\s(and|or)\s", re.IGNORECASE)
# Such as 3k, 50% or 1,000.
_NEARLY_A_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(\s*[a-z%]+|([,_ ]\d+)+)", re.IGNORECASE)
# One value of a list. A comma in quotes is part of it.
_LISTED_VALUE = re.compile(rf"\s*(?:{_QUOTED.pattern})\s*(?=,|\Z)|[^,]+")
_MAX_QUOTED_CHARACTERS = 100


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

    def settings(self) -> dict[str, Any]:
        # Raise this when a cell is compared in another way, so that folders which used conditions are made anew.
        return {"where_revision": 3}

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        matches = np.full(len(candidates), NO_MATCH)
        for index in self.conditions_of_source[source.name]:
            # A condition sees only the rows that are left, so an earlier one can take away cells that would stop it.
            left = np.flatnonzero(matches == NO_MATCH)
            is_met = self.conditions[index].met_in(rows, candidates[left], source)
            matches[left[~is_met]] = index
        return matches

    def describe(self, matches: Ints) -> list[str | None]:
        return [self.conditions[index].text for index in matches.tolist()]

    def listed_matches(self, counts: Counter[int]) -> list[int]:
        """List every condition, also one that leaves nothing out."""
        return list(range(len(self.conditions)))


@dataclass(frozen=True)
class Condition:
    """One parsed condition, with its text as the user wrote it."""

    text: str
    field: str
    comparison: Comparison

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
        is_list = operator_text.endswith("in")
        written = _LISTED_VALUE.findall(parts["value"].strip(_BRACKETS)) if is_list else [parts["value"]]
        values = tuple(map(Value.parse, written))
        if not values:
            raise ConfigError(f"{key} has {text!r}, which lists no value.", "Write it as 'language in en,de'.")
        if parts["field"] == "length" and any(value.number is None for value in values):
            raise ConfigError(f"{key} has {text!r}, and a length is a number.", "Write it in digits, as length<1000.")
        for value in values:
            if len(value.dates) > 1 and (operator_text in ORDERINGS or not value.is_quoted):
                raise ConfigError(
                    f"{key} has {text!r}, and {value.text} may have the day or the month first.",
                    "Write it as YYYY-MM-DD.",
                )
        comparison = Comparison(operator_text, values, of_names=parts["field"] in ("id", "source"))
        return cls(text.strip(), parts["field"], comparison)

    def met_in(self, rows: pa.RecordBatch, chosen: Ints, source: MixInput) -> Mask:
        """Say which of the chosen rows meet the condition. Each distinct cell is tested only once."""
        cells = arrays.take(source.cells(rows, self.field), chosen).dictionary_encode(null_encoding="encode")
        distinct_of_row = arrays.view(cells.indices)
        manifest = source.snapshot.manifest
        placeholders = (
            [] if self.comparison.of_names else placeholders_in_kept_fields(manifest.recipe, manifest.software)
        )
        verdicts = self.comparison.clear_verdicts(cells.dictionary)
        unclear = np.flatnonzero(verdicts == UNCLEAR)
        is_met: list[bool] = []
        for index, cell in zip(unclear.tolist(), arrays.take(cells.dictionary, unclear).to_pylist(), strict=True):
            try:
                if placeholders and cell and any(placeholder in cell for placeholder in placeholders):
                    raise IncomparableError("an earlier release has masked", "Refresh the output with `tokenmill run`.")
                is_met.append(self.comparison.is_met_by(cell))
            except IncomparableError as error:
                row = int(chosen[np.argmax(distinct_of_row == index)])
                raise self._stop(error, cell, f"{name_of_row(rows, row)} in {source.snapshot.storage.root}") from None
        verdicts[unclear] = is_met
        return verdicts[distinct_of_row] > 0

    def _stop(self, error: IncomparableError, cell: str, document: str) -> ConfigError:
        shown = repr(cell[:_MAX_QUOTED_CHARACTERS])
        usual_remedy = (
            f"Leave such documents out with an earlier condition, such as {self.field} != {shown}. "
            "Or put the value in quotes, to compare it as text."
        )
        return ConfigError(
            f"The condition {self.text!r} cannot judge {document}: its {self.field} is {shown}, which {error.reason}.",
            error.remedy or usual_remedy,
        )


def _is_likely_a_mistake(operator_text: str, value: str) -> bool:
    """Whether a value could be compared as text, but was hardly meant so."""
    unquoted = _QUOTED.sub("x", value)
    if _SECOND_CONDITION.search(unquoted):
        return True
    if operator_text.endswith("in"):
        # A list without commas, such as `in en de`.
        return "," not in unquoted and len(unquoted.strip(_BRACKETS).split()) > 1
    return operator_text in ORDERINGS and bool(_NEARLY_A_NUMBER.fullmatch(unquoted))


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
