"""The job that brings an output up to date with its corpus. A first run, a resume and a refresh are all this job.

1. Plan: choose the encoder, work out the recipe, and divide the corpus into units.
2. Run: have the executor tokenize the units that the output lacks (`phase.py`). If that reveals the text of a purged
   document for the first time, go over the units once more, to drop its copies.
3. Commit: add up the units, and publish them as a new snapshot unless the current one is the same (`commit.py`).

The job can be pickled between these steps, so that a cluster can take it over.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import msgspec

from pipeline.build.changes import refuse_losses
from pipeline.build.commit import Commit
from pipeline.build.digests import FileDigests
from pipeline.build.metrics import monitored
from pipeline.build.part_search import PartSearch
from pipeline.build.pending_ledger import PendingLedger
from pipeline.build.phase import UnitTracker, tokenize_units
from pipeline.build.tokenizer import ValidTokenizer
from pipeline.build.worker import Worker
from pipeline.config import Config, recipe_entries
from pipeline.encode import choose_encoder
from pipeline.encode.encoder import Encoder, EncoderOptions
from pipeline.errors import DamagedError, OutdatedPlanError
from pipeline.execution.runner import Deferred, Executor, Submission
from pipeline.output import legacy
from pipeline.output.manifest import Changes
from pipeline.output.output import Output
from pipeline.output.recipe import Recipe, Setting, differences, digest, recipe_refusal
from pipeline.output.snapshot import Snapshot
from pipeline.output.state import Head
from pipeline.read.listing.files import Listing, list_corpus
from pipeline.read.masking import Masker
from pipeline.read.units import divide
from pipeline.tokenizer.library import recipe_entries_of_library
from pipeline.tokenizer.spec import Spec
from pipeline.version import FORMAT_VERSION


class RunResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `run` and `tokenize` return. The snapshot's figures are None if the commit is left to another process."""

    format_version: int = FORMAT_VERSION
    status: Literal["published", "unchanged", "share_done", "submitted"]
    output: str
    # How many units were tokenized, and how many the output already had.
    made: int
    reused: int
    snapshot: int | None = None
    documents: int | None = None
    tokens: int | None = None
    changes: Changes | None = None
    submission: Submission | None = None
    # The content of stats.json. Only `run` fills it in.
    stats: dict[str, object] | None = None


