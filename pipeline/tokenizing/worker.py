"""One unit of input in; its parts and their receipt out. The same for every executor."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import msgspec

from pipeline.arrays import strings
from pipeline.config import EncodeConfig
from pipeline.corpus.archives import is_archive
from pipeline.corpus.batch import Batch
from pipeline.corpus.blocklist import Blocklist, hash_of
from pipeline.corpus.fields import Fields
from pipeline.corpus.reader import FileBlock, in_batches, read_unit, spans_of
from pipeline.corpus.segments import Segment, in_segments
from pipeline.corpus.shard import Identity, check_unchanged, identify, unsettled_seconds
from pipeline.corpus.spans import Span
from pipeline.corpus.units import Unit
from pipeline.encoders.encoder import Encoder, to_rows
from pipeline.errors import CorpusError
from pipeline.jobs.memory import release_memory
from pipeline.jobs.pool import Report
from pipeline.stats.chat import count_chat
from pipeline.stats.counter import TokenCounter, count_records
from pipeline.stats.counts import Tally
from pipeline.stats.sample import Examiner, Picked, Sample
from pipeline.store.parts import FileWriter, PartWriter
from pipeline.store.receipts import (
    PARTS,
    Receipt,
    damage_path,
    key_of,
    receipt_path,
    segment_key,
    segment_stem,
    unit_ids,
    with_blocklist,
)
from pipeline.store.recipe import Recipe
from pipeline.store.storage import PRIVATE, Storage, write
from pipeline.store.stored import seal
from pipeline.tokenizer.selection import Engines, choose_engines, counter_without_whitespace
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizing.sorting import SortingWriter

_WORTH_WAITING_BYTES = 256 << 20


class _DisagreementError(Exception):
    pass


@dataclass(frozen=True)
class SplitFile:
    """What all the pieces of a large file share."""

    identity: Identity
    spans: list[Span | None]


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
    options: EncodeConfig
    recipe: Recipe
    storage: Storage
    part_bytes: int
    doomed: frozenset[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def _engine_options(self) -> EncodeConfig:
        return replace(self.options, special_tokens=self.encoder.special_tokens)

    @cached_property
    def _engines(self) -> Engines:
        return choose_engines(self.spec, self._engine_options)

    @cached_property
    def _counter(self) -> TokenCounter:
        return TokenCounter(self.spec, self.encoder.framing, self.options.special_tokens)

    @cached_property
    def _examiner(self) -> Examiner:
        return Examiner(self.spec, counter_without_whitespace(self.spec, self._engine_options))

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
        _ = self._engines, self._counter, self._examiner
        release_memory()

    def split(self, unit: Unit, report: Report) -> SplitFile:
        shard = unit.shards[0]
        if shard.size > _WORTH_WAITING_BYTES:  # or every piece would hash the whole file again
            time.sleep(unsettled_seconds(shard))
        identity = identify(shard)
        try:
            return SplitFile(identity, spans_of(unit, self.fields) if unit.pieces > 1 else [None])
        finally:
            check_unchanged(shard, identity)

    def make(self, unit: Unit, split: SplitFile | None, lane: Lane | None, report: Report) -> UnitResult:
        identities = [split.identity] if split else [identify(shard) for shard in unit.shards]
        span, key = split.spans[unit.piece] if split else None, key_of(unit, self.recipe.id)
        while True:
            blocks = read_unit(unit, span, self.fields, lambda size: report(size // (lane.count if lane else 1), 0, 0))
            try:
                if lane is None:
                    return UnitResult({0: self._store(key, None, blocks, unit, identities, report)}, identities)
                stem, ids = segment_stem(key, lane.segment_bytes), {}
                for segment, own in in_segments(blocks, lane.segment_bytes):
                    if (number := segment.number) % lane.count == lane.index and number not in lane.done:
                        ids[number] = self._store(segment_key(stem, number), segment, own, unit, identities, report)
                return UnitResult(ids, identities)
            except CorpusError:
                _check_unchanged(unit, identities)  # a file that is still being written looks truncated
                raise
            except _DisagreementError:
                write(self.storage, self._distrust_path, unit.name.encode())

    def _store(
        self,
        key: str,
        segment: Segment | None,
        blocks: Iterable[FileBlock],
        unit: Unit,
        identities: list[Identity],
        report: Report,
    ) -> str:
        ids = unit_ids(key, [identity.digest for identity in identities])
        id = next(id for id in (with_blocklist(id, self.blocklist.digest) for id in ids) if id not in self.doomed)
        rows, rejects = PartWriter(self.storage, f"{PARTS}/{id}", self.part_bytes), FileWriter(self.storage)
        sorter = SortingWriter(self.storage, rows) if is_archive(unit.shards[0]) else None
        engine, tally, sample = self.engines().active, Tally(self.spec.size), Sample()
        blocked, unusable = set[str](), set[str]()
        try:
            for read, listed in map(self.blocklist.sift, in_batches(blocks, self.fields)):
                blocked |= listed
                batch, framed = self.encoder.encode(read, engine, self.recipe.dtype)
                if len(batch) < len(read):
                    unusable |= _ids_left_out(read, batch)
                rejects.write(msgspec.json.Encoder().encode_lines(batch.rejects))
                rejects.rows += len(batch.rejects)
                count_records(tally, batch, framed.ids, self.fields)
                if len(batch):
                    if sorter:
                        sorter.add(to_rows(batch, framed), batch.source_runs())
                    else:
                        rows.add(to_rows(batch, framed), len(framed.ids.values))
                    self._counter.count(tally, batch, framed)
                    count_chat(tally, batch, framed, self.spec)
                    self._check(sample.pick(batch), tally)
                    report(0, int(batch.sizes.sum()), len(framed.ids.values))
            _check_unchanged(unit, identities)
            self._check(sample.top_up(), tally)
            if sorter:
                sorter.flush()
            receipt = Receipt(
                unit=id,
                engine=engine.name,
                sources={shard.source: identity for shard, identity in zip(unit.shards, identities, strict=True)},
                parts=rows.finish(),
                rejects=rejects.store(f"{PARTS}/{id}", "rejects") if rejects.rows else None,
                counts=msgspec.Raw(msgspec.json.encode(tally.freeze())),
                segment=segment,
                blocked=sorted(blocked),
                unusable=sorted(unusable),
            )
        finally:
            for writer in (rows, rejects, sorter):
                if writer:
                    writer.discard()
        write(self.storage, receipt_path(id), seal(receipt, indented=False))
        self.storage.delete([damage_path(id)])
        return id

    def _check(self, picked: list[Picked], tally: Tally) -> None:
        if picked:
            engines, texts = self._engines, strings([document.text for document in picked])
            exact = engines.reference.encode(texts)
            if engines.is_fast and not engines.active.encode(texts).equals(exact):
                raise _DisagreementError
            self._examiner.examine(tally, picked, exact)


def _ids_left_out(read: Batch, encoded: Batch) -> set[str]:
    """Their hashes. The reason for such a reject may quote the record, so a blocklist must reach it too."""
    before, after = (Counter(batch.labels["id"].to_pylist()) for batch in (read, encoded))
    return set(map(hash_of, filter(None, before - after)))


def _check_unchanged(unit: Unit, identities: list[Identity]) -> None:
    for shard, identity in zip(unit.shards, identities, strict=True):
        check_unchanged(shard, identity)
