"""Check every file of a snapshot, a pack, an export or a selection."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.arrays import Ragged
from pipeline.errors import DamagedError
from pipeline.output.columns import IDS
from pipeline.output.derived import DerivedManifest
from pipeline.output.output import Output
from pipeline.output.publish import differing_copies, is_being_copied
from pipeline.output.purged_in import purged_in_folder, records_for
from pipeline.output.receipts import PARTS, damage_path, owner_of, read_receipts, receipt_path
from pipeline.output.snapshot import DAMAGE, REJECTS, REPORT, Snapshot
from pipeline.output.state import STATE
from pipeline.progress import Progress
from pipeline.report.html import is_whole_report
from pipeline.storage.parts import Part, is_sound
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import Entry, Storage, stream


@dataclass(frozen=True)
class Fault:
    """While the file `mark` exists, a run takes the thing for damaged. Without one, a run sees that by itself."""

    message: str
    mark: str | None


def find_faults(output: Output, snapshot: Snapshot) -> Iterator[Fault]:
    storage = snapshot.storage
    manifest = snapshot.manifest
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
    copies = differing_copies(snapshot)
    if not is_being_copied(snapshot) and output.head().current == snapshot.number:
        for name in copies:
            yield Fault(f"{name} is missing or does not have its checksum", mark if name == REJECTS else None)


def _part_fault(snapshot: Snapshot, part: Part, entry: Entry | None) -> str | None:
    if entry is None:
        return "is missing"
    if entry.size != part.bytes:
        return f"has {entry.size:,} bytes, not {part.bytes:,}"
    rows = tokens = largest = 0
    try:
        for batch in snapshot.batches([IDS], [part]):
            ids = Ragged.of(batch[IDS])
            rows += len(ids)
            tokens += len(ids.values)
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


def damaged_files(storage: Storage, record: DerivedManifest[Any]) -> Iterator[str]:
    if record.pending is not None:
        yield f"the last `{record.kind}` did not finish"
        return
    present = storage.files()
    with Progress("verifying", sum(record.files.values())) as progress:
        for path, size in record.files.items():
            if path not in present:
                yield f"{path} is missing"
            elif present[path].size != size:
                yield f"{path} has {present[path].size:,} bytes, not {size:,}"
            elif record.checksums[path] and checksum_of(stream(storage, path)) != record.checksums[path]:
                yield f"{path} does not have its checksum"
            progress.advance(size)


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
