"""`Work.map`, which a job calls to run a phase, and the folder in which that phase keeps its files.

The folder is named after the job's inputs, so a later attempt at the same job finds it. Each phase has a subfolder:

    packing/000003.9f2c41d07be1a5c8.arrow    a file of task 3, named after its checksum
    packing/000003.json                      the receipt of task 3: what its function returned

A task is done if its receipt can be read, and every file that the receipt names is there with the right size. So:

- A task that was killed before it wrote its receipt runs again, and writes the same files again.
- A file that is found damaged when it is read gets deleted. The job then plans again, and finds that task missing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.errors import DamagedError, DamagedWorkError
from pipeline.execution.phase import Phase, Task
from pipeline.execution.runner import Executor
from pipeline.progress import advance
from pipeline.storage.parts import Part, PartWriter, checked_blocks, read_part
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import Entry, Storage, write

T = TypeVar("T", bound=Task)
R = TypeVar("R", bound=msgspec.Struct)
RUN_AGAIN = "Run again to make it anew."


class TaskReceipt(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base class of what tasks return. Each `Part` among its fields, at any depth, is a file of the task.

    A task that writes one file, and has nothing else to say, returns that `Part` itself.
    """


@dataclass(frozen=True)
class Range:
    """A task that covers the items `start` to `end` of some list."""

    name: str
    cost: int
    start: int = 0
    end: int = 0


class Location(NamedTuple):
    """Where a task writes: the paths of its files and of its receipt start with `prefix`."""

    storage: Storage
    prefix: str

    @property
    def folder(self) -> str:
        return self.prefix.rpartition("/")[0]

    @property
    def receipt(self) -> str:
        return f"{self.prefix}.json"

    def write_receipt(self, result: msgspec.Struct) -> None:
        write(self.storage, self.receipt, seal(result, indented=False))


@dataclass(frozen=True)
class Work:
    """A job's folder of intermediate files, and the executor that runs the job's phases."""

    storage: Storage
    folder: str
    # Whether workers may be forked. They may not once a remote file system, such as S3, is in use.
    fork: bool
    # The copy that a task gets has no executor: a task reads and writes files, and starts no phase.
    executor: Executor | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Work, (self.storage, self.folder, self.fork)

    def map(
        self,
        title: str,
        tasks: Sequence[T],
        function: Callable[[T, str], R],
        result_type: type[R],
        *,
        is_last: bool = False,
        is_check: bool = False,
        shares_memory: bool = False,
        locate: Callable[[T], Location | None] | None = None,
    ) -> list[R]:
        """Return `function(task, prefix)` for each task, running only those that have no receipt yet.

        It raises `Deferred` if the executor leaves the tasks to other processes. The function must be picklable, and
        the paths of the files that it writes must start with `prefix`. The title must be unique within the job.

        `locate` gives each task a location outside the work folder, for a result that outlives the job. If it gives
        None, no receipt is stored. `Phase` explains the three flags.
        """
        assert self.executor is not None, "a task cannot start a phase"
        folder = self._subfolder(title)
        locations: dict[str, Location | None] = {}
        for number, task in enumerate(tasks):
            locations[task.name] = locate(task) if locate else Location(self.storage, f"{folder}/{number:06}")
        receipts = StoredReceipts(locations, result_type)
        run_task = partial(_run_task, function, locations)
        phase = Phase(
            title, tasks, run_task, receipts, self.fork, is_last=is_last, is_check=is_check, shares_memory=shares_memory
        )
        self.executor.run(phase)
        if receipts.missing(tasks):
            raise DamagedWorkError(f"{self.storage.root}/{folder} has lost files.", RUN_AGAIN)
        return [receipts.results[task.name] for task in tasks]

    def run_one(
        self, title: str, function: Callable[[str], R], result_type: type[R], *, cost: int = 1, is_last: bool = False
    ) -> R:
        """Return `function(prefix)`, from a phase that has only this one task."""
        task = Range(title, cost)
        (result,) = self.map(title, [task], partial(_without_task, function), result_type, is_last=is_last)
        return result

    def checkpoint(self, name: str, steps: Callable[["Work"], R], result_type: type[R]) -> R:
        """Run several phases in a subfolder, store their result, and delete all files that the result does not name.

        This frees scratch space long before the job ends. A replay returns the stored result, and so never asks for
        the phases whose files are gone.
        """
        folder = self._subfolder(name)
        path = f"{folder}/done.json"
        stored = decode_or_none(self.storage.read(path), result_type)
        if stored is not None and _has_its_files(stored, self.storage.files(folder)):
            return stored
        result = steps(replace(self, folder=folder))
        write(self.storage, path, seal(result, indented=False))
        needed = {path, *(file.path for file in _files_in(result))}
        self.storage.delete(self.storage.files(folder).keys() - needed)
        return result

    def check(self, files: list[Part]) -> None:
        """Read these files once more and compare their checksums, as the last phase before they are published."""
        distinct = list(dict.fromkeys(files))
        # Each task covers one file, whose index in `distinct` is the task's `start`.
        tasks = [Range(file.path, file.bytes, number) for number, file in enumerate(distinct)]
        self.map("checking", tasks, partial(self._check_file, distinct), TaskReceipt, is_check=True)

    def _check_file(self, files: list[Part], task: Range, prefix: str) -> TaskReceipt:
        for block in self.blocks(files[task.start]):
            advance(len(block))
        return TaskReceipt()

    def _subfolder(self, title: str) -> str:
        return f"{self.folder}/{title.replace(' ', '-')}"

    # The methods below are for tasks, to write and read their files.

    def writer(self, prefix: str) -> PartWriter:
        return PartWriter(self.storage, prefix, compression="zstd")

    def write(self, rows: pa.RecordBatch, prefix: str) -> Part:
        writer = self.writer(prefix)
        writer.add(rows)
        (file,) = writer.finish()
        return file

    def write_numbers(self, prefix: str, **columns: Ints) -> Part:
        rows = arrays.record_batch({name: arrays.numbers(values) for name, values in columns.items()})
        return self.write(rows, prefix)

    def read(self, file: Part) -> Iterator[pa.RecordBatch]:
        with self._deleted_if_damaged(file):
            yield from read_part(self.storage, file, RUN_AGAIN)

    def read_whole(self, file: Part) -> pa.RecordBatch:
        return pa.concat_batches(list(self.read(file)))

    def read_numbers(self, file: Part) -> dict[str, Ints]:
        """Return the columns that `write_numbers` was given."""
        rows = self.read_whole(file)
        return {name: arrays.view(rows[name]) for name in rows.schema.names}

    def blocks(self, file: Part) -> Iterator[bytes]:
        with self._deleted_if_damaged(file):
            yield from checked_blocks(self.storage, file, RUN_AGAIN)

    @contextmanager
    def _deleted_if_damaged(self, file: Part) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            self.storage.delete([file.path])
            raise DamagedWorkError(error.message, RUN_AGAIN) from None


