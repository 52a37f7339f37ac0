"""Find everything in an output that holds a document which is to be purged.

A document's *name* is what a blocklist calls it: its id or, without one, its file or `FILE:ROW`. The output's *ledger*
has an *entry* for each listed name, with checksums of the documents that had it: see `output/ledger.py`. `Takedowns`
are such entries in the form that a search takes. A *unit* is one task of tokenizing, and its *parts* are its files of
rows.

`search_snapshots` reads the parts of all snapshots in two passes. The first finds the documents by their names, and
takes the checksums of their tokens. The second looks for those tokens under other names: a mirror of the page, or the
document itself at a time when it had another id or row.

A snapshot that holds either is *affected*, and so is one that cannot be checked. A snapshot never changes, so an
affected one is deleted whole, with its statistics and its report, which quote documents.

`commands/purge.py` puts these steps in order, and says what a crash at each leaves behind.
"""

import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from pipeline.build.history import HISTORY, STOPPED_REPORT
from pipeline.build.part_search import PartMatches, PartSearch
from pipeline.build.pending_ledger import PendingLedger, TakedownRequest
from pipeline.build.takedowns import Takedowns
from pipeline.build.vocabulary import VOCABULARIES
from pipeline.commands.maintenance.gc import CACHE, garbage_among, list_collectable, snapshot_of
from pipeline.config import MARKER
from pipeline.errors import DamagedError
from pipeline.output.ledger import LEDGER, Entries, Ledger, LedgerEntry
from pipeline.output.output import HARMLESS, Output
from pipeline.output.publish import SNAPSHOT_FILE
from pipeline.output.receipts import PARTS, owner_of, read_receipts, signed_part
from pipeline.output.snapshot import Snapshot
from pipeline.output.state import Head
from pipeline.output.store import Garbage
from pipeline.storage.parts import Part
from pipeline.storage.storage import PRIVATE, Entry

# What a killed process leaves behind: one of ours on another machine, or a `.map()` of `datasets`.
_UNFINISHED = re.compile(rf"{re.escape(PRIVATE)}/(scratch|scans)/.*|({PARTS}|snapshots/\d+)/tmp\w{{8}}")


@dataclass
class Findings:
    """What a search of all snapshots has found. `head` is the output's state when the search began."""

    head: Head
    # The ledger's entries for all that is or was to be purged, with the checksums that the search has added.
    entries: Entries
    # The snapshots that must go, by their numbers. None stands for one that cannot be read.
    affected: dict[int, Snapshot | None] = field(default_factory=dict)
    clean: dict[int, Snapshot] = field(default_factory=dict)
    # The affected snapshots that are pinned.
    pinned: list[int] = field(default_factory=list)
    # The affected snapshots that hold a purged document under another name, or have a damaged part that might.
    with_copies: set[int] = field(default_factory=set)
    # The rows of the current snapshot that are not listed, and have the tokens of a document that is.
    copies: list[str] = field(default_factory=list)
    # Whether a part of the current snapshot could not be read.
    is_current_damaged: bool = False


def search_snapshots(output: Output, search: PartSearch, request: TakedownRequest, *, rebuild: bool) -> Findings:
    """Sort the output's snapshots into the affected and the clean ones. It changes nothing."""
    head = output.head(allow_corrupt=rebuild)
    pins = output.pinned(head)
    snapshots: dict[int, Snapshot] = {}
    unreadable = []
    for number in sorted({*output.snapshots(head), *pins}, reverse=True):
        try:
            snapshots[number] = Snapshot.open(output.storage, number)
        except DamagedError:
            unreadable.append(number)

    current = snapshots.get(head.current) if head.current else None
    ledger = PendingLedger(output, request, current.manifest if current else None)
    entries = {name: entry for name, entry in ledger.entries.items() if entry.is_purged}
    parts = [part for snapshot in snapshots.values() for part in snapshot.manifest.parts]
    _add_token_checksums(entries, search, parts)
    # Copies are looked for even if they may stay, so that the result can name them.
    takedowns = Takedowns.of(entries, keep_copies=False)
    matches = search.search(takedowns, parts, search.scanner)
    rejecting_units = _units_that_rejected(entries, takedowns, output, list(snapshots.values()))

    findings = Findings(head, entries, affected=dict.fromkeys(unreadable))
    for number, snapshot in snapshots.items():
        found = [matches[part] for part in snapshot.manifest.parts]
        if not request.keep_copies and any(part.copies or part.is_damaged for part in found):
            findings.with_copies.add(number)
        is_affected = (
            number in findings.with_copies
            or any(part.named or part.is_damaged for part in found)
            or not rejecting_units.isdisjoint(snapshot.manifest.units)  # A reject may quote the record.
            or _id_field_of(snapshot) != request.id_field  # The listed ids cannot be looked up in it.
        )
        if is_affected:
            findings.affected[number] = snapshot
        else:
            findings.clean[number] = snapshot
        if number == head.current:
            _note_current(findings, found)
    findings.pinned = sorted(pins & findings.affected.keys())
    return findings


