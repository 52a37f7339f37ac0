"""Find which units of the corpus an output already has, so that a resume or a refresh tokenizes only the others.

No index says that. The files of a unit in `parts/` all start with its id, and the id says what the unit was made of:

    parts/3f9c0d1e5a7b42c8e6f1-b07d54a19c3e8f26d0aa-30a4a15b7b04cd89.json
          key                  content              takedowns

- The *key* hashes the recipe with the names and sizes of the unit's files. A listing of the corpus is enough for it.
- The *content* hashes the bytes of those files.
- The last piece is the digest of the takedowns that the unit was made with. Without any, it is left out.

A large compressed file is stored in segments, each with an id of its own. Their keys share the first 15 characters,
the *prefix*, and end with the segment's number.

So a unit is matched with the stored ids in steps, from cheap to costly:

1. Keep the ids that have the unit's key, or the prefix of its segments. If there are none, its files are not even read.
2. Hash the unit's files, and keep the ids that have this content.
3. Keep those that were made with this run's takedowns, or that a search shows to be untouched by the difference.

The unit's files must also be complete. One listing of `parts/` shows that for all units, by the files' sizes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from pipeline.build.digests import FileDigests
from pipeline.build.part_search import PartSearch
from pipeline.build.worker import Worker
from pipeline.execution.scan import Scanner
from pipeline.output.manifest import Manifest
from pipeline.output.receipts import (
    PARTS,
    UnitReceipt,
    damage_path,
    key_in,
    owner_of,
    prefix_in,
    read_receipts,
    receipt_path,
    segment_prefix,
    split_blocklist,
    unit_ids,
)
from pipeline.read.segments import Segment, cover_whole_file, segment_bytes
from pipeline.read.units import Unit
from pipeline.storage.parts import Part
from pipeline.storage.storage import Entry
from pipeline.tokenizer.engines.choice import REFERENCE


@dataclass
class Unpublished:
    """What was found outside the published snapshot."""

    # The ids of each unit that is done: one, or one for each of its segments.
    complete: dict[Unit, list[str]] = field(default_factory=dict)
    # For each unit that has only some of its segments, their ids by segment number.
    partial: dict[Unit, dict[int, str]] = field(default_factory=dict)


class _StoredKeys(NamedTuple):
    """The keys in the output that belong to one unit. It may have been stored in both ways, by different runs."""

    unsegmented: list[str]
    segments: list[str]


class Inventory:
    """The files in `parts/` at one moment. With `reference_only`, units that a fast engine made do not count."""

    def __init__(self, worker: Worker, search: PartSearch, digests: FileDigests, *, reference_only: bool) -> None:
        self._worker = worker
        self._search = search
        self._digests = digests
        self._reference_only = reference_only
        self._files = worker.storage.files(PARTS)

    def published(
        self, units: Sequence[Unit], manifest: Manifest, scanner: Scanner, *, has_same_takedowns: bool
    ) -> dict[Unit, list[str]]:
        """Return the ids of the units that can be taken over from the published snapshot.

        The manifest lists their parts, so unless the takedowns have changed, no receipt has to be read.
        """
        engines = manifest.engine.units or [manifest.engine.name]
        if manifest.encoder.revision != self._worker.encoder.revision or not self.accepts_engines(engines):
            return {}
        parts: dict[str, list[Part]] = {id: [] for id in manifest.units}
        for part in manifest.parts:
            parts[str(owner_of(part.path))].append(part)

        # Step 3 is left out here, because it is needed only if the takedowns have changed. Then it follows below.
        matches = self._match(units, parts.keys(), scanner, checks_takedowns=False)
        usable = {id for id in chain.from_iterable(matches.values()) if self.is_complete(id, parts[id])}
        if not has_same_takedowns:
            usable = self._search.reusable_units(self._worker.takedowns, usable, scanner)
        return {unit: ids for unit, ids in matches.items() if usable.issuperset(ids)}

    def unpublished(self, units: Sequence[Unit]) -> Unpublished:
        """Look for these units among all the others: those of a stopped run, of shares, or of an earlier snapshot."""
        segment_of: dict[str, Segment | None] = {}
        for receipt in self._valid_receipts(units):
            self._digests.add_stored(receipt.sources)
            segment_of[receipt.unit] = receipt.segment

        found = Unpublished()
        matches = self._match(units, segment_of.keys(), self._search.scanner.here(), checks_takedowns=True)
        for unit, ids in matches.items():
            segments = [segment for id in ids if (segment := segment_of[id])]
            if not segments or cover_whole_file(segments):
                found.complete[unit] = ids
            elif _lacks_segments(segments):
                found.partial[unit] = {segment.number: id for segment, id in zip(segments, ids, strict=True)}
            # Otherwise all segments are there but do not fit together, and the unit is made from the start.
        return found

    def accepts_engines(self, engines: Iterable[str]) -> bool:
        """Whether units that these engines made may be used."""
        return not self._reference_only or set(engines) <= {REFERENCE}

    def is_complete(self, id: str, files: list[Part]) -> bool:
        """Whether a unit has its receipt, has these files in their full sizes, and is not marked as damaged."""
        if receipt_path(id) not in self._files or damage_path(id) in self._files:
            return False
        return all(file.path in self._files and self._files[file.path].size == file.bytes for file in files)

    def receipt_stamp(self, id: str) -> Entry | None:
        """Return the size and time of a unit's receipt, which change if it is written again."""
        return self._files.get(receipt_path(id))

    def _valid_receipts(self, units: Sequence[Unit]) -> list[UnitReceipt]:
        """Read the receipts that may be of these units, and return those that a new snapshot can be built on."""
        prefixes = {prefix_in(self._worker.key_of(unit)) for unit in units}
        prefixes.update(self._segment_prefix(unit) for unit in units)
        ids = {id for path in self._files if (id := owner_of(path)) and prefix_in(id) in prefixes}
        ids -= self._worker.pending_delete
        with_receipt = sorted(id for id in ids if receipt_path(id) in self._files)
        receipts = []
        for id, receipt in read_receipts(self._worker.storage, with_receipt):
            if receipt is None or not receipt.has_counts:
                continue
            if self.accepts_engines([receipt.engine]) and self.is_complete(id, receipt.files()):
                receipts.append(receipt)
        return receipts

    def _match(
        self, units: Sequence[Unit], stored_ids: Collection[str], scanner: Scanner, *, checks_takedowns: bool
    ) -> dict[Unit, list[str]]:
        """Return for each unit its stored id, or else the ids of as many of its segments as are stored."""
        keys_of_unit = self._stored_keys(units, stored_ids)
        self._digests.hash_unknown((shard for unit in keys_of_unit for shard in unit.shards), scanner)
        candidates = self._ids_with_present_content(keys_of_unit, stored_ids)
        usable = set(chain.from_iterable(candidates.values()))
        if checks_takedowns:
            usable = self._search.reusable_units(self._worker.takedowns, usable)

        def usable_ids(keys: list[str]) -> list[str]:
            """Return one usable id for each of the keys that has any."""
            chosen = []
            for key in keys:
                chosen += [id for id in candidates[key] if id in usable][:1]
            return chosen

        matches = {}
        for unit, keys in keys_of_unit.items():
            ids = usable_ids(keys.unsegmented) or usable_ids(keys.segments)
            if ids:
                matches[unit] = ids
        return matches

    def _stored_keys(self, units: Sequence[Unit], stored_ids: Collection[str]) -> dict[Unit, _StoredKeys]:
        """Step 1: return the keys among the stored ids that belong to each unit. Units without any are left out."""
        if not stored_ids:
            return {}
        keys_by_prefix = defaultdict(set)
        for id in stored_ids:
            keys_by_prefix[prefix_in(id)].add(key_in(id))
        keys_of_unit = {}
        for unit in units:
            key = self._worker.key_of(unit)
            unsegmented = [key] if key in keys_by_prefix[prefix_in(key)] else []
            segments = sorted(keys_by_prefix[self._segment_prefix(unit)])
            if unsegmented or segments:
                keys_of_unit[unit] = _StoredKeys(unsegmented, segments)
        return keys_of_unit

    def _ids_with_present_content(
        self, keys_of_unit: dict[Unit, _StoredKeys], stored_ids: Collection[str]
    ) -> dict[str, list[str]]:
        """Step 2: return for each key the stored ids that were made from its files as they are now."""
        ids_without_takedowns = defaultdict(list)
        for id in stored_ids:
            plain_id, _ = split_blocklist(id)
            ids_without_takedowns[plain_id].append(id)
        candidates: dict[str, list[str]] = {}
        for unit, keys in keys_of_unit.items():
            digests = [self._digests.of(shard) for shard in unit.shards]
            for key in (*keys.unsegmented, *keys.segments):
                candidates[key] = []
                # A unit that was written while `gc` was deleting an earlier copy of it has an alias for its id.
                for plain_id in unit_ids(key, digests):
                    candidates[key] += ids_without_takedowns.get(plain_id, ())
        return candidates

    def _segment_prefix(self, unit: Unit) -> str:
        """Return the prefix of the keys of the unit's segments, or "" if it is not a unit that gets segments."""
        size = segment_bytes(unit, self._worker.fields.corpus)
        return "" if size is None else segment_prefix(self._worker.key_of(unit), size)


def _lacks_segments(segments: list[Segment]) -> bool:
    """Whether the file's last segment is missing from this sorted list, or one before it is."""
    last = segments[-1]
    return not last.is_last or len(segments) <= last.number
