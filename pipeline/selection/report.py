"""Present a selection: as tables for the terminal, and as the page report.html.

The tables need only the selection's figures, and `pack` and `export` print them too. The page also shows documents,
which examples.py chooses. Its layout is the template `report/selection.html.jinja`.
"""

import re
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from pipeline.errors import plural
from pipeline.report.formatting import one_line, percent, table
from pipeline.report.html import render
from pipeline.selection.figures import SelectFigures, SourceFigures, StageFigures
from pipeline.selection.filters import COPY_REASONS, REASONS
from pipeline.selection.filters.filter import Reason
from pipeline.selection.words.fold import WORD
from pipeline.selection.words.sketches import RUN_WORDS
from pipeline.stats.sources import ratio

# An excerpt has this many characters, and starts a little before its longest marked passage.
_EXCERPT_CHARACTERS = 700
_LEAD_CHARACTERS = 150
# Of a huge document, only the start is compared with the other side.
_MAX_COMPARED_CHARACTERS = 400_000


# The terminal


def source_table(sources: list[SourceFigures]) -> list[str]:
    rows = [["source", "tokens available", "taken", "passes", "share", "documents", "held out"]]
    for source in sources:
        rows.append(
            [
                source.name,
                f"{source.available_tokens:,}",
                f"{source.tokens:,}",
                f"{source.epochs:.2f}",
                f"{source.share:.2%}",
                f"{source.documents:,}",
                f"{source.validation_documents:,}",
            ]
        )
    return table(rows)


def stage_tables(stages: list[StageFigures]) -> list[str]:
    lines = []
    for stage in stages:
        lines += ["", f"Stage {stage.name}:", *source_table(stage.sources)]
    return lines


def removal_tables(figures: SelectFigures) -> list[str]:
    """Return the tables of what was left out: by source and reason, by rule, and by benchmark, if they have rows."""
    lines = []
    if figures.removed.total():
        lines += ["", *_reason_table(figures)]
    rules = [[one_line(rule.match), rule.reason, f"{rule.removed:,}"] for rule in figures.rules if rule.removed]
    if rules:
        lines += ["", *table([["rule", "filter", "documents left out"], *rules])]
    unspaced = sum(source.unspaced for source in figures.sources)
    if unspaced:
        lines.append(f"In scripts without spaces, so not judged by their words: {plural(unspaced, 'document')}.")
    if figures.benchmarks:
        lines += ["", *_benchmark_table(figures)]
    return lines


def _reason_table(figures: SelectFigures) -> list[str]:
    reasons = [reason for reason in REASONS if getattr(figures.removed, reason.name)]
    rows = [["left out of", *(reason.label for reason in reasons), "share"]]
    for source in figures.sources:
        counts = [f"{getattr(source.removed, reason.name):,}" for reason in reasons]
        rows.append([source.name, *counts, percent(ratio(source.removed.total(), source.considered))])
    return table(rows)


def _benchmark_table(figures: SelectFigures) -> list[str]:
    rows = [["benchmark", "items", "strings", "too short to check", "documents left out"]]
    for file in figures.benchmarks:
        counts = (file.items, file.strings, file.unchecked, file.removed)
        rows.append([one_line(file.name), *(f"{count:,}" for count in counts)])
    return table(rows)


# The page


@dataclass(frozen=True)
class Shown:
    """A text with its name, such as a document's file and row, or a benchmark's item."""

    name: str
    text: str


@dataclass(frozen=True)
class Cluster:
    """A document that stayed, and how many copies of it were left out."""

    copies: int
    document: Shown


class Passage(NamedTuple):
    text: str
    is_marked: bool


@dataclass(frozen=True)
class Example:
    """A removed document, beside what it matched: the copy that stayed, or what a filter found."""

    reason: Reason
    removed: Shown
    match: Shown

    @property
    def is_copy(self) -> bool:
        return self.reason in COPY_REASONS

    def sides(self) -> list[tuple[str, list[Passage]]]:
        """Return the name and an excerpt of both sides.

        Of two copies, what differs is marked. Otherwise what they share is marked, such as a benchmark's question.
        """
        marks_shared = not self.is_copy
        return [
            (self.removed.name, _excerpt(self.removed.text, self.match.text, marks_shared=marks_shared)),
            (self.match.name, _excerpt(self.match.text, self.removed.text, marks_shared=marks_shared)),
        ]


@dataclass(frozen=True)
class Borderline:
    """The document that is closest to a rule's threshold, among those that fail the rule or among those that stay."""

    reason: str
    rule: str
    threshold: float
    fails: bool
    value: float
    document: Shown


@dataclass(frozen=True)
class Page:
    """All that the report shows."""

    figures: SelectFigures
    # The `select.*` keys that are not at their defaults.
    settings: dict[str, Any]
    # The reasons that get a tile and a column.
    reasons: list[Reason]
    clusters: list[Cluster]
    examples: list[Example]
    borderline: list[Borderline]
    # How often the model will see each special token, and the commonest whitespace tokens.
    special: dict[str, int]
    whitespace: dict[str, int]


def render_selection(page: Page) -> bytes:
    considered = sum(source.considered for source in page.figures.sources)
    return render("selection.html.jinja", page=page, considered=considered, ratio=ratio)


def _excerpt(text: str, other: str, *, marks_shared: bool) -> list[Passage]:
    """Return the part of `text` around its longest marked passage, as marked and unmarked passages."""
    marked_spans = _marked_spans(text, other, marks_shared=marks_shared)
    longest_start, _ = max(marked_spans, key=lambda span: span[1] - span[0], default=(0, 0))
    start = max(0, longest_start - _LEAD_CHARACTERS)
    end = start + _EXCERPT_CHARACTERS

    # Between these edges, the passages are by turns unmarked and marked.
    inner_edges = [min(max(edge, start), end) for span in marked_spans for edge in span]
    passages = [Passage("… " if start > 0 else "", False)]
    for index, (passage_start, passage_end) in enumerate(pairwise([start, *inner_edges, end])):
        if passage_start < passage_end:
            passages.append(Passage(text[passage_start:passage_end], is_marked=index % 2 == 1))
    passages.append(Passage(" …" if end < len(text) else "", False))
    return passages


def _marked_spans(text: str, other: str, *, marks_shared: bool) -> list[tuple[int, int]]:
    """Return the spans of characters in `text` that `other` has too, or else those that it lacks.

    A word counts as shared if it lies in a run of five words that both texts have.
    """
    words = _find_words(text)
    other_runs = set(_runs(_find_words(other)))
    shared_words: set[int] = set()
    for first_word, run in enumerate(_runs(words)):
        if run in other_runs:
            shared_words.update(range(first_word, first_word + len(run)))

    spans = []
    for is_shared, group in groupby(range(len(words)), lambda index: index in shared_words):
        if is_shared == marks_shared:
            indices = list(group)
            spans.append((words[indices[0]].start(), words[indices[-1]].end()))
    return spans


def _find_words(text: str) -> list[re.Match[str]]:
    return list(WORD.finditer(text[:_MAX_COMPARED_CHARACTERS]))


def _runs(words: list[re.Match[str]]) -> list[tuple[str, ...]]:
    """Return the run of five words from each word, without case. Fewer words than that are a single run."""
    folded = [word[0].casefold() for word in words]
    run_count = max(1, len(words) - RUN_WORDS + 1)
    return [tuple(folded[start : start + RUN_WORDS]) for start in range(run_count)]
