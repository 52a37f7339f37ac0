"""A pool of worker processes that survives their death, and does not outlive the driver.

The standard pools hang or give up when a worker is killed, and cannot say what it was doing.
"""

import ctypes
import math
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self, cast

from pipeline.errors import CorpusError, SourceChangedError, TokenmillError, WorkerError
from pipeline.memory import keep_freed_memory
from pipeline.progress import Progress, log, reporting
from pipeline.tokenizer.library import use_one_thread

ATTEMPTS = 3
# As a number of workers: make the calls in this very process.
IN_PROCESS = -1
_SHOWN_FAILURES = 5
_KEPT = "\nNothing was published; the other files are finished, and kept for the next run."
_PR_SET_PDEATHSIG = 1
_DIED = "If memory ran out, lower workers or corpus.max_record_mb. Finished parts are kept."


@dataclass(frozen=True, eq=False)
class Call:
    """`function(context, *arguments)`. Its `cost` is its share of the progress."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    cost: int = 0


class Pool:
    """`fork` is much the faster start, and is unsafe once a remote file system's threads are running."""

    def __init__(self, context: object, workers: int | None, most_calls: int, *, fork: bool) -> None:
        self._context = context
        self._is_in_process = workers == IN_PROCESS
        self.size = min(count_of(workers), most_calls)
        self._start_method: Any = multiprocessing.get_context("fork" if fork and sys.platform == "linux" else "spawn")
        self._processes: dict[Connection, BaseProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes.values():
            process.kill()
        for connection in list(self._processes):
            self._bury(connection)

    def _start(self) -> Connection:
        ours, theirs = self._start_method.Pipe()
        process = self._start_method.Process(target=_serve, args=(self._context, theirs, os.getpid()), daemon=True)
        process.start()
        theirs.close()
        self._processes[ours] = process
        return ours  # type: ignore[no-any-return]

    def _bury(self, connection: Connection) -> str:
        process = self._processes.pop(connection)
        process.join()
        connection.close()
        code = process.exitcode or 0
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"

    def run(self, calls: Iterable[Call], progress: Progress) -> Iterator[tuple[Call, Any]]:
        """Yield each call as it ends, with its result or with the exception that it raised."""
        if self._is_in_process:
            yield from ((call, _outcome(self._context, call.name, call.function, call.arguments)) for call in calls)
            return
        queue = deque(calls)
        deaths: Counter[Call] = Counter()
        busy: dict[Connection, Call] = {}
        done: Counter[Call] = Counter()
        while queue or busy:
            while queue and len(busy) < self.size:
                connection = next((c for c in self._processes if c not in busy), None) or self._start()
                call = busy[connection] = queue.popleft()
                with suppress(ConnectionError):  # if it is dead, receiving finds that out
                    connection.send((call.name, call.function, call.arguments))
            progress.advance(0)
            for ready in cast(list[Connection], wait(list(busy), timeout=1)):
                call = busy[ready]
                try:
                    is_final, value = ready.recv()
                except (EOFError, OSError):
                    del busy[ready]
                    end = self._bury(ready)
                    deaths[call] += 1
                    if deaths[call] < ATTEMPTS:
                        log.warning("the worker on %s %s; trying again", call.name, end)
                        queue.appendleft(call)
                    else:
                        yield (
                            call,
                            WorkerError(f"The worker on {call.name} died {ATTEMPTS} times; the last {end}.", _DIED),
                        )
                    continue
                if is_final:
                    progress.advance(max(0, call.cost - done.pop(call, 0)))
                    yield busy.pop(ready), value
                else:
                    done[call] += value[0]
                    progress.advance(*value)


class Failures:
    """A fault of one call lets the others go on, so that their work is kept. Any other error stops all."""

    def __init__(self) -> None:
        self._errors: list[TokenmillError] = []

    def successes(self, outcomes: Iterable[tuple[Call, Any]]) -> Iterator[tuple[Call, Any]]:
        for call, outcome in outcomes:
            if isinstance(outcome, BaseException):
                self.add(outcome)
            else:
                yield call, outcome

    def add(self, error: BaseException) -> None:
        if not isinstance(error, CorpusError | WorkerError):
            raise error
        self._errors.append(error)

    def raise_any(self) -> None:
        if lasting := [error for error in self._errors if not isinstance(error, SourceChangedError)]:
            messages = sorted({error.message for error in lasting})
            more = [f"and {len(messages) - _SHOWN_FAILURES:,} more"] if len(messages) > _SHOWN_FAILURES else []
            first = min(lasting, key=lambda error: error.message)
            remedy = first.remedy.removesuffix(_KEPT) + _KEPT
            raise type(first)("\n".join(messages[:_SHOWN_FAILURES] + more), remedy)
        if self._errors:
            raise self._errors[0]


def _serve(context: object, connection: Connection, driver: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us too, and the driver decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _die_with(driver)
    become_worker()
    with suppress(EOFError, ConnectionError):
        while True:
            with reporting(lambda *figures: connection.send((False, figures))):
                outcome = _outcome(context, *connection.recv())
            connection.send((True, outcome))


def become_worker() -> None:
    use_one_thread()
    keep_freed_memory()


def _outcome(context: object, name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(context, *arguments)
    except (TokenmillError, OSError) as error:
        return error
    except MemoryError:
        return WorkerError(f"The worker on {name} ran out of memory.", "Lower workers or corpus.max_record_mb.")
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise  # a signal, where a Rust library's panic is a failure like any other
        return WorkerError(f"The worker on {name} failed:\n{traceback.format_exc()}", "Please report this.")


def count_of(workers: int | None) -> int:
    return max(1, workers or usable_cpus())


def _die_with(driver: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    if os.getppid() != driver:
        os._exit(1)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def usable_cpus() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if os.environ.get("SLURM_CPUS_PER_TASK", "").isdigit():
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, min(*limits, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")), 2**31))


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The CPU quota of our cgroup and of each one above it, in version 2 or version 1."""
    for line in _words(membership):
        _, controllers, group = line.split(":", 2) if line.count(":") > 1 else ("", "none", "")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / controllers / path for path in (own, *own.parents)):
            quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
                folder / "cpu.cfs_period_us"
            )
            if len(quota) == 2 and quota[0].isdigit():
                yield math.ceil(int(quota[0]) / int(quota[1]))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
