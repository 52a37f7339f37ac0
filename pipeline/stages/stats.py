"""`stats`: the statistics of a published snapshot, and its report."""

from typing import Any

from pipeline.checks import check
from pipeline.config import Config
from pipeline.errors import BusyError
from pipeline.progress import log
from pipeline.report.html import render_report
from pipeline.rules import Validation
from pipeline.stats.model import Stats
from pipeline.store.output import Output
from pipeline.store.snapshot import REPORT, STATS, VALIDATION
from pipeline.store.storage import write


def statistics(config: Config) -> dict[str, Any]:
    """The JSON of stats.json. Writes report.html where it is missing or out of date."""
    check(config)
    output = Output(config.output.dir)
    snapshot, storage = output.snapshot(config.snapshot), output.storage
    page = render_report(
        snapshot.read_json(STATS, Stats), snapshot.manifest, snapshot.read_json(VALIDATION, Validation), storage
    )

    def stale() -> list[str]:
        top = [REPORT] if snapshot.number == output.head().current else []
        return [path for path in (f"{snapshot.folder}/{REPORT}", *top) if storage.read(path) != page]

    if stale():
        try:
            with storage.exclusive(), storage.working():
                for path in stale():
                    write(storage, path, page)
        except (BusyError, PermissionError) as error:
            log.warning("%s was not rewritten: %s", REPORT, str(error).splitlines()[0])
    return snapshot.read_json(STATS, dict)