def _run_task(function: Callable[[T, str], R], locations: dict[str, Location | None], task: T) -> R:
    """Run a task in a worker, and then write its receipt."""
    location = locations[task.name]
    if location is None:
        return function(task, "")
    result = function(task, location.prefix)
    location.write_receipt(result)
    return result


def _without_task(function: Callable[[str], R], task: Range, prefix: str) -> R:
    return function(prefix)


class StoredReceipts(Generic[R]):
    """The receipts of a phase of `Work.map`. `results` has those that were found so far, by task name."""

    def __init__(self, locations: Mapping[str, Location | None], result_type: type[R]) -> None:
        self._locations = locations
        self._result_type = result_type
        self.results: dict[str, R] = {}

    def missing(self, tasks: Sequence[T]) -> list[T]:
        # A listing is a request on S3, so each folder is listed only once.
        wanted: dict[tuple[Storage, str], dict[str, str]] = defaultdict(dict)
        for task in tasks:
            location = self._locations[task.name]
            if location and task.name not in self.results:
                wanted[location.storage, location.folder][task.name] = location.receipt
        for (storage, folder), paths in wanted.items():
            self._read(storage, folder, paths)
        return [task for task in tasks if task.name not in self.results]

    def _read(self, storage: Storage, folder: str, paths_by_task: dict[str, str]) -> None:
        listing = storage.files(folder)
        present = {name: path for name, path in paths_by_task.items() if path in listing}
        for name, content in zip(present, storage.read_many(present.values()), strict=True):
            result = decode_or_none(content, self._result_type)
            if result is not None and _has_its_files(result, listing):
                self.results[name] = result

    def add(self, task: Task, results: list[R]) -> None:
        (self.results[task.name],) = results

    def is_outdated(self, task: Task) -> bool:
        """These tasks read only files that never change."""
        return False


def _has_its_files(result: msgspec.Struct, listing: dict[str, Entry]) -> bool:
    return all(file.path in listing and listing[file.path].size == file.bytes for file in _files_in(result))


def _files_in(value: object) -> Iterator[Part]:
    """Yield every file that a receipt names, in its own fields or in the lists and structs among them."""
    if isinstance(value, Part):
        yield value
    elif isinstance(value, msgspec.Struct):
        yield from _files_in(list(msgspec.structs.astuple(value)))
    elif isinstance(value, list):
        for item in value:
            yield from _files_in(item)
