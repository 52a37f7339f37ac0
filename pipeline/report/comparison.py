"""Show several tokenizers side by side, in a terminal or as a page. `compared.py` has the figures.

Both forms lead with one table. It has a row for each group of documents and a column for each tokenizer, and says how
many more tokens that needs than the best of the row:

    language    text    gpt2   llama3     t5 !
    (all)      20 MB  +21.4%   * best  +30.2% !
    fr         12 MB  +33.0%   * best  +12.9% !

Text that a tokenizer drops costs no tokens, and can make it the best. So a `!` stands wherever text is lost. Below the
table come some lines as each tokenizer cuts them, if the tokenizers were compared on a sample, and then the totals.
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


def comparison(outputs: list[Compared], by: str | None) -> list[str]:
    """Return the comparison as lines for a terminal. `by` names the grouping, if there is one."""
    return [*_leading_table_lines(outputs, by), *_example_lines(outputs), "", *table(_totals(outputs))]


def render_comparison(outputs: list[Compared], by: str | None) -> bytes:
    """Return the comparison as a page."""
    return render(
        "comparison.html.jinja",
        by=by,
        subject=_subject(outputs),
        columns=list(zip(_labels(outputs), outputs, strict=True)),
        rows=_rows(outputs),
        cuts_by_title=_cuts_by_title(outputs),
        totals=_totals(outputs),
    )


# What both forms show


def _subject(outputs: list[Compared]) -> str:
    """Say in a few words what the tokens were counted in."""
    first = outputs[0]
    if first.corpus_bytes is None:
        return "the outputs"
    if first.corpus_bytes == first.sample_bytes:
        return f"the whole corpus, {size(first.corpus_bytes)} of text"
    return f"a sample of {size(first.sample_bytes or 0)} from {size(first.corpus_bytes)} of text"


def _labels(outputs: list[Compared]) -> list[str]:
    """Return a short name for each column: as few of the last parts of its path as tell all the columns apart."""
    if _are_snapshots_of_one_output(outputs):
        return [f"snapshot {output.snapshot}" for output in outputs]
    paths = []
    for output in outputs:
        parts = output.dir.split("/")
        while len(parts) > 1 and parts[-1] in _GENERIC_NAMES:
            parts.pop()
        paths.append(parts)
    for count in range(1, max(map(len, paths)) + 1):
        labels = [_shortened("/".join(parts[-count:])) for parts in paths]
        if len(set(labels)) == len(labels):
            return labels
    return [one_line(output.dir) + (f", snapshot {output.snapshot}" if output.snapshot else "") for output in outputs]


def _are_snapshots_of_one_output(outputs: list[Compared]) -> bool:
    folders = {os.path.normpath(output.dir) for output in outputs}
    return len(folders) == 1 and len({output.snapshot for output in outputs}) > 1


def _shortened(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= _MAX_NAME_CHARACTERS else "…" + name[1 - _MAX_NAME_CHARACTERS :]


def _rows(outputs: list[Compared]) -> list[_Row]:
    """Return the rows of the leading table: all documents, and then the groups from the largest down."""
    groups_by_name: dict[str, list[Group | None]] = {}
    for column, output in enumerate(outputs):
        for group in output.groups:
            groups_by_name.setdefault(group.name, [None] * len(outputs))[column] = group
    rows = []
    for name, groups in groups_by_name.items():
        text_bytes = max(group.text_bytes for group in groups if group)
        rows.append(_Row(name, text_bytes, [_cell_of_group(group) if group else None for group in groups]))
    rows.sort(key=lambda row: (-row.text_bytes, row.name))
    all_bytes = max(output.text_bytes for output in outputs)
    return [_Row(_ALL_GROUPS, all_bytes, [_cell_of_all(output) for output in outputs]), *rows]


def _cell_of_group(group: Group) -> _Cell:
    return _Cell(group.over_best, group.bytes_per_token, group.tokens_per_word, group.text_lost or 0)


def _cell_of_all(output: Compared) -> _Cell:
    lost_bytes = sum((group.text_lost or 0) * group.text_bytes for group in output.groups)
    return _Cell(output.over_best, output.bytes_per_token, None, lost_bytes / (output.text_bytes or 1))


def _cuts_by_title(outputs: list[Compared]) -> dict[str, list[_Cut]]:
    cuts: dict[str, list[_Cut]] = {}
    for label, output in zip(_labels(outputs), outputs, strict=True):
        for example in output.examples:
            tokens = sum(piece.tokens for piece in example.pieces)
            cuts.setdefault(example.title, []).append(_Cut(label, tokens, example.pieces))
    return cuts


def _totals(outputs: list[Compared]) -> list[list[str]]:
    """Return the cells of the table of totals. Its first row is the header."""
    cell_by_label: dict[str, Callable[[Compared], str]] = {
        "vocabulary": lambda output: f"{output.vocabulary:,}",
        "  in use": lambda output: percent(output.coverage),
        "documents": lambda output: f"{output.documents:,}",
        "tokens": lambda output: f"{output.tokens:,}",
        "bytes per token": lambda output: f"{output.bytes_per_token:.2f}",
        "whitespace share": lambda output: percent(output.whitespace_share),
        "unk rate": lambda output: percent(output.unk_rate),
        "documents losing text": lambda output: percent(output.documents_losing_text),
        "documents losing whitespace": lambda output: percent(output.documents_losing_whitespace),
        "special: inserted": lambda output: f"{output.special_inserted:,}",
        "special: from text": lambda output: f"{output.special_from_text:,}",
        "special: literals": lambda output: f"{output.special_literals:,}",
    }
    rows = [["", *_labels(outputs)]]
    if outputs[0].snapshot is not None:  # a candidate's column is named after its tokenizer already
        rows.append(["tokenizer", *(_shortened(output.tokenizer) for output in outputs)])
    return rows + [[label, *map(cell, outputs)] for label, cell in cell_by_label.items()]


# The terminal


def _leading_table_lines(outputs: list[Compared], by: str | None) -> list[str]:
    def flagged(text: str, loses_text: object) -> str:
        return f"{text} !" if loses_text else f"{text}  "

    def shown(cell: _Cell | None) -> str:
        if cell is None:
            return ""
        return flagged(cell.text if cell.over_best else f"* {cell.text}", cell.text_lost)

    headings = [flagged(label, output.loses_text) for label, output in zip(_labels(outputs), outputs, strict=True)]
    all_row, *group_rows = _rows(outputs)
    cells = [[one_line(by or ""), "text", *headings]]
    for row in [all_row, *group_rows[:_MAX_GROUPS_IN_A_TERMINAL]]:
        cells.append([_shortened(row.name), size(row.text_bytes), *map(shown, row.cells)])

    lines = [f"Tokens over the best of each row, in {_subject(outputs)}:", *table(cells)]
    omitted = len(group_rows) - _MAX_GROUPS_IN_A_TERMINAL
    if omitted > 0:
        lines.append(f"{omitted:,} smaller groups are left out here. compare.report and format=json have them all.")
    if any(output.loses_text for output in outputs):
        lines.append("! loses text. What is lost costs no tokens, so the figure is better than it deserves.")
    return lines


def _example_lines(outputs: list[Compared]) -> list[str]:
    def shown(piece: Piece) -> str:
        return visible(piece.text) + (str(piece.tokens).translate(_SUPERSCRIPTS) if piece.tokens > 1 else "")

    cuts_by_title = _cuts_by_title(outputs)
    if not cuts_by_title:
        return []
    label_width = max(map(len, _labels(outputs)))
    lines = ["", "How each cuts a line, and into how many tokens. A raised number counts the tokens of a split letter."]
    for title, cuts in list(cuts_by_title.items())[:_MAX_EXAMPLES_IN_A_TERMINAL]:
        lines.append(title)
        for cut in cuts:
            lines.append(f"  {cut.label:<{label_width}} {cut.tokens:3}  {'│'.join(map(shown, cut.pieces))}")
    return lines
