"""Hold what an output has against a blocklist, so that a changed list remakes only the units that it touches."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pipeline.corpus.blocklist import Blocklist
from pipeline.errors import DamagedError, RefusedError, plural
from pipeline.progress import Progress
from pipeline.store.parts import Part
from pipeline.store.purged import Purged
from pipeline.store.receipts import Receipt, parse_receipt, receipt_path, split_blocklist
from pipeline.store.snapshot import Snapshot, read_part
from pipeline.store.storage import Storage


@dataclass
class Screen:
    """Parts never change, so each is read once. One that cannot be read is found as None."""

    storage: Storage
    blocklist: Blocklist
    _found: dict[str, set[str] | None] = field(default_factory=dict)

    def listed_in(self, parts: Collection[Part]) -> set[str] | None:
        """The hashes of the listed ids that these parts hold."""
        if not self.blocklist.hashes:
            return set()
        if unread := [part for part in parts if part.path not in self._found]:
            with Progress("looking for listed ids", sum(part.bytes for part in unread)) as progress:
                for part in unread:
                    self._found[part.path] = self._read(part)
                    progress.advance(part.bytes)
        found = [self._found[part.path] for part in parts]
        return None if None in found else set[str]().union(*filter(None, found))

    def _read(self, part: Part) -> set[str] | None:
        try:
            return {
                hash for rows in read_part(self.storage, part, "") for hash in self.blocklist.find(rows["id"]).values()
            }
        except DamagedError:
            return None

    def receipts(self, ids: list[str]) -> Iterable[Receipt]:
        return filter(None, map(parse_receipt, ids, self.storage.read_many(map(receipt_path, ids))))

    def admitted(self, ids: Iterable[str]) -> set[str]:
        """The units whose rows are those that this list would give."""
        same, others = set[str](), dict[str, list[Part]]()
        unknown = []
        for id in ids:
            if split_blocklist(id)[1] == self.blocklist.digest:
                same.add(id)
            else:
                unknown.append(id)
        for receipt in self.receipts(unknown):
            if self.blocklist.hashes.issuperset(receipt.blocked):
                others[receipt.unit] = receipt.parts
        self.listed_in([part for parts in others.values() for part in parts])
        return same | {id for id, parts in others.items() if self.listed_in(parts) == set()}

    def refuse_returns(self, previous: Snapshot | None, *, is_given: bool, rebuild: bool) -> None:
        """Raise if documents would come back because the list was forgotten, or has lost ids that were purged."""
        root, lacking = self.storage.root, set(Purged.read(self.storage).removed) - self.blocklist.hashes
        if not is_given and (lacking or (previous and previous.manifest.blocklist)):
            raise RefusedError(
                f"{root} was made with a blocklist, and without it the blocked documents would come back.",
                "Give the list as corpus.blocklist=FILE. To stop using one, give an empty file once.",
            )
        if lacking and not rebuild:
            raise RefusedError(
                f"corpus.blocklist lacks {plural(len(lacking), 'id')} that `purge` removed from {root}.",
                "Keep the earlier ids in the list. To let their documents come back, add output.rebuild=true.",
            )

    def forget_unlisted(self) -> None:
        """After a commit that has let purged documents come back."""
        purged = Purged.read(self.storage)
        if not self.blocklist.hashes.issuperset(purged.removed):
            purged.only(self.blocklist.hashes).save(self.storage)
