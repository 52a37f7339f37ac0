"""The executors that run tasks in a pool of processes on this machine: all of the tasks, or one share of them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from pipeline.config import ExecutorConfig
from pipeline.errors import SourceChangedError
from pipeline.execution.executors.queue import refuse_if_queued
from pipeline.execution.phase import Phase, Task, cut_shares
from pipeline.execution.runner import Deferred, Job
from pipeline.progress import log
from pipeline.storage.storage import Storage

R = TypeVar("R")


class Local:
    """Runs every missing task on this machine, and commits. The other executors build on it."""

    def __init__(self, options: ExecutorConfig, workers: int | None) -> None:
        self.options = options
        self.workers = workers
        self.tasks_run = 0

    def lock(self, storage: Storage) -> AbstractContextManager[None]:
        return alone(storage)

    def start(self, job: Job[Any]) -> None:
        self.job = job

    def run(self, phase: Phase[Any]) -> None:
        self.run_here(phase, phase.missing())

    def run_here(self, phase: Phase[Any], tasks: Sequence[Task]) -> None:
        if tasks:
            for _ in phase.run(tasks, self.workers):
                self.count_tasks(phase, 1)

    def run_share(self, phase: Phase[Any], share: Sequence[Task]) -> int:
        """Run the missing tasks of a share, and return how many of its tasks were done already."""
        missing = phase.missing(share)
        try:
            self.run_here(phase, missing)
        except SourceChangedError as error:
            # A share cannot plan again, since the other shares would not know of the new plan.
            log.warning("%s It is left to the run that publishes.", error.message)
        return len(share) - len(missing)

    def count_tasks(self, phase: Phase[Any], count: int) -> None:
        if not phase.is_check:
            self.tasks_run += count

    def before_commit(self) -> None:
        pass

    def wait(self, result: R) -> R:
        return result


class Share(Local):
    """One of `count` processes that another scheduler starts, and that never talk to each other.

    Each cuts the same list of tasks into the same shares, and runs its own. It goes on to the next phase only if the
    others have finished this one too. It takes no lock and never commits: a plain run does that afterwards.
    """

    def __init__(self, options: ExecutorConfig, workers: int | None, index: int, count: int) -> None:
        super().__init__(options, workers)
        self._index = index
        self._count = count
        self._tasks_reused = 0

    def lock(self, storage: Storage) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self, phase: Phase[Any]) -> None:
        share = cut_shares(phase.tasks, self._count)[self._index]
        self._tasks_reused += self.run_share(phase, share)
        # After the last phase only the commit is left, so there is no need to look for the other shares' receipts.
        if phase.is_last or phase.missing():
            raise self._share_done()

    def before_commit(self) -> None:
        raise self._share_done()

    def _share_done(self) -> Deferred:
        return Deferred("share_done", self.tasks_run, self._tasks_reused)


@contextmanager
def alone(storage: Storage) -> Iterator[None]:
    """Lock a folder. Raise `BusyError` if another process is at work in it, or a job in Slurm's queue soon will be."""
    with storage.exclusive():
        refuse_if_queued(storage)
        yield
