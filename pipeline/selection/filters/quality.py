"""Leave out web pages of low quality, by the rules of Gopher and FineWeb (`select.quality`).

A rule compares one measure of a document, such as its count of words, with a threshold. `selection/words/quality.py`
computes the measures. That is the slow step, so it is done once for each part, and the output keeps the result among
its signatures. Trying another threshold then only compares numbers.

A match is the index in `RULES` of the first rule that a document fails.
"""

import difflib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError, RefusedError
from pipeline.progress import log
from pipeline.selection.filters.filter import NO_MATCH, Filter, NearThreshold, Reason
from pipeline.selection.signatures import Signatures, Signer
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.selection.words.of_rows import Chunk
from pipeline.selection.words.quality import Floats, measure

if TYPE_CHECKING:
    from pipeline.selection.figures import SelectFigures

# The column that `add_columns` gives a batch: a struct of all measures.
_MEASURES = "quality measures"


@dataclass(frozen=True)
class Rule:
    """A document passes if its measure is at most the threshold or, with `is_minimum`, at least the threshold."""

    rule_set: str
    name: str
    # None turns the rule off, unless `select.thresholds` gives it a value.
    default_threshold: float | None
    is_minimum: bool = False

    def values(self, measures: pa.StructArray) -> Floats:
        """Return this rule's measure of each document."""
        name = self.name.removeprefix("min_").removeprefix("max_")
        return np.asarray(arrays.view(measures.field(name)), np.float64)

    def fails(self, values: Floats, threshold: float) -> Mask:
        """NaN, which stands for a measure that does not suit the document's script, passes either way."""
        return values < threshold if self.is_minimum else values > threshold


# The thresholds are those of datatrove 0.10.1, except that `stop_words` is off: it keeps only English.
RULES = [
    Rule("gopher", "min_words", 50, is_minimum=True),
    Rule("gopher", "max_words", 100_000),
    Rule("gopher", "min_word_length", 3, is_minimum=True),
    Rule("gopher", "max_word_length", 10),
    Rule("gopher", "hashes", 0.1),
    Rule("gopher", "ellipses", 0.1),
    Rule("gopher", "bullet_lines", 0.9),
    Rule("gopher", "ellipsis_lines", 0.3),
    Rule("gopher", "alphabetic_words", 0.8, is_minimum=True),
    Rule("gopher", "stop_words", None, is_minimum=True),
    Rule("repetition", "repeated_paragraphs", 0.3),
    Rule("repetition", "repeated_paragraph_chars", 0.2),
    Rule("repetition", "repeated_lines", 0.3),
    Rule("repetition", "repeated_line_chars", 0.2),
    Rule("repetition", "top_2gram", 0.2),
    Rule("repetition", "top_3gram", 0.18),
    Rule("repetition", "top_4gram", 0.16),
    Rule("repetition", "repeated_5grams", 0.15),
    Rule("repetition", "repeated_6grams", 0.14),
    Rule("repetition", "repeated_7grams", 0.13),
    Rule("repetition", "repeated_8grams", 0.12),
    Rule("repetition", "repeated_9grams", 0.11),
    Rule("repetition", "repeated_10grams", 0.1),
    Rule("fineweb", "punctuated_lines", 0.12, is_minimum=True),
    Rule("fineweb", "short_lines", 0.67),
    Rule("fineweb", "copied_line_chars", 0.01),
    Rule("fineweb", "newlines", 0.3),
]


