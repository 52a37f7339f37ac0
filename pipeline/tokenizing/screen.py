"""Hold what an output has against a blocklist, so that a changed list remakes only the units that it touches."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from pipeline.corpus.blocklist import Blocklist
from pipeline.errors import DamagedError
from pipeline.progress import Progress
from pipeline.store.parts import Part, read_part
from pipeline.store.receipts import Receipt, read_receipts, split_blocklist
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

    def receipts(self, ids: list[str]) -> Iterator[Receipt]:
        return (receipt for _, receipt in read_receipts(self.storage, ids) if receipt)

    def admitted(self, ids: Iterable[str]) -> set[str]:
        """The units whose rows and rejects are those that this list would give."""
        listed, units = self.blocklist.hashes, set(ids)
        same = {id for id in units if split_blocklist(id)[1] == self.blocklist.digest}
        others = {
            receipt.unit: receipt.parts
            for receipt in self.receipts(sorted(units - same))
            if listed.issuperset(receipt.blocked) and listed.isdisjoint(receipt.unusable)
        }
        self.listed_in([part for parts in others.values() for part in parts])  # at once, for one progress bar
        return same | {id for id, parts in others.items() if self.listed_in(parts) == set()}
