"""tokenmill: text corpora in, exact training tokens out.

These names are the public Python API. Each is imported on first use, so that `pipeline.load`
does not pay for the tokenizer, nor the command line for `datasets`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.config import (
    ChatConfig,
    CompareConfig,
    Config,
    CorpusConfig,
    EncodeConfig,
    ExecutorConfig,
    ExportConfig,
    GatesConfig,
    GcConfig,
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
    from pipeline.stages.derive import export, pack, select
    from pipeline.stages.inspect import compare, show, statistics
    from pipeline.stages.load import load
    from pipeline.stages.maintain import gc, pin, unpin, verify
    from pipeline.stages.purge import purge
    from pipeline.stages.tokenize import plan, run, tokenize, train, validate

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
    "load",
    "pack",
    "pin",
    "plan",
    "purge",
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
# The `stats` command's function is `statistics`, because `pipeline.stats` is a package.
_STAGES = {
    "tokenize": ("run", "tokenize", "plan", "train", "validate"),
    "derive": ("select", "pack", "export"),
    "inspect": ("show", "statistics", "compare"),
    "maintain": ("gc", "pin", "unpin", "verify"),
    "purge": ("purge",),
    "load": ("load",),
}


def __getattr__(name: str) -> Any:
    for module, names in _STAGES.items():
        if name in names:
            return getattr(import_module(f"pipeline.stages.{module}"), name)
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
