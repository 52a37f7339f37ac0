"""Whether the folder of a pack, an export or a selection holds a document that its outputs have purged."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from pipeline import arrays
from pipeline.config import MARKER
from pipeline.corpus.blocklist import Blocklist
from pipeline.errors import DamagedError, some
from pipeline.output.derived import WORK, WORK_ORIGINS, DerivedFolder, DerivedManifest, Origin, find_outputs
from pipeline.output.purged import Purged
from pipeline.storage.parts import read_part
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import Storage

# The purge records of wherever an origin is now. None of them means that it was not found.
Records = Callable[[Origin], list[Purged]]


def records_for(storage: Storage, given: dict[str, str]) -> Records:
    """`given` says where the sources are now, by their names."""
    return cache(lambda origin: [Purged.read(o.storage) for o in find_outputs(storage, origin, given.get(origin.name))])


def purged_in_folder(storage: Storage, records: Records) -> Iterator[str]:
    """Work comes first: a job that commits meanwhile deletes it only after it has published."""
    for folder in storage.children(WORK):
        origins = decode_or_none(storage.read(f"{WORK}/{folder}/{WORK_ORIGINS}"), list[Origin]) or []
        if any(purged.may_be_in(o.snapshot, o.fingerprint) for o in origins for purged in records(o)):
            yield f"{WORK} has unfinished work from a snapshot that held documents that have been purged"
    derived = DerivedFolder.open(storage.root)
    if derived is None:
        return
    head = derived.published_head() if storage.read(MARKER) is not None else derived.head()
    current = derived.current_number(head)
    manifests = derived.manifests()
    for number in sorted({*manifests, *derived.snapshots(head)}, reverse=True):
        if number in manifests:
            problems = list(purged_in_result(storage, manifests[number], records))
        else:
            problems = ["its manifest is damaged, so it cannot be checked for purged documents"]
        for problem in problems:
            text = problem if number == current else f"of its snapshot {number}: {problem}"
            if derived.is_pinned(number):
                text += f"; first run `tokenmill unpin {derived.kind}.dir={derived.root} snapshot={number}`"
            yield text


def purged_in_result(storage: Storage, result: DerivedManifest[Any], records: Records) -> Iterator[str]:
    """A pack's index settles it. Of any other folder, only the snapshots that it was made from are known."""
    for number, origin in enumerate(result.sources):
        made = f"it was made from snapshot {origin.snapshot} of {origin.output}"
        for purged in records(origin):
            is_named = purged.knows_names_in(origin.recipe, origin.snapshot)
            names = _listed_in_index(storage, result, number, purged) if is_named else None
            if names:
                yield f"{made}, and holds documents that have been purged: {some(names)}"
            elif names is None and purged.may_be_in(origin.snapshot, origin.fingerprint):
                verb = "held" if purged.held.get(origin.snapshot) else "may have held"
                yield f"{made}, which {verb} documents that have been purged"


def _listed_in_index(storage: Storage, result: DerivedManifest[Any], origin: int, purged: Purged) -> list[str] | None:
    """None if there is no index that can be read."""
    listed = Blocklist(frozenset(purged.listed))
    paths = [path for path in result.files if path.startswith("index/")]
    names = set()
    try:
        for path in paths:
            for pieces in read_part(storage, result.part(path), ""):
                own = arrays.take(pieces, np.flatnonzero(arrays.view(pieces["origin"]) == origin))
                names |= set(listed.find(own).values())
    except DamagedError:
        return None
    return sorted(names) if paths else None