class TokenizeJob:
    """One run's work on one output. `head` and `previous` are the output's state and snapshot when the run began."""

    def __init__(
        self,
        config: Config,
        output: Output,
        head: Head,
        previous: Snapshot | None,
        tokenizer: ValidTokenizer,
        listing: Listing,
        search: PartSearch,
        ledger: PendingLedger,
    ) -> None:
        self._config = config
        self._output = output
        self._head = head
        self._previous = previous
        self._manifest = previous.manifest if previous else None
        self._tokenizer = tokenizer
        self._listing = listing
        self._search = search
        self._ledger = ledger
        self.storage = output.storage
        self.digests = FileDigests(search.scanner)
        self._worker = self._make_worker()
        self.tracker = self._track_units()

    def run(self, executor: Executor) -> None:
        tokenize_units(self.tracker, executor)
        # This ends, since each further round adds checksums, and a corpus has only so many.
        while self._ledger.learn_from(self.tracker.snapshot_ids()):
            # What the earlier rounds have made must not count as reused.
            self.tracker = replace(self._track_units(), reused=self.tracker.reused, has_looked=True)
            tokenize_units(self.tracker, executor)

    def commit(self, made: int) -> RunResult:
        manifest, is_new = self.pending_commit().publish_if_changed()
        # There are two counts of what was made, and either can be too low. The executor's, `made`, counts a unit once
        # even if it has many segments. `not_reused` counts each segment, but starts again when the job plans again.
        not_reused = sum(id not in self.tracker.reused for id in manifest.units)
        made = min(len(manifest.units), max(made, not_reused))
        no_changes = Changes(added=0, changed=0, removed=0, unchanged=len(manifest.sources))
        return RunResult(
            status="published" if is_new else "unchanged",
            output=self._output.root,
            made=made,
            reused=len(manifest.units) - made,
            snapshot=manifest.snapshot,
            documents=manifest.documents,
            tokens=manifest.tokens,
            changes=manifest.changes if is_new else no_changes,
        )

    def unfinished(self, deferred: Deferred) -> RunResult:
        """Return the result of a process that does not commit: it has done one share, or submitted a cluster job."""
        reused = deferred.reused
        if deferred.submission:
            self.digests.save_if_costly(self._listing.shards)
            reused = len(self.tracker.reused)
        return RunResult(
            status=deferred.status,
            output=self._output.root,
            made=deferred.made,
            reused=reused,
            submission=deferred.submission,
        )

    def plan_again(self, cause: OutdatedPlanError) -> None:
        """List the corpus and read the ledger anew. The tokenizer and the recipe stay."""
        corpus = self._config.corpus
        self._listing = list_corpus(corpus)
        refuse_losses(self._previous, self._listing, corpus.max_removed_fraction)
        self._ledger = PendingLedger(self._output, self._ledger.request, self._manifest)
        self._ledger.refuse_other_id_field()
        self.tracker = self._track_units()

    def monitored(self, run: Callable[[], RunResult]) -> RunResult:
        """Call `run`, and report its end. This is for a cluster's last job, if the command has not waited for it."""
        return monitored(self._config, run)

    def pending_commit(self) -> Commit:
        return Commit(
            output=self._output,
            head=self._head,
            previous=self._previous,
            tokenizer=self._tokenizer,
            listing=self._listing,
            tracker=self.tracker,
            ledger=self._ledger,
            gates=self._config.gates,
        )

    def refuse_other_recipe(self) -> None:
        """Raise if the run's settings would replace every published row, unless `output.rebuild` asks for that."""
        saved = self._manifest
        recipe = self._worker.recipe
        if saved is None or saved.recipe == recipe or self._config.output.rebuild:
            return
        # If the recipes differ only because this release corrects an earlier one, the user has changed nothing.
        if legacy.is_corrected(saved.recipe, recipe):
            return
        before = dict(saved.recipe.entries)
        now = dict(recipe.entries)
        if saved.recipe.tokenizer != recipe.tokenizer:
            _name_tokenizer(before, saved.tokenizer.origin)
            _name_tokenizer(now, self._tokenizer.spec.files.origin)
        raise recipe_refusal(self._output.root, differences(before, now))

    def _make_worker(self) -> Worker:
        config = self._config
        corpus = config.corpus
        spec = self._tokenizer.spec
        saved_recipe = self._manifest.recipe.entries if self._manifest else {}
        encoder = choose_encoder(corpus)(spec, EncoderOptions(corpus, config.encode, config.chat, saved_recipe))
        fields = encoder.fields(corpus)
        masker = Masker.of(fields, spec.special_texts, as_text=config.encode.special_tokens == "text")
        return Worker(
            spec=spec,
            encoder=encoder,
            fields=fields,
            masker=masker,
            options=config.encode,
            recipe=make_recipe(spec, encoder, masker, config),
            storage=self.storage,
            part_bytes=int(config.output.part_mb * 1e6),
            takedowns=self._ledger.takedowns,
            ledger_revision=self._ledger.revision,
            pending_delete=self._head.pending_delete,
        )

    def _track_units(self) -> UnitTracker:
        """Divide the corpus into units, which are to be made with the takedowns as they are now."""
        config = self._config
        manifest = self._manifest
        # The worker is changed and not replaced, since it holds the compiled tokenizer.
        self._worker.takedowns = self._ledger.takedowns
        self._worker.ledger_revision = self._ledger.revision
        # A file that the output has must be cut as it was before, or none of its units could be reused.
        known_scales = manifest.scales if manifest and manifest.recipe == self._worker.recipe else None
        return UnitTracker(
            worker=self._worker,
            units=divide(self._listing.shards, config.corpus, known_scales),
            previous=manifest,
            has_same_takedowns=manifest is not None and self._ledger.is_applied_in(manifest),
            digests=self.digests,
            search=self._search,
            # These two keys together are how a user asks to replace what a fast engine has made.
            reference_only=config.output.rebuild and config.encode.engine == "tokenizers",
        )


def read_published(output: Output, *, rebuild: bool) -> tuple[Head, Snapshot | None]:
    """Return the output's state and its current snapshot. With `rebuild`, a damaged snapshot counts as none."""
    head = output.head(allow_corrupt=rebuild)
    if head.current is None:
        return head, None
    try:
        return head, Snapshot.open(output.storage, head.current)
    except DamagedError:
        if not rebuild:
            raise
        return head, None


def make_recipe(spec: Spec, encoder: Encoder, masker: Masker, config: Config) -> Recipe:
    """Return the recipe: every setting that decides the rows. Its hash is part of each unit's id."""
    return Recipe(
        {
            "format_version": FORMAT_VERSION,
            "tokenizer": spec.digest,
            # This stands for the version of `tokenizers`: an upgrade matters only if it changes ids.
            "ids of probe texts": digest(spec.probe_ids),
            **recipe_entries_of_library(spec.stored),
            **encoder.recipe(),
            **masker.recipe(),
            "output.dtype": spec.dtype(config.output.dtype),
            **recipe_entries(config),
        }
    )


def _name_tokenizer(entries: dict[str, Setting], origin: str) -> None:
    """Replace a recipe's two hashes of the tokenizer by one line that a user can recognise."""
    entries["tokenizer"] = f"{origin}, content {entries['tokenizer']:.12}"
    del entries["ids of probe texts"]
