"""Read a derived folder: which snapshots it has, which one is current, and whether that one is complete.

The current snapshot is the one whose manifest is at the top, as tokenmill.json. That file is replaced together with
the files that a trainer opens, so it always describes what a trainer gets. It follows the commit by a moment. If a job
is killed in that moment, the earlier snapshot stays current, and the next job publishes again.

To get a manifest, use `current` or `manifest(number)`. A job that is about to write uses `read`, which is `current`
after a check that the folder holds nobody else's files.

A folder of an earlier release has no `snapshots/`. `legacy.py` presents its results as if it had, so that reading needs
no write. `upgrade` converts it before the first change. On a first reading, skip every branch that depends on
`_old_results`, or on a manifest's `pending`: both are None in a folder that this release has written.
"""

import re
from collections.abc import Iterable
from typing import Any, Generic

import msgspec

from pipeline.config import MARKER
from pipeline.errors import ConfigError, DamagedError, RefusedError, some
from pipeline.output import legacy
from pipeline.output.derived import card, pack_files
from pipeline.output.derived.manifest import DerivedManifest, F, is_shared
from pipeline.output.marker import read_marker
from pipeline.output.padding import seal_padded
from pipeline.output.state import Head, StoreState
from pipeline.output.store import SNAPSHOTS, Garbage, SnapshotStore, damage_mark, manifest_path
from pipeline.storage.parts import Part
from pipeline.storage.places import open_storage
from pipeline.storage.sealed import decode, decode_or_none
from pipeline.storage.storage import PRIVATE, write

WORK = f"{PRIVATE}/work"
# In each job's work folder: the snapshots that the work was made from, so that `purge` can judge unfinished work.
WORK_ORIGINS = "sources.json"
# What the `.map()` of `datasets` and Megatron's data loader leave beside the data.
DATASETS_CACHE = re.compile(r"(.*/)?cache-\w+\.arrow")
MEGATRON_CACHE = re.compile(rf"({SNAPSHOTS}/\d+/)?[^/]+/cache/\w+_indices/[^/]+")
# Files that may lie in any derived folder: our logs and scratch files, and what a user needs to share the folder.
_TOLERATED = re.compile(
    rf"{re.escape(PRIVATE)}/.*|slurm/tokenmill-.*|{re.escape(MARKER)}|{re.escape(card.CARD)}"
    r"|\.DS_Store|\.git(keep|ignore|attributes)|\.git/.*|\.cache/huggingface/.*"
)
_BOOKKEEPING = re.compile(rf"{SNAPSHOTS}/(history\.json|\d+/.*)|{legacy.DERIVED_MANIFESTS}/\d+\.json")


