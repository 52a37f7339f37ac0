"""Checksums of the rows that blocked documents would have, by which their copies are known when they are gone.

A document without an id is blocked by its place. It would come back if it moved, so workers look out for those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from pipeline.arrays import Ragged
from pipeline.corpus.batch import Batch
from pipeline.corpus.blocklist import Blocklist, hash_of
from pipeline.corpus.items import place_name
from pipeline.errors import DamagedError, RefusedError, some
from pipeline.output.recipe import digest
from pipeline.storage.sealed import checksum_of, decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, write

# The number of tokens in each row, by their checksum.
Contents = dict[str, int]
_BY_ID = f"{PRIVATE}/blocked/by-id"
_BY_PLACE = f"{PRIVATE}/blocked/by-place"


class _Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """By the hash of the name under which each document is listed."""

    rows: dict[str, Contents]


def read_blocked(storage: Storage, blocklist: Blocklist, *, by_place_only: bool = False) -> Contents:
    """Of the documents that the list still has."""
    folders = [_BY_PLACE] if by_place_only else [_BY_PLACE, _BY_ID]
    paths = [path for folder in folders for path in storage.files(folder)] if blocklist.hashes else []
    contents: Contents = {}
    for path, data in zip(paths, storage.read_many(paths), strict=True):
        if (stored := decode_or_none(data, _Stored)) is None:
            raise DamagedError(f"{storage.root}/{path} is damaged.", "Delete it, and check the blocklist yourself.")
        for name in blocklist.hashes.intersection(stored.rows):
            contents |= stored.rows[name]
    return contents


def rows_among(ids: Ragged, contents: Contents) -> Iterator[tuple[int, str]]:
    """The place and the checksum of each row that is one of these."""
    for place in np.flatnonzero(np.isin(ids.lengths, list(contents.values()))).tolist():
        if (checksum := checksum_of([ids[place].tobytes()])) in contents:
            yield place, checksum


@dataclass
class BlockedRows:
    """Of one unit. `watched` has those that earlier runs blocked by their place."""

    blocklist: Blocklist
    watched: Contents
    _blocked: dict[str, _Stored] = field(default_factory=dict)
    _returned: dict[str, str] = field(default_factory=dict)

    def remember(self, blocked: Batch, ids: Ragged) -> None:
        for place, name in self.blocklist.find(blocked.names()).items():
            folder = _BY_ID if blocked.metadata["id"][place].is_valid else _BY_PLACE
            contents = self._blocked.setdefault(folder, _Stored({})).rows.setdefault(hash_of(name), {})
            contents[checksum_of([ids[place].tobytes()])] = len(ids[place])

    def look_at(self, batch: Batch, ids: Ragged) -> None:
        for place, checksum in rows_among(ids, self.watched) if self.watched else ():
            self._returned[checksum] = place_name(*batch.place(place), batch.metadata["id"][place].as_py())

    def finish(self, storage: Storage) -> None:
        """A copy beside a document that is still in its place is no return."""
        still_blocked = {c for stored in self._blocked.values() for contents in stored.rows.values() for c in contents}
        if returned := [name for checksum, name in self._returned.items() if checksum not in still_blocked]:
            raise RefusedError(
                f"A document that the blocklist names by its file or row would come back as {some(returned)}.",
                "List it under that name too. To let it come back, add corpus.restore_purged=true.",
            )
        for folder, stored in self._blocked.items():
            write(storage, f"{folder}/{digest(stored.rows)[:32]}.json", seal(stored, indented=False))
