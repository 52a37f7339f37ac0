"""Once every unit is made: add up the receipts, apply the gates, and publish a snapshot."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain

import pyarrow as pa

from pipeline.config import GatesConfig
from pipeline.corpus.batch import BatchBuilder
from pipeline.corpus.listing.files import Listing
from pipeline.corpus.listing.names import format_of
from pipeline.encoders.encoder import to_rows
from pipeline.errors import BusyError, DamagedError, DamagedWorkError, GateError, plural
from pipeline.output.manifest import (
    BlocklistInfo,
    EncoderInfo,
    EngineInfo,
    Manifest,
    SourceFile,
    TokenizerInfo,
    fingerprint_of,
)
from pipeline.output.output import Output
from pipeline.output.padding import padded
from pipeline.output.publish import describe_file, is_whole, mend_copies, publish
from pipeline.output.receipts import damage_path, owner_of
from pipeline.output.snapshot import NO_ROWS, REJECTS, REPORT, SOURCES, STATS, TOKENS, VALIDATION, Snapshot
from pipeline.output.state import INFO, Head
from pipeline.progress import log
from pipeline.report.html import is_whole_report, render_report
from pipeline.stats.counts import SourceCounts
from pipeline.stats.gates import check_gates, check_records
from pipeline.stats.model import Stats
from pipeline.stats.sources import ratio, read_sources, write_sources
from pipeline.stats.summary import histogram_parquet, summarize
from pipeline.storage.parts import Part, checked_blocks, empty_part
from pipeline.storage.sealed import checksum_of, to_json
from pipeline.storage.storage import stage, this_process, write
from pipeline.tokenizer import library
from pipeline.tokenizer.export import export_tokenizer
from pipeline.tokenizing.changes import compare_sources, refuse_emptied
from pipeline.tokenizing.gather import Gathered, gather
from pipeline.tokenizing.phase import UnitTracker
from pipeline.tokenizing.tokenizer import ValidTokenizer
from pipeline.version import FORMAT_VERSION, __version__

_MOST_MAPPED_FILES = 60_000


@dataclass
class Commit:
    """`head` and `previous` are the output as the run found it. The commit fails if it has changed since."""

    output: Output
    head: Head
    previous: Snapshot | None
    tokenizer: ValidTokenizer
    listing: Listing
    tracker: UnitTracker
    gates: GatesConfig

    @cached_property
    def _ids(self) -> list[str]:
        return [id for unit in self.tracker.units for id in self.tracker.ids.get(unit, [""])]

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        return {f"tokenizer/{name}": content for name, content in export_tokenizer(self.tokenizer.spec).items()}

    def reason(self) -> str | None:
        """Why the published snapshot will not do, if it will not."""
        if self.previous is None or self.head.lost:
            return "there is no readable snapshot"
        manifest = self.previous.manifest
        worker = self.tracker.worker
        if manifest.recipe != worker.recipe or manifest.units != self._ids:
            return "the rows change"
        if manifest.encoder.revision != worker.encoder.revision:
            return "an earlier release made the rows"
        if manifest.blocklist_digest != worker.blocklist.digest:
            return "the blocklist has changed"
        # The recipe covers tokenizer.json. A new role or chat template changes no row, and must still be published.
        ignored = {"tokenizer/tokenizer.json": ""}
        present = {name: checksum_of([content]) for name, content in self._tokenizer_files.items()}
        saved = {name: file.checksum for name, file in manifest.files.items() if name.startswith("tokenizer/")}
        if present | ignored != saved | ignored:
            return "the tokenizer's settings or templates have changed"
        if not is_whole(self.previous) or not is_whole_report(worker.storage.read(f"{self.previous.folder}/{REPORT}")):
            return "the published snapshot is damaged"
        records = self.previous.read_json(STATS, Stats).records
        if ratio(records.rejected - records.blocked, records.read) > worker.fields.corpus.max_bad_fraction:
            return "corpus.max_bad_fraction has been lowered, so the run would fail as a first one would"
        return None

    def publish_if_changed(self) -> tuple[Manifest, bool]:
        """The manifest of the current snapshot afterwards, and whether that is a new one."""
        if self.tracker.missing(self.tracker.unpublished):
            raise DamagedWorkError(f"{self.output.root} has lost finished parts.", "Run again to remake them.")
        previous = self.previous
        is_same = self.reason() is None
        # A damaged unit that was made again has its old id, and nearly always its old parts.
        gathered = None if is_same and not self.tracker.unpublished else self._gather()
        if previous and is_same and (gathered is None or self._repeats(previous.manifest, gathered)):
            mend_copies(self.output)
            self.tracker.digests.save(self.listing.shards, only_if_costly=True)
            if self.gates != GatesConfig():
                check_gates(read_sources(previous.read(SOURCES)), None, self.gates)
            return previous.manifest, False
        return self._publish(gathered or self._gather()), True

    def _repeats(self, manifest: Manifest, gathered: Gathered) -> bool:
        return gathered.parts == manifest.parts and self.tracker.take_inventory().trusts(manifest.engine.units)

    def _gather(self) -> Gathered:
        inventory = self.tracker.take_inventory()
        return gather(self.output.storage, self._ids, inventory, self.tokenizer.spec.size)

    def _earlier_sources(self) -> list[SourceCounts] | None:
        if self.gates.max_drift is None or self.head.current is None:
            return None
        if self.previous is None or not self.previous.has(SOURCES):
            raise GateError(
                f"gates.max_drift cannot compare with snapshot {self.head.current}, whose figures are damaged.",
                "Check the corpus yourself, and run once with gates.max_drift=null. Nothing was published.",
            )
        return read_sources(self.previous.read(SOURCES))

    def _publish(self, gathered: Gathered) -> Manifest:
        worker = self.tracker.worker
        spec = self.tokenizer.spec
        storage = self.output.storage
        tally = gathered.tally
        shards = self.listing.shards
        corpus = worker.fields.corpus
        previous = self.previous
        sources = sorted(tally.sources.values(), key=lambda source: source.source)
        if shards:
            texts = {s.source for s in sources if s.rejected and (format_of(s.source, corpus)[0] or "text") == "text"}
            check_records(sources, tally.rejects, texts, corpus)
        if previous and previous.has(SOURCES):
            refuse_emptied(previous, self.listing, sources, corpus.max_removed_fraction)
        check_gates(sources, self._earlier_sources(), self.gates)
        earlier = previous.read_json(STATS, Stats) if previous and previous.has(STATS) else None
        stats = summarize(tally, spec, worker.options.special_tokens, corpus.id_field, earlier)
        contents = {
            INFO: to_json({"format_version": FORMAT_VERSION}),
            STATS: to_json(stats),
            VALIDATION: to_json(self.tokenizer.validation),
            SOURCES: write_sources(sources),
            TOKENS: histogram_parquet(tally, spec),
            **self._tokenizer_files,
            **({} if gathered.parts else {NO_ROWS: self._no_rows()}),
        }
        number, replaces = self.output.next_number(self.head)
        staged = {name: stage(storage, padded(name, content, number)) for name, content in contents.items()}
        staged[REJECTS] = stage(storage, chain.from_iterable(map(self._rejects_in, gathered.rejects)))
        scales = {shard.source: unit.scale for unit in self.tracker.units for shard in unit.shards}
        manifest = Manifest(
            snapshot=number,
            previous=self.head.current,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            writer=this_process(),
            fingerprint=fingerprint_of(gathered.parts),
            documents=stats.documents,
            tokens=stats.tokens,
            changes=compare_sources(previous, self.listing, self.tracker.digests).counts(),
            recipe=worker.recipe,
            tokenizer=TokenizerInfo(
                spec.files.origin,
                spec.size,
                {role: id for role in spec.roles if (id := spec.role_id(role)) is not None},
                self.tokenizer.training,
            ),
            encoder=EncoderInfo(worker.encoder.name, worker.encoder.layout(), worker.encoder.revision),
            engine=self._engine(gathered.engines),
            software={"tokenmill": __version__, "tokenizers": library.VERSION, "pyarrow": pa.__version__},
            corpus=self.listing.origin,
            passed_over={reason: len(paths) for reason, paths in self.listing.passed_over.items()},
            blocklist=self._blocklist(gathered.blocked),
            files={name: describe_file(local) for name, local in staged.items()},
            parts=gathered.parts,
            units=self._ids,
            sources=[SourceFile(s.source, s.size, self.tracker.digests.of(s), scales[s.source]) for s in shards],
        )
        staged[REPORT] = stage(storage, render_report(stats, manifest, self.tokenizer.validation, storage))
        self.tracker.digests.save(shards, only_if_costly=False)
        gathered.save_sums(storage)
        if self.tokenizer.checked:
            self.tokenizer.checked.save(storage)
        try:
            publish(self.output, self.head, manifest, replaces, staged)
        except FileNotFoundError:
            if self.head.allows(self.output.head()):
                raise
            raise BusyError(f"A gc removed the unfinished snapshot of {self.output.root}.", "Run again.") from None
        if len(manifest.parts) > _MOST_MAPPED_FILES:
            log.warning("%s parts: loading them all needs vm.max_map_count raised", f"{len(manifest.parts):,}")
        return manifest

    def _rejects_in(self, file: Part) -> Iterator[bytes]:
        try:
            yield from checked_blocks(self.output.storage, file, "")
        except DamagedError as error:
            write(self.output.storage, damage_path(str(owner_of(file.path))), b"")
            raise DamagedWorkError(error.message, "Run again to remake it.") from None

    def _blocklist(self, blocked: set[str]) -> BlocklistInfo | None:
        listed = self.tracker.worker.blocklist
        if unmatched := len(listed.hashes) - len(blocked):
            id_field = self.tracker.worker.fields.corpus.id_field
            log.warning("of the blocklist, %s matched the field %r of no record", plural(unmatched, "id"), id_field)
        return BlocklistInfo(listed.digest, len(listed.hashes), len(blocked)) if listed.hashes else None

    def _engine(self, used: Counter[str]) -> EngineInfo:
        engines = self.tracker.worker.engines()
        if len(used) == 1 and engines.active.name not in used:
            return EngineInfo(next(iter(used)), "the parts were made by an earlier run or by other tasks", dict(used))
        return EngineInfo(engines.active.name.partition("+")[0], engines.reason, dict(used))

    def _no_rows(self) -> bytes:
        worker = self.tracker.worker
        nothing = BatchBuilder(worker.fields).build()
        return empty_part(to_rows(*worker.encoder.encode(nothing, worker.engines().reference, worker.recipe.dtype)))
