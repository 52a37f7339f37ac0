"""Storage on a local or shared file system. It relies on renames, and on no lock."""

import errno
import fcntl
import os
import random
import shutil
import socket
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from pipeline.errors import BusyError, RefusedError
from pipeline.progress import log
from pipeline.storage.storage import PRIVATE, Entry, Scratch, stage, write

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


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


class DiskStorage:
    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = Path(os.path.abspath(os.path.expanduser(root.removeprefix("file://"))))
        if self.folder.exists() and not self.folder.is_dir():
            raise RefusedError(f"{root} is a file.", "Give a new or empty folder.")
        self._scratch = Scratch(self.folder / PRIVATE / "scratch")

    def read(self, path: str) -> bytes | None:
        try:
            return (self.folder / path).read_bytes()
        except FileNotFoundError:
            return None

    def read_many(self, paths: Iterable[str]) -> Iterator[bytes | None]:
        return map(self.read, paths)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[bytes]:
        for path, start, end in ranges:
            try:
                with self.open(path) as file:
                    file.seek(start)
                    data = file.read(end - start)
            except FileNotFoundError:
                data = b""
            yield data

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        data = self.read(path)
        return None if data is None else (data, xxhash.xxh3_128_hexdigest(data))

    def open(self, path: str) -> IO[bytes]:
        return (self.folder / path).open("rb")

    @contextmanager
    def local(self, path: str) -> Iterator[Path]:
        yield self.folder / path

    def children(self, folder: str = "") -> list[str]:
        try:
            return sorted(os.listdir(self.folder / folder))
        except FileNotFoundError:
            return []

    def files(self, folder: str = "") -> dict[str, Entry]:
        found = {}
        for parent, _, names in os.walk(self.folder / folder):
            prefix = f"{os.path.relpath(parent, self.folder)}/".removeprefix("./")
            for name in names:
                with suppress(FileNotFoundError):
                    stat = os.stat(f"{parent}/{name}")
                    found[prefix + name] = Entry(stat.st_size, stat.st_mtime)
        return found

    def scratch(self) -> Path:
        make_folder(self._scratch.folder)
        return self._scratch.folder / f"{self._scratch.prefix()}{uuid.uuid4().hex}"

    def put(self, local: Path, path: str) -> None:
        target = self.folder / path
        make_folder(target.parent)
        sync(local)
        os.replace(local, target)
        sync(target.parent)

    def put_stream(self, blocks: Iterable[bytes], path: str) -> None:
        write(self, path, blocks)

    def copy(self, source: str, path: str) -> None:
        local = self.scratch()
        try:
            os.link(self.folder / source, local)
            os.utime(local)  # or it might look abandoned
        except OSError:  # not every file system has links
            shutil.copyfile(self.folder / source, local)
        self.put(local, path)

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        """Offer the new file, delete all other offers, check the version, and rename the offer into place.

        Of two writers, at least one sees the other's offer. If it deletes that in time, the other's
        rename fails. If not, it finds the version changed. A writer that is paused blocks nobody.
        """
        offers = self.folder / PRIVATE / "offers"
        name = xxhash.xxh3_64_hexdigest(path.encode())
        make_folder(offers)
        make_folder((self.folder / path).parent)
        while True:
            offer = offers / f"{name}-{uuid.uuid4().hex}"
            local = stage(self, data)
            sync(local)
            os.replace(local, offer)
            for other in offers.glob(f"{name}-*"):
                if other != offer:
                    other.unlink(missing_ok=True)
            present = self.read_versioned(path)
            if (present[1] if present else None) != version:
                offer.unlink(missing_ok=True)
                return False
            try:
                os.replace(offer, self.folder / path)
            except FileNotFoundError:
                if offer.exists():
                    raise
                time.sleep(random.random() / 20)
            else:
                sync((self.folder / path).parent)
                return True

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            (self.folder / path).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        for parent, _, _ in os.walk(self.folder / folder, topdown=False):
            with suppress(OSError):
                os.rmdir(parent)

    def abort_uploads(self) -> None:
        """An unfinished file is a scratch file, which `working` removes."""

    def working(self) -> AbstractContextManager[None]:
        return self._scratch.swept()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """The kernel frees such a lock when its holder dies, so none is ever left to remove."""
        make_folder(self.folder / PRIVATE)
        with (self.folder / PRIVATE / "run.lock").open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                holder = lock.read() or "another process"
                raise BusyError(f"{self.root} is in use by {holder}.", "Run again when that run has ended.") from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                log.warning(
                    "%s has no file locks, so a second run would not be turned away until it commits", self.root
                )
            lock.truncate(0)
            with suppress(OSError):  # on a full disk, gc must still get the lock
                os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
            try:
                yield
            finally:
                lock.truncate(0)
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if a forked child has it too
