"""Drop the records that the ledger of takedowns keeps out, while a worker encodes a unit.

`Takedowns` is the part of the ledger that a run acts on. A `UnitFilter` applies it to each batch:

1. It drops the records whose name is listed, and those whose text is that of a purged document.
2. It encodes the rest.
3. If a row has the tokens of a purged document, it drops that record too, and encodes the batch again. This catches
   copies of a document that had left the corpus before it was purged, so that only its tokens were ever seen.

A dropped record becomes a reject with the reason `blocked`. Its checksums go into the unit's receipt, from where the
commit adds them to the ledger. With an empty ledger, only step 2 runs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from pipeline.arrays import Ragged
from pipeline.errors import TokenizerError
from pipeline.output.ledger import Entries, LedgerEntry, add_checksums
from pipeline.read.batch import Batch
from pipeline.read.blocklist import BLOCKED, Blocklist
from pipeline.read.identity import (
    Checksums,
    checksum_at,
    checksums_at,
    checksums_by_length,
    name_hash,
    names_of,
    texts_of,
)
from pipeline.tokenizer.framing import Framed

# Masks and encodes a batch. It returns the batch with one entry for each row that it made, and the rows' tokens.
Encode = Callable[[Batch], tuple[Batch, Framed]]


class Copy(NamedTuple):
    """A row whose text or tokens are in the ledger. `original` is the hash of the name that they are stored under."""

    offset: int
    original: str


@dataclass
class ChecksumIndex:
    """The checksums of texts, or of token sequences, whose copies are to be dropped."""

    # For each checksum, the hash of the name under which the ledger has it.
    name_by_checksum: dict[str, str] = field(default_factory=dict)
    # The lengths of what was hashed. A row of any other length is no copy, and need not be hashed.
    lengths: set[int] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.name_by_checksum)

    def add(self, name: str, checksums: Checksums) -> None:
        self.name_by_checksum.update(dict.fromkeys(checksums, name))
        self.lengths.update(checksums.values())

    def find(self, rows: Ragged) -> Iterator[Copy]:
        for offset, checksum in checksums_by_length(rows, self.lengths):
            if checksum in self.name_by_checksum:
                yield Copy(offset, self.name_by_checksum[checksum])


@dataclass(frozen=True)
class Takedowns:
    """What a run drops: the records with these names, these texts or these tokens."""

    names: Blocklist = field(default_factory=Blocklist)
    # The hashes of the names whose copies are dropped. `texts` and `tokens` are from their entries.
    originals: frozenset[str] = frozenset()
    texts: ChecksumIndex = field(default_factory=ChecksumIndex)
    tokens: ChecksumIndex = field(default_factory=ChecksumIndex)

    @classmethod
    def of(cls, entries: Entries, *, keep_copies: bool) -> "Takedowns":
        """Drop every name in the ledger and, unless `keep_copies` is set, the copies of the purged documents.

        A document has *moved* if it has left the file or row that names it. Only its text and tokens can find it then,
        so those count even with `keep_copies`, and even if it is only blocked.
        """
        originals = []
        texts = ChecksumIndex()
        tokens = ChecksumIndex()
        for name in sorted(entries):
            entry = entries[name]
            if entry.has_moved or (entry.is_purged and not keep_copies):
                originals.append(name)
                texts.add(name, entry.texts)
                tokens.add(name, entry.tokens)
        return cls(Blocklist(frozenset(entries)), frozenset(originals), texts, tokens)

    @cached_property
    def digest(self) -> str:
        """A hash of all that is dropped, or the empty string if nothing is. It is the last piece of a unit's id."""
        checksums = sorted([*self.texts.name_by_checksum, *self.tokens.name_by_checksum])
        if not checksums:
            return self.names.digest
        return xxhash.xxh3_64_hexdigest("".join([self.names.digest, *checksums]).encode())

    def matches_any(self, hashes: Iterable[str]) -> bool:
        """Whether a record with any of these name hashes or text checksums is dropped."""
        return any(value in self.names.hashes or value in self.texts.name_by_checksum for value in hashes)

    def drop_from(self, batch: Batch) -> Batch:
        """Return the batch without the records that match by name or by text. It is for a reader that never encodes."""
        offsets = [row.offset for row in self.names.find(batch.names())]
        offsets += [copy.offset for copy in self.texts.find(texts_of(batch))]
        return _reject_as_blocked(batch, offsets)


