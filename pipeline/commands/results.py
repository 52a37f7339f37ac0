"""What the commands return.

Python callers get these structs, and `format=json` prints them as they are. So the names of their fields are public
interface, which `docs/python.md` lists. The results of `run`, `validate`, `show`, `select`, `pack` and `export` are not
here. Each is defined beside the code that makes it.

A *unit* is the portion of a corpus that one worker tokenizes at a time, and a *snapshot* is one numbered state of a
folder.
"""

from typing import Any

import msgspec

from pipeline.output.manifest import Changes
from pipeline.version import FORMAT_VERSION


class _Result(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


class TrainResult(_Result, frozen=True, kw_only=True):
    """The tokenizer that `train` has saved."""

    tokenizer: str  # its folder
    entries: int  # the size of its vocabulary
    trained: bool  # False if an earlier command had already trained it
    new_tokens: int = 0  # how many of the entries were appended to a pretrained tokenizer
    # For an extension that this command has learned: the size of the held-out text, and its tokens without and with it.
    held_out_bytes: int | None = None
    tokens_before: int | None = None
    tokens_after: int | None = None


class PlanResult(_Result, frozen=True, kw_only=True):
    """What a run with the same keys would do."""

    output: str
    snapshot: int | None  # the current one, or None for a new output
    changes: Changes  # how many files of the corpus differ from that snapshot; the next three fields have their paths
    added: list[str]
    changed: list[str]
    removed: list[str]
    units_to_do: int
    units_reused: int
    bytes_to_do: int
    trains: bool  # whether a vocabulary would be trained first
    passed_over: dict[str, int]  # how many files would not be read, for each reason
    refused: str | None  # why the run would stop, if it would
    publishes: bool  # whether there would be a new snapshot
    reason: str | None  # why there would be one


class VerifyResult(_Result, frozen=True, kw_only=True):
    """What `verify` found in a folder."""

    output: str  # the folder, of whichever kind
    kind: str = "output"  # or "pack", "export" or "select"
    snapshot: int  # the one that was read
    ok: bool
    parts: int = 0  # the files of rows in an output, and all the files in another kind of folder
    documents: int = 0
    tokens: int = 0
    problems: list[str]
    remedy: str | None
    # Further folders that were checked. Their problems are among those above.
    others: list[str] = msgspec.field(default_factory=list)
    # True if this process read only its share of the files, because of `task.index`. There is no verdict then.
    is_share: bool = False


class GcResult(_Result, frozen=True, kw_only=True):
    """What `gc` deleted from the folder `output`. If it was given further folders, `others` has a result for each."""

    output: str
    dry_run: bool
    kept: list[int]  # numbers of snapshots, as in the next field
    dropped: list[int]
    files: list[str]
    bytes: int  # the total size of those files
    others: "list[GcResult]" = msgspec.field(default_factory=list)


class PurgeResult(_Result, frozen=True, kw_only=True):
    """What `purge` found and deleted or, in a dry run, would delete. The lists of numbers are snapshots."""

    output: str
    dry_run: bool
    snapshot: int | None  # the current one
    made: int  # the number of units that were tokenized
    matched: int  # how many ids of the blocklist belong to a document
    unmatched: list[str]  # the ids that belong to none
    copies: list[str]  # documents with the tokens of a listed one; they stay only with `purge.keep_copies`
    held: list[int]  # the snapshots that ever held a listed document
    unchecked: list[int]  # the snapshots that `gc` had deleted before they could be searched
    dropped: list[int]  # the snapshots that this purge deletes
    pinned: list[int]  # the pinned ones among those
    kept: list[int]
    files: list[str]  # the deleted files
    bytes: int  # their total size
    foreign: list[str]  # files in the output that tokenmill did not write, and so leaves alone
    derived: list[str]  # a message for each pack or export that holds a listed document
    not_checked: list[str]  # the locations of packs and exports that have been moved or deleted


class PinResult(_Result, frozen=True, kw_only=True):
    """The state of a snapshot after `pin` or `unpin`."""

    output: str
    snapshot: int
    pinned: bool
    path: str  # the snapshot's folder, which a trainer can open for as long as the snapshot is pinned


class Comparison(_Result, frozen=True, kw_only=True):
    """The figures that `compare` sets side by side."""

    outputs: list[dict[str, Any]]  # a `Compared` for each output, as plain JSON
    by: str | None = None  # what the `groups` in each of those are groups of
    report: str | None = None  # the HTML file, if one was written
