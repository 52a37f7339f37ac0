"""Write `metrics.file`, which tells a monitoring system how the last run went, in Prometheus's text format.

The usual reader is the textfile collector of node_exporter, which may read at any moment. So the file is written under
another name and then renamed. Every metric has the label `output`, since the files of several outputs can share that
collector's folder.

Besides the exit code and the time, there are two sets of figures. Both come from the output's history:

- The current snapshot's. After a failure, that is the earlier snapshot, which readers still get.
- This run's: how many new warnings (*findings*) its report has, and the figures of its *delivery*, which is the files
  that were new or changed. If the run added no line to the history, the count is 0 and the delivery is left out.

A run that cannot write the file only warns. Its result stands, and the alert on the file's age will fire.
"""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from pipeline.build.history import History
from pipeline.config import Config
from pipeline.config.checks import check
from pipeline.errors import GateError, StorageError, TokenmillError, exit_code_of, redact
from pipeline.output.output import Output
from pipeline.progress import log
from pipeline.remote import is_url
from pipeline.stats.history import DeliveryFigures, Run

# The figures that both the corpus and a delivery have, with their help texts.
_FIGURES = {
    "documents": "Documents",
    "tokens": "Tokens",
    "bytes_per_token": "Bytes of text per token",
    "whitespace_share": "Share of whitespace tokens",
    "unk_rate": "Share of unk tokens",
    "special_literals": "Strings of special tokens",
    "rejected": "Rejected records",
}


class _HasStatus(Protocol):
    @property
    def status(self) -> str: ...


R = TypeVar("R", bound=_HasStatus)


class _Gauge(NamedTuple):
    name: str  # without the prefix `tokenmill_`
    help: str
    value: float


def monitored(config: Config, run: Callable[[], R]) -> R:
    """Call `run`, and write the metrics however it ends."""
    if config.metrics.file is None:
        return run()
    check(config.metrics, "metrics.")
    try:
        result = run()
    except BaseException as error:
        report_failure(config.metrics.file, config.output.dir, error)
        raise
    # A share is not the end of a run. Its success must not hide that the run which publishes has failed, or never came.
    if result.status != "share_done":
        gauges = _figures(config.output.dir, has_added_run=result.status == "published")
        _write(config.metrics.file, config.output.dir, [*_outcome(0), *gauges])
    return result


def report_failure(file: str, output: str | None, error: BaseException) -> None:
    """Write the metrics of a run that has ended with this error."""
    gauges = _outcome(exit_code_of(error))
    # A bucket that has just failed would be tried again for minutes.
    if not (isinstance(error, StorageError) and is_url(output or "")):
        gauges += _figures(output, has_added_run=isinstance(error, GateError) and error.report is not None)
    _write(file, output, gauges)


def _outcome(exit_code: int) -> list[_Gauge]:
    return [
        _Gauge("exit_code", "The exit code of the last run. 0 is success, and 6 a failed gate.", exit_code),
        _Gauge("last_run_timestamp_seconds", "When the last run ended, in Unix time.", round(time.time(), 3)),
    ]


def _figures(root: str | None, *, has_added_run: bool) -> list[_Gauge]:
    """Return the gauges that come from the output, or none if it cannot be read.

    `has_added_run` says whether the last line of its history is of the run that is ending.
    """
    try:
        output = Output(root)
        runs = History(output.storage, output.head()).runs
    except (TokenmillError, OSError):
        return []
    this_run = runs[-1] if has_added_run and runs else None
    new_findings = this_run.new_findings if this_run else 0
    gauges = [_Gauge("new_findings", "Findings that came with the last run.", new_findings)]

    published = [run for run in runs if run.snapshot is not None]
    current = published[-1] if published else None
    number = current.snapshot if current else None
    gauges.append(_Gauge("snapshot", "The number of the current snapshot, or 0 without one.", number or 0))
    gauges += _gauges_of(current, "", "in the current snapshot")
    if this_run and this_run.delivery:
        gauges += _gauges_of(this_run.delivery, "delivery_", "in the files that were new or changed in the last run")
    return gauges


def _gauges_of(figures: Run | DeliveryFigures | None, prefix: str, where: str) -> Iterator[_Gauge]:
    """Without `figures`, as before the first snapshot, all are 0."""
    for name, what in _FIGURES.items():
        yield _Gauge(prefix + name, f"{what} {where}.", getattr(figures, name) if figures else 0)


def _write(file: str, output: str | None, gauges: list[_Gauge]) -> None:
    # `monitored` refuses a URL. But `report_failure` is also called for a faulty command line, with unchecked keys.
    if is_url(file):
        return
    label = _label_of(output)
    lines = []
    for gauge in gauges:
        name = f"tokenmill_{gauge.name}"
        lines += [f"# HELP {name} {gauge.help}", f"# TYPE {name} gauge", f'{name}{{output="{label}"}} {gauge.value}']
    path = Path(file).expanduser()
    # The collector reads every file that ends in .prom, so the unfinished one must not.
    unfinished = path.parent / f".{path.name}.{os.getpid()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_text("\n".join([*lines, ""]), encoding="utf-8", errors="replace")
            os.replace(unfinished, path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        log.warning("metrics.file=%s was not written: %s", file, error.strerror)


def _label_of(output: str | None) -> str:
    """Return the output's absolute path or its URL, with the escapes that the format requires."""
    if not output:
        return ""
    location = redact(output).rstrip("/") if is_url(output) else os.path.abspath(os.path.expanduser(output))
    return location.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
