"""The commands that start from a tokenizer and a corpus: `run`, `tokenize`, `plan` and `validate`.

Each checks its config, calls into `pipeline.build`, and returns a result for the command line to print. `purge` is
a run with more to drop, so it shares `tokenize_into` and `plan_for`.
"""

import msgspec

from pipeline.build.changes import compare_sources
from pipeline.build.digests import FileDigests
from pipeline.build.job import RunResult, TokenizeJob
from pipeline.build.metrics import monitored
from pipeline.build.part_search import PartSearch
from pipeline.build.pending_ledger import TakedownRequest
from pipeline.build.plan import Planner
from pipeline.build.tokenizer import learns_from_corpus, load_tokenizer, run_validation
from pipeline.commands.results import PlanResult
from pipeline.config import Config
from pipeline.config.checks import check
from pipeline.execution.executors import choose_executor
from pipeline.execution.runner import run_job
from pipeline.execution.scan import Scanner
from pipeline.output.output import Output
from pipeline.output.snapshot import STATS, Snapshot
from pipeline.read.listing.files import list_corpus
from pipeline.read.units import divide
from pipeline.validation import Validation


def run(config: Config) -> RunResult:
    """Build, resume or refresh `output.dir`. The result has the statistics of its current snapshot."""
    return monitored(config, lambda: _with_statistics(_tokenize(config), config))


def _with_statistics(result: RunResult, config: Config) -> RunResult:
    if result.snapshot is None:
        return result
    snapshot = Snapshot.open(Output(config.output.dir).storage, result.snapshot)
    return msgspec.structs.replace(result, stats=snapshot.read_json(STATS, dict))


def tokenize(config: Config) -> RunResult:
    """Do the same as `run`, but leave the statistics out of the result."""
    return monitored(config, lambda: _tokenize(config))


def _tokenize(config: Config) -> RunResult:
    check(config)
    output = Output(config.output.dir)
    search = PartSearch(Scanner.of(output.storage, config))
    return tokenize_into(output, search, TakedownRequest.of(config), config)


def tokenize_into(output: Output, search: PartSearch, request: TakedownRequest, config: Config) -> RunResult:
    """Mark the folder as an output if it is new, and run the tokenizing job on the configured executor.

    `request` says which documents must stay out of the output, and `search` looks for them in the rows that it has.
    """
    rebuild = config.output.rebuild
    executor = choose_executor(config.executor, config.task, config.workers)
    # For a new output, the corpus is listed first, so that a mistyped path leaves no folder behind. Otherwise it is
    # listed under the lock, so that a second run is turned away before it has spent minutes on that.
    listing = None
    if not output.is_claimed(allow_corrupt=rebuild):
        listing = list_corpus(config.corpus).require_shards()
    planner = Planner.of(config, output, search, request)
    output.claim(allow_corrupt=rebuild)

    def plan_job() -> TokenizeJob:
        planned = planner.plan(listing, may_train=True)
        if planned.refusal:
            raise planned.refusal
        assert planned.job is not None
        return planned.job

    return run_job(output.storage, plan_job, executor)


def plan(config: Config) -> PlanResult:
    """Say what `run` would do, and change nothing."""
    check(config)
    output = Output(config.output.dir)
    search = PartSearch(Scanner.of(output.storage, config).here())
    return plan_for(output, search, TakedownRequest.of(config), config)


def plan_for(output: Output, search: PartSearch, request: TakedownRequest, config: Config) -> PlanResult:
    """Plan a run, and describe the plan."""
    output.is_claimed(allow_corrupt=config.output.rebuild)  # Raises for a folder that holds something else.
    planner = Planner.of(config, output, search, request)
    planned = planner.plan(may_train=False)
    job = planned.job
    if job:
        units = job.tracker.units
        to_do = job.tracker.missing(job.tracker.unpublished)
        digests = job.digests
    else:  # A vocabulary must be trained first, or the run was refused early. All units then count as new.
        units = to_do = divide(planned.listing.shards, config.corpus)
        digests = FileDigests(search.scanner)
    reason = None
    if planned.refusal is None:
        reason = job.pending_commit().reason_to_publish() if job else "the rows change"
    difference = compare_sources(planned.previous, planned.listing, digests)
    passed_over = {why: len(paths) for why, paths in planned.listing.passed_over.items()}
    return PlanResult(
        output=output.root,
        snapshot=planned.head.current,
        changes=difference.counts(),
        added=difference.added,
        changed=difference.changed,
        removed=difference.removed,
        units_to_do=len(to_do),
        units_reused=len(units) - len(to_do),
        bytes_to_do=sum(unit.size for unit in to_do),
        trains=job is None and learns_from_corpus(planner.subject, config),
        passed_over=passed_over,
        refused=str(planned.refusal) if planned.refusal else None,
        publishes=reason is not None,
        reason=reason,
    )


def validate(config: Config) -> Validation:
    """Report every finding about the tokenizer. A faulty one does not raise: see `ok` on the result."""
    check(config)
    return run_validation(load_tokenizer(config, for_run=False), config.validate)
