"""`export`: Megatron's .bin and .idx files from published snapshots."""

from pipeline.checks import check, required
from pipeline.config import Config
from pipeline.packing.megatron import ExportFigures, ExportJob
from pipeline.selection.job import DerivedResult
from pipeline.stages.derive import derive
from pipeline.store.derived import DerivedFolder


def export(config: Config) -> DerivedResult:
    check(config)
    folder = DerivedFolder(required(config.export.dir, "export.dir"), "export", ExportFigures)
    return derive(config, lambda chosen: ExportJob(folder, chosen, config.export))
