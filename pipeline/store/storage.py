"""What an output needs from the place where it lies. Paths are relative to the output."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, NamedTuple, Protocol

PRIVATE = ".tokenmill"


class Entry(NamedTuple):
    size: int
    modified: float


class Storage(Protocol):
    """A file is written elsewhere first and then put in place, so no reader sees part of one."""

    root: str

    def read(self, path: str) -> bytes | None:
        """The content, or None if there is no such file."""

    def read_many(self, paths: Iterable[str]) -> Iterator[bytes | None]: ...

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        """The content, and the version to give to `swap`."""

    def open(self, path: str) -> IO[bytes]: ...

    def children(self, folder: str = "") -> list[str]:
        """The names directly in a folder."""

    def files(self, folder: str) -> dict[str, Entry]:
        """Every file below a folder, by its whole path."""

    def scratch(self) -> Path:
        """The name for a new local file, to be given to `put`."""

    def put(self, local: Path, path: str) -> None:
        """Move a scratch file into place, atomically and durably."""

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        """Write only if the file is still at `version`, or still absent if that is None."""

    def delete(self, paths: Iterable[str]) -> None: ...

    def working(self) -> AbstractContextManager[None]:
        """Held by anything that writes. Scratch files of dead processes go when nobody holds it."""

    def exclusive(self) -> AbstractContextManager[None]:
        """Held by the one process that may publish or collect. Raises BusyError at once if taken."""


def stage(storage: Storage, content: bytes | Iterable[bytes]) -> Path:
    local = storage.scratch()
    with local.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
    return local


def write(storage: Storage, path: str, content: bytes | Iterable[bytes]) -> None:
    storage.put(stage(storage, content), path)
