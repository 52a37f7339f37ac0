"""`pipeline.load`: open a snapshot of an output or a pack with `datasets`.

It does two things that `datasets.load_from_disk` does not. It checks the sizes of the files, since an Arrow stream that
is cut between two batches would load without an error. And from a bucket, it downloads the files of just one snapshot,
where `datasets` would download the whole folder and could not follow a snapshot's `../` paths.
"""

import os
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError, DamagedError
from pipeline.output.derived import DerivedFolder
from pipeline.output.output import Output
from pipeline.output.recipe import digest
from pipeline.progress import Progress
from pipeline.storage.disk import DiskStorage
from pipeline.storage.parts import Part, checked_blocks
from pipeline.storage.storage import Storage, stream, write

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

_REMEDY = "Run `tokenmill verify`, and then the command that made the folder."


def load(dir: str | os.PathLike[str], snapshot: int | None = None) -> "Dataset | DatasetDict":
    """Return the rows of the current snapshot, or of an earlier one, memory-mapped.

    An output gives a `Dataset`, and a pack a `DatasetDict` of its splits. Files from S3 are kept in the cache of
    `datasets`, so each is downloaded once.
    """
    import datasets

    derived = DerivedFolder.open(os.fspath(dir))
    if derived is not None and derived.kind == "pack":
        storage = derived.storage
        subfolder, files = _pack_files(derived, snapshot)
    else:
        found = Output(os.fspath(dir)).snapshot(snapshot)
        storage = found.storage
        subfolder, files = found.folder, found.files_to_load()

    if storage.folder is None:
        cache = DiskStorage(os.path.join(datasets.config.HF_DATASETS_CACHE, "tokenmill", digest(storage.root)))
        _download(files, storage, cache)
        storage = cache
    for file in files:
        if not _has_its_size(storage, file):
            raise DamagedError(f"{storage.root}/{file.path} is missing or damaged.", _REMEDY)
    return datasets.load_from_disk(f"{storage.folder}/{subfolder}", keep_in_memory=False)


def _pack_files(pack: DerivedFolder[Any], snapshot: int | None) -> tuple[str, list[Part]]:
    """Return the subfolder from which `datasets` opens a pack's snapshot, and the files that it needs."""
    manifest = pack.manifest(pack.choose(snapshot))
    if not manifest.snapshot_files:
        raise ConfigError(
            f"{pack.root} was written by an earlier release, and its snapshots have no folders yet.",
            f"Open it with `datasets.load_from_disk`, or convert it with `tokenmill pin pack.dir={pack.root}`.",
        )
    rows = [manifest.part(path) for path in manifest.shared_files if path.endswith(".arrow")]
    return manifest.folder, [*rows, *manifest.snapshot_parts()]


def _download(files: list[Part], source: Storage, cache: Storage) -> None:
    # An Arrow file is named after its content. The small files are not, so they are always fetched again.
    missing = [file for file in files if not (file.path.endswith(".arrow") and _has_its_size(cache, file))]
    with cache.working(), Progress("downloading", sum(file.bytes for file in missing)) as progress:
        for file in missing:
            # The first release stored no checksums of a pack's files.
            blocks = checked_blocks(source, file, _REMEDY) if file.checksum else stream(source, file.path)
            write(cache, file.path, blocks)
            progress.advance(file.bytes)


def _has_its_size(local: Storage, file: Part) -> bool:
    assert local.folder is not None
    path = local.folder / file.path
    return path.is_file() and path.stat().st_size == file.bytes
