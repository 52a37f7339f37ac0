"""`run`: validate, tokenize, stats."""

import msgspec

from pipeline.config import Config
from pipeline.stages.results import RunResult
from pipeline.stages.tokenize import tokenize
from pipeline.store.output import STATS, Output


def run(config: Config) -> RunResult:
    """Build, resume or refresh `output.dir`. The result has the statistics of its current snapshot."""
    result = tokenize(config)
    if result.snapshot is None:
        return result
    return msgspec.structs.replace(result, stats=Output(config.output.dir).read_json(result.snapshot, STATS))
