"""Publish a job's files as a new snapshot of a derived folder.

The job's tasks have written their files under `.tokenmill/work`. The steps are those of `output/store.py`:

1. Reserve a number, by writing the manifest. From here on, all the new files are known to be ours.
2. Copy the shared files into place, and write the snapshot's folder. No reader looks at them yet.
3. Commit. A pack's `snapshots/N/` now counts, but the top of the folder still shows the previous result.
4. Replace the files of fixed name at the top, tokenmill.json among them. This makes the snapshot the current one.

After a crash before the end of step 4, the work files are still there. The next job finds the receipts of all its
tasks, and only publishes again, under the next number.

On most disks, step 4 is atomic. A bucket, or a disk without symbolic links, replaces one file at a time. There, a
reader must not get half of each result, so the files from which it starts are deleted first and written last.
"""

from collections.abc import Callable

from msgspec.structs import replace

from pipeline.config import MARKER
from pipeline.errors import BusyError
from pipeline.output.derived import pack_files
from pipeline.output.derived.card import CARD
from pipeline.output.derived.folder import MEGATRON_CACHE, WORK, DerivedFolder
from pipeline.output.derived.manifest import DerivedManifest, F, Files, is_shared
from pipeline.output.padding import padded, seal_padded
from pipeline.output.state import STATE, Head
from pipeline.output.store import SNAPSHOTS
from pipeline.storage.parts import Part
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import Storage, write

# The files of fixed name that hold rows, or say where they are.
_ROW_FILE_SUFFIXES = (STATE, ".bin", ".idx", ".ds", ".index", ".npy", ".gz")


def publish(
    folder: DerivedFolder[F],
    before: DerivedManifest[F] | None,
    draft: DerivedManifest[F],
    files: Files,
    is_entry: Callable[[str], bool],
) -> DerivedManifest[F]:
    """Publish `files`, and return their manifest, which is `draft` with its number and its lists of files.

    `before` is the current result as the job found it. If another has replaced it since, this raises BusyError.
    `is_entry` says whether a reader starts from a file, as it does from a Megatron export's `.idx`.
    """
    storage = folder.storage
    folder.upgrade()
    head = folder.head()
    _require_no_other_writer(folder, head, before, files)
    number, _ = folder.next_number(head)
    manifest, files, snapshot_contents = _complete(replace(draft, number=number), files)
    sealed_manifest = seal_padded(manifest, number)

    # Step 1: reserve the number.
    folder.reserve(number, sealed_manifest)

    # Step 2: write what no reader looks at yet.
    sources = {path: _work_file(storage, manifest, path, file) for path, file in files.items()}
    storage.copy_many({path: sources[path] for path in manifest.shared_files})
    for name, content in snapshot_contents.items():
        write(storage, f"{manifest.folder}/{name}", content)

    # Step 3: commit.
    folder.commit(head, number)

    # Step 4: switch the top of the folder.
    at_top = {path: sources[path] for path in manifest.fixed_files}
    if manifest.kind == "pack":
        card = pack_files.card_for_top(manifest, storage.read(CARD), folder.root)
        at_top[CARD] = _work_file(storage, manifest, CARD, card)
    at_top[MARKER] = _work_file(storage, manifest, MARKER, sealed_manifest)
    obsolete = _obsolete_at_top(folder, manifest)
    if not storage.replace_together(at_top, obsolete):
        _replace_one_by_one(storage, at_top, obsolete, is_entry)
    return manifest


def _require_no_other_writer(
    folder: DerivedFolder[F], head: Head, before: DerivedManifest[F] | None, files: Files
) -> None:
    """Raise if another job has published since `before` was read, or if a `gc` is deleting files that we need.

    The job holds the lock, but a lock can lapse. It must not replace a result that it has not seen, because it chose
    its validation documents to agree with those of `before`.
    """
    current = folder.read()
    present_number = current.number if current else None
    expected_number = before.number if before else None
    if present_number != expected_number:
        raise BusyError(f"Another `{folder.kind}` is writing to {folder.root}.", "Run again when it has ended.")
    for deletion in head.deletions:
        if deletion.may_be_running() and not files.keys().isdisjoint(deletion.units):
            raise BusyError(
                f"A gc is deleting files of {folder.root} that this result needs again.", "Run again when it has ended."
            )


def _complete(draft: DerivedManifest[F], job_files: Files) -> tuple[DerivedManifest[F], Files, dict[str, bytes]]:
    """Return the final manifest, all the files that it lists for the top, and those for the snapshot's folder."""
    files = dict(job_files)
    snapshot_contents = {}
    if draft.kind == "pack":
        # A pack's small files are made from its manifest, so it must list the job's files already.
        draft = _with_files(draft, files)
        snapshot_contents = pack_files.for_snapshot_folder(draft)
        for path in draft.fixed_files:  # These are the tokenizer and the token counts.
            content = files[path]
            assert isinstance(content, bytes)
            snapshot_contents[path] = content
        draft = pack_files.with_snapshot_files(draft, snapshot_contents)
        files |= pack_files.for_top(draft)
    for path, file in files.items():
        if isinstance(file, bytes):
            files[path] = padded(path, file, draft.number)
    return _with_files(draft, files), files, snapshot_contents


def _with_files(manifest: DerivedManifest[F], files: Files) -> DerivedManifest[F]:
    sizes = {}
    checksums = {}
    for path, file in files.items():
        sizes[path] = file.bytes if isinstance(file, Part) else len(file)
        checksums[path] = file.checksum if isinstance(file, Part) else checksum_of([file])
    return replace(manifest, files=sizes, checksums=checksums)


def _work_file(storage: Storage, manifest: DerivedManifest[F], path: str, file: Part | bytes) -> str:
    """Return the work file from which `path` can be copied. Content that is still in memory is written to one."""
    if isinstance(file, Part):
        return file.path
    work_path = f"{WORK}/publishing-{manifest.number}/{path}"
    write(storage, work_path, file)
    return work_path


def _obsolete_at_top(folder: DerivedFolder[F], new: DerivedManifest[F]) -> list[str]:
    """Return the files of fixed name that only earlier results have, such as those of a split that is gone.

    Megatron's caches are among them. It finds those by the data's path, and would use them for the new data.
    """
    earlier: set[str] = set()
    for manifest in folder.manifests().values():
        earlier.update(manifest.files, manifest.pending or ())
    obsolete = []
    for path in folder.storage.files():
        if path in new.files or is_shared(path) or path.startswith(f"{SNAPSHOTS}/"):
            continue
        if path in earlier or MEGATRON_CACHE.fullmatch(path):
            obsolete.append(path)
    return obsolete


def _replace_one_by_one(
    storage: Storage, sources: dict[str, str], obsolete: list[str], is_entry: Callable[[str], bool]
) -> None:
    paths = [*sources, *obsolete]
    # A pack with one split has a single file that names its rows, so it can stay open throughout.
    if sum(path.endswith(_ROW_FILE_SUFFIXES) for path in paths) > 1:
        storage.delete(filter(is_entry, paths))
    entries = {path: source for path, source in sources.items() if is_entry(path)}
    others = {path: source for path, source in sources.items() if path not in entries and path != MARKER}
    storage.copy_many(others)
    storage.copy_many(entries)
    storage.delete(obsolete)
    storage.copy(sources[MARKER], MARKER)
