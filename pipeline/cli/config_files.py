"""Deal with YAML config files: the user's own, and the config groups that come with tokenmill.

Hydra expects an application to have one folder of configs. We have two, our `conf/` and the user's, and the user's file
need not mention ours. The functions here make the two work together, and check the user's file for the mistakes that
Hydra would report without naming the file or the key.
"""

import argparse
import json
import os
from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import yaml
from omegaconf import OmegaConf

from pipeline.config import CONF_DIR, Config
from pipeline.errors import ConfigError

# The folders in conf/, from which `GROUP=NAME` chooses a file. Each has the key that such a choice stands in for.
CONFIG_GROUPS = {"tokenizer": "tokenizer.preset", "corpus": "corpus.path", "executor": "executor.name"}


def locate_config_file(flags: list[str]) -> list[str]:
    """Rewrite Hydra's flags so that the user's file is the primary config, with our `conf/` searched after it.

    Left alone, Hydra would prefer our config.yaml to a user's file of that name, and would look for a relative
    `--config-path` inside our package.
    """
    parser = argparse.ArgumentParser(prog="tokenmill", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--cfg", "-c")  # If it were not declared, `-c` would be taken for the start of those above.
    given, other_flags = parser.parse_known_args(flags)

    folder = given.config_path or given.config_dir
    if folder is None and given.config_name is None:
        return flags
    name = given.config_name or "config"
    file = Path(folder or ".", name.removesuffix(".yaml") + ".yaml")
    if not file.is_file():
        if name == "config":  # Our config.yaml is meant, and the user's folder only adds to its groups.
            return flags
        raise ConfigError(
            f"There is no config file {file}.", "Check --config-dir and --config-name. It must end in .yaml."
        )
    _check_file(file)

    if not folder:
        folder, name = file.parent, file.name
    # Hydra searches `--config-path` and then `--config-dir`. The second is ours, unless the user has given both.
    second_folder = given.config_dir if given.config_path and given.config_dir else CONF_DIR
    other_flags += [
        f"--config-path={os.path.abspath(folder)}",
        f"--config-name={name}",
        f"--config-dir={second_folder}",
    ]
    if given.cfg:
        other_flags.append(f"--cfg={given.cfg}")
    return other_flags


def _check_file(file: Path) -> None:
    try:
        content = yaml.safe_load(file.read_text("utf-8"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8 text (byte {error.start}).", "Save it as UTF-8.") from None
    except yaml.YAMLError:
        return  # Hydra reports an error of syntax well, with its line.
    _check_shape(content, Config, file, key="")


def _check_shape(value: object, expected: Any, file: Path, key: str) -> None:
    """Refuse a list where the `expected` type has a section, and a single value where it has a list, at any depth."""
    if get_origin(expected) is UnionType:
        expected = get_args(expected)[0]  # the X of `X | None`

    if get_origin(expected) is list:
        is_interpolation = str(value).startswith("${")
        if not isinstance(value, list | None) and not is_interpolation:
            # `select.where` and the `where` of a mix's source are lists of conditions.
            example = "score>=3" if key.endswith("where") else "a, b"
            raise ConfigError(f"In {file}, {key} is not a list.", f"Put its values in brackets, as in `[{example}]`")
        return

    if not is_dataclass(expected) and get_origin(expected) is not dict:
        return
    if isinstance(value, list):
        raise ConfigError(f"In {file}, {key or 'the content'} is a list.", "Give each entry a name, as in `web: ...`")
    if isinstance(value, dict):
        types = get_type_hints(expected) if is_dataclass(expected) else dict.fromkeys(value, get_args(expected)[1])
        for name in value.keys() & types.keys():
            _check_shape(value[name], types[name], file, f"{key}.{name}".removeprefix("."))


def check_group_choice(group: str, choice: str) -> None:
    """Refuse a choice, such as `tokenizer=gpt2`, for which our `conf/` has no file."""
    known = sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))
    if choice in known or choice.startswith("glob("):  # `glob(*)` is Hydra's sweep over a whole group
        return
    hint = "" if group == "executor" else f" For your own, use {group}.path={choice}"
    raise ConfigError(f"There is no {group} named {choice}.", f"Choose one of: {', '.join(known)}.{hint}")


def group_choice_as_overrides(group: str, choices: list[str]) -> list[str] | None:
    """Return overrides of single keys that do what a choice from one of our groups does.

    There are several `choices` only in a sweep.

    This is needed beside a user's file. That file need not list our groups and, where it does, its own keys would
    outrank the choice on the command line. The result is None if Hydra has to make the choice: if it is a file of the
    user's, or a sweep over files that set several keys.
    """
    files = [CONF_DIR / group / f"{choice}.yaml" for choice in choices]
    if not all(file.is_file() for file in files):
        return None
    if group == "tokenizer":
        return [f"++tokenizer.preset={','.join(choices)}", "++tokenizer.path=null"]
    if len(files) > 1:
        return None
    values = OmegaConf.to_container(OmegaConf.load(files[0]))
    assert isinstance(values, dict)
    return [f"++{group}.{name!s}={json.dumps(value)}" for name, value in values.items()]
