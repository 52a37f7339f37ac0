"""Run Hydra, and turn each config that it composes into a typed `Config`.

To *compose* is Hydra's word for merging the defaults, the YAML files and the overrides of the command line. A Hydra
application normally does its work inside Hydra's callback. We only collect the configs there, so that the commands know
nothing of Hydra, and a sweep can be checked as a whole before its first job starts.

This changes `sys.argv`, the environment and PyYAML's loader, so `app.py` calls it in a process of its own.
"""

import argparse
import os
import re
import sys
import sysconfig
import tempfile

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from pipeline.cli.arguments import Arguments
from pipeline.cli.config_files import CONFIG_GROUPS
from pipeline.cli.keys import unknown_key
from pipeline.config import CONF_DIR, Config
from pipeline.errors import ConfigError

# These keep Hydra from creating `outputs/` and log files. As overrides, they also hold for a user's own config file.
_WRITE_NO_FILES = ("hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none")
# OmegaConf has no class for this error, and words it differently for an override and for a file.
_NULL_REFUSED = re.compile(r"is not Optional|^Incompatible value 'None'|^Non optional")


def compose(arguments: Arguments) -> list[Config]:
    """Return the config of each job: one, several for a sweep, or none if Hydra answered a flag such as `--cfg`."""
    ConfigStore.instance().store(name="schema", node=Config)
    # conf/corpus/sample.yaml uses `${stdlib:}`.
    OmegaConf.register_new_resolver("stdlib", lambda: sysconfig.get_path("stdlib"), replace=True)
    yaml.SafeLoader.add_constructor("tag:yaml.org,2002:int", _integer_unless_time)
    try:
        if arguments.flags or any("hydra" in override for override in arguments.overrides):
            return _compose_as_application(arguments)
        # Without flags, Hydra's compose API is enough. It is faster than `hydra.main`, which composes twice.
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            return [_to_config(hydra.compose("config", arguments.overrides))]
    except ConfigError:
        raise
    except Exception as error:  # Hydra passes on the errors of OmegaConf, YAML and its own parser.
        raise _as_config_error(error, arguments.command) from None


def _integer_unless_time(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """Keep `time: 12:00:00` as text. YAML 1.1 reads it in base 60, as 43200, which Slurm would take for minutes."""
    return str(node.value) if ":" in node.value else loader.construct_yaml_int(node)


def _compose_as_application(arguments: Arguments) -> list[Config]:
    """Compose through `hydra.main`, which alone understands Hydra's flags and sweeps."""
    configs: list[Config] = []

    @hydra.main(version_base="1.3", config_path=str(CONF_DIR), config_name="config")
    def collect(composed: DictConfig) -> None:
        configs.append(_to_config(composed))

    given_keys = {override.partition("=")[0] for override in arguments.overrides}
    # A sweep always writes a file of Hydra's, so that goes to a temporary folder.
    with tempfile.TemporaryDirectory() as sweep_folder:
        defaults = [*_WRITE_NO_FILES, f"hydra.sweep.dir='{sweep_folder}'"]
        defaults = [override for override in defaults if override.partition("=")[0] not in given_keys]
        sys.argv = ["tokenmill", *arguments.flags, *defaults, *arguments.overrides]
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them and exit.
        _allow_lazy_help_texts()
        collect()
    return configs


def _allow_lazy_help_texts() -> None:
    """Let Hydra 1.3 build its argument parser on Python 3.14.

    From that version on, argparse checks each help text as it is added. Hydra's for `--shell-completion` is an object
    and no string, so any flag would fail with "badly formed help string".
    """
    argparse.ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]


def _to_config(composed: DictConfig) -> Config:
    # `tokenizer=byte-bpe` works on the command line, so users also write `tokenizer: byte-bpe` in a file.
    for group, key in CONFIG_GROUPS.items():
        value = composed.get(group)
        if isinstance(value, str):
            field_name = key.removeprefix(f"{group}.")
            raise ConfigError(
                f"In a config file, {group} is a section.", f"Write `{group}: {{{field_name}: {value}}}`."
            )
    # Merging into the schema again checks what Hydra has not: keys added with `+`, and files without the schema.
    config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed))
    assert isinstance(config, Config)
    return config


def _as_config_error(error: BaseException, command: str) -> ConfigError:
    """Shorten an error of Hydra's to the key that it is about, and the reason."""
    cause = _omegaconf_cause(error)
    key = getattr(cause, "full_key", None)
    if key and isinstance(cause, ConfigKeyError | ConfigAttributeError):
        return unknown_key(str(key), command)

    reason = str(cause if key else error).strip()
    for start_of_details in ("\n\n", "\n    full_key", "\nSee http"):
        reason = reason.partition(start_of_details)[0]
    if key and _NULL_REFUSED.search(reason):
        return ConfigError(f"{key} cannot be null.", "Give it a value, or leave it out to get its default.")
    return ConfigError(f"{key}: {reason}" if key else reason, "See `tokenmill --help`.")


def _omegaconf_cause(error: BaseException | None) -> OmegaConfBaseException | None:
    """Find OmegaConf's error, which knows the key, among those that Hydra has wrapped around it."""
    while error is not None and not isinstance(error, OmegaConfBaseException):
        error = error.__cause__ or error.__context__
    return error
