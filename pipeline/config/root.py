"""`Config`, which every command takes: all the sections, and the few keys that belong to none."""

from dataclasses import dataclass, field

from pipeline.config.commands import COMMANDS, Group
from pipeline.config.key import Between, Section, key
from pipeline.config.sections.chat import ChatConfig
from pipeline.config.sections.compare import CompareConfig
from pipeline.config.sections.corpus import CorpusConfig
from pipeline.config.sections.executor import ExecutorConfig, TaskConfig
from pipeline.config.sections.export import ExportConfig
from pipeline.config.sections.gates import GatesConfig
from pipeline.config.sections.metrics import MetricsConfig
from pipeline.config.sections.mix import MixConfig
from pipeline.config.sections.output import BESIDE_MIX_SOURCES, GcConfig, OutputConfig, PurgeConfig
from pipeline.config.sections.pack import PackConfig
from pipeline.config.sections.select import SelectConfig
from pipeline.config.sections.show import ShowConfig
from pipeline.config.sections.tokenizer import EncodeConfig, TokenizerConfig, ValidateConfig
from pipeline.config.sections.train import TrainConfig
from pipeline.errors import ConfigError, redact


@dataclass(kw_only=True)
class Config(Section):
    """The settings of one command. Hydra uses this class as its schema."""

    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    validate: ValidateConfig = field(default_factory=ValidateConfig)
    corpus: CorpusConfig = field(default_factory=CorpusConfig)
    encode: EncodeConfig = field(default_factory=EncodeConfig)
    chat: ChatConfig = field(default_factory=ChatConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    gates: GatesConfig = field(default_factory=GatesConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    executor: ExecutorConfig = field(default_factory=ExecutorConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    gc: GcConfig = field(default_factory=GcConfig)
    purge: PurgeConfig = field(default_factory=PurgeConfig)
    show: ShowConfig = field(default_factory=ShowConfig)
    select: SelectConfig = field(default_factory=SelectConfig)
    mix: MixConfig = field(default_factory=MixConfig)
    pack: PackConfig = field(default_factory=PackConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)

    workers: int | None = key(
        None,
        "The number of worker processes on each machine. By default there is one for each CPU that the process may "
        "use, within the limits of its cgroup and of Slurm.",
        default_text="the usable CPUs",
        overview="workers=N",
        limits=Between(1),
        read_by=["rollback", Group.RUNS_TASKS, "compare"],
        changes_result=False,
        known_as=["num_proc", "num_workers", "jobs", "threads"],
    )
    snapshot: int | None = key(
        None,
        "The number of the snapshot to work on. A snapshot is one published version of a folder, and the first has "
        "the number 1. The number refers to a snapshot of `output.dir` or, if you give no `output.dir`, of "
        "`pack.dir`. For `select`, `pack` and `export`, it always refers to the output that they read.",
        default_text="the current one",
        limits=Between(1),
        read_by=[Group.READS_SNAPSHOT],
        no_effect=[BESIDE_MIX_SOURCES],
    )
    format: str = key(
        "text",
        "How the result is printed. With `json`, the result or the error is one JSON value, for a program to read.",
        overview="format=json",
        choices=["text", "json"],
        read_by=list(COMMANDS),
        changes_result=False,
    )

    def check(self) -> None:
        if self.task.index is not None and self.executor.name != "local":
            raise ConfigError(
                f"task.index is for running under a scheduler of your own, not with executor={self.executor.name}.",
                "Drop one of the two.",
            )
        if self.executor.name == "slurm":
            self._refuse_secrets_in_urls()

    def _refuse_secrets_in_urls(self) -> None:
        """A Slurm submission saves the job, with its URLs, in a folder that others may be able to read."""
        domain_lists = CorpusConfig(path=self.select.blocked_domains).paths()
        locations = [*self.corpus.paths(), self.corpus.blocklist, *self.select.benchmarks, *domain_lists]
        for location in map(str, locations):
            if redact(location) != location:
                raise ConfigError(
                    f"{location} carries a password or a signature, which a submission would store on disk.",
                    "Use task.index and task.count in an sbatch script of your own, or credentials from the "
                    "environment.",
                )