class DerivedFolder(SnapshotStore, Generic[F]):
    """The folder of one `kind` of job: pack, export or select.

    `figures` is the type in which that job's manifest has its counts of documents, rows and tokens.
    """

    # It is not named state.json and not at the top, where it would make `datasets.load_dataset` refuse the folder.
    state_path = f"{SNAPSHOTS}/history.json"

    def __init__(self, location: str, kind: str, figures: type[F], key: str | None = None) -> None:
        key = key or f"{kind}.dir"
        super().__init__(open_storage(location, key), key)
        self.kind = kind
        self._figures_type = figures
        self._may_be_old = True  # False once the folder is known not to be of an earlier release.

    @staticmethod
    def open(location: str, key: str = "pack.dir") -> "DerivedFolder[Any] | None":
        """Open a derived folder of any kind, with its figures as a dict. Returns None if there is none."""
        folder = DerivedFolder(location, "", dict, key)
        marker = read_marker(folder.storage)
        if marker and not marker.output:  # Only a derived folder's marker names an output that it was made from.
            return None
        # Without a readable tokenmill.json, any snapshot's manifest tells the kind.
        manifest = marker or next(iter(folder.manifests().values()), None)
        if manifest is None:
            return None
        folder.kind = manifest.kind
        return folder

    @property
    def keeps_every_snapshot(self) -> bool:
        """Whether an earlier snapshot stays readable without a pin. The package's docstring says why not all do."""
        return self.kind == "pack"

    def _old_results(self) -> legacy.DerivedResults | None:
        """Return the folder's results if an earlier release wrote it, and otherwise None.

        A folder never goes back to an old format, so None is remembered. That saves many requests to a bucket.
        """
        old = legacy.derived_results(self.storage) if self._may_be_old else None
        self._may_be_old = old is not None
        return old

    # The list of snapshots

    def head(self) -> Head:
        """Read the state file. If it is lost, list the snapshots up to the current one; the next commit repairs it."""
        old = self._old_results()
        if old is not None:
            return Head(StoreState.listing(old.kept) if old.kept else None, None)
        at_top = self._manifest_at_top()
        data, version = self.storage.read_versioned(self.state_path) or (None, None)
        state = decode_or_none(data, StoreState)
        has_never_committed = data is None and at_top is None
        if state is not None or has_never_committed:
            return Head(state, version)
        numbers = self.snapshot_numbers()
        if at_top is not None:
            numbers = [*(number for number in numbers if number < at_top.number), at_top.number]
        return Head(StoreState.listing(numbers) if numbers else None, version, lost=True)

    def published_head(self) -> Head:
        head = self.head()
        if head.current is not None:
            return head
        if self.storage.read(MARKER) is not None:
            raise self._damaged_marker()
        raise ConfigError(f"No `{self.kind}` into {self.root} has finished.", f"Run `{self.kind}` again.")

    def current_number(self, head: Head) -> int | None:
        at_top = self._manifest_at_top()
        return at_top.number if at_top else head.current

    def snapshots(self, head: Head) -> list[int]:
        is_legacy = self._old_results() is not None
        numbers = head.history if is_legacy else super().snapshots(head)
        if self.keeps_every_snapshot:
            return numbers
        current = self.current_number(head)
        return [number for number in numbers if number == current or self.is_pinned(number)]

    # Manifests

    def current(self) -> DerivedManifest[F] | None:
        """Return the current snapshot's manifest, or None if there is none that can be read."""
        at_top = self._manifest_at_top()
        if at_top is not None:
            return at_top
        last = self.head().current
        return None if last is None else self.manifests().get(last)

    def manifest(self, number: int) -> DerivedManifest[F]:
        """Return a snapshot's manifest. Raises DamagedError if it cannot be read."""
        manifest = self.manifests().get(number)
        if manifest is None:
            raise DamagedError(
                f"{self.root}/{manifest_path(number)} is missing or damaged.",
                f"Run `{self.kind}` again, which makes a new snapshot.",
            )
        return manifest

    def manifests(self) -> dict[int, DerivedManifest[F]]:
        """Return, by number, the readable manifest of every result that may still have files in the folder.

        Besides the kept snapshots, those are the results of a killed commit, and what a killed `gc` has left.
        """
        old = self._old_results()
        if old is not None:
            stored = list(old.manifests.values())
        else:
            stored = list(filter(None, self.storage.read_many(map(manifest_path, self.snapshot_numbers()))))
        manifests = [*map(self._decode, stored), self._manifest_at_top()]
        return {manifest.number: manifest for manifest in manifests if manifest}

    def _manifest_at_top(self) -> DerivedManifest[F] | None:
        old = self._old_results()
        if old is not None:
            return self._decode(old.manifests[old.kept[-1]]) if old.kept else None
        return self._decode(self.storage.read(MARKER))

    def _decode(self, data: bytes | None) -> DerivedManifest[F] | None:
        return decode_or_none(data, DerivedManifest[self._figures_type])  # type: ignore[name-defined]

    # Checks

    def read(self) -> DerivedManifest[F] | None:
        """Return the current manifest for a job that will write here. Raises if the folder has files of others."""
        marker = read_marker(self.storage)
        if marker is not None and marker.kind != self.kind:
            raise self._refusal([MARKER])
        # The files are listed before the manifests are read, since a publisher writes its manifest first.
        paths = sorted(path for path in self.storage.files() if not _TOLERATED.fullmatch(path))
        manifests = [manifest for manifest in self.manifests().values() if manifest.kind == self.kind]
        if not manifests:
            if self.storage.read(MARKER) is not None:
                raise self._damaged_marker()
            if paths:
                raise self._refusal(paths)
            return None
        known: set[str] = set()
        for manifest in manifests:
            known.update(manifest.files, manifest.pending or ())
        foreign = [path for path in paths if path not in known and not _is_ours_by_name(path)]
        if foreign:
            raise self._refusal(foreign)
        return self.current()

    def _damaged_marker(self) -> DamagedError:
        return DamagedError(
            f"{self.root}/{MARKER} is damaged, and the folder has no copy of it.",
            f"Restore it from a backup, or run `{self.kind}` into a new folder.",
        )

    def _refusal(self, foreign: list[str]) -> RefusedError:
        return RefusedError(
            f"{self.root} holds files that `{self.kind}` did not write: {some(foreign)}.",
            f"Move them, or give a new or empty folder as {self.key}. Nothing was touched.",
        )

    def is_complete(self, current: DerivedManifest[F]) -> bool:
        """Return whether the current snapshot can stay as it is. This checks the files' sizes, and reads no data."""
        if current.pending is not None or self._is_marked_damaged(current.number) or self.damaged_records(current):
            return False
        # In a bucket, a later commit that was killed may have replaced some of the files at the top.
        if max(self.manifests()) > current.number:
            return False
        sizes = {path: entry.size for path, entry in self.storage.files().items()}
        return all(sizes.get(part.path) == part.bytes for part in self.stored_files(current))

    def _is_marked_damaged(self, number: int) -> bool:
        marks = (damage_mark(number), legacy.DERIVED_DAMAGE_MARK)
        return any(content is not None for content in self.storage.read_many(marks))

    def damaged_records(self, manifest: DerivedManifest[F]) -> list[str]:
        """Say what is wrong with a snapshot's manifest, with tokenmill.json and with the state file."""
        old = self._old_results()
        if old is not None:
            return [] if old.has_marker else [f"{MARKER} is missing or damaged"]
        records: dict[str, type[Any]] = {
            MARKER: DerivedManifest,
            manifest_path(manifest.number): DerivedManifest,
            self.state_path: StoreState,
        }
        problems = []
        for path, kind in records.items():
            try:
                decode(self.storage.read(path), kind)
            except ValueError as error:
                problems.append(f"{path} {error}")
        return problems

    def stored_files(self, manifest: DerivedManifest[F]) -> list[Part]:
        """Return every file that the folder must have for this snapshot."""
        files = [*map(manifest.part, manifest.shared_files), *manifest.snapshot_parts()]
        fixed = [manifest.part(path) for path in manifest.fixed_files]
        if manifest.number == self.current_number(self.head()):
            files += fixed
        if not self.keeps_every_snapshot and self.is_pinned(manifest.number):
            files += [msgspec.structs.replace(part, path=f"{manifest.folder}/{part.path}") for part in fixed]
        return files

    # Changes

    def pin(self, number: int) -> None:
        """Pin a snapshot. For an export or a selection, first copy its files from the top into its folder."""
        if self._old_results() is not None:
            with self.storage.exclusive():
                self.upgrade()
        if self.keeps_every_snapshot or self.is_pinned(number):
            super().pin(number)
            return
        with self.storage.exclusive():  # No job may replace the files while they are copied.
            manifest = self.manifest(number)
            if number != self.current_number(self.head()) or not self.is_complete(manifest):
                raise DamagedError(
                    f"The files of snapshot {number} of {self.root} are damaged, or have been replaced.",
                    f"Run `{self.kind}` again, and pin its result.",
                )
            self.storage.copy_many({f"{manifest.folder}/{path}": path for path in manifest.fixed_files})
            super().pin(number)

    def upgrade(self) -> None:
        """Convert a folder of an earlier release, and do nothing to any other. The caller holds the lock.

        No data is moved. Replacing tokenmill.json is the step that counts: after an earlier crash, the folder is still
        read as an old one, and is converted again. After a later one, `gc` deletes the old manifests.
        """
        if self._old_results() is None:
            return
        head = self.head()
        manifests = self.manifests()
        for number, manifest in manifests.items():
            if self.keeps_every_snapshot and number in head.history and manifest.pending is None:
                contents = pack_files.for_snapshot_folder(manifest)
                for name, content in contents.items():
                    write(self.storage, f"{manifest.folder}/{name}", content)
                manifests[number] = pack_files.with_snapshot_files(manifest, contents)
            write(self.storage, manifest_path(number), seal_padded(manifests[number], number))
        if head.state is not None:
            number = head.history[-1]
            if self._is_marked_damaged(number):
                write(self.storage, damage_mark(number), b"")
            write(self.storage, self.state_path, seal_padded(head.state, number))
            self.update_card(manifests[number])
            write(self.storage, MARKER, seal_padded(manifests[number], number))
        self.storage.delete(legacy.derived_leftovers(self.storage))
        self.storage.remove_folder(legacy.DERIVED_MANIFESTS)

    def update_card(self, current: DerivedManifest[F]) -> None:
        """Make a pack's README.md name the current rows. The user may have replaced or deleted it at any time."""
        if self.kind != "pack" or current.pending is not None:
            return
        before = self.storage.read(card.CARD)
        after = pack_files.card_for_top(current, before, self.root)
        # A difference in the padding alone is no reason to touch a user's file.
        if before is None or before.split() != after.split():
            write(self.storage, card.CARD, after)

    def delete(self, head: Head, garbage: Garbage) -> None:
        super().delete(head, garbage)
        self.remove_empty_folders(garbage.files)

    def remove_empty_folders(self, paths: Iterable[str]) -> None:
        """Remove the top-level folders of these files if they are empty, as that of a split that is gone may be."""
        names = {path.partition("/")[0] for path in paths if "/" in path}
        for name in names - {SNAPSHOTS, PRIVATE}:
            self.storage.remove_folder(name)

    def clear_work(self, folder: str = WORK) -> None:
        """Delete the work files. Those that say what the work was made from go last, since `purge` relies on them."""
        paths = self.storage.files(folder)
        self.storage.delete(path for path in paths if not path.endswith(WORK_ORIGINS))
        self.storage.delete(path for path in paths if path.endswith(WORK_ORIGINS))
        self.storage.remove_folder(folder)


def _is_ours_by_name(path: str) -> bool:
    """Return whether a file belongs in a derived folder although no manifest lists it."""
    patterns = (_BOOKKEEPING, DATASETS_CACHE, MEGATRON_CACHE)
    return is_shared(path) or any(pattern.fullmatch(path) for pattern in patterns)
