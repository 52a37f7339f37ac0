"""Go back to an earlier snapshot, by publishing its rows again as a new one.

Snapshots share their parts, so no row is copied and nothing is tokenized. Only the small files of the snapshot's folder
are written again. Numbers never go backwards, so the snapshots in between stay until `gc` deletes them, and a rollback
can itself be undone.

1. Check that the earlier snapshot is complete.
2. Refuse it if it holds a document that has been blocked or purged since. `output/ledger.py` keeps those *takedowns*.
   To leave that row out, its part would have to be tokenized again, and a rollback does not read the corpus.
3. Publish as a run does. Readers see no change until the commit, and after a crash the command can be repeated.

The corpus is not looked at. It still has the files that spoiled the later snapshot, so the next refresh would add them
again. The result names them.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from pipeline.build.history import History, published_run, utc_now
from pipeline.build.part_search import PartSearch
from pipeline.build.pending_ledger import PendingLedger, TakedownRequest
from pipeline.build.takedowns import Takedowns
from pipeline.errors import DamagedError, RefusedError, plural, some
from pipeline.output.ledger import Ledger
from pipeline.output.manifest import Changes, Manifest
from pipeline.output.output import Output
from pipeline.output.padding import padded
from pipeline.output.publish import describe_file, is_intact, publish, repair_copies
from pipeline.output.receipts import PARTS, damage_path, receipt_path
from pipeline.output.snapshot import REJECTS, REPORT, STATS, VALIDATION, Snapshot
from pipeline.output.state import Head
from pipeline.read.blocklist import Blocklist
from pipeline.report.html import render_report
from pipeline.stats.model import Stats
from pipeline.stats.summary import without_news
from pipeline.storage.sealed import to_json
from pipeline.storage.storage import stage, stream, this_process
from pipeline.validation import Validation
from pipeline.version import FORMAT_VERSION


class FileChanges(msgspec.Struct, frozen=True):
    """The files of the corpus in which one snapshot differs from another."""

    added: list[str]
    changed: list[str]
    removed: list[str]

    @classmethod
    def between(cls, first: Manifest, second: Manifest) -> "FileChanges":
        before = {source.path: source.digest for source in first.sources}
        after = {source.path: source.digest for source in second.sources}
        return cls(
            added=[path for path in after if path not in before],
            changed=[path for path in after if path in before and before[path] != after[path]],
            removed=[path for path in before if path not in after],
        )


class RollbackResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `rollback` returns."""

    format_version: int = FORMAT_VERSION
    status: Literal["published", "unchanged"]
    output: str
    snapshot: int  # the current one afterwards
    restores: int  # the one whose rows it has
    documents: int
    tokens: int
    # What the next refresh would do, if the corpus is as the last one found it. None if that one's manifest is lost.
    next_refresh: FileChanges | None
    # Whether the last refresh had another tokenizer or other settings, so that the next one would be refused.
    recipe_differs: bool


