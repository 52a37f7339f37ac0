"""Measure the time and the memory of whole processes, from their start to their exit, as a user would see them."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# A new process inherits the peak memory of the one that starts it, and the benchmark itself can be large. So this small
# program starts each command. It prints the seconds, and the peak KiB of the largest process below it.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def do_nothing() -> None:
    """The preparation for a command that is to find whatever the one before it has left."""


@dataclass(frozen=True)
class Contender:
    """A command to time. `prepare` is called before each run of it, and is not timed."""

    command: Sequence[object]
    prepare: Callable[[], None] = do_nothing


@dataclass(frozen=True)
class Timing:
    """The wall time of a command in each round, and the peak resident size of its largest process in any."""

    rounds: list[float]
    megabytes: float

    @property
    def seconds(self) -> float:
        """The median time."""
        return statistics.median(self.rounds)

    def minus(self, other: "Timing") -> "Timing":
        """Subtract in each round the time of another command, such as one that only starts up."""
        return Timing([mine - theirs for mine, theirs in zip(self.rounds, other.rounds, strict=True)], self.megabytes)

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s{range_of(self.rounds)}, {self.megabytes:.0f} MB"


def range_of(values: Sequence[float]) -> str:
    """Return the lowest and the highest value, to stand after a median. A single value has no range."""
    return f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""


def race(contenders: list[Contender], rounds: int) -> list[Timing]:
    """Run each contender `rounds` times, and return for each its times and its largest size.

    They take turns, so that a drift in the machine's speed affects all alike. They run in the order of the list, so one
    may rely on the files that an earlier one has written.
    """
    timings: list[list[Timing]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, its_timings in zip(contenders, timings, strict=True):
            contender.prepare()
            os.sync()  # A contender must not wait for the disk to take another's writes.
            its_timings.append(time_once(contender.command))
    return [_summarize(its_timings) for its_timings in timings]


def _summarize(timings: list[Timing]) -> Timing:
    return Timing([timing.seconds for timing in timings], max(timing.megabytes for timing in timings))


def time_once(command: Sequence[object]) -> Timing:
    """Run a command, and raise RuntimeError if it fails."""
    words = [str(word) for word in command]
    done = subprocess.run([sys.executable, "-c", _LAUNCHER, *words], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The command {words!r} failed:\n{done.stderr[-2000:]}")
    seconds, kibibytes = map(float, done.stdout.split())
    return Timing([seconds], kibibytes * 1024 / 1e6)
