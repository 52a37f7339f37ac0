"""Delete what no kept snapshot needs, and pin snapshots against that.

Both change state.json first, as a commit does. So of two that overlap, after a lapsed lease or where
locks are local to a node, one fails before it has undone anything of the other.
"""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from pipeline.errors import BusyError, ConfigError, DamagedError
from pipeline.output.output import Output
from pipeline.output.publish import SNAPSHOT_FILE
from pipeline.output.receipts import PARTS, SIGNATURES, owner_of, receipt_path, signed_part
from pipeline.output.snapshot import MANIFEST, PIN, Snapshot, snapshot_folder
from pipeline.output.state import STATE, Deletion, Head, OutputState
from pipeline.progress import log
from pipeline.storage.storage import ABANDONED_SECONDS, PRIVATE, Entry, Storage, has_ended, this_process, write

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


def pinned_snapshots(output: Output, head: Head) -> set[int]:
    """A pin holds even where the snapshot is damaged, or state.json no longer lists it."""
    return set(filter(output.is_pinned, {*output.snapshot_numbers(), *output.snapshots(head)})) - head.dropped


def find_garbage(output: Output, head: Head, keep: int) -> Garbage:
    """Keep the last snapshots, the pinned ones, and parts that were finished since the last publish."""
    storage = output.storage
    live = output.snapshots(head)
    current = Snapshot.open(storage, head.history[-1])
    files = list_collectable(output)
    pinned = pinned_snapshots(output, head)
    kept = sorted({*live[-keep:], *pinned})
    owners = {path: owner for path in files if (owner := owner_of(path))}
    needed: set[str] = set()
    earlier = set(head.doomed_units)
    for number in sorted({*kept, *live}):
        try:
            (needed if number in kept else earlier).update(Snapshot.open(storage, number).manifest.units)
        except DamagedError as error:
            if number in kept:
                way = f"run `tokenmill unpin snapshot={number}`" if number in pinned else "lower gc.keep"
                log.warning("%s No part is deleted while that snapshot is kept: %s.", error.message, way)
                needed.update(owners.values())
    # Later parts are a task's, or a stopped run's, and the next run will want them.
    published = files.get(f"{current.folder}/{MANIFEST}", Entry(0, 0)).modified
    needed |= {owner for path, owner in owners.items() if files[path].modified >= published} - earlier
    return all_but(files, live, kept, needed)


def list_collectable(output: Output) -> dict[str, Entry]:
    """Signatures come first: one that is made meanwhile must not be taken for that of a deleted part."""
    return output.storage.files(SIGNATURES) | output.storage.files("snapshots") | output.storage.files(PARTS)


def snapshot_of(path: str) -> int | None:
    """The snapshot that a file belongs to, or None if the file is not ours."""
    found = re.fullmatch(r"snapshots/(\d+)/(.*)", path, re.ASCII)
    return int(found[1]) if found and (found[2] == PIN or SNAPSHOT_FILE.fullmatch(found[2])) else None


def all_but(files: dict[str, Entry], live: list[int], kept: list[int], needed: set[str]) -> Garbage:
    """What is ours among the files, and belongs neither to these snapshots nor to these units."""
    units = {path: owner for path in files if (owner := owner_of(path)) and owner not in needed}
    snapshots = {path: n for path in files if (n := snapshot_of(path)) is not None and n not in kept}
    doomed = {*units, *snapshots}
    if units:  # nothing says which snapshot a cache is of, and it may hold rows that are deleted here
        doomed.update(filter(CACHE.fullmatch, files))
    doomed |= {path for path in files if (part := signed_part(path)) and (part in doomed or part not in files)}
    return Garbage(
        kept=kept,
        dropped=[number for number in live if number not in kept],
        snapshots=sorted(set(snapshots.values())),
        units=sorted(set(units.values())),
        files={path: files[path] for path in sorted(doomed)},
    )


def delete_garbage(output: Output, head: Head, garbage: Garbage) -> None:
    if not garbage.files:
        return
    storage = output.storage
    ours = Deletion(this_process(), time.time(), garbage.units)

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


def delete_others(storage: Storage, paths: Collection[str]) -> None:
    """Delete files that no snapshot names, the folders that they leave empty, and unfinished uploads."""
    storage.delete(paths)
    for folder in {path.rpartition("/")[0] for path in paths if not path.startswith((PARTS, PRIVATE))}:
        storage.remove_folder(folder)
    storage.abort_uploads()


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
