"""Several outputs side by side, in all and by group, for a terminal and as a page."""

from collections.abc import Callable

import msgspec

from pipeline.report.html import render
from pipeline.report.terminal import table
from pipeline.report.text import one_line, percent
from pipeline.stats.model import Headline

_BAR_CELLS = 24
_GROUPS_IN_A_TERMINAL = 40


class Group(msgspec.Struct, kw_only=True):
    """`text_lost` is a share of `text_bytes`. It is None where the output did not count it."""

    name: str
    documents: int
    tokens: int
    text_bytes: int
    bytes_per_token: float
    unk_rate: float
    text_lost: float | None


class Compared(Headline, kw_only=True):
    """One output's column in a comparison."""

    dir: str
    snapshot: int
    tokenizer: str
    vocabulary: int
    coverage: float
    documents_losing_text: float
    groups: list[Group] = msgspec.field(default_factory=list)


def _totals(outputs: list[Compared]) -> list[list[str]]:
    fewest = min(output.tokens for output in outputs) or 1
    rows: dict[str, Callable[[Compared], str]] = {
        "": lambda o: one_line(o.dir),
        "tokenizer": lambda o: one_line(o.tokenizer)[-32:],
        "vocabulary": lambda o: f"{o.vocabulary:,}",
        "  in use": lambda o: percent(o.coverage),
        "documents": lambda o: f"{o.documents:,}",
        "tokens": lambda o: f"{o.tokens:,}",
        "  against the fewest": lambda o: f"{o.tokens / fewest - 1:+.1%}",
        "bytes per token": lambda o: f"{o.bytes_per_token:.2f}",
        "whitespace share": lambda o: percent(o.whitespace_share),
        "unk rate": lambda o: percent(o.unk_rate),
        "documents losing text": lambda o: percent(o.documents_losing_text),
        "special: inserted": lambda o: f"{o.special_inserted:,}",
        "special: from text": lambda o: f"{o.special_from_text:,}",
        "special: literals": lambda o: f"{o.special_literals:,}",
    }
    return [[label, *map(cell, outputs)] for label, cell in rows.items()]


def _by_group(outputs: list[Compared]) -> dict[str, list[tuple[Compared, Group]]]:
    """The group with the most text comes first."""
    groups: dict[str, list[tuple[Compared, Group]]] = {}
    for output in outputs:
        for group in output.groups:
            groups.setdefault(group.name, []).append((output, group))
    return dict(sorted(groups.items(), key=lambda item: (-item[1][0][1].text_bytes, item[0])))


def _most(outputs: list[Compared]) -> float:
    return max((group.bytes_per_token for output in outputs for group in output.groups), default=0) or 1


def comparison(outputs: list[Compared], by: str | None) -> list[str]:
    if by is None:
        return table(_totals(outputs))
    groups, most = _by_group(outputs), _most(outputs)
    width = max(len(one_line(output.dir)) for output in outputs)
    rows = [[one_line(by), "output".ljust(width), "bytes a token".ljust(_BAR_CELLS + 6), "unk rate", "text lost"]]
    for name, own in list(groups.items())[:_GROUPS_IN_A_TERMINAL]:
        for number, (output, group) in enumerate(own):
            bar = "█" * round(_BAR_CELLS * group.bytes_per_token / most)
            rows.append(
                [
                    "" if number else one_line(name),
                    one_line(output.dir).ljust(width),
                    f"{group.bytes_per_token:5.2f} {bar:<{_BAR_CELLS}}",
                    percent(group.unk_rate),
                    "unknown" if group.text_lost is None else percent(group.text_lost),
                ]
            )
    more = len(groups) - _GROUPS_IN_A_TERMINAL
    note = [f"{more:,} smaller groups are left out here; compare.report and format=json have all."] if more > 0 else []
    if any(group.text_lost for output in outputs for group in output.groups):
        note.append("A longer bar is better, but lost text lengthens it too.")
    return [*table(_totals(outputs)), "", *table(rows), *note]


def render_comparison(outputs: list[Compared], by: str | None) -> bytes:
    return render(
        "comparison.html.jinja", totals=_totals(outputs), by=by, groups=_by_group(outputs), most=_most(outputs)
    )
