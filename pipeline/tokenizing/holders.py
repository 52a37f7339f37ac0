"""Find all in an output that holds a listed document, or may."""

import re
from dataclasses import dataclass

from pipeline.config import MARKER
from pipeline.errors import DamagedError
from pipeline.store.collect import CACHE, Garbage, all_but, list_collectable, pinned_snapshots, snapshot_of
from pipeline.store.output import HARMLESS, Output
from pipeline.store.publish import SNAPSHOT_FILE
from pipeline.store.purged import PURGED, Purged
from pipeline.store.receipts import PARTS, owner_of, signed_part
from pipeline.store.snapshot import Snapshot
from pipeline.store.state import Head
from pipeline.store.storage import PRIVATE, Entry
from pipeline.tokenizing.screen import Screen
from pipeline.tokenizing.vocabulary import VOCABULARIES

# What a killed process leaves: one of ours on another machine, or a `.map()` of `datasets`.
_UNFINISHED = re.compile(rf"{re.escape(PRIVATE)}/scratch/.*|({PARTS}|snapshots/\d+)/tmp\w{{8}}")


@dataclass(frozen=True)
class Holders:
    """`held` has the fingerprints of the snapshots that must go, and `found` the hashes of the ids that match."""

    output: Output
    head: Head
    screen: Screen
    held: dict[int, str]
    clean: dict[int, Snapshot]
    pinned: list[int]
    found: set[str]

    @classmethod
    def find(cls, output: Output, screen: Screen, id_field: str, *, forgiving: bool) -> "Holders":
        """A snapshot that cannot be read, or whose ids are from another field, may hold anything."""
        head, held, clean, found = output.head(forgiving=forgiving), dict[int, str](), {}, set[str]()
        pinned = pinned_snapshots(output, head)
        for number in sorted({*output.snapshots(head), *pinned}):
            try:
                snapshot = Snapshot.open(output.storage, number)
            except DamagedError:
                held[number] = ""
                continue
            manifest = snapshot.manifest
            is_screened = manifest.blocklist_digest == screen.blocklist.digest
            listed = set() if is_screened else screen.listed_in(manifest.parts)
            if listed == set() and manifest.recipe.entries["corpus.id_field"] == id_field:
                clean[number] = snapshot
            else:
                held[number] = manifest.fingerprint
            found.update(listed or ())
            if number == head.current and manifest.blocklist:
                found.update(*(receipt.blocked for receipt in screen.receipts(manifest.units)))
        return cls(output, head, screen, held, clean, sorted(pinned & held.keys()), found & screen.blocklist.hashes)

    def added_to(self, before: Purged) -> Purged:
        listed, held = self.screen.blocklist.hashes, before.held | self.held
        is_longer = not listed.issubset(before.listed)
        unchecked = {*before.unchecked, *(self.head.history if is_longer else ())} - held.keys()
        return Purged(
            listed=sorted(listed),
            removed=sorted(self.found | listed.intersection(before.removed)),
            held=held,
            unchecked=sorted(unchecked - self.clean.keys()),
        )

    def garbage(self) -> Garbage:
        """All units that no clean snapshot has, but for those that the next one will take from the current one."""
        needed = {id for snapshot in self.clean.values() for id in snapshot.manifest.units}
        if self.held.get(self.head.current or 0):
            needed |= self.screen.admitted(Snapshot.open(self.output.storage, self.head.history[-1]).manifest.units)
        return all_but(list_collectable(self.output), self.output.snapshots(self.head), sorted(self.clean), needed)


def copies_among(files: dict[str, Entry]) -> dict[str, Entry]:
    """The files that may hold rows of any snapshot."""
    return {path: entry for path, entry in files.items() if CACHE.fullmatch(path) or _UNFINISHED.fullmatch(path)}


def is_ours(path: str) -> bool:
    if owner_of(path) or signed_part(path) or snapshot_of(path) or SNAPSHOT_FILE.fullmatch(path):
        return True
    return path.partition("/")[0] in (MARKER, PURGED, VOCABULARIES, *HARMLESS)
