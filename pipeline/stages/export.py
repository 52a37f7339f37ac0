"""`export`: Megatron's .bin and .idx files from a published snapshot."""

from pathlib import Path
from typing import Any

from pipeline.config import Config, check, required
from pipeline.errors import ConfigError
from pipeline.packing.megatron import write_megatron
from pipeline.packing.target import Target
from pipeline.stages.results import DerivedResult
from pipeline.store.output import Output


def export(config: Config) -> DerivedResult:
    check(config)
    options, output = config.export, Output(config.output.dir)
    if not options.name or "/" in options.name or options.name.startswith("."):
        raise ConfigError(f"export.name={options.name} is not a file name.", "Give a plain name, such as corpus.")
    target = Target(required(options.dir, "export.dir"), "export", output)
    manifest = output.manifest(config.snapshot)

    def write(folder: Path, fingerprint: str) -> dict[str, Any]:
        return write_megatron(folder, options.name, output, manifest)

    figures, up_to_date = target.ensure(manifest, {"name": options.name}, write)
    return DerivedResult(dir=str(options.dir), snapshot=manifest.snapshot, up_to_date=up_to_date, figures=figures)
