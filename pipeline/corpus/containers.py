"""The files in a tar or a zip archive, one after the other, as streams."""

import io
import posixpath
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, Self

from pipeline.corpus.streams import BLOCK_BYTES, UnreadableError


@dataclass(frozen=True)
class Member:
    """`file` can be read until the next member is asked for."""

    name: str
    size: int
    file: IO[bytes]


def members(archive: IO[bytes], format: str) -> Iterator[Member]:
    """The regular files. A link only repeats another. The archive must be seekable if it is a zip."""
    names = set()
    for member in _of_zip(archive) if format == "zip" else _of_tar(archive):
        name = (
            posixpath.normpath(member.name)
            .lstrip("/")
            .encode("utf-8", "surrogateescape")
            .decode("utf-8", "backslashreplace")
        )
        if name in names:
            raise UnreadableError(f"it holds {name} twice, as an archive does that was added to")
        names.add(name)
        yield Member(name, member.size, member.file)


def _of_zip(archive: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as contents:
        for entry in contents.infolist():
            if entry.is_dir() or stat.S_ISLNK(entry.external_attr >> 16):
                continue
            try:
                file = contents.open(entry)
            except RuntimeError:  # which NotImplementedError is too
                raise UnreadableError(f"{entry.filename} in it is encrypted, or packed by an unusual method") from None
            with file:
                yield Member(entry.filename.replace("\\", "/"), entry.file_size, file)


class _Forward:
    """A stream that `tarfile` can seek in, since it only ever skips ahead. Its own stream mode is slow."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0
        self.is_at_end_mark = False

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def seek(self, position: int, whence: int = io.SEEK_SET) -> None:
        while self._position < position and self.read(min(BLOCK_BYTES, position - self._position)):
            pass

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return False


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged header, or the end of a cut file, for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        errors: Any = tarfile
        try:
            header = super().fromtarfile(archive)
        except errors.EOFHeaderError:
            archive.fileobj.is_at_end_mark = True
            raise
        except errors.HeaderError as error:
            if not (isinstance(error, errors.EmptyHeaderError) and archive.fileobj.is_at_end_mark):
                raise EOFError(f"at byte {archive.offset:,} it has neither a sound header nor its end mark") from None
            raise
        archive.fileobj.is_at_end_mark = False
        return header


def _of_tar(archive: IO[bytes]) -> Iterator[Member]:
    stream: Any = _Forward(archive)
    # Reading on after an end mark finds archives that were joined, and lets a compressor check its sum.
    with tarfile.TarFile(fileobj=stream, tarinfo=_StrictHeader, ignore_zeros=True, encoding="utf-8") as contents:
        while entry := contents.next():
            contents.members.clear()  # type: ignore[attr-defined]
            if entry.isreg() and (file := contents.extractfile(entry)):
                yield Member(entry.name, entry.size, file)