class UnitFilter:
    """Encodes the batches of one unit without their takedowns, and collects what the receipt says about those."""

    def __init__(self, takedowns: Takedowns, encode: Encode) -> None:
        self._takedowns = takedowns
        self._encode = encode
        # The checksums of the records that were dropped for their name, and of those that were dropped as copies.
        self.named: Entries = {}
        self.copies: Entries = {}
        # The name hashes and text checksums of the records that the encoder rejected. The reason for such a reject
        # may quote the record, so a later takedown must find this unit although no part has the record.
        self.unusable: set[str] = set()

    def encode(self, batch: Batch) -> tuple[Batch, Framed]:
        if self._takedowns.names.hashes:
            batch = self._drop_by_name(batch)
        if self._takedowns.texts:
            batch = self._drop_copies(batch, list(self._takedowns.texts.find(texts_of(batch))))
        encoded, framed = self._encode(batch)
        if self._takedowns.tokens and (copies := self._token_copies(batch, encoded, framed)):
            batch = self._drop_copies(batch, copies)
            encoded, framed = self._encode(batch)
        if len(encoded.rejects) > len(batch.rejects):
            self._note_unusable(batch, encoded)
        return encoded, framed

    def _drop_by_name(self, batch: Batch) -> Batch:
        listed = list(self._takedowns.names.find(batch.names()))
        offsets = [row.offset for row in listed]
        checksums = self._checksums_of(batch, offsets)
        for offset, name in listed:
            seen = LedgerEntry(matched_as=name.kind, texts=checksums[offset].texts, tokens=checksums[offset].tokens)
            add_checksums(self.named, name_hash(name.value), seen)
        return _reject_as_blocked(batch, offsets)

    def _drop_copies(self, batch: Batch, copies: list[Copy]) -> Batch:
        offsets = [copy.offset for copy in copies]
        checksums = self._checksums_of(batch, offsets)
        for offset, original in copies:
            add_checksums(self.copies, original, checksums[offset])
        return _reject_as_blocked(batch, offsets)

    def _token_copies(self, batch: Batch, encoded: Batch, framed: Framed) -> list[Copy]:
        """Find copies among the encoded rows, and return them by their offsets in `batch`."""
        found = list(self._takedowns.tokens.find(framed.ids))
        if not found:
            return []
        row_locations = _locations(encoded)
        originals = {row_locations[copy.offset]: copy.original for copy in found}
        copies = []
        for offset, location in enumerate(_locations(batch)):
            if location in originals:
                copies.append(Copy(offset, originals[location]))
        return copies

    def _checksums_of(self, batch: Batch, offsets: list[int]) -> dict[int, LedgerEntry]:
        """Hash the text and the tokens of these records. They are encoded just for that."""
        if not offsets:
            return {}
        offsets = sorted(set(offsets))
        records = batch.take(np.array(offsets))
        tokens: dict[tuple[str, int], Checksums] = {}
        # A record may be listed for the very reason that it cannot be encoded.
        with suppress(TokenizerError):
            encoded, framed = self._encode(records)
            for row, location in enumerate(_locations(encoded)):
                tokens.setdefault(location, {}).update(checksums_at(framed.ids, row))
        texts = texts_of(records)
        checksums = {}
        for index, location in enumerate(_locations(records)):
            checksums[offsets[index]] = LedgerEntry(texts=checksums_at(texts, index), tokens=tokens.get(location, {}))
        return checksums

    def _note_unusable(self, batch: Batch, encoded: Batch) -> None:
        usable = set(_locations(encoded))
        texts = texts_of(batch)
        ids = batch.metadata["id"]
        for offset, location in enumerate(_locations(batch)):
            if location not in usable:
                names = names_of(ids[offset].as_py(), *location)
                self.unusable.update(name_hash(name.value) for name in names)
                self.unusable.add(checksum_at(texts, offset))


def _locations(batch: Batch) -> list[tuple[str, int]]:
    """Return the file and row of each entry. They tie an encoded row to its record, which can give several or none."""
    names = batch.names()
    return list(zip(names["source"].to_pylist(), names["row"].to_pylist(), strict=True))


def _reject_as_blocked(batch: Batch, offsets: list[int]) -> Batch:
    return batch.reject(dict.fromkeys(offsets, BLOCKED))
