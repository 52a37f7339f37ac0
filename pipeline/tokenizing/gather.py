"""Add up the receipts of a snapshot's units, and check each one against what else is known."""

from collections import Counter
from dataclasses import dataclass, field

from pipeline.errors import DamagedWorkError, OutdatedPlanError, some
from pipeline.progress import Progress
from pipeline.stats.counts import Counts, Tally
from pipeline.stats.sources import read_sources
from pipeline.store.parts import Part
from pipeline.store.receipts import Receipt, damage_path, read_receipts, receipt_path
from pipeline.store.snapshot import SOURCES, Snapshot
from pipeline.store.storage import Storage, write
from pipeline.store.stored import decode_or_none
from pipeline.tokenizing.inventory import Inventory


@dataclass
class Gathered:
    tally: Tally
    parts: list[Part] = field(default_factory=list)
    rejects: list[Part] = field(default_factory=list)
    blocked: set[str] = field(default_factory=set)
    engines: Counter[str] = field(default_factory=Counter)


def counts_of(receipt: Receipt, *, sealed: bool, vocabulary_size: int) -> Counts | None:
    """None if they are damaged. Without a seal, they must agree with each other and with the receipt's files."""
    counts = decode_or_none(bytes(receipt.counts), Counts)
    if counts is None or sealed:
        return counts
    totals = sum(p.rows for p in receipt.parts), sum(p.tokens for p in receipt.parts)
    rejected = receipt.rejects.rows if receipt.rejects else 0
    has_sources = {source.source for source in counts.sources} == receipt.sources.keys()
    return counts if has_sources and counts.add_up_to(*totals, rejected, vocabulary_size) else None


def gather(storage: Storage, ids: list[str], inventory: Inventory, size: int, previous: Snapshot | None) -> Gathered:
    """Units that turn out not to be whole are marked, so that planning again remakes them."""
    gathered, broken, unsealed = Gathered(Tally(size)), list[str](), dict[str, list[str]]()
    with Progress("adding up", len(ids)) as progress:
        for id, receipt, sealed in read_receipts(storage, ids):
            progress.advance(1)
            counts = receipt and counts_of(receipt, sealed=sealed, vocabulary_size=size)
            if not (receipt and counts and inventory.has_whole(id, receipt.files())):
                broken.append(id)
                continue
            if not inventory.trusts([receipt.engine]):
                raise OutdatedPlanError(
                    f"Some parts were made by {receipt.engine}, which was then found to disagree.", "Run again."
                )
            gathered.tally.add(counts)
            gathered.parts += receipt.parts
            gathered.rejects += filter(None, [receipt.rejects])
            gathered.blocked.update(receipt.blocked)
            gathered.engines[receipt.engine] += 1
            if not sealed:
                unsealed[id] = list(receipt.sources)
    if unsealed and previous and not broken and previous.has(SOURCES):
        broken = at_odds(previous, unsealed, gathered.tally)
    for id in broken:
        write(storage, damage_path(id), b"")
    if broken:
        names = some(map(receipt_path, broken), 3)
        raise DamagedWorkError(f"{storage.root} has damaged receipts or parts: {names}.", "Run again to remake them.")
    return gathered


def at_odds(previous: Snapshot, unsealed: dict[str, list[str]], tally: Tally) -> list[str]:
    """The published units whose sources' figures are no longer those that were published."""
    before, published = {row.source: row for row in read_sources(previous.read(SOURCES))}, set(previous.manifest.units)
    return [
        id
        for id, sources in unsealed.items()
        if id in published and any(before.get(name) != tally.sources.get(name) for name in sources)
    ]
