"""Match the units of a corpus with the parts that an output already has."""

from collections.abc import Sequence

from pipeline.corpus.units import Unit
from pipeline.store.manifest import Manifest
from pipeline.store.parts import Part
from pipeline.store.receipts import (
    PARTS,
    damage_path,
    key_in,
    key_of,
    owner_of,
    parse_receipt,
    receipt_path,
    unit_ids,
)
from pipeline.store.storage import Storage
from pipeline.tokenizing.digests import Digests


class Inventory:
    """One listing of parts/. Units of the published snapshot cost no further request.

    Units that are `doomed`, or that a `distrusted` engine made, count as missing.
    """

    def __init__(
        self,
        storage: Storage,
        recipe_id: str,
        manifest: Manifest | None,
        digests: Digests,
        doomed: frozenset[str],
        distrusted: str | None,
    ) -> None:
        self._storage, self._recipe_id, self._digests = storage, recipe_id, digests
        self._doomed, self.distrusted = doomed, distrusted
        self._files = storage.files(PARTS)
        self._published: dict[str, list[Part]] = {}
        if manifest and distrusted not in (manifest.engine.units or [manifest.engine.name]):
            self._published = {id: [] for id in manifest.units}
            for part in manifest.parts:
                self._published[str(owner_of(part.path))].append(part)

    def has_whole(self, id: str, files: list[Part]) -> bool:
        sizes_match = all(file.path in self._files and self._files[file.path].size == file.bytes for file in files)
        return sizes_match and receipt_path(id) in self._files and damage_path(id) not in self._files

    def published(self, units: Sequence[Unit]) -> dict[Unit, str]:
        """The ids of the units that the published snapshot has, whole and for the same content."""
        return self._match(units, {id for id, parts in self._published.items() if self.has_whole(id, parts)})

    def finished(self, units: Sequence[Unit]) -> dict[Unit, str]:
        """The same for parts outside that snapshot: of a run that was stopped, or of other tasks."""
        keys = {key_of(unit, self._recipe_id) for unit in units}
        owners = (
            {owner for path in self._files if (owner := owner_of(path)) and key_in(owner) in keys} if keys else set()
        )
        ids = sorted(id for id in owners - self._doomed if receipt_path(id) in self._files)
        whole = set()
        for receipt in map(parse_receipt, ids, self._storage.read_many(map(receipt_path, ids))):
            if receipt and receipt.engine != self.distrusted and self.has_whole(receipt.unit, receipt.files()):
                self._digests.remember(receipt.sources)
                whole.add(receipt.unit)
        return self._match(units, whole)

    def _match(self, units: Sequence[Unit], ids: set[str]) -> dict[Unit, str]:
        keys = set(map(key_in, ids))
        candidates = {unit: key for unit in units if ids and (key := key_of(unit, self._recipe_id)) in keys}
        self._digests.learn(shard for unit in candidates for shard in unit.shards)
        found = {
            unit: next((id for id in unit_ids(key, map(self._digests.of, unit.shards)) if id in ids), None)
            for unit, key in candidates.items()
        }
        return {unit: id for unit, id in found.items() if id}
