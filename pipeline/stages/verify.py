"""`verify`: read a snapshot in full and check it against its manifest."""

from pipeline.checks import check
from pipeline.config import Config
from pipeline.errors import DamagedError
from pipeline.progress import log
from pipeline.stages.results import VerifyResult
from pipeline.store.output import Output
from pipeline.store.storage import write
from pipeline.tokenizing.faults import find_faults


def verify(config: Config) -> VerifyResult:
    """Damage does not raise: see `ok`. What is damaged gets a mark, so that the next run remakes it."""
    check(config)
    output = Output(config.output.dir)
    try:
        snapshot = output.snapshot(config.snapshot)
    except DamagedError as error:
        return VerifyResult(
            output=output.root, snapshot=config.snapshot or 0, ok=False, problems=[error.message], remedy=error.remedy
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
