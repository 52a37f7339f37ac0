"""The ledger of takedowns: the one file, `purged.json`, in which an output remembers what must stay out of it.

A document's *name* is what a blocklist calls it: its id or, if it has none, its file or `FILE:ROW`.

There are two strengths of takedown, depending on the command that was given the name in `corpus.blocklist`:

    State     Set by   Later runs drop the records with          Earlier snapshots that have the document
    blocked   run      that name                                 stay
    purged    purge    that name, or the same text or tokens     are deleted

Each such name has an entry, which gathers checksums of the text and of the tokens of the documents that had the name.
So a takedown holds without the list, and a purge holds against a copy that is crawled again under a new id, unless
`purge.keep_copies` is set. The ledger has hashes only, and no word of a document.

The ledger also says which snapshots held purged documents. `purge` deletes those, and afterwards this is the only way
to tell whether an export that was made from one of them is affected.

`build/pending_ledger.py` adds to the ledger in a run, and `commands/maintenance/purge.py` in a purge.
"""

import re
from typing import Literal

import msgspec
from msgspec.structs import replace

from pipeline.errors import DamagedError, OutdatedPlanError
from pipeline.output import legacy
from pipeline.read.identity import Checksums, NameKind
from pipeline.storage.ranges import ByteRange
from pipeline.storage.sealed import decode, seal
from pipeline.storage.storage import Storage

LEDGER = "purged.json"
# An output with a ledger has this format. Earlier releases refuse it, since they would let the documents back in.
LEDGER_FORMAT = 3
# The revision is the second field, so the first bytes of the file have it.
_REVISION = re.compile(rb'"revision":(\d+)')
_REVISION_BYTES = 64


class LedgerEntry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is known of one name."""

    # "purging" lasts from the moment when a purge publishes until it has recorded which snapshots are affected.
    state: Literal["blocked", "purging", "purged"] = "blocked"
    # What kind of name it turned out to be. None as long as no record has had it.
    matched_as: NameKind | None = None
    texts: Checksums = {}
    tokens: Checksums = {}
    # Whether a document without an id has left the file or row that names it, as when a line is inserted above it.
    # Its name cannot find it then, so it is dropped by its text and tokens even if it is only blocked.
    has_moved: bool = False

    @property
    def is_purged(self) -> bool:
        """Whether a purge has asked for this name, even if it has not finished."""
        return self.state != "blocked"

    def is_other_document(self, seen: "LedgerEntry") -> bool:
        """Whether the name is a `FILE:ROW`, and another document, `seen`, has taken that row since it was listed.

        Texts are compared if `seen` has one. A document that was found in a part has only its tokens.
        """
        if self.matched_as != "row":
            return False
        if seen.texts:
            return bool(self.texts) and self.texts.keys().isdisjoint(seen.texts)
        return bool(self.tokens and seen.tokens) and self.tokens.keys().isdisjoint(seen.tokens)

    def merged(self, seen: "LedgerEntry") -> "LedgerEntry":
        """Return this entry with the checksums of `seen` added."""
        return replace(
            self,
            matched_as=self.matched_as or seen.matched_as,
            texts=self.texts | seen.texts,
            tokens=self.tokens | seen.tokens,
        )


# Entries by the hash of their name.
Entries = dict[str, LedgerEntry]


def add_checksums(entries: Entries, name: str, seen: LedgerEntry) -> None:
    """Add what was seen of a document to the entry of this name, in place. One file's name can gather very many."""
    entry = entries.get(name)
    if entry is None:
        entry = entries[name] = LedgerEntry(matched_as=seen.matched_as)
    entry.texts.update(seen.texts)
    entry.tokens.update(seen.tokens)


class Ledger(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The content of purged.json. An output without that file has an empty ledger."""

    format_version: int = LEDGER_FORMAT
    # How often the file has been written. 0 if it is missing, or is that of an earlier release.
    revision: int = 0
    # The field of the records from which the listed ids are.
    id_field: str = "id"
    entries: Entries = {}
    # A hash of the units that were last published, and of the takedowns that were applied to them. If a refresh gets
    # the same hash, it knows that those parts hold nothing that must be dropped, and does not search them.
    applied: str = ""
    # The fingerprint of each snapshot that a purge deleted, by its number. It is empty for an unreadable snapshot.
    affected_snapshots: dict[int, str] = {}
    # Those among the affected snapshots that held a purged document under a name which is not in the ledger.
    snapshots_with_copies: list[int] = []
    # The snapshots that `gc` had deleted before a purge could search them.
    unchecked_snapshots: list[int] = []
    # The hashes of the recipes whose `corpus.id_field` is `id_field`. Rows that were made with another recipe may have
    # other ids, so that a search for the ledger's names would miss them.
    searchable_recipes: list[str] = []

    @classmethod
    def read(cls, storage: Storage) -> "Ledger":
        data = storage.read(LEDGER)
        if data is None:
            return cls()
        try:
            if _revision_in(data):
                return decode(data, cls)
            return msgspec.convert(legacy.ledger(data), cls)
        except ValueError as error:
            raise DamagedError(
                f"{storage.root}/{LEDGER} {error}.",
                "Restore it from a backup. Or delete it, and run `tokenmill purge` with every id that was ever purged.",
            ) from None

    @property
    def purged_entries(self) -> Entries:
        return {name: entry for name, entry in self.entries.items() if entry.is_purged}

    def is_searchable_by_name(self, recipe: str, snapshot: int) -> bool:
        """Whether any purged document in this snapshot has one of the ledger's names there."""
        return recipe in self.searchable_recipes and snapshot not in self.snapshots_with_copies

    def may_have_held_purged(self, snapshot: int, fingerprint: str) -> bool:
        """Whether this snapshot held a purged document, or was gone before that could be checked."""
        recorded = self.affected_snapshots.get(snapshot)
        was_unreadable = recorded == ""
        return recorded == fingerprint or was_unreadable or snapshot in self.unchecked_snapshots

    def save(self, storage: Storage) -> "Ledger":
        """Store this ledger as the next revision, and return that. Raises if another process has stored one first.

        The caller must first raise the output's format to `LEDGER_FORMAT`.
        """
        data, version = storage.read_versioned(LEDGER) or (b"", None)
        saved = replace(self, revision=self.revision + 1)
        if _revision_in(data) != self.revision or not storage.swap(LEDGER, seal(saved, indented=False), version):
            raise ledger_changed(storage)
        if self.revision == 0:
            legacy.delete_blocked_checksums(storage)
        return saved


def read_revision(storage: Storage) -> int:
    """Return the revision of the stored ledger without reading all of it. Workers ask after every unit."""
    (start,) = storage.read_ranges([ByteRange(LEDGER, 0, _REVISION_BYTES)])
    return _revision_in(start)


def ledger_changed(storage: Storage) -> OutdatedPlanError:
    return OutdatedPlanError(f"Another run or purge has changed the takedowns of {storage.root}.", "Run again.")


def _revision_in(data: bytes) -> int:
    found = _REVISION.search(data[:_REVISION_BYTES])
    return int(found[1]) if found else 0
