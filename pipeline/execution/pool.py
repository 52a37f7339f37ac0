"""A pool of worker processes that survives their death, and never outlives the process that started it (the driver).

The standard library's pools hang or give up when a worker is killed, and cannot say what that worker was doing. Here
each worker has a pipe of its own and one call at a time. If the pipe closes, the driver knows which call was lost, and
gives it to a new worker.

Workers start when they are first needed, and serve all the phases of a job. The function of a phase, which can be
large, reaches each worker once: a new forked worker inherits it, and any other gets it pickled with its first call.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self, cast

from pipeline.errors import TokenmillError, WorkerError
from pipeline.memory import keep_freed_memory, release_memory
from pipeline.progress import Progress, log, reporting
from pipeline.tokenizer.library import use_one_thread

# How many times a call is tried, if its worker keeps dying.
ATTEMPTS = 3
# The option of Linux's `prctl` that has a process sent a signal when its parent dies.
_PR_SET_PDEATHSIG = 1
Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments for one call of a function. Messages use its `name`, and `cost` is its share of the progress."""

    name: str
    arguments: tuple[Any, ...]
    cost: int = 0


class _Advance(NamedTuple):
    """A worker's message that its call has made progress. Any other message is the call's outcome."""

    cost: float
    text_bytes: int
    tokens: int


@dataclass
class _Worker:
    """The driver's view of a worker: the function that it holds, and the call that it is running, if any."""

    process: BaseProcess
    function: Function | None
    call: Call | None = None
    cost_reported: float = 0


class Pool:
    """The worker processes of one machine. Leaving its `with` block kills them."""

    def __init__(self) -> None:
        self._workers: dict[Connection, _Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_workers()

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    def run(
        self, function: Function, calls: Iterable[Call], progress: Progress, *, size: int, fork: bool
    ) -> Generator[tuple[Call, Any], None, None]:
        """Run up to `size` calls at once. Yield each as it ends, with its result or the exception that it raised.

        `fork` allows new workers to be forked. That is far quicker than starting Python again, but it is unsafe once
        the threads of a remote file system are running.
        """
        waiting = deque(calls)
        deaths: Counter[Call] = Counter()
        pickle_function = cache(partial(pickle.dumps, function))
        try:
            while waiting or self._busy():
                while waiting and len(self._busy()) < size:
                    connection = self._idle_worker() or self._start_worker(function, fork=fork)
                    self._send(connection, waiting.popleft(), function, pickle_function)
                progress.advance(0)  # This keeps the clock of the progress bar running.
                for connection in cast(list[Connection], wait(self._busy(), timeout=1)):
                    worker = self._workers[connection]
                    call = worker.call
                    assert call is not None
                    try:
                        message = connection.recv()
                    except (EOFError, OSError):
                        cause = self._remove(connection)
                        deaths[call] += 1
                        if deaths[call] == ATTEMPTS:
                            yield call, _death_error(call, cause)
                        else:
                            log.warning("the worker on %s %s; trying again", call.name, cause)
                            waiting.appendleft(call)
                        continue
                    if isinstance(message, _Advance):
                        worker.cost_reported += message.cost
                        progress.advance(*message)
                    else:
                        worker.call = None
                        progress.advance(max(0, call.cost - worker.cost_reported))
                        yield call, message
        finally:
            if self._busy():  # The caller has stopped early, so nobody waits for these calls.
                self.stop_workers()

    def stop_workers(self) -> None:
        for worker in self._workers.values():
            worker.process.kill()
        for connection in list(self._workers):
            self._remove(connection)

    def _busy(self) -> list[Connection]:
        return [connection for connection, worker in self._workers.items() if worker.call]

    def _idle_worker(self) -> Connection | None:
        return next((connection for connection, worker in self._workers.items() if not worker.call), None)

    def _start_worker(self, function: Function, *, fork: bool) -> Connection:
        is_forked = fork and can_fork()
        context: Any = multiprocessing.get_context("fork" if is_forked else "spawn")
        inherited = function if is_forked else None
        driver_end, worker_end = context.Pipe()
        process = context.Process(target=_serve, args=(worker_end, inherited, os.getpid()), daemon=True)
        process.start()
        worker_end.close()
        self._workers[driver_end] = _Worker(process, inherited)
        return cast(Connection, driver_end)

    def _send(
        self, connection: Connection, call: Call, function: Function, pickle_function: Callable[[], bytes]
    ) -> None:
        worker = self._workers[connection]
        new_function = None if worker.function is function else pickle_function()
        worker.function = function
        worker.call = call
        worker.cost_reported = 0
        with suppress(ConnectionError):  # If the worker is dead, the next `recv` finds that out.
            connection.send((call, new_function))

    def _remove(self, connection: Connection) -> str:
        """Forget a worker that has ended. Return how it ended, such as "was killed by SIGKILL"."""
        process = self._workers.pop(connection).process
        process.join()
        connection.close()
        code = process.exitcode or 0
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def can_fork() -> bool:
    """Return whether forking is safe on this system. The system libraries of macOS do not survive it."""
    return sys.platform == "linux"


def _death_error(call: Call, cause: str) -> WorkerError:
    return WorkerError(
        f"The worker on {call.name} died {ATTEMPTS} times. The last one {cause}.",
        "If memory ran out, lower workers or corpus.max_record_mb. Finished parts are kept.",
    )


_current_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)


@contextmanager
def shared_pool() -> Iterator[Pool]:
    """Give the pool of an enclosing `shared_pool` block, or else a new one that lasts as long as this block.

    The runner opens the outermost block, so all that a job does on this machine uses the same workers.
    """
    if pool := _current_pool.get():
        yield pool
        return
    with Pool() as pool:
        token = _current_pool.set(pool)
        try:
            yield pool
        finally:
            _current_pool.reset(token)


def outcome_of(function: Function, call: Call) -> Any:
    """Make a call in this process, and return its result or, in place of raising it, its exception."""
    try:
        return function(*call.arguments)
    except (TokenmillError, OSError) as error:
        return error
    except MemoryError:
        return WorkerError(f"The worker on {call.name} ran out of memory.", "Lower workers or corpus.max_record_mb.")
    except BaseException as error:
        # A Rust library's panic is no `Exception`, but it is a failure like any other. The rest are signals.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        return WorkerError(f"The worker on {call.name} failed:\n{traceback.format_exc()}", "Please report this.")


def become_worker() -> None:
    """Set this process up as one of many that each have a core."""
    use_one_thread()
    keep_freed_memory()


def _serve(connection: Connection, function: Function | None, driver_pid: int) -> None:
    """Be a worker: answer one call after the other, until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, but the driver decides.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _die_with_driver(driver_pid)
    _current_pool.set(None)
    become_worker()
    with suppress(EOFError, ConnectionError):
        while True:
            call, new_function = connection.recv()
            if new_function is not None:
                # A new phase begins. Free what the last function holds before the next one is loaded.
                function = None
                release_memory()
                function = pickle.loads(new_function)
            assert function is not None
            with reporting(lambda *figures: connection.send(_Advance(*figures))):
                outcome = outcome_of(function, call)
            connection.send(outcome)


def _die_with_driver(driver_pid: int) -> None:
    """Make sure that this worker ends when the driver does, even after `kill -9`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    if os.getppid() != driver_pid:  # The driver died before that took effect.
        os._exit(1)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
