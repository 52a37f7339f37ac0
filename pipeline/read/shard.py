"""A shard is one input file. This module says where it is, and tells whether it has changed.

A refresh may reuse earlier work only if the file's content is the same, and hashing a whole corpus is slow. So there
are two levels of evidence:

- A *stamp* is cheap. It comes from the listing (size, inode and times, or an ETag), and changes whenever the content
  may have changed.
- A *digest* is a hash of the content. It is stored with the stamp that the file had, and is computed again only when
  the stamp differs.
"""

import os
import re
import time
from typing import Any, NamedTuple

import msgspec

from pipeline.errors import CorpusError, SourceChangedError
from pipeline.remote import RemoteFile, filesystem, is_bucket, is_url, retry
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import blocks_of

# How old a file must be before its stamp is trusted. File times tick coarsely (every 2 s on FAT), so a second write in
# the same tick would leave the stamp as it is.
_SETTLING_NS = 2_000_000_000
_REMOTE_STAMP_PREFIX = "etag:"
# The names under which fsspec's file systems report a file's version, in order of preference.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "xet_hash", "Last-Modified")


class Shard(msgspec.Struct, frozen=True):
    """One input file, as the listing found it.

    Attributes:
        source: The path below the corpus's folder. It names the file in the output and in messages.
        location: The absolute path or the URL at which the file is read.
        size: Its bytes as stored, before any decompression.
        stamp: A string that changes whenever the content may have changed.
        format: A key of `formats.FORMATS`, or "tar" or "zip".
        compression: "gzip", "zstd", "bz2", "xz" or None.
        rules: A hash of whatever else decides which rows the file gives, such as the patterns that choose an archive's
            members. It enters the unit's id, and is empty for ordinary files.
        unpacked_members: The members of an archive that are not read, because the corpus also has them as files.
        is_member: Whether the file lies inside an archive.
    """

    source: str
    location: str
    size: int
    stamp: str
    format: str
    compression: str | None
    rules: str = ""
    unpacked_members: frozenset[str] = frozenset()
    is_member: bool = False


class Identity(msgspec.Struct, frozen=True, array_like=True):
    """The digest of a file's content, which stays valid while the file has this stamp.

    The stamp is empty if it cannot be trusted, as for a file that was written a moment ago. The file must then be
    hashed again to tell whether it has changed. This is a file's identity. `identity.py` is about that of documents.
    """

    stamp: str
    digest: str


def identify(shard: Shard) -> Identity:
    """Hash a shard's content. Raises `SourceChangedError` if the file has changed since it was listed."""
    if identity := listed_identity(shard):
        return identity
    is_remote = is_url(shard.location)
    stamp_is_trusted = not is_remote and unsettled_seconds(shard) == 0
    try:
        with RemoteFile(shard.location, sequential=True) if is_remote else open(shard.location, "rb", 0) as file:
            checksum = checksum_of(blocks_of(file))
    except FileNotFoundError:
        raise _changed_error(shard) from None
    except OSError as error:
        remedy = "Check its permissions, or leave it out with corpus.exclude."
        raise CorpusError(f"Cannot read {shard.source}: {error.strerror}.", remedy) from None
    if has_changed(shard):
        raise _changed_error(shard)
    _algorithm, _, digest = checksum.partition(":")
    return Identity(shard.stamp if stamp_is_trusted else "", digest)


def listed_identity(shard: Shard) -> Identity | None:
    """Return a remote shard's identity without reading it, if its ETag can serve as the digest."""
    if shard.stamp.startswith(_REMOTE_STAMP_PREFIX):
        return Identity(stamp=shard.stamp, digest=shard.stamp)
    return None


def check_unchanged(shards: dict[Shard, Identity]) -> None:
    """Raise `SourceChangedError` if a shard no longer has the content that its identity describes."""
    for shard, identity in shards.items():
        is_changed = has_changed(shard) if identity.stamp else identify(shard).digest != identity.digest
        if is_changed:
            raise _changed_error(shard)


def has_changed(shard: Shard) -> bool:
    """Return whether the shard is gone, or its stamp differs from the one that was listed."""
    try:
        if is_url(shard.location):
            return _current_remote_stamp(shard.location) != shard.stamp
        current = _LocalStamp.parse(local_stamp(os.stat(shard.location)))
    except FileNotFoundError:
        return True
    listed = _LocalStamp.parse(shard.stamp)
    # The inode is ignored: another node may have listed the file, and some mounts number inodes differently on each.
    return current._replace(inode=listed.inode) != listed


def unsettled_seconds(shard: Shard) -> float:
    """Return how long to wait until any further write to the file is sure to change its stamp."""
    if is_url(shard.location):
        return 0
    settles_at_ns = int(_LocalStamp.parse(shard.stamp).ctime_ns) + _SETTLING_NS
    remaining_ns = max(0, settles_at_ns - time.time_ns())
    # The file server's clock may be ahead of ours, so the wait is capped.
    return min(_SETTLING_NS, remaining_ns) / 1e9


class _LocalStamp(NamedTuple):
    size: str
    inode: str
    mtime_ns: str
    ctime_ns: str

    @classmethod
    def parse(cls, stamp: str) -> "_LocalStamp":
        return cls(*stamp.split(":"))


def local_stamp(stat: os.stat_result) -> str:
    """Return a local file's stamp. No program can set ctime, so it shows a rewrite that restores size and mtime."""
    return f"{stat.st_size}:{stat.st_ino}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def remote_stamp(info: dict[str, Any]) -> str:
    """Return a remote file's stamp from what fsspec reports about it, or "" if the server gives no version.

    fsspec's `ukey` would not do: it differs between a listing and a HEAD request for the same file.
    """
    for key in _VERSION_KEYS:
        if info.get(key):
            version = re.sub(r'^W/|"', "", str(info[key]))  # An ETag may be quoted, and marked as weak.
            return f"{_REMOTE_STAMP_PREFIX}{version}:{info.get('size')}"
    return ""


def _current_remote_stamp(url: str) -> str:
    fs, path = filesystem(url)
    # Only a bucket's cached listings can be dropped. The Hub's client keeps them, whatever it is told.
    if is_bucket(url):
        fs.invalidate_cache()
    return remote_stamp(retry(url, lambda: fs.info(path)))


def _changed_error(shard: Shard) -> SourceChangedError:
    return SourceChangedError(
        f"{shard.source} changed while it was being read.",
        "Run again when it is complete. Write files under a hidden or .tmp name, and rename them when done.",
    )
