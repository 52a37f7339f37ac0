"""What `select`, `pack` and `export` do alike: open the sources, and run a job into a folder."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from pipeline.config import Config, PackConfig, SelectConfig
from pipeline.errors import ConfigError
from pipeline.executors import choose_executor
from pipeline.jobs.job import run_job
from pipeline.selection.job import DerivedJob, DerivedResult
from pipeline.selection.select import Selection
from pipeline.selection.sources import open_sources

T = TypeVar("T")


def derive(config: Config, options: SelectConfig, make_job: Callable[[Selection], DerivedJob[Any]]) -> DerivedResult:
    executor = choose_executor(config.executor, config.task, config.workers)
    job = make_job(Selection(open_sources(config.mix, config.output.dir, config.snapshot), options, config.mix))
    job.warn_of_leaks()
    return run_job(job.storage, job.reread, executor)


def with_split(select: SelectConfig, pack: PackConfig) -> SelectConfig:
    """The split has its keys in both sections."""

    def either(key: str, chosen: T | None, other: T) -> T:
        if chosen is not None and other and chosen != other:
            raise ConfigError(f"select.{key}={chosen} and pack.{key}={other} disagree.", f"Keep select.{key}.")
        return other if chosen is None else chosen

    return replace(
        select,
        validation_fraction=float(either("validation_fraction", select.validation_fraction, pack.validation_fraction)),
        split_seed=either("split_seed", select.split_seed, pack.split_seed),
    )
