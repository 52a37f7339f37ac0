"""The settings of tokenmill: every key and every command, each declared once.

A *key* is one setting, such as `pack.length`. It is a field of a dataclass, and that field says all there is to know
about it: its type, default, range and meaning, the commands that read it, and its place in the *recipe*, which is
an output's record of the settings that decide its rows. Validation, the parsing of the command line, `--help` and
`docs/configuration.md` are all derived from the fields.

    key.py       `key()`, which declares a field, and what a declaration can say
    commands.py  the commands, and the groups of commands that keys refer to
    sections/    the keys themselves, in a dataclass for each section
    root.py      `Config`, which holds the sections
    catalog.py   the keys by their dotted names, and their entries in the recipe
    checks.py    validation of values
    describe.py  a declaration in words, for `--help` and the manual
    page.py      the generator of `docs/configuration.md`

Every process imports this package when it starts, so it uses the standard library only.
"""

from pathlib import Path

from pipeline.config.catalog import KEYS, find_key, flatten, recipe_entries
from pipeline.config.commands import COMMANDS
from pipeline.config.root import Config
from pipeline.config.sections.chat import ChatConfig
from pipeline.config.sections.compare import CompareConfig
from pipeline.config.sections.corpus import CorpusConfig
from pipeline.config.sections.executor import ExecutorConfig, TaskConfig
from pipeline.config.sections.export import ExportConfig
from pipeline.config.sections.gates import GatesConfig
from pipeline.config.sections.metrics import MetricsConfig
from pipeline.config.sections.mix import MixConfig, MixSource, MixStage
from pipeline.config.sections.output import GcConfig, OutputConfig, PurgeConfig
from pipeline.config.sections.pack import PackConfig
from pipeline.config.sections.select import SelectConfig
from pipeline.config.sections.show import ShowConfig
from pipeline.config.sections.tokenizer import EncodeConfig, TokenizerConfig, ValidateConfig
from pipeline.config.sections.train import TrainConfig

__all__ = [
    "COMMANDS",
    "CONF_DIR",
    "KEYS",
    "MARKER",
    "ChatConfig",
    "CompareConfig",
    "Config",
    "CorpusConfig",
    "EncodeConfig",
    "ExecutorConfig",
    "ExportConfig",
    "GatesConfig",
    "GcConfig",
    "MetricsConfig",
    "MixConfig",
    "MixSource",
    "MixStage",
    "OutputConfig",
    "PackConfig",
    "PurgeConfig",
    "SelectConfig",
    "ShowConfig",
    "TaskConfig",
    "TokenizerConfig",
    "TrainConfig",
    "ValidateConfig",
    "find_key",
    "flatten",
    "recipe_entries",
]

_PACKAGE = Path(__file__).resolve().parent.parent
# The folder of Hydra's YAML files. A wheel carries it inside the package, and a checkout has it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# A folder with this file was written by tokenmill. It is safe to write into, and is not part of a corpus around it.
MARKER = "tokenmill.json"
