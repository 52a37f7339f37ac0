"""`tokenize`: validate, make the missing parts, and publish a snapshot."""

from pipeline.checks import check
from pipeline.config import Config
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.listing import list_corpus
from pipeline.errors import ConfigError, redact
from pipeline.executors import choose_executor
from pipeline.jobs.job import run_job
from pipeline.store.output import Output
from pipeline.tokenizing.job import RunResult, TokenizeJob
from pipeline.tokenizing.plan import Planner
from pipeline.tokenizing.screen import Screen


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
    planner = Planner.of(config, output, screen)
    output.claim(forgiving=rebuild)

    def plan() -> TokenizeJob:
        found = planner.plan(first_listing, may_train=True)
        if found.refusal:
            raise found.refusal
        assert found.job is not None
        return found.job

    return run_job(output.storage, plan, executor)


def _refuse_secrets(paths: list[str]) -> None:
    if secret := [path for path in paths if redact(path) != path]:
        raise ConfigError(
            f"{secret[0]} carries a password or a signature, which a submission would store on disk.",
            "Use task.index and task.count in an sbatch script of your own, or credentials from the environment.",
        )
