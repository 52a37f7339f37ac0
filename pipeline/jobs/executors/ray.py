"""Make each phase on a running Ray cluster. This process locks and commits, and no token passes through Ray."""

import os
import pickle
import re
import signal
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cache
from importlib import import_module
from typing import Any

from pipeline.config import ExecutorConfig
from pipeline.errors import ConfigError, TokenmillError, WorkerError, plural, some
from pipeline.jobs.executors.local import Local
from pipeline.jobs.pool import ATTEMPTS, IN_PROCESS, Failures, become_worker
from pipeline.jobs.runner import Deferred, Job, Phase, Task, cut_shares
from pipeline.progress import Progress, log
from pipeline.storage.places import open_storage
from pipeline.storage.storage import PRIVATE, Storage, location_of, write

# Shares are this many times the cluster's CPUs, so that the last ones are short.
_SHARES_A_CPU = 8
_PATIENCE_SECONDS = 600
_MEMORY_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# Ray keeps its worker processes, and so does this the last phase, with its compiled tokenizer.
_loaded: dict["_Marker", Phase[Any]] = {}


@dataclass(frozen=True, eq=False)
class _Share:
    tasks: Sequence[Task]

    @property
    def name(self) -> str:
        return some((task.name for task in self.tasks), 3)


@dataclass(frozen=True)
class _Marker:
    """A file that is there while a phase is wanted. A node that cannot see it does not share the folder.

    Deleting it cancels the shares. `ray.cancel` would abort this process, if it met a task that is just ending.
    """

    location: str
    path: str

    def is_there(self) -> bool:
        return open_storage(self.location).read(self.path) is not None


@contextmanager
def _marked(storage: Storage) -> Iterator[_Marker]:
    marker = _Marker(location_of(storage), f"{PRIVATE}/scratch/ray-{uuid.uuid4().hex}")
    write(storage, marker.path, b"")
    try:
        yield marker
    finally:
        storage.delete([marker.path])


