"""The ledger of takedowns as a run will leave it.

1. When the run plans, it reads the stored ledger and adds the names in `corpus.blocklist`. Workers drop what matches.
2. When all units are made, it adds the checksums that their receipts report. If those make it drop more than before,
   it goes over the units again, and tokenizes those that hold a copy.
3. It stores the ledger just before it publishes. So no snapshot has takedowns that the ledger lacks, and a run that
   fails at a gate, perhaps because it was given the wrong list, leaves the ledger as it was.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from pipeline.build.takedowns import Takedowns
from pipeline.config import Config
from pipeline.errors import RefusedError, plural
from pipeline.output import legacy
from pipeline.output.ledger import (
    LEDGER_FORMAT,
    Entries,
    Ledger,
    LedgerEntry,
    add_checksums,
    ledger_changed,
    read_revision,
)
from pipeline.output.manifest import Manifest
from pipeline.output.output import Output
from pipeline.output.receipts import PARTS, UnitReceipt, owner_of, read_receipts, split_blocklist
from pipeline.output.recipe import digest
from pipeline.progress import log
from pipeline.read.blocklist import Blocklist


@dataclass(frozen=True)
class TakedownRequest:
    """What one command asks of the ledger."""

    listed: Blocklist
    id_field: str
    restore: bool
    keep_copies: bool
    # Only `purge` gives these: the entries that are to be purged, with the tokens that it has found in the snapshots.
    to_purge: Entries = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, listed: Blocklist | None = None) -> "TakedownRequest":
        corpus = config.corpus
        listed = listed or Blocklist.read(corpus.blocklist)
        return cls(listed, corpus.id_field, corpus.restore_purged, config.purge.keep_copies)


class PendingLedger:
    """The stored ledger with one command's changes. `published` is the current manifest, if it can be read."""

    def __init__(self, output: Output, request: TakedownRequest, published: Manifest | None) -> None:
        self.request = request
        self._output = output
        self._published_units = frozenset(published.units if published else ())
        # The ledger as the output's file has it.
        self._stored = Ledger.read(output.storage)
        # The takedowns from before this command: the stored ones, and any that are recovered from receipts.
        self._known = self._stored.entries
        self._known_id_field = self._stored.id_field
        # The revision is 0 if the file is missing, or is that of an earlier release.
        if self._stored.revision == 0:
            self._recover_entries(published)
        # The takedowns after this command, which `save` stores.
        self.entries = self._requested_entries()
        self.takedowns = Takedowns.of(self.entries, keep_copies=request.keep_copies)

    @property
    def revision(self) -> int:
        """The revision of the stored ledger that this one is based on."""
        return self._stored.revision

    def _requested_entries(self) -> Entries:
        """Return an entry for each name that is listed, known or to be purged. `restore` forgets the unlisted ones."""
        listed = self.request.listed.hashes
        entries = dict.fromkeys(listed, LedgerEntry())
        for name, entry in self._known.items():
            if name in listed or not self.request.restore:
                entries[name] = entry
        for name, found in self.request.to_purge.items():
            entry = entries.get(name, found).merged(found)
            entries[name] = entry if entry.is_purged else replace(entry, state="purging")
        return entries

    def _recover_entries(self, published: Manifest | None) -> None:
        """Take the blocked names from the receipts, for an output that has no ledger in the present format.

        Most such outputs never had a blocklist. The others are of an earlier release, or have lost the file.
        """
        storage = self._output.storage
        units: Collection[str] = self._published_units
        if published is None and self._output.head(allow_corrupt=True).current is not None:
            # The manifest is damaged, so any unit in the output may be one of the snapshot's.
            units = {owner for path in storage.files(PARTS) if (owner := owner_of(path))}
        named: Entries = {}
        for receipt in self._receipts_with_takedowns(units):
            _add_named(named, receipt)
        if published and not self._known:
            self._known_id_field = str(published.recipe.entries["corpus.id_field"])
        entries = dict(self._known)
        for name, seen in named.items():
            entries[name] = entries.get(name, LedgerEntry()).merged(seen)
        wanted = entries.keys() | self.request.listed.hashes
        for name, stored in legacy.blocked_checksums(storage, wanted).items():
            found = msgspec.convert(stored, LedgerEntry)
            entry = entries.get(name, found).merged(found)
            entries[name] = replace(entry, matched_as=found.matched_as)
        self._known = entries

    def _receipts_with_takedowns(self, units: Collection[str]) -> Iterator[UnitReceipt]:
        """Yield the receipts of those units that were made with takedowns. No other unit can have dropped a record."""
        ids = []
        for id in sorted(units):
            _, takedowns_digest = split_blocklist(id)
            if takedowns_digest:
                ids.append(id)
        for _, receipt in read_receipts(self._output.storage, ids):
            if receipt:
                yield receipt

    def refuse_other_id_field(self) -> None:
        """Raise if the ledger's ids would stop matching because the run takes its ids from another field."""
        request = self.request
        if request.restore or request.id_field == self._known_id_field:
            return
        if any(entry.is_purged or name not in request.listed.hashes for name, entry in self._known.items()):
            raise RefusedError(
                f"The documents that were removed from {self._output.root} are known by their field "
                f"{self._known_id_field!r}. With corpus.id_field={request.id_field}, they could come back.",
                "Keep the earlier corpus.id_field. Or list the documents by their new ids, and add "
                "corpus.restore_purged=true to forget the earlier ones.",
            )

    def log_unlisted(self) -> None:
        """Say what happens to the names that the ledger has and the blocklist lacks."""
        count = len(self._known.keys() - self.request.listed.hashes)
        if count and self.request.restore:
            log.warning("corpus.restore_purged lets the documents of %s come back", plural(count, "id"))
        elif count:
            log.info("earlier takedowns keep out %s that corpus.blocklist does not list", plural(count, "id"))

    def is_applied_in(self, manifest: Manifest) -> bool:
        """Whether the snapshot is known to have dropped exactly what this run drops. If not, it must be searched."""
        if self._stored.revision == 0:
            return manifest.blocklist_digest == self.takedowns.digest
        return self._stored.applied == self._applied_key(manifest.units)

    def _applied_key(self, units: list[str]) -> str:
        return digest([units, self.takedowns.digest])

    def learn_from(self, units: list[str]) -> bool:
        """Add the checksums that these units report. Return whether the run now drops more than they were made with."""
        unit_set = frozenset(units)
        if not self.entries or unit_set == self._published_units:
            return False
        # Documents that are named by a file or a row, and were there when they were last seen.
        in_place = [
            name for name, entry in self.entries.items() if entry.matched_as in ("file", "row") and not entry.has_moved
        ]
        # The ledger has the checksums of the published units already. Their receipts are read only for `in_place`: such
        # a document has moved if no unit at all reports it.
        to_read = unit_set if in_place else unit_set - self._published_units
        named: Entries = {}
        copies: Entries = {}
        for receipt in self._receipts_with_takedowns(to_read):
            _add_named(named, receipt)
            for name, seen in receipt.dropped_copies.items():
                add_checksums(copies, name, seen)

        self._mark_moved(in_place, named)
        for name, seen in named.items():
            # When rows shift, another document takes the listed row. Its text must not be taken down for good.
            if not self.entries[name].is_other_document(seen):
                self.entries[name] = self.entries[name].merged(seen)
        for name, seen in copies.items():
            self.entries[name] = self.entries[name].merged(seen)

        before = self.takedowns.digest
        self.takedowns = Takedowns.of(self.entries, keep_copies=self.request.keep_copies)
        return self.takedowns.digest != before

    def _mark_moved(self, names: list[str], named: Entries) -> None:
        """Mark those of the names whose file or row has stopped holding the text that it held."""
        replaced_rows = 0
        for name in names:
            entry = self.entries[name]
            seen = named.get(name)
            if seen is None:
                has_moved = True
            elif entry.matched_as == "row":
                has_moved = entry.is_other_document(seen)
                replaced_rows += has_moved
            else:
                has_moved = not entry.texts.keys() <= seen.texts.keys()
            if has_moved:
                self.entries[name] = replace(entry, has_moved=True)
        if replaced_rows:
            log.warning(
                "another text has taken the place of %s listed as FILE:ROW. The earlier text is dropped wherever it is "
                "now, and so is the row. See the rejects with the reason `blocked`",
                plural(replaced_rows, "document"),
            )

    def save(self, units: list[str]) -> None:
        """Store the ledger for a snapshot of these units. Raises if another process has changed it since the plan."""
        storage = self._output.storage
        if read_revision(storage) != self.revision:
            raise ledger_changed(storage)
        if not (self.entries or self._known or self.revision):
            return
        # What earlier purges found is of use only as long as some document stays purged.
        has_purged = any(entry.is_purged for entry in self.entries.values())
        base = self._stored if has_purged else Ledger(revision=self.revision)
        ledger = replace(
            base, id_field=self.request.id_field, entries=dict(self.entries), applied=self._applied_key(units)
        )
        if ledger.id_field != self._stored.id_field:
            # The recipes in that list take their ids from the earlier field.
            ledger = replace(ledger, searchable_recipes=[])
        self._output.require_format(LEDGER_FORMAT)
        if ledger != self._stored:
            self._stored = ledger.save(storage)


def _add_named(entries: Entries, receipt: UnitReceipt) -> None:
    """Add the records that a unit dropped for their names."""
    for name in receipt.blocked:
        add_checksums(entries, name, receipt.dropped_by_name.get(name) or LedgerEntry(matched_as="id"))
