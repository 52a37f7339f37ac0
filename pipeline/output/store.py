"""A folder of numbered snapshots. Outputs, packs, exports and selections all keep their results this way.

A *snapshot* is one result. It has a folder, `snapshots/000001/`, whose `manifest.json` lists its files with their
checksums. Large files are named after their content and lie outside that folder, so snapshots share them. One *state
file* lists the snapshots that count. A commit, a `pin` and a `gc` each replace it, but only if it is still what they
read, so none of them can undo another. The files at the top of the folder are copies of the current snapshot, and
follow the commit. An empty file `pinned` in a snapshot's folder keeps it from `gc`, and one named `damaged` tells the
next run that `verify` has found a fault.

To publish:

1. `reserve` a number, by creating its manifest. After a crash, no reader sees that folder, and `gc` deletes it.
2. Write the snapshot's other files. A crash leaves the same.
3. `commit`: add the number to the state file. From here on, the snapshot exists.
4. Update the copies at the top. After a crash, the next run does that.

To delete:

1. Record in the state file which snapshots go. From here on, they no longer exist, and cannot be pinned. The same write
   *announces* the shared files that go, so that no run reuses one, or writes one of that name, while they are deleted.
2. Delete the files. After a crash, the next `gc` finds the rest.
3. Remove the announcement. Those names may then be used again.

`Output` and `DerivedFolder` extend `SnapshotStore` with what their snapshots contain.
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.config import MARKER
from pipeline.errors import BusyError, ConfigError, some
from pipeline.output.padding import seal_padded
from pipeline.output.state import STATE, DatasetState, Deletion, Head, StoreState
from pipeline.progress import log
from pipeline.storage.storage import Entry, Storage, this_process, write

SNAPSHOTS = "snapshots"
MANIFEST = "manifest.json"
PIN = "pinned"
DAMAGE = "damaged"


def snapshot_folder(number: int) -> str:
    return f"{SNAPSHOTS}/{number:06}"


def split_snapshot_folder(location: str) -> tuple[str, int] | None:
    """Turn `out/snapshots/000003` into `("out", 3)`. Return None for a path of any other form."""
    found = re.fullmatch(rf"(.*)/{SNAPSHOTS}/(\d+)/?", location)
    return (found[1], int(found[2])) if found else None


def manifest_path(number: int) -> str:
    return f"{snapshot_folder(number)}/{MANIFEST}"


def damage_mark(number: int) -> str:
    return f"{snapshot_folder(number)}/{DAMAGE}"


@dataclass(frozen=True)
class Garbage:
    """What a `gc` will delete, and what it will keep."""

    kept: list[int]
    # The committed snapshots that go, which are those that the user knows of.
    dropped: list[int]
    # Every number whose folder goes, including those of commits that never finished. These enter
    # `StoreState.dropped`.
    snapshots: list[int]
    # The shared data that goes, as `Deletion.units` names it.
    units: list[str]
    files: dict[str, Entry]


class SnapshotStore(ABC):
    """The numbering, retention and marks of a folder's snapshots. `key` is the config key that names the folder."""

    # The path of the state file.
    state_path: str

    def __init__(self, storage: Storage, key: str) -> None:
        self.storage = storage
        self.root = storage.root
        self.key = key

    @abstractmethod
    def head(self) -> Head:
        """Read the state file."""

    @abstractmethod
    def published_head(self) -> Head:
        """Read the state file, and raise ConfigError if the folder has no snapshot."""

    def current_number(self, head: Head) -> int | None:
        """Return the snapshot that a reader gets who opens the top of the folder.

        In an output, that is the last one committed. In a derived folder, the top can lag behind the commit.
        """
        return head.current

    def snapshots(self, head: Head) -> list[int]:
        """Return the snapshots that are committed and not yet deleted, oldest first.

        The folder is not listed, because a listing on a shared disk may lack the newest one.
        """
        numbers = [number for number in head.history if number not in head.dropped]
        manifests = self.storage.read_many(map(manifest_path, numbers))
        present = {number for number, data in zip(numbers, manifests, strict=True) if data is not None}
        current = self.current_number(head)
        return [number for number in numbers if number in present or number == current]

    def path_of(self, number: int) -> str:
        """Return the path or URL of a snapshot's folder, for the user to give to a trainer."""
        return f"{self.root.rstrip('/')}/{snapshot_folder(number)}"

    def snapshot_numbers(self) -> list[int]:
        """Return the number of every folder in snapshots/, whether it was committed or not."""
        return [int(name) for name in self.storage.children(SNAPSHOTS) if name.isascii() and name.isdigit()]

    def choose(self, number: int | None) -> int:
        """Return the snapshot that the user's `snapshot=` key means. Without that key, it is the current one."""
        self.refuse_snapshot_folder(can_choose=True)
        head = self.published_head()
        current = self.current_number(head)
        assert current is not None
        if number is None or number == current:
            return current
        kept = self.snapshots(head)
        if number not in kept:
            raise ConfigError(f"{self.root} has no snapshot {number}.", f"It has: {some(reversed(kept), 10)}.")
        return number

    def refuse_snapshot_folder(self, *, can_choose: bool) -> None:
        """Raise if the user gave the path of one snapshot. `can_choose` says that the command reads one snapshot."""
        inside = split_snapshot_folder(self.root)
        if not inside or self.storage.read(MARKER) is not None:
            return
        folder, number = inside
        remedy = f"Give {folder} in its place"
        if can_choose and self.key.startswith("mix.sources."):
            remedy += f", and add {self.key.removesuffix('dir')}snapshot={number}"
        elif can_choose and self.key.endswith(".dir"):
            remedy += f", and add snapshot={number}"
        raise ConfigError(f"{self.root} is one snapshot of {folder}, and the whole folder is needed.", f"{remedy}.")

    # Publishing

    def next_number(self, head: Head) -> tuple[int, str | None]:
        """Return a number for a new snapshot that nobody else writes to or deletes.

        If an abandoned folder is used again, the second value is the version of its manifest, for `reserve`.
        """
        number = max([head.current or 0, *head.dropped]) + 1
        while stored := self.storage.read_versioned(manifest_path(number)):
            manifest, version = stored
            if self._may_reuse(number, manifest, head):
                return number, version
            number += 1
        return number, None

    def _may_reuse(self, number: int, manifest: bytes, head: Head) -> bool:
        """Return whether the folder of an uncommitted snapshot may be written over."""
        return False

    def reserve(self, number: int, manifest: bytes, replaces: str | None = None) -> None:
        """Write a new snapshot's manifest. Only one publisher can, so two never share a folder."""
        if not self.storage.swap(manifest_path(number), manifest, replaces):
            raise BusyError(f"Another run published to {self.root} first.", "Run again. The finished work is kept.")

    def commit(self, head: Head, number: int, rows: DatasetState | None = None) -> None:
        """Add a complete snapshot to the state file. `rows` is given where `datasets` reads that file too."""

        def with_snapshot(latest: Head) -> StoreState:
            state = replace(latest.state or StoreState.listing([]), snapshots=[*latest.history, number])
            if rows is None:
                return state
            return replace(state, data_files=rows.data_files, fingerprint=rows.fingerprint)

        self.change(head, with_snapshot)

    def change(self, head: Head, new_state: Callable[[Head], StoreState]) -> None:
        """Replace the state that was read as `head` by the one that `new_state` returns.

        If a `pin` came between, `new_state` is called again with the newer head. If a commit or a `gc` did, this
        raises BusyError.
        """
        latest = head
        while True:
            state = new_state(latest)
            if self.storage.swap(self.state_path, seal_padded(state, state.revision), latest.version):
                return
            latest = self.head()
            if not head.allows(latest):
                raise BusyError(
                    f"Another run or gc changed {self.root} first.", "Run again. The finished work is kept."
                )

    # Pins

    def is_pinned(self, number: int) -> bool:
        return self.storage.read(f"{snapshot_folder(number)}/{PIN}") is not None

    def pinned(self, head: Head) -> set[int]:
        """Return the pinned snapshots. A pin holds even if the state file has been rolled back to before it."""
        candidates = {*self.snapshot_numbers(), *self.snapshots(head)} - head.dropped
        return {number for number in candidates if self.is_pinned(number)}

    def pin(self, number: int) -> None:
        """Keep a snapshot from `gc`.

        The mark is written first, and the state file is changed second. A `gc` that did not see the mark has then
        either committed already, which is reported here, or will fail to.
        """

        def with_pin_counted(latest: Head) -> StoreState:
            if latest.state is None or number in latest.dropped:
                self.unpin(number)
                self.storage.remove_folder(snapshot_folder(number))
                raise ConfigError(
                    f"gc has dropped snapshot {number} of {self.root}.", "Pin a snapshot before gc would delete it."
                )
            return replace(latest.state, pin_count=latest.state.pin_count + 1)

        write(self.storage, f"{snapshot_folder(number)}/{PIN}", b"")
        while True:
            with suppress(BusyError):
                self.change(self.head(), with_pin_counted)
                return

    def unpin(self, number: int) -> None:
        self.storage.delete([f"{snapshot_folder(number)}/{PIN}"])

    # Deleting

    def retained(self, head: Head, keep: int) -> list[int]:
        """Return the snapshots that `gc` keeps: the last `keep`, the current one and the pinned ones."""
        kept = {*self.snapshots(head)[-keep:], *self.pinned(head)}
        current = self.current_number(head)
        if current is not None:
            kept.add(current)
        return sorted(kept)

    def warn_of_damaged_manifest(self, number: int, problem: str) -> None:
        """Tell the user why no shared file can be deleted: nobody knows which ones a kept snapshot needs."""
        if self.is_pinned(number):
            remedy = f"run `tokenmill unpin snapshot={number} {self.key}={self.root}`"
        else:
            remedy = "lower gc.keep"
        log.warning("%s No rows are deleted while that snapshot is kept: %s.", problem, remedy)

    def delete(self, head: Head, garbage: Garbage) -> None:
        """Delete garbage that was found at `head`. Raises BusyError, and deletes nothing, if the state has changed."""
        if not garbage.files:
            return
        deletion = Deletion(this_process(), time.time(), garbage.units)

        def with_announcement(latest: Head) -> StoreState:
            if latest.state is None or latest.version != head.version:
                raise BusyError(f"A snapshot of {self.root} has just been pinned.", "Run gc again.")
            # A gc that has ended deletes no more, and whatever it left is among our garbage.
            running = [other for other in latest.deletions if other.may_be_running()]
            return replace(
                latest.state,
                dropped=sorted({*latest.dropped, *garbage.snapshots}),
                deletions=[*running, deletion],
                gc_count=latest.state.gc_count + 1,
            )

        def without_announcement(latest: Head) -> StoreState:
            assert latest.state is not None
            return replace(latest.state, deletions=[other for other in latest.deletions if other != deletion])

        self.change(head, with_announcement)
        self._delete_files(garbage)
        with suppress(BusyError):  # A later gc then removes our announcement.
            self.change(self.head(), without_announcement)

    def _delete_files(self, garbage: Garbage) -> None:
        """Delete in an order that is safe to interrupt.

        Files that make data look present go first. Manifests go last, since they say which files are ours.
        """
        entry_points = {path for path in garbage.files if self._is_entry_point(path)}
        manifests = garbage.files.keys() & map(manifest_path, garbage.snapshots)
        self.storage.delete(sorted(entry_points, reverse=True))
        self.storage.delete(path for path in garbage.files if path not in entry_points and path not in manifests)
        self.storage.delete(sorted(manifests))
        for number in garbage.snapshots:
            self.storage.remove_folder(snapshot_folder(number))

    def _is_entry_point(self, path: str) -> bool:
        """Return whether a reader takes this file as proof that others are there."""
        return path.endswith(f"/{STATE}")
