"""A selection as tables for a terminal, and as a page with the documents that it leaves out."""

import re
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import msgspec

from pipeline.errors import plural
from pipeline.report.html import render
from pipeline.report.terminal import one_line, percent, table
from pipeline.stats.model import REASONS, SelectFigures, SourceFigures, StageFigures
from pipeline.stats.sources import ratio
from pipeline.words.fold import WORD
from pipeline.words.sketches import RUN_WORDS

_EXCERPT_CHARACTERS = 700
_LEAD_CHARACTERS = 150
_MOST_CHARACTERS = 400_000


def source_table(sources: list[SourceFigures]) -> list[str]:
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


def stage_tables(stages: list[StageFigures]) -> list[str]:
    return [line for stage in stages for line in ("", f"Stage {stage.name}:", *source_table(stage.sources))]


def removal_tables(figures: SelectFigures) -> list[str]:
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


@dataclass(frozen=True)
class Shown:
    place: str
    text: str


@dataclass(frozen=True)
class Cluster:
    """The document that stayed, and how many went for it."""

    copies: int
    document: Shown


@dataclass(frozen=True)
class Example:
    reason: str
    removed: Shown
    match: Shown

    def sides(self) -> list[tuple[str, list[tuple[str, bool]]]]:
        """Each place with an excerpt in stretches. What is marked is shared in a leak, and differs in a copy."""
        pairs = ((self.removed, self.match), (self.match, self.removed))
        return [
            (ours.place, _excerpt(ours.text, theirs.text, self.reason not in ("exact", "near")))
            for ours, theirs in pairs
        ]


@dataclass(frozen=True)
class Borderline:
    """The document that is closest to a rule's threshold, of those that it leaves out or of those that stay."""

    rule: str
    threshold: float
    fails: bool
    value: float
    document: Shown


@dataclass(frozen=True)
class Page:
    """`special` and `whitespace` say how often the model will see those tokens."""

    figures: SelectFigures
    settings: dict[str, Any]
    clusters: list[Cluster]
    examples: list[Example]
    borderline: list[Borderline]
    special: dict[str, int]
    whitespace: dict[str, int]


def render_selection(page: Page) -> bytes:
    considered = sum(source.considered for source in page.figures.sources)
    idle = {"where", "domain", "quality"} - {rule.reason for rule in page.figures.rules}
    figures = {"considered": considered, "total": _total, "ratio": ratio}
    return render("selection.html.jinja", page=page, reasons=REASONS, idle=idle, **figures)


def _runs(text: str) -> tuple[list[re.Match[str]], list[tuple[str, ...]]]:
    words = list(WORD.finditer(text[:_MOST_CHARACTERS]))
    folded = [word[0].casefold() for word in words]
    return words, [tuple(folded[n : n + RUN_WORDS]) for n in range(max(1, len(words) - RUN_WORDS + 1))]


def _excerpt(text: str, other: str, marks_shared: bool) -> list[tuple[str, bool]]:
    """Around the longest stretch that is marked."""
    (words, runs) = _runs(text)
    theirs = set(_runs(other)[1])
    shared = {start + n for start, run in enumerate(runs) if run in theirs for n in range(len(run))}
    groups = (
        list(own) for is_shared, own in groupby(range(len(words)), shared.__contains__) if is_shared == marks_shared
    )
    marked = [(words[own[0]].start(), words[own[-1]].end()) for own in groups]
    start = max(0, max(marked, key=lambda span: span[1] - span[0], default=(0, 0))[0] - _LEAD_CHARACTERS)
    end = start + _EXCERPT_CHARACTERS
    borders = [start, *(min(max(place, start), end) for span in marked for place in span), end]
    stretches = [(text[a:b], bool(n % 2)) for n, (a, b) in enumerate(pairwise(borders)) if a < b]
    return [("… " * (start > 0), False), *stretches, (" …" * (end < len(text)), False)]
