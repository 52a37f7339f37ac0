"""A local copy of a snapshot that lies in a bucket, for `datasets` to map."""

from collections.abc import Iterator

import xxhash

from pipeline.errors import DamagedError
from pipeline.progress import Progress
from pipeline.store.parts import Part
from pipeline.store.snapshot import NO_ROWS, Snapshot
from pipeline.store.state import INFO, STATE
from pipeline.store.storage import Storage, stream, write
from pipeline.store.stored import to_json


def checked_blocks(storage: Storage, part: Part, remedy: str) -> Iterator[bytes]:
    """A part's bytes. It raises after the last of them if they are not the right ones."""
    total = xxhash.xxh3_128()
    try:
        for block in stream(storage, part.path):
            total.update(block)
            yield block
    except FileNotFoundError:
        pass
    if part.checksum != f"xxh3-128:{total.hexdigest()}":
        raise DamagedError(f"{storage.root}/{part.path} is missing or damaged.", remedy)


def download(snapshot: Snapshot, cache: Storage) -> None:
    """Only this snapshot's parts are downloaded, and each only once."""
    present, manifest = cache.files("parts"), snapshot.manifest
    missing = [part for part in manifest.parts if part.path not in present or present[part.path].size != part.bytes]
    with cache.working(), Progress("downloading", sum(part.bytes for part in missing)) as progress:
        for part in missing:
            write(cache, part.path, checked_blocks(snapshot.storage, part, "Run `tokenmill verify`, then a refresh."))
            progress.advance(part.bytes)
        for name in (INFO,) if manifest.parts else (INFO, NO_ROWS):
            write(cache, f"{snapshot.folder}/{name}", snapshot.read(name))
        write(cache, f"{snapshot.folder}/{STATE}", to_json(snapshot.dataset_state))
