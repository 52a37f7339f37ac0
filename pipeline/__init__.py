"""tokenmill: text corpora in, exact training tokens out.

The names in `__all__` are the public Python API, which `docs/python.md` describes. Each command is a function that
takes a `Config`, and `load` opens an output as a dataset.

The functions are imported on first use, by the module's `__getattr__`. So `pipeline.load` does not pay for importing
the tokenizer libraries, and the command line does not pay for importing `datasets`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.config import (
    COMMANDS,
    ChatConfig,
    CompareConfig,
    Config,
    CorpusConfig,
    EncodeConfig,
    ExecutorConfig,
    ExportConfig,
    GatesConfig,
    GcConfig,
    MetricsConfig,
    MixConfig,
    MixSource,
    MixStage,
    OutputConfig,
    PackConfig,
    PurgeConfig,
    SelectConfig,
    ShowConfig,
    TaskConfig,
    TokenizerConfig,
    TrainConfig,
    ValidateConfig,
)
from pipeline.errors import TokenmillError
from pipeline.version import __version__

if TYPE_CHECKING:
    from pipeline.commands.derive import export, pack, select
    from pipeline.commands.history import history, rollback
    from pipeline.commands.inspect import compare, show, statistics
    from pipeline.commands.load import load
    from pipeline.commands.maintain import gc, pin, unpin, verify
    from pipeline.commands.purge import purge
    from pipeline.commands.tokenize import plan, run, tokenize, validate
    from pipeline.commands.train import train

__all__ = [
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
    "TokenmillError",
    "TrainConfig",
    "ValidateConfig",
    "__version__",
    "compare",
    "export",
    "gc",
    "history",
    "load",
    "pack",
    "pin",
    "plan",
    "purge",
    "rollback",
    "run",
    "select",
    "show",
    "statistics",
    "tokenize",
    "train",
    "unpin",
    "validate",
    "verify",
]
_LAZY_FUNCTIONS = ["pipeline.commands.load.load", *(command.function for command in COMMANDS.values())]


def __getattr__(name: str) -> Any:
    for path in _LAZY_FUNCTIONS:
        module, _, function = path.rpartition(".")
        if function == name:
            return getattr(import_module(module), function)
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
