"""Choose the members of an archive that are data.

An archive is listed as one shard, since looking inside a compressed tar means reading all of it. Its members are chosen
while it is read, by the same rules as the files of a folder (see `names.py`). Each chosen member becomes a shard whose
source is `ARCHIVE/MEMBER`, and an archive inside an archive is opened in its turn.

A link is never followed, because a tar can only be read forwards. That loses nothing if its target is read as data
anyway. Otherwise it is an error.
"""

from collections.abc import Iterator
from typing import IO

from pipeline.config import CorpusConfig
from pipeline.read.listing.members import read_members
from pipeline.read.listing.names import (
    ARCHIVES,
    METADATA,
    NOT_INCLUDED,
    UNKNOWN_FORMAT,
    UNPACKED,
    PassedOver,
    format_of,
    is_companion,
    is_included_by_name,
    is_markdown,
    leading_paths,
    matches,
    refuse_if_like_data,
    why_not_data,
)
from pipeline.read.read_errors import UnreadableError, explain_read_errors
from pipeline.read.shard import Shard
from pipeline.read.streams import open_raw

# Archives may be nested this deep. The limit stops one that contains itself.
_MAX_NESTING = 3
# A chain of links is followed this far, as in Linux. The limit stops a cycle.
_MAX_LINK_HOPS = 40


def is_archive(shard: Shard) -> bool:
    return shard.format in ARCHIVES.values()


def open_archive(archive: Shard) -> IO[bytes]:
    """Open an archive's stored bytes. A tar is read from start to end, and a zip from its index at the end."""
    return open_raw(archive, sequential=archive.format == "tar")


def data_members(
    raw: IO[bytes],
    archive: Shard,
    corpus: CorpusConfig,
    passed_over: PassedOver,
    *,
    markdown_is_data: bool,
    depth: int = 1,
) -> Iterator[tuple[Shard, IO[bytes]]]:
    """Yield each member that is data as a shard, with a file that can be read until the next one is asked for.

    The other members are added to `passed_over`.
    """
    if depth > _MAX_NESTING:
        raise UnreadableError(f"it has archives within archives, more than {_MAX_NESTING} deep")
    # These three serve the check at the end, that no link leads to data which was not read.
    link_targets: dict[str, str] = {}
    links_named_like_data = []
    names_in_corpus = set(archive.unpacked_members)
    for member in read_members(raw, archive):
        format, compression = format_of(member.name, corpus)
        if markdown_is_data and is_markdown(member.name):
            format = "text"
        is_unpacked = member.name in archive.unpacked_members
        reason = UNPACKED if is_unpacked else why_member_is_not_data(archive, member.name, corpus)

        if member.link_target is not None:
            link_targets[member.name] = member.link_target
            if format and not reason:
                links_named_like_data.append(member.name)
            continue
        source = f"{archive.source}/{member.name}"
        if reason:
            passed_over.setdefault(reason, []).append(source)
            continue
        if format is None:
            refuse_if_like_data(source)
            passed_over.setdefault(UNKNOWN_FORMAT, []).append(source)
            continue

        names_in_corpus.add(member.name)
        # A member needs no stamp, since any change to it changes the archive's.
        location = f"{archive.location}/{member.name}"
        shard = Shard(source, location, member.size, stamp="", format=format, compression=compression, is_member=True)
        if is_archive(shard):
            with explain_read_errors(shard):
                yield from data_members(
                    member.file, shard, corpus, passed_over, markdown_is_data=markdown_is_data, depth=depth + 1
                )
        else:
            yield shard, member.file

    for link in links_named_like_data:
        _check_link_loses_nothing(link, link_targets, names_in_corpus)


def _check_link_loses_nothing(link: str, link_targets: dict[str, str], names_in_corpus: set[str]) -> None:
    target = link
    for _ in range(_MAX_LINK_HOPS):
        target = link_targets.get(target, target)
    if target not in names_in_corpus:
        raise UnreadableError(
            f"{link} in it is a link to {target}, which is not read as data; unpack the archive, or "
            "make it with `tar --dereference --hard-dereference`"
        )


def why_member_is_not_data(archive: Shard, name: str, corpus: CorpusConfig) -> str | None:
    """Return the reason to pass over a member, if there is one.

    A pattern may give the member's path with the archive's before it (`a.tar/docs/x.txt`) or without (`docs/x.txt`).
    """
    source = f"{archive.source}/{name}"
    named = is_included_by_name(corpus, source) or is_included_by_name(corpus, name)
    # An archive is a flat list, so the folders above the member are judged here too.
    for inner_path in leading_paths(name):
        location = f"{archive.location}/{inner_path}"
        for relative in (f"{archive.source}/{inner_path}", inner_path):
            if reason := why_not_data(corpus, corpus.exclude, relative, location, named=named):
                return reason
    if corpus.include and not any(matches(corpus.include, path) for path in (archive.source, source, name)):
        return NOT_INCLUDED
    if not named and is_companion(name, corpus):
        return METADATA
    return None
