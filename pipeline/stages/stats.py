"""`stats`: the statistics of a published snapshot, and its report."""

from typing import Any

from pipeline.config import Config, check
from pipeline.errors import BusyError
from pipeline.progress import log
from pipeline.report.html import render_report
from pipeline.rules import Validation
from pipeline.store.output import REPORT, STATS, VALIDATION, Output, snapshot_folder
from pipeline.store.storage import write


def statistics(config: Config) -> dict[str, Any]:
    """The content of stats.json. Writes report.html where it is missing or out of date."""
    check(config)
    output = Output(config.output.dir)
    manifest, storage = output.manifest(config.snapshot), output.storage
    figures: dict[str, Any] = output.read_json(manifest.snapshot, STATS)
    page = render_report(figures, manifest, output.read_json(manifest.snapshot, VALIDATION, Validation))

    def stale() -> list[str]:
        top = [REPORT] if manifest.snapshot == output.state().current else []
        return [path for path in (f"{snapshot_folder(manifest.snapshot)}/{REPORT}", *top) if storage.read(path) != page]

    if stale():
        try:
            with storage.exclusive(), storage.working():
                for path in stale():
                    write(storage, path, page)
        except (BusyError, PermissionError) as error:
            log.warning("%s was not rewritten: %s", REPORT, str(error).splitlines()[0])
    return figures
