"""Show several tokenizers side by side, in a terminal or as a page. `compared.py` has the figures.

In this module a *column* is one tokenizer with its figures: an output, or a candidate that was measured on a sample.

Both forms lead with one table. It has a row for each group of documents and a column for each tokenizer, and says how
many more tokens that needs than the best of the row:

    language    text    gpt2   llama3     t5 !
    (all)      20 MB  +21.4%   * best  +30.2% !
    fr         12 MB  +33.0%   * best  +12.9% !

Text that a tokenizer drops costs no tokens, and can make it the best. So a `!` stands wherever text is lost. Below the
table come some lines as each tokenizer cuts them, if the tokenizers were compared on a sample, and then the totals.

Snapshots of one output that hold different text have no best. They lead with what has changed between them instead.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from pipeline.progress import size
from pipeline.report.compared import Compared, Group, Piece
from pipeline.report.formatting import one_line, percent, table, visible
from pipeline.report.html import render

_ALL_GROUPS = "(all)"
_MAX_GROUPS_IN_A_TERMINAL = 40
_MAX_EXAMPLES_IN_A_TERMINAL = 8
# Only the end of a longer name is shown, which is the part that tells paths apart.
_MAX_NAME_CHARACTERS = 32
# These last parts of a path are the same for many tokenizers, and so name none.
_GENERIC_NAMES = ("", ".", "tokenizer", "tokenizer.json")
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class _Cell(NamedTuple):
    """How one tokenizer fares in one row of the leading table."""

    over_best: float
    bytes_per_token: float
    tokens_per_word: float | None
    text_lost: float  # the share of the text's bytes

    @property
    def text(self) -> str:
        if not self.over_best:
            return "best"
        return f"+{self.over_best:.1%}" if self.over_best >= 0.0005 else "<0.1%"


class _Row(NamedTuple):
    name: str
    text_bytes: int
    cells: list[_Cell | None]  # None for a tokenizer that has no document of this group


class _Cut(NamedTuple):
    """One line as one tokenizer cuts it."""

    label: str
    tokens: int
    pieces: list[Piece]


def comparison(columns: list[Compared], by: str | None) -> list[str]:
    """Return the comparison as lines for a terminal. `by` names the grouping, if there is one."""
    changes = _changes(columns, by)
    leading = _change_lines(changes) if changes else _leading_table_lines(columns, by)
    return [*leading, *_example_lines(columns), "", *table(_totals(columns))]


def render_comparison(columns: list[Compared], by: str | None) -> bytes:
    """Return the comparison as a page."""
    return render(
        "comparison.html.jinja",
        by=by,
        subject=_subject(columns),
        headings=list(zip(_labels(columns), columns, strict=True)),
        any_loses_text=any(column.loses_text for column in columns),
        rows=_rows(columns),
        changes=_changes(columns, by),
        cuts_by_title=_cuts_by_title(columns),
        totals=_totals(columns),
    )


# What both forms show


def _subject(columns: list[Compared]) -> str:
    """Say in a few words what the tokens were counted in."""
    first = columns[0]
    if first.corpus_bytes is None:
        return "the outputs"
    if first.corpus_bytes == first.sample_bytes:
        return f"the whole corpus, {size(first.corpus_bytes)} of text"
    return f"a sample of {size(first.sample_bytes or 0)} from {size(first.corpus_bytes)} of text"


def _labels(columns: list[Compared]) -> list[str]:
    """Return a short name for each column: as few of the last parts of its path as tell all the columns apart."""
    if _are_snapshots_of_one_output(columns):
        return [f"snapshot {column.snapshot}" for column in columns]
    paths = []
    for column in columns:
        parts = column.dir.split("/")
        while len(parts) > 1 and parts[-1] in _GENERIC_NAMES:
            parts.pop()
        paths.append(parts)
    for count in range(1, max(map(len, paths)) + 1):
        labels = [_shortened("/".join(parts[-count:])) for parts in paths]
        if len(set(labels)) == len(labels):
            return labels
    return [one_line(column.dir) + (f", snapshot {column.snapshot}" if column.snapshot else "") for column in columns]


def _are_snapshots_of_one_output(columns: list[Compared]) -> bool:
    folders = {os.path.normpath(column.dir) for column in columns}
    return len(folders) == 1 and len({column.snapshot for column in columns}) > 1


def _shortened(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= _MAX_NAME_CHARACTERS else "…" + name[1 - _MAX_NAME_CHARACTERS :]


def _rows(columns: list[Compared]) -> list[_Row]:
    """Return the rows of the leading table: all documents, and then the groups from the largest down."""
    groups_by_name: dict[str, list[Group | None]] = {}
    for index, column in enumerate(columns):
        for group in column.groups:
            groups_by_name.setdefault(group.name, [None] * len(columns))[index] = group
    rows = []
    for name, groups in groups_by_name.items():
        text_bytes = max(group.text_bytes for group in groups if group)
        rows.append(_Row(name, text_bytes, [_cell_of_group(group) if group else None for group in groups]))
    rows.sort(key=lambda row: (-row.text_bytes, row.name))
    all_bytes = max(column.text_bytes for column in columns)
    return [_Row(_ALL_GROUPS, all_bytes, [_cell_of_all(column) for column in columns]), *rows]


def _cell_of_group(group: Group) -> _Cell:
    return _Cell(group.over_best, group.bytes_per_token, group.tokens_per_word, group.text_lost or 0)


def _cell_of_all(column: Compared) -> _Cell:
    lost_bytes = sum((group.text_lost or 0) * group.text_bytes for group in column.groups)
    return _Cell(column.over_best, column.bytes_per_token, None, lost_bytes / (column.text_bytes or 1))


def _changes(columns: list[Compared], by: str | None) -> list[list[str]] | None:
    """Return the cells of a table of the snapshots' tokens, or None if the columns are to be ranked.

    After the header come all documents, and then the groups that differ, with the largest change first.
    """
    if not _are_snapshots_of_one_output(columns) or len({column.text_bytes for column in columns}) == 1:
        return None
    tokens_by_name: dict[str, list[int]] = {}
    for index, column in enumerate(columns):
        for group in column.groups:
            tokens_by_name.setdefault(group.name, [0] * len(columns))[index] = group.tokens
    differing = [(name, tokens) for name, tokens in sorted(tokens_by_name.items()) if len(set(tokens)) > 1]
    differing.sort(key=lambda row: min(row[1]) - max(row[1]))
    cells = [[one_line(by or ""), *_labels(columns), "change"]]
    for name, tokens in [(_ALL_GROUPS, [column.tokens for column in columns]), *differing]:
        cells.append([one_line(name), *(f"{count:,}" for count in tokens), f"{tokens[-1] - tokens[0]:+,}"])
    return cells


def _cuts_by_title(columns: list[Compared]) -> dict[str, list[_Cut]]:
    cuts: dict[str, list[_Cut]] = {}
    for label, column in zip(_labels(columns), columns, strict=True):
        for example in column.examples:
            tokens = sum(piece.tokens for piece in example.pieces)
            cuts.setdefault(example.title, []).append(_Cut(label, tokens, example.pieces))
    return cuts


def _totals(columns: list[Compared]) -> list[list[str]]:
    """Return the cells of the table of totals. Its first row is the header."""
    cell_by_label: dict[str, Callable[[Compared], str]] = {
        "vocabulary": lambda column: f"{column.vocabulary:,}",
        "  in use": lambda column: percent(column.coverage),
        "documents": lambda column: f"{column.documents:,}",
        "tokens": lambda column: f"{column.tokens:,}",
        "bytes per token": lambda column: f"{column.bytes_per_token:.2f}",
        "whitespace share": lambda column: percent(column.whitespace_share),
        "unk rate": lambda column: percent(column.unk_rate),
        "documents losing text": lambda column: percent(column.documents_losing_text),
        "documents losing whitespace": lambda column: percent(column.documents_losing_whitespace),
        "special: inserted": lambda column: f"{column.special_inserted:,}",
        "special: from text": lambda column: f"{column.special_from_text:,}",
        "special: literals": lambda column: f"{column.special_literals:,}",
    }
    rows = [["", *_labels(columns)]]
    if columns[0].snapshot is not None:  # a candidate's column is named after its tokenizer already
        rows.append(["tokenizer", *(_shortened(column.tokenizer) for column in columns)])
    return rows + [[label, *map(cell, columns)] for label, cell in cell_by_label.items()]


# The terminal


def _leading_table_lines(columns: list[Compared], by: str | None) -> list[str]:
    def flagged(text: str, loses_text: object) -> str:
        return f"{text} !" if loses_text else f"{text}  "

    def shown(cell: _Cell | None) -> str:
        if cell is None:
            return ""
        return flagged(cell.text if cell.over_best else f"* {cell.text}", cell.text_lost)

    headings = [flagged(label, column.loses_text) for label, column in zip(_labels(columns), columns, strict=True)]
    all_row, *group_rows = _rows(columns)
    cells = [[one_line(by or ""), "text", *headings]]
    for row in [all_row, *group_rows[:_MAX_GROUPS_IN_A_TERMINAL]]:
        cells.append([_shortened(row.name), size(row.text_bytes), *map(shown, row.cells)])

    lines = [f"How many more tokens each needs than the best, in {_subject(columns)}:", *table(cells)]
    omitted = len(group_rows) - _MAX_GROUPS_IN_A_TERMINAL
    if omitted > 0:
        lines.append(f"{omitted:,} smaller groups are left out here. compare.report and format=json have them all.")
    if any(column.loses_text for column in columns):
        lines.append("! loses text. What is lost costs no tokens, so the figure is better than it deserves.")
    return lines


def _change_lines(changes: list[list[str]]) -> list[str]:
    header, all_row, *group_rows = changes
    shown = [[_shortened(name), *cells] for name, *cells in group_rows[:_MAX_GROUPS_IN_A_TERMINAL]]
    lines = ["Tokens, where the snapshots differ:", *table([header, all_row, *shown])]
    if omitted := len(group_rows) - len(shown):
        lines.append(f"{omitted:,} smaller changes are left out here. compare.report and format=json have them all.")
    return lines


def _example_lines(columns: list[Compared]) -> list[str]:
    def shown(piece: Piece) -> str:
        return visible(piece.text) + (str(piece.tokens).translate(_SUPERSCRIPTS) if piece.tokens > 1 else "")

    cuts_by_title = _cuts_by_title(columns)
    if not cuts_by_title:
        return []
    label_width = max(map(len, _labels(columns)))
    lines = ["", "How each cuts a line, and into how many tokens. A raised number counts the tokens of a split letter."]
    for title, cuts in list(cuts_by_title.items())[:_MAX_EXAMPLES_IN_A_TERMINAL]:
        lines.append(title)
        for cut in cuts:
            lines.append(f"  {cut.label:<{label_width}} {cut.tokens:3}  {'│'.join(map(shown, cut.pieces))}")
    return lines
