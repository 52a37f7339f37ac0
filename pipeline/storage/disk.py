"""Storage on a local or shared file system. It relies on renames and links, and on no lock and no listing."""

import errno
import fcntl
import os
import random
import shutil
import socket
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from pipeline.errors import BusyError, RefusedError
from pipeline.progress import log
from pipeline.storage.ranges import ByteRange
from pipeline.storage.storage import PRIVATE, Entry, Scratch, stage, write

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_SWITCH = f"{PRIVATE}/switch"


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
        for parent, _, names in os.walk(self.folder / folder, onerror=_unless_gone):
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
        sync(local)
        make_folder(target.parent)
        try:
            os.replace(local, target)
        except FileNotFoundError:  # `gc` has just removed the folder, which was empty
            make_folder(target.parent)
            os.replace(local, target)
        sync(target.parent)

    def put_stream(self, blocks: Iterable[bytes], path: str, size: int) -> None:
        write(self, path, blocks)

    def copy(self, source: str, path: str) -> None:
        local = self.scratch()
        try:
            os.link((self.folder / source).resolve(), local)
            os.utime(local)  # or it might look abandoned
        except OSError:  # not every file system has links
            shutil.copyfile(self.folder / source, local)
        self.put(local, path)

    def copy_many(self, sources: dict[str, str]) -> None:
        for path, source in sources.items():
            self.copy(source, path)

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        """Offer the new file, withdraw all earlier offers, check the version, and rename the offer into place.

        Of two writers, the later one finds the other's offer. If it deletes that in time, the other's
        rename fails. If not, it finds the version changed. A writer that is paused blocks nobody.
        """
        target = self.folder / path
        make_folder(target.parent)
        while True:
            offer = stage(self, data)
            sync(offer)
            claims = self._claim(f"{path} {version}", offer)
            sync(target.parent)  # opening a folder makes NFS forget what it knew of it
            present = self.read_versioned(path)
            is_due = (present[1] if present else None) == version
            try:
                os.replace(offer, target) if is_due else offer.unlink(missing_ok=True)
            except FileNotFoundError:
                if offer.exists():
                    raise
                time.sleep(random.random() / 20)
                continue
            sync(target.parent)
            for claim in claims:
                claim.unlink(missing_ok=True)
            return is_due

    def _claim(self, change: str, offer: Path) -> list[Path]:
        """Take the next number for this change. The server decides a `link`, so no cache can hide an earlier one."""
        folder = self.folder / PRIVATE / "offers"
        make_folder(folder)
        ticket = stage(self, offer.name.encode())
        claims: list[Path] = []
        while True:
            claims.append(folder / f"{xxhash.xxh3_64_hexdigest(change.encode())}.{len(claims)}")
            try:
                os.link(ticket, claims[-1])
            except FileExistsError:
                with suppress(FileNotFoundError, IsADirectoryError):
                    os.unlink(offer.parent / os.path.basename(claims[-1].read_text(errors="replace").strip("\0")))
            else:
                ticket.unlink()
                return claims

    def replace_together(self, sources: dict[str, str], obsolete: Collection[str]) -> bool:
        """Each path becomes a link through one link to a folder, which is switched. Then they are files again."""
        self._settle()
        switch = self.folder / _SWITCH
        for path, source in sources.items():
            self.copy(source, f"{_SWITCH}/new/{path}")
        for path in (*sources, *obsolete):
            with suppress(FileNotFoundError):
                self.copy(path, f"{_SWITCH}/old/{path}")
        write(self, f"{_SWITCH}/paths", "\0".join([*sources, *obsolete]).encode())
        try:
            self._link(switch / "current", switch / "old")
        except OSError as error:
            if error.errno not in (errno.EPERM, *_NO_LOCKS):
                raise
            self._settle()
            return False
        for path in (*sources, *obsolete):
            self._link(self.folder / path, switch / "current" / path)
        self._link(switch / "current", switch / "new")
        self._settle()
        return True

    def _link(self, link: Path, target: Path) -> None:
        make_folder(link.parent)
        new = self.folder / _SWITCH / "link"
        new.unlink(missing_ok=True)
        new.symlink_to(os.path.relpath(target, link.parent))
        os.replace(new, link)
        sync(link.parent)

    def _settle(self) -> None:
        """End a switch on the side where it stands, also one that was killed."""
        for path in filter(None, (self.read(f"{_SWITCH}/paths") or b"").decode().split("\0")):
            if (link := self.folder / path).is_symlink():
                self.copy(path, path) if link.exists() else link.unlink()
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder / _SWITCH)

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


def _unless_gone(error: OSError) -> None:
    """A folder that cannot be listed is not an empty one."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
