"""`verify`: read a snapshot in full and check it against its manifest."""

from collections.abc import Iterator

import msgspec

from pipeline.config import Config, check
from pipeline.errors import DamagedError
from pipeline.progress import Progress, log
from pipeline.stages.results import VerifyResult
from pipeline.stats.counts import Counts
from pipeline.store.manifest import Manifest
from pipeline.store.output import DAMAGE, MANIFEST, STATE, STATS, Output, snapshot_folder
from pipeline.store.parts import PARTS, Part, checksum_of, damage_path, owner_of, parse_receipt, receipt_path
from pipeline.store.publish import damaged_copies, stream
from pipeline.store.reading import read_ids
from pipeline.store.storage import Entry, write


def verify(config: Config) -> VerifyResult:
    """Damage does not raise: see `ok`. What is damaged gets a mark, so that the next run remakes it."""
    check(config)
    output = Output(config.output.dir)
    manifest = output.manifest(config.snapshot)
    files = output.storage.files(PARTS)
    problems: list[tuple[str, str]] = []  # the mark to leave, and what is wrong
    with Progress("verifying", sum(part.bytes for part in manifest.parts)) as progress:
        for part in manifest.parts:
            if fault := _part_fault(output, part, files.get(part.path), manifest.tokenizer.size):
                problems.append((damage_path(str(owner_of(part.path))), f"{part.path} {fault}"))
            progress.advance(part.bytes)
    problems += _receipt_faults(output, manifest, files)
    problems += [
        (f"{snapshot_folder(manifest.snapshot)}/{DAMAGE}", fault) for fault in _snapshot_faults(output, manifest)
    ]
    problems += [(f"{snapshot_folder(manifest.snapshot)}/{DAMAGE}", fault) for fault in _copy_faults(output, manifest)]
    if problems:
        try:
            with output.storage.working():
                for mark in {mark for mark, _ in problems}:
                    write(output.storage, mark, b"")
        except OSError as error:
            log.warning("the damage could not be marked for the next run: %s", error.strerror)
    return VerifyResult(
        output=output.root,
        snapshot=manifest.snapshot,
        ok=not problems,
        parts=len(manifest.parts),
        documents=manifest.documents,
        tokens=manifest.tokens,
        problems=[problem for _, problem in problems],
    )


def _part_fault(output: Output, part: Part, entry: Entry | None, vocabulary_size: int) -> str | None:
    if entry is None:
        return "is missing"
    if entry.size != part.bytes:
        return f"has {entry.size:,} bytes, not {part.bytes:,}"
    rows = tokens = largest = 0
    try:
        for ids, lengths in read_ids(output, part):
            rows, tokens, largest = (rows + len(lengths), tokens + len(ids), max(largest, int(ids.max(initial=0))))
    except DamagedError:
        return "does not have its checksum"
    if (rows, tokens) != (part.rows, part.tokens):
        return f"has {rows:,} rows and {tokens:,} tokens, not {part.rows:,} and {part.tokens:,}"
    if largest >= vocabulary_size:
        return f"has the id {largest}, and the tokenizer's largest is {vocabulary_size - 1}"
    return None


def _receipt_faults(output: Output, manifest: Manifest, files: dict[str, Entry]) -> Iterator[tuple[str, str]]:
    stored = output.storage.read_many(map(receipt_path, manifest.units))
    for id, receipt in zip(manifest.units, map(parse_receipt, stored), strict=True):
        try:
            sources = msgspec.json.decode(receipt.counts, type=Counts).sources if receipt else None
        except ValueError:
            sources = None
        if receipt is None or sources is None or sum(s.tokens for s in sources) != sum(p.tokens for p in receipt.parts):
            yield damage_path(id), f"{receipt_path(id)} is missing or corrupt"
        elif (bad := receipt.rejects) and (
            bad.path not in files or checksum_of(stream(output.storage, bad.path)) != bad.checksum
        ):
            yield damage_path(id), f"{bad.path} is missing or corrupt"


def _snapshot_faults(output: Output, manifest: Manifest) -> Iterator[str]:
    folder = snapshot_folder(manifest.snapshot)
    present = output.storage.files(folder)
    for name, file in manifest.files.items():
        path = f"{folder}/{name}"
        if path not in present or checksum_of(stream(output.storage, path)) != file.checksum:
            yield f"{path} is missing or does not have its checksum"
    totals = sum(part.rows for part in manifest.parts), sum(part.tokens for part in manifest.parts)
    if totals != (manifest.documents, manifest.tokens):
        yield (
            f"the manifest's parts add up to {totals[0]:,} documents and {totals[1]:,} tokens, which are not its totals"
        )
    try:
        stats = output.read_json(manifest.snapshot, STATS)
        if (stats["documents"], stats["tokens"]) != (manifest.documents, manifest.tokens):
            yield f"{folder}/{STATS} and the manifest give different totals"
        states = {f"{folder}/{STATE}": output.read_json(manifest.snapshot, STATE)}
        top = msgspec.json.decode(output.storage.read(STATE) or b"")
        if top["snapshots"][-1] == manifest.snapshot:
            states[STATE] = top
        for path, state in states.items():
            listed = [file["filename"].removeprefix("../../") for file in state["_data_files"]]
            if manifest.parts and listed != [part.path for part in manifest.parts]:
                yield f"{path} does not list the manifest's parts"
    except DamagedError as error:
        yield error.message
    except (KeyError, TypeError) as error:
        yield f"a file of {folder} lacks the field {error}"


def _copy_faults(output: Output, manifest: Manifest) -> list[str]:
    """The files at the top of the output, unless a publish is replacing them or was killed doing so."""
    if output.storage.read(MANIFEST) != output.read(manifest.snapshot, MANIFEST):
        return []
    faults = [f"{name} is missing or does not have its checksum" for name in damaged_copies(output.storage, manifest)]
    return faults if faults and output.state(forgiving=True).current == manifest.snapshot else []