class Ray(Local):
    def __init__(self, options: ExecutorConfig, workers: int | None) -> None:
        super().__init__(options, workers)
        self._memory = _bytes_of(options.memory)
        self._ray = _connect(options.address)
        self._checked: set[str] = set()

    def make(self, job: Job[Any], phase: Phase[Any]) -> Deferred | None:
        if missing := phase.missing(phase.tasks()):
            with _marked(job.storage) as marker:
                self._spread(marker, phase, missing)
            self.made += phase.is_counted * (len(missing) - len(phase.missing(missing)))
        return None

    def _check_nodes(self, marker: _Marker) -> int:
        """Of each node that is new. Returns the CPUs of all."""
        nodes = [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if new := [node for node in nodes if node["NodeID"] not in self._checked]:
            _refuse_unfit(self._ray, new, marker)
            self._checked.update(node["NodeID"] for node in new)
        return int(sum(node["Resources"]["CPU"] for node in nodes))

    def _spread(self, marker: _Marker, phase: Phase[Any], tasks: Sequence[Task]) -> None:
        ray = self._ray
        cpus = max(1, self._check_nodes(marker))
        queue = deque(map(_Share, filter(None, cut_shares(tasks, min(len(tasks), _SHARES_A_CPU * cpus)))))
        remote = ray.remote(num_cpus=1, memory=self._memory, max_retries=0, scheduling_strategy="SPREAD")(_make)
        plan = marker, os.getcwd(), ray.put(pickle.dumps(phase))
        log.info("%s: %s on Ray, with %s", phase.title, plural(len(tasks), "task"), plural(cpus, "CPU"))
        running: dict[Any, _Share] = {}
        deaths: Counter[_Share] = Counter()
        failures = Failures()
        last_fit = time.monotonic()
        with Progress(phase.title, sum(task.cost for task in tasks)) as progress:
            while queue or running:
                cpus = self._check_nodes(marker)
                last_fit = time.monotonic() if self._has_room() else last_fit
                if time.monotonic() - last_fit > _PATIENCE_SECONDS:
                    raise WorkerError("No node of the Ray cluster has room for a task.", "Check executor.memory.")
                while queue and len(running) < (self.options.concurrency or 2 * cpus + 1):
                    share = queue.popleft()
                    running[remote.remote(*plan, share.tasks)] = share
                progress.advance(0)
                for done in ray.wait(list(running), timeout=1)[0]:
                    share = running.pop(done)
                    try:
                        if error := ray.get(done):
                            failures.add(error)
                        progress.advance(sum(task.cost for task in share.tasks))
                    except ray.exceptions.RayTaskError as error:
                        failures.add(WorkerError(f"The task on {share.name} failed:\n{error}", "Please report this."))
                    except ray.exceptions.RayError as error:
                        deaths[share] += 1
                        if deaths[share] == ATTEMPTS:
                            message = f"The worker on {share.name} died {ATTEMPTS} times: {type(error).__name__}."
                            failures.add(WorkerError(message, "If memory ran out, raise executor.memory."))
                        else:
                            log.warning("the worker on %s was lost; trying again", share.name)
                            queue.appendleft(share)
        failures.raise_any()

    def _has_room(self) -> bool:
        resources = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        return any(own.get("CPU") and own.get("memory", 0) >= (self._memory or 0) for own in resources)


def _make(marker: _Marker, directory: str, frozen: bytes, tasks: Sequence[Task]) -> BaseException | None:
    """On a node. An expected failure is returned, since Ray would wrap one that is raised."""
    if marker not in _loaded:
        if not _loaded:
            become_worker()
        if os.path.isdir(directory):
            os.chdir(directory)
        _loaded.clear()
        _loaded[marker] = pickle.loads(frozen)
    try:
        made = _loaded[marker].make(tasks, IN_PROCESS)
        while marker.is_there():
            if next(made, None) is None:
                return None
    except (TokenmillError, OSError) as error:
        return error
    return WorkerError(f"{marker.location}/{marker.path} is gone, so the tasks have stopped.", "Run again.")


@cache
def _connect(address: str) -> Any:
    if "local" in (address, os.environ.get("RAY_ADDRESS") if address == "auto" else None) or not address:
        raise ConfigError("That address would start a Ray cluster.", "Give executor.address=HOST:PORT.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray = import_module("ray")
    except ImportError:
        raise ConfigError("executor=ray needs Ray.", "Install tokenmill[ray], here and on every node.") from None
    handler = signal.getsignal(signal.SIGTERM)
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
            signal.signal(signal.SIGTERM, handler)  # Ray has put its own in place
    return ray


def _refuse_unfit(ray: Any, nodes: list[dict[str, Any]], marker: _Marker) -> None:
    def look(location: str, path: str) -> tuple[str, bool]:
        """It travels by value, so it also runs on a node that has no tokenmill, or another."""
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

    pinned = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    ours, _ = look(*astuple(marker))
    remote = ray.remote(num_cpus=0, max_retries=0)(look)
    asked = [remote.options(scheduling_strategy=pinned(n["NodeID"], False)).remote(*astuple(marker)) for n in nodes]
    for node, answer in zip(nodes, asked, strict=True):
        try:
            software, is_shared = ray.get(answer)
        except ray.exceptions.RayError:
            continue  # it has just died
        name = f"The Ray node {node['NodeManagerHostname']} ({node['NodeID']:.8})"
        if software != ours:
            raise ConfigError(f"{name} has {software}, and this machine {ours}.", "Install the same everywhere.")
        if not is_shared:
            raise ConfigError(
                f"{name} does not see {marker.location}.",
                "Use a folder that all nodes share, or S3 with credentials on each.",
            )


def _bytes_of(memory: str | None) -> int | None:
    """As Slurm reads it: a bare number is megabytes."""
    if memory is None:
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMGT]?)I?B?", memory.upper())):
        raise ConfigError(f"executor.memory={memory} is not a size.", "Write it as 800M or 2G.")
    return int(float(found[1]) * _MEMORY_UNITS[found[2] or "M"])
