"""`plan`: say what a run would do. Writes nothing."""

from pipeline.checks import check
from pipeline.config import Config
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.units import divide
from pipeline.stages.results import PlanResult
from pipeline.store.output import Output
from pipeline.tokenizing.changes import compare_sources
from pipeline.tokenizing.digests import Digests
from pipeline.tokenizing.plan import Planner
from pipeline.tokenizing.screen import Screen


def plan(config: Config) -> PlanResult:
    check(config)
    output = Output(config.output.dir)
    return plan_for(output, Screen(output.storage, Blocklist.read(config.corpus.blocklist)), config)


def plan_for(output: Output, screen: Screen, config: Config) -> PlanResult:
    output.is_claimed(forgiving=config.output.rebuild)
    planner = Planner.of(config, output, screen)
    found = planner.plan(may_train=False)
    job = found.job
    units = divide(found.listing.shards, config.corpus)
    to_do = job.phase.missing(job.phase.tasks()) if job else units
    reason = None
    if found.refusal is None:
        reason = job.pending_commit().reason() if job else "the rows change"
    difference = compare_sources(found.previous, found.listing, job.digests if job else Digests(output.storage))
    return PlanResult(
        output=output.root,
        snapshot=found.head.current,
        changes=difference.counts(),
        added=difference.added,
        changed=difference.changed,
        removed=difference.removed,
        units_to_do=len(to_do),
        units_reused=len(units) - len(to_do),
        bytes_to_do=sum(unit.size for unit in to_do),
        trains=job is None and planner.subject.awaits_vocabulary,
        passed_over={why: len(paths) for why, paths in found.listing.passed_over.items()},
        refused=str(found.refusal) if found.refusal else None,
        publishes=reason is not None,
        reason=reason,
    )
