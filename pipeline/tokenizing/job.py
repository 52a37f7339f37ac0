"""The tokenize job: the output as it is, what it should be, and the way from the one to the other."""

from typing import Literal

import msgspec

from pipeline.config import Config, recipe_entries
from pipeline.corpus.listing.files import Listing, list_corpus
from pipeline.corpus.masking import Masker
from pipeline.corpus.units import divide
from pipeline.encoders import choose_encoder
from pipeline.encoders.encoder import Encoder, EncoderOptions
from pipeline.errors import DamagedError, OutdatedPlanError
from pipeline.jobs.runner import Deferred, Executor, Submission
from pipeline.output import legacy
from pipeline.output.manifest import Changes
from pipeline.output.output import Output
from pipeline.output.purged import Purged
from pipeline.output.recipe import Recipe, differences, digest, recipe_refusal
from pipeline.output.snapshot import Snapshot
from pipeline.output.state import Head
from pipeline.tokenizer.library import recipe_entries_of_library
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizing.blocked_rows import BY_PLACE, Watched, read_blocked
from pipeline.tokenizing.blocklist import BlockedIdScan, forget_restored, refuse_returns
from pipeline.tokenizing.changes import refuse_losses
from pipeline.tokenizing.commit import Commit
from pipeline.tokenizing.inventory import Digests
from pipeline.tokenizing.phase import UnitTracker, tokenize_units
from pipeline.tokenizing.tokenizer import ValidTokenizer
from pipeline.tokenizing.worker import Worker
from pipeline.version import FORMAT_VERSION


class RunResult(msgspec.Struct, frozen=True, kw_only=True):
    """`made` and `reused` count units. `stats` is the JSON of stats.json; `run` fills it in, and `tokenize` not."""

    format_version: int = FORMAT_VERSION
    status: Literal["published", "unchanged", "share_done", "submitted"]
    output: str
    made: int
    reused: int
    snapshot: int | None = None
    documents: int | None = None
    tokens: int | None = None
    changes: Changes | None = None
    submission: Submission | None = None
    stats: dict[str, object] | None = None


def read_published(output: Output, *, rebuild: bool) -> tuple[Head, Snapshot | None]:
    """The output at the start of a run. With `rebuild`, a snapshot that cannot be read counts as none."""
    head = output.head(forgiving=rebuild)
    try:
        return head, None if head.current is None else Snapshot.open(output.storage, head.current)
    except DamagedError:
        if not rebuild:
            raise
        return head, None


def make_recipe(spec: Spec, encoder: Encoder, masker: Masker, config: Config) -> Recipe:
    return Recipe(
        {
            "format_version": FORMAT_VERSION,
            "tokenizer": spec.digest,
            # Not the library's version: an upgrade matters only if it changes ids.
            "ids of probe texts": digest(spec.probe_ids),
            **recipe_entries_of_library(spec.stored),
            **encoder.recipe(),
            **masker.recipe(),
            "output.dtype": spec.dtype(config.output.dtype),
            **recipe_entries(config),
        }
    )


