"""Several outputs side by side, in all and by group, for a terminal and as a page."""

from collections import defaultdict
from collections.abc import Callable

import msgspec
import pyarrow as pa

from pipeline.errors import ConfigError, DamagedError
from pipeline.output.columns import ROW_COLUMNS
from pipeline.output.receipts import read_receipts, receipt_path
from pipeline.output.snapshot import SOURCES, Snapshot
from pipeline.report.html import render
from pipeline.report.terminal import one_line, percent, table
from pipeline.stats.counter import MOST_GROUPS, text_lost
from pipeline.stats.counts import GroupCounts, Groupings
from pipeline.stats.model import Headline
from pipeline.stats.sources import by_folder, ratio, read_sources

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
    groups = _by_group(outputs)
    most = _most(outputs)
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


class _Grouped(msgspec.Struct):
    groups: Groupings = {}


def groups_of(snapshot: Snapshot, by: str) -> list[Group]:
    root = snapshot.storage.root
    kept = [field.name for field in snapshot.schema if pa.types.is_string(field.type) and field.name not in ROW_COLUMNS]
    if by not in ("folder", "source", *kept):
        raise ConfigError(
            f"compare.by={by} names no grouping of {root}.",
            f"Choose {', '.join(['folder', 'source', *kept])}, or tokenize with the field in corpus.keep_fields.",
        )
    if (counted := _from_receipts(snapshot, by)) is not None:
        return [_group(name, own, ratio(text_lost(own), own.text_bytes)) for name, own in sorted(counted.items())]
    if by in kept:
        raise ConfigError(
            f"{root} has no counts by {by}. That field has long values or more than {MOST_GROUPS} of them, "
            "or an earlier release made the output.",
            "Choose a field such as a language, or tokenize into a new output.dir.",
        )
    files = read_sources(snapshot.read(SOURCES))
    return [
        _group(file.source, GroupCounts(file.documents, file.tokens, file.text_bytes, file.unk_tokens), None)
        for file in (by_folder(files) if by == "folder" else files)
        if file.documents
    ]


def _from_receipts(snapshot: Snapshot, by: str) -> dict[str, GroupCounts] | None:
    storage = snapshot.storage
    ids = snapshot.manifest.units
    totals = defaultdict[str, GroupCounts](GroupCounts)
    for id, receipt in read_receipts(storage, ids):
        if receipt is None:
            raise DamagedError(f"{storage.root}/{receipt_path(id)} is missing or corrupt.", "Run `tokenmill verify`.")
        if not receipt.has_counts:
            return None
        groups = msgspec.json.decode(receipt.counts, type=_Grouped).groups.get(by) if receipt.parts else {}
        if groups is None:
            return None
        for name, counts in groups.items():
            totals[name].add(counts)
    return totals


def _group(name: str, counts: GroupCounts, lost: float | None) -> Group:
    return Group(
        name=name,
        documents=counts.documents,
        tokens=counts.tokens,
        text_bytes=counts.text_bytes,
        bytes_per_token=ratio(counts.text_bytes, counts.tokens),
        unk_rate=ratio(counts.unk_tokens, counts.tokens),
        text_lost=lost,
    )
