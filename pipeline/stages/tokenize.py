"""`tokenize`: validate, make the missing parts, and publish a snapshot."""

from dataclasses import replace

from pipeline.checks import check
from pipeline.config import Config
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.listing import list_corpus
from pipeline.errors import ConfigError, redact
from pipeline.executors import choose_executor
from pipeline.jobs.job import run_job
from pipeline.progress import log
from pipeline.store.output import Output
from pipeline.tokenizer.selection import check_forced_engine, preload
from pipeline.tokenizing.changes import log_listing, refuse_losses
from pipeline.tokenizing.job import RunResult, TokenizeJob, read_published
from pipeline.tokenizing.screen import Screen
from pipeline.tokenizing.tokenizer import ValidTokenizer, load_tokenizer, require_valid
from pipeline.tokenizing.vocabulary import Vocabulary


def tokenize(config: Config) -> RunResult:
    check(config)
    output = Output(config.output.dir)
    return tokenize_into(output, Screen(output.storage, Blocklist.read(config.corpus.blocklist)), config)


def tokenize_into(output: Output, screen: Screen, config: Config) -> RunResult:
    rebuild = config.output.rebuild
    executor = choose_executor(config.executor, config.task, config.workers)
    if config.executor.name != "local":
        _refuse_secrets([*config.corpus.paths(), config.corpus.blocklist or ""])
    # A mistyped path must leave no folder behind, and a second run must not list before it is turned away.
    first_listing = None if output.is_claimed(forgiving=rebuild) else list_corpus(config.corpus).require_shards()
    subject = load_tokenizer(config, for_run=True)
    preload(subject.spec, replace(config.encode, special_tokens="match") if subject.chat else config.encode)
    validation = require_valid(subject, config.validate)
    check_forced_engine(subject.spec, config.encode)
    output.claim(forgiving=rebuild)

    def plan() -> TokenizeJob:
        (head, previous), listing = read_published(output, rebuild=rebuild), first_listing or list_corpus(config.corpus)
        log_listing(listing, config.corpus)
        refuse_losses(previous, listing, config.corpus.max_removed_fraction)
        tokenizer = ValidTokenizer(subject.spec, validation)
        if subject.awaits_vocabulary:
            tokenizer = Vocabulary(subject, config, output.storage, previous).valid(listing, screen.blocklist)
        tokenizer.log()
        if config.encode.eos is False and config.encode.special_tokens == "text" and not subject.chat:
            log.warning("with encode.eos=false, no token marks the end of a document")
        job = TokenizeJob(config, output, head, previous, tokenizer, listing, screen)
        job.refuse_other_rows()
        return job

    return run_job(output.storage, plan, executor)


def _refuse_secrets(paths: list[str]) -> None:
    if secret := [path for path in paths if redact(path) != path]:
        raise ConfigError(
            f"{secret[0]} carries a password or a signature, which a submission would store on disk.",
            "Use task.index and task.count in an sbatch script of your own, or credentials from the environment.",
        )
