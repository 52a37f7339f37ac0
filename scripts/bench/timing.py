"""Time whole processes in alternation."""

import os
import statistics
import subprocess
import tempfile
import time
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


def time_once(command: Sequence[object]) -> Timing:
    """The wall time, and the peak resident size of the largest process."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise SystemExit(f"{process.args!r} failed:\n{output.read().decode()[-2000:]}")
    return Timing(seconds, usage.ru_maxrss * 1024 / 1e6)


def race(contenders: list[Contender], rounds: int) -> list[Timing]:
    """The median time and the largest size of each. Taking turns spreads the machine's drift evenly."""
    timings: list[list[Timing]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, found in zip(contenders, timings, strict=True):
            contender.prepare()
            os.sync()
            found.append(time_once(contender.command))
    return [Timing(statistics.median(t.seconds for t in found), max(t.megabytes for t in found)) for found in timings]
