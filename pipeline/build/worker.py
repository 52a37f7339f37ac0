"""Tokenize one unit of the corpus, in a worker process. It is the same for every executor.

1. Hash the unit's files. The hashes become part of the unit's id.
2. For each batch: drop the takedowns and the lines of `corpus.drop_lines`, mask personal data, encode, append the rows
   to a part, and count.
3. Check that the files have not changed meanwhile, and write the receipt. A unit without one is tokenized again.
4. Check that no purge has started meanwhile. If one has, and the unit holds its documents, delete the unit's files.

A sample of the documents is also encoded with `tokenizers`, the reference engine. If the fast engine disagrees, the
worker records that in the output, where all other workers see it, and starts the unit again without the fast engine.

A large file is shared in one of two ways. If it can be read from the middle, it is cut into *pieces*, each of which is
a unit. If it is compressed, it is one unit that is stored in *segments*, each with an id and a receipt of its own.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from dataclasses import fields as dataclass_fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.build.part_search import PartSearch
from pipeline.build.takedowns import Takedowns, UnitFilter
from pipeline.build.writer import UnitWriter
from pipeline.config import EncodeConfig
from pipeline.encode.encoder import Encoder
from pipeline.errors import CorpusError
from pipeline.execution.scan import Scanner
from pipeline.memory import release_memory
from pipeline.output.ledger import Ledger, ledger_changed, read_revision
from pipeline.output.receipts import (
    UnitReceipt,
    key_of,
    receipt_path,
    segment_key,
    segment_prefix,
    unit_ids,
    with_blocklist,
)
from pipeline.output.recipe import Recipe
from pipeline.progress import advance, log
from pipeline.read.batch import Batch
from pipeline.read.fields import Fields
from pipeline.read.listing.archives import is_archive
from pipeline.read.masking import Masker
from pipeline.read.menus import drop_lines
from pipeline.read.reader import in_batches, read_unit, spans_of
from pipeline.read.records import FileBlock
from pipeline.read.segments import Segment, in_segments
from pipeline.read.shard import Identity, Shard, check_unchanged, identify, unsettled_seconds
from pipeline.read.spans import FileRange
from pipeline.read.units import Unit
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

# The timestamp of a file that was written within the last two seconds cannot prove that the file is unchanged, so each
# of its pieces would hash all of it again. From this size on, waiting for those seconds to pass is quicker.
_WORTH_WAITING_BYTES = 256 << 20


@dataclass(frozen=True)
class SplitFile:
    """What is computed once for a large file that several workers read: its hash, and the range of each piece."""

    identity: Identity
    spans: list[FileRange | None]


@dataclass(frozen=True)
class SegmentStride:
    """One worker's share of a large compressed file: every `count`-th segment, starting with number `index`."""

    segment_bytes: int
    index: int
    count: int
    # The numbers of the segments that the output already has.
    done: frozenset[int]

    def includes(self, segment: Segment) -> bool:
        return segment.number % self.count == self.index and segment.number not in self.done


@dataclass(frozen=True)
class UnitResult:
    """All that goes back to the driver. The tokens and the counts stay in the stored files."""

    # The ids of what was stored, by segment number. A unit without segments has one id, under 0.
    ids: dict[int, str]
    identities: list[Identity]


