"""The commands that check an output, or delete from it."""

import msgspec

from pipeline.config import Config
from pipeline.config.checks import check
from pipeline.errors import ConfigError, DamagedError
from pipeline.jobs.executors.local import alone
from pipeline.jobs.executors.slurm import old_logs
from pipeline.jobs.runner import Deferred
from pipeline.jobs.scan import Scanner
from pipeline.maintenance.gc import delete_garbage, delete_others, find_garbage, set_pin
from pipeline.maintenance.verify import damaged_files, find_faults, purged_documents
from pipeline.output.derived import DAMAGE_MARK, read_manifest
from pipeline.output.output import Output
from pipeline.output.snapshot import PIN, snapshot_folder
from pipeline.progress import log
from pipeline.stages.results import GcResult, PinResult, VerifyResult
from pipeline.storage.places import open_storage
from pipeline.storage.storage import Storage, write


def gc(config: Config) -> GcResult:
    """Keep the last `gc.keep` snapshots, the pinned ones, and parts finished since the last publish."""
    check(config)
    output = Output(config.output.dir)
    output.published_head()
    storage = output.storage
    dry_run = config.gc.dry_run or config.purge.dry_run
    with alone(storage), storage.working():
        head = output.head()
        garbage = find_garbage(output, head, config.gc.keep)
        logs = old_logs(storage, config.gc.keep)
        if not dry_run:
            delete_garbage(output, head, garbage)
            delete_others(storage, logs)
    files = garbage.files | logs
    return GcResult(
        output=output.root,
        dry_run=dry_run,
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
    output = Output(config.output.dir)
    number = config.snapshot
    return output, number if number and output.is_pinned(number) else output.snapshot(number).number


def verify(config: Config) -> VerifyResult:
    """Damage does not raise: see `ok`. Beside an output, a pack or an export that is not made yet is passed over."""
    check(config)
    try:
        return _verify(config)
    except Deferred:
        return VerifyResult(
            output=config.output.dir or "", snapshot=0, ok=True, problems=[], remedy=None, is_share=True
        )


def _verify(config: Config) -> VerifyResult:
    root = config.output.dir
    folders = list(filter(None, [config.pack.dir, config.export.dir, config.select.dir]))
    given = {"output": root or ""} | {name: source.dir or "" for name, source in config.mix.sources.items()}
    derived = list(filter(None, (_verify_derived(folder, given, config) for folder in folders)))
    if root or not folders:
        first = (root and _verify_derived(root, given | {"output": ""}, config)) or _verify_output(Output(root), config)
    elif len(derived) < len(folders):
        raise ConfigError(f"There is no pack or export in {' or '.join(folders)}.", "Check the path.")
    else:
        first = derived.pop(0)
    if not derived:
        return first
    faulty = [result for result in (first, *derived) if not result.ok]
    return msgspec.structs.replace(
        first,
        ok=not faulty,
        others=[result.output for result in derived],
        problems=[f"{result.output}: {problem}" for result in faulty for problem in result.problems],
        remedy=" ".join(result.remedy for result in faulty if result.remedy) or None,
    )


def _verify_derived(folder: str, given: dict[str, str], config: Config) -> VerifyResult | None:
    storage = open_storage(folder)
    try:
        record = read_manifest(storage, dict)
    except DamagedError as error:
        return VerifyResult(output=storage.root, snapshot=0, ok=False, problems=[error.message], remedy=error.remedy)
    if record is None:
        return None
    damage = list(damaged_files(Scanner.of(storage, config), record))
    problems = [*damage, *purged_documents(storage, record, given)]
    if damage:
        _mark(storage, {DAMAGE_MARK})
    return VerifyResult(
        output=storage.root,
        kind=record.kind,
        snapshot=record.snapshot,
        ok=not problems,
        parts=len(record.files),
        problems=problems,
        remedy=f"To make {storage.root} anew, run `{record.kind}` again." if problems else None,
    )


def _verify_output(output: Output, config: Config) -> VerifyResult:
    """What is damaged gets a mark, so that the next run remakes it."""
    number = config.snapshot
    try:
        snapshot = output.snapshot(number)
    except DamagedError as error:
        return VerifyResult(
            output=output.root, snapshot=number or 0, ok=False, problems=[error.message], remedy=error.remedy
        )
    faults = list(find_faults(output, snapshot, Scanner.of(output.storage, config)))
    manifest = snapshot.manifest
    _mark(output.storage, {fault.mark for fault in faults if fault.mark})
    return VerifyResult(
        output=output.root,
        snapshot=manifest.snapshot,
        ok=not faults,
        parts=len(manifest.parts),
        documents=manifest.documents,
        tokens=manifest.tokens,
        problems=[fault.message for fault in faults],
        remedy="The next run remakes what its corpus still has." if faults else None,
    )


def _mark(storage: Storage, marks: set[str]) -> None:
    try:
        for mark in marks:
            with storage.working():
                write(storage, mark, b"")
    except OSError as error:
        log.warning("the damage could not be marked for the next run: %s", error.strerror)
