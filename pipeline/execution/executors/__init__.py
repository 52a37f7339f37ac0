"""The executors, which decide where a job's tasks run. All give the same result.

    local.py    on this machine: either all tasks, or one share of them under another scheduler
    slurm.py    in Slurm job arrays; `queue.py` has the calls to Slurm's commands
    ray.py      on a running Ray cluster

To add one, subclass `Local`, override its `run`, and give the class an entry in `EXECUTORS`.
"""

from collections.abc import Callable

from pipeline.config import ExecutorConfig, TaskConfig
from pipeline.config.checks import check_choice
from pipeline.execution.executors.local import Local, Share
from pipeline.execution.executors.ray import Ray
from pipeline.execution.executors.slurm import Slurm
from pipeline.execution.runner import Executor

EXECUTORS: dict[str, Callable[[ExecutorConfig, int | None], Executor]] = {"local": Local, "slurm": Slurm, "ray": Ray}


def choose_executor(options: ExecutorConfig, task: TaskConfig, workers: int | None) -> Executor:
    check_choice("executor.name", options.name, tuple(EXECUTORS))
    if task.index is not None and task.count is not None:
        return Share(options, workers, task.index, task.count)
    return EXECUTORS[options.name](options, workers)
