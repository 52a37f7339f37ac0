"""Phases whose files are needed only until the job commits. They lie in one folder, named after the job's inputs."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.errors import DamagedError, DamagedWorkError, plural
from pipeline.jobs.pool import Call, Failures, Pool
from pipeline.jobs.runner import Phase, Task
from pipeline.progress import Progress, advance, log
from pipeline.storage.parts import Part, PartWriter, checked_blocks, read_part
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import Storage, write

T = TypeVar("T", bound=Task)
R = TypeVar("R", bound="TaskReceipt")
RUN_AGAIN = "Run again to make it anew."


class TaskReceipt(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A task's last write. Each phase adds the fields that the next one is planned from."""

    files: list[Part] = []


@dataclass(frozen=True)
class Work:
    """`fork` says whether workers may be forked, which they may not once a bucket is in use."""

    storage: Storage
    folder: str
    fork: bool

    def read(self, file: Part) -> Iterator[pa.RecordBatch]:
        with self._deleted_if_damaged(file):
            yield from read_part(self.storage, file, RUN_AGAIN)

    def read_whole(self, file: Part) -> pa.RecordBatch:
        return pa.concat_batches(list(self.read(file)))

    def writer(self, stem: str) -> PartWriter:
        return PartWriter(self.storage, stem, compression="zstd")

    def write(self, rows: pa.RecordBatch, stem: str) -> Part:
        writer = self.writer(stem)
        writer.add(rows)
        return writer.finish()[0]

    def write_numbers(self, stem: str, **columns: Ints) -> Part:
        return self.write(arrays.record_batch({name: arrays.numbers(values) for name, values in columns.items()}), stem)

    def blocks(self, file: Part) -> Iterator[bytes]:
        with self._deleted_if_damaged(file):
            yield from checked_blocks(self.storage, file, RUN_AGAIN)

    def once(
        self, name: str, kind: type[R], steps: "Callable[[Work], Generator[Phase[Any], None, R]]"
    ) -> Generator[Phase[Any], None, R]:
        """Run some phases in a folder of their own, and then free all of it but the files of their result."""
        storage = self.storage
        own = replace(self, folder=f"{self.folder}/{name.replace(' ', '-')}")
        path = f"{own.folder}/done.json"
        if done := decode_or_none(storage.read(path), kind):
            present = storage.files(own.folder)
            if all(file.path in present and present[file.path].size == file.bytes for file in done.files):
                return done
        done = yield from steps(own)
        write(storage, path, seal(done, indented=False))
        storage.delete(storage.files(own.folder).keys() - {path, *(file.path for file in done.files)})
        return done

    def check(self, files: list[Part]) -> Iterator["WorkPhase[Range, TaskReceipt]"]:
        """The phase that reads these files once more, before they are published."""
        files = list(dict.fromkeys(files))
        tasks = [Range(file.path, file.bytes, number) for number, file in enumerate(files)]
        yield WorkPhase(self, "checking", tasks, partial(self._check, files), TaskReceipt, is_counted=False)

    def _check(self, files: list[Part], task: "Range", stem: str) -> "TaskReceipt":
        for block in self.blocks(files[task.start]):
            advance(len(block))
        return TaskReceipt()

    @contextmanager
    def _deleted_if_damaged(self, file: Part) -> Iterator[None]:
        """Its task then counts as missing."""
        try:
            yield
        except DamagedError as error:
            self.storage.delete([file.path])
            raise DamagedWorkError(error.message, RUN_AGAIN) from None


@dataclass(frozen=True)
class Range:
    """A task that is some consecutive items of a list, or all that its phase has to do."""

    name: str
    cost: int
    start: int = 0
    end: int = 0


@dataclass
class WorkPhase(Generic[T, R]):
    """`function(task, stem)` writes files whose paths start with `stem`, and returns the receipt."""

    work: Work
    title: str
    planned: Sequence[T]
    function: Callable[[T, str], R]
    kind: type[R]
    is_last: bool = False
    is_counted: bool = True
    _receipts: dict[str, R] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._folder = f"{self.work.folder}/{self.title.replace(' ', '-')}"
        self._stems = {task.name: f"{self._folder}/{number:06}" for number, task in enumerate(self.planned)}

    def tasks(self) -> Sequence[T]:
        return self.planned

    def place(self, task: T) -> tuple[Work, str]:
        """Where a task's files lie, and their stem."""
        return self.work, self._stems[task.name]

    def missing(self, tasks: Sequence[T]) -> list[T]:
        unknown: dict[tuple[Storage, str], dict[str, str]] = {}
        for task in tasks:
            if task.name not in self._receipts:
                work, stem = self.place(task)
                unknown.setdefault((work.storage, stem.rpartition("/")[0]), {})[task.name] = f"{stem}.json"
        for (storage, folder), wanted in unknown.items():
            sizes = {path: entry.size for path, entry in storage.files(folder).items()}
            paths = {name: path for name, path in wanted.items() if path in sizes}
            for name, data in zip(paths, storage.read_many(paths.values()), strict=True):
                receipt = decode_or_none(data, self.kind)
                if receipt and all(sizes.get(file.path) == file.bytes for file in receipt.files):
                    self._receipts[name] = receipt
        return [task for task in tasks if task.name not in self._receipts]

    def make(self, tasks: Sequence[T], workers: int | None) -> Iterator[T]:
        calls = {Call(task.name, WorkPhase._make_one, (task,), task.cost): task for task in tasks}
        failures = Failures()
        with (
            Pool(self, workers, len(tasks), fork=self.work.fork) as pool,
            Progress(self.title, sum(task.cost for task in tasks)) as progress,
        ):
            log.info("%s: %s with %s", self.title, plural(len(tasks), "task"), plural(pool.size, "worker"))
            for call, receipt in failures.successes(pool.run(calls, progress)):
                self._receipts[call.name] = receipt
                yield calls[call]
        failures.raise_any()

    def _make_one(self, task: T) -> R:
        work, stem = self.place(task)
        receipt = self.function(task, stem)
        write(work.storage, f"{stem}.json", seal(receipt, indented=False))
        return receipt

    def is_outdated(self, task: T) -> bool:
        return False

    def run(self) -> Generator["WorkPhase[T, R]", None, list[R]]:
        """For `yield from` in a job's phases."""
        yield self
        return self.receipts()

    def receipts(self) -> list[R]:
        """Of a phase that is complete, in the order of its tasks."""
        if len(self._receipts) < len(self.planned) and self.missing(self.planned):
            raise DamagedWorkError(f"{self.work.storage.root}/{self._folder} has lost files.", RUN_AGAIN)
        return [self._receipts[task.name] for task in self.planned]
