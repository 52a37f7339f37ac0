"""The commands that check an output, or delete from it."""

from dataclasses import replace

import msgspec

from pipeline.checks import check
from pipeline.config import Config, TaskConfig
from pipeline.corpus.blocklist import Blocklist, hash_of, read_ids
from pipeline.errors import BusyError, ConfigError, DamagedError, RefusedError, some
from pipeline.jobs.executors.local import alone
from pipeline.jobs.executors.slurm import old_logs
from pipeline.jobs.scan import OthersPendingError, Scanner
from pipeline.maintenance.gc import delete_garbage, delete_others, find_garbage, set_pin
from pipeline.maintenance.purge import PurgeScan, derived_holders, is_ours, leftovers_among
from pipeline.maintenance.verify import damaged_files, find_faults, purged_documents
from pipeline.output.derived import DAMAGE_MARK, read_manifest
from pipeline.output.output import Output
from pipeline.output.purged import Purged
from pipeline.output.snapshot import PIN, snapshot_folder
from pipeline.progress import log
from pipeline.stages.results import GcResult, PinResult, PurgeResult, VerifyResult
from pipeline.stages.tokenize import plan_for, tokenize_into
from pipeline.storage.places import open_storage
from pipeline.storage.storage import Storage, write
from pipeline.tokenizing.blocked_rows import BY_ID, save_blocked
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.gather import SUMS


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
    except OthersPendingError:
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


def purge(config: Config) -> PurgeResult:
    """The new snapshot is published first, and what was found is recorded next. So a purge that is killed can go on."""
    check(config)
    output = Output(config.output.dir)
    ids = read_ids(config.corpus.blocklist)
    if not ids:
        raise ConfigError("There is no id to purge.", "Give a file with one id on each line: corpus.blocklist=FILE.")
    if not (config.corpus.paths() or config.corpus.dataset):
        raise ConfigError("`purge` tokenizes again, and no corpus is given.", "Give it all the keys of your usual run.")
    if not output.is_claimed(forgiving=config.output.rebuild):
        raise ConfigError(f"{output.root} is not an output.", "Check output.dir. For a new one, use `tokenmill run`.")
    storage = output.storage
    is_dry = config.purge.dry_run or config.gc.dry_run
    scanner = Scanner.of(storage, replace(config, task=TaskConfig()))
    scan = BlockedIdScan(scanner.here() if is_dry else scanner, Blocklist.of(ids))
    if is_dry:
        plan = plan_for(output, scan, config)
        if plan.refused:
            raise RefusedError(plan.refused)
        found = _find(output, scan, config)
        found.find_copies(may_stay=config.purge.keep_copies)
        return _sweep(found, config, ids, plan.units_to_do, dry_run=True)
    _require_consent(_find(output, scan, config), config)
    whole_run = replace(config, task=TaskConfig(), executor=replace(config.executor, wait=True))
    made = tokenize_into(output, scan, whole_run).made
    with alone(storage), storage.working():
        found = _find(output, scan, config)
        found.find_copies(may_stay=config.purge.keep_copies)
        _require_consent(found, config)
        if not config.purge.keep_copies:
            _require_no_copies(found)
        if found.head.current not in found.clean:
            raise BusyError(f"Another run has published to {output.root} meanwhile.", "Run purge again.")
        result = _sweep(found, config, ids, made, dry_run=False)
    if result.derived:
        raise DamagedError(
            "\n".join([f"{output.root} is purged, but what was made from it is not:", *result.derived]),
            "Run `pack`, `export` or `select` again for each of these folders, or delete it. Then run purge again.",
        )
    return result


def _find(output: Output, scan: BlockedIdScan, config: Config) -> PurgeScan:
    return PurgeScan.find(output, scan, config.corpus.id_field, forgiving=config.output.rebuild)


def _require_consent(found: PurgeScan, config: Config) -> None:
    if found.pinned and not config.purge.drop_pinned:
        raise RefusedError(
            f"Pinned snapshots of {found.output.root} hold listed documents: {some(found.pinned, 10)}.",
            "A job may be reading them. To delete them all the same, add purge.drop_pinned=true. Nothing was deleted.",
        )


def _require_no_copies(found: PurgeScan) -> None:
    remedy = "To purge without them, add purge.keep_copies=true. Nothing was deleted."
    if found.copies is None:
        raise RefusedError(f"{found.output.root} has a damaged part, in which copies cannot be looked for.", remedy)
    if found.copies:
        raise RefusedError(
            f"These have the very text of a listed document: {some(found.copies, 100)}.",
            f"List them too: by their id, or as FILE:ROW if they have none. {remedy}",
        )


def _sweep(found: PurgeScan, config: Config, ids: list[str], made: int, *, dry_run: bool) -> PurgeResult:
    output = found.output
    storage = found.output.storage
    purged = found.added_to(Purged.read(storage))
    if not dry_run:
        save_blocked(storage, BY_ID, found.contents)
        purged.save(storage)  # before the listing: what a running task writes after that, it withdraws itself
    garbage = found.garbage()
    present = storage.files()
    others = leftovers_among(present) | old_logs(storage, 0)
    if not dry_run:
        delete_garbage(output, found.head, garbage)
        delete_others(storage, [*others, SUMS])
    files = garbage.files | others
    removed = set(purged.removed)
    return PurgeResult(
        output=output.root,
        dry_run=dry_run,
        snapshot=found.head.current,
        made=made,
        matched=len(removed),
        unmatched=[id for id in ids if hash_of(id) not in removed],
        copies=found.copies or [],
        held=sorted(purged.held),
        unchecked=purged.unchecked,
        dropped=sorted(found.held),
        pinned=found.pinned,
        kept=garbage.kept,
        files=sorted(files),
        bytes=sum(entry.size for entry in files.values()),
        foreign=sorted(path for path in present if path not in files and not is_ours(path)),
        derived=derived_holders(
            output, purged, list(filter(None, [config.pack.dir, config.export.dir, config.select.dir]))
        ),
    )
