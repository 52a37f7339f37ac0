"""Recognize an archive that also lies unpacked beside itself, so that its documents are not read twice.

People unpack a download and keep it. The member `a.txt` of `data/books.tar.gz` then has a copy at `data/a.txt` or at
`data/books/a.txt`, depending on the tool. The copy is read, and the member is skipped.

Proving that takes a read of the whole archive, which would be too slow for every listing. So there are two steps:

1. Look for a sign of unpacking: a folder with the archive's name, or an early member with a file of its name and size.
2. Only if there is one, compare the checksum of every such member with that of its file.
"""

import os
import posixpath
from itertools import islice

import msgspec

from pipeline.config import CorpusConfig
from pipeline.read.listing.archives import open_archive, why_member_is_not_data
from pipeline.read.listing.members import Member, read_members
from pipeline.read.listing.names import format_of
from pipeline.read.read_errors import explain_read_errors
from pipeline.read.shard import Shard
from pipeline.read.streams import open_raw
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import blocks_of

# Only this much of a tar is searched for a sign of unpacking. A zip has an index, so all its members are looked at.
_MAX_PEEKED_MEMBERS = 1000
_MAX_PEEKED_BYTES = 16 << 20


def without_unpacked_members(archive: Shard, loose_files: dict[str, Shard], corpus: CorpusConfig) -> Shard | None:
    """Return the archive with its `unpacked_members` set, or None if it has no other data.

    `loose_files` has the corpus's shards that are not archives, by their sources.
    """
    if not _may_be_unpacked(archive, loose_files):
        return archive
    unpacked_members = set()
    has_other_data = False
    with explain_read_errors(archive), open_archive(archive) as raw:
        for member in read_members(raw, archive):
            if _has_identical_copy(member, archive, loose_files):
                unpacked_members.add(member.name)
            elif format_of(member.name, corpus).format and not why_member_is_not_data(archive, member.name, corpus):
                has_other_data = True
    if unpacked_members and not has_other_data:
        return None
    return msgspec.structs.replace(archive, unpacked_members=frozenset(unpacked_members))


def _may_be_unpacked(archive: Shard, loose_files: dict[str, Shard]) -> bool:
    if not _has_files_in(posixpath.dirname(archive.source), loose_files):
        return False
    if _has_files_in(_folder_named_after(archive), loose_files):
        return True
    is_tar = archive.format == "tar"
    peeked_bytes = 0
    with explain_read_errors(archive), open_archive(archive) as raw:
        for member in islice(read_members(raw, archive), _MAX_PEEKED_MEMBERS if is_tar else None):
            if _possible_copies(member, archive, loose_files):
                return True
            peeked_bytes += member.size
            if is_tar and peeked_bytes > _MAX_PEEKED_BYTES:
                break
    return False


def _has_files_in(folder: str, loose_files: dict[str, Shard]) -> bool:
    prefix = f"{folder}/" if folder else ""
    return any(source.startswith(prefix) for source in loose_files)


def _folder_named_after(archive: Shard) -> str:
    """Return `data/books` for `data/books.tar.gz` or `data/books.zip`."""
    folder, name = posixpath.split(archive.source)
    tar_suffix_start = name.lower().rfind(".tar")
    bare_name = name[:tar_suffix_start] if tar_suffix_start != -1 else os.path.splitext(name)[0]
    return posixpath.join(folder, bare_name)


def _possible_copies(member: Member, archive: Shard, loose_files: dict[str, Shard]) -> list[Shard]:
    """Return the files that lie where unpacking would put this member, and that have its size."""
    copies = []
    for folder in (posixpath.dirname(archive.source), _folder_named_after(archive)):
        file = loose_files.get(posixpath.join(folder, member.name))
        if file and file.size == member.size:
            copies.append(file)
    return copies


def _has_identical_copy(member: Member, archive: Shard, loose_files: dict[str, Shard]) -> bool:
    copies = _possible_copies(member, archive, loose_files)
    if not copies:
        return False
    checksum = checksum_of(blocks_of(member.file))
    return any(_checksum_of_file(copy) == checksum for copy in copies)


def _checksum_of_file(shard: Shard) -> str:
    with explain_read_errors(shard), open_raw(shard, sequential=True) as file:
        return checksum_of(blocks_of(file))
