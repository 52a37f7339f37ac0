"""A report is one file, with no script and no request. Every value goes through Jinja's escaping."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.output import legacy
from pipeline.output.manifest import Manifest
from pipeline.progress import size
from pipeline.report.terminal import CLASS_NAMES, compact, one_line, percent, visible
from pipeline.rules import Validation
from pipeline.stats.counts import show_command
from pipeline.stats.model import Stats
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import Storage, location_of

if TYPE_CHECKING:
    from jinja2 import Template


@cache
def template(name: str = "report.html.jinja") -> "Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        n="{:,}".format, compact=compact, percent=percent, size=size, visible=visible, line=one_line
    )
    return environment.get_template(name)


def render(name: str, **values: object) -> bytes:
    return template(name).render(**values).encode("utf-8", "backslashreplace")


def render_report(stats: Stats, manifest: Manifest, validation: Validation, storage: Storage) -> bytes:
    """The page ends with its checksum: it shows the manifest, which therefore cannot hold that."""
    show = partial(show_command, location_of(storage), snapshot=manifest.snapshot)
    page = template().render(stats=stats, manifest=manifest, validation=validation, show=show, **_charts(stats))
    data = page.replace("<html ", "<html data-sealed ", 1).encode("utf-8", "backslashreplace")
    return data + _seal(data)


def _seal(page: bytes) -> bytes:
    return f"\n<!-- {checksum_of([page])} -->\n".encode()


def is_whole_report(data: bytes | None) -> bool:
    page, end, rest = (data or b"").rpartition(b"</html>")
    return rest == _seal(page + end) or legacy.is_whole_report(page + end + rest)


@dataclass(frozen=True)
class _Bar:
    """`share` is of the total, and `size` a percentage of the largest."""

    label: str
    count: int
    share: float
    size: float


def _bars(rows: list[tuple[str, int]], total: int) -> list[_Bar]:
    largest = max((count for _, count in rows), default=0) or 1
    return [_Bar(label, count, count / (total or 1), round(100 * count / largest, 1)) for label, count in rows]


def _charts(stats: Stats) -> dict[str, list[_Bar]]:
    whitespace = stats.whitespace
    tokens = stats.tokens
    by_length = {row.length: row.tokens for row in whitespace.by_run_length if row.tokens}
    longest = min(max(by_length, default=0), 32)
    runs = [(str(length), by_length.get(length, 0)) for length in range(1, longest + 1)]
    if beyond := sum(count for length, count in by_length.items() if length > longest):
        runs.append((f"{longest + 1}+", beyond))
    lengths = [(_power(row.start), row.documents) for row in stats.lengths.histogram]
    return {
        "classes": _bars([(CLASS_NAMES[name], row.tokens) for name, row in whitespace.by_class.items()], tokens),
        "runs": _bars(runs, tokens),
        "top_whitespace": _bars([(visible(row.text), row.count) for row in whitespace.most_used(6)], tokens),
        "top_tokens": _bars([(visible(row.text), row.count) for row in stats.vocabulary.top[:10]], tokens),
        "lengths": _bars(lengths, stats.documents),
    }


def _power(length: int) -> str:
    return str(length) if length < 2**10 else f"{length >> 10}k" if length < 2**20 else f"{length >> 20}M"
