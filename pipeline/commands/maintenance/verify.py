"""Read every file of a snapshot, and compare it with the manifest. This is the work of `tokenmill verify`.

A run checks only sizes, which is fast but misses a flipped bit. So when `verify` finds a fault, it leaves a *damage
mark*: an empty file that tells the next run to make that unit or snapshot again. The functions here only find the
faults and name their marks. The command writes them.

A *unit* is one task of tokenizing, and its *parts* are the Arrow files of rows that it wrote.

The large files are read through a `Scanner`, which spreads them over the workers or a cluster.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from pipeline.arrays import Ragged
from pipeline.errors import DamagedError
from pipeline.execution.scan import Item, Scanner, part_items
from pipeline.output.columns import IDS
from pipeline.output.derived import DerivedFolder, DerivedManifest
from pipeline.output.output import Output
from pipeline.output.publish import differing_copies, is_being_copied
from pipeline.output.purged_in import ledgers_for, purged_in_folder
from pipeline.output.receipts import PARTS, damage_path, owner_of, read_receipts, receipt_path
from pipeline.output.snapshot import REJECTS, REPORT, Snapshot
from pipeline.output.state import STATE
from pipeline.output.store import damage_mark
from pipeline.report.html import is_whole_report
from pipeline.storage.parts import Part, has_checksum, read_part
from pipeline.storage.storage import Entry, Storage


@dataclass(frozen=True)
class Fault:
    """Something that is wrong. `mark` is the path of its damage mark, or None if the next run needs none."""

    message: str
    mark: str | None


class _ListedPart(NamedTuple):
    """A part as the manifest describes it, and its entry in the folder's listing, or None if it is missing."""

    part: Part
    entry: Entry | None


class _Unit(NamedTuple):
    id: str
    parts: list[_ListedPart]


def faults_of_output(output: Output, snapshot: Snapshot, scanner: Scanner) -> Iterator[Fault]:
    """Check the snapshot's units, and the files in its folder.

    The current snapshot's files have copies at the top of the output, and those are checked too.
    """
    yield from _faults_of_units(snapshot, scanner)

    mark = damage_mark(snapshot.number)
    damaged = [name for name in (*snapshot.manifest.files, STATE) if not snapshot.has(name)]
    if not is_whole_report(snapshot.storage.read(f"{snapshot.folder}/{REPORT}")):
        damaged.append(REPORT)
    for name in damaged:
        yield Fault(f"{snapshot.folder}/{name} is missing or does not have its checksum", mark)

    # Compare first, and check afterwards that the snapshot is still the current one. In the other order, a run that
    # commits in between would replace the copies, and they would be reported as damaged.
    copies = differing_copies(snapshot)
    if not is_being_copied(snapshot) and output.head().current == snapshot.number:
        for name in copies:
            # Every run compares and repairs the copies, except that of the rejects.
            yield Fault(f"{name} is missing or does not have its checksum", mark if name == REJECTS else None)


def faults_of_derived(folder: DerivedFolder[Any], manifest: DerivedManifest[Any], scanner: Scanner) -> Iterator[Fault]:
    """Check a snapshot of a pack, an export or a selection. Any fault makes the next job write a new snapshot."""
    mark = damage_mark(manifest.number)
    if manifest.pending is not None:
        yield Fault(f"the last `{manifest.kind}` did not finish", mark)
        return
    for message in folder.damaged_records(manifest):
        yield Fault(message, mark)
    listing = folder.storage.files()
    to_read = []
    for part in folder.stored_files(manifest):
        if problem := _size_problem(part, listing.get(part.path)):
            yield Fault(f"{part.path} {problem}", mark)
        elif part.checksum:  # The first release stored none.
            to_read.append(part)
    verdicts = scanner.map("verifying", part_items(to_read), partial(has_checksum, folder.storage), bool)
    for part, has_its_checksum in zip(to_read, verdicts, strict=True):
        if not has_its_checksum:
            yield Fault(f"{part.path} does not have its checksum", mark)


def purged_documents(
    folder: DerivedFolder[Any], manifest: DerivedManifest[Any], given: dict[str, str]
) -> Iterator[str]:
    """Say where a derived folder holds a document that its outputs have purged, or may hold one.

    `given` maps the names of sources to the places where the user says that they are now.
    """
    ledgers = ledgers_for(folder.storage, given)
    for origin in manifest.sources:
        if not ledgers(origin):
            key = f"mix.sources.{origin.name}.dir" if "mix" in manifest.settings else "output.dir"
            yield (
                f"it was made from snapshot {origin.snapshot} of {origin.output}, which was not found, "
                f"so it may hold purged documents; if that has moved, give it as {key}"
            )
    yield from purged_in_folder(folder.storage, ledgers)


def _faults_of_units(snapshot: Snapshot, scanner: Scanner) -> Iterator[Fault]:
    manifest = snapshot.manifest
    listing = snapshot.storage.files(PARTS)
    units = {id: _Unit(id, []) for id in manifest.units}
    for part in manifest.parts:
        units[str(owner_of(part.path))].parts.append(_ListedPart(part, listing.get(part.path)))
    items = []
    for unit in units.values():
        # The sizes and times are in the name, so that a cluster's stored verdict is not used for a changed file.
        name = f"{unit.id} {[listed.entry for listed in unit.parts]}"
        items.append(Item(name, sum(listed.part.bytes for listed in unit.parts), unit))
    check = partial(_check_unit, snapshot.storage, manifest.tokenizer.size)
    return chain.from_iterable(scanner.map("verifying", items, check, list[Fault]))


def _check_unit(storage: Storage, vocabulary_size: int, unit: _Unit) -> list[Fault]:
    """Check a unit's parts, its receipt and its file of rejects. This runs in a worker."""
    messages = []
    for part, entry in unit.parts:
        if problem := _size_problem(part, entry) or _content_problem(storage, vocabulary_size, part):
            messages.append(f"{part.path} {problem}")
    receipt = dict(read_receipts(storage, [unit.id]))[unit.id]
    if receipt is None:
        messages.append(f"{receipt_path(unit.id)} is missing or corrupt")
    elif receipt.rejects and not has_checksum(storage, receipt.rejects):
        messages.append(f"{receipt.rejects.path} is missing or corrupt")
    return [Fault(message, damage_path(unit.id)) for message in messages]


def _size_problem(part: Part, entry: Entry | None) -> str | None:
    if entry is None:
        return "is missing"
    if entry.size != part.bytes:
        return f"has {entry.size:,} bytes, not {part.bytes:,}"
    return None


def _content_problem(storage: Storage, vocabulary_size: int, part: Part) -> str | None:
    rows = 0
    tokens = 0
    largest_id = 0
    try:
        for batch in read_part(storage, part, ""):
            ids = Ragged.of(batch[IDS])
            rows += len(ids)
            tokens += len(ids.values)
            largest_id = max(largest_id, int(ids.values.max(initial=0)))
    except DamagedError:
        return "does not have its checksum"
    if rows != part.rows or tokens != part.tokens:
        return f"has {rows:,} rows and {tokens:,} tokens, not {part.rows:,} and {part.tokens:,}"
    if largest_id >= vocabulary_size:
        return f"has the id {largest_id}, and the tokenizer's largest is {vocabulary_size - 1}"
    return None
