"""Which members of an archive are data. They follow the rules of a folder's files."""

import io
import os
import posixpath
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import IO, Any, Self

import msgspec

from pipeline.config import CorpusConfig
from pipeline.corpus.listing.names import (
    ARCHIVES,
    METADATA,
    UNKNOWN_FORMAT,
    format_of,
    is_asked_for,
    is_companion,
    is_markdown,
    matches,
    refuse_if_like_data,
    why_not_data,
)
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import BLOCK_BYTES, UnreadableError, explained, open_raw, seekable, unpacked
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import blocks_of

_DEEPEST = 3
_MOST_LINKS = 40
_UTF8_FLAG = 1 << 11
# So much of a tar is searched for a sign that it lies unpacked beside itself.
_PEEKED_MEMBERS = 1000
_PEEKED_BYTES = 16 << 20


@dataclass(frozen=True)
class Member:
    """`file` can be read until the next member is asked for. A link has none, and the name of its `target`."""

    name: str
    size: int
    file: IO[bytes]
    target: str | None = None

    @classmethod
    def link(cls, name: str, target: str, *, is_symbolic: bool) -> Self:
        place = posixpath.join(posixpath.dirname(name), target) if is_symbolic else target
        return cls(name, -1, io.BytesIO(), _plain_name(place))


def is_archive(shard: Shard) -> bool:
    return shard.format in ARCHIVES.values()


def open_members(raw: IO[bytes], archive: Shard) -> Iterator[Member]:
    with ExitStack() as stack:
        stream = unpacked(raw, archive)
        if archive.format == "zip":
            stream = stack.enter_context(seekable(stream, archive))
        yield from members(stream, archive.format)


def data_members(
    raw: IO[bytes],
    archive: Shard,
    corpus: CorpusConfig,
    passed_over: dict[str, list[str]],
    *,
    markdown: bool,
    depth: int = 1,
) -> Iterator[tuple[Shard, IO[bytes]]]:
    """Each member as a shard named `ARCHIVE/MEMBER`, with its bytes."""
    if depth > _DEEPEST:
        raise UnreadableError(f"it has archives within archives, more than {_DEEPEST} deep")
    links: dict[str, str] = {}
    wanted = []
    read = set(archive.skipped)
    for member in open_members(raw, archive):
        source = f"{archive.source}/{member.name}"
        format, compression = format_of(member.name, corpus)
        format = "text" if markdown and is_markdown(member.name) else format
        reason = "unpacked beside it" if member.name in archive.skipped else _not_data(archive, member.name, corpus)
        if member.target is not None:
            links[member.name] = member.target
            wanted += [member.name] if format and not reason else []
            continue
        if reason or format is None:
            if not reason:
                refuse_if_like_data(source)
            passed_over.setdefault(reason or UNKNOWN_FORMAT, []).append(source)
            continue
        shard = Shard(source, f"{archive.location}/{member.name}", member.size, "", format, compression, is_member=True)
        read.add(member.name)
        if is_archive(shard):
            with explained(shard):
                yield from data_members(member.file, shard, corpus, passed_over, markdown=markdown, depth=depth + 1)
        else:
            yield shard, member.file
    for name in wanted:
        target = name
        for _ in range(_MOST_LINKS):
            target = links.get(target, target)
        if target not in read:
            raise UnreadableError(
                f"{name} in it is a link to {target}, which is not read as data; unpack the archive, or "
                "make it with `tar --dereference --hard-dereference`"
            )


def _not_data(archive: Shard, name: str, corpus: CorpusConfig) -> str | None:
    source = f"{archive.source}/{name}"
    named = is_asked_for(corpus, source) or is_asked_for(corpus, name)
    for inner in accumulate(name.split("/"), "{}/{}".format):
        for relative in (f"{archive.source}/{inner}", inner):
            if reason := why_not_data(corpus, corpus.exclude, relative, f"{archive.location}/{inner}", named=named):
                return reason
    if corpus.include and not any(matches(corpus.include, path) for path in (archive.source, source, name)):
        return "not in corpus.include"
    return METADATA if not named and is_companion(name, corpus) else None


def without_unpacked(archive: Shard, loose: dict[str, Shard], corpus: CorpusConfig) -> Shard | None:
    """The archive, less the members that the corpus has as files beside it. None if that is all of its data."""
    folder, name = posixpath.split(archive.source)
    stem = name[: name.lower().rfind(".tar")] if ".tar" in name.lower() else os.path.splitext(name)[0]
    places = folder, posixpath.join(folder, stem)

    def twins(member: Member) -> list[Shard]:
        found = (loose.get(posixpath.join(place, member.name)) for place in places)
        return [shard for shard in found if shard and shard.size == member.size]

    if not any(source.startswith(f"{folder}/" if folder else "") for source in loose):
        return archive
    with explained(archive), open_raw(archive, sequential=archive.format == "tar") as raw:
        is_suspect = any(source.startswith(f"{places[1]}/") for source in loose)
        peeked = 0
        for member in islice(open_members(raw, archive), None if archive.format == "zip" else _PEEKED_MEMBERS):
            is_suspect = is_suspect or bool(twins(member))
            peeked += member.size * (archive.format == "tar")
            if is_suspect or peeked > _PEEKED_BYTES:
                break
    if not is_suspect:
        return archive
    same = []
    has_others = False
    with explained(archive), open_raw(archive, sequential=archive.format == "tar") as raw:
        for member in open_members(raw, archive):
            if (found := twins(member)) and checksum_of(blocks_of(member.file)) in map(_digest_of, found):
                same.append(member.name)
            else:
                has_others |= bool(format_of(member.name, corpus)[0]) and not _not_data(archive, member.name, corpus)
    return msgspec.structs.replace(archive, skipped=frozenset(same)) if has_others or not same else None


def _digest_of(shard: Shard) -> str:
    with explained(shard), open_raw(shard, sequential=True) as file:
        return checksum_of(blocks_of(file))


def members(archive: IO[bytes], format: str) -> Iterator[Member]:
    """The regular files and the links. The archive must be seekable if it is a zip."""
    names = set()
    for member in _of_zip(archive) if format == "zip" else _of_tar(archive):
        name = _plain_name(member.name)
        if name in names:
            raise UnreadableError(f"it holds {name} twice, as an archive does that was added to")
        names.add(name)
        yield replace(member, name=name)


def _plain_name(name: str) -> str:
    return posixpath.normpath(name).lstrip("/").encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def _of_zip(archive: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as contents:
        for entry in contents.infolist():
            if entry.is_dir():
                continue
            try:
                file = contents.open(entry)
            except RuntimeError:  # which NotImplementedError is too
                raise UnreadableError(f"{entry.filename} in it is encrypted, or packed by an unusual method") from None
            with file:
                name = _name_in_zip(entry).replace("\\", "/")
                if stat.S_ISLNK(entry.external_attr >> 16):
                    yield Member.link(name, os.fsdecode(file.read(4096)), is_symbolic=True)
                else:
                    yield Member(name, entry.file_size, file)


def _name_in_zip(entry: zipfile.ZipInfo) -> str:
    """A Mac writes UTF-8 without the flag that says so, and `zipfile` then takes it for code page 437."""
    with suppress(UnicodeError):
        if not entry.flag_bits & _UTF8_FLAG:
            return entry.filename.encode("cp437").decode()
    return entry.filename


class _Forward:
    """A stream that `tarfile` can seek in, since it only ever skips ahead. Its own stream mode is slow."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._position = 0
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
            elif entry.issym() or entry.islnk():
                yield Member.link(entry.name, entry.linkname, is_symbolic=entry.issym())
