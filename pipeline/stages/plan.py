"""`plan`: say what a run would do. Writes nothing."""

from pipeline.checks import check
from pipeline.config import Config
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.listing import list_corpus
from pipeline.corpus.units import divide
from pipeline.errors import RefusedError
from pipeline.stages.results import PlanResult
from pipeline.store.output import Output
from pipeline.tokenizing.changes import compare_sources, log_listing, refuse_losses
from pipeline.tokenizing.digests import Digests
from pipeline.tokenizing.job import TokenizeJob, read_published
from pipeline.tokenizing.screen import Screen
from pipeline.tokenizing.tokenizer import ValidTokenizer, load_tokenizer, require_valid
from pipeline.tokenizing.vocabulary import Vocabulary


def plan(config: Config) -> PlanResult:
    check(config)
    output = Output(config.output.dir)
    return plan_for(output, Screen(output.storage, Blocklist.read(config.corpus.blocklist)), config)


def plan_for(output: Output, screen: Screen, config: Config) -> PlanResult:
    output.is_claimed(forgiving=config.output.rebuild)
    subject = load_tokenizer(config, for_run=True)
    validation = require_valid(subject, config.validate)
    (head, previous), listing = read_published(output, rebuild=config.output.rebuild), list_corpus(config.corpus)
    log_listing(listing, config.corpus)
    vocabulary = Vocabulary(subject, config, output.storage, previous) if subject.awaits_vocabulary else None
    trains = vocabulary is not None and vocabulary.stored() is None
    to_do = units = divide(listing.shards, config.corpus)
    job, refused = None, None
    reason: str | None = "the rows change"
    try:
        if vocabulary and trains:
            vocabulary.refuse_retraining()
        else:
            tokenizer = (
                vocabulary.valid(listing, screen.blocklist) if vocabulary else ValidTokenizer(subject.spec, validation)
            )
            tokenizer.log()
            job = TokenizeJob(config, output, head, previous, tokenizer, listing, screen)
            to_do, reason = job.phase.missing(job.phase.tasks()), job.pending_commit().reason()
            job.refuse_other_rows()
        refuse_losses(previous, listing, config.corpus.max_removed_fraction)
    except RefusedError as error:
        refused, reason = str(error), None
    difference = compare_sources(previous, listing, job.digests if job else Digests(output.storage))
    return PlanResult(
        output=output.root,
        snapshot=head.current,
        changes=difference.counts(),
        added=difference.added,
        changed=difference.changed,
        removed=difference.removed,
        units_to_do=len(to_do),
        units_reused=len(units) - len(to_do),
        bytes_to_do=sum(unit.size for unit in to_do),
        trains=trains,
        passed_over={why: len(paths) for why, paths in listing.passed_over.items()},
        refused=refused,
        publishes=reason is not None,
        reason=reason,
    )
