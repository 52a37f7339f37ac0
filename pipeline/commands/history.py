"""The commands `history` and `rollback`, which look back at an output's runs, and go back to one of them.

A *gate* is a limit on a run's statistics. A run that fails one publishes nothing, but it is in the history.

Neither command needs the corpus or the tokenizer. The work is in `build/history.py` and `build/rollback.py`.
"""

import msgspec

from pipeline.build.history import History
from pipeline.build.part_search import PartSearch
from pipeline.build.rollback import Rollback, RollbackResult
from pipeline.config import Config
from pipeline.config.checks import check
from pipeline.errors import ConfigError, some
from pipeline.execution.executors.local import alone
from pipeline.execution.scan import Scanner
from pipeline.output.output import Output
from pipeline.read.blocklist import Blocklist
from pipeline.stats.history import Run
from pipeline.version import FORMAT_VERSION


class HistoryResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `history` returns."""

    format_version: int = FORMAT_VERSION
    output: str
    runs: list[Run]  # oldest first
    kept: list[int]  # the snapshots that are still there, and can be compared or restored


def history(config: Config) -> HistoryResult:
    """Return the figures of every run that published to `output.dir`, or that a gate stopped. This writes nothing."""
    check(config)
    output = Output(config.output.dir)
    output.refuse_snapshot_folder(can_choose=False)
    # A gate may have stopped the first run, so there can be a history without a snapshot.
    if not output.is_claimed():
        raise ConfigError(f"{output.root} is not an output.", "Check output.dir, or make one with `tokenmill run`.")
    head = output.head()
    recorded = History(output.storage, head)
    recorded.warn_of_damage()
    return HistoryResult(output=output.root, runs=recorded.runs, kept=output.snapshots(head))


def rollback(config: Config) -> RollbackResult:
    """Publish the rows of `snapshot` as a new snapshot.

    Raises RefusedError if that would bring back a document that a blocklist has taken down.
    """
    check(config)
    output = Output(config.output.dir)
    head = output.published_head()  # This refuses a wrong path before the lock file is created there.
    if config.snapshot is None:
        raise ConfigError(
            "snapshot is not set.",
            f"Add the number to go back to. {output.root} has: {some(reversed(output.snapshots(head)), 10)}.",
        )
    listed = Blocklist.read(config.corpus.blocklist)
    search = PartSearch(Scanner.of(output.storage, config).here())
    with alone(output.storage), output.storage.working():
        head = output.head()
        target = output.snapshot(config.snapshot)
        return Rollback(output, head, target, search, listed, config.purge.keep_copies).run()
