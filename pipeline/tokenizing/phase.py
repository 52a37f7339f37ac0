"""The one phase of tokenizing: make the units that the output lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.corpus.shard import has_changed
from pipeline.corpus.units import Unit
from pipeline.errors import plural
from pipeline.jobs.pool import Call, Failures, Pool
from pipeline.progress import Progress, log, size
from pipeline.store.manifest import Manifest
from pipeline.tokenizing.digests import Digests
from pipeline.tokenizing.inventory import Inventory
from pipeline.tokenizing.worker import SplitFile, Worker

FAST_ENGINE = "gigatoken"


@dataclass
class UnitPhase:
    """`ids` has the id of each unit that is known to be made. With `exact_only`, the fast engine's units are not."""

    worker: Worker
    units: list[Unit]
    previous: Manifest | None
    digests: Digests
    exact_only: bool
    fork: bool
    ids: dict[Unit, str] = field(default_factory=dict)
    title = "tokenizing"
    is_last = True

    def __getstate__(self) -> dict[str, Any]:
        """Whoever gets a copy must look at the output anew."""
        return {name: value for name, value in vars(self).items() if name not in ("inventory", "_unpublished")} | {
            "ids": {}
        }

    def take_inventory(self) -> Inventory:
        worker = self.worker
        distrusted = FAST_ENGINE if self.exact_only or worker.disagreement() else None
        return Inventory(worker.storage, worker.recipe.id, self.previous, self.digests, worker.doomed, distrusted)

    inventory = cached_property(take_inventory)

    @cached_property
    def _unpublished(self) -> list[Unit]:
        published = self.inventory.published(self.units)
        self.ids |= published
        return [unit for unit in self.units if unit not in published]

    def tasks(self) -> list[Unit]:
        """What the published snapshot lacks."""
        return self._unpublished

    def missing(self, tasks: Sequence[Unit]) -> list[Unit]:
        self.ids |= self.inventory.finished([unit for unit in tasks if unit not in self.ids])
        return [unit for unit in tasks if unit not in self.ids]

    def is_outdated(self, task: Unit) -> bool:
        return any(map(has_changed, task.shards))

    def make(self, tasks: Sequence[Unit], workers: int | None) -> Iterator[Unit]:
        engines, total, failures = self.worker.engines(), sum(unit.size for unit in tasks), Failures()
        log.info("engine: %s (%s)", engines.active.name, engines.reason)
        was_fast = engines.active is not engines.reference
        self.worker.prepare()
        with Pool(self.worker, workers, len(tasks), fork=self.fork) as pool, Progress(self.title, total) as progress:
            log.info(
                "tokenizing %s in %s with %s", size(total), plural(len(tasks), "unit"), plural(pool.size, "worker")
            )
            large = {unit.shards[0].source: unit for unit in tasks if unit.pieces > 1}
            outcomes = pool.run([Call(source, Worker.split, (unit,)) for source, unit in large.items()], progress)
            splits: dict[str, SplitFile] = {call.name: split for call, split in failures.sift(outcomes)}
            ready = [unit for unit in tasks if unit.pieces == 1 or unit.shards[0].source in splits]
            ready.sort(key=lambda unit: -unit.size)  # the small ones fill the gaps at the end
            calls = {Call(unit.name, Worker.make, (unit, splits.get(unit.shards[0].source))): unit for unit in ready}
            for call, result in failures.sift(pool.run(calls, progress)):
                self.ids[calls[call]] = result.id
                for shard, identity in zip(calls[call].shards, result.identities, strict=True):
                    self.digests.record(shard, identity)
                yield calls[call]
        if was_fast and (reason := self.worker.disagreement()):
            log.warning("%s: all that %s made is made again with tokenizers", reason, FAST_ENGINE)
        failures.raise_any()
