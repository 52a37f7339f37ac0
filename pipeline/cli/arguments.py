"""Turn what a person types into what Hydra's grammar wants, so that no value needs inner quotes."""

import argparse
import difflib
import json
import os
import re
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from pipeline.cli.commands import COMMANDS
from pipeline.cli.keys import DEFAULTS, unknown_key
from pipeline.config import CONF_DIR, Config, MixSource, MixStage, flatten, text_keys
from pipeline.config.checks import check_framing_choice
from pipeline.errors import ConfigError

_GROUPS = ("tokenizer", "corpus", "executor")
_FLAGS_WITH_VALUE = (
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-dir",
    "-cd",
    "--config-name",
    "-cn",
    "--config-path",
    "-cp",
)
_OVERRIDE = re.compile(r"(\+{0,2})([\w.@/-]+)=(.*)", re.DOTALL)
_PATH_LISTS = ("corpus.path", "corpus.text_field", "compare.dirs")


@dataclass
class Arguments:
    command: str = "run"
    flags: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    multirun: bool = False
    keys: list[str] = field(default_factory=list)


def parse_arguments(words: list[str]) -> Arguments:
    parsed = Arguments(multirun=bool({"-m", "--multirun"} & set(words)))
    own_configs = any(word.startswith(("--config-", "-cd", "-cn", "-cp", "hydra.searchpath")) for word in words)
    plain = []
    keys = []
    rest = iter(words)
    for word in rest:
        if word.startswith("--") and (key := word[2:].partition("=")[0]) in (*DEFAULTS, *_GROUPS):
            raise ConfigError(f"There is no flag --{key}.", f"Write it as {key}=VALUE.")
        if word == "--dry-run":
            raise ConfigError(
                "There is no flag --dry-run.", "Write purge.dry_run=true or gc.dry_run=true, or use `plan`."
            )
        if word.startswith("-"):
            takes_value = word in _FLAGS_WITH_VALUE or (word in ("--info", "-i") and "defaults" in "".join(words))
            parsed.flags += [word, next(rest, "")] if takes_value else [word]
        elif match := _OVERRIDE.fullmatch(word):
            keys.append(match[2])
            if own_configs and match[2] in _GROUPS and (chosen := as_keys(match[2], match[3])):
                parsed.overrides[:0] = chosen  # first, so that single keys outrank them
            else:
                parsed.overrides.append(_override(*match.groups(), sweeps=parsed.multirun, own_configs=own_configs))
        else:
            plain.append(word)
    for section in ("mix.sources", "mix.stages"):
        if names := dict.fromkeys(key.split(".")[2] for key in keys if key.startswith(f"{section}.")):
            # OmegaConf gives a new entry its type in a merge, and not in an assignment.
            parsed.overrides.insert(0, f"++{section}={{{','.join(f'{name}:{{}}' for name in names)}}}")
    parsed.flags = locate(parsed.flags)
    parsed.keys = [f"{key}=" if key in _GROUPS else key for key in keys if "." in key or key in (*DEFAULTS, *_GROUPS)]
    parsed.keys = [key for key in parsed.keys if not key.startswith("hydra")]
    for key in dict.fromkeys(keys):
        is_list = key in (*_PATH_LISTS, "corpus.blocklist") or isinstance(DEFAULTS.get(key), list)
        if is_list and len({word for word in words if word.lstrip("+").startswith(f"{key}=")}) > 1:
            remedy = "Join the files." if key == "corpus.blocklist" else f"For several, write {key}=[a,b]."
            raise ConfigError(f"{key} is given twice, and only the last would count.", remedy)
    if plain:
        parsed.command = _command(plain.pop(0))
    if plain and parsed.command != "compare":
        raise ConfigError(
            f"{plain[0]} is not of the form key=value.", "Quote a value that has spaces. See `tokenmill --help`."
        )
    if plain:
        parsed.overrides.append(f"compare.dirs=[{','.join(map(_quoted, plain))}]")
    return parsed


def _command(word: str) -> str:
    if word not in COMMANDS:
        guess = "".join(
            f"Did you mean {name}? " for name in difflib.get_close_matches(word, COMMANDS, n=1, cutoff=0.65)
        )
        raise ConfigError(f"There is no command {word}.", f"{guess}See `tokenmill --help`.")
    return word


def _override(prefix: str, key: str, value: str, *, sweeps: bool, own_configs: bool) -> str:
    if key.startswith(("executor.sbatch.", "corpus.mask_with.")):
        return f"++{key}={_quoted(value, literal=key.startswith('corpus'))}"
    if key.startswith("select.thresholds."):
        return f"++{key}={value}"
    if stage := re.fullmatch(r"mix\.stages\.[^.]+\.([^.]*).*", key):
        if stage[1] not in flatten(MixStage()):
            raise ConfigError(f"There is no key {key}.", f"A stage has the keys {', '.join(flatten(MixStage()))}.")
        return f"++{key}={value}"
    if key.startswith("chat.variables."):
        is_typed = re.fullmatch(r"true|false|null|-?[0-9.]+|[\[{'\"].*", value, re.IGNORECASE)
        return f"++{key}={value if is_typed else _quoted(value)}"
    if source := re.fullmatch(r"mix\.sources\.[^.]+\.(.*)", key):
        if source[1] not in flatten(MixSource()):
            raise ConfigError(f"There is no key {key}.", f"A source has the keys {', '.join(flatten(MixSource()))}.")
        likes = {"dir": "output.dir", "include": "corpus.include", "where": "select.where", "quality": "select.quality"}
        like = likes.get(source[1], "workers")
        return f"++{key}={_value(like, value, sweeps=sweeps)}"
    if key in _GROUPS and not own_configs:
        _check_choices(key, value.split(",") if sweeps else [value])
    elif key not in DEFAULTS:
        is_hydras = key.startswith(("hydra.", "hydra/")) or (own_configs and "." not in key)
        if not is_hydras:
            raise unknown_key(key)
    else:
        value = _value(key, value, sweeps=sweeps)
    if own_configs and key in DEFAULTS:
        prefix = "++"  # a user's config need not have the key
    return f"{prefix}{key}={value}"


