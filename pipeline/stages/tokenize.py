"""`tokenize`: validate, make the missing parts, and publish a snapshot."""

from contextlib import nullcontext

from pipeline.config import Config, check
from pipeline.corpus.listing import list_corpus
from pipeline.executors.slurm import refuse_if_queued
from pipeline.stages import submit
from pipeline.stages.build import Baseline, Build, log_listing
from pipeline.stages.refresh import make_share, own_share, refresh
from pipeline.stages.results import RunResult
from pipeline.stages.validate import load_tokenizer, require_valid
from pipeline.store.output import Output
from pipeline.tokenizer.selection import check_forced_engine


def tokenize(config: Config) -> RunResult:
    check(config)
    output, task = Output(config.output.dir), config.task
    if config.executor.name == "slurm":
        submit.check_submittable(config)
    # A mistyped path must leave no folder behind, and a second run must not list before it is turned away.
    listing = None if output.is_claimed() else list_corpus(config.corpus).require_shards()
    subject = load_tokenizer(config, for_run=True)
    validation = require_valid(subject)
    check_forced_engine(subject.spec, config.encode)
    output.claim()
    with output.storage.exclusive() if task.index is None else nullcontext(), output.storage.working():
        if task.index is None:
            refuse_if_queued(output)
        baseline, listing = Baseline(output, config), listing or list_corpus(config.corpus)
        log_listing(listing)
        baseline.refuse_losses(listing)
        build = Build(baseline, baseline.complete(subject, validation, listing), listing)
        build.refuse_other_recipe()
        if task.index is not None and task.count is not None:
            return make_share(build, own_share(build, task.index, task.count))
        if config.executor.name == "local":
            return refresh(build)
        result, units = submit.submit(build)
    if result.submission is not None and config.executor.wait:
        return submit.wait(build, result.submission, units)
    return result
