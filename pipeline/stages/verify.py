"""`verify`: read a snapshot, a pack or an export in full, and check it against what was recorded of it."""

import msgspec

from pipeline.checks import check
from pipeline.config import Config
from pipeline.errors import ConfigError, DamagedError
from pipeline.packing.faults import damaged_files, purged_documents
from pipeline.progress import log
from pipeline.stages.results import VerifyResult
from pipeline.store.derived import read_record
from pipeline.store.output import Output, open_storage
from pipeline.store.storage import write
from pipeline.tokenizing.faults import find_faults


def verify(config: Config) -> VerifyResult:
    """Damage does not raise: see `ok`. Beside an output, a pack or an export that is not made yet is passed over."""
    check(config)
    root, folders = config.output.dir, list(filter(None, [config.pack.dir, config.export.dir, config.select.dir]))
    given = {"output": root or ""} | {name: source.dir or "" for name, source in config.mix.sources.items()}
    derived = list(filter(None, (_verify_derived(folder, given) for folder in folders)))
    if root or not folders:
        first = (root and _verify_derived(root, given | {"output": ""})) or _verify_output(
            Output(root), config.snapshot
        )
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


def _verify_derived(folder: str, given: dict[str, str]) -> VerifyResult | None:
    storage = open_storage(folder)
    try:
        record = read_record(storage, dict)
    except DamagedError as error:
        return VerifyResult(output=storage.root, snapshot=0, ok=False, problems=[error.message], remedy=error.remedy)
    if record is None:
        return None
    damage = list(damaged_files(storage, record))
    problems = [*damage, *purged_documents(storage, record, given, is_whole=not damage)]
    return VerifyResult(
        output=storage.root,
        kind=record.kind,
        snapshot=record.snapshot,
        ok=not problems,
        parts=len(record.files),
        problems=problems,
        remedy=f"To make {storage.root} anew, delete it and run `{record.kind}` again." if problems else None,
    )


def _verify_output(output: Output, number: int | None) -> VerifyResult:
    """What is damaged gets a mark, so that the next run remakes it."""
    try:
        snapshot = output.snapshot(number)
    except DamagedError as error:
        return VerifyResult(
            output=output.root, snapshot=number or 0, ok=False, problems=[error.message], remedy=error.remedy
        )
    faults, manifest = list(find_faults(output, snapshot)), snapshot.manifest
    try:
        if marks := {fault.mark for fault in faults if fault.mark}:
            with output.storage.working():
                for mark in marks:
                    write(output.storage, mark, b"")
    except OSError as error:
        log.warning("the damage could not be marked for the next run: %s", error.strerror)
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
