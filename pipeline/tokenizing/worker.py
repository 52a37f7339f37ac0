"""One unit of input in; its parts and their receipt out. The same for every executor."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.config import EncodeConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.fields import Fields
from pipeline.corpus.listing.archives import is_archive
from pipeline.corpus.masking import Masker
from pipeline.corpus.reader import FileBlock, Segment, in_batches, in_segments, read_unit, spans_of
from pipeline.corpus.shard import Identity, Shard, check_unchanged, identify, unsettled_seconds
from pipeline.corpus.units import FileRange, Unit
from pipeline.encoders.encoder import Encoder
from pipeline.errors import CorpusError, TokenizerError
from pipeline.memory import release_memory
from pipeline.output.receipts import key_of, segment_key, segment_stem, unit_ids, with_blocklist
from pipeline.output.recipe import Recipe
from pipeline.progress import advance, log
from pipeline.stats.counter import TokenCounter, UnitCounter
from pipeline.stats.spot_checks import DisagreementError, SpotChecker
from pipeline.storage.storage import PRIVATE, Storage, write
from pipeline.tokenizer.engines.choice import Engines, choose_engines, preload
from pipeline.tokenizer.engines.giga import GigatokenEngine
from pipeline.tokenizer.engines.markers import Markers, WithMarkers
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import Framed
from pipeline.tokenizer.library import IS_OLD
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizing.blocked_rows import BlockedRows, Watched, texts_of
from pipeline.tokenizing.blocklist import withdraw_if_purged
from pipeline.tokenizing.writer import UnitWriter

_WORTH_WAITING_BYTES = 256 << 20


@dataclass(frozen=True)
class SplitFile:
    """What all the pieces of a large file share."""

    identity: Identity
    spans: list[FileRange | None]


@dataclass(frozen=True)
class Lane:
    """One of `count` workers on a large compressed file. It takes every `count`-th segment that is not `done`."""

    segment_bytes: int
    index: int
    count: int
    done: frozenset[int]


@dataclass(frozen=True)
class UnitResult:
    """All that goes back to the driver. `ids` is by segment. The counts are in the stored receipts."""

    ids: dict[int, str]
    identities: list[Identity]


@dataclass
class Worker:
    """A forked process inherits the compiled tokenizer and tables; a spawned one builds its own."""

    spec: Spec
    encoder: Encoder
    fields: Fields
    blocklist: Blocklist
    masker: Masker
    options: EncodeConfig
    recipe: Recipe
    storage: Storage
    part_bytes: int
    doomed: frozenset[str]
    watched: Watched

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def _engine_options(self) -> EncodeConfig:
        return replace(self.options, special_tokens=self.encoder.special_tokens)

    @cached_property
    def _engines(self) -> Engines:
        preload(self.spec, self._engine_options)
        return choose_engines(self.spec, self._engine_options)

    @cached_property
    def _counter(self) -> TokenCounter:
        return TokenCounter(self.spec, self.encoder.framing, self.options.special_tokens)

    @cached_property
    def _spot_checker(self) -> SpotChecker:
        return SpotChecker(self.spec, self._engines, self._engine_options)

    @property
    def _distrust_path(self) -> str:
        return f"{PRIVATE}/distrusted/{self.recipe.id}"

    def disagreement(self) -> str | None:
        """Where any run with this recipe has caught the fast engine giving other ids than the reference."""
        unit = self.storage.read(self._distrust_path)
        return (
            None if unit is None else f"the engines disagreed on a sampled document of {unit.decode(errors='replace')}"
        )

    def engines(self) -> Engines:
        if self._engines.is_fast and (reason := self.disagreement()):
            self._engines.fall_back(reason)
        return self._engines

    def prepare(self) -> None:
        """Build now what every process would otherwise build for itself after the fork."""
        _ = self._engines, self._counter, self._spot_checker
        if IS_OLD and self._engines.active.name != GigatokenEngine.name:
            log.warning(
                "`tokenizers` 0.23 is 5 to 60 times slower than 1.0 with this tokenizer. For a large corpus, install "
                "tokenmill in an environment of its own, without transformers"
            )
        release_memory()

    def split(self, unit: Unit) -> SplitFile:
        shard = unit.shards[0]
        if shard.size > _WORTH_WAITING_BYTES:  # or every piece would hash the whole file again
            time.sleep(unsettled_seconds(shard))
        identity = identify(shard)
        try:
            return SplitFile(identity, spans_of(unit, self.fields) if unit.pieces > 1 else [None])
        finally:
            check_unchanged({shard: identity})

    def key_of(self, unit: Unit) -> str:
        return key_of(unit, self.recipe.id, self.encoder.revision)

    def make(self, unit: Unit, split: SplitFile | None, lane: Lane | None) -> UnitResult:
        identities = [split.identity] if split else [identify(shard) for shard in unit.shards]
        sources = dict(zip(unit.shards, identities, strict=True))
        span = split.spans[unit.piece] if split else None
        while True:
            blocks = read_unit(unit, span, self.fields, lambda size: advance(size // (lane.count if lane else 1)))
            try:
                if lane is None:
                    return UnitResult({0: self._store(unit, self.key_of(unit), None, blocks, sources)}, identities)
                stem = segment_stem(self.key_of(unit), lane.segment_bytes)
                ids = {
                    segment.number: self._store(unit, segment_key(stem, segment.number), segment, own, sources)
                    for segment, own in in_segments(blocks, lane.segment_bytes)
                    if segment.number % lane.count == lane.index and segment.number not in lane.done
                }
                return UnitResult(ids, identities)
            except CorpusError:
                check_unchanged(sources)  # a file that is still being written looks truncated
                raise
            except DisagreementError:
                write(self.storage, self._distrust_path, unit.name.encode())

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.spec, self.masker.markers)

    def _encode(self, batch: Batch, engine: Engine) -> tuple[Batch, Framed]:
        """The markers that masking adds count as inserted, and not as text."""
        if not self.masker.markers or self.encoder.chat:
            return self.encoder.encode(batch, engine, self.recipe.dtype)
        batch, framed = self.encoder.encode(batch, WithMarkers(engine, self._markers), self.recipe.dtype)
        ids = map(self.spec.vocab.__getitem__, self.masker.markers.values())
        framed.inserted.update({id: int(np.count_nonzero(framed.ids.values == id)) for id in ids})
        return self.masker.without_markers(batch), framed

    def _without_blocked(self, batch: Batch, engine: Engine, blocked: BlockedRows) -> Batch:
        kept = self.blocklist.drop_blocked(batch)
        if kept.blocked:
            own = batch.take(np.array(sorted(self.blocklist.find(batch.names()))))
            blocked.remember(own, texts_of(own))
            with suppress(TokenizerError):  # that may be why it is listed
                own, framed = self._encode(self.masker(own), engine)
                blocked.remember(own, framed.ids)
        blocked.look_at(kept)
        return kept

    def _store(
        self, unit: Unit, key: str, segment: Segment | None, blocks: Iterable[FileBlock], sources: dict[Shard, Identity]
    ) -> str:
        ids = unit_ids(key, [identity.digest for identity in sources.values()])
        id = next(id for id in (with_blocklist(id, self.blocklist.digest) for id in ids) if id not in self.doomed)
        engine = self.engines().active
        counter = UnitCounter(self.spec, self.fields, self._counter, self._spot_checker)
        blocked = BlockedRows(self.blocklist, self.watched)
        with UnitWriter(self.storage, id, self.part_bytes * unit.scale, sorts=any(map(is_archive, sources))) as writer:
            for batch in in_batches(blocks, self.fields):
                batch, framed = self._encode(self.masker(self._without_blocked(batch, engine, blocked)), engine)
                blocked.look_at(batch, framed.ids)
                writer.add(batch, framed)
                counter.add(batch, framed)
            check_unchanged(sources)
            blocked.finish(self.storage)
            receipt = writer.finish(engine.name, {s.source: sources[s] for s in sources}, counter.finish(), segment)
        withdraw_if_purged(self.storage, receipt, self.blocklist, self.fields.corpus)
        return id
