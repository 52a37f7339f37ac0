"""Publish a snapshot: write it whole under snapshots/, then replace state.json. That is the commit.

The other files at the top of the output are copies that follow the commit. Our own commands read
only the snapshot that state.json names, and the next run mends copies that a crash left stale.
"""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from pipeline.errors import BusyError, DamagedError
from pipeline.output import legacy
from pipeline.output.manifest import Manifest, StoredFile
from pipeline.output.output import Output
from pipeline.output.snapshot import DAMAGE, MANIFEST, NO_ROWS, REJECTS, REPORT, Snapshot, snapshot_folder
from pipeline.output.state import INFO, STATE, DatasetState, Head, OutputState
from pipeline.storage.parts import stored_checksum
from pipeline.storage.sealed import checksum_of, decode_or_none, seal, to_json
from pipeline.storage.storage import blocks_of, has_ended, stream, write

_TOKENIZER_FILE = r"tokenizer/(tokenizer(_config)?\.json|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja)"
# Every name that a snapshot's folder can hold. `gc` deletes no others.
SNAPSHOT_FILE = re.compile(
    r"(state|dataset_info|validation|stats|manifest)\.json|(tokens|sources)\.parquet|rejects\.jsonl|empty\.arrow"
    rf"|report\.html|damaged|{_TOKENIZER_FILE}"
)


def describe_file(local: Path) -> StoredFile:
    with local.open("rb") as file:
        return StoredFile(local.stat().st_size, checksum_of(blocks_of(file)))


def next_number(output: Output, head: Head) -> tuple[int, str | None]:
    """A number that nobody else writes to or deletes, and the version of the manifest that it has, if any.

    A folder is used again only if the publisher that left it is certain to be dead.
    """
    number = max([head.current or 0, *head.dropped]) + 1
    while stored := output.storage.read_versioned(f"{snapshot_folder(number)}/{MANIFEST}"):
        left = decode_or_none(stored[0], Manifest)
        # Its publisher may also have committed it, and ended, since `head` was read.
        if left and has_ended(left.writer) and not output.is_pinned(number) and _is_latest(output, head):
            return number, stored[1]
        number += 1
    return number, None


def _is_latest(output: Output, head: Head) -> bool:
    latest = output.head(forgiving=True)
    return latest.version == head.version or head.allows(latest)


def publish(output: Output, head: Head, manifest: Manifest, replaces: str | None, staged: dict[str, Path]) -> None:
    """`staged` has a scratch file for everything in the snapshot but its manifest and state."""
    storage = output.storage
    snapshot = Snapshot(output.storage, manifest)
    folder = snapshot.folder
    manifest_json = seal(manifest)
    if manifest.is_of_newest_format:
        output.require_format(2)
    # Writing the manifest claims the number, so two publishers never share a folder.
    if not storage.swap(f"{folder}/{MANIFEST}", manifest_json, replaces):
        raise BusyError(f"Another run published to {output.root} first.", "Run again. The finished parts are kept.")
    if replaces:
        left = (path.removeprefix(f"{folder}/") for path in storage.files(folder))
        storage.delete(f"{folder}/{name}" for name in left if name != MANIFEST and SNAPSHOT_FILE.fullmatch(name))
    for name, local in staged.items():
        storage.put(local, f"{folder}/{name}")
    write(storage, f"{folder}/{STATE}", to_json(snapshot.dataset_state))
    write(storage, INFO, snapshot.read(INFO))
    rows = DatasetState.of(snapshot.data_files, manifest.fingerprint)

    def committed(latest: Head) -> OutputState:
        return msgspec.structs.replace(
            latest.state or OutputState(data_files=[], fingerprint="", snapshots=[]),
            data_files=rows.data_files,
            fingerprint=rows.fingerprint,
            snapshots=[*latest.history, manifest.snapshot],
        )

    output.change(head, committed)
    mend_copies(output)


def is_whole(snapshot: Snapshot) -> bool:
    """Whether the snapshot's own files are sound, and `verify` has no complaint. The rejects can be huge."""
    present = snapshot.storage.files(snapshot.folder)
    files = snapshot.manifest.files
    rejects = present.get(f"{snapshot.folder}/{REJECTS}")
    if f"{snapshot.folder}/{DAMAGE}" in present or rejects is None or REJECTS not in files:
        return False
    return rejects.size == files[REJECTS].bytes and all(snapshot.has(n) for n in (STATE, *files) if n != REJECTS)


def differing_copies(snapshot: Snapshot, unread: str = "") -> list[str]:
    """The files at the top of the output that are not those of the snapshot. The manifest comes last."""
    storage = snapshot.storage
    present = storage.children()
    differing = []
    for name, file in snapshot.manifest.files.items():
        is_skipped = name == NO_ROWS or (name == unread and name in present)
        if not is_skipped and stored_checksum(storage, name) != file.checksum:
            differing.append(name)
    return differing + [n for n in (REPORT, MANIFEST) if storage.read(n) != storage.read(f"{snapshot.folder}/{n}")]


def is_being_copied(snapshot: Snapshot) -> bool:
    """Whether a run is still at the copies, or was killed there: the manifest at the top is an earlier one, or none."""
    data = snapshot.storage.read(MANIFEST)
    copy = decode_or_none(data, Manifest, partial(legacy.manifest, snapshot.storage))
    return copy.snapshot < snapshot.number if copy else data is None and snapshot.manifest.previous is None


def mend_copies(output: Output) -> None:
    """Again if a later commit came between, since a paused process may just have put its copies over that one's."""
    storage = output.storage
    copied = None
    while (current := output.head().current) not in (None, copied):
        copied = current
        with suppress(FileNotFoundError, DamagedError):  # that snapshot may have been collected in turn
            snapshot = Snapshot.open(storage, current or 0)
            names = differing_copies(snapshot, unread=REJECTS)
            own = snapshot.manifest.files
            storage.delete(n for n in storage.files("tokenizer") if n not in own and re.fullmatch(_TOKENIZER_FILE, n))
            for name in dict.fromkeys([REJECTS, *names] if MANIFEST in names else names):
                write(storage, name, stream(storage, f"{snapshot.folder}/{name}"))
