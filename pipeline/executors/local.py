"""Make units in a pool of processes on this machine."""

from dataclasses import dataclass, field
from functools import partial

from pipeline.config import Config
from pipeline.corpus.units import Unit
from pipeline.errors import CorpusError, SourceChangedError, TokenmillError, WorkerError, plural
from pipeline.executors.cpus import usable_cpus
from pipeline.executors.pool import Call, Pool
from pipeline.progress import Progress, log, size
from pipeline.remote import is_url
from pipeline.worker import DISAGREEMENT, Made, Survey, Worker

_SHOWN_FAILURES = 5


@dataclass
class Outcome:
    """`changed` has the units whose shards changed since the listing; `failed`, those with any other fault."""

    made: dict[Unit, Made] = field(default_factory=dict)
    changed: list[SourceChangedError] = field(default_factory=list)
    failed: list[TokenmillError] = field(default_factory=list)

    def note(self, result: object) -> bool:
        """Whether the call succeeded. A fault of one unit lets the others go on; any other stops all."""
        if isinstance(result, SourceChangedError):
            self.changed.append(result)
        elif isinstance(result, CorpusError | WorkerError):
            self.failed.append(result)
        elif isinstance(result, BaseException):
            raise result
        return not isinstance(result, BaseException)

    def raise_failures(self) -> None:
        if self.failed:
            messages = sorted({error.message for error in self.failed})
            more = [f"and {len(messages) - _SHOWN_FAILURES:,} more"] if len(messages) > _SHOWN_FAILURES else []
            first = min(self.failed, key=lambda error: error.message)
            kept = "Nothing was published; the other files are finished, and kept for the next run."
            raise type(first)("\n".join(messages[:_SHOWN_FAILURES] + more), f"{first.remedy}\n{kept}")


def can_fork(config: Config) -> bool:
    return not (config.corpus.dataset or any(map(is_url, [*config.corpus.paths(), config.output.dir or ""])))


def make_units(worker: Worker, units: list[Unit]) -> Outcome:
    outcome = Outcome()
    if not units:
        return outcome
    engines, total = worker.engines, sum(unit.size for unit in units)
    count = min(worker.config.workers or usable_cpus(), len(units))
    log.info("engine: %s (%s)", engines.active.name, engines.reason)
    log.info("tokenizing %s in %s with %s", size(total), plural(len(units), "unit"), plural(count, "worker"))
    worker.prepare()
    surveys: dict[str, Survey] = {}

    def arguments(unit: Unit) -> tuple[Unit, Survey | None, bool]:
        return unit, surveys.get(unit.shards[0].source), engines.reason != DISAGREEMENT

    with Pool(worker, count, fork=can_fork(worker.config)) as pool, Progress("tokenizing", total) as progress:
        split = {unit.shards[0].source: unit for unit in units if unit.pieces > 1}
        calls = [Call(source, Worker.survey, partial(tuple, [unit])) for source, unit in split.items()]
        for call, survey in pool.run(calls, progress):
            if outcome.note(survey):
                surveys[call.name] = survey
        ready = [unit for unit in units if unit.pieces == 1 or unit.shards[0].source in surveys]
        ready.sort(key=lambda unit: -unit.size)  # the small ones fill the gaps at the end
        work = {Call(unit.name, Worker.make, partial(arguments, unit)): unit for unit in ready}
        for call, made in pool.run(work, progress):
            if outcome.note(made):
                outcome.made[work[call]] = made
                if made.engine != engines.active.name and engines.active is not engines.reference:
                    log.warning(
                        "%s of %s: it was redone with tokenizers, which the run stays with", DISAGREEMENT, call.name
                    )
                    engines.fall_back(DISAGREEMENT)
    return outcome
