"""A pass over many files that only looks at them, such as `verify`. Any executor can run it."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

import msgspec

from pipeline.arrays import in_groups
from pipeline.config import Config, ExecutorConfig, TaskConfig
from pipeline.errors import OutdatedPlanError
from pipeline.jobs.executors import choose_executor
from pipeline.jobs.pool import IN_PROCESS, Call, Failures, Pool
from pipeline.jobs.runner import Deferred, Phase, run_job
from pipeline.jobs.work import TaskReceipt, Work, WorkPhase
from pipeline.output.recipe import digest
from pipeline.progress import Progress, advance
from pipeline.storage.parts import Part
from pipeline.storage.places import open_storage
from pipeline.storage.storage import PRIVATE, Storage

T = TypeVar("T")
R = TypeVar("R")
SCANS = f"{PRIVATE}/scans"
TASK_BYTES = 16 << 20
# What shares have found is of no use for longer: a file may have been damaged since.
_FRESH_SECONDS = 24 * 3600


class OthersPendingError(Exception):
    """This share has done its part of a scan, and cannot go on until the others have."""


@dataclass(frozen=True)
class Item(Generic[T]):
    """`name` must change with the content."""

    name: str
    cost: int
    value: T


@dataclass(frozen=True)
class _Items:
    items: list[Item[Any]]

    @property
    def name(self) -> str:
        return self.items[0].name

    @property
    def cost(self) -> int:
        return sum(item.cost for item in self.items)


class _Found(TaskReceipt, frozen=True, kw_only=True):
    values: bytes


def _look(function: Callable[[Any], object], task: _Items, stem: str = "") -> _Found:
    values = []
    for item in task.items:
        values.append(function(item.value))
        advance(item.cost)
    return _Found(values=msgspec.json.encode(values))


@dataclass(frozen=True)
class Scanner:
    """A cluster leaves its receipts in `storage`. On one machine, a scan writes nothing."""

    storage: Storage
    workers: int | None = IN_PROCESS
    fork: bool = False
    options: ExecutorConfig = field(default_factory=ExecutorConfig)
    task: TaskConfig = field(default_factory=TaskConfig)

    @classmethod
    def of(cls, storage: Storage, config: Config) -> Self:
        fork = storage.folder is not None and not config.corpus.is_remote and config.executor.name != "ray"
        return cls(storage, config.workers, fork, replace(config.executor, wait=True), config.task)

    def here(self) -> "Scanner":
        return Scanner(self.storage, self.workers, self.fork)

    def __reduce__(self) -> tuple[Any, ...]:
        """A job that is on a cluster already submits no scan."""
        return Scanner, (self.storage, self.workers, self.fork)

    @property
    def is_here(self) -> bool:
        return self.options.name == "local" and self.task.index is None

    def map(
        self, title: str, items: Sequence[Item[T]], function: Callable[[T], R], kind: Any, key: object = None
    ) -> list[R]:
        """`kind` is the type of what the function returns, and `key` whatever else decides that."""
        tasks = list(map(_Items, in_groups(items, lambda item: item.cost, TASK_BYTES)))
        folder = digest([title, key, [item.name for item in items], TASK_BYTES])
        if len(tasks) > 1 and (not self.is_here or self.storage.children(f"{SCANS}/{folder}")):
            found = self._with_receipts(title, tasks, function, folder)
        else:
            found = self._without_receipts(title, tasks, function)
        return [value for receipt in found for value in msgspec.json.decode(receipt.values, type=list[kind])]

    def _without_receipts(self, title: str, tasks: list[_Items], function: Callable[[Any], object]) -> list[_Found]:
        calls = [Call(task.name, _look, (task,), task.cost) for task in tasks]
        failures = Failures()
        with (
            Pool(function, self.workers if len(tasks) > 1 else IN_PROCESS, len(tasks), fork=self.fork) as pool,
            Progress(title, sum(task.cost for task in tasks)) as progress,
        ):
            found = dict(failures.successes(pool.run(calls, progress)))
        failures.raise_any()
        return [found[call] for call in calls]

    def _with_receipts(
        self, title: str, tasks: list[_Items], function: Callable[[Any], object], folder: str
    ) -> list[_Found]:
        storage = open_storage(f"{self.storage.root}/{SCANS}/{folder}")
        storage.delete(path for path, file in storage.files().items() if file.modified < time.time() - _FRESH_SECONDS)
        phase = WorkPhase(Work(storage, "work", self.fork), title, tasks, partial(_look, function), _Found, True)
        run_job(storage, partial(_ScanJob, storage, phase), choose_executor(self.options, self.task, self.workers))
        if self.task.index is not None and phase.missing(tasks):
            raise OthersPendingError
        found = phase.receipts()
        if self.task.index is None:
            storage.delete(storage.files())
            self.storage.remove_folder(f"{SCANS}/{folder}")
        return found


@dataclass(frozen=True)
class _ScanJob:
    storage: Storage
    phase: Phase[Any]

    def phases(self) -> Iterator[Phase[Any]]:
        yield self.phase

    def commit(self, made: int) -> None:
        """Whoever started the scan reads its receipts."""

    def unfinished(self, deferred: Deferred) -> None: ...

    def plan_again(self, cause: OutdatedPlanError) -> None:
        raise cause


def part_items(parts: Iterable[Part]) -> list[Item[Part]]:
    return [Item(f"{part.path} {part.checksum}", part.bytes, part) for part in parts]
