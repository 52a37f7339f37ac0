"""What this process may use of the machine: its CPUs, and how it asks glibc's allocator for memory."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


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


def keep_freed_memory() -> None:
    """A worker frees and takes the same few megabytes for every batch. Fresh pages would each cost a fault."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        pa.set_memory_pool(pa.system_memory_pool())
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 96 << 20)


def release_memory() -> None:
    """Give back what loading a tokenizer left free, or every forked worker would count it as its own."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
