"""The keys that say where the work is done. None of them changes a result."""

from dataclasses import dataclass
from functools import partial

from pipeline.config.commands import Group
from pipeline.config.key import Between, NoEffect, Section, key
from pipeline.errors import ConfigError

_SELECT_WITHOUT_DIR = NoEffect(
    lambda config: not config.select.dir, "without select.dir, in which the tasks meet", commands=["select"]
)
_WHEN_LOCAL = NoEffect(lambda config: config.executor.name == "local", "without executor=slurm or executor=ray")
_WITH_SLURM = NoEffect(lambda config: config.executor.name == "slurm", "with executor=slurm")
_WITH_RAY = NoEffect(lambda config: config.executor.name == "ray", "with executor=ray")

_cluster_key = partial(key, changes_result=False, no_effect=[_WHEN_LOCAL])
_slurm_key = partial(key, changes_result=False, no_effect=[_WHEN_LOCAL, _WITH_RAY])
_ray_key = partial(key, changes_result=False, no_effect=[_WHEN_LOCAL, _WITH_SLURM])


@dataclass(kw_only=True)
class ExecutorConfig(Section):
    """Where the work is done: on this machine, or on a [Slurm or Ray cluster](cluster.md)."""

    READ_BY = (Group.RUNS_TASKS,)
    NO_EFFECT = (_SELECT_WITHOUT_DIR,)

    name: str = key(
        "local",
        "Where the work is done: on this machine (`local`), or on a `slurm` or `ray` cluster. On the command line, "
        "choose it with `executor=NAME`.",
        overview="executor=NAME",
        changes_result=False,
    )
    address: str = _ray_key(
        "auto", "The address of the Ray cluster to join. `auto` finds a cluster that is running on this machine."
    )
    tasks: int = _slurm_key(
        16, "The largest number of jobs in the Slurm array. The work is divided among them.", limits=Between(1)
    )
    concurrency: int | None = _cluster_key(
        None,
        "The largest number of Slurm jobs or Ray tasks that may run at once.",
        default_text="no limit",
        limits=Between(1),
    )
    partition: str | None = _slurm_key(None, "The Slurm partition to submit to.", default_text="Slurm's")
    account: str | None = _slurm_key(None, "The Slurm account to charge.", default_text="Slurm's")
    time: str = _slurm_key("04:00:00", "The time limit of each Slurm job, written as for `sbatch`.")
    cpus: int | None = _slurm_key(
        None, "The number of CPUs for each Slurm job.", default_text="`workers`, or 4", limits=Between(1)
    )
    memory: str | None = _cluster_key(None, "The memory for each Slurm job or Ray task, such as `8G`.")
    sbatch: dict[str, str] = _slurm_key({}, "Further options for `sbatch`, as in `executor.sbatch.qos=low`.")
    log_dir: str | None = _slurm_key(
        None,
        "The folder for the Slurm jobs' logs, and for the description of their work. Every node must be able to "
        "reach it.",
        default_text="`slurm` in the output; with S3, `.tokenmill-slurm`",
    )
    wait: bool = _slurm_key(
        True,
        "Whether the command waits for its Slurm jobs. If false, it prints their job ids and exits.",
        read_by=[Group.CAN_DETACH],
    )


@dataclass(kw_only=True)
class TaskConfig(Section):
    """These keys are for a scheduler other than Slurm or Ray.

    Start the same command several times, and give each process one share of the work.
    """

    READ_BY = (Group.CAN_DETACH, "verify")
    NO_EFFECT = (_SELECT_WITHOUT_DIR,)

    index: int | None = key(
        None,
        "The number of the share that this process works on, counted from 0. A process that is given a share "
        "publishes nothing. When all shares are done, run the command once more without the `task` keys to publish.",
        changes_result=False,
    )
    count: int | None = key(
        None, "The number of shares into which the work is divided.", limits=Between(1), changes_result=False
    )

    def check(self) -> None:
        if self.index is None and self.count is None:
            return
        if self.index is None or self.count is None or not 0 <= self.index < self.count:
            raise ConfigError(
                f"task.index={self.index} with task.count={self.count} names no share of the work.",
                "Give both, and number the tasks from 0 to task.count - 1.",
            )
