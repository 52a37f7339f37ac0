"""Publish a snapshot: write it whole under snapshots/, then replace state.json. That is the commit.

The other files at the top of the output are copies that follow the commit. Our own commands read
only the snapshot that state.json names, and the next run mends copies that a crash left stale.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from pipeline.errors import BusyError
from pipeline.progress import log
from pipeline.store.disk import DiskStorage
from pipeline.store.manifest import Manifest, StoredFile
from pipeline.store.output import (
    DAMAGE,
    MANIFEST,
    NO_ROWS,
    REJECTS,
    REPORT,
    SOURCES,
    STATE,
    STATS,
    TOKENS,
    VALIDATION,
    Output,
    State,
    snapshot_folder,
    to_json,
)
from pipeline.store.parts import blocks_of, checksum_of
from pipeline.store.storage import Storage, stage, write
from pipeline.tokenizer.files import CHAT_TEMPLATE
from pipeline.version import FORMAT_VERSION

INFO = "dataset_info.json"
# Every name that a snapshot's folder can hold. `gc` deletes no others.
SNAPSHOT_FILES = (
    STATE,
    INFO,
    VALIDATION,
    STATS,
    REJECTS,
    TOKENS,
    SOURCES,
    "tokenizer/tokenizer.json",
    "tokenizer/tokenizer_config.json",
    f"tokenizer/{CHAT_TEMPLATE}",
    NO_ROWS,
    REPORT,
    DAMAGE,
    MANIFEST,
)


def dataset_state(files: list[str], fingerprint: str) -> dict[str, object]:
    """What `datasets.load_from_disk` needs. It caches a user's `.map()` by the fingerprint."""
    return {
        "format_version": FORMAT_VERSION,
        "_data_files": [{"filename": name} for name in files],
        "_fingerprint": fingerprint,
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }


def stream(storage: Storage, path: str) -> Iterator[bytes]:
    with storage.open(path) as file:
        yield from blocks_of(file)


def describe_file(local: Path) -> StoredFile:
    with local.open("rb") as file:
        return StoredFile(local.stat().st_size, checksum_of(blocks_of(file)))


def next_number(output: Output, state: State) -> int:
    """On disk the lock is firm, so the remains of a publish that crashed can be cleared away."""
    storage, number = output.storage, (state.current or 0) + 1
    if isinstance(storage, DiskStorage) and not output.is_pinned(number):
        storage.delete(f"{snapshot_folder(number)}/{name}" for name in SNAPSHOT_FILES)
    while storage.read(f"{snapshot_folder(number)}/{MANIFEST}") is not None:
        number += 1
    return number


def publish(output: Output, state: State, manifest: Manifest, staged: dict[str, Path]) -> None:
    """`staged` has a scratch file for everything in the snapshot but its manifest and state."""
    storage, folder = output.storage, snapshot_folder(manifest.snapshot)
    lost = BusyError(f"Another run published to {output.root} first.", "Run again. The finished parts are kept.")
    manifest_json = to_json(manifest)
    # Writing the manifest claims the number, so two publishers never share a folder.
    if not storage.swap(f"{folder}/{MANIFEST}", manifest_json, None):
        raise lost
    # The copies are staged before the commit, so that a full disk cannot strike between the two.
    copies = {
        name: Path(shutil.copyfile(local, storage.scratch())) for name, local in staged.items() if name != NO_ROWS
    }
    copies[MANIFEST] = stage(storage, manifest_json)
    for name, local in staged.items():
        storage.put(local, f"{folder}/{name}")
    paths = [part.path for part in manifest.parts] or [f"{folder}/{NO_ROWS}"]  # `datasets` needs a file
    write(
        storage, f"{folder}/{STATE}", to_json(dataset_state([f"../../{path}" for path in paths], manifest.fingerprint))
    )
    storage.put(copies.pop(INFO), INFO)
    commit = dataset_state(paths, manifest.fingerprint) | {"snapshots": [*state.history, manifest.snapshot]}
    if not storage.swap(STATE, to_json(commit), state.version):
        raise lost
    _put_copies(storage, copies)


def _put_copies(storage: Storage, copies: dict[str, Path]) -> None:
    """The manifest goes last: while it is stale, the others may be."""
    if f"tokenizer/{CHAT_TEMPLATE}" not in copies:
        storage.delete([f"tokenizer/{CHAT_TEMPLATE}"])
    for name in sorted(copies, key=lambda name: name == MANIFEST):
        storage.put(copies[name], name)


def is_whole(output: Output, manifest: Manifest) -> bool:
    """Whether the snapshot's own files are all there, at their sizes, and `verify` has no complaint."""
    folder = snapshot_folder(manifest.snapshot)
    sizes = {path.removeprefix(f"{folder}/"): entry.size for path, entry in output.storage.files(folder).items()}
    return (
        DAMAGE not in sizes and STATE in sizes and all(sizes.get(n) == file.bytes for n, file in manifest.files.items())
    )


def damaged_copies(storage: Storage, manifest: Manifest, unread: str = "") -> list[str]:
    """The files at the top of the output that are not what the manifest says."""
    present = {*storage.children(), *storage.files("tokenizer")}
    return [
        name
        for name, file in manifest.files.items()
        if name not in (NO_ROWS, unread)
        and (name not in present or checksum_of(stream(storage, name)) != file.checksum)
    ]


def mend_copies(output: Output, manifest: Manifest) -> None:
    storage, folder = output.storage, snapshot_folder(manifest.snapshot)
    names = [name for name in (*manifest.files, REPORT, MANIFEST) if name != NO_ROWS]
    present = {*storage.children(), *storage.files("tokenizer")}
    is_stale = not present.issuperset(names) or storage.read(MANIFEST) != storage.read(f"{folder}/{MANIFEST}")
    if is_stale or damaged_copies(storage, manifest, unread=REJECTS):  # that file can be huge
        log.warning("restoring the files at the top of %s from %s", output.root, folder)
        sources = storage.files(folder)
        _put_copies(
            storage, {n: stage(storage, stream(storage, f"{folder}/{n}")) for n in names if f"{folder}/{n}" in sources}
        )
