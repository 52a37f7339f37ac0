"""Compare the corpus with the one that the published snapshot was made of, and refuse to lose much of it.

A refresh mirrors the corpus: a file that is gone loses its rows. But a corpus also looks empty when its mount has
failed or its path is mistyped. So two checks compare the loss with `corpus.max_removed_fraction`. `refuse_losses`
counts the missing files before any work. `refuse_emptied` counts documents, which are known only after the work.

`log_listing` tells the user what the corpus has, and warns of likely mistakes that are no reason to stop.
"""

from dataclasses import dataclass

from pipeline.build.digests import FileDigests
from pipeline.config import KEYS, CorpusConfig
from pipeline.errors import RefusedError, plural, some
from pipeline.output.manifest import Changes
from pipeline.output.snapshot import SOURCES, Snapshot
from pipeline.progress import log, size
from pipeline.read.listing.files import Listing
from pipeline.read.listing.names import ARCHIVES, UNKNOWN_FORMAT, describe
from pipeline.remote import is_http
from pipeline.stats.counts import SourceCounts
from pipeline.stats.sources import read_sources


@dataclass(frozen=True)
class Difference:
    """The names of the files in which the corpus differs from a snapshot's, and the number of the other files."""

    added: list[str]
    changed: list[str]
    removed: list[str]
    unchanged: int

    def counts(self) -> Changes:
        return Changes(len(self.added), len(self.changed), len(self.removed), self.unchanged)


def compare_sources(previous: Snapshot | None, listing: Listing, digests: FileDigests) -> Difference:
    """Compare the files by their content. One whose size has changed need not be hashed for that."""
    before = {source.path: source for source in previous.manifest.sources} if previous else {}
    added = [shard.source for shard in listing.shards if shard.source not in before]
    in_both = [shard for shard in listing.shards if shard.source in before]
    digests.hash_unknown(shard for shard in in_both if shard.size == before[shard.source].size)
    changed = []
    for shard in in_both:
        saved = before[shard.source]
        if shard.size != saved.size or digests.of(shard) != saved.digest:
            changed.append(shard.source)
    removed = _removed_files(previous, listing) if previous else []
    return Difference(added, changed, removed, len(in_both) - len(changed))


def _removed_files(previous: Snapshot, listing: Listing) -> list[str]:
    present = {shard.source for shard in listing.shards}
    return [source.path for source in previous.manifest.sources if source.path not in present]


def refuse_losses(previous: Snapshot | None, listing: Listing, allowed: float) -> None:
    """Raise if more than the `allowed` fraction of the snapshot's files is gone, or if a first run has no files."""
    if previous is None:
        listing.require_shards()
        return
    removed = _removed_files(previous, listing)
    files_before = len(previous.manifest.sources)
    if len(removed) <= allowed * files_before:
        return
    new_files = len(listing.shards) - (files_before - len(removed))
    content = f"has {plural(new_files, 'new file')}" if listing.shards else "holds no data files"
    advice = "Check corpus.path and its mount."
    if new_files:
        advice = (
            "For another corpus, use another output.dir. Files are named from the folder that all paths in "
            "corpus.path share, so adding a path can rename them."
        )
    raise RefusedError(
        f"{previous.storage.root} would lose {len(removed):,} of its {plural(files_before, 'input file')}: "
        f"{some(removed, 3)}. {listing.origin} {content}.",
        f"{advice} {_how_to_consent(allowed)}",
    )


def refuse_emptied(previous: Snapshot, listing: Listing, sources: list[SourceCounts], allowed: float) -> None:
    """Raise if too many files have become empty, or if the files that are gone or empty had too many documents.

    `sources` are the counts of the new snapshot. A blocked record was dropped on purpose, and so is no loss.
    """
    root = previous.storage.root
    remedy = f"Check what writes the corpus. {_how_to_consent(allowed)}"
    before = {counts.source: counts.documents for counts in read_sources(previous.read(SOURCES)) if counts.documents}
    now = {counts.source: counts.documents + counts.blocked for counts in sources}

    emptied = [name for name, documents in now.items() if name in before and not documents]
    lost_files = len(emptied) + len(_removed_files(previous, listing))
    # An archive is one file in the manifest, and has a count for each of its members.
    files_before = max(len(before), len(previous.manifest.sources))
    if emptied and lost_files > allowed * files_before:
        raise RefusedError(
            f"{root} would lose {plural(lost_files, 'file')}. Now without documents: {some(emptied, 3)}.", remedy
        )

    gone = [name for name in before if not now.get(name)]
    documents_before = sum(before.values())
    # A file may only have been renamed, so the loss is at most what the whole corpus has shrunk by.
    lost_documents = min(sum(before[name] for name in gone), documents_before - sum(now.values()))
    if lost_documents > allowed * documents_before:
        raise RefusedError(
            f"{root} would lose {lost_documents:,} of its {plural(documents_before, 'document')}. "
            f"Now gone or empty: {some(gone, 3)}.",
            remedy,
        )


def _how_to_consent(allowed: float) -> str:
    return f"If this is meant, raise corpus.max_removed_fraction from {allowed:g} to 1."


def log_listing(listing: Listing, corpus: CorpusConfig) -> None:
    """Say what the corpus has, and warn of what looks like a mistake."""
    _warn_of_unused_keys(listing, corpus)
    total = sum(shard.size for shard in listing.shards)
    log.info("corpus %s: %s, %s", listing.origin, plural(len(listing.shards), "file"), size(total))
    empty = []
    for shard in listing.shards:
        # An empty text file is an empty document, and a web server need not say how large a file is.
        if not shard.size and shard.format != "text" and not is_http(shard.location):
            empty.append(shard.source)
    if empty:
        log.warning("%s with no bytes, as a failed write leaves: %s", plural(len(empty), "file"), some(empty, 3))
    if listing.passed_over:
        say = log.warning if UNKNOWN_FORMAT in listing.passed_over else log.info
        say("passed over: %s", describe(listing.passed_over))


def _warn_of_unused_keys(listing: Listing, corpus: CorpusConfig) -> None:
    """Warn of a key such as `corpus.delimiter` that is set although no file has the format which it is for."""
    formats = {shard.format for shard in listing.shards}
    # The formats inside an archive are not known until it is read.
    if not formats or formats.intersection(ARCHIVES.values()):
        return
    for key in KEYS.values():
        needed = key.declared.formats
        if needed and formats.isdisjoint(needed) and getattr(corpus, key.name.removeprefix("corpus.")) != key.default:
            log.warning("%s has no effect: no file is read as %s (see corpus.format)", key.name, " or ".join(needed))
