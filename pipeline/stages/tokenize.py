"""The commands that start from a tokenizer and a corpus."""

import msgspec

from pipeline.config import Config
from pipeline.config.checks import check
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.listing.files import list_corpus
from pipeline.corpus.units import divide
from pipeline.errors import ConfigError
from pipeline.jobs.executors import choose_executor
from pipeline.jobs.runner import run_job
from pipeline.jobs.scan import Scanner
from pipeline.output.output import Output
from pipeline.output.snapshot import STATS, Snapshot
from pipeline.progress import log
from pipeline.rules import Validation
from pipeline.stages.results import PlanResult, TrainResult
from pipeline.storage.storage import write
from pipeline.tokenizer.export import export_tokenizer
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.changes import compare_sources
from pipeline.tokenizing.inventory import Digests
from pipeline.tokenizing.job import RunResult, TokenizeJob, read_published
from pipeline.tokenizing.plan import Planner
from pipeline.tokenizing.tokenizer import examine, load_tokenizer, require_valid
from pipeline.tokenizing.vocabulary import Vocabulary


def run(config: Config) -> RunResult:
    """Build, resume or refresh `output.dir`. The result has the statistics of its current snapshot."""
    result = tokenize(config)
    if result.snapshot is None:
        return result
    snapshot = Snapshot.open(Output(config.output.dir).storage, result.snapshot)
    return msgspec.structs.replace(result, stats=snapshot.read_json(STATS, dict))


def tokenize(config: Config) -> RunResult:
    check(config)
    output = Output(config.output.dir)
    scan = BlockedIdScan(Scanner.of(output.storage, config), Blocklist.read(config.corpus.blocklist))
    return tokenize_into(output, scan, config)


def tokenize_into(output: Output, scan: BlockedIdScan, config: Config) -> RunResult:
    rebuild = config.output.rebuild
    executor = choose_executor(config.executor, config.task, config.workers)
    # A mistyped path must leave no folder behind, and a second run must not list before it is turned away.
    first_listing = None if output.is_claimed(forgiving=rebuild) else list_corpus(config.corpus).require_shards()
    planner = Planner.of(config, output, scan)
    output.claim(forgiving=rebuild)

    def plan() -> TokenizeJob:
        found = planner.plan(first_listing, may_train=True)
        if found.refusal:
            raise found.refusal
        assert found.job is not None
        return found.job

    return run_job(output.storage, plan, executor)


def plan(config: Config) -> PlanResult:
    check(config)
    output = Output(config.output.dir)
    scanner = Scanner.of(output.storage, config).here()
    return plan_for(output, BlockedIdScan(scanner, Blocklist.read(config.corpus.blocklist)), config)


def plan_for(output: Output, scan: BlockedIdScan, config: Config) -> PlanResult:
    output.is_claimed(forgiving=config.output.rebuild)
    planner = Planner.of(config, output, scan)
    found = planner.plan(may_train=False)
    job = found.job
    units = job.tracker.units if job else divide(found.listing.shards, config.corpus)
    to_do = job.tracker.missing(job.tracker.unpublished) if job else units
    reason = None
    if found.refusal is None:
        reason = job.pending_commit().reason() if job else "the rows change"
    difference = compare_sources(found.previous, found.listing, job.digests if job else Digests(scan.scanner))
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


def train(config: Config) -> TrainResult:
    """Train into `output.dir/tokenizer`, unless the output has that vocabulary already."""
    check(config)
    skeleton = load_tokenizer(config, for_run=True)
    if not skeleton.awaits_vocabulary:
        raise ConfigError(
            "There is nothing to train.",
            "Choose a preset, or give a config without a vocabulary and tokenizer.vocabulary=train.",
        )
    require_valid(skeleton, config.validate)
    output = Output(config.output.dir)
    listing = list_corpus(config.corpus).require_shards()
    blocklist = Blocklist.read(config.corpus.blocklist)
    output.claim()
    with output.storage.exclusive(), output.storage.working():
        _, published = read_published(output, rebuild=False)
        vocabulary = Vocabulary(skeleton, config, output.storage, published)
        trained = vocabulary.stored() is None
        spec = vocabulary.valid(listing, blocklist).spec
        place = "tokenizer"
        if published is None:
            for name, content in export_tokenizer(spec).items():
                write(output.storage, f"tokenizer/{name}", content)
        elif published.manifest.tokenizer.training != vocabulary.settings:
            place = vocabulary.path
            log.warning("tokenizer/ stays that of the published rows until a run with output.rebuild=true")
    return TrainResult(tokenizer=f"{output.root}/{place}", entries=len(spec.vocab), trained=trained)


def validate(config: Config) -> Validation:
    """Report every finding. A faulty tokenizer does not raise: see `ok` on the result."""
    check(config)
    return examine(load_tokenizer(config, for_run=False), config.validate)
