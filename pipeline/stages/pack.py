"""`pack`: fixed-length training sequences from a published snapshot."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.config import Config, PackConfig, check, required
from pipeline.errors import ConfigError
from pipeline.packing.dataset import write_packed
from pipeline.packing.target import Target
from pipeline.progress import log
from pipeline.stages.results import DerivedResult
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output


def pack(config: Config) -> DerivedResult:
    check(config)
    options, output = config.pack, Output(config.output.dir)
    target = Target(required(options.dir, "pack.dir"), "pack", output)
    manifest = output.manifest(config.snapshot)
    if options.drop_last and options.strategy != "concat":
        raise ConfigError(
            "pack.drop_last is for pack.strategy=concat.", "best_fit has no single short row; use pack.pad=true."
        )
    pad_id = _pad_id(options, manifest)
    settings = {key: value for key, value in asdict(options).items() if key != "dir"} | {"pad_id": pad_id}

    def write(folder: Path, fingerprint: str) -> dict[str, Any]:
        return write_packed(folder, fingerprint, output, manifest, options, pad_id)

    figures, up_to_date = target.ensure(manifest, settings, write)
    for name, split in figures["splits"].items():
        if not split["rows"]:
            log.warning("the %s split is empty", name)
    return DerivedResult(dir=str(options.dir), snapshot=manifest.snapshot, up_to_date=up_to_date, figures=figures)


def _pad_id(options: PackConfig, manifest: Manifest) -> int | None:
    if not options.pad:
        return None
    roles = manifest.tokenizer.role_ids
    id = options.pad_id if options.pad_id is not None else roles.get("pad", roles.get("eos"))
    if id is None or id >= manifest.tokenizer.size:
        problem = "The tokenizer has no pad or EOS token" if id is None else f"pack.pad_id={id} is not a token"
        raise ConfigError(f"{problem}.", f"Set pack.pad_id to an id below {manifest.tokenizer.size}.")
    return id
