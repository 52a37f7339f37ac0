"""`pack`: training sequences from published snapshots."""

from pipeline.checks import check, required
from pipeline.config import Config
from pipeline.packing.pack import PackFigures, PackJob
from pipeline.selection.job import DerivedResult
from pipeline.stages.derive import derive
from pipeline.store.derived import DerivedFolder


def pack(config: Config) -> DerivedResult:
    check(config)
    folder = DerivedFolder(required(config.pack.dir, "pack.dir"), "pack", PackFigures)
    return derive(config, lambda chosen: PackJob(folder, chosen, config.pack))
