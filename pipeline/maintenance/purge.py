"""Find all in an output that holds a listed document, or may."""

import re
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import msgspec

from pipeline.arrays import Ragged
from pipeline.config import MARKER
from pipeline.corpus.blocklist import Blocklist, hash_of
from pipeline.corpus.items import name_of_row
from pipeline.errors import DamagedError, StorageError
from pipeline.jobs.scan import part_items
from pipeline.maintenance.gc import CACHE, all_but, list_collectable, snapshot_of
from pipeline.output.columns import IDS
from pipeline.output.derived import Origin, find_outputs, registered
from pipeline.output.output import HARMLESS, Output
from pipeline.output.publish import SNAPSHOT_FILE
from pipeline.output.purged import PURGED, Purged
from pipeline.output.purged_in import purged_in_folder
from pipeline.output.receipts import PARTS, owner_of, signed_part
from pipeline.output.snapshot import Snapshot
from pipeline.output.state import Head
from pipeline.output.store import Garbage
from pipeline.storage.parts import Part, read_part
from pipeline.storage.places import open_storage
from pipeline.storage.storage import PRIVATE, Entry, Storage, location_of
from pipeline.tokenizing.blocked_rows import Contents, Named, content_of, read_blocked, rows_among
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.vocabulary import VOCABULARIES

# What a killed process leaves: one of ours on another machine, or a `.map()` of `datasets`.
_UNFINISHED = re.compile(rf"{re.escape(PRIVATE)}/(scratch|scans)/.*|({PARTS}|snapshots/\d+)/tmp\w{{8}}")


@dataclass
class PurgeScan:
    """`held` has the snapshots that must go, or None for one that cannot be read. `found` has the ids that match.

    `copies` names the documents of the current snapshot that are not listed, and have the very tokens of one that is.
    It is None if a damaged part hides them. An earlier snapshot that may have such a copy is among the `renamed`:
    there the document had another id or place.
    """

    output: Output
    head: Head
    scan: BlockedIdScan
    id_field: str
    pins: set[int]
    held: dict[int, Snapshot | None] = field(default_factory=dict)
    clean: dict[int, Snapshot] = field(default_factory=dict)
    found: set[str] = field(default_factory=set)
    contents: Named = field(default_factory=dict)
    copies: list[str] | None = field(default_factory=list)
    renamed: set[int] = field(default_factory=set)

    @classmethod
    def find(cls, output: Output, scan: BlockedIdScan, id_field: str, *, forgiving: bool) -> "PurgeScan":
        head = output.head(forgiving=forgiving)
        found = cls(output, head, scan, id_field, output.pinned(head))
        for number in sorted({*output.snapshots(head), *found.pins}):
            try:
                found._judge(Snapshot.open(output.storage, number))
            except DamagedError:
                found.held[number] = None
        return found

    @property
    def pinned(self) -> list[int]:
        return sorted(self.pins & self.held.keys())

    def _judge(self, snapshot: Snapshot) -> None:
        """One that has a damaged part, or whose ids are from another field, may hold anything."""
        manifest = snapshot.manifest
        hashes = self.scan.blocklist.hashes
        has_same_list = manifest.blocklist_digest == self.scan.blocklist.digest
        listed = set() if has_same_list else self.scan.listed_in(manifest.parts, self.scan.scanner)
        is_clean = listed == set() and self._has_our_ids(snapshot)
        self.found.update(listed or ())
        has_blocked = manifest.blocklist and snapshot.number == self.head.current
        if has_blocked or manifest.is_chat:
            for receipt in self.scan.receipts(manifest.units):
                self.found.update(hashes.intersection([*receipt.blocked, *receipt.unusable]))
                is_clean = is_clean and hashes.isdisjoint(receipt.unusable)
        if is_clean:
            self.clean[snapshot.number] = snapshot
        else:
            self.held[snapshot.number] = snapshot

    def _has_our_ids(self, snapshot: Snapshot) -> bool:
        return snapshot.manifest.recipe.entries["corpus.id_field"] == self.id_field

    def added_to(self, before: Purged) -> Purged:
        listed = self.scan.blocklist.hashes
        is_same_field = before.id_field == self.id_field
        held = before.held | {n: snapshot.manifest.fingerprint if snapshot else "" for n, snapshot in self.held.items()}
        unchecked = {*before.unchecked, *(() if listed.issubset(before.listed) else self.head.history)}
        seen = filter(self._has_our_ids, filter(None, [*self.held.values(), *self.clean.values()]))
        return Purged(
            id_field=self.id_field,
            recipes=sorted({*(s.manifest.recipe.id for s in seen), *(before.recipes if is_same_field else ())}),
            listed=sorted(listed.union(before.listed)),
            removed=sorted(self.found | listed.intersection(before.removed)),
            held=held,
            unchecked=sorted(unchecked - held.keys() - self.clean.keys()),
            renamed=sorted(self.renamed.union(before.renamed or ())) or msgspec.UNSET,
        )

    def find_copies(self, *, may_stay: bool) -> None:
        """`may_stay`: a copy is no reason to drop a snapshot."""
        storage = self.output.storage
        blocklist = self.scan.blocklist
        self._read_listed()
        contents = read_blocked(storage, blocklist.hashes)
        for own in self.contents.values():
            contents |= own
        snapshots = {n: s for n, s in (self.clean | self.held).items() if s and contents}
        items = part_items(dict.fromkeys(part for s in snapshots.values() for part in s.manifest.parts))
        look = partial(_copies_in, storage, blocklist, contents)
        found = self.scan.scanner.map("looking for copies", items, look, list[str] | None, contents)
        copies = dict(zip((item.value for item in items), found, strict=True))
        for number, snapshot in snapshots.items():
            own_copies = [copies[part] for part in snapshot.manifest.parts]
            if number == self.head.current:
                self.copies = None if None in own_copies else list(chain(*filter(None, own_copies)))
            elif not may_stay and any(names != [] for names in own_copies):
                self.clean.pop(number, None)
                self.held[number] = snapshot
                self.renamed.add(number)

    def _read_listed(self) -> None:
        blocklist = self.scan.blocklist
        parts = dict.fromkeys(part for snapshot in filter(None, self.held.values()) for part in snapshot.manifest.parts)
        holders = part_items(part for part in parts if self.scan.listed_in([part]))
        read = partial(_listed_contents, self.output.storage, blocklist)
        for found in self.scan.scanner.map("reading listed documents", holders, read, Named, blocklist.digest):
            for name, contents in found.items():
                self.contents.setdefault(name, {}).update(contents)

    def garbage(self) -> Garbage:
        """All units that no clean snapshot has, but for those that the next one will take from the current one."""
        needed = {id for snapshot in self.clean.values() for id in snapshot.manifest.units}
        if current := self.held.get(self.head.current or 0):
            needed |= self.scan.admitted(current.manifest.units)
        return all_but(list_collectable(self.output), self.output.snapshots(self.head), sorted(self.clean), needed)