@dataclass(frozen=True)
class QualityFilter(Filter):
    """Leaves out the documents that fail a quality rule. Each source of a mix can have rule sets of its own."""

    reason: ClassVar[Reason] = Reason("quality", "of low quality", examples=0)

    # For the name of each source that is judged: the threshold of each rule in force, by the rule's index.
    thresholds: dict[str, dict[int, float]]
    # This is set by `with_signatures`.
    measures: Signatures | None = None

    @classmethod
    def configure(cls, sources: Sources, options: SelectConfig) -> Self | None:
        _check_thresholds(options.thresholds)
        thresholds = {}
        for source in sources.inputs:
            rule_sets = options.quality if source.options.quality is None else source.options.quality
            if rule_sets:
                _require_prose(source, sources.is_mix)
                thresholds[source.name] = _thresholds_in_force(rule_sets, options.thresholds)
        _warn_of_unused_thresholds(options.thresholds, thresholds)
        return cls(thresholds) if thresholds else None

    def signer(self) -> Signer:
        return _QualitySigner(frozenset(self.thresholds))

    def with_signatures(self, signatures: Signatures) -> Self:
        return replace(self, measures=signatures.only("quality"))

    def add_columns(self, group: PartGroup, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        assert self.measures is not None
        if not self.measures.has(group, "quality"):
            yield from batches
            return
        for rows, measures in zip(batches, self._measures_of(group), strict=True):
            yield rows.append_column(_MEASURES, measures)

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        matches = np.full(len(rows), NO_MATCH)
        # Go backwards, so that the first failed rule is written last.
        for index, threshold in reversed(self.thresholds.get(source.name, {}).items()):
            rule = RULES[index]
            matches[rule.fails(rule.values(rows[_MEASURES]), threshold)] = index
        return matches[candidates]

    def count_unspaced(self, rows: pa.RecordBatch, included: Mask) -> int:
        if _MEASURES not in rows.schema.names:
            return 0
        word_counts = arrays.view(rows[_MEASURES].field("words"))
        return int(np.isnan(word_counts)[included].sum())

    def describe(self, matches: Ints) -> list[str | None]:
        return [RULES[index].name for index in matches.tolist()]

    def listed_matches(self, counts: Counter[int]) -> list[int]:
        """List every rule in force, also one that leaves nothing out."""
        return sorted(set().union(*self.thresholds.values()))

    def near_thresholds(self, group: PartGroup, source: MixInput, matches: Ints, stays: Mask) -> list[NearThreshold]:
        thresholds = self.thresholds.get(source.name)
        if not thresholds:
            return []
        found = []
        start = 0
        for measures in self._measures_of(group):
            batch = slice(start, start + len(measures))
            for index, threshold in thresholds.items():
                values = RULES[index].values(measures)
                failing = np.flatnonzero(matches[batch] == index)
                passing = np.flatnonzero(stays[batch] & ~np.isnan(values))
                for fails, side in ((True, failing), (False, passing)):
                    if len(side):
                        closest = int(side[np.argmin(abs(values[side] - threshold))])
                        found.append(NearThreshold(index, fails, float(values[closest]), threshold, start + closest))
            start = batch.stop
        return found

    def warn(self, figures: "SelectFigures") -> None:
        for source in figures.sources:
            if source.removed.quality > source.considered / 2:
                log.warning("the quality rules leave out over half of %s; they are meant for web prose", source.name)

    def _measures_of(self, group: PartGroup) -> Iterator[pa.StructArray]:
        """Yield the measures of each batch of the group's rows."""
        assert self.measures is not None
        for measures in self.measures.read([group], "quality"):
            yield measures.to_struct_array()


@dataclass(frozen=True)
class _QualitySigner(Signer):
    """Gives every measure of each document, whichever rules are in force."""

    kind = "quality"
    revision = 2
    compression = "zstd"

    source_names: frozenset[str]

    def applies_to(self, source: MixInput) -> bool:
        return source.name in self.source_names

    def columns(self, chunk: Chunk, source: MixInput) -> dict[str, pa.Array]:
        texts = chunk.texts.without_leading_spaces(len(source.reader.added_prefix or ""))
        return {name: arrays.numbers(values) for name, values in measure(texts).items()}


def _thresholds_in_force(rule_sets: list[str], overrides: dict[str, float | None]) -> dict[int, float]:
    thresholds = {}
    for index, rule in enumerate(RULES):
        threshold = overrides.get(rule.name, rule.default_threshold)
        if rule.rule_set in rule_sets and threshold is not None:
            thresholds[index] = threshold
    return thresholds


def _check_thresholds(overrides: dict[str, float | None]) -> None:
    names = [rule.name for rule in RULES]
    for name, value in overrides.items():
        if name not in names:
            (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
            raise ConfigError(f"select.thresholds.{name} names no rule.", f"The nearest rule is {nearest}.")
        if value is not None and not 0 <= value < math.inf:
            raise ConfigError(
                f"select.thresholds.{name}={value} is out of range.", "Give 0 or more, or null to turn the rule off."
            )


def _warn_of_unused_thresholds(overrides: dict[str, float | None], in_force: dict[str, dict[int, float]]) -> None:
    rules_in_force: set[int] = set().union(*in_force.values())
    for index, rule in enumerate(RULES):
        if overrides.get(rule.name) is not None and index not in rules_in_force:
            log.warning("no effect without %s in select.quality: select.thresholds.%s", rule.rule_set, rule.name)


def _require_prose(source: MixInput, is_mix: bool) -> None:
    """Refuse a source that the rules would misjudge."""
    name_in_mix = source.name if is_mix else "NAME"
    remedy = f"Exempt it with mix.sources.{name_in_mix}.quality=[], or leave out select.quality."
    if not source.reader.is_prose:
        raise RefusedError(
            f"select.quality is for web text, and would leave out good {source.reader.noun} of {source.name}.", remedy
        )
    if not source.reader.decodes_faithfully:
        raise RefusedError(
            f"select.quality needs the text's lines, and the ids of {source.snapshot.manifest.tokenizer.origin} "
            "do not give them back.",
            f"Filter with an output of another tokenizer, and list the ids as a blocklist. {remedy}",
        )
