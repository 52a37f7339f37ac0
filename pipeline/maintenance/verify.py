"""Check every file of a snapshot, a pack, an export or a selection."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from pipeline.arrays import Ragged
from pipeline.errors import DamagedError
from pipeline.jobs.scan import Item, Scanner, part_items
from pipeline.output.columns import IDS
from pipeline.output.derived import DerivedManifest
from pipeline.output.output import Output
from pipeline.output.publish import differing_copies, is_being_copied
from pipeline.output.purged_in import purged_in_folder, records_for
from pipeline.output.receipts import PARTS, damage_path, owner_of, read_receipts, receipt_path
from pipeline.output.snapshot import DAMAGE, REJECTS, REPORT, Snapshot
from pipeline.output.state import STATE
from pipeline.report.html import is_whole_report
from pipeline.storage.parts import Part, is_sound, read_part
from pipeline.storage.storage import Storage


@dataclass(frozen=True)
class Fault:
    """While the file `mark` exists, a run takes the thing for damaged. Without one, a run sees that by itself."""

    message: str
    mark: str | None


def find_faults(output: Output, snapshot: Snapshot, scanner: Scanner) -> Iterator[Fault]:
    storage = snapshot.storage
    manifest = snapshot.manifest
    files = storage.files(PARTS)
    parts: dict[str | None, list[tuple[Part, int | None]]] = {id: [] for id in manifest.units}
    for part in manifest.parts:
        parts[owner_of(part.path)].append((part, files[part.path].size if part.path in files else None))
    items = [
        Item(f"{id} {[files.get(part.path) for part, _ in own]}", sum(part.bytes for part, _ in own), (str(id), own))
        for id, own in parts.items()
    ]
    check = partial(_unit_faults, storage, manifest.tokenizer.size)
    yield from chain.from_iterable(scanner.map("verifying", items, check, list[Fault]))
    names = [name for name in (*manifest.files, STATE) if not snapshot.has(name)]
    mark = f"{snapshot.folder}/{DAMAGE}"
    for name in names if is_whole_report(storage.read(f"{snapshot.folder}/{REPORT}")) else [*names, REPORT]:
        yield Fault(f"{snapshot.folder}/{name} is missing or does not have its checksum", mark)
    copies = differing_copies(snapshot)
    if not is_being_copied(snapshot) and output.head().current == snapshot.number:
        for name in copies:
            yield Fault(f"{name} is missing or does not have its checksum", mark if name == REJECTS else None)


def _unit_faults(storage: Storage, vocabulary: int, unit: tuple[str, list[tuple[Part, int | None]]]) -> list[Fault]:
    """A unit is its id, and its parts with the sizes that they have."""
    id, parts = unit
    faults = [f"{part.path} {fault}" for part, size in parts if (fault := _part_fault(storage, vocabulary, part, size))]
    ((_, receipt),) = read_receipts(storage, [id])
    if receipt is None:
        faults.append(f"{receipt_path(id)} is missing or corrupt")
    elif receipt.rejects and not is_sound(storage, receipt.rejects):
        faults.append(f"{receipt.rejects.path} is missing or corrupt")
    return [Fault(fault, damage_path(id)) for fault in faults]


def _size_fault(part: Part, size: int | None) -> str | None:
    if size is None:
        return "is missing"
    return None if size == part.bytes else f"has {size:,} bytes, not {part.bytes:,}"


def _part_fault(storage: Storage, vocabulary: int, part: Part, size: int | None) -> str | None:
    if fault := _size_fault(part, size):
        return fault
    rows = tokens = largest = 0
    try:
        for batch in read_part(storage, part, ""):
            ids = Ragged.of(batch[IDS])
            rows += len(ids)
            tokens += len(ids.values)
            largest = max(largest, int(ids.values.max(initial=0)))
    except DamagedError:
        return "does not have its checksum"
    if (rows, tokens) != (part.rows, part.tokens):
        return f"has {rows:,} rows and {tokens:,} tokens, not {part.rows:,} and {part.tokens:,}"
    return f"has the id {largest}, and the tokenizer's largest is {vocabulary - 1}" if largest >= vocabulary else None


def damaged_files(scanner: Scanner, record: DerivedManifest[Any]) -> Iterator[str]:
    if record.pending is not None:
        yield f"the last `{record.kind}` did not finish"
        return
    present = scanner.storage.files()
    unread = []
    for part in map(record.part, record.files):
        if fault := _size_fault(part, present[part.path].size if part.path in present else None):
            yield f"{part.path} {fault}"
        elif part.checksum:
            unread.append(part)
    verdicts = scanner.map("verifying", part_items(unread), partial(is_sound, scanner.storage), bool)
    yield from (f"{part.path} does not have its checksum" for part, ok in zip(unread, verdicts, strict=True) if not ok)


def purged_documents(storage: Storage, manifest: DerivedManifest[Any], given: dict[str, str]) -> Iterator[str]:
    """`given` says where the sources are now, by their names."""
    records = records_for(storage, given)
    for origin in manifest.sources:
        if not records(origin):
            key = f"mix.sources.{origin.name}.dir" if "mix" in manifest.settings else "output.dir"
            yield (
                f"it was made from snapshot {origin.snapshot} of {origin.output}, which was not found, "
                f"so it may hold purged documents; if that has moved, give it as {key}"
            )
    yield from purged_in_folder(storage, records)
