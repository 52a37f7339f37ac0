"""What the stages return. `format=json` prints these as they are."""

from typing import Any, Literal

import msgspec

from pipeline.executors.slurm import Submission
from pipeline.store.manifest import Changes
from pipeline.version import FORMAT_VERSION


class _Result(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


class TrainResult(_Result, frozen=True, kw_only=True):
    tokenizer: str
    entries: int
    trained: bool


class RunResult(_Result, frozen=True, kw_only=True):
    """`made` and `reused` count units. `stats` is filled in by `run`, and not by `tokenize`."""

    status: Literal["published", "unchanged", "share_done", "submitted"]
    output: str
    made: int
    reused: int
    snapshot: int | None = None
    documents: int | None = None
    tokens: int | None = None
    changes: Changes | None = None
    submission: Submission | None = None
    stats: dict[str, Any] | None = None


class PlanResult(_Result, frozen=True, kw_only=True):
    """`refused` says why a run would stop, if it would."""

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


class VerifyResult(_Result, frozen=True, kw_only=True):
    output: str
    snapshot: int
    ok: bool
    parts: int
    documents: int
    tokens: int
    problems: list[str]


class GcResult(_Result, frozen=True, kw_only=True):
    output: str
    dry_run: bool
    kept: list[int]
    dropped: list[int]
    files: list[str]
    bytes: int


class PinResult(_Result, frozen=True, kw_only=True):
    output: str
    snapshot: int
    pinned: bool


class DerivedResult(_Result, frozen=True, kw_only=True):
    """The result of `pack` or `export`. `figures` is what the target's tokenmill.json records too."""

    dir: str
    snapshot: int
    up_to_date: bool
    figures: dict[str, Any]


class Comparison(_Result, frozen=True, kw_only=True):
    outputs: list[dict[str, Any]]
