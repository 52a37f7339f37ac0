"""What the stages return. `format=json` prints these as they are."""

from typing import Any, Literal

import msgspec

from pipeline.jobs.runner import Submission
from pipeline.output.manifest import Changes
from pipeline.selection.figures import Removed, RuleFigures, SourceFigures, StageFigures
from pipeline.selection.filters.benchmarks import BenchmarkFigures
from pipeline.version import FORMAT_VERSION


class _Result(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


class TrainResult(_Result, frozen=True, kw_only=True):
    tokenizer: str
    entries: int
    trained: bool


class SelectResult(_Result, frozen=True, kw_only=True):
    """The figures are empty while the job is left to other processes."""

    sources: list[SourceFigures]
    removed: Removed
    benchmarks: list[BenchmarkFigures]
    rules: list[RuleFigures]
    stages: list[StageFigures]
    dir: str | None
    status: Literal["counted", "published", "unchanged", "share_done", "submitted"]
    made: int
    submission: Submission | None


class PlanResult(_Result, frozen=True, kw_only=True):
    """`refused` says why a run would stop, if it would. `reason` says why it `publishes` a new snapshot, if it does."""

    output: str
    snapshot: int | None
    changes: Changes
    added: list[str]
    changed: list[str]
    removed: list[str]
    units_to_do: int
    units_reused: int
    bytes_to_do: int
    trains: bool
    passed_over: dict[str, int]
    refused: str | None
    publishes: bool
    reason: str | None


class VerifyResult(_Result, frozen=True, kw_only=True):
    """`snapshot` is the one that was read. For a pack, an export or a selection, `parts` counts its files.

    `others` has the further folders that were checked. Their problems are among these.
    """

    output: str
    kind: str = "output"
    snapshot: int
    ok: bool
    parts: int = 0
    documents: int = 0
    tokens: int = 0
    problems: list[str]
    remedy: str | None
    others: list[str] = msgspec.field(default_factory=list)
    is_share: bool = False


class GcResult(_Result, frozen=True, kw_only=True):
    """What `gc` deleted from the folder `output`. If it was given further folders, `others` has a result for each."""

    output: str
    dry_run: bool
    kept: list[int]
    dropped: list[int]
    files: list[str]
    bytes: int
    others: "list[GcResult]" = msgspec.field(default_factory=list)


class PurgeResult(_Result, frozen=True, kw_only=True):
    """`held` has the snapshots that ever held a listed document, and `dropped` those of them that go now.

    `unchecked` has those that `gc` had deleted before, and `foreign` the files that tokenmill did not write.
    `copies` names the documents that stay, and have the tokens of one that goes. `derived` says which packs and
    exports hold a listed document.
    """

    output: str
    dry_run: bool
    snapshot: int | None
    made: int
    matched: int
    unmatched: list[str]
    copies: list[str]
    held: list[int]
    unchecked: list[int]
    dropped: list[int]
    pinned: list[int]
    kept: list[int]
    files: list[str]
    bytes: int
    foreign: list[str]
    derived: list[str]


class PinResult(_Result, frozen=True, kw_only=True):
    """`path` is the snapshot's folder, which a trainer can open for as long as the snapshot is pinned."""

    output: str
    snapshot: int
    pinned: bool
    path: str


class Comparison(_Result, frozen=True, kw_only=True):
    """The JSON of each output's figures. `by` says what their `groups` are."""

    outputs: list[dict[str, Any]]
    by: str | None = None
    report: str | None = None
