"""`select`: what a pack or an export would take of each source, and what it would leave out."""

import tempfile
from dataclasses import replace
from functools import partial

import msgspec

from pipeline.checks import check
from pipeline.config import Config, ExecutorConfig, TaskConfig
from pipeline.selection.explain import SelectJob
from pipeline.selection.job import DerivedResult
from pipeline.stages.derive import derive
from pipeline.stages.results import SelectResult
from pipeline.stats.selection import SelectFigures
from pipeline.store.derived import DerivedFolder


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
