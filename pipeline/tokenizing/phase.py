"""The one phase of tokenizing: make the units that the output lacks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.corpus.reader import segment_bytes
from pipeline.corpus.shard import has_changed
from pipeline.corpus.units import Unit
from pipeline.errors import plural
from pipeline.jobs.pool import Call, Failures, Pool, count_of
from pipeline.jobs.scan import Scanner
from pipeline.output.manifest import Manifest
from pipeline.progress import Progress, log, size
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.inventory import Digests, Inventory
from pipeline.tokenizing.worker import Lane, SplitFile, Worker

# Text is seldom packed to less than this share of its size, so a file has at least so many segments.
_PACKED_SHARE = 0.4


@dataclass
class UnitPhase:
    """`ids` has the ids of each unit that is known to be made. With `exact_only`, a fast engine's units are not.

    `reused` has those that the process which planned the phase found in the output.
    """

    worker: Worker
    units: list[Unit]
    previous: Manifest | None
    digests: Digests
    scan: BlockedIdScan
    exact_only: bool
    fork: bool
    ids: dict[Unit, list[str]] = field(default_factory=dict)
    reused: set[str] = field(default_factory=set)
    segments_made: dict[Unit, dict[int, str]] = field(default_factory=dict)
    is_planned: bool = False
    title = "tokenizing"
    is_last = True
    is_counted = True

    def __getstate__(self) -> dict[str, Any]:
        """Whoever gets a copy must look at the output anew."""
        return {name: value for name, value in vars(self).items() if name != "_unpublished"} | {"ids": {}}

    def take_inventory(self, scanner: Scanner | None = None) -> Inventory:
        """Only a scan that every share would make alike may go to the executor's `scanner`."""
        exact_only = self.exact_only or self.worker.disagreement() is not None
        scanner = scanner or self.scan.scanner.here()
        return Inventory(self.worker, self.scan, self.previous, self.digests, scanner, exact_only=exact_only)

    @cached_property
    def _unpublished(self) -> list[Unit]:
        published = self.take_inventory(self.scan.scanner).published(self.units) if self.previous else {}
        self.ids |= published
        return [unit for unit in self.units if unit not in published]

    def tasks(self) -> list[Unit]:
        """What the published snapshot lacks."""
        return self._unpublished

    def missing(self, tasks: Sequence[Unit]) -> list[Unit]:
        if unknown := [unit for unit in tasks if unit not in self.ids]:
            inventory = self.take_inventory()
            self.ids |= inventory.finished(unknown)
            self.segments_made |= inventory.segments_made
        if not self.is_planned:
            self.is_planned = True
            self.reused.update(*self.ids.values(), *(made.values() for made in self.segments_made.values()))
        return [unit for unit in tasks if unit not in self.ids]

    def is_outdated(self, task: Unit) -> bool:
        return any(map(has_changed, task.shards))

    def make(self, tasks: Sequence[Unit], workers: int | None) -> Iterator[Unit]:
        engines = self.worker.engines()
        log.info("engine: %s (%s)", engines.active.name, engines.reason)
        self.worker.prepare()
        total = sum(unit.size for unit in tasks)
        lanes = {unit: self._lanes(unit, count_of(workers) * unit.size / max(1, total)) for unit in tasks}
        left = {unit: len(own) for unit, own in lanes.items()}
        made = {unit: dict(self.segments_made.get(unit, {})) for unit in tasks}
        failures = Failures()
        with (
            Pool(self.worker, workers, sum(left.values()), fork=self.fork) as pool,
            Progress(self.title, total) as progress,
        ):
            log.info(
                "tokenizing %s in %s with %s", size(total), plural(len(tasks), "unit"), plural(pool.size, "worker")
            )
            calls = _calls(lanes, lambda calls: failures.successes(pool.run(calls, progress)))
            for call, result in failures.successes(pool.run(calls, progress)):
                unit = call.arguments[0]
                made[unit] |= result.ids
                left[unit] -= 1
                if not left[unit]:
                    self.ids[unit] = [id for _, id in sorted(made[unit].items())]
                    for shard, identity in zip(unit.shards, result.identities, strict=True):
                        self.digests.record(shard, identity)
                    yield unit
        if engines.is_fast and (reason := self.worker.disagreement()):
            log.warning("%s: all that %s made is made again with tokenizers", reason, engines.active.name)
        failures.raise_any()

    def _lanes(self, unit: Unit, workers: float) -> list[Lane | None]:
        """A large compressed file gets its share of the workers."""
        first = segment_bytes(unit, self.worker.fields.corpus)
        if first is None:
            return [None]
        count = math.ceil(min(workers, unit.size / _PACKED_SHARE / first))
        return [Lane(first, index, count, frozenset(self.segments_made.get(unit, ()))) for index in range(count)]


def _calls(lanes: dict[Unit, list[Lane | None]], run: Callable[[list[Call]], Iterator[tuple[Call, Any]]]) -> list[Call]:
    """A file that several calls share is hashed and cut first. The small units come last, to fill the gaps."""
    shared = {unit.shards[0].source: unit for unit in lanes if unit.pieces > 1 or lanes[unit] != [None]}
    outcomes = run([Call(source, Worker.split, (unit,)) for source, unit in shared.items()])
    splits: dict[str, SplitFile] = {call.name: split for call, split in outcomes}
    calls = []
    for unit in sorted(lanes, key=lambda unit: -unit.size):
        source = unit.shards[0].source
        if source in splits or source not in shared:
            calls += [Call(unit.name, Worker.make, (unit, splits.get(source), lane)) for lane in lanes[unit]]
    return calls
