"""How a corpus differs from the one that the published snapshot was made of."""

from dataclasses import dataclass

from pipeline.config import KEYS, CorpusConfig, flatten
from pipeline.corpus.listing.files import Listing
from pipeline.corpus.listing.names import ARCHIVES, UNKNOWN_FORMAT, describe
from pipeline.errors import RefusedError, plural, some
from pipeline.output.manifest import Changes
from pipeline.output.snapshot import SOURCES, Snapshot
from pipeline.progress import log, size
from pipeline.remote import is_http
from pipeline.stats.counts import SourceCounts
from pipeline.stats.sources import read_sources
from pipeline.tokenizing.inventory import Digests


@dataclass(frozen=True)
class Difference:
    added: list[str]
    changed: list[str]
    removed: list[str]
    unchanged: int

    def counts(self) -> Changes:
        return Changes(len(self.added), len(self.changed), len(self.removed), self.unchanged)


def compare_sources(previous: Snapshot | None, listing: Listing, digests: Digests) -> Difference:
    before = {source.path: source for source in previous.manifest.sources} if previous else {}
    kept = [shard for shard in listing.shards if shard.source in before]
    digests.learn(shard for shard in kept if shard.size == before[shard.source].size)
    changed = [s.source for s in kept if s.size != before[s.source].size or digests.of(s) != before[s.source].digest]
    added = [shard.source for shard in listing.shards if shard.source not in before]
    return Difference(added, changed, _removed(previous, listing), len(kept) - len(changed))


def _removed(previous: Snapshot | None, listing: Listing) -> list[str]:
    present = {shard.source for shard in listing.shards}
    return [source.path for source in previous.manifest.sources if source.path not in present] if previous else []


def refuse_losses(previous: Snapshot | None, listing: Listing, allowed: float) -> None:
    if previous is None:
        listing.require_shards()
        return
    removed = _removed(previous, listing)
    before = len(previous.manifest.sources)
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
            f"{previous.storage.root} would lose {len(removed):,} of its {plural(before, 'source file')}: "
            f"{some(removed, 3)}. {listing.origin} {now}.",
            f"{advice} If this is meant, raise corpus.max_removed_fraction from {allowed:g} to 1.",
        )


def refuse_emptied(previous: Snapshot, listing: Listing, sources: list[SourceCounts], allowed: float) -> None:
    """A file that has lost all its documents is as good as gone. That shows only when it has been read."""
    had = {source.source: source.documents for source in read_sources(previous.read(SOURCES)) if source.documents}
    emptied = [s.source for s in sources if s.source in had and not s.documents + s.blocked]
    lost = len(emptied) + len(_removed(previous, listing))
    remedy = f"Check what writes the corpus. If this is meant, raise corpus.max_removed_fraction from {allowed:g} to 1."
    if emptied and lost > allowed * max(len(had), len(previous.manifest.sources)):
        raise RefusedError(
            f"{previous.storage.root} would lose {plural(lost, 'file')}. Now without documents: {some(emptied, 3)}.",
            remedy,
        )
    now = {source.source: source.documents + source.blocked for source in sources}
    gone = [name for name in had if not now.get(name)]
    before = sum(had.values())
    fewer = min(sum(map(had.__getitem__, gone)), before - sum(now.values()))  # a file may only have been renamed
    if fewer > allowed * before:
        raise RefusedError(
            f"{previous.storage.root} would lose {fewer:,} of its {plural(before, 'document')}. "
            f"Now gone or empty: {some(gone, 3)}.",
            remedy,
        )


def _warn_of_idle_keys(listing: Listing, corpus: CorpusConfig) -> None:
    formats = {shard.format for shard in listing.shards}
    if not formats or formats.intersection(ARCHIVES.values()):
        return
    for name, value in flatten(corpus, "corpus.").items():
        key = KEYS[name]
        if key.declared.formats and formats.isdisjoint(key.declared.formats) and value != key.default:
            names = " or ".join(key.declared.formats)
            log.warning("%s has no effect, because no file is read as %s. See corpus.format.", name, names)


def log_listing(listing: Listing, corpus: CorpusConfig) -> None:
    _warn_of_idle_keys(listing, corpus)
    total = sum(shard.size for shard in listing.shards)
    log.info("corpus %s: %s, %s", listing.origin, plural(len(listing.shards), "file"), size(total))
    if empty := [s.source for s in listing.shards if not s.size and s.format != "text" and not is_http(s.location)]:
        log.warning("%s with no bytes, as a failed write leaves: %s", plural(len(empty), "file"), some(empty, 3))
    if listing.passed_over:
        say = log.warning if UNKNOWN_FORMAT in listing.passed_over else log.info
        say("passed over: %s", describe(listing.passed_over))
