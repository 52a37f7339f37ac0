"""The job that `select`, `pack` and `export` have in common: from outputs to a new snapshot of a derived folder.

1. The constructor opens the sources, checks the keys, and computes the *fingerprint*: a hash of the sources' rows and
   of every setting that decides the result.
2. `start` is called under the folder's lock. It reads the folder's current result, and names the work folder.
3. `run` does nothing if the current result has this fingerprint and is complete. Otherwise it selects the documents,
   has the subclass `write` its files, and reads those once more to check them.
4. `commit` publishes the files, and deletes the work.

The work folder is named after the fingerprint, so a job that is started again after a kill finds its finished tasks.
A purge may overtake a job at any time. The job checks for that before its work and again before its commit.
"""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeVar

import msgspec

from pipeline.config import MixConfig, PackConfig, SelectConfig
from pipeline.errors import OutdatedPlanError, SnapshotGoneError, StorageError
from pipeline.execution import exchange
from pipeline.execution.runner import Deferred, Executor, Submission
from pipeline.execution.work import Work
from pipeline.output.derived import WORK, WORK_ORIGINS, DerivedFolder, DerivedManifest, Files, register
from pipeline.output.derived.garbage import tidy
from pipeline.output.derived.publish import publish
from pipeline.output.ledger import Ledger
from pipeline.output.purged_in import ledgers_for, purged_in_result
from pipeline.output.recipe import digest
from pipeline.output.snapshot import Snapshot
from pipeline.progress import log
from pipeline.selection import documents, signatures
from pipeline.selection.figures import SelectFigures
from pipeline.selection.holdout_ledger import HoldoutLedger, ledger_file_name
from pipeline.selection.losses import refuse_empty, refuse_shrinking
from pipeline.selection.select import Selection
from pipeline.selection.sources import open_sources
from pipeline.selection.spec import SelectionSpec
from pipeline.selection.stage_snapshots import on_earlier_snapshots, with_earlier_draw
from pipeline.selection.too_long import RowLimit
from pipeline.storage.parts import Part
from pipeline.storage.sealed import to_json
from pipeline.storage.storage import Storage, write
from pipeline.version import FORMAT_VERSION, __version__

F = TypeVar("F", bound=SelectFigures)
# Raise this when the files or receipts of a phase change, so that a job does not resume from those of older code.
_WORK_REVISION = 5


# How a job has ended. With the last two, another process will commit.
JobStatus = Literal["published", "unchanged", "share_done", "submitted"]


class DerivedResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `pack` and `export` return. `number`, `path` and `figures` are empty until the job has committed."""

    format_version: int = FORMAT_VERSION
    dir: str
    # The snapshot of the output that the result was made from. In a mix, it is the first source's.
    snapshot: int
    # The result's own snapshot number in `dir`.
    number: int | None = None
    # The folder from which a trainer opens the result. For a pack, that is its snapshot, which later packs leave alone.
    path: str | None = None
    # Whether the folder had this result already.
    up_to_date: bool
    # The same counts as in the folder's tokenmill.json.
    figures: dict[str, Any]
    status: JobStatus
    # How many tasks were run.
    made: int = 0
    submission: Submission | None = None


@dataclass(frozen=True)
class Request:
    """What the user asks to select, before any snapshot is opened.

    `snapshot` is that of `output`. With `keep`, the job ends by deleting all but that many of the folder's snapshots.
    """

    output: str | None
    snapshot: int | None
    select: SelectConfig
    mix: MixConfig
    keep: int | None
    pack: PackConfig | None = None


class DerivedJob(ABC, Generic[F]):
    """The base of the three jobs. A subclass implements `prepare`, `write` and `is_entry`. `F` is its figures' type."""

    # Whether a model is trained on the folder. If so, it remembers what it has held out, and refuses a poor result.
    trains = True
    # Whether the folder is deleted after the job, so that the outputs need not know of it.
    is_temporary = False

    def __init__(self, folder: DerivedFolder[F], request: Request) -> None:
        self.folder = folder
        self.storage = folder.storage
        self._request = request
        self._was_damaged = False
        self._result: tuple[F, Files] | None = None
        # The folder's current result. It is read here too, so that a wrong folder is refused before it is locked.
        self.before = folder.read()
        self._open_sources()

    def _open_sources(self) -> None:
        request = self._request
        mix = on_earlier_snapshots(request.mix, self.before, self.storage.root) if self.trains else request.mix
        sources = open_sources(mix, request.output, request.snapshot)
        if self.trains:
            sources.check_mix(request.mix)
        if request.pack and sources.unsplittable:
            sources = replace(sources, limit=RowLimit.of(request.pack.resolved(sources.pack_strategy)))
        options = with_earlier_draw(request.select, mix, sources, self.before) if self.trains else request.select
        self.spec = SelectionSpec(sources, options, request.mix)
        self.settings = self.prepare() | self.spec.settings()
        self._origins = [source.origin for source in sources.inputs]
        # The sources are hashed as a list because their order counts. That of the settings' keys does not.
        inputs = [(origin.name, origin.fingerprint, origin.recipe) for origin in self._origins]
        self.fingerprint = digest([self.folder.kind, inputs, self.settings])[:16]

    @abstractmethod
    def prepare(self) -> dict[str, Any]:
        """Check the job's own keys against `spec`. Returns those that decide the files, with their values."""

    @abstractmethod
    def write(self, selection: Selection) -> tuple[F, Files]:
        """Run the phases that follow the selection, and return the figures and the folder's files."""

    @abstractmethod
    def is_entry(self, name: str) -> bool:
        """Return whether a reader starts from this file, so that the result does not open while it is missing."""

    def warn(self, figures: F) -> None:
        """Log a warning for anything in the figures that the user may not expect."""
        for each_filter in self.spec.filters:
            each_filter.warn(figures)

    def start(self) -> Self:
        """Prepare to run. This is called under the lock, and the folder may have changed since the constructor."""
        self.before = self.folder.read()
        outputs = [source.snapshot.storage for source in self.spec.sources.inputs]
        self._holdout_ledger = None
        if self.trains:
            self._holdout_ledger = HoldoutLedger.of(self.before, self.spec.options)
        # These sizes decide how tasks are cut, so work that was done with other sizes cannot be resumed.
        sizes = [documents.WINDOW, exchange.FAN_OUT, exchange.BAND, exchange.PASS_BYTES]
        ledger_file = self._holdout_ledger and self._holdout_ledger.file
        work_name = digest([self.fingerprint, __version__, _WORK_REVISION, sizes, ledger_file])[:16]
        # Workers may be forked only if no bucket is in use, because s3fs does not survive a fork.
        all_on_disk = all(storage.folder for storage in (self.storage, *outputs))
        self.work = Work(self.storage, f"{WORK}/{work_name}", fork=all_on_disk)
        # The final check gets a new folder each time, or an earlier attempt's receipts would vouch for the files.
        self._check_folder = f"{self.work.folder}/{uuid.uuid4().hex}"
        for output in outputs:
            self._register_with(output)
        return self

    def _register_with(self, output: Storage) -> None:
        try:
            if not self.is_temporary:
                register(output, self.storage)
        except (OSError, StorageError):
            log.warning("%s cannot be written to, so give its `purge` this folder as a key", output.root)

    def _require_unpurged(self) -> None:
        """Stop if a source's snapshot may have purged documents, and delete the work, which may have copies of them."""
        for source, origin in zip(self.spec.sources.inputs, self._origins, strict=True):
            if Ledger.read(source.snapshot.storage).may_have_held_purged(origin.snapshot, origin.fingerprint):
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
        if selection.new_ledger:
            files[ledger_file_name(selection.new_ledger)] = selection.new_ledger
        parts = [file for file in files.values() if isinstance(file, Part)]
        replace(self.work, folder=self._check_folder).check(parts)
        self._result = figures, files
        self.spec.split.warn_of_size(selection.drawn, selection.drawn + selection.undrawn)

    def _refuse_unfit_for_training(self, selection: Selection) -> None:
        refuse_empty(selection)
        if self.before is None:
            return
        names_a_snapshot = (self._request.snapshot or self.spec.sources.inputs[0].options.snapshot) is not None
        goes_back_on_purpose = names_a_snapshot and self._origins[0].snapshot < self.before.snapshot
        if not goes_back_on_purpose:
            refuse_shrinking(selection, self.before.figures)

    def plan_again(self, cause: OutdatedPlanError) -> None:
        """Start again, after a source's snapshot was deleted or a work file was found damaged.

        The first damaged file costs only its task, which runs again. After a second, no work file is trusted.
        """
        if isinstance(cause, SnapshotGoneError):
            self.folder.clear_work(self.work.folder)
            self._open_sources()
        elif self._was_damaged:
            self.folder.clear_work()
            if self.spec.signers(self.spec.filters):
                signatures.forget(self.spec.sources)
        else:
            self._was_damaged = True
        self.start()

    def commit(self, made: int) -> DerivedResult:
        """Publish the result if there is a new one, and clean up. `made` counts the tasks that were run."""
        self._require_unpurged()
        if self._result is None:
            assert self.before is not None
            manifest = self.before
        else:
            figures, files = self._result
            manifest = publish(self.folder, self.before, self._draft_manifest(figures), files, self.is_entry)

        ledgers = ledgers_for(self.storage, {origin.name: origin.location for origin in self._origins})

        def holds_nothing_purged(earlier: DerivedManifest[Any]) -> bool:
            return not any(purged_in_result(self.storage, earlier, ledgers))

        tidy(self.folder, manifest, self._request.keep, holds_nothing_purged)
        self.warn(manifest.figures)
        outcome = self._outcome("unchanged" if self._result is None else "published", manifest.figures, made)
        path = self.folder.path_of(manifest.number) if self.folder.keeps_every_snapshot else self.folder.root
        return msgspec.structs.replace(outcome, number=manifest.number, path=path)

    def _draft_manifest(self, figures: F) -> DerivedManifest[F]:
        """Return the new result's manifest, without the number and the files, which `publish` fills in."""
        first = self._origins[0]
        return DerivedManifest(
            kind=self.folder.kind,
            output=first.output,
            snapshot=first.snapshot,
            snapshot_fingerprint=first.fingerprint,
            fingerprint=self.fingerprint,
            sources=self._origins,
            tokenizer=self.tokenizer_source().manifest.tokenizer.origin,
            settings=self.settings,
            figures=figures,
        )

    def tokenizer_source(self) -> Snapshot:
        """Return the source whose tokenizer stands for all.

        The sources of a mix have one vocabulary. So if a chat template made the rows of one, that one is chosen.
        """
        snapshots = [source.snapshot for source in self.spec.sources.inputs]
        templated = [snapshot for snapshot in snapshots if snapshot.manifest.recipe.entries.get("chat.template")]
        return (templated or snapshots)[0]

    def unfinished(self, deferred: Deferred) -> DerivedResult:
        """Return the result of a process that leaves the commit to another."""
        self._require_unpurged()
        return msgspec.structs.replace(
            self._outcome(deferred.status, {}, deferred.made), submission=deferred.submission
        )

    def _outcome(self, status: JobStatus, figures: object, made: int) -> DerivedResult:
        return DerivedResult(
            dir=self.storage.root,
            snapshot=self._origins[0].snapshot,
            up_to_date=status == "unchanged",
            figures=msgspec.to_builtins(figures),
            status=status,
            made=made,
        )
