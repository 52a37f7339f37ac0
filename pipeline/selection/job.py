"""What the jobs `select`, `pack` and `export` share: a selection, a folder, and the way from the one to the other."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeVar

import msgspec

from pipeline.config import MixConfig, PackConfig, SelectConfig
from pipeline.errors import OutdatedPlanError, SnapshotGoneError, StorageError
from pipeline.jobs import exchange
from pipeline.jobs.runner import Deferred, Executor, Submission
from pipeline.jobs.work import Work
from pipeline.output.derived import WORK, WORK_ORIGINS, DerivedFolder, DerivedManifest, Files, register
from pipeline.output.purged import Purged
from pipeline.output.purged_in import purged_in_result, records_for
from pipeline.output.recipe import digest
from pipeline.progress import log
from pipeline.selection import documents, signatures
from pipeline.selection.figures import SelectFigures
from pipeline.selection.holdout_ledger import HoldoutLedger, ledger_file_name
from pipeline.selection.losses import refuse_empty, refuse_shrinking
from pipeline.selection.overlap import Overlap
from pipeline.selection.select import Selection
from pipeline.selection.sources import Sources, open_sources
from pipeline.selection.spec import SelectionSpec
from pipeline.selection.split import warn_of_split
from pipeline.selection.too_long import RowLimit
from pipeline.storage.parts import Part
from pipeline.storage.sealed import to_json
from pipeline.storage.storage import Storage, write
from pipeline.version import FORMAT_VERSION, __version__

F = TypeVar("F", bound=SelectFigures)
# Raise this when the files or receipts of a phase change, so that a job does not resume from those of older code.
_WORK_REVISION = 3


class DerivedResult(msgspec.Struct, frozen=True, kw_only=True):
    """`figures` is the JSON that the folder's tokenmill.json has too. It is empty until the job has committed."""

    format_version: int = FORMAT_VERSION
    dir: str
    snapshot: int
    up_to_date: bool
    figures: dict[str, Any]
    status: Literal["published", "unchanged", "share_done", "submitted"]
    made: int = 0
    submission: Submission | None = None


@dataclass(frozen=True)
class Request:
    """What the user asks to select, before any snapshot is opened. `keep` results stay in the folder."""

    output: str | None
    snapshot: int | None
    select: SelectConfig
    mix: MixConfig
    keep: int
    pack: PackConfig | None = None

    def strategy(self, sources: Sources) -> str | None:
        """How the documents will be packed, if they will."""
        if self.pack is None or self.pack.strategy != "auto":
            return self.pack.strategy if self.pack else None
        return sources.pack_strategy


