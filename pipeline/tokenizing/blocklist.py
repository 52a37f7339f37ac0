"""Hold an output against a blocklist: which units a changed list touches, and what must not come back."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from pipeline.config import CorpusConfig
from pipeline.corpus.blocklist import Blocklist, hash_of
from pipeline.errors import DamagedError, RefusedError, plural
from pipeline.jobs.scan import Scanner, part_items
from pipeline.output.purged import Purged
from pipeline.output.receipts import PARTS, UnitReceipt, owner_of, read_receipts, receipt_path, split_blocklist
from pipeline.output.snapshot import Snapshot
from pipeline.storage.parts import Part, read_part
from pipeline.storage.storage import Storage

_RESTORE = "To let those documents come back, add corpus.restore_purged=true."


@dataclass
class BlockedIdScan:
    """Parts never change, so each is read once. One that cannot be read is found as None."""

    scanner: Scanner
    blocklist: Blocklist
    _found: dict[str, set[str] | None] = field(default_factory=dict)

    @property
    def storage(self) -> Storage:
        return self.scanner.storage

    def listed_in(self, parts: Collection[Part], scanner: Scanner | None = None) -> set[str] | None:
        """The hashes of the listed ids that these parts hold. Without a scanner, they are read on this machine."""
        if not self.blocklist.hashes:
            return set()
        if unread := [part for part in parts if part.path not in self._found]:
            read = partial(_listed_in, self.storage, self.blocklist)
            answers = (scanner or self.scanner.here()).map(
                "looking for listed ids", part_items(unread), read, set[str] | None, self.blocklist.digest
            )
            self._found.update(zip((part.path for part in unread), answers, strict=True))
        found = [self._found[part.path] for part in parts]
        return None if None in found else set[str]().union(*filter(None, found))

    def receipts(self, ids: list[str]) -> Iterator[UnitReceipt]:
        return (receipt for _, receipt in read_receipts(self.storage, ids) if receipt)

    def admitted(self, ids: Iterable[str], scanner: Scanner | None = None) -> set[str]:
        """The units whose rows and rejects are those that this list would give."""
        listed = self.blocklist.hashes
        units = set(ids)
        same = {id for id in units if split_blocklist(id)[1] == self.blocklist.digest}
        others = {
            receipt.unit: receipt.parts
            for receipt in self.receipts(sorted(units - same))
            if listed.issuperset(receipt.blocked) and listed.isdisjoint(receipt.unusable)
        }
        self.listed_in([part for parts in others.values() for part in parts], scanner)
        return same | {id for id, parts in others.items() if self.listed_in(parts) == set()}


def _listed_in(storage: Storage, blocklist: Blocklist, part: Part) -> set[str] | None:
    try:
        return {hash_of(name) for rows in read_part(storage, part, "") for name in blocklist.find(rows).values()}
    except DamagedError:
        return None


def refuse_returns(storage: Storage, previous: Snapshot | None, blocklist: Blocklist, corpus: CorpusConfig) -> None:
    purged = Purged.read(storage)
    if corpus.blocklist is None and (purged.listed or _had_a_list(storage, previous)):
        raise RefusedError(
            f"{storage.root} was made with a blocklist, and without it the blocked documents would come back.",
            "Give the list as corpus.blocklist=FILE, also if it is empty now.",
        )
    if corpus.restore_purged:
        return
    if lacking := {*purged.listed, *_blocked_before(previous, blocklist)} - blocklist.hashes:
        raise RefusedError(
            f"corpus.blocklist lacks {plural(len(lacking), 'id')} that {storage.root} has blocked or purged.",
            f"Keep the earlier ids in the list. {_RESTORE}",
        )
    if purged.listed and purged.id_field != corpus.id_field:
        raise RefusedError(
            f"The documents that `purge` removed from {storage.root} are known by their field {purged.id_field!r}.",
            f"Keep that as corpus.id_field. {_RESTORE}",
        )


def _blocked_before(previous: Snapshot | None, blocklist: Blocklist) -> Iterator[str]:
    if previous and previous.manifest.blocklist_digest not in ("", blocklist.digest):
        ids = [id for id in previous.manifest.units if split_blocklist(id)[1]]
        for _, receipt in read_receipts(previous.storage, ids):
            yield from receipt.blocked if receipt else ()


def withdraw_if_purged(storage: Storage, receipt: UnitReceipt, blocklist: Blocklist, corpus: CorpusConfig) -> None:
    """A unit's last step. A purge that was recorded too late to be seen here will itself find the unit's files."""
    later = frozenset(Purged.read(storage).listed) - blocklist.hashes
    if corpus.restore_purged or not later:
        return
    if BlockedIdScan(Scanner(storage), Blocklist(later)).listed_in(receipt.parts) != set() or later & set(
        receipt.unusable
    ):
        storage.delete([receipt_path(receipt.unit), *(file.path for file in receipt.files())])
        raise RefusedError(
            f"Documents were purged from {storage.root} while this run was tokenizing them, so it has withdrawn them.",
            "Run again with the new blocklist.",
        )


def _had_a_list(storage: Storage, previous: Snapshot | None) -> bool:
    """Where no manifest can be read, the names of the units tell."""
    if previous:
        return previous.manifest.blocklist is not None
    return any(split_blocklist(owner_of(f"{PARTS}/{name}") or "")[1] for name in storage.children(PARTS))


def forget_restored(storage: Storage, blocklist: Blocklist, corpus: CorpusConfig) -> None:
    if corpus.restore_purged:
        purged = Purged.read(storage)
        purged.only(blocklist.hashes if purged.id_field == corpus.id_field else frozenset()).save(storage)
