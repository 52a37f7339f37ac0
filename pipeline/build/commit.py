"""Publish the units of a run as a new snapshot, once all of them are made.

1. If the current snapshot already has these units, and is valid, there is nothing to publish.
2. Add up the units' receipts (`gather.py`).
3. Refuse a result that has too many bad records or has lost too many documents. Judge the new and changed files
   (`evidence.py`), work out the statistics, and refuse a result that fails a gate. Such a run still gets a line in
   the history, and a report.
4. Write the statistics, the rejects, the tokenizer and the report to scratch files, and build the manifest.
5. Store the ledger of takedowns, and the caches that speed up the next run.
6. Hand everything to `output/publish.py`, which writes the snapshot's folder and then replaces `state.json`.
7. Add the run to the history (`history.py`).

Readers see no change until `state.json` is replaced. After a crash or a refusal, the next run finds all units, and
starts here.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import pyarrow as pa

from pipeline.build.changes import compare_sources, refuse_emptied
from pipeline.build.evidence import Evidence
from pipeline.build.gather import Totals, gather
from pipeline.build.history import STOPPED_REPORT, History, published_run, utc_now
from pipeline.build.pending_ledger import PendingLedger
from pipeline.build.phase import UnitTracker
from pipeline.build.tokenizer import ValidTokenizer
from pipeline.config import GatesConfig
from pipeline.encode.encoder import to_rows
from pipeline.errors import BusyError, DamagedError, DamagedWorkError, GateError, StorageError, plural, redact
from pipeline.output.manifest import (
    BlocklistInfo,
    Changes,
    EncoderInfo,
    EngineInfo,
    Manifest,
    SourceFile,
    TokenizerInfo,
    fingerprint_of,
)
from pipeline.output.output import Output
from pipeline.output.padding import padded
from pipeline.output.publish import describe_file, is_intact, publish, repair_copies
from pipeline.output.receipts import damage_path, owner_of
from pipeline.output.snapshot import NO_ROWS, PROFILES, REJECTS, REPORT, SOURCES, STATS, TOKENS, VALIDATION, Snapshot
from pipeline.output.state import INFO, Head
from pipeline.progress import log
from pipeline.read.batch import BatchBuilder
from pipeline.read.listing.files import Listing
from pipeline.read.listing.names import format_of
from pipeline.report.html import is_whole_report, render_report
from pipeline.stats.chat import refuse_templated_prompts
from pipeline.stats.counts import SourceCounts
from pipeline.stats.gates import JudgedDelivery, check_gates, check_records
from pipeline.stats.history import Run
from pipeline.stats.model import Delivery, Stats
from pipeline.stats.profiles import write_profiles
from pipeline.stats.sources import ratio, read_sources, write_sources
from pipeline.stats.summary import histogram_parquet, summarize, without_news
from pipeline.storage.parts import Part, checked_blocks, empty_part
from pipeline.storage.sealed import checksum_of, to_json
from pipeline.storage.storage import stage, this_process, write
from pipeline.tokenizer import library
from pipeline.tokenizer.export import export_tokenizer
from pipeline.version import FORMAT_VERSION, __version__

# `datasets` maps every part, and by default Linux allows a process 65,530 mappings.
_MOST_MAPPED_FILES = 60_000


@dataclass
class Commit:
    """The last step of a run. `head` and `previous` are the output as the run found it, which must still hold."""

    output: Output
    head: Head
    previous: Snapshot | None
    tokenizer: ValidTokenizer
    listing: Listing
    tracker: UnitTracker
    ledger: PendingLedger
    gates: GatesConfig

    def publish_if_changed(self) -> tuple[Manifest, bool]:
        """Return the manifest of the snapshot that is current afterwards, and whether that snapshot is new."""
        # Every unit that the previous snapshot lacks has been made by now, here or by another process.
        if self.tracker.missing(self.tracker.unpublished):
            raise DamagedWorkError(f"{self.output.root} has lost finished parts.", "Run again to remake them.")
        previous = self.previous
        if previous is None or self.reason_to_publish():
            return self._publish(self._gather()), True
        if self.tracker.unpublished:
            # Damaged units were made again. They have their old ids, and nearly always their old parts too.
            totals = self._gather()
            if not self._has_same_parts(previous.manifest, totals):
                return self._publish(totals), True
        self._keep(previous)
        return previous.manifest, False

    def reason_to_publish(self) -> str | None:
        """Say why the current snapshot will not do, or return None if it will."""
        if self.previous is None or self.head.lost:
            return "there is no readable snapshot"
        manifest = self.previous.manifest
        worker = self.tracker.worker
        if manifest.recipe != worker.recipe or manifest.units != self._ids:
            return "the rows change"
        if manifest.encoder.revision != worker.encoder.revision:
            return "an earlier release made the rows"
        if manifest.blocklist_digest != worker.takedowns.names.digest:
            return "the blocklist has changed"
        if not self._has_same_tokenizer_files(manifest):
            return "the tokenizer's settings or chat templates have changed"
        if not is_intact(self.previous) or not is_whole_report(worker.storage.read(f"{self.previous.folder}/{REPORT}")):
            return "the published snapshot is damaged"
        records = self.previous.read_json(STATS, Stats).records
        if ratio(records.rejected - records.blocked, records.read) > worker.fields.corpus.max_bad_fraction:
            return "corpus.max_bad_fraction has been lowered, so the run would fail as a first one would"
        return None

    @cached_property
    def _ids(self) -> list[str]:
        return self.tracker.snapshot_ids()

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        return {f"tokenizer/{name}": content for name, content in export_tokenizer(self.tokenizer.spec).items()}

    def _has_same_tokenizer_files(self, manifest: Manifest) -> bool:
        """A new role or chat template changes no row, and must still be published."""
        present = {name: checksum_of([content]) for name, content in self._tokenizer_files.items()}
        saved = {name: file.checksum for name, file in manifest.files.items() if name.startswith("tokenizer/")}
        # The recipe covers all that matters in this file, however it is formatted.
        for checksums in (present, saved):
            checksums.pop("tokenizer/tokenizer.json", None)
        return present == saved

    def _has_same_parts(self, manifest: Manifest, totals: Totals) -> bool:
        """Whether the snapshot has these parts, and does not credit them to an engine that is distrusted now."""
        return totals.parts == manifest.parts and self.tracker.take_inventory().accepts_engines(manifest.engine.units)

    def _gather(self) -> Totals:
        return gather(self.output.storage, self._ids, self.tracker.take_inventory(), self.tokenizer.spec.size)

    def _keep(self, snapshot: Snapshot) -> None:
        """Finish a run that publishes nothing. The gates still apply, since they may be new."""
        self.ledger.save(self._ids)
        repair_copies(self.output)
        self.tracker.digests.save_if_costly(self.listing.shards)
        self._history.save()
        # The only gate that is on by default judges new and changed files, and this run has none.
        if self.gates != GatesConfig():
            self._check_gates_again(snapshot)
        self._history.delete_stopped_report()

    def _check_gates_again(self, snapshot: Snapshot) -> None:
        """Apply the gates to a published snapshot, and record the run as stopped if one of them fails."""
        try:
            check_gates(read_sources(snapshot.read(SOURCES)), None, self.gates)
        except GateError as error:
            draft = msgspec.structs.replace(
                snapshot.manifest,
                previous=snapshot.number,
                restores=msgspec.UNSET,
                created=utc_now(),
                changes=Changes(added=0, changed=0, removed=0, unchanged=len(snapshot.manifest.sources)),
            )
            raise self._record_stopped_run(error, without_news(snapshot.read_json(STATS, Stats), None), draft) from None

    @cached_property
    def _history(self) -> History:
        return History(self.output.storage, self.head)

    def _record_stopped_run(self, error: GateError, stats: Stats, draft: Manifest) -> GateError:
        """Add a stopped run to the history and write its report. Return the error, which then names that report."""
        storage = self.output.storage
        run = Run.of(stats, time=draft.created, snapshot=None, previous=draft.previous, failed_gates=error.gates)
        page = render_report(stats, draft, self.tokenizer.validation, storage, self._history.ending_with(run), error)
        try:
            # The line comes first, because it is what tells the next run that there is a report to delete.
            self._history.save(run)
            write(storage, STOPPED_REPORT, page)
        except (OSError, StorageError) as cause:  # The failed gate is the more important news.
            log.warning("the report of the stopped run was not written: %s", cause)
            return error
        report = f"{self.output.root.rstrip('/')}/{STOPPED_REPORT}"
        recorded = GateError(error.message, f"{error.remedy}\nReport: {report}", error.gates)
        recorded.report = redact(report)
        return recorded

    def _publish(self, totals: Totals) -> Manifest:
        storage = self.output.storage
        sources = sorted(totals.tally.sources.values(), key=lambda counts: counts.source)
        self._refuse_bad_result(totals, sources)
        evidence = Evidence(totals.tally, self.previous, self.listing, self.tracker, self.gates)
        delivery = evidence.delivery()
        stats = self._summarize(totals, delivery)
        judged = JudgedDelivery(evidence.comparison, delivery.damage, self.output.root)
        try:
            check_gates(sources, self._sources_to_drift_from(), self.gates, judged)
        except GateError as error:
            # The report needs a manifest, although a stopped run gets neither a snapshot's number nor files.
            draft = self._manifest(number=0, totals=totals, stats=stats, staged={})
            raise self._record_stopped_run(error, stats, draft) from None
        number, replaces = self.output.next_number(self.head)
        staged = self._stage_files(number, totals, stats, sources)
        manifest = self._manifest(number, totals, stats, staged)
        # The report shows the manifest, so it cannot be among the files that the manifest lists.
        run = published_run(stats, manifest)
        page = render_report(stats, manifest, self.tokenizer.validation, storage, self._history.ending_with(run))
        staged[REPORT] = stage(storage, page)

        self.ledger.save(self._ids)
        self.tracker.digests.save(self.listing.shards)
        totals.save_sums(storage)
        if self.tokenizer.checked:
            self.tokenizer.checked.save(storage)
        self._history.delete_stopped_report()
        try:
            publish(self.output, self.head, manifest, replaces, staged)
        except FileNotFoundError:
            # If no `gc` or other commit has come between, the file is missing for some other reason.
            if self.head.allows(self.output.head()):
                raise
            raise BusyError(f"A gc removed the unfinished snapshot of {self.output.root}.", "Run again.") from None
        self._history.save(run)
        if len(manifest.parts) > _MOST_MAPPED_FILES:
            log.warning(
                "the output has %s parts. To load them all, raise the kernel's limit vm.max_map_count",
                f"{len(manifest.parts):,}",
            )
        return manifest

    def _refuse_bad_result(self, totals: Totals, sources: list[SourceCounts]) -> None:
        corpus = self.tracker.worker.fields.corpus
        if self.listing.shards:
            text_files = set()
            for counts in sources:
                # A name that gives no format is that of a file which was read as plain text.
                if counts.rejected and (format_of(counts.source, corpus).format or "text") == "text":
                    text_files.add(counts.source)
            check_records(sources, totals.tally.rejects, text_files, corpus)
        refuse_templated_prompts(totals.tally)
        if self.previous and self.previous.has(SOURCES):
            refuse_emptied(self.previous, self.listing, sources, corpus.max_removed_fraction)

    def _sources_to_drift_from(self) -> list[SourceCounts] | None:
        if self.gates.max_drift is None or self.head.current is None:
            return None
        if self.previous is None or not self.previous.has(SOURCES):
            raise GateError(
                f"gates.max_drift cannot compare with snapshot {self.head.current}, whose figures are damaged.",
                "Check the corpus yourself, and run once with gates.max_drift=null. Nothing was published.",
            )
        return read_sources(self.previous.read(SOURCES))

    def _summarize(self, totals: Totals, delivery: Delivery) -> Stats:
        worker = self.tracker.worker
        earlier = None
        if self.previous and self.previous.has(STATS):
            earlier = self.previous.read_json(STATS, Stats)
        mode = worker.options.special_tokens
        return summarize(totals.tally, self.tokenizer.spec, mode, worker.fields.corpus.id_field, earlier, delivery)

    def _stage_files(self, number: int, totals: Totals, stats: Stats, sources: list[SourceCounts]) -> dict[str, Path]:
        """Write the snapshot's files to scratch files, and return those by the names that they will have."""
        storage = self.output.storage
        contents = {
            INFO: to_json({"format_version": FORMAT_VERSION}),
            STATS: to_json(stats),
            VALIDATION: to_json(self.tokenizer.validation),
            SOURCES: write_sources(sources),
            PROFILES: write_profiles(totals.tally.profiles),
            TOKENS: histogram_parquet(totals.tally, self.tokenizer.spec),
            **self._tokenizer_files,
        }
        if not totals.parts:
            contents[NO_ROWS] = self._part_without_rows()
        # Padding gives a file another size in each snapshot, for the sake of tools that sync by size.
        staged = {name: stage(storage, padded(name, content, number)) for name, content in contents.items()}
        staged[REJECTS] = stage(storage, self._joined_rejects(totals.rejects))
        return staged

    def _part_without_rows(self) -> bytes:
        """Return an empty part with the right columns. `datasets` cannot open a dataset that has no file."""
        worker = self.tracker.worker
        no_records = BatchBuilder(worker.fields).build()
        batch, framed = worker.encoder.encode(no_records, worker.engines().reference, worker.recipe.dtype)
        return empty_part(to_rows(batch, framed))

    def _joined_rejects(self, files: list[Part]) -> Iterator[bytes]:
        """Yield the content of the units' reject files. If one is damaged, mark its unit to be made again."""
        for file in files:
            try:
                yield from checked_blocks(self.output.storage, file, "")
            except DamagedError as error:
                write(self.output.storage, damage_path(str(owner_of(file.path))), b"")
                raise DamagedWorkError(error.message, "Run again to remake it.") from None

    def _manifest(self, number: int, totals: Totals, stats: Stats, staged: dict[str, Path]) -> Manifest:
        worker = self.tracker.worker
        return Manifest(
            snapshot=number,
            previous=self.head.current,
            created=utc_now(),
            writer=this_process(),
            fingerprint=fingerprint_of(totals.parts),
            documents=stats.documents,
            tokens=stats.tokens,
            changes=compare_sources(self.previous, self.listing, self.tracker.digests).counts(),
            recipe=worker.recipe,
            tokenizer=self._tokenizer_info(),
            encoder=EncoderInfo(worker.encoder.name, worker.encoder.layout(), worker.encoder.revision),
            engine=self._engine_info(totals.engines),
            software=self._software(),
            corpus=self.listing.origin,
            passed_over={reason: len(paths) for reason, paths in self.listing.passed_over.items()},
            blocklist=self._blocklist_info(totals.blocked),
            files={name: describe_file(local) for name, local in staged.items()},
            parts=totals.parts,
            units=self._ids,
            sources=self._source_files(),
        )

    def _software(self) -> dict[str, str]:
        versions = {"tokenmill": __version__, "tokenizers": library.VERSION, "pyarrow": pa.__version__}
        masker = self.tracker.worker.masker
        # A correction to masking raises its revision. For an output that masks nothing, it stays 1.
        if masker.revision > 1:
            versions["masking"] = str(masker.revision)
        return versions

    def _tokenizer_info(self) -> TokenizerInfo:
        spec = self.tokenizer.spec
        role_ids = {role: id for role in spec.roles if (id := spec.role_id(role)) is not None}
        return TokenizerInfo(spec.files.origin, spec.size, role_ids, self.tokenizer.training)

    def _engine_info(self, units_by_engine: Counter[str]) -> EngineInfo:
        engines = self.tracker.worker.engines()
        if len(units_by_engine) == 1 and engines.active.name not in units_by_engine:
            (name,) = units_by_engine
            return EngineInfo(name, "the parts were made by an earlier run or by other tasks", dict(units_by_engine))
        # An engine that hands some texts to a second one is named "first+second".
        name, _, _ = engines.active.name.partition("+")
        return EngineInfo(name, engines.reason, dict(units_by_engine))

    def _blocklist_info(self, matched: set[str]) -> BlocklistInfo | None:
        """Describe the names that were dropped, and warn of those in `corpus.blocklist` that matched nothing."""
        request = self.ledger.request
        if unmatched := request.listed.hashes - matched:
            log.warning(
                "%s in corpus.blocklist matched the field %r of no record",
                plural(len(unmatched), "id"),
                request.id_field,
            )
        names = self.ledger.takedowns.names
        return BlocklistInfo(names.digest, len(names.hashes), len(matched)) if names.hashes else None

    def _source_files(self) -> list[SourceFile]:
        scales = {shard.source: unit.scale for unit in self.tracker.units for shard in unit.shards}
        digests = self.tracker.digests
        return [
            SourceFile(shard.source, shard.size, digests.of(shard), scales[shard.source])
            for shard in self.listing.shards
        ]
