"""Get a snapshot's parts as local files, and read their ids."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from pipeline import arrays
from pipeline.errors import DamagedError
from pipeline.progress import Progress
from pipeline.store.disk import DiskStorage
from pipeline.store.manifest import Manifest
from pipeline.store.output import NO_ROWS, STATE, Output, snapshot_folder
from pipeline.store.parts import Part, blocks_of, checksum_of
from pipeline.store.publish import INFO, stream
from pipeline.store.recipe import digest
from pipeline.store.storage import write


def _damaged(output: Output, part: Part) -> DamagedError:
    return DamagedError(
        f"{output.root}/{part.path} is missing or damaged.",
        "Run `tokenmill verify`, then `tokenmill run` to remake it.",
    )


def local_copy(output: Output, manifest: Manifest) -> Path:
    """A local output folder with this snapshot in it.

    From S3, only the snapshot's parts are downloaded, once, into the cache of `datasets`.
    """
    local = output.storage
    if not isinstance(local, DiskStorage):
        from datasets import config

        local = DiskStorage(os.path.join(config.HF_DATASETS_CACHE, "tokenmill", digest(output.root)))
        _download(output, manifest, local)
    sizes = local.files("parts")
    for part in manifest.parts:  # a part that is cut between two batches would load without an error
        if part.path not in sizes or sizes[part.path].size != part.bytes:
            raise _damaged(output, part)
    return local.folder


def _download(output: Output, manifest: Manifest, cache: DiskStorage) -> None:
    present = cache.files("parts")
    missing = [p for p in manifest.parts if p.path not in present or present[p.path].size != p.bytes]
    with cache.working(), Progress("downloading", sum(part.bytes for part in missing)) as progress:
        for part in missing:
            scratch = cache.scratch()
            try:
                with scratch.open("wb") as file:
                    checksum = checksum_of(block for block in stream(output.storage, part.path) if file.write(block))
            except FileNotFoundError:
                raise _damaged(output, part) from None
            if checksum != part.checksum:
                raise _damaged(output, part)
            cache.put(scratch, part.path)
            progress.advance(part.bytes)
        for name in (INFO, STATE) if manifest.parts else (INFO, NO_ROWS, STATE):
            write(cache, f"{snapshot_folder(manifest.snapshot)}/{name}", output.read(manifest.snapshot, name))


def read_ids(output: Output, part: Part) -> Iterator[tuple[arrays.Ints, arrays.Ints]]:
    """The flat ids and the lengths of each batch of a part, whose checksum is checked first."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(output.storage.open(part.path))
            if not isinstance(output.storage, DiskStorage):  # download it once, and read it twice
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                file = copy
        except FileNotFoundError:
            raise _damaged(output, part) from None
        file.seek(0)
        if checksum_of(blocks_of(file)) != part.checksum:
            raise _damaged(output, part)
        file.seek(0)
        for batch in pa.ipc.open_stream(file):
            yield arrays.unnest(batch.column("input_ids"))
