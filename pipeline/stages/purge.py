"""`purge`: a run with a blocklist, which then deletes all in the output that still holds a listed document."""

from dataclasses import replace

from pipeline.checks import check
from pipeline.config import Config, TaskConfig
from pipeline.corpus.blocklist import Blocklist, hash_of, read_ids
from pipeline.errors import BusyError, ConfigError, DamagedError, RefusedError, some
from pipeline.executors.local import alone
from pipeline.executors.slurm import old_logs
from pipeline.progress import log
from pipeline.purging.holders import Holders, is_ours, leftovers_among
from pipeline.stages.plan import plan_for
from pipeline.stages.results import PurgeResult
from pipeline.stages.tokenize import tokenize_into
from pipeline.store.collect import delete_garbage, delete_others
from pipeline.store.output import Output
from pipeline.store.purged import Purged
from pipeline.tokenizing.screen import Screen


def purge(config: Config) -> PurgeResult:
    """The new snapshot is published first, and what was found is recorded next. So a purge that is killed can go on."""
    check(config)
    output, ids = Output(config.output.dir), read_ids(config.corpus.blocklist)
    if not ids:
        raise ConfigError("There is no id to purge.", "Give a file with one id on each line: corpus.blocklist=FILE.")
    if not (config.corpus.paths() or config.corpus.dataset):
        raise ConfigError("`purge` tokenizes again, and no corpus is given.", "Give it all the keys of your usual run.")
    if not output.is_claimed(forgiving=config.output.rebuild):
        raise ConfigError(f"{output.root} is not an output.", "Check output.dir. For a new one, use `tokenmill run`.")
    storage, screen = output.storage, Screen(output.storage, Blocklist.of(ids))
    if config.purge.dry_run or config.gc.dry_run:
        plan = plan_for(output, screen, config)
        if plan.refused:
            raise RefusedError(plan.refused)
        return _sweep(_find(output, screen, config), ids, plan.units_to_do, dry_run=True)
    _require_consent(_find(output, screen, config), config)
    whole_run = replace(config, task=TaskConfig(), executor=replace(config.executor, wait=True))
    made = tokenize_into(output, screen, whole_run).made
    with alone(storage), storage.working():
        holders = _find(output, screen, config)
        _require_consent(holders, config)
        if holders.head.current not in holders.clean:
            raise BusyError(f"Another run has published to {output.root} meanwhile.", "Run purge again.")
        return _sweep(holders, ids, made, dry_run=False)


def _find(output: Output, screen: Screen, config: Config) -> Holders:
    return Holders.find(output, screen, config.corpus.id_field, forgiving=config.output.rebuild)


def _require_consent(holders: Holders, config: Config) -> None:
    if holders.pinned and not config.purge.drop_pinned:
        raise RefusedError(
            f"Pinned snapshots of {holders.output.root} hold listed documents: {some(holders.pinned, 10)}.",
            "A job may be reading them. To delete them all the same, add purge.drop_pinned=true. Nothing was deleted.",
        )


def _sweep(holders: Holders, ids: list[str], made: int, *, dry_run: bool) -> PurgeResult:
    output, storage = holders.output, holders.output.storage
    purged, garbage, present = holders.added_to(Purged.read(storage)), holders.garbage(), storage.files()
    others, copies = leftovers_among(present) | old_logs(storage, 0), []
    try:
        copies = holders.twins()
    except DamagedError as error:
        log.warning("%s So copies under other ids were not looked for.", error.message)
    if not dry_run:
        purged.save(storage)
        delete_garbage(output, holders.head, garbage)
        delete_others(storage, others)
    files, removed = garbage.files | others, set(purged.removed)
    return PurgeResult(
        output=output.root,
        dry_run=dry_run,
        snapshot=holders.head.current,
        made=made,
        matched=len(removed),
        unmatched=[id for id in ids if hash_of(id) not in removed],
        copies=copies,
        held=sorted(purged.held),
        unchecked=purged.unchecked,
        dropped=sorted(holders.held),
        pinned=holders.pinned,
        kept=garbage.kept,
        files=sorted(files),
        bytes=sum(entry.size for entry in files.values()),
        foreign=sorted(path for path in present if path not in files and not is_ours(path)),
    )