class DerivedJob(ABC, Generic[F]):
    """`trains`: a model is trained on the folder, so it remembers what it holds out."""

    trains = True
    is_temporary = False

    def __init__(self, folder: DerivedFolder[F], request: Request) -> None:
        self.folder = folder
        self.storage = folder.storage
        self._request = request
        self._was_damaged = False
        self._result: tuple[F, Files] | None = None
        self.before = folder.read()
        self._open_sources()

    def _open_sources(self) -> None:
        request = self._request
        sources = open_sources(request.mix, request.output, request.snapshot)
        if self.trains:
            sources.check_mix(request.mix)
        if request.pack and request.strategy(sources) == "best_fit" and sources.unsplittable:
            sources = replace(sources, limit=RowLimit(request.pack.length, request.pack.too_long))
        self.spec = SelectionSpec(sources, request.select, request.mix)
        self.settings = self.prepare() | self.spec.settings()
        self._origins = [source.origin for source in sources.inputs]
        # The order of the sources counts, and a digest sorts the keys of the settings.
        inputs = [(origin.name, origin.fingerprint, origin.recipe) for origin in self._origins]
        self.fingerprint = digest([self.folder.kind, inputs, self.settings])[:16]

    @abstractmethod
    def prepare(self) -> dict[str, Any]:
        """Check the job's own keys against `spec`. Returns all of them that decide the files."""

    @abstractmethod
    def write(self, selection: Selection) -> tuple[F, Files]:
        """Run the phases that follow the selection, and return the figures and the folder's files."""

    @abstractmethod
    def is_entry(self, name: str) -> bool:
        """Whether a reader starts from this file."""

    def warn(self, figures: F) -> None:
        """Of what the figures show that the user may not expect."""
        for each_filter in self.spec.filters:
            each_filter.warn(figures)
        warn_of_split(figures, self.spec.options)

    def start(self) -> Self:
        """Under the lock. The folder may have changed while the job waited for that."""
        self.before = self.folder.read()
        places = [source.snapshot.storage for source in self.spec.sources.inputs]
        self._holdout_ledger = None
        if self.trains:
            self._holdout_ledger = HoldoutLedger.of(self.before or self.folder.last_whole(), self.spec.options)
        # Tasks are cut by these sizes, so the files of a run with others are of no use.
        sizes = [documents.WINDOW, exchange.FAN_OUT, exchange.BAND, exchange.PASS_BYTES]
        ledger_file = self._holdout_ledger and self._holdout_ledger.file
        layout = digest([self.fingerprint, __version__, _WORK_REVISION, sizes, ledger_file])[:16]
        self.work = Work(self.storage, f"{WORK}/{layout}", fork=all(p.folder for p in (self.storage, *places)))
        # No receipt of an earlier attempt may vouch for a file.
        self._check_folder = f"{self.work.folder}/{uuid.uuid4().hex}"
        for place in places:
            self._register_with(place)
        return self

    def _register_with(self, output: Storage) -> None:
        try:
            if not self.is_temporary:
                register(output, self.storage)
        except (OSError, StorageError):
            log.warning("%s cannot be written to, so give its `purge` this folder as a key", output.root)

    def _require_unpurged(self) -> None:
        for source, origin in zip(self.spec.sources.inputs, self._origins, strict=True):
            if Purged.read(source.snapshot.storage).may_be_in(origin.snapshot, origin.fingerprint):
                self.folder.clear_work(self.work.folder)
                raise SnapshotGoneError(
                    f"Documents of snapshot {origin.snapshot} of {origin.output} have been purged.",
                    "Run `tokenmill purge` to its end, and use a later snapshot.",
                )

    def run(self, executor: Executor) -> None:
        """Select, write and check the files of the result, unless the folder has that result already."""
        self._result = None
        if self.before and self.before.fingerprint == self.fingerprint and self.folder.is_complete(self.before):
            return
        self.work = replace(self.work, executor=executor)
        write(self.storage, f"{self.work.folder}/{WORK_ORIGINS}", to_json(self._origins))
        self._require_unpurged()
        selection = self.spec.select(self.work, self._holdout_ledger)
        if self.trains:
            self._refuse_unfit_for_training(selection)
        figures, files = self.write(selection)
        if selection.held_out:
            files[ledger_file_name(selection.held_out)] = selection.held_out
        parts = [file for file in files.values() if isinstance(file, Part)]
        replace(self.work, folder=self._check_folder).check(parts)
        self._result = figures, files

    def _refuse_unfit_for_training(self, selection: Selection) -> None:
        # Dedup leaves no overlap, and a token budget may repeat documents anyway.
        if self.spec.options.dedup_mode == "off" and self.spec.mix.tokens is None:
            Overlap(self.work, selection.sources, selection.counts).refuse()
        refuse_empty(selection)
        if self.before is None:
            return
        names_a_snapshot = (self._request.snapshot or self.spec.sources.inputs[0].options.snapshot) is not None
        goes_back_on_purpose = names_a_snapshot and self._origins[0].snapshot < self.before.snapshot
        if not goes_back_on_purpose:
            refuse_shrinking(selection, self.before.figures)

    def plan_again(self, cause: OutdatedPlanError) -> None:
        """One damaged file costs its task. After a second, none is trusted."""
        if isinstance(cause, SnapshotGoneError):
            self.folder.clear_work(self.work.folder)
            self._open_sources()
        elif self._was_damaged:
            self.folder.clear_work()
            filters_use_signatures = any(each_filter.uses_signatures for each_filter in self.spec.filters)
            if self.spec.options.dedup_mode != "off" or filters_use_signatures:
                signatures.forget(self.spec.sources)
        else:
            self._was_damaged = True
        self.start()

    def commit(self, made: int) -> DerivedResult:
        self._require_unpurged()
        manifest = self.before
        if self._result:
            first = self._origins[0]
            new = DerivedManifest(
                kind=self.folder.kind,
                output=first.output,
                snapshot=first.snapshot,
                snapshot_fingerprint=first.fingerprint,
                fingerprint=self.fingerprint,
                sources=self._origins,
                settings=self.settings,
                figures=self._result[0],
            )
            manifest = self.folder.publish(self.before, new, self._result[1], self.is_entry)
        assert manifest is not None
        records = records_for(self.storage, {origin.name: origin.location for origin in self._origins})
        self.folder.tidy(
            manifest, self._request.keep, lambda old: not any(purged_in_result(self.storage, old, records))
        )
        self.warn(manifest.figures)
        return self._outcome("published" if self._result else "unchanged", manifest.figures, made)

    def unfinished(self, deferred: Deferred) -> DerivedResult:
        self._require_unpurged()
        return msgspec.structs.replace(
            self._outcome(deferred.status, {}, deferred.made), submission=deferred.submission
        )

    def _outcome(
        self, status: Literal["published", "unchanged", "share_done", "submitted"], figures: object, made: int
    ) -> DerivedResult:
        return DerivedResult(
            dir=self.storage.root,
            snapshot=self._origins[0].snapshot,
            up_to_date=status == "unchanged",
            figures=msgspec.to_builtins(figures),
            status=status,
            made=made,
        )
