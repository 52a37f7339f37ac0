"""Show several outputs side by side, in a terminal or as a page. `compared.py` has the figures.

Both forms have a table of totals, with a column for each output. With `compare.by`, they also have a chart of bytes per
token, with a bar for each group and output:

    language  output  bytes a token     unk rate  text lost
    fr        gpt2     2.91 ████████        0.0%       0.0%
              t5       3.64 ██████████      0.4%       0.5%

Text that a tokenizer drops costs no tokens, which makes its bar longer than it deserves. So the share of lost text
stands beside each bar.
"""

from collections.abc import Callable
from typing import NamedTuple

from pipeline.report.compared import Compared, Group
from pipeline.report.formatting import one_line, percent, table
from pipeline.report.html import render

# The length of the longest bar in a terminal, and the room for the number before it, in characters.
_BAR_WIDTH = 24
_NUMBER_WIDTH = 5
_MAX_GROUPS_IN_A_TERMINAL = 40
# Only the end of a tokenizer's path is shown, which is the part that tells tokenizers apart.
_MAX_TOKENIZER_CHARACTERS = 32


class _ChartRow(NamedTuple):
    """One output's figures for one group."""

    output: Compared
    group: Group


def comparison(outputs: list[Compared], by: str | None) -> list[str]:
    """Return the comparison as lines for a terminal. `by` names the grouping, if there is one."""
    totals = table(_totals(outputs))
    if by is None:
        return totals
    return [*totals, "", *_chart_lines(outputs, by)]


def render_comparison(outputs: list[Compared], by: str | None) -> bytes:
    """Return the comparison as a page."""
    return render(
        "comparison.html.jinja",
        totals=_totals(outputs),
        by=by,
        rows_by_group=_rows_by_group(outputs),
        full_scale=_full_scale(outputs),
    )


def _totals(outputs: list[Compared]) -> list[list[str]]:
    """Return the cells of the table of totals. Its first row is the header."""
    fewest_tokens = min(output.tokens for output in outputs) or 1
    cell_by_label: dict[str, Callable[[Compared], str]] = {
        "": lambda output: one_line(output.dir),
        "tokenizer": lambda output: one_line(output.tokenizer)[-_MAX_TOKENIZER_CHARACTERS:],
        "vocabulary": lambda output: f"{output.vocabulary:,}",
        "  in use": lambda output: percent(output.coverage),
        "documents": lambda output: f"{output.documents:,}",
        "tokens": lambda output: f"{output.tokens:,}",
        "  against the fewest": lambda output: f"{output.tokens / fewest_tokens - 1:+.1%}",
        "bytes per token": lambda output: f"{output.bytes_per_token:.2f}",
        "whitespace share": lambda output: percent(output.whitespace_share),
        "unk rate": lambda output: percent(output.unk_rate),
        "documents losing text": lambda output: percent(output.documents_losing_text),
        "special: inserted": lambda output: f"{output.special_inserted:,}",
        "special: from text": lambda output: f"{output.special_from_text:,}",
        "special: literals": lambda output: f"{output.special_literals:,}",
    }
    return [[label, *map(cell, outputs)] for label, cell in cell_by_label.items()]


def _chart_lines(outputs: list[Compared], by: str) -> list[str]:
    rows_by_group = _rows_by_group(outputs)
    full_scale = _full_scale(outputs)
    # `table` aligns right, so the two columns that should align left are padded to their full width.
    name_width = max(len(one_line(output.dir)) for output in outputs)
    bar_heading = "bytes a token".ljust(_NUMBER_WIDTH + 1 + _BAR_WIDTH)
    cells = [[one_line(by), "output".ljust(name_width), bar_heading, "unk rate", "text lost"]]
    for name, rows in list(rows_by_group.items())[:_MAX_GROUPS_IN_A_TERMINAL]:
        label = one_line(name)
        for output, group in rows:
            bar = "█" * round(_BAR_WIDTH * group.bytes_per_token / full_scale)
            number_and_bar = f"{group.bytes_per_token:{_NUMBER_WIDTH}.2f} {bar.ljust(_BAR_WIDTH)}"
            text_lost = "unknown" if group.text_lost is None else percent(group.text_lost)
            output_name = one_line(output.dir).ljust(name_width)
            cells.append([label, output_name, number_and_bar, percent(group.unk_rate), text_lost])
            label = ""  # only a group's first row has its name

    lines = table(cells)
    omitted = len(rows_by_group) - _MAX_GROUPS_IN_A_TERMINAL
    if omitted > 0:
        lines.append(f"{omitted:,} smaller groups are left out here. compare.report and format=json have them all.")
    if any(group.text_lost for group in _all_groups(outputs)):
        lines.append("A longer bar is better, but lost text lengthens it too.")
    return lines


def _rows_by_group(outputs: list[Compared]) -> dict[str, list[_ChartRow]]:
    """Return the chart's rows under the names of their groups. The group with the most text comes first."""
    rows: dict[str, list[_ChartRow]] = {}
    for output in outputs:
        for group in output.groups:
            rows.setdefault(group.name, []).append(_ChartRow(output, group))
    names = sorted(rows, key=lambda name: (-rows[name][0].group.text_bytes, name))
    return {name: rows[name] for name in names}


def _full_scale(outputs: list[Compared]) -> float:
    """Return the bytes per token of the longest bar. It is never 0, since bars are divided by it."""
    return max((group.bytes_per_token for group in _all_groups(outputs)), default=0) or 1


def _all_groups(outputs: list[Compared]) -> list[Group]:
    groups = []
    for output in outputs:
        groups += output.groups
    return groups
