"""The *state file* of a folder, which lists its snapshots. Replacing it is how every change is committed.

At the top of an output, the state file is `state.json`, the very file from which `datasets.load_from_disk` learns the
data files. One write therefore both commits a snapshot and switches all readers to it. That is why `StoreState`
extends `DatasetState`. The field names of these structs are stored, and must not change.
"""

import time
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec

from pipeline.storage.storage import ABANDONED_SECONDS, has_ended
from pipeline.version import FORMAT_VERSION

STATE = "state.json"
INFO = "dataset_info.json"


class DataFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    filename: str


class DatasetState(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The state.json that `datasets.load_from_disk` needs.

    `datasets` caches a user's `.map()` under the fingerprint, so that must change whenever the rows do.
    """

    format_version: int = FORMAT_VERSION
    data_files: list[DataFile] = msgspec.field(name="_data_files")
    fingerprint: str = msgspec.field(name="_fingerprint")
    format_columns: None = msgspec.field(name="_format_columns", default=None)
    format_kwargs: dict[str, None] = msgspec.field(name="_format_kwargs", default_factory=dict)
    format_type: None = msgspec.field(name="_format_type", default=None)
    output_all_columns: bool = msgspec.field(name="_output_all_columns", default=False)
    split: None = msgspec.field(name="_split", default=None)

    @classmethod
    def of(cls, files: list[str], fingerprint: str) -> Self:
        return cls(data_files=[DataFile(name) for name in files], fingerprint=fingerprint)


class Deletion(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `gc`'s announcement of the shared data that it is deleting. Until it is done, nobody may use those names.

    `units` has the ids of an output's units, or the paths of a derived folder's shared files.
    """

    process: str
    started: float
    units: list[str]

    def may_be_running(self) -> bool:
        return not has_ended(self.process) and time.time() - self.started < ABANDONED_SECONDS


class StoreState(DatasetState, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The content of a state file. A derived folder leaves the fields for `datasets` empty."""

    # Every snapshot that was ever committed, oldest first.
    snapshots: Annotated[list[int], msgspec.Meta(min_length=1)]
    # The numbers whose folders `gc` has taken, committed or not. They are never used again.
    dropped: list[int] = []
    deletions: list[Deletion] = []
    # A `gc` or a `pin` adds 1, so that whoever read the file before that notices the change.
    gc_count: int = 0
    pin_count: int = 0

    @classmethod
    def listing(cls, snapshots: list[int]) -> Self:
        """Return a state that has these snapshots and nothing else."""
        return cls(data_files=[], fingerprint="", snapshots=snapshots)

    @property
    def revision(self) -> int:
        """A number that grows with every commit, `gc` and `pin`. It decides the file's padding."""
        return self.snapshots[-1] + self.gc_count + self.pin_count


@dataclass(frozen=True)
class Head:
    """A state file as it was read at one moment.

    `state` is None before the first commit. `version` is what `Storage.swap` needs to replace the file. `lost` says
    that the file was missing or damaged, and `state` is a guess from the snapshot folders.
    """

    state: StoreState | None
    version: str | None
    lost: bool = False

    @property
    def history(self) -> list[int]:
        """The number of every snapshot that was ever committed, oldest first. Deleted ones are in `dropped` too."""
        return self.state.snapshots if self.state else []

    @property
    def current(self) -> int | None:
        """The snapshot that was committed last."""
        return self.history[-1] if self.history else None

    @property
    def dropped(self) -> set[int]:
        return set(self.state.dropped) if self.state else set()

    @property
    def deletions(self) -> list[Deletion]:
        return self.state.deletions if self.state else []

    @property
    def pending_delete(self) -> frozenset[str]:
        """The units that a `gc` has announced that it will delete."""
        units: set[str] = set()
        for deletion in self.deletions:
            units.update(deletion.units)
        return frozenset(units)

    def allows(self, later: "Head") -> bool:
        """Return whether a change that was planned from this head may be applied to a later one.

        It may if there has been no commit and no `gc` in between. A `pin` does no harm.
        """
        if self.state is None or later.state is None:
            return False
        return self.state.snapshots == later.state.snapshots and self.state.gc_count == later.state.gc_count
