"""What `select`, `pack` and `export` do alike: open the sources, and run a job into a folder."""

from collections.abc import Callable
from typing import Any

from pipeline.config import Config
from pipeline.executors import choose_executor
from pipeline.jobs.job import run_job
from pipeline.selection.job import DerivedJob, DerivedResult
from pipeline.selection.select import Selection
from pipeline.selection.sources import open_sources


def derive(config: Config, make_job: Callable[[Selection], DerivedJob[Any]]) -> DerivedResult:
    executor = choose_executor(config.executor, config.task, config.workers)
    job = make_job(Selection(open_sources(config.mix, config.output.dir, config.snapshot), config.select, config.mix))
    job.warn_of_leaks()
    return run_job(job.storage, job.reread, executor)
