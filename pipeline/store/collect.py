"""Delete what no kept snapshot needs, and pin snapshots against that.

Both change state.json first, as a commit does. So of two that overlap, after a lapsed lease or where
locks are local to a node, one fails before it has undone anything of the other.
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from pipeline.errors import BusyError, ConfigError, DamagedError
from pipeline.progress import log
from pipeline.store.output import Output
from pipeline.store.publish import SNAPSHOT_FILE
from pipeline.store.receipts import PARTS, SIGNATURES, owner_of, receipt_path, signed_part
from pipeline.store.scratch import ABANDONED_SECONDS, has_ended, this_process
from pipeline.store.snapshot import MANIFEST, PIN, Snapshot, snapshot_folder
from pipeline.store.state import STATE, Deletion, Head, OutputState
from pipeline.store.storage import Entry, write

# `datasets` writes the result of a user's `.map()` beside the first part.
CACHE = re.compile(r"(parts|snapshots/\d+)/cache-[0-9a-f]{16}\w*\.arrow")


@dataclass(frozen=True)
class Garbage:
    """`snapshots` has every number whose folder goes, committed or not, and `dropped` the committed ones."""

    kept: list[int]
    dropped: list[int]
    snapshots: list[int]
    units: list[str]
    files: dict[str, Entry]


def find_garbage(output: Output, head: Head, keep: int) -> Garbage:
    """Keep the last snapshots, the pinned ones, and parts that were finished since the last publish."""
    storage, live = output.storage, output.snapshots(head)
    signatures = storage.files(SIGNATURES)
    current = Snapshot.open(storage, head.history[-1])
    files, numbers = storage.files("snapshots") | storage.files(PARTS), output.snapshot_numbers()
    # A pin holds even where the snapshot is damaged, or state.json no longer lists it.
    pinned = {n for n in numbers if f"{snapshot_folder(n)}/{PIN}" in files} - head.dropped
    kept = [n for n in numbers if n in live[-keep:] or n in pinned]
    owners = {path: owner for path in files if (owner := owner_of(path))}
    needed, earlier = set[str](), set(head.doomed_units)
    for number in sorted({*kept, *live}):
        try:
            (needed if number in kept else earlier).update(Snapshot.open(storage, number).manifest.units)
        except DamagedError as error:
            if number in kept:
                way = f"run `tokenmill unpin snapshot={number}`" if number in pinned else "lower gc.keep"
                log.warning("%s No part is deleted while that snapshot is kept: %s.", error.message, way)
                needed.update(owners.values())
    # Later parts are a task's, or a stopped run's, and the next run will want them.
    published = files[f"{current.folder}/{MANIFEST}"].modified
    needed |= {owner for path, owner in owners.items() if files[path].modified >= published} - earlier
    folders = {snapshot_folder(number): number for number in numbers if number not in kept}
    doomed = {path for path, owner in owners.items() if owner not in needed}
    snapshots = set()
    for path in files:
        folder, name = path[: len(snapshot_folder(0))], path[len(snapshot_folder(0)) + 1 :]
        if folder in folders and (name == PIN or SNAPSHOT_FILE.fullmatch(name)):
            doomed.add(path)
            snapshots.add(folders[folder])
    units = sorted({owners[path] for path in doomed if path in owners})
    if units:  # nothing says which snapshot a cache is of, and it may hold rows that are deleted here
        doomed.update(filter(CACHE.fullmatch, files))
    for path, entry in signatures.items():
        if (part := signed_part(path)) and (part in doomed or part not in files):
            files[path] = entry
            doomed.add(path)
    return Garbage(
        kept, [n for n in live if n not in kept], sorted(snapshots), units, {p: files[p] for p in sorted(doomed)}
    )


def delete_garbage(output: Output, head: Head, garbage: Garbage) -> None:
    if not garbage.files:
        return
    storage, ours = output.storage, Deletion(this_process(), time.time(), garbage.units)

    def announced(latest: Head) -> OutputState:
        if latest.state is None or latest.version != head.version:
            raise BusyError(f"A snapshot of {output.root} has just been pinned.", "Run gc again.")
        state = latest.state
        # An earlier gc that has ended deletes no more, and what it left is among our files.
        others = [
            d for d in state.deletions if not has_ended(d.process) and ours.started - d.started < ABANDONED_SECONDS
        ]
        dropped = sorted({*state.dropped, *garbage.snapshots})
        return msgspec.structs.replace(state, dropped=dropped, deletions=[*others, ours], gc_count=state.gc_count + 1)

    def finished(latest: Head) -> OutputState:
        assert latest.state is not None
        return msgspec.structs.replace(latest.state, deletions=[d for d in latest.state.deletions if d != ours])

    output.change(head, announced)
    # What makes a snapshot or a unit look present goes first, in case this is killed.
    first = {path for path in garbage.files if path.endswith(f"/{STATE}") or path == receipt_path(owner_of(path) or "")}
    storage.delete(sorted(first, reverse=True))
    storage.delete(path for path in garbage.files if path not in first)
    for number in garbage.snapshots:
        storage.remove_folder(snapshot_folder(number))
    with suppress(BusyError):  # then a later gc takes our announcement away
        output.change(output.head(), finished)


def set_pin(output: Output, number: int) -> None:
    """Write the pin, then change the state. A gc that missed the pin has then failed, or dropped the snapshot."""
    path = f"{snapshot_folder(number)}/{PIN}"

    def counted(latest: Head) -> OutputState:
        if latest.state is None or number in latest.dropped:
            output.storage.delete([path])
            output.storage.remove_folder(snapshot_folder(number))
            raise ConfigError(f"gc has dropped snapshot {number} of {output.root}.", "Pin a snapshot before it is due.")
        return msgspec.structs.replace(latest.state, pin_count=latest.state.pin_count + 1)

    write(output.storage, path, b"")
    while True:
        with suppress(BusyError):
            output.change(output.head(), counted)
            return
