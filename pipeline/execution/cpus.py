"""Count the CPUs that this process may use.

`os.cpu_count()` gives those of the whole machine. In a container or a Slurm job that is far too many, and a worker for
each would run out of memory.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def worker_count(workers: int | None) -> int:
    """Return how many workers run at once. If `workers` is not set, there is one for each usable CPU."""
    return max(1, workers or usable_cpus())


def usable_cpus() -> int:
    """Return the lowest of the limits set by CPU affinity, by Slurm and by cgroups."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    slurm_cpus = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if slurm_cpus.isdigit():
        limits.append(int(slurm_cpus))
    limits.extend(cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))
    return max(1, min(limits))


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """Yield the CPU quota of this process's cgroup, and of each cgroup above it that has one.

    The lines of the `membership` file read `0::/path` in cgroups version 2, and `4:cpu,cpuacct:/path` in version 1.
    """
    for line in _read_words(membership):
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            quota = _quota_of(root / controllers / ancestor)
            if quota is not None:
                yield quota


def _quota_of(cgroup: Path) -> int | None:
    """Return a cgroup's quota, rounded up to whole CPUs. It is stored as the CPU time allowed in each period."""
    words = _read_words(cgroup / "cpu.max")
    if not words:  # Version 1 keeps the two numbers in two files.
        words = _read_words(cgroup / "cpu.cfs_quota_us") + _read_words(cgroup / "cpu.cfs_period_us")
    if len(words) != 2 or not words[0].isdigit():  # "max" and "-1" mean that there is no limit.
        return None
    allowed, period = map(int, words)
    return math.ceil(allowed / period)


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
