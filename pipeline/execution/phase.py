"""A phase is a list of tasks that need nothing of each other, with the function that runs them and their receipts.

It is all that an executor knows of the work. The executor asks which tasks are `missing`, decides which machine gets
which of them, and calls `Phase.run` there. For that it may rely on three things:

- A phase can be pickled, and run in any process that sees the same folders.
- A task may run twice, or be killed at any moment. Its files are named after their content, and its receipt is last.
- A receipt is the only proof that a task is done. `missing` looks for receipts anew at every call.

A *call* is what one worker does at a time. As a rule a task is one call, but a phase may divide a large task into
several, to keep all workers busy. The task is done when all its calls are.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from pipeline.errors import CorpusError, SourceChangedError, TokenmillError, WorkerError, plural
from pipeline.execution.cpus import worker_count
from pipeline.execution.pool import Call, Function, Pool, can_fork, outcome_of, shared_pool
from pipeline.progress import Progress, log

T = TypeVar("T", bound="Task")
# In place of a number of workers, this means that the calling process runs the tasks itself.
IN_PROCESS = -1
# Tasks whose costs add up to no more than this are not worth starting Python or waiting in a queue for. That many
# tokens or bytes take seconds, and that many documents take a few minutes at most.
TRIVIAL_COST = 16_000_000
_SHOWN_FAILURES = 5
_WORK_IS_KEPT = "\nNothing was published; the other files are finished, and kept for the next run."


class Task(Protocol):
    """An immutable description of a piece of work."""

    @property
    def name(self) -> str:
        """A name for messages, which no other task of the phase has."""

    @property
    def cost(self) -> int:
        """About how many tokens, bytes or documents the task reads. Shares and progress are measured in this."""


class Receipts(Protocol[T]):
    """Knows which tasks of a phase are done."""

    def missing(self, tasks: Sequence[T]) -> list[T]:
        """Return the tasks that have no valid receipt. Another process may have run some since the last call."""

    def add(self, task: T, results: list[Any]) -> None:
        """Note that a task has just finished, so that its receipt need not be read. `results` has one per call."""

    def is_outdated(self, task: T) -> bool:
        """Return whether the task's input has changed since it was planned, which explains a missing receipt."""


# Runs a function on this machine's workers, and yields each call that succeeds with its result.
RunCalls = Callable[[Function, list[Call]], Iterator[tuple[Call, Any]]]


def one_call_each(tasks: Sequence[T], workers: int, run_calls: RunCalls) -> list[Call]:
    return [Call(task.name, (task,), task.cost) for task in tasks]


