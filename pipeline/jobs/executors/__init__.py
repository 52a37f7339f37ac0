"""Where a job's tasks are made. To add an executor, write its class and give it a row here."""

from collections.abc import Callable

from pipeline.checks import check_choice
from pipeline.config import ExecutorConfig, TaskConfig
from pipeline.jobs.executors.local import Local, Share
from pipeline.jobs.executors.ray import Ray
from pipeline.jobs.executors.slurm import Slurm
from pipeline.jobs.runner import Executor

EXECUTORS: dict[str, Callable[[ExecutorConfig, int | None], Executor]] = {"local": Local, "slurm": Slurm, "ray": Ray}


def choose_executor(options: ExecutorConfig, task: TaskConfig, workers: int | None) -> Executor:
    check_choice("executor.name", options.name, tuple(EXECUTORS))
    if task.index is not None and task.count is not None:
        return Share(options, workers, task.index, task.count)
    return EXECUTORS[options.name](options, workers)
