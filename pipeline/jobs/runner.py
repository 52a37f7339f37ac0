"""What a job and an executor are, and the one runner that joins them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from pipeline.errors import OutdatedPlanError
from pipeline.progress import log
from pipeline.storage.storage import Storage
from pipeline.version import FORMAT_VERSION

T = TypeVar("T", bound="Task")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
_ROUNDS = 3


class Task(Protocol):
    """A frozen value. Making it writes files that never change, and then a receipt."""

    @property
    def name(self) -> str: ...

    @property
    def cost(self) -> int: ...


class Phase(Protocol[T]):
    """Tasks that need nothing of each other. A phase can be pickled, and made on another machine."""

    @property
    def title(self) -> str: ...

    @property
    def is_last(self) -> bool: ...

    @property
    def is_counted(self) -> bool:
        """False if its tasks only check what others have made."""

    def tasks(self) -> Sequence[T]:
        """Shares are cut from these, so they must be the same whenever a share starts."""

    def missing(self, tasks: Sequence[T]) -> list[T]:
        """Those that have no sound receipt. It looks anew, since any process may have made them meanwhile."""

    def make(self, tasks: Sequence[T], workers: int | None) -> Iterator[T]:
        """Make the tasks on this machine, and yield each as it is done."""

    def is_outdated(self, task: T) -> bool:
        """Whether the task's input has changed since the plan, so that nobody is to blame if it is missing."""


class Submission(msgspec.Struct, frozen=True, kw_only=True):
    """Tasks in a cluster's queue. All of its jobs have the same `name`, which is never used again."""

    format_version: int = FORMAT_VERSION
    name: str
    array_job: str
    publish_job: str
    tasks: int
    log_dir: str


@dataclass(frozen=True)
class Deferred:
    """An executor leaves the rest of a job to other processes. `made` and `reused` count tasks."""

    status: Literal["share_done", "submitted"]
    made: int
    reused: int
    submission: Submission | None = None


class Job(Protocol[R_co]):
    """A job can be pickled, and committed on another machine."""

    @property
    def storage(self) -> Storage: ...

    def phases(self) -> Iterator[Phase[Any]]:
        """Each is asked for only when the one before is complete, and so may be planned from its receipts."""

    def commit(self, made: int) -> R_co:
        """Publish the result."""

    def unfinished(self, deferred: Deferred) -> R_co:
        """The result where the commit is left to another process."""

    def plan_again(self, cause: OutdatedPlanError) -> None:
        """Look at the inputs anew."""


class Executor(Protocol):
    """Where one run of a job has its tasks made."""

    made: int

    def hold(self, storage: Storage) -> AbstractContextManager[None]:
        """What it must hold while it plans and commits."""

    def make(self, job: Job[Any], phase: Phase[Any]) -> Deferred | None:
        """Have the phase's missing tasks made. None means that the phase is complete."""

    def before_commit(self) -> Deferred | None:
        """None means that this process may commit."""

    def wait(self, result: R) -> R:
        """The job's final result, given the one that it had when the lock was let go."""


def run_job(storage: Storage, plan: Callable[[], Job[R]], executor: Executor) -> R:
    """Find the missing tasks, have them made, and commit. A first run, a resume and a refresh are all this."""
    with executor.hold(storage), storage.working():
        result = _advance(plan(), executor)
    return executor.wait(result)


def _advance(job: Job[R], executor: Executor) -> R:
    rounds = _ROUNDS
    while True:
        rounds -= 1
        try:
            deferrals = (executor.make(job, phase) for phase in job.phases())
            deferred = next(filter(None, deferrals), None) or executor.before_commit()
            return job.unfinished(deferred) if deferred else job.commit(executor.made)
        except OutdatedPlanError as error:
            if not rounds:
                raise
            log.warning("%s Planning again.", error.message)
            job.plan_again(error)


def cut_shares(tasks: Sequence[T], count: int) -> list[list[T]]:
    """Cut the tasks into `count` consecutive shares of about equal cost. Some may be empty."""
    costs = [max(1, task.cost) for task in tasks]
    shares: list[list[T]] = [[] for _ in range(count)]
    total = sum(costs)
    before = 0
    for task, cost in zip(tasks, costs, strict=True):
        shares[(2 * before + cost) * count // (2 * total)].append(task)
        before += cost
    return shares
