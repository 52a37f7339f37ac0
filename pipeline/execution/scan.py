"""Apply a function to many files that are only read, as `verify`, `show` and `purge` do.

A scan is a job of one `Work.map` with nothing to commit, so every executor can run it. It adds two things:

- Small items are grouped into tasks of about `TASK_BYTES`.
- On one machine no receipts are stored, so a scan works on a folder that cannot be written to. A cluster needs receipts
  to bring the results back. They lie in a folder that is named after the scan's inputs, and is removed afterwards.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

import msgspec

from pipeline.arrays import in_groups
from pipeline.config import Config, ExecutorConfig, TaskConfig
from pipeline.errors import OutdatedPlanError
from pipeline.execution.executors import choose_executor
from pipeline.execution.executors.local import Local
from pipeline.execution.phase import IN_PROCESS, Phase
from pipeline.execution.runner import Deferred, Executor, run_job
from pipeline.execution.work import TaskReceipt, Work
from pipeline.output.recipe import digest
from pipeline.progress import advance
from pipeline.storage.parts import Part
from pipeline.storage.places import open_storage
from pipeline.storage.storage import PRIVATE, Storage

T = TypeVar("T")
R = TypeVar("R")
SCANS = f"{PRIVATE}/scans"
TASK_BYTES = 16 << 20
# Older receipts are not trusted, since a file may have been damaged after it was checked.
_RECEIPT_LIFETIME_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Item(Generic[T]):
    """One thing to look at. Its `name` must change when its content does, and its `cost` is in bytes."""

    name: str
    cost: int
    value: T


def part_items(parts: Iterable[Part]) -> list[Item[Part]]:
    return [Item(f"{part.path} {part.checksum}", part.bytes, part) for part in parts]


@dataclass(frozen=True)
class Scanner:
    """The settings for scans of one folder. By default, they run in the calling process."""

    storage: Storage
    workers: int | None = IN_PROCESS
    fork: bool = False
    options: ExecutorConfig = field(default_factory=ExecutorConfig)
    # The keys `task.index` and `task.count`, which make this process one share of several.
    task: TaskConfig = field(default_factory=TaskConfig)

    @classmethod
    def of(cls, storage: Storage, config: Config) -> Self:
        """Return a scanner that uses the configured executor, and always waits for it."""
        # A remote file system and Ray both run threads in this process, which makes a fork unsafe.
        is_all_on_disk = storage.folder is not None and not config.corpus.is_remote
        fork = is_all_on_disk and config.executor.name != "ray"
        return cls(storage, config.workers, fork, replace(config.executor, wait=True), config.task)

    def here(self) -> "Scanner":
        """Return a scanner that uses this machine's workers, whatever executor is configured."""
        return Scanner(self.storage, self.workers, self.fork)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as `here()`: a job that is on a cluster already must not submit a scan."""
        return Scanner, (self.storage, self.workers, self.fork)

    @property
    def is_here(self) -> bool:
        """Whether this machine does the entire scan, with no cluster and no other shares."""
        return self.options.name == "local" and self.task.index is None

    def map(
        self, title: str, items: Sequence[Item[T]], function: Callable[[T], R], result_type: Any, key: object = None
    ) -> list[R]:
        """Return `function(item.value)` for each item. `key` is whatever else decides those results.

        In a share, it raises `Deferred` until all other shares have done their part.
        """
        tasks = [_ItemGroup(group) for group in in_groups(items, lambda item: item.cost, TASK_BYTES)]
        folder = f"{SCANS}/{digest([title, key, [item.name for item in items], TASK_BYTES])}"
        job = _ScanJob(self.storage, title, tasks, function, self.fork)
        if len(tasks) <= 1:
            receipts = job.map(Local(self.options, IN_PROCESS), stores_receipts=False)
        elif self.is_here and not self.storage.children(folder):  # No shares have left receipts to pick up.
            receipts = job.map(Local(self.options, self.workers), stores_receipts=False)
        else:
            receipts = self._run_with_receipts(job, folder)
        results: list[R] = []
        for receipt in receipts:
            results += msgspec.json.decode(receipt.values, type=list[result_type])
        return results

    def _run_with_receipts(self, job: "_ScanJob", folder: str) -> list["_Results"]:
        # As a storage of its own, the folder has its own lock. The caller may be holding that of `self.storage`.
        storage = open_storage(f"{self.storage.root}/{folder}")
        oldest = time.time() - _RECEIPT_LIFETIME_SECONDS
        storage.delete(path for path, file in storage.files().items() if file.modified < oldest)
        job = replace(job, storage=storage)
        run_job(storage, lambda: job, choose_executor(self.options, self.task, self.workers))
        # The tasks may have run anywhere. Replay the job to collect their results.
        if self.task.index is not None:  # A share leaves the receipts, since the other shares need them too.
            return job.map(_OnlyCollect(self.options, self.workers))
        receipts = job.map(Local(self.options, self.workers))
        storage.delete(storage.files())
        self.storage.remove_folder(folder)
        return receipts


@dataclass(frozen=True)
class _ItemGroup:
    """A task: some consecutive items."""

    items: list[Item[Any]]

    @property
    def name(self) -> str:
        return self.items[0].name

    @property
    def cost(self) -> int:
        return sum(item.cost for item in self.items)


class _Results(TaskReceipt, frozen=True, kw_only=True):
    """The results of a task's items, as a JSON list."""

    values: bytes


@dataclass(frozen=True)
class _ScanJob:
    storage: Storage
    title: str
    tasks: list[_ItemGroup]
    function: Callable[[Any], object]
    fork: bool

    def map(self, executor: Executor, *, stores_receipts: bool = True) -> list[_Results]:
        work = Work(self.storage, "work", self.fork, executor)
        locate = None if stores_receipts else _no_location
        scan_items = partial(_scan_items, self.function)
        return work.map(self.title, self.tasks, scan_items, _Results, is_last=True, locate=locate)

    def run(self, executor: Executor) -> None:
        self.map(executor)

    def commit(self, made: int) -> None:
        """There is nothing to publish: whoever started the scan reads its receipts."""

    def unfinished(self, deferred: Deferred) -> None: ...

    def plan_again(self, cause: OutdatedPlanError) -> None:
        raise cause


def _no_location(task: _ItemGroup) -> None:
    """A task without a location stores no receipt."""


def _scan_items(function: Callable[[Any], object], task: _ItemGroup, prefix: str) -> _Results:
    values = []
    for item in task.items:
        values.append(function(item.value))
        advance(item.cost)
    return _Results(values=msgspec.json.encode(values))


class _OnlyCollect(Local):
    """The executor for a share that has done its part. It runs nothing, and defers until the others are done too."""

    def run(self, phase: Phase[Any]) -> None:
        if phase.missing():
            raise Deferred("share_done")
