"""The commands that look after a folder's snapshots: `gc`, `pin`, `unpin` and `verify`.

Each works on an output, a pack, an export or a selection. `folders.py` says how those are chosen from the keys, and
`output/store.py` how snapshots are kept and deleted.
"""

from typing import Any

import msgspec

from pipeline.build.history import History
from pipeline.commands.folders import Folder, open_folders
from pipeline.commands.maintenance.gc import delete_loose_files, find_garbage
from pipeline.commands.maintenance.verify import Fault, faults_of_derived, faults_of_output, purged_documents
from pipeline.commands.results import GcResult, PinResult, VerifyResult
from pipeline.config import Config
from pipeline.config.checks import check
from pipeline.errors import DamagedError
from pipeline.execution.executors.local import alone
from pipeline.execution.executors.slurm import old_logs
from pipeline.execution.runner import Deferred
from pipeline.execution.scan import Scanner
from pipeline.output.derived import DerivedFolder
from pipeline.output.derived import garbage as derived_garbage
from pipeline.output.output import Output
from pipeline.progress import log
from pipeline.storage.storage import write


def gc(config: Config) -> GcResult:
    """Delete old snapshots, and the files that only they need, from every folder that the config names.

    The last `gc.keep` snapshots stay, and so do the pinned ones and the work of a run that has not committed yet.
    """
    check(config)
    dry_run = config.gc.dry_run or config.purge.dry_run
    folders = open_folders(config, takes_snapshot=False)
    first, *others = [_collect_garbage(folder, config.gc.snapshots_to_keep, dry_run=dry_run) for folder in folders]
    return msgspec.structs.replace(first, others=others)


def _collect_garbage(folder: Folder, keep: int, *, dry_run: bool) -> GcResult:
    folder.published_head()  # This refuses a wrong path before the lock file is created there.
    storage = folder.storage
    with alone(storage), storage.working():
        if isinstance(folder, DerivedFolder) and not dry_run:
            folder.upgrade()  # This converts the folder if an earlier release wrote it.
        head = folder.head()
        if isinstance(folder, DerivedFolder):
            garbage = derived_garbage.find_garbage(folder, head, folder.retained(head, keep))
        else:
            garbage = find_garbage(folder, head, keep)
        logs = old_logs(storage, keep)
        if not dry_run:
            if isinstance(folder, Output) and garbage.dropped:
                # history.jsonl may lack the line of a snapshot, which can be worked out only while that exists.
                History(storage, head).save()
            folder.delete(head, garbage)
            delete_loose_files(storage, logs)
    files = garbage.files | logs
    return GcResult(
        output=folder.root,
        dry_run=dry_run,
        kept=garbage.kept,
        dropped=garbage.dropped,
        files=sorted(files),
        bytes=sum(entry.size for entry in files.values()),
    )


def pin(config: Config) -> PinResult:
    """Keep a snapshot from `gc`. Without the key `snapshot`, it is the current one."""
    folder, number = _snapshot_to_pin_or_unpin(config)
    with folder.storage.working():
        folder.pin(number)
    return PinResult(output=folder.root, snapshot=number, pinned=True, path=folder.path_of(number))


def unpin(config: Config) -> PinResult:
    """Let `gc` delete a pinned snapshot again."""
    folder, number = _snapshot_to_pin_or_unpin(config)
    folder.unpin(number)
    return PinResult(output=folder.root, snapshot=number, pinned=False, path=folder.path_of(number))


def _snapshot_to_pin_or_unpin(config: Config) -> tuple[Folder, int]:
    check(config)
    folder, *others = open_folders(config, takes_snapshot=True)
    for other in others:
        log.warning("this is about %s only; for a snapshot of %s, give %s alone", folder.root, other.root, other.key)
    number = config.snapshot
    if number is not None and folder.is_pinned(number):
        return folder, number  # It must be possible to unpin a snapshot that can no longer be read.
    return folder, folder.choose(number)


def verify(config: Config) -> VerifyResult:
    """Read a snapshot of every folder that the config names, and mark what is damaged for the next run.

    Damage raises no error. It is reported in the result's `ok` and `problems`.
    """
    check(config)
    first, *others = open_folders(config, takes_snapshot=True)
    try:
        other_results = [_verify_folder(folder, None, config) for folder in others]
        result = _verify_folder(first, config.snapshot, config)
    except Deferred:  # With `task.index`, this process has read its share, and others have not yet read theirs.
        return VerifyResult(output=first.root, snapshot=0, ok=True, problems=[], remedy=None, is_share=True)
    return _combine(result, other_results) if others else result


def _verify_folder(folder: Folder, number: int | None, config: Config) -> VerifyResult:
    try:
        if isinstance(folder, DerivedFolder):
            return _verify_derived(folder, number, config)
        return _verify_output(folder, number, config)
    except DamagedError as error:  # The state file or the manifest cannot be read, so nothing else can be checked.
        kind = folder.kind if isinstance(folder, DerivedFolder) else "output"
        return VerifyResult(
            output=folder.root, kind=kind, snapshot=number or 0, ok=False, problems=[error.message], remedy=error.remedy
        )


def _verify_output(output: Output, number: int | None, config: Config) -> VerifyResult:
    snapshot = output.snapshot(number)
    faults = list(faults_of_output(output, snapshot, Scanner.of(output.storage, config)))
    _write_damage_marks(output, faults)
    manifest = snapshot.manifest
    return VerifyResult(
        output=output.root,
        snapshot=snapshot.number,
        ok=not faults,
        parts=len(manifest.parts),
        documents=manifest.documents,
        tokens=manifest.tokens,
        problems=[fault.message for fault in faults],
        remedy="The next run makes the damaged files again, as far as the corpus still has their text."
        if faults
        else None,
    )


def _verify_derived(folder: DerivedFolder[Any], number: int | None, config: Config) -> VerifyResult:
    manifest = folder.manifest(folder.choose(number))
    faults = list(faults_of_derived(folder, manifest, Scanner.of(folder.storage, config)))
    _write_damage_marks(folder, faults)
    # The folder's outputs may have moved. These keys say where to, unless `output.dir` names the folder itself.
    locations = {name: source.dir or "" for name, source in config.mix.sources.items()}
    if folder.key != "output.dir":
        locations.setdefault("output", config.output.dir or "")  # Without a mix, the one source has this name.
    problems = [*(fault.message for fault in faults), *purged_documents(folder, manifest, locations)]
    return VerifyResult(
        output=folder.root,
        kind=folder.kind,
        snapshot=manifest.number,
        ok=not problems,
        parts=len(manifest.files),
        problems=problems,
        remedy=f"To make {folder.root} anew, run `{folder.kind}` again." if problems else None,
    )


def _write_damage_marks(folder: Folder, faults: list[Fault]) -> None:
    try:
        for mark in {fault.mark for fault in faults if fault.mark}:
            with folder.storage.working():
                write(folder.storage, mark, b"")
    except OSError as error:  # A read-only folder can still be verified.
        log.warning("the damage could not be marked for the next run: %s", error.strerror)


def _combine(first: VerifyResult, others: list[VerifyResult]) -> VerifyResult:
    """Return one result for several folders. Each problem is prefixed with its folder."""
    problems = []
    remedies = []
    for result in (first, *others):
        problems += [f"{result.output}: {problem}" for problem in result.problems]
        if result.remedy:
            remedies.append(result.remedy)
    return msgspec.structs.replace(
        first,
        ok=not problems,
        others=[result.output for result in others],
        problems=problems,
        remedy=" ".join(remedies) or None,
    )
