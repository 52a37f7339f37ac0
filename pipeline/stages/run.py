"""`run`: validate, tokenize, stats."""

import msgspec

from pipeline.config import Config
from pipeline.stages.tokenize import tokenize
from pipeline.store.output import Output
from pipeline.store.snapshot import STATS, Snapshot
from pipeline.tokenizing.job import RunResult


def run(config: Config) -> RunResult:
    """Build, resume or refresh `output.dir`. The result has the statistics of its current snapshot."""
    result = tokenize(config)
    if result.snapshot is None:
        return result
    snapshot = Snapshot.open(Output(config.output.dir).storage, result.snapshot)
    return msgspec.structs.replace(result, stats=snapshot.read_json(STATS, dict))