def _listed_contents(storage: Storage, blocklist: Blocklist, part: Part) -> Named:
    found: Named = {}
    for rows in read_part(storage, part, ""):
        for place, name in blocklist.find(rows).items():
            found.setdefault(hash_of(name), {}).update(content_of(Ragged.of(rows[IDS]), place))
    return found


def _copies_in(storage: Storage, blocklist: Blocklist, contents: Contents, part: Part) -> list[str] | None:
    try:
        return [
            name_of_row(rows, place)
            for rows in read_part(storage, part, "")
            for place, _ in rows_among(Ragged.of(rows[IDS]), contents)
            if not blocklist.find(rows.slice(place, 1))
        ]
    except DamagedError:
        return None


def leftovers_among(files: dict[str, Entry]) -> dict[str, Entry]:
    """The files that may hold rows of any snapshot."""
    return {path: entry for path, entry in files.items() if CACHE.fullmatch(path) or _UNFINISHED.fullmatch(path)}


def derived_holders(output: Output, purged: Purged, given: list[str]) -> list[str]:
    """What is wrong with each pack or export of the output that can be reached, given this record."""
    own = location_of(output.storage)
    problems = []
    for storage in {location_of(s): s for s in map(open_storage, [*given, *registered(output.storage)])}.values():

        def records(origin: Origin, storage: Storage = storage) -> list[Purged]:
            """An origin that is found nowhere may be this output, before it was moved."""
            places = [location_of(found.storage) for found in find_outputs(storage, origin, None)]
            return [purged] if own in places or not places else []

        try:
            problems += [f"{storage.root}: {problem}." for problem in purged_in_folder(storage, records)]
        except (DamagedError, StorageError) as error:
            problems.append(f"{storage.root} cannot be checked: {error.message}")
    return problems


def is_ours(path: str) -> bool:
    if owner_of(path) or signed_part(path) or snapshot_of(path) or SNAPSHOT_FILE.fullmatch(path):
        return True
    return path.partition("/")[0] in (MARKER, PURGED, VOCABULARIES, *HARMLESS)
