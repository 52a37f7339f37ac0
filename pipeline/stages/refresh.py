"""Make the units that are missing, then publish. A first run, a resume and a refresh are all this."""

from pipeline.corpus.listing import list_corpus
from pipeline.corpus.units import Unit, share
from pipeline.errors import SourceChangedError
from pipeline.executors.local import make_units
from pipeline.progress import log
from pipeline.stages.build import Build
from pipeline.stages.commit import BadReceiptsError, commit
from pipeline.stages.results import RunResult

_ROUNDS = 3


def refresh(build: Build, made: int = 0) -> RunResult:
    """Plan again, a few times, if a file changes under the run. `made` counts units of earlier tasks."""
    rounds = _ROUNDS
    while True:
        rounds -= 1
        try:
            inventory = build.inventory()
            published = inventory.published(build.units)
            ids = published | inventory.finished([unit for unit in build.units if unit not in published])
            outcome = make_units(build.worker, [unit for unit in build.units if unit not in ids])
            made += len(outcome.made)
            outcome.raise_failures()
            for unit, result in outcome.made.items():
                ids[unit] = result.id
                for shard, identity in zip(unit.shards, result.identities, strict=True):
                    build.baseline.digests.record(shard, identity)
            if outcome.changed:
                raise outcome.changed[0]
            return commit(
                build, [ids[unit] for unit in build.units], made=made, all_published=len(published) == len(ids)
            )
        except (SourceChangedError, BadReceiptsError) as error:
            if not rounds:
                raise
            log.warning("%s Planning again.", error.message)
            build.relist(list_corpus(build.config.corpus))


def make_share(build: Build, units: list[Unit]) -> RunResult:
    """Make these units where no other task has, and publish nothing."""
    done = build.inventory().finished(units)
    outcome = make_units(build.worker, [unit for unit in units if unit not in done])
    for error in outcome.changed:
        log.warning("%s It is left to the run that publishes.", error.message)
    outcome.raise_failures()
    return RunResult(status="share_done", output=build.output.root, made=len(outcome.made), reused=len(done))


def own_share(build: Build, index: int, count: int) -> list[Unit]:
    """Shares are cut from what the published snapshot lacks, which tasks agree on whenever they start."""
    published = build.inventory().published(build.units)
    return share([unit for unit in build.units if unit not in published], count)[index]
