"""`gc`, `pin` and `unpin`: delete what no kept snapshot needs."""

from contextlib import suppress

from pipeline.config import Config, check
from pipeline.errors import DamagedError
from pipeline.executors.slurm import refuse_if_queued
from pipeline.stages.results import GcResult, PinResult
from pipeline.store.manifest import Manifest
from pipeline.store.output import MANIFEST, PIN, STATE, Output, snapshot_folder
from pipeline.store.parts import PARTS, owner_of, receipt_path
from pipeline.store.publish import SNAPSHOT_FILES
from pipeline.store.storage import write


def gc(config: Config) -> GcResult:
    """Keep the last `gc.keep` snapshots, the pinned ones, and parts finished since the last publish."""
    check(config)
    output = Output(config.output.dir)
    output.manifest()
    storage = output.storage
    with storage.exclusive(), storage.working():
        refuse_if_queued(output)
        state, files = output.state(), storage.files("snapshots") | storage.files(PARTS)
        live = output.snapshots(state)
        numbers = [int(name) for name in storage.children("snapshots") if name.isdigit()]
        # A pin holds even where the snapshot is damaged, or state.json no longer lists it.
        kept = [n for n in numbers if n in live[-config.gc.keep :] or f"{snapshot_folder(n)}/{PIN}" in files]
        doomed = [f"{snapshot_folder(n)}/{name}" for n in numbers if n not in kept for name in SNAPSHOT_FILES]
        needed = {unit for number in kept for unit in output.read_json(number, MANIFEST, Manifest).units}
        # Later parts are a task's, or a stopped run's, and the next run will want them.
        published = files[f"{snapshot_folder(live[-1])}/{MANIFEST}"].modified
        owners = {path: owner for path in files if (owner := owner_of(path))}
        earlier = _units_of(output, [number for number in live if number not in kept])
        needed |= {owner for path, owner in owners.items() if files[path].modified >= published} - earlier
        doomed = [path for path in doomed if path in files] + [p for p, owner in owners.items() if owner not in needed]
        if not config.gc.dry_run:
            # What makes a snapshot or a unit count as present goes first, in case this is killed.
            first = {
                path for path in doomed if path.endswith(f"/{STATE}") or path == receipt_path(owners.get(path, ""))
            }
            storage.delete(sorted(first, reverse=True))
            storage.delete(path for path in doomed if path not in first)
    return GcResult(
        output=output.root,
        dry_run=config.gc.dry_run,
        kept=kept,
        dropped=[number for number in live if number not in kept],
        files=sorted(doomed),
        bytes=sum(files[path].size for path in doomed),
    )


def _units_of(output: Output, snapshots: list[int]) -> set[str]:
    units: set[str] = set()
    for number in snapshots:
        with suppress(DamagedError):
            units.update(output.read_json(number, MANIFEST, Manifest).units)
    return units


def pin(config: Config) -> PinResult:
    """Keep a snapshot, the current one unless `snapshot` names another, from `gc`."""
    return _set_pin(config, pinned=True)


def unpin(config: Config) -> PinResult:
    return _set_pin(config, pinned=False)


def _set_pin(config: Config, *, pinned: bool) -> PinResult:
    check(config)
    output = Output(config.output.dir)
    is_pinned = config.snapshot is not None and output.is_pinned(config.snapshot)
    number = config.snapshot if config.snapshot and is_pinned else output.manifest(config.snapshot).snapshot
    path = f"{snapshot_folder(number)}/{PIN}"
    with output.storage.working():
        if pinned:
            write(output.storage, path, b"")
        else:
            output.storage.delete([path])
    return PinResult(output=output.root, snapshot=number, pinned=pinned)
