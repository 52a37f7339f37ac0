"""Run Hydra, and turn each config that it composes into the typed `Config`, once."""

import os
import sys
import sysconfig
import tempfile

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from pipeline.cli.arguments import Arguments
from pipeline.cli.keys import unknown_key
from pipeline.config import CONF_DIR, Config
from pipeline.errors import ConfigError

# Given on the command line so that they also hold for a user's own primary config.
_NO_LITTER = ("hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none")


def compose(arguments: Arguments) -> list[Config]:
    """One config; several for `--multirun`; none if Hydra has answered a flag such as `--cfg`."""
    ConfigStore.instance().store(name="schema", node=Config)
    OmegaConf.register_new_resolver("stdlib", lambda: sysconfig.get_path("stdlib"), replace=True)
    yaml.SafeLoader.add_constructor("tag:yaml.org,2002:int", _integer)
    try:
        if arguments.flags or any("hydra" in override for override in arguments.overrides):
            return _as_application(arguments)
        # `hydra.main` would compose twice.
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            return [_typed(hydra.compose("config", arguments.overrides))]
    except ConfigError:
        raise
    except Exception as error:  # Hydra passes on the errors of OmegaConf, YAML and its own parser
        raise _explained(error) from None


def _integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads `time: 12:00:00` as 43200, in base 60, which Slurm would take for minutes."""
    return str(node.value) if ":" in node.value else loader.construct_yaml_int(node)


def _typed(composed: DictConfig) -> Config:
    """Merging again catches what `+key=` and a config without our schema let through."""
    for group, example in (("tokenizer", "preset"), ("corpus", "path"), ("executor", "name")):
        if isinstance(value := composed.get(group), str):
            raise ConfigError(f"In a config file, {group} is a section.", f"Write `{group}: {{{example}: {value}}}`.")
    typed = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed))
    assert isinstance(typed, Config)
    return typed


def _as_application(arguments: Arguments) -> list[Config]:
    """This changes `sys.argv` and the environment, so it is for a process of its own."""
    configs: list[Config] = []

    @hydra.main(version_base="1.3", config_path=str(CONF_DIR), config_name="config")
    def collect(composed: DictConfig) -> None:
        configs.append(_typed(composed))

    given = {override.partition("=")[0] for override in arguments.overrides}
    with tempfile.TemporaryDirectory() as sweep:
        defaults = [item for item in (*_NO_LITTER, f"hydra.sweep.dir='{sweep}'") if item.partition("=")[0] not in given]
        sys.argv = ["tokenmill", *arguments.flags, *defaults, *arguments.overrides]
        os.environ["HYDRA_FULL_ERROR"] = "1"  # have Hydra raise, where it would print and exit
        collect()
    return configs


def _explained(error: BaseException) -> ConfigError:
    cause = error
    while not isinstance(cause, OmegaConfBaseException) and (cause.__cause__ or cause.__context__):
        cause = cause.__cause__ or cause.__context__ or cause
    key = getattr(cause, "full_key", None)
    if key and isinstance(cause, ConfigKeyError | ConfigAttributeError):
        return unknown_key(str(key))
    reason = (
        str(cause if key else error)
        .strip()
        .partition("\n\n")[0]
        .partition("\n    full_key")[0]
        .partition("\nSee http")[0]
    )
    return ConfigError(f"{key}: {reason}" if key else reason, "See `tokenmill --help`.")
