"""A shard is one input file: where it is, and how to tell that it has changed."""

import os
import re
import time
from typing import Any

import msgspec

from pipeline.errors import CorpusError, SourceChangedError
from pipeline.remote import RemoteFile, filesystem, is_bucket, is_url, retry
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import blocks_of

# File times tick coarsely (2 s on FAT), so a write in the same tick as our read leaves no trace.
_SETTLING_NS = 2_000_000_000
_ETAG = "etag:"


class Shard(msgspec.Struct, frozen=True):
    """`source` is the path relative to the corpus root. `stamp` changes whenever the file may have.

    `rules` names what else decides how it is read, such as which of an archive's members are `skipped`.
    """

    source: str
    location: str
    size: int
    stamp: str
    format: str
    compression: str | None
    rules: str = ""
    skipped: frozenset[str] = frozenset()
    is_member: bool = False


class Identity(msgspec.Struct, frozen=True, array_like=True):
    """A file's content digest, and the stamp that vouches for it (empty if none can)."""

    stamp: str
    digest: str


def local_stamp(stat: os.stat_result) -> str:
    """No program can set ctime, so this changes even if a rewrite restores the size and mtime."""
    return f"{stat.st_size}:{stat.st_ino}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def remote_stamp(info: dict[str, Any]) -> str:
    """Listings and HEAD requests agree on the ETag, unlike on fsspec's `ukey`."""
    for key in ("ETag", "etag", "blob_id", "xet_hash", "Last-Modified"):
        if info.get(key):
            return _ETAG + re.sub(r'^W/|"', "", str(info[key])) + f":{info.get('size')}"
    return ""


def listed_identity(shard: Shard) -> Identity | None:
    """An object store names the content in its listing, so nothing need be read."""
    return Identity(shard.stamp, shard.stamp) if shard.stamp.startswith(_ETAG) else None


def unsettled_seconds(shard: Shard) -> float:
    """How long it is until a further write is sure to change the stamp."""
    if is_url(shard.location):
        return 0
    return min(_SETTLING_NS, max(0, int(shard.stamp.rpartition(":")[2]) + _SETTLING_NS - time.time_ns())) / 1e9


def identify(shard: Shard) -> Identity:
    """Hash a shard's content, as it was when listed."""
    if listed := listed_identity(shard):
        return listed
    remote = is_url(shard.location)
    settled = not remote and unsettled_seconds(shard) == 0
    try:
        with RemoteFile(shard.location, sequential=True) if remote else open(shard.location, "rb", 0) as file:
            checksum = checksum_of(blocks_of(file))
    except FileNotFoundError:
        raise _changed(shard) from None
    except OSError as error:
        remedy = "Mend its permissions, or leave it out with corpus.exclude."
        raise CorpusError(f"Cannot read {shard.source}: {error.strerror}.", remedy) from None
    _check_stamp(shard)
    return Identity(shard.stamp if settled else "", checksum.partition(":")[2])


def check_unchanged(shards: dict[Shard, Identity]) -> None:
    """Raise if a shard is no longer the content that its identity names."""
    for shard, identity in shards.items():
        if identity.stamp:
            _check_stamp(shard)
        elif identify(shard).digest != identity.digest:
            raise _changed(shard)


def has_changed(shard: Shard) -> bool:
    """Whether the shard's stamp is no longer the listed one. Some mounts number inodes differently on each node."""
    try:
        if is_url(shard.location):
            fs, path = filesystem(shard.location)
            if is_bucket(shard.location):  # the Hub's client keeps listings, whatever it is told
                fs.invalidate_cache()
            return remote_stamp(retry(shard.location, lambda: fs.info(path))) != shard.stamp
        size, _, *times = local_stamp(os.stat(shard.location)).split(":")
    except FileNotFoundError:
        return True
    listed_size, _, *listed_times = shard.stamp.split(":")
    return (size, times) != (listed_size, listed_times)


def _check_stamp(shard: Shard) -> None:
    if has_changed(shard):
        raise _changed(shard)


def _changed(shard: Shard) -> SourceChangedError:
    return SourceChangedError(
        f"{shard.source} changed while it was being read.",
        "Run again when it is complete. Write files under a hidden or .tmp name, and rename them when done.",
    )
