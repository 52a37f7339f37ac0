"""Add up the receipts of a snapshot's units."""

from collections import Counter
from dataclasses import dataclass, field

from pipeline.errors import DamagedWorkError, OutdatedPlanError, some
from pipeline.progress import Progress
from pipeline.stats.counts import Counts, Tally
from pipeline.store.parts import Part
from pipeline.store.receipts import damage_path, read_receipts, receipt_path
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


def gather(storage: Storage, ids: list[str], inventory: Inventory, vocabulary_size: int) -> Gathered:
    """Units that turn out not to be whole are marked, so that planning again remakes them."""
    gathered = Gathered(Tally(vocabulary_size))
    broken = []
    with Progress("adding up", len(ids)) as progress:
        for id, receipt in read_receipts(storage, ids):
            progress.advance(1)
            counts = receipt and decode_or_none(bytes(receipt.counts), Counts)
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
    for id in broken:
        write(storage, damage_path(id), b"")
    if broken:
        names = some(map(receipt_path, broken), 3)
        raise DamagedWorkError(f"{storage.root} has damaged receipts or parts: {names}.", "Run again to remake them.")
    return gathered
