"""`export`: Megatron's .bin and .idx files from published snapshots."""

from pipeline.checks import check, required
from pipeline.config import Config, PackConfig
from pipeline.packing.megatron import ExportFigures, ExportJob
from pipeline.selection.job import DerivedResult
from pipeline.stages.derive import derive, with_split
from pipeline.store.derived import DerivedFolder


def export(config: Config) -> DerivedResult:
    """Only `select.validation_fraction` splits an export: scripts give `pack.*` keys to every command."""
    check(config)
    folder = DerivedFolder(required(config.export.dir, "export.dir"), "export", ExportFigures)
    return derive(
        config, with_split(config.select, PackConfig()), lambda chosen: ExportJob(folder, chosen, config.export)
    )
