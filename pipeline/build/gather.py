"""Add up the receipts of a snapshot's units: their counts, their parts and their rejects.

Reading every receipt would make a small refresh of a large output slow, and cost one request for each unit in a bucket.
So the units are cut into *chunks* of consecutive ones, and the sum of each chunk is kept in `.tokenmill/sums.json`. A
refresh reads only the receipts of the chunks in which a unit has changed.

That file is only a cache. A sum is used only if its receipts still have the same sizes and times, and its parts are
complete.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from pipeline.build.inventory import Inventory
from pipeline.errors import DamagedWorkError, OutdatedPlanError, some
from pipeline.output.receipts import UnitReceipt, damage_path, owner_of, read_receipts, receipt_path
from pipeline.output.recipe import digest
from pipeline.progress import Progress
from pipeline.stats.counts import Counts
from pipeline.stats.tally import Tally
from pipeline.storage.parts import Part
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, write
from pipeline.version import FORMAT_VERSION

SUMS = f"{PRIVATE}/sums.json"
# Chunks have at least this many units on average, and more where there would otherwise be too many chunks.
_SMALLEST_CHUNK = 4
_MOST_CHUNKS = 256
# A chunk that chance has not ended is cut at this many times the average length.
_MAX_TIMES_AVERAGE = 8


class _Sum(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The stored sum of one chunk."""

    counts: msgspec.Raw
    parts: list[Part]
    rejects: list[Part]
    blocked: list[str]
    engines: dict[str, int]


class _SumsFile(msgspec.Struct, forbid_unknown_fields=True):
    by_chunk: dict[str, _Sum] = msgspec.field(name="by_stretch")  # The name is part of the stored format.
    format_version: int = FORMAT_VERSION


@dataclass
class Totals:
    """The sum of some units' receipts."""

    tally: Tally
    parts: list[Part] = field(default_factory=list)
    rejects: list[Part] = field(default_factory=list)
    # The hashes of the listed names that matched a record.
    blocked: set[str] = field(default_factory=set)
    # How many units each engine made.
    engines: Counter[str] = field(default_factory=Counter)
    chunk_sums: dict[str, _Sum] = field(default_factory=dict)

    def add_receipt(self, receipt: UnitReceipt, counts: Counts) -> None:
        self.tally.add(counts)
        self.parts += receipt.parts
        if receipt.rejects:
            self.rejects.append(receipt.rejects)
        self.blocked.update(receipt.blocked)
        self.engines[receipt.engine] += 1

    def add_chunk(self, key: str, chunk: _Sum) -> None:
        self.tally.add(msgspec.json.decode(chunk.counts, type=Counts))
        self.parts += chunk.parts
        self.rejects += chunk.rejects
        self.blocked.update(chunk.blocked)
        self.engines.update(chunk.engines)
        self.chunk_sums[key] = chunk

    def as_sum(self) -> _Sum:
        counts = msgspec.Raw(msgspec.json.encode(self.tally.freeze()))
        return _Sum(counts, self.parts, self.rejects, sorted(self.blocked), self.engines)

    def save_sums(self, storage: Storage) -> None:
        """Keep the sums of the chunks for the next refresh, unless the units are too few for that to help."""
        unit_count = self.engines.total()
        if unit_count > _SMALLEST_CHUNK:
            write(storage, SUMS, seal(_SumsFile(self.chunk_sums), indented=False))
        else:
            storage.delete([SUMS])


def gather(storage: Storage, ids: list[str], inventory: Inventory, vocabulary_size: int) -> Totals:
    """Return the totals of these units. If any turns out to be damaged, mark it and raise, so that it is made again."""
    chunks = {}
    for chunk_ids in _cut_into_chunks(ids):
        key = digest([(id, inventory.receipt_stamp(id)) for id in chunk_ids])
        chunks[key] = chunk_ids
    cached = _read_valid_sums(storage, chunks, inventory)
    # One stream for all chunks, so that a bucket is read with many requests at once.
    receipts = read_receipts(storage, [id for key in chunks if key not in cached for id in chunks[key]])

    totals = Totals(Tally(vocabulary_size))
    damaged: list[str] = []
    with Progress("adding up", len(ids)) as progress:
        for key, chunk_ids in chunks.items():
            chunk = cached.get(key)
            if chunk is None:
                chunk = _add_up(islice(receipts, len(chunk_ids)), inventory, vocabulary_size, damaged)
            totals.add_chunk(key, chunk)
            progress.advance(len(chunk_ids))

    if damaged:
        for id in damaged:
            write(storage, damage_path(id), b"")
        names = some(map(receipt_path, damaged), 3)
        raise DamagedWorkError(f"{storage.root} has damaged receipts or parts: {names}.", "Run again to remake them.")
    if not inventory.accepts_engines(totals.engines):
        raise OutdatedPlanError("Some parts were made by an engine that was then found to disagree.", "Run again.")
    return totals


def _cut_into_chunks(ids: list[str]) -> Iterator[list[str]]:
    """Cut after each unit whose hash is divisible by the average length, so that a new unit moves no other border."""
    # As a power of two, the average length changes only when the corpus doubles, so the stored sums stay of use.
    power_of_two = 1 << (len(ids) // _MOST_CHUNKS).bit_length()
    average_length = max(_SMALLEST_CHUNK, power_of_two)
    chunk = []
    for id in ids:
        chunk.append(id)
        if int(digest(id), 16) % average_length == 0 or len(chunk) == _MAX_TIMES_AVERAGE * average_length:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _read_valid_sums(storage: Storage, chunks: dict[str, list[str]], inventory: Inventory) -> dict[str, _Sum]:
    stored = decode_or_none(storage.read(SUMS), _SumsFile) or _SumsFile({})
    valid = {}
    for key, chunk in stored.by_chunk.items():
        files_by_unit = defaultdict(list)
        for file in (*chunk.parts, *chunk.rejects):
            files_by_unit[owner_of(file.path)].append(file)
        if key in chunks and all(inventory.is_complete(id, files_by_unit[id]) for id in chunks[key]):
            valid[key] = chunk
    return valid


def _add_up(
    receipts: Iterable[tuple[str, UnitReceipt | None]], inventory: Inventory, vocabulary_size: int, damaged: list[str]
) -> _Sum:
    """Return the sum of one chunk's receipts. The ids of damaged units are appended to `damaged`."""
    totals = Totals(Tally(vocabulary_size))
    for id, receipt in receipts:
        counts = decode_or_none(bytes(receipt.counts), Counts) if receipt else None
        if receipt and counts and inventory.is_complete(id, receipt.files()):
            totals.add_receipt(receipt, counts)
        else:
            damaged.append(id)
    return totals.as_sum()
