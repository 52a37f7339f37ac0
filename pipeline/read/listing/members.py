"""Read the members of a tar or zip archive one after the other, without unpacking them to disk.

`tarfile` and `zipfile` do the work. This module gives both one interface, and corrects them where they would lose
members, misname them or be slow. Each correction says which input needs it.
"""

import io
import os
import posixpath
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Self

from pipeline.read.read_errors import UnreadableError
from pipeline.read.shard import Shard
from pipeline.read.streams import BLOCK_BYTES, decompressed, seekable

# The bit in a zip entry's flags which says that its name is UTF-8.
_ZIP_UTF8_FLAG = 1 << 11
# A zip stores a link's target as its content. No path is longer than this.
_MAX_LINK_TARGET_BYTES = 4096


@dataclass(frozen=True)
class Member:
    """A regular file or a link in an archive.

    Attributes:
        name: Its path in the archive.
        size: Its size in bytes. A link has -1, which equals no file's size.
        file: Its content, which can be read until the next member is asked for. A link has none.
        link_target: For a link, the path in the archive to which it points.
    """

    name: str
    size: int
    file: IO[bytes]
    link_target: str | None = None

    @classmethod
    def link(cls, name: str, target: str, *, is_symbolic: bool) -> Self:
        # A symbolic link is relative to its folder, and a hard link to the archive's root.
        path = posixpath.join(posixpath.dirname(name), target) if is_symbolic else target
        return cls(name, -1, io.BytesIO(), _normalize_name(path))


def read_members(raw: IO[bytes], archive: Shard) -> Iterator[Member]:
    """Yield the regular files and links of an archive, given its stored bytes."""
    stream = decompressed(raw, archive)
    if archive.format == "zip":
        with seekable(stream, archive) as file:
            yield from _with_unique_names(_zip_members(file))
    else:
        yield from _with_unique_names(_tar_members(stream))


def _with_unique_names(members: Iterator[Member]) -> Iterator[Member]:
    """Normalize the names, and refuse one that occurs twice: reading both would include an outdated version."""
    seen = set()
    for member in members:
        name = _normalize_name(member.name)
        if name in seen:
            raise UnreadableError(f"it holds {name} twice, as happens when files are appended to an archive")
        seen.add(name)
        yield replace(member, name=name)


def _normalize_name(name: str) -> str:
    """Drop a leading `./` or `/`, and write bytes that are not UTF-8 as escapes."""
    path = posixpath.normpath(name).lstrip("/")
    return path.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def _zip_members(file: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.is_dir():
                continue
            try:
                content = archive.open(entry)
            except RuntimeError:  # This includes NotImplementedError, which is raised for an unknown method.
                raise UnreadableError(f"{entry.filename} in it is encrypted, or packed by an unusual method") from None
            with content:
                name = _zip_entry_name(entry).replace("\\", "/")  # Some Windows tools write backslashes.
                unix_mode = entry.external_attr >> 16
                if stat.S_ISLNK(unix_mode):
                    yield Member.link(name, os.fsdecode(content.read(_MAX_LINK_TARGET_BYTES)), is_symbolic=True)
                else:
                    yield Member(name, entry.file_size, content)


def _zip_entry_name(entry: zipfile.ZipInfo) -> str:
    """Return an entry's name. macOS writes UTF-8 without setting the flag, and `zipfile` decodes that as cp437."""
    if not entry.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _tar_members(stream: IO[bytes]) -> Iterator[Member]:
    file: Any = _ForwardOnlyFile(stream)
    # With `ignore_zeros`, reading goes on after an end mark. That finds the later archives of `cat a.tar b.tar`, and
    # lets the decompressor reach its checksum.
    with tarfile.TarFile(fileobj=file, tarinfo=_StrictTarInfo, ignore_zeros=True, encoding="utf-8") as archive:
        while entry := archive.next():
            # `tarfile` keeps every header that it has read, which adds up over millions of members.
            archive.members.clear()  # type: ignore[attr-defined]
            if entry.isreg() and (content := archive.extractfile(entry)):
                yield Member(entry.name, entry.size, content)
            elif entry.issym() or entry.islnk():
                yield Member.link(entry.name, entry.linkname, is_symbolic=entry.issym())


class _ForwardOnlyFile:
    """Lets `tarfile` seek in a stream, by reading and dropping bytes.

    That is enough, since members are read in order. `tarfile` has a mode for streams, but it is slow.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._position = 0
        self.last_header_was_end_mark = False  # `_StrictTarInfo` keeps this here, having no instance of its own.

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def seek(self, position: int, whence: int = io.SEEK_SET) -> None:
        while self._position < position:
            if not self.read(min(BLOCK_BYTES, position - self._position)):
                break

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return False


class _StrictTarInfo(tarfile.TarInfo):
    """Raises an error at a damaged header, or if the file ends without an end mark (a header of null bytes).

    `tarfile` itself passes over both, so a truncated archive would look like a complete one with fewer members.
    """

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        errors: Any = tarfile  # Its type stubs lack these exceptions.
        file = archive.fileobj
        try:
            header = super().fromtarfile(archive)
        except errors.EOFHeaderError:  # Despite its name, this means that an end mark was read.
            file.last_header_was_end_mark = True
            raise
        except errors.HeaderError as error:
            is_end_of_file = isinstance(error, errors.EmptyHeaderError)
            if is_end_of_file and file.last_header_was_end_mark:
                raise
            raise EOFError(f"at byte {archive.offset:,} it has neither a valid header nor its end mark") from None
        file.last_header_was_end_mark = False
        return header
