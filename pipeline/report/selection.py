"""The terminal tables, until cli/text.py takes them from selection/report.py."""

from typing import Any

import msgspec

from pipeline.errors import plural
from pipeline.report.formatting import one_line, percent, table
from pipeline.stats.model import REASONS, SelectFigures, SourceFigures
from pipeline.stats.sources import ratio

_EXCERPT_CHARACTERS = 700
_LEAD_CHARACTERS = 150
_MOST_CHARACTERS = 400_000


def source_table(sources: list[Any]) -> list[str]:
    rows = [
        [
            source.name,
            *(f"{count:,}" for count in (source.available_tokens, source.tokens)),
            f"{source.epochs:.2f}",
            f"{source.share:.2%}",
            *(f"{count:,}" for count in (source.documents, source.validation_documents)),
        ]
        for source in sources
    ]
    return table([["source", "tokens available", "taken", "passes", "share", "documents", "held out"], *rows])


def _total(figures: SourceFigures | SelectFigures) -> int:
    return sum(msgspec.structs.astuple(figures.removed))


def stage_tables(stages: list[Any]) -> list[str]:
    return [line for stage in stages for line in ("", f"Stage {stage.name}:", *source_table(stage.sources))]


def removal_tables(figures: Any) -> list[str]:
    lines = []
    if reasons := {reason: words for reason, words in REASONS.items() if getattr(figures.removed, reason)}:
        rows = [
            [s.name, *(f"{getattr(s.removed, r):,}" for r in reasons), percent(ratio(_total(s), s.considered))]
            for s in figures.sources
        ]
        lines += ["", *table([["left out of", *reasons.values(), "share"], *rows])]
    if rows := [[one_line(rule.match), rule.reason, f"{rule.removed:,}"] for rule in figures.rules if rule.removed]:
        lines += ["", *table([["rule", "filter", "documents left out"], *rows])]
    if unspaced := sum(source.unspaced for source in figures.sources):
        lines.append(f"In scripts without spaces, so not judged by their words: {plural(unspaced, 'document')}.")
    if figures.benchmarks:
        rows = [
            [one_line(b.name), *(f"{n:,}" for n in (b.items, b.strings, b.unchecked, b.removed))]
            for b in figures.benchmarks
        ]
        lines += ["", *table([["benchmark", "items", "strings", "too short to check", "documents left out"], *rows])]
    return lines
