"""The interface to the folder or bucket in which a job keeps its files.

Any process may be killed at any moment, so no file is ever written in place. A writer fills a local *scratch file*
and then moves it to its path in one step. A reader therefore sees a complete file, or none.

A killed writer leaves its scratch file behind. The file's name says which process made it, so the next writer can
tell that its owner is dead, and delete it. The second half of this module does that.
"""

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

# The subfolder for locks, scratch files and caches. No user reads it.
PRIVATE = ".tokenmill"
# We cannot see whether a process on another machine is alive. After this long without a write, it counts as dead.
ABANDONED_SECONDS = 2 * 24 * 3600
_SCRATCH_PREFIX = "tokenmill-"
_BLOCK_BYTES = 1 << 20


class Entry(NamedTuple):
    """A file in a listing: its size in bytes, and the Unix time of its last change."""

    size: int
    modified: float


class Storage(Protocol):
    """A folder on a disk, or a prefix in a bucket. All paths are relative to it, and use `/`."""

    # The path or URL as the user gave it, for messages.
    root: str

    @property
    def folder(self) -> Path | None:
        """The absolute path on this machine, or None for a bucket."""

    def read(self, path: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""

    def read_many(self, paths: Iterable[str]) -> Iterator[bytes | None]:
        """Yield what `read` returns for each path, in order. A bucket is sent many requests at once."""

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        """Yield the bytes of each range, in order. A file that is short or missing gives fewer bytes, or none."""

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        """Return a file's content and the version to pass to `swap`, or None if there is no such file."""

    def open(self, path: str) -> IO[bytes]:
        """Open a file for reading. If it is missing, this or the first read raises FileNotFoundError."""

    def local(self, path: str) -> AbstractContextManager[Path]:
        """Provide a local file with the same content, for a caller that reads it more than once."""

    def children(self, folder: str = "") -> list[str]:
        """Return the sorted names of the files and folders directly inside a folder."""

    def files(self, folder: str = "") -> dict[str, Entry]:
        """List every file below a folder, at any depth. The keys are paths from the root, not from that folder."""

    def scratch(self) -> Path:
        """Return the path for a new scratch file, which the caller fills and then passes to `put`."""

    def put(self, local: Path, path: str) -> None:
        """Move a scratch file to `path`, atomically and durably."""

    def put_stream(self, blocks: Iterable[bytes], path: str, size: int) -> None:
        """Write a file atomically that need not fit on a local disk. `size` is an upper bound of its length."""

    def copy(self, source: str, path: str) -> None:
        """Copy a stored file atomically. The copy may be a hard link, so neither must be edited in place."""

    def copy_many(self, sources: dict[str, str]) -> None:
        """Copy several files, in any order. `sources` maps each new path to the path of its source."""

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        """Compare and swap: write the file only if it is still at `version`, and return whether it was written.

        A version of None means that the file must not exist yet. The caller need not hold `exclusive`.
        """

    def replace_together(self, sources: dict[str, str], obsolete: Collection[str]) -> bool:
        """Do `copy_many(sources)` and `delete(obsolete)` as one atomic step.

        Returns False, and changes nothing, if this storage cannot do that. With no paths, it only cleans up after an
        earlier call that was killed.
        """

    def delete(self, paths: Iterable[str]) -> None:
        """Delete files. A missing one is not an error."""

    def remove_folder(self, folder: str) -> None:
        """Remove a folder and its subfolders, as far as they hold no files."""

    def abort_uploads(self) -> None:
        """Free the space of uploads that killed writers have left unfinished."""

    def working(self) -> AbstractContextManager[None]:
        """Wrap any code that writes. It deletes dead processes' scratch files, and on exit the caller's too."""

    def exclusive(self) -> AbstractContextManager[None]:
        """Hold the folder's lock, or raise BusyError at once if another process has it.

        The lock only keeps two processes from doing the same work. It can lapse, or hold on one machine only, so it
        is `swap` that keeps the data safe.
        """


def write(storage: Storage, path: str, content: bytes | Iterable[bytes]) -> None:
    """Write a file atomically."""
    storage.put(stage(storage, content), path)


def stage(storage: Storage, content: bytes | Iterable[bytes]) -> Path:
    """Write the content to a new scratch file, and return that file's path."""
    local = storage.scratch()
    with local.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
    return local


def stream(storage: Storage, path: str) -> Iterator[bytes]:
    """Yield a stored file's content in blocks."""
    with storage.open(path) as file:
        yield from blocks_of(file)


def blocks_of(file: IO[bytes] | io.RawIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK_BYTES), b"")


def location_of(storage: Storage) -> str:
    """Return the absolute path or the URL, which unlike `root` is valid from any working directory."""
    return str(storage.folder or storage.root)


class Scratch:
    """A local folder for scratch files, which several processes may share.

    A file is named `tokenmill-PROCESS-TAG-ANYTHING`. PROCESS comes from `this_process`, and TAG tells apart the
    `Scratch` objects of one process.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tag = uuid.uuid4().hex[:12]

    def prefix(self) -> str:
        """Return what the name of a new scratch file must start with."""
        return f"{_SCRATCH_PREFIX}{this_process()}-{self._tag}-"

    @contextmanager
    def swept(self) -> Iterator[None]:
        """Delete the files of dead processes before and after the block, and afterwards this object's too."""
        self._sweep(include_ours=False)
        try:
            yield
        finally:
            self._sweep(include_ours=True)

    def _sweep(self, *, include_ours: bool) -> None:
        for path in self.folder.glob(f"{_SCRATCH_PREFIX}*.*-*-*"):
            with suppress(OSError):  # The file may be gone already, or belong to another user.
                is_ours = path.name.startswith(self.prefix())
                if not (_is_abandoned(path) or (include_ours and is_ours)):
                    continue
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()


def _is_abandoned(scratch_file: Path) -> bool:
    process = scratch_file.name.removeprefix(_SCRATCH_PREFIX).partition("-")[0]
    return has_ended(process) or time.time() - scratch_file.stat().st_mtime > ABANDONED_SECONDS


def this_process() -> str:
    """Return a name for this process, `MACHINE.PID`, that is unique across machines."""
    return f"{_machine_id()}.{os.getpid()}"


def has_ended(process: str) -> bool:
    """Return whether a process that `this_process` named is certainly dead. For another machine's, that is False."""
    machine, _, pid = process.partition(".")
    return machine == _machine_id() and pid.isdigit() and not is_running(int(pid))


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@cache
def _machine_id() -> str:
    """Return an id that is equal only for processes that see the same process ids.

    The host name is not enough, because containers can share it. So the boot and the PID namespace count too.
    """
    identity = [socket.gethostname()]
    with suppress(OSError):  # Only Linux has these files.
        identity += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return xxhash.xxh3_64_hexdigest(repr(identity).encode())
