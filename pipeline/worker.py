"""One unit of input in; its parts and their receipt out. The same for every executor."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from pipeline.config import Config
from pipeline.corpus.reader import Batch, read_unit, spans_of
from pipeline.corpus.shard import Identity, check_unchanged, identify, unsettled_seconds
from pipeline.corpus.spans import Span
from pipeline.corpus.units import Unit
from pipeline.errors import CorpusError
from pipeline.stats.counter import TokenCounter, count_records, count_sizes
from pipeline.stats.counts import Tally
from pipeline.stats.sample import Examiner, Sample
from pipeline.store.parts import Receipt, UnitWriter, damage_path, receipt_path, slot_of, to_arrow, unit_id
from pipeline.store.storage import Storage, write
from pipeline.tokenizer.framing import Framing
from pipeline.tokenizer.selection import Engines, choose_engines
from pipeline.tokenizer.spec import Spec

# Bytes of input consumed, bytes of text and tokens, since the last report.
Report = Callable[[int, int, int], None]
DISAGREEMENT = "gigatoken and tokenizers disagreed on a sampled document"
_WORTH_WAITING_BYTES = 256 << 20


class _DisagreementError(Exception):
    pass


@dataclass(frozen=True)
class Survey:
    """What all the pieces of a split file share."""

    identity: Identity
    spans: list[Span | None]


@dataclass(frozen=True)
class Made:
    """All that goes back to the driver. The counts are in the stored receipt."""

    id: str
    identities: list[Identity]
    engine: str


@dataclass
class Worker:
    """A forked process inherits the compiled tokenizer and tables; a spawned one builds its own."""

    spec: Spec
    framing: Framing
    config: Config
    recipe_id: str
    storage: Storage

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self.spec, self.framing, self.config, self.recipe_id, self.storage)

    @cached_property
    def engines(self) -> Engines:
        return choose_engines(self.spec, self.config.encode)

    @cached_property
    def _counter(self) -> TokenCounter:
        return TokenCounter(self.spec, self.framing, self.config.encode.special_tokens)

    @cached_property
    def _examiner(self) -> Examiner:
        return Examiner(self.spec, self.engines.reference, self.config.encode.special_tokens)

    def prepare(self) -> None:
        """Build now what every process would otherwise build for itself after the fork."""
        _ = self._counter, self._examiner

    def survey(self, unit: Unit, report: Report) -> Survey:
        shard = unit.shards[0]
        if shard.size > _WORTH_WAITING_BYTES:  # or every piece would hash the whole file again
            time.sleep(unsettled_seconds(shard))
        identity = identify(shard)
        try:
            return Survey(identity, spans_of(unit, self.config.corpus))
        finally:
            check_unchanged(shard, identity)

    def make(self, unit: Unit, survey: Survey | None, trust_gigatoken: bool, report: Report) -> Made:
        identities = [survey.identity] if survey else [identify(shard) for shard in unit.shards]
        id = unit_id(slot_of(unit, self.recipe_id), (identity.digest for identity in identities))
        span = survey.spans[unit.piece] if survey else None
        if not trust_gigatoken:
            self.engines.fall_back(DISAGREEMENT)
        try:
            receipt = self._write(id, unit, span, identities, report)
        except _DisagreementError:
            self.engines.fall_back(DISAGREEMENT)
            receipt = self._write(id, unit, span, identities, report)
        write(self.storage, receipt_path(id), msgspec.json.encode(receipt))
        self.storage.delete([damage_path(id)])
        return Made(id, identities, receipt.engine)

    def _write(self, id: str, unit: Unit, span: Span | None, identities: list[Identity], report: Report) -> Receipt:
        writer = UnitWriter(self.storage, id, int(self.config.output.part_mb * 1e6))
        tally, sample = Tally(self.spec.size), Sample()
        for shard in unit.shards:
            tally.source(shard.source)
        try:
            unreadable = None
            try:
                for batch in read_unit(unit, span, self.config.corpus):
                    tokens = self._add(batch, writer, tally)
                    self._check(sample.pick(batch.documents), tally)
                    report(batch.consumed, batch.text_bytes, tokens)
            except CorpusError as error:
                unreadable = error  # a file that is still being written looks truncated: say which it is
            for shard, identity in zip(unit.shards, identities, strict=True):
                check_unchanged(shard, identity)
            if unreadable:
                raise unreadable
            self._check(sample.top_up(), tally)
            parts, rejects = writer.finish()
        finally:
            writer.discard()
        return Receipt(
            unit=id,
            engine=self.engines.active.name,
            sources={shard.source: identity for shard, identity in zip(unit.shards, identities, strict=True)},
            parts=parts,
            rejects=rejects,
            counts=msgspec.Raw(msgspec.json.encode(tally.freeze())),
        )

    def _add(self, batch: Batch, writer: UnitWriter, tally: Tally) -> int:
        documents, keep_fields = batch.documents, self.config.corpus.keep_fields
        writer.add_rejects(batch.rejects)
        count_records(tally, batch, keep_fields)
        if not documents:
            return 0
        sides = zip(*(document.texts for document in documents), strict=True)
        texts = [self.engines.active.encode(list(side)) for side in sides]
        framed = self.framing.apply(texts, self.spec.dtype(self.config.output.dtype))
        writer.add_rows(to_arrow(documents, framed, keep_fields), len(framed.ids))
        self._counter.count(tally, documents, texts, framed, count_sizes(tally, documents, framed))
        return len(framed.ids)

    def _check(self, picked: list[tuple[int, str]], tally: Tally) -> None:
        if picked:
            if not self.engines.agree([text for _, text in picked]):
                raise _DisagreementError
            self._examiner.examine(tally, picked)
