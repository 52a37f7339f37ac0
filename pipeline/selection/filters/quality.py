"""The quality rules: a measure of each document, which is stored with its part, and a threshold."""

import difflib
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError, RefusedError
from pipeline.progress import log
from pipeline.selection.sources import MixInput, Sources
from pipeline.words.phrases import NONE
from pipeline.words.repeats import REPEATED_SIZES, Floats

# The column that a batch gets for this filter: a struct of all measures.
MEASURES = "quality measures"


@dataclass(frozen=True)
class Rule:
    """A document stays if its measure is at most the threshold or, for a `floor`, at least."""

    rule_set: str
    name: str
    threshold: float | None
    floor: bool = False

    @property
    def measure(self) -> str:
        return self.name.removeprefix("min_").removeprefix("max_")

    def values(self, measures: pa.RecordBatch | pa.StructArray) -> Floats:
        column = measures.field(self.measure) if isinstance(measures, pa.StructArray) else measures[self.measure]
        return np.asarray(arrays.view(column), np.float64)

    def fails(self, values: Floats, threshold: float) -> Mask:
        return values < threshold if self.floor else values > threshold


# As in datatrove 0.10.1, but for `stop_words`, which would leave out every language but English.
RULES = [
    Rule("gopher", "min_words", 50, floor=True),
    Rule("gopher", "max_words", 100_000),
    Rule("gopher", "min_word_length", 3, floor=True),
    Rule("gopher", "max_word_length", 10),
    Rule("gopher", "hashes", 0.1),
    Rule("gopher", "ellipses", 0.1),
    Rule("gopher", "bullet_lines", 0.9),
    Rule("gopher", "ellipsis_lines", 0.3),
    Rule("gopher", "alphabetic_words", 0.8, floor=True),
    Rule("gopher", "stop_words", None, floor=True),
    Rule("repetition", "repeated_paragraphs", 0.3),
    Rule("repetition", "repeated_paragraph_chars", 0.2),
    Rule("repetition", "repeated_lines", 0.3),
    Rule("repetition", "repeated_line_chars", 0.2),
    *(Rule("repetition", f"top_{size}gram", most) for size, most in ((2, 0.2), (3, 0.18), (4, 0.16))),
    *(Rule("repetition", f"repeated_{size}grams", (20 - size) / 100) for size in REPEATED_SIZES),
    Rule("fineweb", "punctuated_lines", 0.12, floor=True),
    Rule("fineweb", "short_lines", 0.67),
    Rule("fineweb", "copied_line_chars", 0.01),
    Rule("fineweb", "newlines", 0.3),
]


@dataclass(frozen=True)
class QualityFilter:
    """`thresholds` has, for each source that it judges, the threshold of each rule in force, by the rule's number."""

    reason: ClassVar[str] = "quality"
    thresholds: dict[str, dict[int, float]]

    @classmethod
    def of(cls, sources: Sources, options: SelectConfig) -> "QualityFilter":
        _check_thresholds(options.thresholds)
        thresholds = {}
        for source in sources.inputs:
            if rule_sets := options.quality if source.options.quality is None else source.options.quality:
                _require_text(source, sources.is_mix)
                own = {n: options.thresholds.get(r.name, r.threshold) for n, r in enumerate(RULES)}
                thresholds[source.name] = {
                    number: value
                    for number, value in own.items()
                    if value is not None and RULES[number].rule_set in rule_sets
                }
        in_use = {RULES[number].rule_set for own in thresholds.values() for number in own}
        for rule in RULES:
            if options.thresholds.get(rule.name) is not None and rule.rule_set not in in_use:
                log.warning("no effect without %s in select.quality: select.thresholds.%s", rule.rule_set, rule.name)
        return cls(thresholds)

    @property
    def in_force(self) -> dict[int, float]:
        return dict(sorted(item for own in self.thresholds.values() for item in own.items()))

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        matches = np.full(len(rows), NONE)
        for number, threshold in reversed(self.thresholds.get(source.name, {}).items()):
            matches[RULES[number].fails(RULES[number].values(rows[MEASURES]), threshold)] = number
        return matches[candidates]

    def describe(self, matches: Ints) -> list[str | None]:
        return [RULES[number].name for number in matches.tolist()]


def _check_thresholds(thresholds: dict[str, float | None]) -> None:
    names = [rule.name for rule in RULES]
    for name, value in thresholds.items():
        if name not in names:
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise ConfigError(f"select.thresholds.{name} names no rule.", f"The nearest rule is {nearest}.")
        if value is not None and not 0 <= value < math.inf:
            raise ConfigError(f"select.thresholds.{name}={value} is out of range.", "Give 0 or more, or null for none.")


def _require_text(source: MixInput, is_mix: bool) -> None:
    way = f"Spare it with mix.sources.{source.name if is_mix else 'NAME'}.quality=[], or drop select.quality."
    if source.is_chat:
        raise RefusedError(
            f"select.quality is for web text, and would leave out good conversations of {source.name}.", way
        )
    if source.added_start is None:
        raise RefusedError(
            f"select.quality needs the text's lines, and the ids of {source.snapshot.manifest.tokenizer.origin} "
            "do not give them back.",
            f"Filter with an output of another tokenizer, and list the ids as a blocklist. {way}",
        )
