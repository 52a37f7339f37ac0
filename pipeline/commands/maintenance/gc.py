"""Find what `gc` may delete from an output. For a pack, an export or a selection, see `output/derived/garbage.py`.

A *unit* is one task of tokenizing, and its *parts* are the Arrow files of rows that it wrote. Snapshots share units. A
snapshot is *live* if it has not been deleted yet, and *kept* if it is to stay after this `gc`.

An output's files are of three sorts, and each has its rule:

- The files of a snapshot's folder go if the snapshot is not kept.
- The files of a unit in `parts/` go if no kept snapshot has the unit. Units that were made since the last commit stay,
  because the next run will want them.
- A part's signatures, which are what `select` has computed of it and cached, go with the part.

Files with other names are the user's, and are never touched. `SnapshotStore.delete` does the deleting, and makes that
safe beside a run or a `pin`.
"""

import re
from collections.abc import Collection

from pipeline.errors import DamagedError
from pipeline.output.output import Output
from pipeline.output.publish import SNAPSHOT_FILE
from pipeline.output.receipts import PARTS, SIGNATURES, owner_of, signed_part
from pipeline.output.snapshot import Snapshot
from pipeline.output.state import Head
from pipeline.output.store import PIN, SNAPSHOTS, Garbage, manifest_path
from pipeline.storage.storage import PRIVATE, Entry, Storage

# `datasets` writes the result of a user's `.map()` beside the first part.
CACHE = re.compile(r"(parts|snapshots/\d+)/cache-[0-9a-f]{16}\w*\.arrow")


def find_garbage(output: Output, head: Head, keep: int) -> Garbage:
    """Return what can go if the last `keep` snapshots and the pinned ones stay. `head` is the output's state."""
    live = output.snapshots(head)
    # This raises if the current manifest is damaged. Nothing is deleted until a run has repaired that.
    current = Snapshot.open(output.storage, head.history[-1])
    files = list_collectable(output)
    kept = output.retained(head, keep)
    owners = {path: unit for path in files if (unit := owner_of(path))}

    needed_units: set[str] = set()
    # The units of the snapshots that go now, and those that an earlier `gc` began to delete.
    retired_units = set(head.pending_delete)
    for number in sorted({*kept, *live}):
        try:
            units = Snapshot.open(output.storage, number).manifest.units
        except DamagedError as error:
            if number in kept:
                output.warn_of_damaged_manifest(number, error.message)
                needed_units.update(owners.values())  # Any unit may be one of this snapshot's.
            continue
        if number in kept:
            needed_units.update(units)
        else:
            retired_units.update(units)

    # A unit that is newer than the last commit was made by a task, or by a run that was stopped. It stays for the next
    # run, unless it is retired.
    published_at = files.get(manifest_path(current.number), Entry(0, 0)).modified
    for path, unit in owners.items():
        if files[path].modified >= published_at and unit not in retired_units:
            needed_units.add(unit)
    return garbage_among(files, live, kept, needed_units)


def list_collectable(output: Output) -> dict[str, Entry]:
    """List the folders from which `gc` deletes.

    The signatures are listed before the parts. In the other order, a signature of a part that is made in between would
    look like one whose part is gone.
    """
    storage = output.storage
    return storage.files(SIGNATURES) | storage.files(SNAPSHOTS) | storage.files(PARTS)


def garbage_among(files: dict[str, Entry], live: list[int], kept: list[int], needed_units: set[str]) -> Garbage:
    """Return our `files` that belong neither to the `kept` snapshots nor to the needed units.

    `live` has the snapshots that exist now.
    """
    paths = set()
    units = set()
    numbers = set()
    for path in files:
        unit = owner_of(path)
        number = snapshot_of(path)
        if unit is not None and unit not in needed_units:
            units.add(unit)
            paths.add(path)
        elif number is not None and number not in kept:
            numbers.add(number)
            paths.add(path)
    if units:
        # Nothing says which snapshot a cache was made from, and it may hold rows that are deleted here.
        paths.update(filter(CACHE.fullmatch, files))
    for path in files:
        part = signed_part(path)
        if part is not None and (part in paths or part not in files):
            paths.add(path)
    return Garbage(
        kept=kept,
        dropped=[number for number in live if number not in kept],
        snapshots=sorted(numbers),
        units=sorted(units),
        files={path: files[path] for path in sorted(paths)},
    )


def snapshot_of(path: str) -> int | None:
    """Return the snapshot in whose folder we wrote this file, or None for any other file."""
    found = re.fullmatch(rf"{SNAPSHOTS}/(?P<number>\d+)/(?P<name>.*)", path, re.ASCII)
    if found and (found["name"] == PIN or SNAPSHOT_FILE.fullmatch(found["name"])):
        return int(found["number"])
    return None


def delete_loose_files(storage: Storage, paths: Collection[str]) -> None:
    """Delete files that belong to no snapshot, such as old logs. Their empty folders and unfinished uploads go too."""
    storage.delete(paths)
    # Running tasks may be about to write into `parts/` and the private folder, so those stay.
    folders = {path.rpartition("/")[0] for path in paths if not path.startswith((PARTS, PRIVATE))}
    for folder in folders:
        storage.remove_folder(folder)
    storage.abort_uploads()
