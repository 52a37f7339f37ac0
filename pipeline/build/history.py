"""Read and extend history.jsonl, which has a line for each run that published a snapshot or that a gate stopped.

A *gate* is a limit on a run's statistics. A run that fails one publishes nothing.

A bucket cannot append, and an append on a disk can be cut short. So the file is replaced whole, by compare and swap,
with its old bytes and the new lines.

A snapshot's line is written after its commit. A run can be killed between the two, and earlier releases wrote no lines
at all. Both cases have one cure: a reader works out the missing lines from the snapshots that are still there, and the
next writer stores them. `gc` does that too, before it deletes a snapshot.

A stopped run has no snapshot to keep its report in, so that lies at the top of the output, as `stopped.html`. Unlike
the history, it quotes documents. The next run that succeeds deletes it, and so does `purge`.
"""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from pipeline.errors import DamagedError, plural
from pipeline.output.manifest import Manifest
from pipeline.output.snapshot import STATS, Snapshot
from pipeline.output.state import Head
from pipeline.progress import log
from pipeline.stats.history import Run
from pipeline.stats.model import Stats
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import Storage

HISTORY = "history.jsonl"
STOPPED_REPORT = "stopped.html"


def utc_now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def published_run(stats: Stats, manifest: Manifest) -> Run:
    """Return the line of a snapshot. It depends on the snapshot alone, so it is the same whenever it is worked out."""
    return Run.of(
        stats,
        time=manifest.created,
        snapshot=manifest.snapshot,
        previous=manifest.previous,
        restores=manifest.restores or None,
    )


class History:
    """The history of an output whose state is `head`. Creating this object reads the file, and writes nothing."""

    def __init__(self, storage: Storage, head: Head) -> None:
        self._storage = storage
        self._read()
        recorded = {run.snapshot for run in self._stored}
        existing_snapshots = set(head.history) - head.dropped
        self._unrecorded = _runs_of_snapshots(storage, sorted(existing_snapshots - recorded))

    def _read(self) -> None:
        stored = self._storage.read_versioned(HISTORY)
        self._data = stored[0] if stored else b""
        self._version = stored[1] if stored else None
        lines = [decode_or_none(line, Run) for line in self._data.splitlines() if line.strip()]
        self._stored = [run for run in lines if run]
        self._damaged_lines = len(lines) - len(self._stored)

    @property
    def runs(self) -> list[Run]:
        """All runs, oldest first. They are ordered by the numbers of their snapshots, and not by any clock."""
        return sorted([*self._stored, *self._unrecorded], key=lambda run: run.position)

    def ending_with(self, last: Run) -> list[Run]:
        """Return the runs up to this one, for its report. It need not be recorded yet."""
        if last.snapshot is None:
            return [*self.runs, last]
        return [*(run for run in self.runs if run.position < last.position), last]

    def warn_of_damage(self) -> None:
        if self._damaged_lines:
            log.warning("%s of %s/%s cannot be read", plural(self._damaged_lines, "line"), self._storage.root, HISTORY)

    def save(self, *new: Run) -> None:
        """Store the lines that the file lacks, and then the `new` ones."""
        self._unrecorded += new
        while self._unrecorded:
            # A damaged line stays in the file, for whoever can repair it. It must not swallow the next one.
            start = self._data.rstrip(b"\n") + b"\n" if self._data else b""
            data = start + msgspec.json.Encoder().encode_lines(self._unrecorded)
            if self._storage.swap(HISTORY, data, self._version):
                self._stored += self._unrecorded
                self._unrecorded = []
                return
            self._read()
            self._unrecorded = [run for run in self._unrecorded if run not in self._stored]

    def delete_stopped_report(self) -> None:
        """Delete the report of the last recorded run if that was stopped. Call this once a run has passed the gates."""
        runs = self.runs
        if runs and runs[-1].status == "stopped":
            self._storage.delete([STOPPED_REPORT])


def _runs_of_snapshots(storage: Storage, numbers: Iterable[int]) -> list[Run]:
    runs = []
    for number in numbers:
        with suppress(DamagedError):  # A snapshot whose figures are lost gets no line. `verify` reports it.
            snapshot = Snapshot.open(storage, number)
            runs.append(published_run(snapshot.read_json(STATS, Stats), snapshot.manifest))
    return runs
