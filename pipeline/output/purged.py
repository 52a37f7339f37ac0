"""purged.json: what an output remembers of its purges. It has hashes of ids, and nothing else of a document."""

import msgspec

from pipeline.errors import DamagedError
from pipeline.storage.sealed import decode, seal
from pipeline.storage.storage import Storage, write
from pipeline.version import FORMAT_VERSION

PURGED = "purged.json"


class Purged(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`listed` has the hashes of all purges' ids, and `removed` those of them that ever matched a record.
    They are ids from `id_field`, as are those in the rows of the `recipes`.

    `held` has the fingerprint of each snapshot that was dropped for holding one. `unchecked` has the
    snapshots that `gc` had deleted before a purge could look, and `renamed` those that held one under another name.
    """

    format_version: int = FORMAT_VERSION
    id_field: str = "id"
    recipes: list[str] = []
    listed: list[str] = []
    removed: list[str] = []
    held: dict[int, str] = {}
    unchecked: list[int] = []
    renamed: list[int] | msgspec.UnsetType = msgspec.UNSET  # stored only where needed: earlier releases refuse it

    @classmethod
    def read(cls, storage: Storage) -> "Purged":
        data = storage.read(PURGED)
        try:
            return cls() if data is None else decode(data, cls)
        except ValueError as error:
            raise DamagedError(
                f"{storage.root}/{PURGED} {error}.", "Delete it, and run `tokenmill purge` with the whole blocklist."
            ) from None

    def save(self, storage: Storage) -> None:
        if self.listed:
            write(storage, PURGED, seal(self))
        else:
            storage.delete([PURGED])

    def only(self, hashes: frozenset[str]) -> "Purged":
        return msgspec.structs.replace(
            self, listed=sorted(hashes.intersection(self.listed)), removed=sorted(hashes.intersection(self.removed))
        )

    def knows_names_in(self, recipe: str, snapshot: int) -> bool:
        """Whether a purged document would go by a listed name there."""
        return recipe in self.recipes and snapshot not in (self.renamed or ())

    def may_be_in(self, snapshot: int, fingerprint: str) -> bool:
        return self.held.get(snapshot) in (fingerprint, "") or snapshot in self.unchecked
