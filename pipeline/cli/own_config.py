"""Make a user's own config file work with Hydra's flags as people type them."""

import argparse
import json
import os
from pathlib import Path

from omegaconf import OmegaConf

from pipeline.config import CONF_DIR
from pipeline.errors import ConfigError


def locate(flags: list[str]) -> list[str]:
    """Hydra would prefer our config.yaml to the user's, and read a relative `--config-path` from our package."""
    parser = argparse.ArgumentParser(prog="tokenmill", add_help=False, allow_abbrev=False)
    for long, short in (("--config-dir", "-cd"), ("--config-path", "-cp"), ("--config-name", "-cn")):
        parser.add_argument(long, short)
    parser.add_argument("-c", "--cfg")  # or it would be taken for the start of another
    given, rest = parser.parse_known_args(flags)
    folder, name = given.config_path or given.config_dir, given.config_name or "config"
    if folder is None and given.config_name is None:
        return flags
    file = Path(folder or ".", name.removesuffix(".yaml") + ".yaml")
    if not file.is_file():
        if name == "config":  # ours, with the user's groups
            return flags
        raise ConfigError(
            f"There is no config file {file}.", "Check --config-dir and --config-name. It must end in .yaml."
        )
    others = given.config_dir if given.config_path and given.config_dir else CONF_DIR
    root, name = (folder, name) if folder else (file.parent, file.name)
    found = [f"--config-path={os.path.abspath(root)}", f"--config-name={name}", f"--config-dir={others}"]
    return [*rest, *found, *([f"--cfg={given.cfg}"] if given.cfg else [])]


def as_keys(group: str, choice: str) -> list[str] | None:
    """One of our choices as plain overrides, or None if it is not ours.

    A user's file need not list our groups, and where it does, its own keys would outrank them.
    """
    files = [CONF_DIR / group / f"{name}.yaml" for name in choice.split(",")]
    if not all(file.is_file() for file in files):
        return None
    if group == "tokenizer":
        return [f"++tokenizer.preset={choice}", "++tokenizer.path=null"]
    values = OmegaConf.to_container(OmegaConf.load(files[0]))
    assert isinstance(values, dict)
    return [f"++{group}.{key!s}={json.dumps(value)}" for key, value in values.items()] if len(files) == 1 else None
