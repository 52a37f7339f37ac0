"""Time whole processes in alternation."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    """`prepare` runs before each timing, and is not timed."""

    command: Sequence[object]
    prepare: Callable[[], None]


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


# A process inherits the peak size of the one that starts it, so a small process starts each contender.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def time_once(command: Sequence[object]) -> Timing:
    """The wall time, and the peak resident size of the largest process."""
    words = list(map(str, command))
    done = subprocess.run([sys.executable, "-c", _LAUNCHER, *words], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{words!r} failed:\n{done.stderr[-2000:]}")
    seconds, kibibytes = map(float, done.stdout.split())
    return Timing(seconds, kibibytes * 1024 / 1e6)


def race(contenders: list[Contender], rounds: int) -> list[Timing]:
    """The median time and the largest size of each. Taking turns spreads the machine's drift evenly."""
    timings: list[list[Timing]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, found in zip(contenders, timings, strict=True):
            contender.prepare()
            os.sync()
            found.append(time_once(contender.command))
    return [Timing(statistics.median(t.seconds for t in found), max(t.megabytes for t in found)) for found in timings]
