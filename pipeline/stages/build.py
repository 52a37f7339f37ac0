"""What a run, a plan, a task and a cluster job all start from: the output as it is, and as it should be."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.config import Config
from pipeline.corpus.listing import UNKNOWN_FORMAT, Listing
from pipeline.corpus.units import Unit, divide
from pipeline.errors import DamagedError, RefusedError, plural, some
from pipeline.progress import log, size
from pipeline.remote import is_http
from pipeline.rules import Subject, Validation
from pipeline.stages.train import Vocabulary, recipe_refusal
from pipeline.stages.validate import require_valid
from pipeline.store.inventory import Digests, Inventory
from pipeline.store.manifest import Changes, Manifest
from pipeline.store.output import MANIFEST, Output
from pipeline.store.recipe import Recipe, differences, digest, make_recipe
from pipeline.worker import Worker


@dataclass(frozen=True)
class ValidTokenizer:
    """A tokenizer that has its vocabulary and has passed validation."""

    subject: Subject
    validation: Validation
    training: dict[str, Any] | None


@dataclass(frozen=True)
class Difference:
    added: list[str]
    changed: list[str]
    removed: list[str]
    unchanged: int

    def counts(self) -> Changes:
        return Changes(len(self.added), len(self.changed), len(self.removed), self.unchanged)


class Baseline:
    """The output at the start of a run. A publish fails if its state has moved on since."""

    def __init__(self, output: Output, config: Config) -> None:
        self.output, self._config = output, config
        self.state = output.state(forgiving=config.output.rebuild)
        self.manifest: Manifest | None = None
        try:
            if self.state.current is not None:
                self.manifest = output.read_json(self.state.current, MANIFEST, Manifest)
        except DamagedError:
            if not config.output.rebuild:
                raise
        self.digests = Digests(output)

    def complete(self, subject: Subject, validation: Validation, listing: Listing) -> ValidTokenizer:
        """Give the tokenizer its vocabulary, if it is one that is trained."""
        training = None
        if subject.awaits_vocabulary:
            vocabulary = Vocabulary(subject, self.output, self.manifest)
            subject, training = vocabulary.trained(listing), vocabulary.settings
            validation = require_valid(subject)
        log.info(
            "tokenizer %s: %s entries; %s", validation.tokenizer, f"{len(subject.spec.vocab):,}", validation.tally()
        )
        for finding in validation.findings:
            if finding.severity == "warning":
                log.warning("%s: %s", finding.rule, finding.message)
        return ValidTokenizer(subject, validation, training)

    def difference(self, listing: Listing) -> Difference:
        before = {source.path: source for source in self.manifest.sources} if self.manifest else {}
        kept = [shard for shard in listing.shards if shard.source in before]
        self.digests.learn(shard for shard in kept if shard.size == before[shard.source].size)
        changed = [
            s.source for s in kept if s.size != before[s.source].size or self.digests.of(s) != before[s.source].digest
        ]
        added = [shard.source for shard in listing.shards if shard.source not in before]
        return Difference(added, changed, self._removed(listing), len(kept) - len(changed))

    def _removed(self, listing: Listing) -> list[str]:
        present = {shard.source for shard in listing.shards}
        return [source.path for source in self.manifest.sources if source.path not in present] if self.manifest else []

    def refuse_losses(self, listing: Listing) -> None:
        if self.manifest is None:
            listing.require_shards()
            return
        removed, before = self._removed(listing), len(self.manifest.sources)
        allowed = self._config.corpus.max_removed_fraction
        if len(removed) > allowed * before:
            new = len(listing.shards) - (before - len(removed))
            now = f"has {plural(new, 'new file')}" if listing.shards else "holds no data files"
            advice = (
                "For another corpus, use another output.dir. Sources are named from the folder that all of "
                "corpus.path share, so a further folder can rename them."
                if new
                else "Check corpus.path and its mount."
            )
            raise RefusedError(
                f"{self.output.root} would lose {len(removed):,} of its {plural(before, 'source file')}: "
                f"{some(removed, 3)}. {listing.origin} {now}.",
                f"{advice} If this is meant, raise corpus.max_removed_fraction from {allowed:g} to 1.",
            )


class Build:
    def __init__(self, baseline: Baseline, tokenizer: ValidTokenizer, listing: Listing) -> None:
        self.baseline, self.tokenizer, self.listing = baseline, tokenizer, listing
        self.output, self.config, self.spec = (baseline.output, tokenizer.subject.config, tokenizer.subject.spec)
        self.recipe: Recipe = make_recipe(self.spec, tokenizer.subject.framing, self.config)
        self.units: list[Unit] = divide(listing.shards, self.config.corpus)

    @cached_property
    def worker(self) -> Worker:
        return Worker(self.spec, self.tokenizer.subject.framing, self.config, digest(self.recipe), self.output.storage)

    def relist(self, listing: Listing) -> None:
        self.baseline.refuse_losses(listing)
        self.listing, self.units = listing, divide(listing.shards, self.config.corpus)

    def inventory(self) -> Inventory:
        return Inventory(self.output, digest(self.recipe), self.baseline.manifest, self.baseline.digests)

    def refuse_other_recipe(self) -> None:
        saved = self.baseline.manifest
        if saved is None or saved.recipe == self.recipe or self.config.output.rebuild:
            return
        before, now = dict(saved.recipe), dict(self.recipe)
        if before["tokenizer"] != now["tokenizer"]:
            for recipe, origin in ((before, saved.tokenizer.origin), (now, self.spec.files.origin)):
                recipe["tokenizer"] = f"{origin}, content {recipe['tokenizer'][:12]}"
                del recipe["ids of probe texts"]
        raise recipe_refusal(self.output, differences(before, now))


def log_listing(listing: Listing) -> None:
    log.info(
        "corpus %s: %s, %s",
        listing.origin,
        plural(len(listing.shards), "file"),
        size(sum(s.size for s in listing.shards)),
    )
    if empty := [s.source for s in listing.shards if not s.size and s.format != "text" and not is_http(s.location)]:
        log.warning("%s with no bytes, as a failed write leaves: %s", plural(len(empty), "file"), some(empty, 3))
    if listing.passed_over:
        (log.warning if UNKNOWN_FORMAT in listing.passed_over else log.info)(
            "passed over: %s", listing.describe_passed_over()
        )