class TokenizeJob:
    def __init__(
        self,
        config: Config,
        output: Output,
        head: Head,
        previous: Snapshot | None,
        tokenizer: ValidTokenizer,
        listing: Listing,
        scan: BlockedIdScan,
    ) -> None:
        self._scan = scan
        self._config = config
        self._output = output
        self._head = head
        self._previous = previous
        self._tokenizer = tokenizer
        self.storage = output.storage
        self.digests = Digests(scan.scanner)
        spec = tokenizer.spec
        corpus = config.corpus
        saved = previous.manifest.recipe.entries if previous else {}
        encoder = choose_encoder(corpus)(spec, EncoderOptions(corpus, config.encode, config.chat, saved))
        masker = Masker.of(encoder.fields(corpus), spec.special_texts, as_text=config.encode.special_tokens == "text")
        recipe = make_recipe(spec, encoder, masker, config)
        self._worker = Worker(
            spec=spec,
            encoder=encoder,
            fields=encoder.fields(corpus),
            blocklist=scan.blocklist,
            masker=masker,
            options=config.encode,
            recipe=recipe,
            storage=output.storage,
            part_bytes=int(config.output.part_mb * 1e6),
            doomed=head.doomed_units,
            watched=Watched() if corpus.restore_purged else self._watched(),
        )
        self._plan(listing)

    def _watched(self) -> Watched:
        by_place = read_blocked(self.storage, self._scan.blocklist.hashes, (BY_PLACE,))
        if self._config.purge.keep_copies:
            return Watched(by_place)
        return Watched(by_place, read_blocked(self.storage, frozenset(Purged.read(self.storage).listed)))

    def _plan(self, listing: Listing) -> None:
        config = self._config
        self._listing = listing
        manifest = self._previous.manifest if self._previous else None
        keeps_units = manifest is not None and manifest.recipe == self._worker.recipe
        self.tracker = UnitTracker(
            self._worker,
            divide(listing.shards, config.corpus, manifest.scales if keeps_units and manifest else None),
            manifest,
            self.digests,
            self._scan,
            exact_only=config.output.rebuild and config.encode.engine == "tokenizers",
        )

    def refuse_other_rows(self) -> None:
        """Raise if published rows would change for any reason but a change of their files or of the blocklist."""
        refuse_returns(self.storage, self._previous, self._scan.blocklist, self._config.corpus)
        saved = self._previous and self._previous.manifest
        recipe = self._worker.recipe
        if not saved or saved.recipe == recipe or self._config.output.rebuild:
            return
        if legacy.is_corrected(saved.recipe, recipe):
            return
        before = dict(saved.recipe.entries)
        now = dict(recipe.entries)
        if saved.recipe.tokenizer != recipe.tokenizer:
            for entries, origin in ((before, saved.tokenizer.origin), (now, self._tokenizer.spec.files.origin)):
                entries["tokenizer"] = f"{origin}, content {entries['tokenizer']:.12}"
                del entries["ids of probe texts"]
        raise recipe_refusal(self._output.root, differences(before, now))

    def plan_again(self, cause: OutdatedPlanError) -> None:
        listing = list_corpus(self._config.corpus)
        refuse_losses(self._previous, listing, self._config.corpus.max_removed_fraction)
        self._plan(listing)

    def run(self, executor: Executor) -> None:
        tokenize_units(self.tracker, executor)

    def pending_commit(self) -> Commit:
        config = self._config
        return Commit(
            self._output, self._head, self._previous, self._tokenizer, self._listing, self.tracker, config.gates
        )

    def commit(self, made: int) -> RunResult:
        refuse_returns(self.storage, self._previous, self._scan.blocklist, self._config.corpus)
        manifest, is_new = self.pending_commit().publish_if_changed()
        forget_restored(self.storage, self._scan.blocklist, self._config.corpus)
        # A unit in segments counts as so many. One that was made before a second plan is not reused.
        made = min(len(manifest.units), max(made, sum(id not in self.tracker.reused for id in manifest.units)))
        return RunResult(
            status="published" if is_new else "unchanged",
            output=self._output.root,
            made=made,
            reused=len(manifest.units) - made,
            snapshot=manifest.snapshot,
            documents=manifest.documents,
            tokens=manifest.tokens,
            changes=manifest.changes if is_new else Changes(0, 0, 0, len(manifest.sources)),
        )

    def unfinished(self, deferred: Deferred) -> RunResult:
        reused = deferred.reused
        if deferred.submission:
            self.digests.save(self._listing.shards, only_if_costly=True)
            reused = len(self.tracker.reused)
        return RunResult(
            status=deferred.status,
            output=self._output.root,
            made=deferred.made,
            reused=reused,
            submission=deferred.submission,
        )
