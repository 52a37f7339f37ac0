"""A local copy of a snapshot that lies in a bucket, for `datasets` to map."""

from pipeline.progress import Progress
from pipeline.store.parts import checked_blocks
from pipeline.store.snapshot import NO_ROWS, Snapshot
from pipeline.store.state import INFO, STATE
from pipeline.store.storage import Storage, write
from pipeline.store.stored import to_json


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
