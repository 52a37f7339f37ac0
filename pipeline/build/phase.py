"""The one phase of tokenizing, whose tasks are the units that the published snapshot lacks.

It runs like any other phase, with two differences:

- Its receipts are permanent. They lie beside the parts, and are named after the content of a unit's files. So finding
  them takes an `Inventory`, where other phases only look up a path.
- A unit may be divided among the workers of a machine. A large compressed file cannot be read from the middle, so each
  of several workers unpacks all of it, and tokenizes only every n-th segment.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.build.digests import FileDigests
from pipeline.build.inventory import Inventory
from pipeline.build.part_search import PartSearch
from pipeline.build.worker import SegmentStride, SplitFile, UnitResult, Worker
from pipeline.execution.phase import Phase, RunCalls
from pipeline.execution.pool import Call
from pipeline.execution.runner import Executor
from pipeline.output.ledger import read_revision
from pipeline.output.manifest import Manifest
from pipeline.progress import log, size
from pipeline.read.segments import segment_bytes
from pipeline.read.shard import has_changed
from pipeline.read.units import Unit

# Compressed text seldom takes more than this share of its full size. Dividing by it gives a low estimate of a file's
# text, so that the file seldom gets more workers than it has segments.
_COMPRESSED_SHARE = 0.4


def tokenize_units(tracker: "UnitTracker", executor: Executor) -> None:
    """Have the executor tokenize every unit that the output does not have yet."""
    planner = _CallPlanner(tracker)
    phase = Phase(
        "tokenizing",
        tracker.unpublished,
        tracker.worker.tokenize,
        tracker,
        tracker.search.scanner.fork,
        is_last=True,
        shares_memory=True,  # The compiled tokenizer and its tables.
        plan_calls=planner.plan_calls,
    )
    executor.run(phase)
    # The commit refuses the units of an engine that has disagreed. The job then plans again, and finds them missing.
    if planner.fast_engine and (reason := tracker.worker.disagreement()):
        log.warning("%s: all that %s made is made again with tokenizers", reason, planner.fast_engine)


@dataclass
class UnitTracker:
    """Knows which units of the corpus the output has, and under which ids. These are the phase's `Receipts`."""

    worker: Worker
    units: list[Unit]
    previous: Manifest | None
    # Whether `previous` is known to have dropped exactly what the worker drops.
    has_same_takedowns: bool
    digests: FileDigests
    search: PartSearch
    # Whether units that a fast engine made count as missing.
    reference_only: bool
    # The ids of each unit that is known to be done. A unit that was made in segments has one for each.
    ids: dict[Unit, list[str]] = field(default_factory=dict)
    # For each unit that is partly done, the ids of its finished segments, by their numbers.
    segments_made: dict[Unit, dict[int, str]] = field(default_factory=dict)
    # The ids that the output had when the job first looked. The result reports them as reused.
    reused: set[str] = field(default_factory=set)
    has_looked: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is known to be done: a process that gets a copy must look at the output anew."""
        state: dict[str, Any] = vars(self) | {"ids": {}}
        state.pop("unpublished", None)
        return state

    def snapshot_ids(self) -> list[str]:
        """Return the ids of all units in the order of the corpus. A unit that is not done yet gives an empty string."""
        return [id for unit in self.units for id in self.ids.get(unit, [""])]

    def take_inventory(self) -> Inventory:
        """List the output's parts anew."""
        reference_only = self.reference_only or self.worker.disagreement() is not None
        return Inventory(self.worker, self.search, self.digests, reference_only=reference_only)

    @cached_property
    def unpublished(self) -> list[Unit]:
        """The units that the published snapshot lacks. Every share finds the same ones, whenever it starts."""
        if self.previous is None:
            return self.units
        # Since all shares ask the same here, the hashing and searching can be divided among them, or sent to a cluster.
        published = self.take_inventory().published(
            self.units, self.previous, self.search.scanner, has_same_takedowns=self.has_same_takedowns
        )
        self.ids |= published
        return [unit for unit in self.units if unit not in published]

    def missing(self, tasks: Sequence[Unit]) -> list[Unit]:
        """Return the units that are still to be made, and note the ids of those that the output turns out to have."""
        unknown = [unit for unit in tasks if unit not in self.ids]
        if unknown:
            found = self.take_inventory().unpublished(unknown)
            self.ids |= found.complete
            self.segments_made |= found.partial
        if not self.has_looked:
            self.has_looked = True
            self.reused.update(*self.ids.values())
            self.reused.update(*(segments.values() for segments in self.segments_made.values()))
        return [unit for unit in tasks if unit not in self.ids]

    def add(self, task: Unit, results: list[UnitResult]) -> None:
        """Note the ids and the file hashes of a unit that has just been made. There is a result for each call."""
        ids_by_segment = dict(self.segments_made.get(task, {}))
        for result in results:
            ids_by_segment |= result.ids
        self.ids[task] = [ids_by_segment[number] for number in sorted(ids_by_segment)]
        for shard, identity in zip(task.shards, results[-1].identities, strict=True):
            self.digests.record(shard, identity)

    def is_outdated(self, task: Unit) -> bool:
        """Whether the unit's files have changed since the plan, or the ledger has, so that it was withdrawn."""
        return any(map(has_changed, task.shards)) or read_revision(self.worker.storage) != self.worker.ledger_revision


@dataclass
class _CallPlanner:
    """Turns units into calls of `Worker.tokenize`, on the machine that will run them."""

    tracker: UnitTracker
    # The name of the engine that this process chose, if that is not the reference engine.
    fast_engine: str | None = None

    def plan_calls(self, units: Sequence[Unit], workers: int, run_calls: RunCalls) -> list[Call]:
        worker = self.tracker.worker
        engines = worker.engines()
        log.info("engine: %s (%s)", engines.active.name, engines.reason)
        self.fast_engine = engines.active.name if engines.is_fast else None
        worker.prepare()
        total = sum(unit.size for unit in units)
        log.info("there is %s to tokenize", size(total))
        strides = {unit: self._strides(unit, workers * unit.size / max(1, total)) for unit in units}

        # A file that several calls read is hashed and cut once, beforehand.
        shared = {}
        for unit in units:
            has_segments = strides[unit] != [None]
            if unit.pieces > 1 or has_segments:
                shared[unit.shards[0].source] = unit
        splits: dict[str, SplitFile] = {}
        for call, split in run_calls(worker.split, [Call(source, (unit,)) for source, unit in shared.items()]):
            splits[call.name] = split

        calls = []
        # The small units come last, to keep all workers busy until the end.
        for unit in sorted(units, key=lambda unit: -unit.size):
            source = unit.shards[0].source
            if source in shared and source not in splits:
                continue  # Splitting the file failed, and the phase will report that.
            cost = unit.cost // len(strides[unit])
            calls += [Call(unit.name, (unit, splits.get(source), stride), cost) for stride in strides[unit]]
        return calls

    def _strides(self, unit: Unit, fair_share_of_workers: float) -> list[SegmentStride | None]:
        """Return a stride for each worker that a large compressed file gets, or `[None]` for any other unit."""
        first_segment = segment_bytes(unit, self.tracker.worker.fields.corpus)
        if first_segment is None:
            return [None]
        segments = unit.size / _COMPRESSED_SHARE / first_segment
        count = math.ceil(min(fair_share_of_workers, segments))
        done = frozenset(self.tracker.segments_made.get(unit, ()))
        return [SegmentStride(first_segment, index, count, done) for index in range(count)]
