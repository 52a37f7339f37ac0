"""Check every file of a snapshot."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.arrays import Ragged
from pipeline.errors import DamagedError
from pipeline.progress import Progress
from pipeline.report.html import is_whole_report
from pipeline.store.columns import IDS
from pipeline.store.output import Output
from pipeline.store.parts import Part, is_sound
from pipeline.store.publish import COPYING, damaged_copies
from pipeline.store.receipts import PARTS, damage_path, owner_of, read_receipts, receipt_path
from pipeline.store.snapshot import DAMAGE, REJECTS, REPORT, Snapshot
from pipeline.store.state import STATE
from pipeline.store.storage import Entry


@dataclass(frozen=True)
class Fault:
    """While the file `mark` exists, a run takes the thing for damaged. Without one, a run sees that by itself."""

    message: str
    mark: str | None


def find_faults(output: Output, snapshot: Snapshot) -> Iterator[Fault]:
    storage, manifest = snapshot.storage, snapshot.manifest
    files = storage.files(PARTS)
    with Progress("verifying", sum(part.bytes for part in manifest.parts)) as progress:
        for part in manifest.parts:
            if fault := _part_fault(snapshot, part, files.get(part.path)):
                yield Fault(f"{part.path} {fault}", damage_path(str(owner_of(part.path))))
            progress.advance(part.bytes)
    yield from _receipt_faults(snapshot)
    names = [name for name in (*manifest.files, STATE) if not snapshot.has(name)]
    mark = f"{snapshot.folder}/{DAMAGE}"
    for name in names if is_whole_report(storage.read(f"{snapshot.folder}/{REPORT}")) else [*names, REPORT]:
        yield Fault(f"{snapshot.folder}/{name} is missing or does not have its checksum", mark)
    copies = damaged_copies(snapshot) if output.head().current == snapshot.number else []
    # A publish may be replacing them, or have been killed doing so.
    if copies and storage.read(COPYING) is None and output.head().current == snapshot.number:
        yield from (
            Fault(f"{name} is missing or does not have its checksum", mark if name == REJECTS else None)
            for name in copies
        )


def _part_fault(snapshot: Snapshot, part: Part, entry: Entry | None) -> str | None:
    if entry is None:
        return "is missing"
    if entry.size != part.bytes:
        return f"has {entry.size:,} bytes, not {part.bytes:,}"
    rows = tokens = largest = 0
    try:
        for batch in snapshot.batches([IDS], [part]):
            ids = Ragged.of(batch[IDS])
            rows, tokens = rows + len(ids), tokens + len(ids.values)
            largest = max(largest, int(ids.values.max(initial=0)))
    except DamagedError:
        return "does not have its checksum"
    if (rows, tokens) != (part.rows, part.tokens):
        return f"has {rows:,} rows and {tokens:,} tokens, not {part.rows:,} and {part.tokens:,}"
    if largest >= (size := snapshot.manifest.tokenizer.size):
        return f"has the id {largest}, and the tokenizer's largest is {size - 1}"
    return None


def _receipt_faults(snapshot: Snapshot) -> Iterator[Fault]:
    for id, receipt in read_receipts(snapshot.storage, snapshot.manifest.units):
        if receipt is None:
            yield Fault(f"{receipt_path(id)} is missing or corrupt", damage_path(id))
        elif receipt.rejects and not is_sound(snapshot.storage, receipt.rejects):
            yield Fault(f"{receipt.rejects.path} is missing or corrupt", damage_path(id))
