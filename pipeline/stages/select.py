"""`select`: what a pack or an export would take of each source."""

import tempfile
from collections.abc import Iterator
from typing import Any

from pipeline.checks import check
from pipeline.config import Config
from pipeline.executors.local import Local
from pipeline.jobs.job import Handover, Phase, run_job
from pipeline.jobs.work import Work
from pipeline.selection.select import Selection
from pipeline.selection.sources import open_sources
from pipeline.stages.derive import with_split
from pipeline.stages.results import SelectResult
from pipeline.store.disk import DiskStorage


class _SelectJob:
    """It runs on this machine, in a temporary folder, and publishes nothing."""

    def __init__(self, selection: Selection, folder: str) -> None:
        self._selection, self.storage = selection, DiskStorage(folder)

    def phases(self) -> Iterator[Phase[Any]]:
        is_local = all(source.snapshot.storage.folder for source in self._selection.sources.each)
        self._choice = yield from self._selection.phases(Work(self.storage, "work", fork=is_local))

    def commit(self, made: int) -> SelectResult:
        sources = self._choice.figures()
        return SelectResult(sources=sources, removed=self._choice.removed(range(len(sources))))

    def unfinished(self, handover: Handover) -> SelectResult:
        raise AssertionError("the local executor hands nothing over")

    def plan_again(self) -> None:
        """Snapshots never change."""


def select(config: Config) -> SelectResult:
    check(config)
    sources = open_sources(config.mix, config.output.dir, config.snapshot)
    selection = Selection(sources, with_split(config.select, config.pack), config.mix)
    with tempfile.TemporaryDirectory(prefix="tokenmill-select-") as folder:
        job = _SelectJob(selection, folder)
        return run_job(job.storage, lambda: job, Local(config.executor, config.workers))
