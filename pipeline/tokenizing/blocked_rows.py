"""Checksums of blocked documents, by which their copies are known when they are gone.

Workers look out for purged documents, and for those that are blocked by their place, which would come back if they
moved. A document is known by its text, whatever the recipe, and by its ids, since a part has no more than those.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np

from pipeline.arrays import Ragged
from pipeline.corpus.batch import Batch
from pipeline.corpus.blocklist import Blocklist, hash_of
from pipeline.corpus.items import name_of_row
from pipeline.errors import DamagedError, RefusedError, some
from pipeline.output.recipe import digest
from pipeline.storage.sealed import checksum_of, decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, write

# The length of each document's text or ids, by their checksum.
Contents = dict[str, int]
# By the hash of the name under which each document is listed.
Named = dict[str, Contents]
BY_ID = f"{PRIVATE}/blocked/by-id"
BY_PLACE = f"{PRIVATE}/blocked/by-place"


class _Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rows: Named


def save_blocked(storage: Storage, folder: str, rows: Named) -> None:
    if rows:
        write(storage, f"{folder}/{digest(rows)[:32]}.json", seal(_Stored(rows), indented=False))


def read_blocked(storage: Storage, hashes: Collection[str], folders: tuple[str, ...] = (BY_PLACE, BY_ID)) -> Contents:
    """Of the documents that are listed under these hashes."""
    paths = [path for folder in folders for path in storage.files(folder)] if hashes else []
    contents: Contents = {}
    for path, data in zip(paths, storage.read_many(paths), strict=True):
        if (stored := decode_or_none(data, _Stored)) is None:
            raise DamagedError(f"{storage.root}/{path} is damaged.", "Delete it, and check the blocklist yourself.")
        for name in filter(hashes.__contains__, stored.rows):
            contents |= stored.rows[name]
    return contents


def content_of(rows: Ragged, place: int) -> Contents:
    return {checksum_of([rows[place].tobytes()]): len(rows[place])}


def rows_among(rows: Ragged, contents: Contents) -> Iterator[tuple[int, str]]:
    """The place and the checksum of each row that is one of these."""
    for place in np.flatnonzero(np.isin(rows.lengths, list(contents.values()))).tolist():
        if (checksum := checksum_of([rows[place].tobytes()])) in contents:
            yield place, checksum


def texts_of(batch: Batch) -> Ragged:
    return Ragged.side_by_side(list(map(Ragged.of, batch.texts)))


@dataclass(frozen=True)
class Watched:
    """What must not turn up under a name that the list lacks."""

    by_place: Contents = field(default_factory=dict)
    purged: Contents = field(default_factory=dict)

    @cached_property
    def contents(self) -> Contents:
        return self.by_place | self.purged


@dataclass
class BlockedRows:
    """Of one unit."""

    blocklist: Blocklist
    watched: Watched
    _blocked: dict[str, Named] = field(default_factory=dict)
    _found: dict[str, str] = field(default_factory=dict)

    def remember(self, blocked: Batch, rows: Ragged) -> None:
        for place, name in self.blocklist.find(blocked.names()).items():
            folder = BY_ID if blocked.metadata["id"][place].is_valid else BY_PLACE
            self._blocked.setdefault(folder, {}).setdefault(hash_of(name), {}).update(content_of(rows, place))

    def look_at(self, batch: Batch, ids: Ragged | None = None) -> None:
        """At the ids or, without them, at the texts."""
        if contents := self.watched.contents:
            for place, checksum in rows_among(texts_of(batch) if ids is None else ids, contents):
                self._found[checksum] = name_of_row(batch.names(), place)

    def finish(self, storage: Storage) -> None:
        """A copy beside a document that is still in its place is no return."""
        still_blocked = {c for named in self._blocked.values() for contents in named.values() for c in contents}
        moved = self.watched.by_place.keys() - still_blocked
        if returned := self._names_of(moved):
            raise RefusedError(
                f"A document that the blocklist names by its file or row would come back as {returned}.",
                "List it under that name too. To let it come back, add corpus.restore_purged=true.",
            )
        if copies := self._names_of(self.watched.purged):
            raise RefusedError(
                f"These have the very text of a purged document: {copies}.",
                "List them too: by their id, or as FILE:ROW if they have none. To let copies in, add "
                "purge.keep_copies=true.",
            )
        for folder, named in self._blocked.items():
            save_blocked(storage, folder, named)

    def _names_of(self, checksums: Collection[str]) -> str:
        return some(dict.fromkeys(name for checksum, name in self._found.items() if checksum in checksums))