def _add_token_checksums(entries: Entries, search: PartSearch, parts: list[Part]) -> None:
    """Find the documents with a listed name, and add the checksums of their tokens to that name's entry.

    This is the first pass. It changes `entries` in place. `parts` must be newest first.
    """
    matches = search.search(Takedowns.of(entries, keep_copies=False), parts, search.scanner)
    for found in matches.values():
        for name, seen in found.named.items():
            # FILE:ROW means the document that was in that row last, and not one that an older snapshot has there.
            if not entries[name].is_other_document(seen):
                entries[name] = entries[name].merged(seen)


def _units_that_rejected(entries: Entries, takedowns: Takedowns, output: Output, snapshots: list[Snapshot]) -> set[str]:
    """Return the units whose encoder rejected a purged record, and mark its entry as matched.

    No part has such a record, but the reason for the reject may quote it.
    """
    ids = sorted({id for snapshot in snapshots for id in snapshot.manifest.units})
    units = set()
    for id, receipt in read_receipts(output.storage, ids):
        if receipt and takedowns.matches_any(receipt.unusable):
            units.add(id)
            for name in entries.keys() & receipt.unusable:
                entries[name] = entries[name].merged(LedgerEntry(matched_as="id"))
    return units


def _note_current(findings: Findings, found: list[PartMatches]) -> None:
    for part in found:
        findings.copies += part.copies
        findings.is_current_damaged |= part.is_damaged


def _id_field_of(snapshot: Snapshot) -> object:
    return snapshot.manifest.recipe.entries["corpus.id_field"]


def with_findings(ledger: Ledger, findings: Findings, id_field: str) -> Ledger:
    """Return the ledger as it is once this purge is recorded in it.

    An entry is "purging" until this has happened, and then "purged". The ledger also notes which snapshots were
    affected, and which were never searched. By that, a later command can tell whether a pack or an export holds a
    purged document, when the snapshot that it was made from is gone.
    """
    entries = dict(ledger.entries)
    for name, entry in findings.entries.items():
        entries[name] = replace(entry, state="purged")

    affected = dict(ledger.affected_snapshots)
    for number, snapshot in findings.affected.items():
        affected[number] = snapshot.manifest.fingerprint if snapshot else ""

    unchecked = set(ledger.unchecked_snapshots)
    if any(entry.state == "purging" for entry in findings.entries.values()):
        # There are new names, and the snapshots that are gone by now were never searched for them.
        unchecked.update(findings.head.history)

    # A recipe is the settings that a snapshot was made with. Its rows can be searched for the ledger's ids only if it
    # took its ids from the same field.
    recipes = set(ledger.searchable_recipes if ledger.id_field == id_field else ())
    for snapshot in (*findings.affected.values(), *findings.clean.values()):
        if snapshot and _id_field_of(snapshot) == id_field:
            recipes.add(snapshot.manifest.recipe.id)

    return replace(
        ledger,
        entries=entries,
        affected_snapshots=affected,
        snapshots_with_copies=sorted(findings.with_copies.union(ledger.snapshots_with_copies)),
        unchecked_snapshots=sorted(unchecked - affected.keys() - findings.clean.keys()),
        searchable_recipes=sorted(recipes),
    )


def find_garbage(output: Output, findings: Findings, search: PartSearch, keep_copies: bool) -> Garbage:
    """Return the affected snapshots and every unit that no clean snapshot has.

    Unlike `gc`, this takes the units of unfinished runs too, since nobody has searched those.
    """
    needed = {id for snapshot in findings.clean.values() for id in snapshot.manifest.units}
    # Only in a dry run is the current snapshot affected. The real purge would take its clean units over into a new one.
    current = findings.affected.get(findings.head.current) if findings.head.current else None
    if current:
        ledger = Ledger.read(output.storage)
        takedowns = Takedowns.of(ledger.entries | findings.entries, keep_copies=keep_copies)
        needed |= search.reusable_units(takedowns, current.manifest.units)
    return garbage_among(list_collectable(output), output.snapshots(findings.head), sorted(findings.clean), needed)


def leftovers_among(files: dict[str, Entry]) -> dict[str, Entry]:
    """Return the caches, the scratch files and the report of a stopped run.

    Nothing says which documents they hold or quote, so a purge deletes all.
    """
    return {
        path: entry
        for path, entry in files.items()
        if path == STOPPED_REPORT or CACHE.fullmatch(path) or _UNFINISHED.fullmatch(path)
    }


def is_ours(path: str) -> bool:
    """Whether tokenmill wrote this file of an output. A purge names all others, and leaves them alone."""
    if owner_of(path) or signed_part(path) or snapshot_of(path) or SNAPSHOT_FILE.fullmatch(path):
        return True
    return path.partition("/")[0] in (MARKER, LEDGER, HISTORY, VOCABULARIES, *HARMLESS)
