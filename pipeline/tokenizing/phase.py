"""The one phase of tokenizing: make the units that the output lacks."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.corpus.segments import segment_bytes
from pipeline.corpus.shard import has_changed
from pipeline.corpus.units import Unit
from pipeline.errors import plural
from pipeline.jobs.cpus import usable_cpus
from pipeline.jobs.pool import Call, Failures, Pool
from pipeline.progress import Progress, log, size
from pipeline.store.manifest import Manifest
from pipeline.tokenizing.digests import Digests
from pipeline.tokenizing.inventory import Inventory
from pipeline.tokenizing.screen import Screen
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
    screen: Screen
    exact_only: bool
    sealed_only: bool
    fork: bool
    ids: dict[Unit, list[str]] = field(default_factory=dict)
    reused: set[str] = field(default_factory=set)
    is_copy: bool = False
    title = "tokenizing"
    is_last = True

    def __getstate__(self) -> dict[str, Any]:
        """Whoever gets a copy must look at the output anew."""
        state = {name: value for name, value in vars(self).items() if name not in ("inventory", "_unpublished")}
        return state | {"ids": {}, "is_copy": True}

    def take_inventory(self) -> Inventory:
        worker = self.worker
        return Inventory(
            self.screen,
            worker.recipe.id,
            worker.fields.corpus,
            self.previous,
            self.digests,
            worker.doomed,
            exact_only=self.exact_only or worker.disagreement() is not None,
            sealed_only=self.sealed_only,
        )

    inventory = cached_property(take_inventory)

    def _note(self, found: dict[Unit, list[str]]) -> None:
        self.ids |= found
        if not self.is_copy:
            self.reused.update(*found.values(), *(made.values() for made in self.inventory.segments_made.values()))

    @cached_property
    def _unpublished(self) -> list[Unit]:
        published = self.inventory.published(self.units)
        self._note(published)
        return [unit for unit in self.units if unit not in published]

    def tasks(self) -> list[Unit]:
        """What the published snapshot lacks."""
        return self._unpublished

    def missing(self, tasks: Sequence[Unit]) -> list[Unit]:
        self._note(self.inventory.finished([unit for unit in tasks if unit not in self.ids]))
        return [unit for unit in tasks if unit not in self.ids]

    def is_outdated(self, task: Unit) -> bool:
        return any(map(has_changed, task.shards))

    def make(self, tasks: Sequence[Unit], workers: int | None) -> Iterator[Unit]:
        engines, total, failures = self.worker.engines(), sum(unit.size for unit in tasks), Failures()
        log.info("engine: %s (%s)", engines.active.name, engines.reason)
        self.worker.prepare()
        lanes = {unit: self._lanes(unit, (workers or usable_cpus()) * unit.size / max(1, total)) for unit in tasks}
        count = sum(map(len, lanes.values()))
        with Pool(self.worker, workers, count, fork=self.fork) as pool, Progress(self.title, total) as progress:
            log.info(
                "tokenizing %s in %s with %s", size(total), plural(len(tasks), "unit"), plural(pool.size, "worker")
            )
            shared = {unit.shards[0].source: unit for unit in tasks if unit.pieces > 1 or lanes[unit] != [None]}
            outcomes = pool.run([Call(source, Worker.split, (unit,)) for source, unit in shared.items()], progress)
            splits: dict[str, SplitFile] = {call.name: split for call, split in failures.sift(outcomes)}
            ready = [unit for unit in tasks if unit.shards[0].source in splits or unit.shards[0].source not in shared]
            ready.sort(key=lambda unit: -unit.size)  # the small ones fill the gaps at the end
            calls = {
                Call(unit.name, Worker.make, (unit, splits.get(unit.shards[0].source), lane)): unit
                for unit in ready
                for lane in lanes[unit]
            }
            left, made = Counter(calls.values()), dict[Unit, dict[int, str]]()
            for call, result in failures.sift(pool.run(calls, progress)):
                unit = calls[call]
                left[unit] -= 1
                made.setdefault(unit, dict(self.inventory.segments_made.get(unit, {}))).update(result.ids)
                if not left[unit]:
                    self.ids[unit] = [id for _, id in sorted(made.pop(unit).items())]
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
        return [
            Lane(first, index, count, frozenset(self.inventory.segments_made.get(unit, ()))) for index in range(count)
        ]
