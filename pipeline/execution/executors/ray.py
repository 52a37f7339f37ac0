"""Run each phase on a Ray cluster that is already running. This process holds the lock, waits, and commits.

For each phase that has missing tasks:

1. Write a *marker* file into the job's folder.
2. Check that every node has the same code, and sees the marker. A node that does not see it does not share the folder.
3. Cut the tasks into shares, and run each share as a Ray task on one CPU. If a node is lost, run its shares again.
4. Delete the marker. A share looks for it before each task, so this also cancels the shares after an error or Ctrl-C.
   `ray.cancel` is no way to do that: it aborts this process if it meets a task that is just ending.

Tasks read and write the shared folder themselves, so no token passes through Ray.
"""

import math
import os
import pickle
import re
import signal
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

from pipeline.config import ExecutorConfig
from pipeline.errors import ConfigError, TokenmillError, WorkerError, plural, some
from pipeline.execution.executors.local import Local
from pipeline.execution.phase import IN_PROCESS, Failures, Phase, Task, cut_shares, total_cost
from pipeline.execution.pool import ATTEMPTS, become_worker
from pipeline.progress import Progress, log
from pipeline.storage.places import open_storage
from pipeline.storage.storage import PRIVATE, Storage, location_of, write

# A share gathers small tasks until they cost this much, so that Ray's overhead for each share stays small.
_SHARE_COST = 1 << 20
# A task's cost only estimates its time, so a phase that seems small is still cut into this many shares.
_FEWEST_SHARES = 64
# How long to wait for a node that can run a task. A cluster that scales itself may be starting one.
_PATIENCE_SECONDS = 600
_MEMORY_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True, eq=False)
class _Share:
    tasks: Sequence[Task]

    @property
    def name(self) -> str:
        return some((task.name for task in self.tasks), 3)


@dataclass(frozen=True)
class _Marker:
    """The file that exists for as long as a phase should run."""

    location: str
    path: str

    def exists(self) -> bool:
        return open_storage(self.location).read(self.path) is not None


class Ray(Local):
    """The executor for `executor=ray`. Creating it joins the cluster."""

    def __init__(self, options: ExecutorConfig, workers: int | None) -> None:
        super().__init__(options, workers)
        self._task_memory = _parse_memory(options.memory)
        self._ray = _connect(options.address)
        self._checked_nodes: set[str] = set()

    def run(self, phase: Phase[Any]) -> None:
        missing = phase.missing()
        if not missing:
            return
        with _marker_in(self.job.storage) as marker:
            self._run_on_cluster(marker, phase, missing)
        self.count_tasks(phase, len(missing) - len(phase.missing(missing)))

    def _run_on_cluster(self, marker: _Marker, phase: Phase[Any], tasks: Sequence[Task]) -> None:
        cpus = max(1, self._check_nodes(marker))
        log.info("%s: %s on Ray, with %s", phase.title, plural(len(tasks), "task"), plural(cpus, "CPU"))
        waiting = deque(_Share(share) for share in shares_by_work(tasks))
        start_share = self._share_starter(marker, phase)
        running: dict[Any, _Share] = {}
        deaths: Counter[_Share] = Counter()
        failures = Failures()
        last_had_room = time.monotonic()
        with Progress(phase.title, total_cost(tasks)) as progress:
            while waiting or running:
                cpus = self._check_nodes(marker)  # Nodes may come and go at any time.
                if self._has_room():
                    last_had_room = time.monotonic()
                elif time.monotonic() - last_had_room > _PATIENCE_SECONDS:
                    raise WorkerError("No node of the Ray cluster has room for a task.", "Check executor.memory.")
                # More shares are queued than can run, so that no CPU waits for this loop.
                while waiting and len(running) < (self.options.concurrency or 2 * cpus + 1):
                    share = waiting.popleft()
                    running[start_share(share.tasks)] = share
                progress.advance(0)
                ended, _ = self._ray.wait(list(running), timeout=1)
                for reference in ended:
                    share = running.pop(reference)
                    if self._collect(reference, share, deaths, failures):
                        progress.advance(total_cost(share.tasks))
                    else:
                        waiting.appendleft(share)
        failures.raise_any()

    def _share_starter(self, marker: _Marker, phase: Phase[Any]) -> Callable[[Sequence[Task]], Any]:
        """Return a function that starts a share on the cluster. The phase itself is sent only once."""
        as_ray_task = self._ray.remote(
            num_cpus=1, memory=self._task_memory, max_retries=0, scheduling_strategy="SPREAD"
        )
        return partial(as_ray_task(_run_share).remote, marker, os.getcwd(), self._ray.put(pickle.dumps(phase)))

    def _collect(self, reference: Any, share: _Share, deaths: Counter[_Share], failures: Failures) -> bool:
        """Note the outcome of a share that has ended. Return False if its worker was lost, and it should run again."""
        exceptions = self._ray.exceptions
        try:
            error = self._ray.get(reference)
        except exceptions.RayTaskError as cause:
            error = WorkerError(f"The task on {share.name} failed:\n{cause}", "Please report this.")
        except exceptions.RayError as cause:
            deaths[share] += 1
            if deaths[share] < ATTEMPTS:
                log.warning("the worker on %s was lost; trying again", share.name)
                return False
            message = f"The worker on {share.name} died {ATTEMPTS} times: {type(cause).__name__}."
            error = WorkerError(message, "If memory ran out, raise executor.memory.")
        if error:
            failures.add(error)
        return True

    def _nodes_with_cpus(self) -> list[dict[str, Any]]:
        return [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]

    def _check_nodes(self, marker: _Marker) -> int:
        """Check the nodes that have joined since the last call, and return the number of CPUs in the cluster."""
        nodes = self._nodes_with_cpus()
        new_nodes = [node for node in nodes if node["NodeID"] not in self._checked_nodes]
        if new_nodes:
            _refuse_unfit_nodes(self._ray, new_nodes, marker)
            self._checked_nodes.update(node["NodeID"] for node in new_nodes)
        return int(sum(node["Resources"]["CPU"] for node in nodes))

    def _has_room(self) -> bool:
        needed = self._task_memory or 0
        return any(node["Resources"].get("memory", 0) >= needed for node in self._nodes_with_cpus())


