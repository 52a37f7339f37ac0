"""The `purge` command."""

from dataclasses import replace

from pipeline.config import Config, TaskConfig
from pipeline.config.checks import check
from pipeline.corpus.blocklist import Blocklist, hash_of, read_ids
from pipeline.errors import BusyError, ConfigError, DamagedError, RefusedError, some
from pipeline.jobs.executors.local import alone
from pipeline.jobs.executors.slurm import old_logs
from pipeline.jobs.scan import Scanner
from pipeline.maintenance.gc import delete_others
from pipeline.maintenance.purge import PurgeScan, derived_holders, is_ours, leftovers_among
from pipeline.output.output import Output
from pipeline.output.purged import Purged
from pipeline.stages.results import PurgeResult
from pipeline.stages.tokenize import plan_for, tokenize_into
from pipeline.tokenizing.blocked_rows import BY_ID, save_blocked
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.gather import SUMS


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
        output.delete(found.head, garbage)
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
