"""state.json: what `datasets` reads and, at the top of an output, the one file through which every change passes."""

from dataclasses import dataclass
from typing import Annotated, Self

import msgspec

from pipeline.version import FORMAT_VERSION

STATE = "state.json"
INFO = "dataset_info.json"


class DataFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    filename: str


class DatasetState(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `datasets.load_from_disk` needs. It caches a user's `.map()` by the fingerprint."""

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
    """The units that a `gc` has announced that it will delete. Until it is done, nobody may use or write their ids."""

    process: str
    started: float
    units: list[str]


class OutputState(DatasetState, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`snapshots` is every one ever committed, the current one last, and `dropped` every number that `gc` took.

    The counters make each change a new version of the file.
    """

    snapshots: Annotated[list[int], msgspec.Meta(min_length=1)]
    dropped: list[int] = []
    deletions: list[Deletion] = []
    gc_count: int = 0
    pin_count: int = 0


@dataclass(frozen=True)
class Head:
    """An output's state as it was read, with the version that a change must name. `lost` if it is a guess."""

    state: OutputState | None
    version: str | None
    lost: bool = False

    @property
    def history(self) -> list[int]:
        return self.state.snapshots if self.state else []

    @property
    def current(self) -> int | None:
        return self.history[-1] if self.history else None

    @property
    def dropped(self) -> set[int]:
        return set(self.state.dropped) if self.state else set()

    @property
    def doomed_units(self) -> frozenset[str]:
        deletions = self.state.deletions if self.state else []
        return frozenset(id for deletion in deletions for id in deletion.units)

    def allows(self, later: "Head") -> bool:
        """Whether what was planned from this state may be committed over a later one: only pins have changed."""
        if self.state is None or later.state is None:
            return False
        return (self.state.snapshots, self.state.gc_count) == (later.state.snapshots, later.state.gc_count)
