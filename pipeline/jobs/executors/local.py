"""Make tasks in a pool of processes on this machine: all of them, or one share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from pipeline.config import ExecutorConfig
from pipeline.errors import SourceChangedError
from pipeline.jobs.executors.queue import refuse_if_queued
from pipeline.jobs.runner import Deferred, Job, Phase, Task, cut_shares
from pipeline.progress import log
from pipeline.storage.storage import Storage

R = TypeVar("R")


@contextmanager
def alone(storage: Storage) -> Iterator[None]:
    """Turn this process away if another one is at work here, or a cluster's job soon will be."""
    with storage.exclusive():
        refuse_if_queued(storage)
        yield


class Local:
    def __init__(self, options: ExecutorConfig, workers: int | None) -> None:
        self.options = options
        self.workers = workers
        self.made = 0

    def hold(self, storage: Storage) -> AbstractContextManager[None]:
        return alone(storage)

    def make(self, job: Job[Any], phase: Phase[Any]) -> Deferred | None:
        self.make_here(phase, phase.missing(phase.tasks()))
        return None

    def make_here(self, phase: Phase[Any], tasks: Sequence[Task]) -> None:
        if tasks:
            for _ in phase.make(tasks, self.workers):
                self.made += phase.is_counted

    def make_share(self, phase: Phase[Any], share: Sequence[Task]) -> int:
        """Returns how many of the tasks were made already."""
        missing = phase.missing(share)
        try:
            self.make_here(phase, missing)
        except SourceChangedError as error:
            log.warning("%s It is left to the run that publishes.", error.message)
        return len(share) - len(missing)

    def before_commit(self) -> Deferred | None:
        return None

    def wait(self, result: R) -> R:
        return result


class Share(Local):
    """One of `count` processes that never meet. It takes no lock, and goes on until a phase needs the others."""

    def __init__(self, options: ExecutorConfig, workers: int | None, index: int, count: int) -> None:
        super().__init__(options, workers)
        self._index = index
        self._count = count
        self._reused = 0

    def hold(self, storage: Storage) -> AbstractContextManager[None]:
        return nullcontext()

    def make(self, job: Job[Any], phase: Phase[Any]) -> Deferred | None:
        tasks = phase.tasks()
        self._reused += self.make_share(phase, cut_shares(tasks, self._count)[self._index])
        return self.before_commit() if phase.is_last or phase.missing(tasks) else None

    def before_commit(self) -> Deferred:
        return Deferred("share_done", self.made, self._reused)
