"""Publish a snapshot of an output, and keep the copies at the top of the output in step with it.

`publish` follows the four steps that `store.py` lists. The parts are in place before it starts, since the tasks that
made them wrote them there.

The files at the top, other than state.json, are a convenience for people: `out/stats.json` is a copy of
`out/snapshots/N/stats.json`. They are replaced one by one after the commit, and the manifest comes last. Our own
commands read only the snapshot's folder, so stale copies after a crash mislead none of them. The next run repairs them.
"""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from pipeline.errors import DamagedError
from pipeline.output import legacy
from pipeline.output.manifest import Manifest, StoredFile
from pipeline.output.output import Output
from pipeline.output.padding import seal_padded
from pipeline.output.snapshot import NO_ROWS, PROFILES, REJECTS, REPORT, Snapshot
from pipeline.output.state import INFO, STATE, DatasetState, Head
from pipeline.output.store import MANIFEST, damage_mark
from pipeline.storage.parts import stored_checksum
from pipeline.storage.sealed import checksum_of, decode_or_none, to_json
from pipeline.storage.storage import blocks_of, stream, write

_TOKENIZER_FILE = r"tokenizer/(tokenizer(_config)?\.json|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja)"
# Every name that we write into a snapshot's folder. Files of other names are the user's, and are never deleted.
SNAPSHOT_FILE = re.compile(
    r"(state|dataset_info|validation|stats|manifest)\.json|(tokens|sources|profiles)\.parquet|rejects\.jsonl"
    rf"|empty\.arrow|report\.html|damaged|{_TOKENIZER_FILE}"
)


def publish(output: Output, head: Head, manifest: Manifest, replaces: str | None, staged: dict[str, Path]) -> None:
    """Write a snapshot and commit it. Raises BusyError if the output has changed since `head` was read.

    The manifest's number and `replaces` come from `Output.next_number`. `staged` maps the name of each file of the
    snapshot, except its manifest and state.json, to a scratch file with the content.
    """
    storage = output.storage
    snapshot = Snapshot(storage, manifest)
    output.require_format(manifest.required_format)
    output.reserve(snapshot.number, seal_padded(manifest, snapshot.number), replaces)
    if replaces:
        _delete_abandoned_files(snapshot)

    for name, local in staged.items():
        storage.put(local, f"{snapshot.folder}/{name}")
    write(storage, f"{snapshot.folder}/{STATE}", to_json(snapshot.dataset_state))
    # `datasets` needs this beside state.json from the moment of the first commit.
    write(storage, INFO, snapshot.read(INFO))

    output.commit(head, snapshot.number, DatasetState.of(snapshot.data_files, manifest.fingerprint))
    repair_copies(output)


def _delete_abandoned_files(snapshot: Snapshot) -> None:
    """Delete what a killed run left in the folder whose number this snapshot takes over."""
    for path in snapshot.storage.files(snapshot.folder):
        name = path.removeprefix(f"{snapshot.folder}/")
        if name != MANIFEST and SNAPSHOT_FILE.fullmatch(name):
            snapshot.storage.delete([path])


def repair_copies(output: Output) -> None:
    """Make the files at the top of the output equal to those of the current snapshot.

    If another run commits meanwhile, we may have put older copies over its newer ones. So this repeats until the
    snapshot that it has copied is still the current one.
    """
    copied = None
    while True:
        current = output.head().current
        if current is None or current == copied:
            return
        with suppress(FileNotFoundError, DamagedError):  # A later `gc` may have deleted that snapshot already.
            _copy_to_top(Snapshot.open(output.storage, current))
        copied = current


def _copy_to_top(snapshot: Snapshot) -> None:
    storage = snapshot.storage
    # The rejects can be huge, so they are not compared. They are copied if they are missing, or the manifest differs.
    names = differing_copies(snapshot, compare_rejects=False)
    if MANIFEST in names and REJECTS not in names:
        names.insert(0, REJECTS)
    # A template of an earlier tokenizer must not stay beside the new one.
    for path in storage.files("tokenizer"):
        if path not in snapshot.manifest.files and re.fullmatch(_TOKENIZER_FILE, path):
            storage.delete([path])
    # Nor must a file that this snapshot lacks, as after a rollback to one of an earlier release.
    if PROFILES not in snapshot.manifest.files and PROFILES in storage.children():
        storage.delete([PROFILES])
    for name in names:
        write(storage, name, stream(storage, f"{snapshot.folder}/{name}"))


def differing_copies(snapshot: Snapshot, *, compare_rejects: bool = True) -> list[str]:
    """Return the files at the top of the output that are missing or differ from the snapshot's, the manifest last."""
    storage = snapshot.storage
    skipped = {NO_ROWS}  # This file has no copy.
    if not compare_rejects and REJECTS in storage.children():
        skipped.add(REJECTS)
    differing = []
    for name, file in snapshot.manifest.files.items():
        if name not in skipped and stored_checksum(storage, name) != file.checksum:
            differing.append(name)
    for name in (REPORT, MANIFEST):  # The manifest has no checksums of these two.
        if storage.read(name) != storage.read(f"{snapshot.folder}/{name}"):
            differing.append(name)
    return differing


def is_being_copied(snapshot: Snapshot) -> bool:
    """Return whether the run that committed the snapshot has yet to finish the copies, or was killed before it did."""
    data = snapshot.storage.read(MANIFEST)
    if data is None:
        return snapshot.manifest.previous is None
    at_top = decode_or_none(data, Manifest, partial(legacy.manifest, snapshot.storage))
    return at_top is not None and at_top.snapshot < snapshot.number


def is_intact(snapshot: Snapshot) -> bool:
    """Return whether the files in the snapshot's folder are intact, and `verify` has not marked it as damaged."""
    present = snapshot.storage.files(snapshot.folder)
    expected = snapshot.manifest.files
    if damage_mark(snapshot.number) in present:
        return False
    # The rejects can be huge, so only their size is checked.
    rejects = present.get(f"{snapshot.folder}/{REJECTS}")
    if rejects is None or REJECTS not in expected or rejects.size != expected[REJECTS].bytes:
        return False
    return all(snapshot.has(name) for name in (STATE, *expected) if name != REJECTS)


def describe_file(local: Path) -> StoredFile:
    """Return a scratch file's size and checksum, for the manifest."""
    with local.open("rb") as file:
        return StoredFile(local.stat().st_size, checksum_of(blocks_of(file)))
