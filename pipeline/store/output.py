"""Open an output, and read its snapshots."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from pipeline.config import MARKER, required
from pipeline.errors import ConfigError, DamagedError, RefusedError, some
from pipeline.remote import is_url
from pipeline.store.disk import DiskStorage
from pipeline.store.manifest import Manifest
from pipeline.store.storage import PRIVATE, Storage
from pipeline.version import FORMAT_VERSION

STATE = "state.json"
MANIFEST = "manifest.json"
STATS = "stats.json"
VALIDATION = "validation.json"
REPORT = "report.html"
REJECTS = "rejects.jsonl"
TOKENS = "tokens.parquet"
SOURCES = "sources.parquet"
NO_ROWS = "empty.arrow"
PIN = "pinned"
DAMAGE = "damaged"
_HARMLESS = (PRIVATE, "lost+found", ".DS_Store", ".gitkeep", ".gitignore")
_REBUILD = "Run again with output.rebuild=true, which publishes afresh and reuses the sound parts."


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


def snapshot_folder(number: int) -> str:
    return f"snapshots/{number:06}"


def open_storage(root: str) -> Storage:
    if root.startswith(("s3://", "s3a://")):
        from pipeline.store.s3 import S3Storage

        return S3Storage(root)
    if is_url(root):
        raise ConfigError(
            f"output.dir={root} is not supported: publishing needs a conditional write.",
            "Use a local or shared folder, or an s3:// URL.",
        )
    return DiskStorage(root)


@dataclass(frozen=True)
class State:
    """What state.json says: every snapshot ever committed, the current one last. `lost` if it is a guess."""

    history: list[int]
    version: str | None
    lost: bool = False

    @property
    def current(self) -> int | None:
        return self.history[-1] if self.history else None


class Output:
    def __init__(self, root: str | None) -> None:
        self.storage = open_storage(required(root, "output.dir"))
        self.root = self.storage.root

    def is_claimed(self) -> bool:
        """Whether the folder is a tokenmill output. Raises if it holds anything else."""
        others = [name for name in self.storage.children() if name not in _HARMLESS]
        marker = self.storage.read(MARKER)
        if marker is None and not others:
            return False
        try:
            about = msgspec.json.decode(marker or b"{}", type=dict[str, Any])
        except ValueError:
            about = {}
        if about.get("kind") != "output":
            raise RefusedError(
                f"{self.root} holds files that are not a tokenmill output: {some(others)}.",
                "Give a new or empty folder as output.dir. Nothing was touched.",
            )
        if about["format_version"] > FORMAT_VERSION:
            raise RefusedError(
                f"{self.root} has format {about['format_version']}, and this tokenmill knows up to {FORMAT_VERSION}.",
                "Upgrade tokenmill.",
            )
        return True

    def claim(self) -> None:
        if not self.is_claimed():
            with self.storage.working():
                self.storage.swap(MARKER, to_json({"format_version": FORMAT_VERSION, "kind": "output"}), None)

    def state(self, *, forgiving: bool = False) -> State:
        """`forgiving` makes up for a lost state.json from the snapshots that are there."""
        committed = MANIFEST in self.storage.children()  # this copy follows the first commit
        stored = self.storage.read_versioned(STATE)
        if stored is None and not committed:
            return State([], None)
        data, version = stored or (b"", None)
        try:
            return State(msgspec.json.decode(data)["snapshots"], version)
        except (ValueError, KeyError, TypeError):
            if forgiving:
                numbers = [int(name) for name in self.storage.children("snapshots") if name.isdigit()]
                return State(numbers, version, lost=True)
            raise DamagedError(f"{self.root}/{STATE} is missing or corrupt.", _REBUILD) from None

    def snapshots(self, state: State) -> list[int]:
        """The committed snapshots that have not been collected."""
        present = set(self.storage.children("snapshots"))
        numbers = [number for number in state.history if f"{number:06}" in present]
        states = self.storage.read_many(f"{snapshot_folder(number)}/{STATE}" for number in numbers)
        return [n for n, data in zip(numbers, states, strict=True) if data is not None or n == state.current]

    def is_pinned(self, snapshot: int) -> bool:
        return self.storage.read(f"{snapshot_folder(snapshot)}/{PIN}") is not None

    def read(self, snapshot: int, name: str) -> bytes:
        path = f"{snapshot_folder(snapshot)}/{name}"
        data = self.storage.read(path)
        if data is None:
            raise DamagedError(f"{self.root}/{path} is missing.", _REBUILD)
        return data

    def read_json(self, snapshot: int, name: str, type: Any = dict[str, Any]) -> Any:
        try:
            return msgspec.json.decode(self.read(snapshot, name), type=type)
        except ValueError as error:
            raise DamagedError(
                f"{self.root}/{snapshot_folder(snapshot)}/{name} is corrupt: {error}.", _REBUILD
            ) from None

    def manifest(self, snapshot: int | None = None) -> Manifest:
        """The manifest of a published snapshot: the current one, unless another is named."""
        marked = self.storage.read(MARKER) is not None
        if not marked and (inside := re.fullmatch(r"(.*)/snapshots/(\d+)/?", self.root)):
            raise ConfigError(
                f"{self.root} is one snapshot of an output.", f"Give {inside[1]} with snapshot={int(inside[2])}."
            )
        state = self.state() if marked and self.is_claimed() else State([], None)
        if state.current is None:
            raise ConfigError(
                f"{self.root} has no published snapshot.", "Check output.dir, or make one with `tokenmill run`."
            )
        if snapshot not in (None, state.current) and snapshot not in (kept := self.snapshots(state)):
            raise ConfigError(f"{self.root} has no snapshot {snapshot}.", f"It has: {some(reversed(kept), 10)}.")
        manifest: Manifest = self.read_json(snapshot or state.current, MANIFEST, Manifest)
        return manifest