@dataclass(frozen=True)
class Phase(Generic[T]):
    """The tasks of one step of a job. `Work.map` builds most phases."""

    title: str
    # Every process that replays the job must list the same tasks, since each cuts its share from this list.
    tasks: Sequence[T]
    # Runs a task, which is its first argument, and stores the receipt.
    function: Function
    receipts: Receipts[T]
    # Whether workers may be forked. They may not once a remote file system, such as S3, is in use.
    fork: bool
    # Whether only the commit follows.
    is_last: bool = False
    # Whether the tasks only check the files of others. Such tasks do not count as work done.
    is_check: bool = False
    # Whether `function` holds something large that is slow to build, which forked workers should share.
    shares_memory: bool = False
    # Turns tasks into calls of `function`, given the number of workers. It may divide a large task among them.
    # With the `RunCalls`, it can have the workers do preparatory work first, such as finding where to cut a file.
    plan_calls: Callable[[Sequence[T], int, RunCalls], list[Call]] = one_call_each

    def missing(self, tasks: Sequence[T] | None = None) -> list[T]:
        """Return those of these tasks, or of all, that are not done."""
        return self.receipts.missing(self.tasks if tasks is None else tasks)

    def run(self, tasks: Sequence[T], workers: int | None) -> Iterator[T]:
        """Run these tasks on this machine, and yield each as it finishes."""
        failures = Failures()
        with shared_pool() as pool, Progress(self.title, total_cost(tasks)) as progress:
            workers_to_use = IN_PROCESS if self._is_too_small_for(pool, tasks) else workers
            run_calls = partial(self._run_calls, pool, workers_to_use, progress, failures)
            calls = self.plan_calls(tasks, worker_count(workers_to_use), run_calls)
            if workers != IN_PROCESS:
                busy = min(worker_count(workers_to_use), len(calls))
                log.info("%s: %s with %s", self.title, plural(len(tasks), "task"), plural(busy, "worker"))
            # Gather each task's results until its last call has ended. A task need not be hashable, so `id` is the key.
            call_counts = Counter(id(call.arguments[0]) for call in calls)
            results: dict[int, list[Any]] = defaultdict(list)
            for call, result in run_calls(self.function, calls):
                task = call.arguments[0]
                results[id(task)].append(result)
                if len(results[id(task)]) == call_counts[id(task)]:
                    self.receipts.add(task, results.pop(id(task)))
                    yield task
        failures.raise_any()

    def _is_too_small_for(self, pool: Pool, tasks: Sequence[T]) -> bool:
        """Return whether starting workers would take longer than the tasks. Without a fork, each takes a second."""
        must_start_python = not pool.has_workers and not (self.fork and can_fork())
        return must_start_python and not self.shares_memory and total_cost(tasks) <= TRIVIAL_COST

    def _run_calls(
        self,
        pool: Pool,
        workers: int | None,
        progress: Progress,
        failures: "Failures",
        function: Function,
        calls: list[Call],
    ) -> Iterator[tuple[Call, Any]]:
        """Yield the calls that succeed, with their results, and add the errors of the others to `failures`."""
        if workers == IN_PROCESS:
            outcomes = ((call, outcome_of(function, call)) for call in calls)
        else:
            if self.shares_memory and self.fork and can_fork():
                pool.stop_workers()  # Only a worker that is forked from now on inherits the function.
            outcomes = pool.run(function, calls, progress, size=worker_count(workers), fork=self.fork)
        with closing(outcomes):
            for call, outcome in outcomes:
                if isinstance(outcome, BaseException):
                    failures.add(outcome)
                else:
                    yield call, outcome


def total_cost(tasks: Sequence[Task]) -> int:
    return sum(task.cost for task in tasks)


def cut_shares(tasks: Sequence[T], count: int) -> list[list[T]]:
    """Cut the tasks into `count` consecutive shares of about equal cost. Some shares may be empty.

    Imagine the tasks laid end to end, each as long as its cost, and that line cut into equal lengths. A task belongs
    to the share in which its middle lies.
    """
    costs = [max(1, task.cost) for task in tasks]
    total = sum(costs)
    shares: list[list[T]] = [[] for _ in range(count)]
    start = 0
    for task, cost in zip(tasks, costs, strict=True):
        twice_the_middle = 2 * start + cost
        shares[twice_the_middle * count // (2 * total)].append(task)
        start += cost
    return shares


class Failures:
    """Collects the errors of a phase's tasks.

    A bad input file or a dead worker concerns one task. The others go on, so that their work is kept and all bad files
    are reported at once. Any other error, such as a full disk, stops the phase immediately.
    """

    def __init__(self) -> None:
        self._errors: list[TokenmillError] = []

    def add(self, error: BaseException) -> None:
        if not isinstance(error, CorpusError | WorkerError):
            raise error
        self._errors.append(error)

    def raise_any(self) -> None:
        """Raise one error that lists the failures.

        A file that merely changed is raised only if nothing else failed, since the job then plans again and goes on.
        """
        permanent = [error for error in self._errors if not isinstance(error, SourceChangedError)]
        if permanent:
            raise _combine(permanent)
        if self._errors:
            raise self._errors[0]


def _combine(errors: list[TokenmillError]) -> TokenmillError:
    messages = sorted({error.message for error in errors})
    lines = messages[:_SHOWN_FAILURES]
    if len(messages) > _SHOWN_FAILURES:
        lines.append(f"and {len(messages) - _SHOWN_FAILURES:,} more")
    first = min(errors, key=lambda error: error.message)
    # Errors that come from Ray's nodes have been combined once already, and must not get the note twice.
    remedy = first.remedy.removesuffix(_WORK_IS_KEPT) + _WORK_IS_KEPT
    return type(first)("\n".join(lines), remedy)
