"""Search the parts that an output already has for documents that must be dropped.

A run does this when its takedowns differ from those that a unit was made with. Most takedowns touch few units, so one
pass over the parts spares it from tokenizing the whole corpus again. `purge` does it to find the snapshots to delete.

A part holds names and tokens but no text, so those two are what is compared.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from pipeline.arrays import Ragged
from pipeline.build.takedowns import Takedowns
from pipeline.errors import DamagedError
from pipeline.execution.scan import Scanner, part_items
from pipeline.output.columns import IDS
from pipeline.output.ledger import Entries, LedgerEntry, add_checksums
from pipeline.output.receipts import UnitReceipt, read_receipts, split_blocklist
from pipeline.output.recipe import digest
from pipeline.read.identity import checksums_at, name_hash
from pipeline.read.items import name_of_row
from pipeline.storage.parts import Part, read_part
from pipeline.storage.storage import Storage


class PartMatches(msgspec.Struct, kw_only=True):
    """What one part holds of the takedowns."""

    # The checksums of the tokens of each document that is listed, by the hash of its name.
    named: Entries = {}
    # The rows that are not listed but have the tokens of a purged document, as in "a.jsonl:3 (mirror)".
    copies: list[str] = []
    is_damaged: bool = False

    @property
    def is_clean(self) -> bool:
        return not (self.named or self.copies or self.is_damaged)


@dataclass
class PartSearch:
    """Searches the parts of one output. Parts never change, so it reads each only once for the same takedowns."""

    scanner: Scanner
    # By the digest of what was searched for, and then by the part's path.
    _results: dict[str, dict[str, PartMatches]] = field(default_factory=dict)

    @property
    def storage(self) -> Storage:
        return self.scanner.storage

    def search(
        self, takedowns: Takedowns, parts: Collection[Part], scanner: Scanner | None = None
    ) -> dict[Part, PartMatches]:
        """Return what each part holds. The parts are read on this machine, unless a `scanner` is given."""
        if not takedowns.names.hashes:
            return dict.fromkeys(parts, PartMatches())
        key = digest([takedowns.names.digest, sorted(takedowns.tokens.name_by_checksum)])
        results = self._results.setdefault(key, {})
        unread = [part for part in dict.fromkeys(parts) if part.path not in results]
        if unread:
            scanner = scanner or self.scanner.here()
            search_one = partial(_search_part, self.storage, takedowns)
            found = scanner.map("looking for takedowns", part_items(unread), search_one, PartMatches, key)
            for part, matches in zip(unread, found, strict=True):
                results[part.path] = matches
        return {part: results[part.path] for part in parts}

    def reusable_units(self, takedowns: Takedowns, ids: Iterable[str], scanner: Scanner | None = None) -> set[str]:
        """Return the units that have exactly the rows and rejects that these takedowns would give them."""
        reusable = set()
        made_with_others = []
        for id in sorted(set(ids)):
            _, made_with = split_blocklist(id)
            if made_with == takedowns.digest:
                reusable.add(id)
            else:
                made_with_others.append(id)

        candidates = []
        for _, receipt in read_receipts(self.storage, made_with_others):
            if receipt and _has_the_same_rejects(receipt, takedowns):
                candidates.append(receipt)
        matches = self.search(takedowns, [part for receipt in candidates for part in receipt.parts], scanner)
        for receipt in candidates:
            if all(matches[part].is_clean for part in receipt.parts):
                reusable.add(receipt.unit)
        return reusable


def _has_the_same_rejects(receipt: UnitReceipt, takedowns: Takedowns) -> bool:
    """Whether all that the unit dropped is still to be dropped, and nothing that its encoder rejected is."""
    return (
        takedowns.names.hashes.issuperset(receipt.blocked)
        and takedowns.originals.issuperset(receipt.dropped_copies)
        and not takedowns.matches_any(receipt.unusable)
    )


def _search_part(storage: Storage, takedowns: Takedowns, part: Part) -> PartMatches:
    matches = PartMatches()
    try:
        for rows in read_part(storage, part, ""):
            tokens = Ragged.of(rows[IDS])
            listed_offsets = set()
            for offset, name in takedowns.names.find(rows):
                listed_offsets.add(offset)
                seen = LedgerEntry(matched_as=name.kind, tokens=checksums_at(tokens, offset))
                add_checksums(matches.named, name_hash(name.value), seen)
            for copy in takedowns.tokens.find(tokens):
                if copy.offset not in listed_offsets:
                    matches.copies.append(name_of_row(rows, copy.offset))
    except DamagedError:
        return PartMatches(is_damaged=True)
    return matches