def shares_by_work(tasks: Sequence[Task]) -> list[list[Task]]:
    """Cut the tasks into shares by the amount of work alone.

    The cluster's present size must not count. One that scales itself may have no CPU yet, and grows only while there
    are shares that wait for one.
    """
    wanted = max(_FEWEST_SHARES, math.ceil(total_cost(tasks) / _SHARE_COST))
    return [share for share in cut_shares(tasks, min(len(tasks), wanted)) if share]


@contextmanager
def _marker_in(storage: Storage) -> Iterator[_Marker]:
    marker = _Marker(location_of(storage), f"{PRIVATE}/scratch/ray-{uuid.uuid4().hex}")
    write(storage, marker.path, b"")
    try:
        yield marker
    finally:
        storage.delete([marker.path])


# Ray reuses its worker processes. Each keeps the last phase that it ran, so a tokenizer is compiled only once in it.
_loaded_phase: dict[_Marker, Phase[Any]] = {}


def _run_share(marker: _Marker, directory: str, pickled_phase: bytes, tasks: Sequence[Task]) -> BaseException | None:
    """Run a share on a node. An expected error is returned, since Ray would wrap one that is raised in its own type."""
    if marker not in _loaded_phase:
        if not _loaded_phase:
            become_worker()
        if os.path.isdir(directory):
            os.chdir(directory)  # Relative paths are to mean what they mean to the driver.
        _loaded_phase.clear()
        _loaded_phase[marker] = pickle.loads(pickled_phase)
    try:
        finished_tasks = _loaded_phase[marker].run(tasks, IN_PROCESS)
        while marker.exists():
            if next(finished_tasks, None) is None:  # Each step of the iterator runs one task.
                return None
    except (TokenmillError, OSError) as error:
        return error
    return WorkerError(f"{marker.location}/{marker.path} is gone, so the tasks have stopped.", "Run again.")


@cache
def _connect(address: str) -> Any:
    """Join the cluster at this address, and return the `ray` module."""
    effective_address = os.environ.get("RAY_ADDRESS") if address == "auto" else address
    if not address or effective_address == "local":
        raise ConfigError("That address would start a Ray cluster.", "Give executor.address=HOST:PORT.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray = import_module("ray")
    except ImportError:
        raise ConfigError("executor=ray needs Ray.", "Install tokenmill[ray], here and on every node.") from None
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        if not ray.is_initialized():
            ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"There is no Ray cluster to join at executor.address={address}: {error}",
            "Start one with `ray start`, or give its HOST:PORT. tokenmill never starts one.",
        ) from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` has replaced it with its own.
    return ray


def _refuse_unfit_nodes(ray: Any, nodes: list[dict[str, Any]], marker: _Marker) -> None:
    """Refuse nodes that have other software than this machine, or that do not see the job's folder."""

    def inspect_node(location: str, path: str) -> tuple[str, bool]:
        """Return the node's software, and whether it sees the marker.

        Ray sends the code of a nested function along, so this also runs where tokenmill is missing or different.
        """
        try:
            from pipeline.storage.places import open_storage
            from pipeline.tokenizer.library import VERSION
            from pipeline.version import __version__, code_digest
        except ImportError as error:
            return f"no tokenmill of this version ({error})", False
        software = f"tokenmill {__version__} (code {code_digest()}) with tokenizers {VERSION}"
        try:
            return software, open_storage(location).read(path) is not None
        except Exception:
            return software, False

    our_software, _ = inspect_node(marker.location, marker.path)
    only_on_node = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    remote_inspect = ray.remote(num_cpus=0, max_retries=0)(inspect_node)
    answers = []
    for node in nodes:
        pinned = remote_inspect.options(scheduling_strategy=only_on_node(node["NodeID"], soft=False))
        answers.append(pinned.remote(marker.location, marker.path))
    for node, answer in zip(nodes, answers, strict=True):
        try:
            software, sees_marker = ray.get(answer)
        except ray.exceptions.RayError:
            continue  # The node has just died.
        name = f"The Ray node {node['NodeManagerHostname']} ({node['NodeID']:.8})"
        if software != our_software:
            raise ConfigError(
                f"{name} has {software}, and this machine {our_software}.", "Install the same everywhere."
            )
        if not sees_marker:
            raise ConfigError(
                f"{name} does not see {marker.location}.",
                "Use a folder that all nodes share, or S3 with credentials on each.",
            )


def _parse_memory(memory: str | None) -> int | None:
    """Return `executor.memory` in bytes. It is read as Slurm reads it, so a bare number is in megabytes."""
    if memory is None:
        return None
    found = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?)\s*(?P<unit>[KMGT]?)I?B?", memory.upper())
    if not found:
        raise ConfigError(f"executor.memory={memory} is not a size.", "Write it as 800M or 2G.")
    return int(float(found["number"]) * _MEMORY_UNITS[found["unit"] or "M"])
