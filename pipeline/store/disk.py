"""Storage on a local or shared file system."""

import fcntl
import os
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from pipeline.errors import BusyError, RefusedError
from pipeline.store.storage import PRIVATE, Entry, write


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def try_lock(file: IO[str] | int) -> bool:
    """The kernel frees such a lock when its holder dies, so none is ever left to remove."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class DiskStorage:
    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = Path(os.path.abspath(os.path.expanduser(root.removeprefix("file://"))))
        if self.folder.exists() and not self.folder.is_dir():
            raise RefusedError(f"{root} is a file.", "Give a new or empty folder.")

    def read(self, path: str) -> bytes | None:
        try:
            return (self.folder / path).read_bytes()
        except FileNotFoundError:
            return None

    def read_many(self, paths: Iterable[str]) -> Iterator[bytes | None]:
        return map(self.read, paths)

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        data = self.read(path)
        return None if data is None else (data, xxhash.xxh3_128_hexdigest(data))

    def open(self, path: str) -> IO[bytes]:
        return (self.folder / path).open("rb")

    def children(self, folder: str = "") -> list[str]:
        try:
            return sorted(os.listdir(self.folder / folder))
        except FileNotFoundError:
            return []

    def files(self, folder: str) -> dict[str, Entry]:
        found = {}
        for parent, _, names in os.walk(self.folder / folder):
            prefix = os.path.relpath(parent, self.folder)
            for name in names:
                with suppress(FileNotFoundError):
                    stat = os.stat(f"{parent}/{name}")
                    found[f"{prefix}/{name}"] = Entry(stat.st_size, stat.st_mtime)
        return found

    def scratch(self) -> Path:
        make_folder(self.folder / PRIVATE / "scratch")
        return self.folder / PRIVATE / "scratch" / uuid.uuid4().hex

    def put(self, local: Path, path: str) -> None:
        target = self.folder / path
        make_folder(target.parent)
        sync(local)
        os.replace(local, target)
        sync(target.parent)

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        with self._lock_file("swap") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            present = self.read_versioned(path)
            if (present[1] if present else None) != version:
                return False
            write(self, path, data)
            return True

    def delete(self, paths: Iterable[str]) -> None:
        folders: set[Path] = set()
        for path in paths:
            (self.folder / path).unlink(missing_ok=True)
            folders.update(Path(path).parents[:-1])
        for folder in sorted(folders, reverse=True):
            if folder.parts[0] == "snapshots":  # other folders may have a writer about to use them
                with suppress(OSError):
                    (self.folder / folder).rmdir()

    @contextmanager
    def _lock_file(self, name: str) -> Iterator[IO[str]]:
        make_folder(self.folder / PRIVATE)
        with (self.folder / PRIVATE / f"{name}.lock").open("a+") as file:
            try:
                yield file
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a forked child has it too

    def _sweep(self, lock: IO[str]) -> None:
        if try_lock(lock):
            self.delete(f"{PRIVATE}/scratch/{name}" for name in self.children(f"{PRIVATE}/scratch"))

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._lock_file("work") as lock:
            self._sweep(lock)
            fcntl.flock(lock, fcntl.LOCK_SH)
            try:
                yield
            finally:
                self._sweep(lock)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._lock_file("run") as lock:
            if not try_lock(lock):
                lock.seek(0)
                holder = lock.read() or "another process"
                raise BusyError(f"{self.root} is in use by {holder}.", "Run again when that run has ended.")
            lock.truncate(0)
            with suppress(OSError):  # on a full disk, gc must still get the lock
                os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
            try:
                yield
            finally:
                lock.truncate(0)
