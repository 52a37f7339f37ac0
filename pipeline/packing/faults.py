"""Check the folder of a pack, an export or a selection: its files, and that it holds nothing that was purged."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline import arrays
from pipeline.corpus.blocklist import Blocklist
from pipeline.errors import some
from pipeline.progress import Progress
from pipeline.store.derived import Record, find_outputs
from pipeline.store.parts import read_part
from pipeline.store.purged import Purged
from pipeline.store.storage import Storage, stream
from pipeline.store.stored import checksum_of


def damaged_files(storage: Storage, record: Record[Any]) -> Iterator[str]:
    if record.pending is not None:
        yield f"the last `{record.kind}` did not finish"
        return
    present = storage.files()
    with Progress("verifying", sum(record.files.values())) as progress:
        for path, size in record.files.items():
            if path not in present:
                yield f"{path} is missing"
            elif present[path].size != size:
                yield f"{path} has {present[path].size:,} bytes, not {size:,}"
            elif record.checksums[path] and checksum_of(stream(storage, path)) != record.checksums[path]:
                yield f"{path} does not have its checksum"
            progress.advance(size)


def purged_documents(storage: Storage, record: Record[Any], given: dict[str, str], *, is_whole: bool) -> Iterator[str]:
    """A pack's index settles it. Of any other folder, only the snapshots that it was made from are known.

    `given` says where the sources are now, by their names.
    """
    index = [path for path in record.files if path.startswith("index/") and is_whole]
    for number, origin in enumerate(record.sources):
        made = f"it was made from snapshot {origin.snapshot} of {origin.output}"
        purges = [Purged.read(output.storage) for output in find_outputs(storage, origin, given.get(origin.name))]
        if not purges:
            key = f"mix.sources.{origin.name}.dir" if "mix" in record.settings else "output.dir"
            yield f"{made}, which was not found, so it may hold purged documents; if that has moved, give it as {key}"
        for purged in purges:
            if index and origin.recipe in purged.recipes:
                listed = Blocklist(frozenset(purged.listed))
                if ids := sorted({id for path in index for id in _listed_ids(storage, record, path, number, listed)}):
                    yield f"{made}, and holds documents that have been purged: {some(ids)}"
            elif purged.held.get(origin.snapshot) == origin.fingerprint:
                yield f"{made}, which held documents that have been purged"
            elif origin.snapshot in purged.unchecked or purged.held.get(origin.snapshot) == "":
                yield f"{made}, which may have held documents that have been purged"


def _listed_ids(storage: Storage, record: Record[Any], path: str, origin: int, listed: Blocklist) -> Iterator[str]:
    for pieces in read_part(storage, record.part(path), ""):
        ids = arrays.take(pieces["id"], np.flatnonzero(arrays.view(pieces["origin"]) == origin))
        yield from (ids[place].as_py() for place in listed.find(ids))
