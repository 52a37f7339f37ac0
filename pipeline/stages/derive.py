"""The commands that choose among the documents of outputs, and write a folder of their own."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from pipeline.checks import check, required
from pipeline.config import Config, ExecutorConfig, TaskConfig
from pipeline.jobs.executors import choose_executor
from pipeline.jobs.runner import run_job
from pipeline.output.derived import DerivedFolder
from pipeline.packing.megatron import ExportFigures, ExportJob
from pipeline.packing.pack import PackFigures, PackJob
from pipeline.selection.job import DerivedJob, DerivedResult
from pipeline.selection.removed import SelectJob
from pipeline.selection.select import SelectionSpec
from pipeline.selection.sources import open_sources
from pipeline.stages.results import SelectResult
from pipeline.stats.model import SelectFigures


def select(config: Config) -> SelectResult:
    """Without `select.dir` it only counts, on this machine and in a temporary folder."""
    check(config)
    if config.select.dir:
        result = _run(config, config.select.dir)
    else:
        with tempfile.TemporaryDirectory(prefix="tokenmill-select-") as folder:
            result = _run(replace(config, executor=ExecutorConfig(), task=TaskConfig()), folder)
    return SelectResult(
        dir=result.dir if config.select.dir else None,
        status=result.status if config.select.dir else "counted",
        made=result.made,
        submission=result.submission,
        **msgspec.structs.asdict(msgspec.convert(result.figures, SelectFigures)),
    )


def _run(config: Config, location: str) -> DerivedResult:
    make_job = partial(SelectJob, DerivedFolder(location, "select", SelectFigures), explains=bool(config.select.dir))
    return derive(config, make_job)


def pack(config: Config) -> DerivedResult:
    check(config)
    folder = DerivedFolder(required(config.pack.dir, "pack.dir"), "pack", PackFigures)
    return derive(config, lambda chosen: PackJob(folder, chosen, config.pack))


def export(config: Config) -> DerivedResult:
    check(config)
    folder = DerivedFolder(required(config.export.dir, "export.dir"), "export", ExportFigures)
    return derive(config, lambda chosen: ExportJob(folder, chosen, config.export))


def derive(config: Config, make_job: Callable[[SelectionSpec], DerivedJob[Any]]) -> DerivedResult:
    executor = choose_executor(config.executor, config.task, config.workers)
    job = make_job(
        SelectionSpec(open_sources(config.mix, config.output.dir, config.snapshot), config.select, config.mix)
    )
    job.warn_of_leaks()
    return run_job(job.storage, job.reread, executor)
