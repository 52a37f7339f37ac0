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
    from pipeline.stages.compare import compare
    from pipeline.stages.export import export
    from pipeline.stages.gc import gc, pin, unpin
    from pipeline.stages.load import load
    from pipeline.stages.pack import pack
    from pipeline.stages.plan import plan
    from pipeline.stages.purge import purge
    from pipeline.stages.run import run
    from pipeline.stages.select import select
    from pipeline.stages.show import show
    from pipeline.stages.stats import statistics
    from pipeline.stages.tokenize import tokenize
    from pipeline.stages.train import train
    from pipeline.stages.validate import validate
    from pipeline.stages.verify import verify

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
_MODULES = {"pin": "gc", "unpin": "gc", "statistics": "stats"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.stages.{_MODULES.get(name, name)}"), name)
