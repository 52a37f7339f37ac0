"""Match the units of a corpus with the parts that an output already has."""

from collections.abc import Iterable

import msgspec

from pipeline.corpus.shard import Identity, Shard, identify, listed_identity
from pipeline.corpus.units import Unit
from pipeline.progress import Progress
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.parts import (
    PARTS,
    Part,
    damage_path,
    owner_of,
    parse_receipt,
    receipt_path,
    slot_in,
    slot_of,
    unit_id,
)
from pipeline.store.storage import PRIVATE, write
from pipeline.version import FORMAT_VERSION

_STAMPS = f"{PRIVATE}/stamps.json"
_WORTH_SAVING_BYTES = 64 << 20
_COST_OF_A_FILE = 64 << 10


class _StampFile(msgspec.Struct):
    sources: dict[str, Identity]
    format_version: int = FORMAT_VERSION


class Digests:
    """The content digests of shards. A file is hashed only if its stamp is not one seen before."""

    def __init__(self, output: Output) -> None:
        self._storage = output.storage
        self._present: dict[tuple[str, str], Identity] = {}
        self._hashed = 0
        try:
            self.remember(msgspec.json.decode(self._storage.read(_STAMPS) or b"", type=_StampFile).sources)
        except ValueError:
            return  # it is only a cache

    def remember(self, sources: dict[str, Identity]) -> None:
        self._present.update({(source, known.stamp): known for source, known in sources.items() if known.stamp})

    def record(self, shard: Shard, identity: Identity) -> None:
        """Note what a shard was found to hold in this run."""
        self._present[shard.source, shard.stamp] = identity

    def _known(self, shard: Shard) -> Identity | None:
        return self._present.get((shard.source, shard.stamp)) or listed_identity(shard)

    def learn(self, shards: Iterable[Shard]) -> None:
        unknown = {shard.source: shard for shard in shards if self._known(shard) is None}.values()
        if unknown:
            with Progress("checking changed files", sum(shard.size for shard in unknown)) as progress:
                for shard in unknown:
                    self.record(shard, identify(shard))
                    self._hashed += shard.size + _COST_OF_A_FILE
                    progress.advance(shard.size)

    def of(self, shard: Shard) -> str:
        return (self._known(shard) or identify(shard)).digest

    def save(self, shards: list[Shard], *, only_if_costly: bool) -> None:
        """A run that changes nothing writes nothing, unless that would cost the next run dearly."""
        if only_if_costly and self._hashed < _WORTH_SAVING_BYTES:
            return
        known = {s.source: self._present.get((s.source, s.stamp)) for s in shards if not listed_identity(s)}
        trusted = {source: identity for source, identity in known.items() if identity and identity.stamp}
        write(self._storage, _STAMPS, msgspec.json.encode(_StampFile(trusted)))


class Inventory:
    """One listing of parts/. Units of the published snapshot cost no further request."""

    def __init__(self, output: Output, recipe_id: str, manifest: Manifest | None, digests: Digests) -> None:
        self._storage, self._recipe_id, self._digests = output.storage, recipe_id, digests
        self._files = self._storage.files(PARTS)
        self._published: dict[str, list[Part]] = {unit: [] for unit in manifest.units} if manifest else {}
        for part in manifest.parts if manifest else ():
            self._published[str(owner_of(part.path))].append(part)

    def has_whole(self, unit: str, files: list[Part]) -> bool:
        sizes_match = all(file.path in self._files and self._files[file.path].size == file.bytes for file in files)
        return sizes_match and receipt_path(unit) in self._files and damage_path(unit) not in self._files

    def published(self, units: list[Unit]) -> dict[Unit, str]:
        """The ids of the units that the published snapshot has, whole and for the same content."""
        return self._match(units, {unit for unit, parts in self._published.items() if self.has_whole(unit, parts)})

    def finished(self, units: list[Unit]) -> dict[Unit, str]:
        """The same for parts outside that snapshot: of a run that was stopped, or of other tasks."""
        slots = {slot_of(unit, self._recipe_id) for unit in units}
        owners = {owner for path in self._files if (owner := owner_of(path)) and slot_in(owner) in slots}
        whole = set()
        paths = [receipt_path(owner) for owner in sorted(owners)]
        for receipt in map(parse_receipt, self._storage.read_many(p for p in paths if p in self._files)):
            if receipt and self.has_whole(receipt.unit, receipt.files()):
                self._digests.remember(receipt.sources)
                whole.add(receipt.unit)
        return self._match(units, whole)

    def made(self, units: list[Unit]) -> dict[Unit, str]:
        published = self.published(units)
        return published | self.finished([unit for unit in units if unit not in published])

    def _match(self, units: list[Unit], ids: set[str]) -> dict[Unit, str]:
        slots = set(map(slot_in, ids))
        candidates = {unit: slot for unit in units if ids and (slot := slot_of(unit, self._recipe_id)) in slots}
        self._digests.learn(shard for unit in candidates for shard in unit.shards)
        wanted = {unit: unit_id(slot, map(self._digests.of, unit.shards)) for unit, slot in candidates.items()}
        return {unit: id for unit, id in wanted.items() if id in ids}