def _check_choices(group: str, names: list[str]) -> None:
    choices = sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))
    for name in names:
        if name not in choices and not name.startswith("glob("):
            path = "" if group == "executor" else f" For your own, use {group}.path={name}"
            raise ConfigError(f"There is no {group} named {name}.", f"Choose one of: {', '.join(choices)}.{path}")


def _value(key: str, value: str, *, sweeps: bool) -> str:
    # A path that exists, or what is sought in a corpus, is never a list, a sweep or an interpolation.
    literal = key.startswith("show.") or os.path.lexists(value)
    if value == "null" or re.fullmatch(r"'.*'|\".*\"", value, re.DOTALL):
        return value
    is_list = isinstance(DEFAULTS[key], list)
    if (is_list or key in _PATH_LISTS) and value.startswith("[") and value.endswith("]") and not literal:
        return _list(value[1:-1])
    if is_list:
        return f"[{_quoted(value)}]" if literal else _list(value)
    if key in ("encode.bos", "encode.eos") and not re.fullmatch(r"[\w,]*|\$\{.*\}", value):
        check_framing_choice(key, value)
    if key not in text_keys():
        return value
    if sweeps and not literal and not re.search(r"\$\{[^}]*,", value):
        return ",".join(map(_quoted, value.split(",")))
    return _quoted(value, literal=literal)


def _list(items: str) -> str:
    found = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*(?:,|$)""", items)
    return f"[{','.join(_quoted(single or double or bare.strip()) for single, double, bare in found)}]"


def _quoted(text: str, *, literal: bool = False) -> str:
    if literal or os.path.lexists(text):
        text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(text, Quote.single).with_quotes()


def locate(flags: list[str]) -> list[str]:
    """Hydra would prefer our config.yaml to the user's, and read a relative `--config-path` from our package."""
    parser = argparse.ArgumentParser(prog="tokenmill", add_help=False, allow_abbrev=False)
    for long, short in (("--config-dir", "-cd"), ("--config-path", "-cp"), ("--config-name", "-cn")):
        parser.add_argument(long, short)
    parser.add_argument("-c", "--cfg")  # or it would be taken for the start of another
    given, rest = parser.parse_known_args(flags)
    folder = given.config_path or given.config_dir
    name = given.config_name or "config"
    if folder is None and given.config_name is None:
        return flags
    file = Path(folder or ".", name.removesuffix(".yaml") + ".yaml")
    if not file.is_file():
        if name == "config":  # ours, with the user's groups
            return flags
        raise ConfigError(
            f"There is no config file {file}.", "Check --config-dir and --config-name. It must end in .yaml."
        )
    _check_file(file)
    others = given.config_dir if given.config_path and given.config_dir else CONF_DIR
    root, name = (folder, name) if folder else (file.parent, file.name)
    found = [f"--config-path={os.path.abspath(root)}", f"--config-name={name}", f"--config-dir={others}"]
    return [*rest, *found, *([f"--cfg={given.cfg}"] if given.cfg else [])]


def _check_file(file: Path) -> None:
    """Hydra's own errors for these name neither the file nor the key."""
    try:
        content = yaml.safe_load(file.read_text("utf-8"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8 text (byte {error.start}).", "Save it as UTF-8.") from None
    except yaml.YAMLError:
        return
    _check_shape(content, Config, file, "")


def _check_shape(value: object, kind: Any, file: Path, key: str) -> None:
    """Whether there are lists and sections where the `kind` has them."""
    if get_origin(kind) is UnionType:
        kind = get_args(kind)[0]
    is_section = is_dataclass(kind) or get_origin(kind) is dict
    if is_section and isinstance(value, list):
        raise ConfigError(f"In {file}, {key or 'the content'} is a list.", "Give each entry a name, as in `web: ...`")
    if get_origin(kind) is list and not isinstance(value, list | None) and not str(value).startswith("${"):
        example = "score>=3" if key.endswith("where") else "a, b"
        raise ConfigError(f"In {file}, {key} is not a list.", f"Put its values in brackets, as in `[{example}]`")
    if is_section and isinstance(value, dict):
        kinds = get_type_hints(kind) if is_dataclass(kind) else dict.fromkeys(value, get_args(kind)[1])
        for name in value.keys() & kinds.keys():
            _check_shape(value[name], kinds[name], file, f"{key}.{name}".removeprefix("."))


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
