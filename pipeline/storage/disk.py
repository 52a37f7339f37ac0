"""`Storage` on a local or shared file system.

A file is written under `.tokenmill/scratch`, flushed, and renamed into place. That folder is on the same file system,
so the rename is atomic. The two operations that need more than a rename have modules of their own: `disk_swap.py`
and `disk_switch.py`. The methods are documented in `storage.py`.
"""

import fcntl
import os
import shutil
import socket
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from pipeline.errors import BusyError, RefusedError
from pipeline.progress import log
from pipeline.storage.disk_support import NO_LOCKS, make_folder, no_safe_commit, sync, try_hard_link
from pipeline.storage.disk_swap import compare_and_swap
from pipeline.storage.disk_switch import switch_files
from pipeline.storage.ranges import ByteRange
from pipeline.storage.storage import PRIVATE, Entry, Scratch, stage, write

# The file descriptors of the locks that this process holds.
_held_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    """Let go of the parent's locks in a forked child.

    A lock lasts until every process that has its file open has ended. Workers die a moment after a killed driver, and
    would turn away a run that starts in that moment.

    A file object still owns each descriptor, and may close it later. So it is not closed here, which would let another
    file take its number, but pointed at the null device.
    """
    while _held_locks:
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, _held_locks.pop(), inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_drop_inherited_locks)


class DiskStorage:
    """The files below one folder, which is created by the first write."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = Path(os.path.abspath(os.path.expanduser(root.removeprefix("file://"))))
        if self.folder.exists() and not self.folder.is_dir():
            raise RefusedError(f"{root} is a file, not a folder.", "Give a new or empty folder.")
        self._scratch = Scratch(self.folder / PRIVATE / "scratch")

    def read(self, path: str) -> bytes | None:
        try:
            return (self.folder / path).read_bytes()
        except FileNotFoundError:
            return None

    def read_many(self, paths: Iterable[str]) -> Iterator[bytes | None]:
        return map(self.read, paths)

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        for path, start, end in ranges:
            try:
                with self.open(path) as file:
                    file.seek(start)
                    data = file.read(end - start)
            except FileNotFoundError:
                data = b""
            yield data

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        """A file's version is the hash of its content."""
        data = self.read(path)
        if data is None:
            return None
        return data, xxhash.xxh3_128_hexdigest(data)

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
        for parent, _, names in os.walk(self.folder / folder, onerror=_raise_unless_missing):
            prefix = f"{os.path.relpath(parent, self.folder)}/".removeprefix("./")
            for name in names:
                with suppress(FileNotFoundError):  # Another process may have deleted it since the listing.
                    stat = os.stat(f"{parent}/{name}")
                    found[prefix + name] = Entry(stat.st_size, stat.st_mtime)
        return found

    def scratch(self) -> Path:
        make_folder(self._scratch.folder)
        return self._scratch.folder / f"{self._scratch.prefix()}{uuid.uuid4().hex}"

    def put(self, local: Path, path: str) -> None:
        target = self.folder / path
        sync(local)
        make_folder(target.parent)
        try:
            os.replace(local, target)
        except FileNotFoundError:  # `gc` has just removed the folder, because it was empty.
            make_folder(target.parent)
            os.replace(local, target)
        sync(target.parent)

    def put_stream(self, blocks: Iterable[bytes], path: str, size: int) -> None:
        write(self, path, blocks)

    def copy(self, source: str, path: str) -> None:
        local = self.scratch()
        try:
            os.link((self.folder / source).resolve(), local)
            os.utime(local)  # A link has its source's age, and an old scratch file would be swept as abandoned.
        except OSError:  # The disk has no hard links, or the source belongs to another user.
            local.unlink(missing_ok=True)
            shutil.copyfile(self.folder / source, local)
        self.put(local, path)

    def copy_many(self, sources: dict[str, str]) -> None:
        for path, source in sources.items():
            self.copy(source, path)

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        return compare_and_swap(self, self.folder, path, data, version)

    def replace_together(self, sources: dict[str, str], obsolete: Collection[str]) -> bool:
        return switch_files(self, self.folder, sources, obsolete)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            (self.folder / path).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        for parent, _, _ in os.walk(self.folder / folder, topdown=False):
            with suppress(OSError):  # It still holds a file.
                os.rmdir(parent)

    def abort_uploads(self) -> None:
        """Do nothing. On a disk, an unfinished file is a scratch file, which `working` deletes."""

    def working(self) -> AbstractContextManager[None]:
        return self._scratch.swept()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold an `flock`. The kernel releases it when its holder dies, so there is never a stale lock to remove."""
        make_folder(self.folder / PRIVATE)
        with (self.folder / PRIVATE / "run.lock").open("a+") as lock:
            self._acquire(lock)
            lock.truncate(0)
            with suppress(OSError):  # On a full disk, `gc` must still get the lock.
                os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
            _held_locks.add(lock.fileno())
            try:
                yield
            finally:
                _held_locks.discard(lock.fileno())
                lock.truncate(0)
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)  # A child that was just forked may still have the file open.

    def _acquire(self, lock: IO[str]) -> None:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            holder = lock.read() or "another process"
            raise BusyError(f"{self.root} is in use by {holder}.", "Run again when that run has ended.") from None
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            # `swap` needs links or locks. Finding that out here spares the user a run that could never commit.
            if not self._has_hard_links():
                raise no_safe_commit(self.root) from None
            log.warning("%s has no file locks, so a second run would not be turned away until it commits", self.root)

    def _has_hard_links(self) -> bool:
        source = stage(self, b"")
        link = self.scratch()
        try:
            return try_hard_link(source, link)
        finally:
            source.unlink()
            link.unlink(missing_ok=True)


def _raise_unless_missing(error: OSError) -> None:
    """Handle an error of `os.walk`, which by default would take a folder that it cannot list for an empty one."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
