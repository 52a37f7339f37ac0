"""Match the units of a corpus, by the digests of their shards, with the parts that an output already has."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain

import msgspec

from pipeline.corpus.reader import Segment, are_whole, segment_bytes
from pipeline.corpus.shard import Identity, Shard, identify, listed_identity
from pipeline.corpus.units import Unit
from pipeline.jobs.scan import Item, Scanner
from pipeline.output.manifest import Manifest
from pipeline.output.receipts import (
    PARTS,
    damage_path,
    key_in,
    owner_of,
    read_receipts,
    receipt_path,
    segment_stem,
    split_blocklist,
    stem_in,
    unit_ids,
)
from pipeline.storage.parts import Part
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Entry, write
from pipeline.tokenizer.engines.choice import REFERENCE
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.worker import Worker
from pipeline.version import FORMAT_VERSION

_STAMPS = f"{PRIVATE}/stamps.json"
_WORTH_SAVING_BYTES = 64 << 20
_COST_OF_A_FILE = 64 << 10


class _StampFile(msgspec.Struct, forbid_unknown_fields=True):
    sources: dict[str, Identity]
    format_version: int = FORMAT_VERSION


class Digests:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._storage = storage = scanner.storage
        self._present: dict[tuple[str, str], Identity] = {}
        self._hashed = 0
        if cache := decode_or_none(storage.read(_STAMPS), _StampFile):
            self.remember(cache.sources)

    def remember(self, sources: dict[str, Identity]) -> None:
        self._present.update({(source, known.stamp): known for source, known in sources.items() if known.stamp})

    def record(self, shard: Shard, identity: Identity) -> None:
        """Note what a shard was found to hold in this run."""
        self._present[shard.source, shard.stamp] = identity

    def _known(self, shard: Shard) -> Identity | None:
        return self._present.get((shard.source, shard.stamp)) or listed_identity(shard)

    def learn(self, shards: Iterable[Shard], scanner: Scanner | None = None) -> None:
        unknown = {shard.source: shard for shard in shards if self._known(shard) is None}.values()
        items = [Item(f"{shard.source} {shard.stamp}", shard.size + _COST_OF_A_FILE, shard) for shard in unknown]
        found = (scanner or self._scanner.here()).map("checking changed files", items, identify, Identity)
        for item, identity in zip(items, found, strict=True):
            self.record(item.value, identity)
            self._hashed += item.cost

    def of(self, shard: Shard) -> str:
        return (self._known(shard) or identify(shard)).digest

    def save(self, shards: list[Shard], *, only_if_costly: bool) -> None:
        """A run that changes nothing writes nothing, unless that would cost the next run dearly."""
        if only_if_costly and self._hashed < _WORTH_SAVING_BYTES:
            return
        known = {s.source: self._present.get((s.source, s.stamp)) for s in shards if not listed_identity(s)}
        trusted = {source: identity for source, identity in known.items() if identity and identity.stamp}
        write(self._storage, _STAMPS, seal(_StampFile(trusted), indented=False))


class Inventory:
    """One listing of parts/. Units of the published snapshot cost no further request.

    A unit has one id or, if it was made in segments, one for each. Those that are `doomed` count as
    missing, as do those that the `scan` does not admit and, with `exact_only`, all that a fast engine
    made.
    """

    def __init__(
        self,
        worker: Worker,
        scan: BlockedIdScan,
        manifest: Manifest | None,
        digests: Digests,
        scanner: Scanner,
        *,
        exact_only: bool,
    ) -> None:
        self._scanner = scanner
        self._worker = worker
        self._scan = scan
        self._digests = digests
        self._exact_only = exact_only
        self._has_same_list = manifest is not None and manifest.blocklist_digest == scan.blocklist.digest
        self._files = scan.storage.files(PARTS)
        self._published: dict[str, list[Part]] = {}
        self.segments_made: dict[Unit, dict[int, str]] = {}
        if manifest is None or manifest.encoder.revision != worker.encoder.revision:
            return
        if self.trusts(manifest.engine.units or [manifest.engine.name]):
            self._published = {id: [] for id in manifest.units}
            for part in manifest.parts:
                self._published[str(owner_of(part.path))].append(part)

    def trusts(self, engines: Iterable[str]) -> bool:
        return not self._exact_only or set(engines) <= {REFERENCE}

    def has_whole(self, id: str, files: list[Part]) -> bool:
        sizes_match = all(file.path in self._files and self._files[file.path].size == file.bytes for file in files)
        return sizes_match and receipt_path(id) in self._files and damage_path(id) not in self._files

    def stamp_of(self, id: str) -> Entry | None:
        """It changes if the unit's receipt does."""
        return self._files.get(receipt_path(id))

    def published(self, units: Sequence[Unit]) -> dict[Unit, list[str]]:
        """The ids of the units that the published snapshot has, whole and for the same content."""
        matches = self._match(units, self._published, set)
        whole = {id for ids in matches.values() for id in ids if self.has_whole(id, self._published[id])}
        usable = whole if self._has_same_list else self._scan.admitted(whole, self._scanner)
        return {unit: ids for unit, ids in matches.items() if usable.issuperset(ids)}

    def finished(self, units: Sequence[Unit]) -> dict[Unit, list[str]]:
        """The same for parts outside that snapshot: of a run that was stopped, or of other tasks."""
        stems = {stem_in(self._worker.key_of(unit)) for unit in units} | set(map(self._segment_stem, units))
        owners = {owner for path in self._files if (owner := owner_of(path)) and stem_in(owner) in stems}
        ids = sorted(id for id in owners - self._worker.doomed if receipt_path(id) in self._files)
        whole: dict[str, Segment | None] = {}
        for _, receipt in read_receipts(self._scan.storage, ids):
            if (
                receipt
                and receipt.has_counts
                and self.trusts([receipt.engine])
                and self.has_whole(receipt.unit, receipt.files())
            ):
                self._digests.remember(receipt.sources)
                whole[receipt.unit] = receipt.segment
        found = {}
        for unit, own in self._match(units, whole, self._scan.admitted).items():
            segments = [segment for id in own if (segment := whole[id])]
            if not segments or are_whole(segments):
                found[unit] = own
            elif not segments[-1].is_last or len(segments) <= segments[-1].number:
                self.segments_made[unit] = {segment.number: id for segment, id in zip(segments, own, strict=True)}
        return found

    def _segment_stem(self, unit: Unit) -> str:
        size = segment_bytes(unit, self._worker.fields.corpus)
        return "" if size is None else segment_stem(self._worker.key_of(unit), size)

    def _match(
        self, units: Sequence[Unit], ids: Collection[str], admitted: Callable[[Iterable[str]], set[str]]
    ) -> dict[Unit, list[str]]:
        """Among `ids`, the unit's own for its present content, or else those of its segments."""
        ways = self._ways(units, ids)
        self._digests.learn((shard for unit in ways for shard in unit.shards), self._scanner)
        with_any_list = defaultdict(list)
        for id in ids:
            with_any_list[split_blocklist(id)[0]].append(id)
        candidates = {}
        for unit in ways:
            digests = list(map(self._digests.of, unit.shards))
            for key in chain(*ways[unit]):
                candidates[key] = [id for plain in unit_ids(key, digests) for id in with_any_list.get(plain, ())]
        usable = admitted(chain(*candidates.values()))
        chosen = {key: next((id for id in own if id in usable), None) for key, own in candidates.items()}
        found = {}
        for unit in ways:
            for keys in ways[unit]:
                if own := list(filter(None, map(chosen.get, keys))):
                    found[unit] = own
                    break
        return found

    def _ways(self, units: Sequence[Unit], ids: Collection[str]) -> dict[Unit, list[list[str]]]:
        """The keys under which each unit may have been made: whole, or in segments."""
        if not ids:
            return {}
        keys_by_stem = defaultdict(set)
        for id in ids:
            keys_by_stem[stem_in(id)].add(key_in(id))
        ways = {}
        for unit in units:
            key = self._worker.key_of(unit)
            whole = [key] if key in keys_by_stem[stem_in(key)] else []
            segments = sorted(keys_by_stem[self._segment_stem(unit)])
            if whole or segments:
                ways[unit] = [whole, segments]
        return ways