@dataclass
class Rollback:
    """One rollback to `target`. The caller holds the output's lock, and has read `head` under it."""

    output: Output
    head: Head
    target: Snapshot
    search: PartSearch
    # The values of `corpus.blocklist` and `purge.keep_copies`, which mean what they mean to a run.
    listed: Blocklist
    keep_copies: bool

    def run(self) -> RollbackResult:
        history = History(self.output.storage, self.head)
        current = self._current
        is_done = current is not None and self._has_rows_of_target(current) and is_intact(current)
        if current and is_done:
            manifest = current.manifest
            repair_copies(self.output)  # An earlier call may have been killed just after its commit.
            history.save()
        else:
            self._refuse_damage()
            self._refuse_takedowns()
            manifest = self._publish(history)
        refreshed = self._last_refresh()
        return RollbackResult(
            status="unchanged" if is_done else "published",
            output=self.output.root,
            snapshot=manifest.snapshot,
            restores=self.target.number,
            documents=manifest.documents,
            tokens=manifest.tokens,
            next_refresh=FileChanges.between(manifest, refreshed) if refreshed else None,
            recipe_differs=refreshed is not None and refreshed.recipe != manifest.recipe,
        )

    def _has_rows_of_target(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot is the target itself, or the result of a rollback to it."""
        return self.target.number in (snapshot.number, snapshot.manifest.restores)

    @cached_property
    def _current(self) -> Snapshot | None:
        """The snapshot that is being left, or None if it is damaged. That is one more reason to go back."""
        with suppress(DamagedError):
            return Snapshot.open(self.output.storage, self.head.history[-1])
        return None

    def _last_refresh(self) -> Manifest | None:
        """Return the last manifest that was made from the corpus, and not by a rollback, if it is still there."""
        manifest = self._current.manifest if self._current else None
        try:
            while manifest and manifest.restores and manifest.previous:
                manifest = Snapshot.open(self.output.storage, manifest.previous).manifest
        except DamagedError:
            return None
        return manifest

    def _refuse_damage(self) -> None:
        """Check the parts by their sizes and by the marks that `verify` leaves, as a refresh does."""
        manifest = self.target.manifest
        sizes = {path: entry.size for path, entry in self.output.storage.files(PARTS).items()}
        has_parts = all(sizes.get(part.path) == part.bytes for part in manifest.parts)
        has_units = all(receipt_path(id) in sizes and damage_path(id) not in sizes for id in manifest.units)
        if not (has_parts and has_units and is_intact(self.target)):
            raise self._damaged()

    def _damaged(self) -> DamagedError:
        return DamagedError(
            f"Snapshot {self.target.number} of {self.output.root} is damaged.",
            f"`tokenmill verify snapshot={self.target.number}` says where. Choose another. Nothing was published.",
        )

    # Takedowns

    @cached_property
    def _ledger(self) -> PendingLedger:
        request = TakedownRequest(self.listed, self._id_field, restore=False, keep_copies=self.keep_copies)
        return PendingLedger(self.output, request, self._current.manifest if self._current else None)

    @cached_property
    def _id_field(self) -> str:
        """The field of the records that the ledger's ids are from."""
        stored = Ledger.read(self.output.storage)
        return stored.id_field if stored.entries else _id_field_of((self._current or self.target).manifest)

    def _refuse_takedowns(self) -> None:
        entries = dict(self._ledger.entries)
        if not entries:
            return
        # A document that is named by its file or row may have been elsewhere in the earlier snapshot. So it is looked
        # for by its tokens too, as one that has moved.
        for name, entry in entries.items():
            if entry.matched_as in ("file", "row"):
                entries[name] = replace(entry, has_moved=True)
        takedowns = Takedowns.of(entries, keep_copies=self.keep_copies)
        self._refuse_if_unsearchable(takedowns)

        current = self._current.manifest if self._current else None
        known_clean = set(current.parts) if current and self._ledger.is_applied_in(current) else set()
        parts = [part for part in self.target.manifest.parts if part not in known_clean]
        matches = self.search.search(takedowns, parts).values()
        if any(found.is_damaged for found in matches):
            raise self._damaged()
        names = {name for found in matches for name in found.named}
        copies = sum(len(found.copies) for found in matches)
        if names or copies:
            raise self._refusal(f"holds {plural(len(names) + copies, 'document')} that must stay out")

    def _refuse_if_unsearchable(self, takedowns: Takedowns) -> None:
        """Raise if a search could miss a document, because the snapshot has other ids or other tokens for it."""
        manifest = self.target.manifest
        if _id_field_of(manifest) != self._id_field:
            raise self._refusal(f"has its ids from the field {_id_field_of(manifest)!r}, so it cannot be checked")
        has_same_recipe = self._current is not None and self._current.manifest.recipe == manifest.recipe
        # Copies are found by their tokens, and another recipe (tokenizer and settings) gives a text other tokens.
        must_find_copies = bool(takedowns.originals)
        if self._current and must_find_copies and not has_same_recipe:
            raise self._refusal("was made with another recipe, so it cannot be checked for copies")

    def _refusal(self, problem: str) -> RefusedError:
        remedy = "Choose a later snapshot. Or restore the corpus, and run as usual, which keeps those documents out."
        refreshed = self._last_refresh()
        if refreshed and (added := FileChanges.between(self.target.manifest, refreshed).added):
            remedy += f" corpus.exclude can leave out the files that came since: {some(added, 10)}."
        return RefusedError(
            f"{self.output.root} has blocked or purged documents, and snapshot {self.target.number} {problem}.",
            f"{remedy} Nothing was published.",
        )

    # Publishing

    def _publish(self, history: History) -> Manifest:
        """Publish a new snapshot that lists the target's parts, and add it to the history."""
        storage = self.output.storage
        current = self._current
        current_stats = current.read_json(STATS, Stats) if current and current.has(STATS) else None
        # A rollback reads no new files, so it must not report again those that were new to the target.
        stats = without_news(self.target.read_json(STATS, Stats), current_stats)
        number, replaces = self.output.next_number(self.head)
        staged = self._stage_files(number, stats)
        manifest = replace(
            self.target.manifest,
            snapshot=number,
            previous=self.head.current,
            restores=self.target.number,
            created=utc_now(),
            writer=this_process(),
            changes=self._changes(),
            files={name: describe_file(local) for name, local in staged.items()},
        )
        # `is_intact` has checked only the size of the rejects. Now that they are copied, their checksum is known too.
        if manifest.files[REJECTS] != self.target.manifest.files[REJECTS]:
            raise self._damaged()
        run = published_run(stats, manifest)
        validation = self.target.read_json(VALIDATION, Validation)
        staged[REPORT] = stage(storage, render_report(stats, manifest, validation, storage, history.ending_with(run)))

        # Store the ledger, or blocked names could be lost: an earlier release kept them only in the receipts of the
        # snapshot that is being left. With no units recorded as obeying it, the next refresh searches the parts.
        self._ledger.save(units=[])
        history.delete_stopped_report()
        publish(self.output, self.head, manifest, replaces, staged)
        history.save(run)
        return manifest

    def _stage_files(self, number: int, stats: Stats) -> dict[str, Path]:
        """Copy the files of the earlier snapshot's folder to scratch files, with the new statistics.

        They are padded for the new snapshot's number, so that tools which sync by size notice the change.
        """
        storage = self.output.storage
        staged = {}
        for name in self.target.manifest.files:
            if name == REJECTS:  # This one can be huge.
                staged[name] = stage(storage, stream(storage, f"{self.target.folder}/{name}"))
            else:
                content = to_json(stats) if name == STATS else self.target.read(name)
                staged[name] = stage(storage, padded(name, content, number))
        return staged

    def _changes(self) -> Changes:
        files = len(self.target.manifest.sources)
        if self._current is None:
            return Changes(added=files, changed=0, removed=0, unchanged=0)
        changes = FileChanges.between(self._current.manifest, self.target.manifest)
        added, changed = len(changes.added), len(changes.changed)
        return Changes(added, changed, len(changes.removed), unchanged=files - added - changed)


def _id_field_of(manifest: Manifest) -> str:
    return str(manifest.recipe.entries["corpus.id_field"])
