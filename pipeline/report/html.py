"""Render pages from the Jinja templates in this folder, above all a snapshot's report.html.

A page is one file with no script and no request, so it can be mailed, or opened on a machine without a network. Every
value goes through Jinja's escaping, since it may come from the corpus.

The other files of a snapshot have their checksums in its manifest. report.html shows the manifest, so it is written
afterwards and is *sealed* instead: it ends with a comment that holds the checksum of all that precedes it.
"""

from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import GateError
from pipeline.output import legacy
from pipeline.output.manifest import Manifest
from pipeline.progress import size
from pipeline.report.charts import charts_of
from pipeline.report.formatting import compact, one_line, percent, visible
from pipeline.report.nights import nights_of
from pipeline.stats.delivery_findings import DELIVERY_TOPICS
from pipeline.stats.examples import show_command
from pipeline.stats.history import Run
from pipeline.stats.model import Stats
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import Storage, location_of
from pipeline.validation import Validation

if TYPE_CHECKING:
    from jinja2 import Template

_REPORT_TEMPLATE = "report.html.jinja"
# The filters that templates may use, beside Jinja's.
_FILTERS = {
    "n": "{:,}".format,  # 1,234,567
    "compact": compact,  # 1.2M
    "percent": percent,
    "size": size,  # a number of bytes
    "visible": visible,  # for tokens
    "line": one_line,  # for excerpts and file names
}


def render_report(
    stats: Stats,
    manifest: Manifest,
    validation: Validation,
    storage: Storage,
    history: list[Run],
    stop: GateError | None = None,
) -> bytes:
    """Return a snapshot's report.html, sealed. `history` has the output's runs up to this one.

    With `stop`, it is the report of a run that this error has stopped. The manifest is then only a draft.
    """
    page = render(
        _REPORT_TEMPLATE,
        stats=stats,
        charts=charts_of(stats),
        nights=nights_of(history),
        news=[finding for finding in stats.attention if finding.topic in DELIVERY_TOPICS],
        findings=[finding for finding in stats.attention if finding.topic not in DELIVERY_TOPICS],
        stop=stop,
        manifest=manifest,
        validation=validation,
        show_command=partial(show_command, location_of(storage), snapshot=manifest.snapshot),
    )
    # The first release's reports have no seal. Without this attribute, a report whose seal was cut off would pass
    # for one of those.
    page = page.replace(b"<html ", b"<html data-sealed ", 1)
    return page + _seal(page)


def is_whole_report(data: bytes | None) -> bool:
    """Return whether the content of a report.html is complete and unchanged. None stands for a missing file."""
    if data is None:
        return False
    body, closing_tag, ending = data.rpartition(b"</html>")
    return ending == _seal(body + closing_tag) or legacy.is_whole_report(data)


def render(name: str, **values: object) -> bytes:
    """Return a template's page in UTF-8. A lone surrogate, as a file name may have, is spelled out."""
    return _template(name).render(**values).encode("utf-8", "backslashreplace")


def preload_report() -> None:
    """Compile the report's template. The command line calls this early, while a child process reads the config."""
    _template(_REPORT_TEMPLATE)


@cache
def _template(name: str) -> "Template":
    import jinja2  # imported late, to keep start-up quick

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(_FILTERS)
    return environment.get_template(name)


def _seal(page: bytes) -> bytes:
    return f"\n<!-- {checksum_of([page])} -->\n".encode()
