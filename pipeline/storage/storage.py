"""What a job needs from the place where its files lie. Paths are relative to that place."""

import io
import os
import shutil
import socket
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import psutil
import xxhash

from pipeline.storage.ranges import ByteRange

PRIVATE = ".tokenmill"
_PREFIX = "tokenmill-"
# Of another machine's process, we know only that it has not written for so long.
ABANDONED_SECONDS = 2 * 24 * 3600


class Entry(NamedTuple):
    size: int
    modified: float


class Storage(Protocol):
    """A file is written elsewhere first and then put in place, so no reader sees part of one."""

    root: str

    @property
    def folder(self) -> Path | None:
        """Where other programs find the files on this machine, if they do."""

    def read(self, path: str) -> bytes | None:
        """The content, or None if there is no such file."""

    def read_many(self, paths: Iterable[str]) -> Iterator[bytes | None]: ...

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        """The bytes from a start to an end in each file. Fewer, or none, if the file is short or missing."""

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        """The content, and the version to give to `swap`."""

    def open(self, path: str) -> IO[bytes]: ...

    def local(self, path: str) -> AbstractContextManager[Path]:
        """A local file with this one's content, for reading it more than once."""

    def children(self, folder: str = "") -> list[str]:
        """The names directly in a folder."""

    def files(self, folder: str = "") -> dict[str, Entry]:
        """Every file below a folder, by its whole path."""

    def scratch(self) -> Path:
        """The name for a new local file, to be given to `put`."""

    def put(self, local: Path, path: str) -> None:
        """Move a scratch file into place, atomically and durably."""

    def put_stream(self, blocks: Iterable[bytes], path: str, size: int) -> None:
        """The same for content that need not fit a local disk."""

    def copy(self, source: str, path: str) -> None:
        """The same for a stored file that never changes, without reading it here."""

    def copy_many(self, sources: dict[str, str]) -> None:
        """To each path from its source, in any order."""

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        """Write only if the file is still at `version`, or still absent if that is None. Needs no lock."""

    def replace_together(self, sources: dict[str, str], obsolete: Collection[str]) -> bool:
        """In one atomic step, give each path the content of a stored file, and delete the obsolete ones.

        False if this storage cannot, and then nothing has changed.
        """

    def delete(self, paths: Iterable[str]) -> None: ...

    def remove_folder(self, folder: str) -> None:
        """Remove a folder that nobody writes to, unless it has files."""

    def abort_uploads(self) -> None:
        """Free what writers that were killed have left unfinished."""

    def working(self) -> AbstractContextManager[None]:
        """Held by anything that writes. It removes our scratch files, and those of dead processes."""

    def exclusive(self) -> AbstractContextManager[None]:
        """Spares two processes the same work: raises BusyError at once if taken. Only `swap` keeps data safe."""


def stage(storage: Storage, content: bytes | Iterable[bytes]) -> Path:
    local = storage.scratch()
    with local.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
    return local


def location_of(storage: Storage) -> str:
    """The root in a form that holds from any working folder."""
    return str(storage.folder or storage.root)


def write(storage: Storage, path: str, content: bytes | Iterable[bytes]) -> None:
    storage.put(stage(storage, content), path)


def blocks_of(file: IO[bytes] | io.RawIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read(1 << 20), b"")


def stream(storage: Storage, path: str) -> Iterator[bytes]:
    with storage.open(path) as file:
        yield from blocks_of(file)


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
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
