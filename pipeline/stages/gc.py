"""`gc`, `pin` and `unpin`: delete what no kept snapshot needs."""

from pipeline.checks import check
from pipeline.config import Config
from pipeline.executors.local import alone
from pipeline.executors.slurm import old_logs
from pipeline.stages.results import GcResult, PinResult
from pipeline.store.collect import delete_garbage, delete_others, find_garbage, set_pin
from pipeline.store.output import Output
from pipeline.store.snapshot import PIN, snapshot_folder


def gc(config: Config) -> GcResult:
    """Keep the last `gc.keep` snapshots, the pinned ones, and parts finished since the last publish."""
    check(config)
    output = Output(config.output.dir)
    output.published_head()
    storage = output.storage
    with alone(storage), storage.working():
        head = output.head()
        garbage, logs = find_garbage(output, head, config.gc.keep), old_logs(storage, config.gc.keep)
        if not config.gc.dry_run:
            delete_garbage(output, head, garbage)
            delete_others(storage, logs)
    files = garbage.files | logs
    return GcResult(
        output=output.root,
        dry_run=config.gc.dry_run,
        kept=garbage.kept,
        dropped=garbage.dropped,
        files=sorted(files),
        bytes=sum(entry.size for entry in files.values()),
    )


def pin(config: Config) -> PinResult:
    """Keep a snapshot, the current one unless `snapshot` names another, from `gc`."""
    output, number = _chosen(config)
    with output.storage.working():
        set_pin(output, number)
    return PinResult(output=output.root, snapshot=number, pinned=True)


def unpin(config: Config) -> PinResult:
    output, number = _chosen(config)
    output.storage.delete([f"{snapshot_folder(number)}/{PIN}"])
    return PinResult(output=output.root, snapshot=number, pinned=False)


def _chosen(config: Config) -> tuple[Output, int]:
    """A pinned snapshot need not be readable."""
    check(config)
    output, number = Output(config.output.dir), config.snapshot
    return output, number if number and output.is_pinned(number) else output.snapshot(number).number