@dataclass
class Worker:
    """All that is needed to tokenize any unit of one run.

    The compiled tokenizer and the tables for counting are built on first use. A forked process inherits them, and a
    process that gets a pickled worker builds its own.
    """

    spec: Spec
    encoder: Encoder
    fields: Fields
    masker: Masker
    options: EncodeConfig
    recipe: Recipe
    storage: Storage
    part_bytes: int
    takedowns: Takedowns
    # The revision of the stored ledger from which `takedowns` was taken.
    ledger_revision: int
    # The ids whose files a `gc` may be deleting right now. A unit must not be written under one of them.
    pending_delete: frozenset[str]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields alone, without what was built from them."""
        return Worker, tuple(getattr(self, field.name) for field in dataclass_fields(self))

    def tokenize(self, unit: Unit, split: SplitFile | None, stride: SegmentStride | None) -> UnitResult:
        """Tokenize a unit, or with `stride` some of its segments, and store the parts and receipts."""
        identities = [split.identity] if split else [identify(shard) for shard in unit.shards]
        sources = dict(zip(unit.shards, identities, strict=True))
        span = split.spans[unit.piece] if split else None
        # Each of the workers on a compressed file reads all of it, and so reports only its share of the progress.
        readers = stride.count if stride else 1
        # A second attempt is made only if the fast engine is caught giving wrong ids.
        while True:
            blocks = read_unit(unit, span, self.fields, lambda size: advance(size // readers))
            try:
                if stride:
                    ids = self._store_segments(unit, stride, blocks, sources)
                else:
                    ids = {0: self._store(unit, self.key_of(unit), None, blocks, sources)}
                return UnitResult(ids, identities)
            except CorpusError:
                # A file that is still being written looks truncated. If that is the cause, report it as such.
                check_unchanged(sources)
                raise
            except DisagreementError:
                # With this file in place, `engines` returns the reference engine for the next attempt.
                write(self.storage, self._disagreement_path, unit.name.encode())

    def split(self, unit: Unit) -> SplitFile:
        """Hash the large file that this unit is from, and find where its pieces start."""
        shard = unit.shards[0]
        if shard.size > _WORTH_WAITING_BYTES:
            time.sleep(unsettled_seconds(shard))
        identity = identify(shard)
        try:
            return SplitFile(identity, spans_of(unit, self.fields) if unit.pieces > 1 else [None])
        finally:
            check_unchanged({shard: identity})

    def key_of(self, unit: Unit) -> str:
        """Return the key with which the unit's id starts. It is known without reading its files."""
        return key_of(unit, self.recipe.id, self.encoder.revision, self.masker.revision)

    def _store_segments(
        self, unit: Unit, stride: SegmentStride, blocks: Iterator[FileBlock], sources: dict[Shard, Identity]
    ) -> dict[int, str]:
        prefix = segment_prefix(self.key_of(unit), stride.segment_bytes)
        ids = {}
        for segment, segment_blocks in in_segments(blocks, stride.segment_bytes):
            if stride.includes(segment):
                key = segment_key(prefix, segment.number)
                ids[segment.number] = self._store(unit, key, segment, segment_blocks, sources)
        return ids

    def _store(
        self, unit: Unit, key: str, segment: Segment | None, blocks: Iterable[FileBlock], sources: dict[Shard, Identity]
    ) -> str:
        """Encode and store the blocks of a unit, or of one of its segments, and return the id that they got."""
        id = self._choose_id(key, sources)
        engine = self.engines().active
        counter = UnitCounter(self.spec, self.fields, self._token_counter, self._spot_checker)
        unit_filter = UnitFilter(self.takedowns, partial(self._mask_and_encode, engine))
        has_archive = any(is_archive(shard) for shard in sources)
        part_bytes = self.part_bytes * unit.scale  # The scale is above 1 in a huge corpus, to keep the parts few.
        with UnitWriter(self.storage, id, part_bytes, sort_by_source=has_archive) as writer:
            for batch in in_batches(blocks, self.fields):
                batch, framed = unit_filter.encode(batch)
                writer.add(batch, framed)
                counter.add(batch, framed)
            check_unchanged(sources)
            receipt = writer.finish(engine.name, sources, counter.finish(), segment, unit_filter)
        self._withdraw_if_purged_meanwhile(receipt)
        return id

    def _choose_id(self, key: str, sources: dict[Shard, Identity]) -> str:
        """Return the unit's id or, if a `gc` may be deleting the files of that id, the first free alias."""
        aliases = unit_ids(key, [identity.digest for identity in sources.values()])
        ids = (with_blocklist(alias, self.takedowns.digest) for alias in aliases)
        return next(id for id in ids if id not in self.pending_delete)

    def _mask_and_encode(self, engine: Engine, batch: Batch) -> tuple[Batch, Framed]:
        # Lines are dropped only here, because takedowns know a document by its whole text as the corpus has it.
        batch = self.masker(drop_lines(batch, self.fields.corpus))
        if not self.masker.markers or self.encoder.encodes_mask_markers:
            return self.encoder.encode(batch, engine, self.recipe.dtype)
        # Masking has put special tokens, such as <EMAIL>, into the text, each written as a private character.
        batch, framed = self.encoder.encode(batch, WithMarkers(engine, self._markers), self.recipe.dtype)
        # The statistics count these tokens as inserted, like an EOS, and not as the document's text.
        for token in self.masker.markers.values():
            token_id = self.spec.vocab[token]
            framed.inserted[token_id] = int(np.count_nonzero(framed.ids.values == token_id))
        return self.masker.without_markers(batch), framed

    def _withdraw_if_purged_meanwhile(self, receipt: UnitReceipt) -> None:
        """Delete the unit that was just stored if it holds a document that was purged after this run had planned.

        A share holds no lock, so a purge can overtake it. The purge writes the ledger before it lists the files to
        delete, and a worker writes its files before it looks at the ledger. So at least one of them sees the other.
        """
        if read_revision(self.storage) == self.ledger_revision:
            return
        purged = Takedowns.of(Ledger.read(self.storage).purged_entries, keep_copies=False)
        matches = PartSearch(Scanner(self.storage)).search(purged, receipt.parts)
        if purged.matches_any(receipt.unusable) or not all(found.is_clean for found in matches.values()):
            self.storage.delete([receipt_path(receipt.unit), *(file.path for file in receipt.files())])
            raise ledger_changed(self.storage)

    def prepare(self) -> None:
        """Build in the driver what every worker would otherwise build for itself after the fork."""
        _ = self._engines, self._token_counter, self._spot_checker
        if IS_OLD and self._engines.active.name != GigatokenEngine.name:
            log.warning(
                "`tokenizers` 0.23 is 5 to 60 times slower than 1.0 with this tokenizer. For a large corpus, install "
                "tokenmill in an environment of its own, without transformers"
            )
        release_memory()

    def engines(self) -> Engines:
        """Return the engines, with the fast one switched off if any worker has caught it giving wrong ids."""
        if self._engines.is_fast and (reason := self.disagreement()):
            self._engines.fall_back(reason)
        return self._engines

    def disagreement(self) -> str | None:
        """Say where a run with this recipe has caught the fast engine disagreeing with the reference, if one has."""
        unit_name = self.storage.read(self._disagreement_path)
        if unit_name is None:
            return None
        return f"the engines disagreed on a sampled document of {unit_name.decode(errors='replace')}"

    @property
    def _disagreement_path(self) -> str:
        return f"{PRIVATE}/distrusted/{self.recipe.id}"

    @property
    def _engine_options(self) -> EncodeConfig:
        return replace(self.options, special_tokens=self.encoder.special_tokens)

    @cached_property
    def _engines(self) -> Engines:
        preload(self.spec, self._engine_options)
        return choose_engines(self.spec, self._engine_options)

    @cached_property
    def _token_counter(self) -> TokenCounter:
        return TokenCounter(self.spec, self.encoder.framing, self.options.special_tokens)

    @cached_property
    def _spot_checker(self) -> SpotChecker:
        return SpotChecker(self.spec, self._engines, self._engine_options)

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.spec, self.masker.markers)
