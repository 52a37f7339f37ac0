"""Find the files of a derived folder that its kept snapshots do not need, and clean up after a job.

`gc` and the jobs both use `find_garbage`. They differ only in which snapshots they keep.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from pipeline.errors import BusyError
from pipeline.output import legacy
from pipeline.output.derived.folder import DATASETS_CACHE, MEGATRON_CACHE, DerivedFolder
from pipeline.output.derived.manifest import DerivedManifest, is_shared
from pipeline.output.state import Head
from pipeline.output.store import DAMAGE, MANIFEST, PIN, SNAPSHOTS, Garbage, manifest_path

_IN_SNAPSHOT = re.compile(rf"{SNAPSHOTS}/(?P<number>\d+)/(?P<name>.*)", re.ASCII)


def find_garbage(folder: DerivedFolder[Any], head: Head, kept: Collection[int]) -> Garbage:
    """Return our files that belong to none of the `kept` snapshots.

    A result that is later than the current one is spared too. It is being published, or its job was killed, and then
    its manifest is what tells the next job that the files at the top cannot be trusted.
    """
    # The files are listed before the manifests are read, since a publisher writes its manifest first.
    files = folder.storage.files()
    manifests = folder.manifests()
    current = folder.current_number(head) or 0
    spared = {*kept, *(number for number in manifests if number > current)}

    shared = _unneeded_shared_files(folder, [path for path in files if is_shared(path)], spared, manifests)
    paths = {*shared, *files.keys() & legacy.derived_leftovers(folder.storage)}
    if shared:
        # Nothing says which snapshot a cache was made from, and it may hold rows that are deleted here.
        paths.update(filter(DATASETS_CACHE.fullmatch, files))
    numbers = set()
    for path in files:
        found = _IN_SNAPSHOT.fullmatch(path)
        if not found or int(found["number"]) in spared:
            continue
        number = int(found["number"])
        if _is_ours(found["name"], manifests.get(number)):
            numbers.add(number)
            paths.add(path)
    return Garbage(
        kept=sorted(kept),
        dropped=[number for number in folder.snapshots(head) if number not in spared],
        snapshots=sorted(numbers),
        units=shared,
        files={path: files[path] for path in sorted(paths)},
    )


def _unneeded_shared_files(
    folder: DerivedFolder[Any], present: list[str], spared: set[int], manifests: dict[int, DerivedManifest[Any]]
) -> list[str]:
    needed: set[str] = set()
    for number in sorted(spared):
        if number not in manifests:
            folder.warn_of_damaged_manifest(number, f"{folder.root}/{manifest_path(number)} is damaged.")
            return []
        needed.update(manifests[number].files)
    return sorted(path for path in present if path not in needed)


def _is_ours(name: str, manifest: DerivedManifest[Any] | None) -> bool:
    """Return whether we wrote a file in a snapshot's folder. Without the manifest, all of them count as ours."""
    if manifest is None or name in (MANIFEST, PIN, DAMAGE) or MEGATRON_CACHE.fullmatch(name):
        return True
    return name in manifest.snapshot_files or name in manifest.files


def tidy(
    folder: DerivedFolder[Any],
    current: DerivedManifest[Any],
    keep: int | None,
    may_stay: Callable[[DerivedManifest[Any]], bool],
) -> None:
    """Clean up at the end of a job, whether it has published `current` or found it up to date.

    Earlier snapshots stay for their readers, with two exceptions. With `keep`, only that many stay, as after a `gc`.
    And one goes if `may_stay` rejects it because it holds a purged document, or if it cannot be checked for that.
    A pinned snapshot always stays.
    """
    folder.upgrade()
    folder.storage.replace_together({}, [])  # This finishes a switch that an earlier job was killed in.
    folder.update_card(current)
    head = folder.head()
    manifests = folder.manifests()
    kept = {current.number, *folder.pinned(head)}
    candidates = folder.snapshots(head) if keep is None else folder.retained(head, keep)
    for number in candidates:
        if number not in kept and number in manifests and may_stay(manifests[number]):
            kept.add(number)
    with suppress(BusyError):  # A snapshot has just been pinned. The next job or `gc` looks again.
        folder.delete(head, find_garbage(folder, head, kept))
    folder.clear_work()
    for manifest in manifests.values():
        folder.remove_empty_folders(manifest.files)
