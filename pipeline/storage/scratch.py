"""Scratch files, named after their process, so that no lock is needed to tell a dead one's from a live one's."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import xxhash

_PREFIX = "tokenmill-"
# Of another machine's process, we know only that it has not written for so long.
ABANDONED_SECONDS = 2 * 24 * 3600


@cache
def _machine() -> str:
    """Equal only for processes that see the same process ids. Containers can share a host's name."""
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return xxhash.xxh3_64_hexdigest(repr(marks).encode())


def this_process() -> str:
    return f"{_machine()}.{os.getpid()}"


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def has_ended(process: str) -> bool:
    """Whether the process that `this_process` named is certain to write no more."""
    machine, _, pid = process.partition(".")
    return machine == _machine() and pid.isdigit() and not is_running(int(pid))


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tag = uuid.uuid4().hex[:12]

    def prefix(self) -> str:
        return f"{_PREFIX}{this_process()}-{self._tag}-"

    @contextmanager
    def swept(self) -> Iterator[None]:
        self._sweep(own=False)
        try:
            yield
        finally:
            self._sweep(own=True)

    def _sweep(self, *, own: bool) -> None:
        for path in self.folder.glob(f"{_PREFIX}*.*-*-*"):
            with suppress(OSError):  # it may be gone, or another user's
                is_dead = has_ended(path.name.split("-")[1]) or time.time() - path.stat().st_mtime > ABANDONED_SECONDS
                if is_dead or (own and path.name.startswith(self.prefix())):
                    path.unlink()
