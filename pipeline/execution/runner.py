"""What a job and an executor are, and the one runner that joins them.

`run_job` takes the folder's lock, plans the job, and runs it from the top. That ends in one of three ways:

- Every phase is complete. The job commits.
- The executor raises `Deferred`, because other processes will run a phase. The job reports that it is unfinished.
- An input turns out to have changed, or a work file to be damaged. The job plans again, and runs from the top again.

A first run, a resume, a refresh and the continuation of a cluster job are all this.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from pipeline.errors import OutdatedPlanError
from pipeline.execution.phase import Phase
from pipeline.execution.pool import shared_pool
from pipeline.progress import log
from pipeline.storage.storage import Storage
from pipeline.version import FORMAT_VERSION

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
_MOST_PLANS = 3


def run_job(storage: Storage, plan: Callable[[], "Job[R]"], executor: "Executor") -> R:
    """Run the job that `plan` returns, which writes to `storage`, and return its result."""
    # On exit, `working` deletes scratch files. The pool is closed first, so that those of its workers can go too.
    with executor.lock(storage), storage.working(), shared_pool():
        job = plan()
        executor.start(job)
        result = _run_and_commit(job, executor)
    return executor.wait(result)


def _run_and_commit(job: "Job[R]", executor: "Executor") -> R:
    plans = 1
    while True:
        try:
            return _try_plan(job, executor)
        except OutdatedPlanError as error:
            if plans == _MOST_PLANS:
                raise
            log.warning("%s Planning again.", error.message)
            job.plan_again(error)
            plans += 1


def _try_plan(job: "Job[R]", executor: "Executor") -> R:
    try:
        job.run(executor)
        executor.before_commit()
    except Deferred as deferred:
        return job.unfinished(deferred)
    return job.commit(executor.tasks_run)


class Submission(msgspec.Struct, frozen=True, kw_only=True):
    """A job array in Slurm's queue, and the job that follows it. Both have the same `name`, which is never reused."""

    format_version: int = FORMAT_VERSION
    name: str
    array_job: str  # Slurm's id of the array
    publish_job: str  # Slurm's id of the follower, which publishes the result or submits the next array
    tasks: int  # the number of elements in the array, which Slurm calls its tasks
    log_dir: str


class Deferred(Exception):
    """Raised through a job's code when the executor leaves the rest of the job to other processes.

    `made` counts the tasks that this process ran, and `reused` those of its share that it found done.
    """

    def __init__(
        self,
        status: Literal["share_done", "submitted"],
        made: int = 0,
        reused: int = 0,
        submission: Submission | None = None,
    ) -> None:
        super().__init__(status)
        self.status = status
        self.made = made
        self.reused = reused
        self.submission = submission


class Job(Protocol[R_co]):
    """Phases in a row, and then a commit. A job can be pickled, and continued on another machine."""

    @property
    def storage(self) -> Storage: ...

    def run(self, executor: "Executor") -> None:
        """Run all phases, from the top. It is called again for each replay, and must then ask for the same phases."""

    def commit(self, made: int) -> R_co:
        """Publish the result. `made` counts the tasks that were run for it."""

    def unfinished(self, deferred: Deferred) -> R_co:
        """Return the result for a process that leaves the commit to another."""

    def plan_again(self, cause: OutdatedPlanError) -> None:
        """Look at the inputs anew."""


class Executor(Protocol):
    """Decides where the tasks of one job run. The runner calls its methods in this order."""

    tasks_run: int

    def lock(self, storage: Storage) -> AbstractContextManager[None]:
        """Return what this process must hold while it plans, runs and commits."""

    def start(self, job: Job[Any]) -> None:
        """Note the job that the phases belong to."""

    def run(self, phase: Phase[Any]) -> None:
        """Run the phase's missing tasks. Return when the phase is complete, or raise `Deferred`."""

    def before_commit(self) -> None:
        """Raise `Deferred` if this process may not commit."""

    def wait(self, result: R) -> R:
        """Return the job's final result, given the one that it had when the lock was released."""
