"""Open an output: the folder that holds a tokenized corpus.

    tokenmill.json        marks the folder as an output
    state.json            the state file, which `datasets` reads too
    parts/                the rows, shared by all snapshots, and a receipt for each unit of work
    snapshots/000001/     a snapshot's manifest, statistics and tokenizer
    manifest.json, ...    copies of the current snapshot's files

`store.py` explains snapshots. This module adds the checks that a folder is an output, so that a mistyped path never
leads to writing among somebody's own files.
"""

from functools import partial

from pipeline.config import MARKER
from pipeline.config.checks import required
from pipeline.errors import ConfigError, DamagedError, RefusedError, some
from pipeline.output import legacy
from pipeline.output.manifest import Manifest
from pipeline.output.marker import Marker, read_marker
from pipeline.output.receipts import PARTS, owner_of, receipt_path
from pipeline.output.snapshot import REBUILD, Snapshot
from pipeline.output.state import STATE, Head, StoreState
from pipeline.output.store import MANIFEST, SnapshotStore
from pipeline.storage.places import open_storage
from pipeline.storage.sealed import decode, decode_or_none, to_json
from pipeline.storage.storage import PRIVATE, has_ended, write
from pipeline.version import FORMAT_VERSION

# A folder that has nothing but these counts as empty.
HARMLESS = (PRIVATE, "lost+found", ".DS_Store", ".gitkeep", ".gitignore", ".gitattributes")


class Output(SnapshotStore):
    """An output folder, which need not exist yet.

    Some methods take `allow_corrupt`, which `output.rebuild=true` sets. They then work around a damaged marker or state
    file, where they would otherwise raise DamagedError.
    """

    state_path = STATE

    def __init__(self, root: str | None, key: str = "output.dir") -> None:
        super().__init__(open_storage(required(root, key), key), key)

    def snapshot(self, number: int | None = None) -> Snapshot:
        """Open a published snapshot. Without a number, open the current one."""
        return Snapshot.open(self.storage, self.choose(number))

    def head(self, *, allow_corrupt: bool = False) -> Head:
        # The manifest is copied to the top after the first commit, so with it there must be a state file.
        has_been_committed = MANIFEST in self.storage.children()
        data, version = self.storage.read_versioned(STATE) or (None, None)
        if data is None and not has_been_committed:
            return Head(None, None)
        try:
            return Head(decode(data, StoreState, partial(legacy.state, self.storage)), version)
        except ValueError as error:
            if not allow_corrupt:
                raise DamagedError(f"{self.root}/{STATE} {error}.", REBUILD) from None
        numbers = self.snapshot_numbers()
        return Head(StoreState.listing(numbers) if numbers else None, version, lost=True)

    def published_head(self) -> Head:
        self.refuse_snapshot_folder(can_choose=False)
        names = self.storage.children()
        looks_like_ours = MARKER in names or PARTS in names
        if looks_like_ours and self.is_claimed():
            head = self.head()
            if head.current is not None:
                return head
        raise ConfigError(
            f"{self.root} has no published snapshot.", f"Check {self.key}, or make one with `tokenmill run`."
        )

    def claim(self, *, allow_corrupt: bool = False) -> None:
        """Mark an empty folder as an output. Raises if it holds anything else."""
        if not self.is_claimed(allow_corrupt=allow_corrupt):
            with self.storage.working():
                write(self.storage, MARKER, to_json(Marker(FORMAT_VERSION, "output")))

    def is_claimed(self, *, allow_corrupt: bool = False) -> bool:
        """Return True for a folder that is marked as an output, and False for an empty one. Raises for any other.

        With `allow_corrupt`, an output that has lost its marker gives False too, so that `claim` marks it again.
        """
        names = [name for name in self.storage.children() if name not in HARMLESS]
        if not names:
            return False
        marker = read_marker(self.storage)
        if marker and marker.kind == "output" and marker.format_version > 0:
            return True
        if marker and marker.output:
            raise RefusedError(
                f"{self.root} is the folder of `tokenmill {marker.kind}`, not an output.",
                f"Give the output that it came from: {self.key}={marker.output}",
            )
        has_our_parts = any(owner_of(f"{PARTS}/{name}") for name in self.storage.children(PARTS))
        if not has_our_parts:
            raise RefusedError(
                f"{self.root} holds files that are not a tokenmill output: {some(names)}.",
                f"Give a new or empty folder as {self.key}. Nothing was touched.",
            )
        if not allow_corrupt:
            raise DamagedError(f"{self.root}/{MARKER} is missing or corrupt.", REBUILD)
        return False

    def require_format(self, format_version: int) -> None:
        """Raise the output's format to at least this, so that releases that would misread it refuse it."""
        marker = read_marker(self.storage)
        if marker is None or marker.format_version < format_version:
            write(self.storage, MARKER, to_json(Marker(format_version, "output")))

    def _may_reuse(self, number: int, manifest: bytes, head: Head) -> bool:
        """Return whether this snapshot's writer has certainly died before its commit. Reuse then avoids a gap."""
        abandoned = decode_or_none(manifest, Manifest)
        if abandoned is None or not has_ended(abandoned.writer) or self.is_pinned(number):
            return False
        # The writer may have committed the snapshot, and ended normally, since `head` was read. It has not if the state
        # file is unchanged, or has changed only by a pin.
        latest = self.head(allow_corrupt=True)
        return latest.version == head.version or head.allows(latest)

    def _is_entry_point(self, path: str) -> bool:
        unit = owner_of(path)
        is_receipt = unit is not None and path == receipt_path(unit)
        return is_receipt or super()._is_entry_point(path)
