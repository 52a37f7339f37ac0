"""report.html: one file, with no script and no request. Every value goes through Jinja's escaping."""

import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.progress import size
from pipeline.report.text import CLASS_NAMES, compact, one_line, percent, visible
from pipeline.rules import Validation
from pipeline.stats.summary import Stats
from pipeline.store.manifest import Manifest

if TYPE_CHECKING:
    from jinja2 import Template


@cache
def template() -> "Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        n="{:,}".format, compact=compact, percent=percent, size=size, visible=visible, line=one_line, framing=_framing
    )
    return environment.get_template("report.html.jinja")


def render_report(stats: Stats, manifest: Manifest, validation: Validation) -> bytes:
    page = template().render(stats=stats, manifest=manifest, validation=validation, **_charts(stats))
    return page.encode("utf-8", "backslashreplace")


def _bars(rows: list[tuple[str, int]], total: int) -> list[Stats]:
    """Each bar's label, count, share of the total, and size as a percentage of the largest."""
    largest = max((count for _, count in rows), default=0) or 1
    return [
        {"label": label, "count": count, "share": count / (total or 1), "size": round(100 * count / largest, 1)}
        for label, count in rows
    ]


def _charts(stats: Stats) -> dict[str, list[Stats]]:
    whitespace, tokens = stats["whitespace"], stats["tokens"]
    by_length = {row["length"]: row["tokens"] for row in whitespace["by_run_length"] if row["tokens"]}
    longest = min(max(by_length, default=0), 32)
    runs = [(str(length), by_length.get(length, 0)) for length in range(1, longest + 1)]
    if beyond := sum(count for length, count in by_length.items() if length > longest):
        runs.append((f"{longest + 1}+", beyond))
    used = sorted((row for row in whitespace["by_token"] if row["count"]), key=lambda row: -row["count"])
    lengths = [(_power(row["from"]), row["documents"]) for row in stats["lengths"]["histogram"]]
    return {
        "classes": _bars([(CLASS_NAMES[name], row["tokens"]) for name, row in whitespace["by_class"].items()], tokens),
        "runs": _bars(runs, tokens),
        "top_whitespace": _bars([(visible(row["text"]), row["count"]) for row in used[:6]], tokens),
        "top_tokens": _bars([(visible(row["text"]), row["count"]) for row in stats["vocabulary"]["top"][:10]], tokens),
        "lengths": _bars(lengths, stats["documents"]),
    }


def _framing(described: str) -> str:
    """The recipe's `<s>(0) A </s>(1)?` as `<s> text </s>`."""
    words = (re.sub(r"(\(\d+\))?(:\d+)?\??$", "", word) for word in described.split(" "))
    return " ".join({"A": "text", "B": "pair"}.get(word, word) for word in words)


def _power(length: int) -> str:
    return str(length) if length < 2**10 else f"{length >> 10}k" if length < 2**20 else f"{length >> 20}M"
