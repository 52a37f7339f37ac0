"""Open an output: check that it is one, and read its state and its snapshots."""

import re
from collections.abc import Callable
from functools import partial

import msgspec

from pipeline.config import MARKER
from pipeline.config.checks import required
from pipeline.errors import BusyError, ConfigError, DamagedError, RefusedError, some
from pipeline.output import legacy
from pipeline.output.receipts import PARTS, owner_of
from pipeline.output.snapshot import MANIFEST, PIN, REBUILD, Snapshot, snapshot_folder
from pipeline.output.state import STATE, Head, OutputState
from pipeline.storage.places import open_storage
from pipeline.storage.sealed import decode, decode_or_none, seal, to_json
from pipeline.storage.storage import PRIVATE, write
from pipeline.version import FORMAT_VERSION, NEWEST_FORMAT

HARMLESS = (PRIVATE, "lost+found", ".DS_Store", ".gitkeep", ".gitignore")


class Marker(msgspec.Struct, frozen=True):
    """What every tokenmill.json starts with. `output` is the one that a pack or an export came from."""

    format_version: int
    kind: str
    output: str | msgspec.UnsetType = msgspec.UNSET


def refuse_later_format(root: str, marker: Marker | None) -> None:
    if marker and marker.format_version > NEWEST_FORMAT:
        raise RefusedError(
            f"{root} has format {marker.format_version}, and this tokenmill knows up to {NEWEST_FORMAT}.",
            "Upgrade tokenmill.",
        )


class Output:
    def __init__(self, root: str | None, key: str = "output.dir") -> None:
        self.storage = open_storage(required(root, key), key)
        self._key = key
        self.root = self.storage.root

    def is_claimed(self, *, forgiving: bool = False) -> bool:
        """Whether the folder is marked as an output. Raises if it holds anything else.

        With `forgiving`, an output whose marker is damaged counts as one that is still to be claimed.
        """
        others = [name for name in self.storage.children() if name not in HARMLESS]
        if not others:
            return False
        marker = decode_or_none(self.storage.read(MARKER), Marker)
        refuse_later_format(self.root, marker)
        if marker and (marker.kind, marker.format_version > 0) == ("output", True):
            return True
        if marker and marker.output:
            raise RefusedError(
                f"{self.root} is the folder of `tokenmill {marker.kind}`, not an output.",
                f"Give the output that it came from: {self._key}={marker.output}",
            )
        if not any(owner_of(f"{PARTS}/{name}") for name in self.storage.children(PARTS)):
            raise RefusedError(
                f"{self.root} holds files that are not a tokenmill output: {some(others)}.",
                f"Give a new or empty folder as {self._key}. Nothing was touched.",
            )
        if not forgiving:
            raise DamagedError(f"{self.root}/{MARKER} is missing or corrupt.", REBUILD)
        return False

    def claim(self, *, forgiving: bool = False) -> None:
        if not self.is_claimed(forgiving=forgiving):
            with self.storage.working():
                write(self.storage, MARKER, to_json(Marker(FORMAT_VERSION, "output")))

    def require_format(self, format_version: int) -> None:
        """Raise the output's format to at least this, so that releases that would misread it refuse it."""
        marker = decode_or_none(self.storage.read(MARKER), Marker)
        if marker is None or marker.format_version < format_version:
            write(self.storage, MARKER, to_json(Marker(format_version, "output")))

    def head(self, *, forgiving: bool = False) -> Head:
        """`forgiving` makes up for a damaged state.json from the snapshots that are there."""
        committed = MANIFEST in self.storage.children()  # this copy follows the first commit
        data, version = self.storage.read_versioned(STATE) or (None, None)
        if data is None and not committed:
            return Head(None, None)
        try:
            state = decode(data, OutputState, partial(legacy.state, self.storage))
        except ValueError as error:
            if not forgiving:
                raise DamagedError(f"{self.root}/{STATE} {error}.", REBUILD) from None
            numbers = self.snapshot_numbers()
            guess = OutputState(data_files=[], fingerprint="", snapshots=numbers) if numbers else None
            return Head(guess, version, lost=True)
        return Head(state, version)

    def change(self, head: Head, change: Callable[[Head], OutputState]) -> None:
        """Replace the state that was read as `head`. Raises BusyError if a commit or a `gc` came between."""
        latest = head
        while not self.storage.swap(STATE, seal(change(latest)), latest.version):
            latest = self.head()
            if not head.allows(latest):
                raise BusyError(
                    f"Another run or gc changed {self.root} first.", "Run again. The finished parts are kept."
                )

    def snapshot_numbers(self) -> list[int]:
        """Of every folder in snapshots/, committed or not."""
        return [int(name) for name in self.storage.children("snapshots") if name.isascii() and name.isdigit()]

    def snapshots(self, head: Head) -> list[int]:
        """The committed snapshots that have not been collected. A listing could lack the newest, so none is used."""
        numbers = [number for number in head.history if number not in head.dropped]
        manifests = self.storage.read_many(f"{snapshot_folder(number)}/{MANIFEST}" for number in numbers)
        return [n for n, data in zip(numbers, manifests, strict=True) if n == head.current or data is not None]

    def is_pinned(self, snapshot: int) -> bool:
        return self.storage.read(f"{snapshot_folder(snapshot)}/{PIN}") is not None

    def published_head(self) -> Head:
        inside = re.fullmatch(r"(.*)/snapshots/(\d+)/?", self.root)
        if inside and self.storage.read(MARKER) is None:
            raise ConfigError(
                f"{self.root} is one snapshot of an output.", f"Give {inside[1]} with snapshot={int(inside[2])}."
            )
        is_ours = {MARKER, PARTS} & set(self.storage.children()) and self.is_claimed()
        head = self.head() if is_ours else Head(None, None)
        if head.current is None:
            raise ConfigError(
                f"{self.root} has no published snapshot.", f"Check {self._key}, or make one with `tokenmill run`."
            )
        return head

    def snapshot(self, number: int | None = None) -> Snapshot:
        """A published snapshot: the current one, unless another is named."""
        head = self.published_head()
        if number not in (None, head.current) and number not in (kept := self.snapshots(head)):
            raise ConfigError(f"{self.root} has no snapshot {number}.", f"It has: {some(reversed(kept), 10)}.")
        return Snapshot.open(self.storage, number or head.history[-1])
