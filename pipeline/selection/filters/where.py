"""Conditions on a document's fields, such as `score>=3`."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError
from pipeline.selection.sources import MixInput, Sources
from pipeline.words.phrases import NONE

_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(==|!=|<=|>=|<|>|(?<=\s)not\s+in(?=\s)|(?<=\s)in(?=\s))\s*([^<>=\s].*?)\s*")
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?\s*", re.ASCII | re.IGNORECASE)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_QUOTED = re.compile(r"""\"[^"]*"|'[^']*'""")
_FURTHER_CONDITION = re.compile(r"[<>]|[=!]=|&&|\|\||\s(and|or)\s", re.IGNORECASE)
_NEARLY_A_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(\s*[a-z%]+|([,_ ]\d+)+)", re.IGNORECASE)
_TRUTHS = {word: (word, word.title(), word.upper()) for word in ("true", "false")}
Value = Decimal | str


def _value(text: str) -> Value:
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def _given(text: str) -> Value:
    """In quotes, digits are text too."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else _value(text)


def _is_malformed(operator: str, value: str) -> bool:
    """Compared as text, such a value would keep or drop documents by chance."""
    bare = _QUOTED.sub("x", value)
    if operator.endswith("in") and "," not in bare and len(bare.strip("[](){}").split()) > 1:
        return True
    return bool(_FURTHER_CONDITION.search(bare) or (operator in _ORDERS and _NEARLY_A_NUMBER.fullmatch(bare)))


@dataclass(frozen=True)
class Condition:
    text: str
    field: str
    operator: str
    values: tuple[Value, ...]

    @classmethod
    def parse(cls, text: str, key: str) -> "Condition":
        if not (found := _CONDITION.fullmatch(text)) or _is_malformed(found[2], found[3]):
            raise ConfigError(
                f"{key} has {text!r}, which is not a condition.",
                "Write each as FIELD OPERATOR VALUE, with one of ==, !=, <, <=, >, >=, in, not in: "
                f"{key}=['score>=3','language in en,de']. A value in quotes is text, whatever it holds.",
            )
        values = found[3].strip("[](){}").split(",") if found[2].endswith("in") else [found[3]]
        given = tuple(map(_given, values))
        if found[1] == "length" and str in map(type, given):
            raise ConfigError(f"{key} has {text!r}, and a length is a number.", "Write it in digits, as length<1000.")
        return cls(text.strip(), found[1], " ".join(found[2].split()), given)

    def holds(self, cell: object) -> bool:
        if cell is None or cell == "":
            return False
        text = str(cell)
        if self.operator not in _ORDERS:
            is_among = any(form in self.values for form in (text, _value(text), *_TRUTHS.get(text.lower(), ())))
            return is_among == (self.operator in ("==", "in"))
        (bound,) = self.values
        own = text if isinstance(bound, str) else _value(text)
        return type(own) is type(bound) and bool(_ORDERS[self.operator](own, bound))

    def met_in(self, column: pa.Array) -> Mask:
        cells = column.dictionary_encode(null_encoding="encode")
        return np.array(list(map(self.holds, cells.dictionary.to_pylist())), bool)[arrays.view(cells.indices)]


def _parse_all(texts: list[str], key: str) -> Iterator[Condition]:
    """A shell takes away the quotes around `language in en,de`, and the list's commas then cut it."""
    joined: list[str] = []
    for text in map(str, texts):
        if joined and re.search(r"\sin\s", joined[-1]) and not re.search(r"[<>=]|\sin\s", text):
            joined[-1] += f",{text}"
        else:
            joined.append(text)
    return (Condition.parse(text, key) for text in joined)


@dataclass(frozen=True)
class WhereFilter:
    """`of_source` has the numbers of each source's conditions."""

    reason: ClassVar[str] = "where"
    conditions: list[Condition]
    of_source: dict[str, list[int]]

    @classmethod
    def of(cls, sources: Sources, options: SelectConfig) -> "WhereFilter":
        numbers: dict[Condition, int] = {}
        of_source: dict[str, list[int]] = {}
        for source in sources.inputs:
            given = {"select.where": options.where, f"mix.sources.{source.name}.where": source.options.where}
            for key, texts in given.items():
                for condition in _parse_all(texts, key):
                    source.require_column(condition.field, f"{key} has {condition.text!r}, and", also=("length",))
                    of_source.setdefault(source.name, []).append(numbers.setdefault(condition, len(numbers)))
        return cls(list(numbers), of_source)

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        matches = np.full(len(rows), NONE)
        for number in reversed(self.of_source.get(source.name, [])):
            field = self.conditions[number].field
            column = arrays.numbers(source.longest(rows)) if field == "length" else rows[field]
            matches[~self.conditions[number].met_in(column)] = number
        return matches[candidates]

    def describe(self, matches: Ints) -> list[str | None]:
        return [self.conditions[number].text for number in matches.tolist()]
