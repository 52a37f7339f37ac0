"""Match the units of a corpus with the parts that an output already has."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from pipeline.config import CorpusConfig
from pipeline.corpus.segments import Segment, are_whole, segment_bytes
from pipeline.corpus.units import Unit
from pipeline.store.manifest import Manifest
from pipeline.store.parts import Part
from pipeline.store.receipts import (
    PARTS,
    damage_path,
    key_in,
    key_of,
    owner_of,
    read_receipts,
    receipt_path,
    segment_stem,
    split_blocklist,
    stem_in,
    unit_ids,
)
from pipeline.tokenizer.selection import REFERENCE
from pipeline.tokenizing.digests import Digests
from pipeline.tokenizing.screen import Screen


class Inventory:
    """One listing of parts/. Units of the published snapshot cost no further request.

    A unit has one id or, if it was made in segments, one for each. Those that are `doomed` count as
    missing, as do those that the `screen` does not admit and, with `exact_only`, all that a fast engine
    made. With `sealed_only`, what the first release made counts only if it is published.
    """

    def __init__(
        self,
        screen: Screen,
        recipe_id: str,
        corpus: CorpusConfig,
        manifest: Manifest | None,
        digests: Digests,
        doomed: frozenset[str],
        *,
        exact_only: bool,
        sealed_only: bool,
    ) -> None:
        self._screen, self._recipe_id, self._corpus, self._digests = screen, recipe_id, corpus, digests
        self._is_screened = manifest is not None and manifest.blocklist_digest == screen.blocklist.digest
        self._doomed, self._exact_only, self._sealed_only = doomed, exact_only, sealed_only
        self._files = screen.storage.files(PARTS)
        self._published: dict[str, list[Part]] = {}
        if manifest and self.trusts(manifest.engine.units or [manifest.engine.name]):
            self._published = {id: [] for id in manifest.units}
            for part in manifest.parts:
                self._published[str(owner_of(part.path))].append(part)
        self.segments_made: dict[Unit, dict[int, str]] = {}

    def trusts(self, engines: Iterable[str]) -> bool:
        return not self._exact_only or set(engines) <= {REFERENCE}

    def has_whole(self, id: str, files: list[Part]) -> bool:
        sizes_match = all(file.path in self._files and self._files[file.path].size == file.bytes for file in files)
        return sizes_match and receipt_path(id) in self._files and damage_path(id) not in self._files

    def published(self, units: Sequence[Unit]) -> dict[Unit, list[str]]:
        """The ids of the units that the published snapshot has, whole and for the same content."""
        matches = self._match(units, self._published, set)
        whole = {id for ids in matches.values() for id in ids if self.has_whole(id, self._published[id])}
        usable = whole if self._is_screened else self._screen.admitted(whole)
        return {unit: ids for unit, ids in matches.items() if usable.issuperset(ids)}

    def finished(self, units: Sequence[Unit]) -> dict[Unit, list[str]]:
        """The same for parts outside that snapshot: of a run that was stopped, or of other tasks."""
        stems = {stem for unit in units for stem in (stem_in(key_of(unit, self._recipe_id)), self._segment_stem(unit))}
        owners = (
            {owner for path in self._files if (owner := owner_of(path)) and stem_in(owner) in stems} if units else set()
        )
        ids = sorted(id for id in owners - self._doomed if receipt_path(id) in self._files)
        whole: dict[str, Segment | None] = {}
        for _, receipt, sealed in read_receipts(self._screen.storage, ids):
            if self._sealed_only and not sealed:
                continue
            if receipt and self.trusts([receipt.engine]) and self.has_whole(receipt.unit, receipt.files()):
                self._digests.remember(receipt.sources)
                whole[receipt.unit] = receipt.segment
        found = {}
        for unit, own in self._match(units, whole, self._screen.admitted).items():
            segments = [segment for id in own if (segment := whole[id])]
            if not segments or are_whole(segments):
                found[unit] = own
            elif not segments[-1].is_last or len(segments) <= segments[-1].number:
                self.segments_made[unit] = {segment.number: id for segment, id in zip(segments, own, strict=True)}
        return found

    def _segment_stem(self, unit: Unit) -> str | None:
        size = segment_bytes(unit, self._corpus)
        return None if size is None else segment_stem(key_of(unit, self._recipe_id), size)

    def _match(
        self, units: Sequence[Unit], ids: Iterable[str], admitted: Callable[[Iterable[str]], set[str]]
    ) -> dict[Unit, list[str]]:
        """Among `ids`, the unit's own for its present content, or else those of its segments."""
        known, by_stem = defaultdict(list), defaultdict(set)
        for id in ids:
            known[split_blocklist(id)[0]].append(id)
            by_stem[stem_in(id)].add(key_in(id))
        candidates = {}
        for unit in units if known else ():
            key = key_of(unit, self._recipe_id)
            ways = [
                sorted(by_stem.get(stem_in(key), set()) & {key}),
                sorted(by_stem.get(self._segment_stem(unit) or "", ())),
            ]
            if any(ways):
                candidates[unit] = ways
        self._digests.learn(shard for unit in candidates for shard in unit.shards)
        made = {}
        for unit, ways in candidates.items():
            digests = list(map(self._digests.of, unit.shards))
            for key in chain(*ways):
                made[key] = [id for plain in unit_ids(key, digests) for id in known.get(plain, ())]
        usable, found = admitted(chain(*made.values())), {}
        for unit, ways in candidates.items():
            for keys in ways:
                if own := list(filter(None, (next(filter(usable.__contains__, made[key]), "") for key in keys))):
                    found[unit] = own
                    break
        return found
