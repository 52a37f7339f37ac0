"""Check whether a pack, an export or a selection holds a document that one of its outputs has purged.

Each result in such a *derived folder* records its *origins*, the snapshots that it was made from. The check compares
them with the ledger of the origin's output:

- A pack has an index with the name of every document, so the purged names are looked up in it. That is exact.
- An export or a selection has no such index. It counts as holding a purged document if its snapshot did, or may have.
  So does a pack whose index would not show the document, because it had another name in that snapshot.

`verify` checks the folder that it is given, and `purge` all that its output knows of.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from pipeline import arrays
from pipeline.config import MARKER
from pipeline.errors import DamagedError, StorageError, some
from pipeline.output.derived import (
    WORK,
    WORK_ORIGINS,
    DerivedFolder,
    DerivedManifest,
    Origin,
    find_outputs,
    register,
    registered,
)
from pipeline.output.ledger import Ledger
from pipeline.output.output import Output
from pipeline.read.blocklist import Blocklist
from pipeline.storage.parts import read_part
from pipeline.storage.places import open_storage
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import Storage, location_of

# Returns the ledger of each output that an origin may be a snapshot of. The list is empty if none was found.
Ledgers = Callable[[Origin], list[Ledger]]


@dataclass
class FolderChecks:
    """What `purge` reports about the derived folders of its output."""

    # A sentence for each way in which a folder holds a purged document, or cannot be read.
    problems: list[str] = field(default_factory=list)
    # The locations at which no derived folder is any more. It may have been deleted, or only renamed.
    missing: list[str] = field(default_factory=list)


def check_known_folders(output: Output, ledger: Ledger, given: list[str], *, remember: bool) -> FolderChecks:
    """Check the `given` folders and those that have registered with the output. `remember` registers the former."""
    known = registered(output.storage)
    folders = {location_of(storage): storage for storage in map(open_storage, [*given, *known])}
    checks = FolderChecks()
    for location, storage in sorted(folders.items()):
        try:
            problems = purged_in_folder(storage, partial(_ledger_if_it_applies, output, ledger, storage))
            is_there = bool(DerivedFolder.open(storage.root) or storage.children(WORK))
        except (DamagedError, StorageError) as error:
            checks.problems.append(f"{storage.root} cannot be checked: {error.message}")
            continue
        checks.problems += [f"{storage.root}: {problem}." for problem in problems]
        if not is_there:
            checks.missing.append(location)
        elif remember and location not in known:
            register(output.storage, storage)
    return checks


def describe_not_checked(locations: list[str]) -> str:
    return (
        f"Not checked, since no pack, export or selection is there any more: {', '.join(locations)}. If you have moved "
        "one, it may still hold the documents: purge again with its new place as pack.dir, export.dir or select.dir."
    )


def _ledger_if_it_applies(output: Output, ledger: Ledger, folder: Storage, origin: Origin) -> list[Ledger]:
    """Return the ledger if the origin is this output. One that is found nowhere may be this output before a move."""
    locations = [location_of(found.storage) for found in find_outputs(folder, origin, None)]
    if not locations or location_of(output.storage) in locations:
        return [ledger]
    return []


def ledgers_for(storage: Storage, given: dict[str, str]) -> Ledgers:
    """Return a function that finds the ledgers for this folder. `given` has the outputs' locations by source name."""

    @cache
    def ledgers(origin: Origin) -> list[Ledger]:
        return [Ledger.read(output.storage) for output in find_outputs(storage, origin, given.get(origin.name))]

    return ledgers


def purged_in_folder(storage: Storage, ledgers: Ledgers) -> list[str]:
    """Describe each way in which the folder holds a purged document: in work files, or in any result that it keeps."""
    # Several jobs, or several sources that name one output, give the same sentence.
    return list(dict.fromkeys(_purged_in_work_and_results(storage, ledgers)))


def _purged_in_work_and_results(storage: Storage, ledgers: Ledgers) -> Iterator[str]:
    # The work comes first. A job that commits meanwhile deletes its work only after it has published its result.
    for job in storage.children(WORK):
        origins = decode_or_none(storage.read(f"{WORK}/{job}/{WORK_ORIGINS}"), list[Origin]) or []
        if any(_may_have_held_purged(origin, ledgers) for origin in origins):
            yield f"{WORK} has unfinished work from a snapshot that held documents that have been purged"
    derived = DerivedFolder.open(storage.root)
    if derived:
        yield from _purged_in_snapshots(derived, ledgers)


def _purged_in_snapshots(derived: DerivedFolder[Any], ledgers: Ledgers) -> Iterator[str]:
    has_published = derived.storage.read(MARKER) is not None
    head = derived.published_head() if has_published else derived.head()
    current = derived.current_number(head)
    manifests = derived.manifests()
    for number in sorted({*manifests, *derived.snapshots(head)}, reverse=True):
        if number in manifests:
            problems = list(purged_in_result(derived.storage, manifests[number], ledgers))
        else:
            problems = ["its manifest is damaged, so it cannot be checked for purged documents"]
        for problem in problems:
            text = problem if number == current else f"of its snapshot {number}: {problem}"
            if derived.is_pinned(number):
                text += f"; first run `tokenmill unpin {derived.kind}.dir={derived.root} snapshot={number}`"
            yield text


def _may_have_held_purged(origin: Origin, ledgers: Ledgers) -> bool:
    return any(ledger.may_have_held_purged(origin.snapshot, origin.fingerprint) for ledger in ledgers(origin))


def purged_in_result(storage: Storage, result: DerivedManifest[Any], ledgers: Ledgers) -> Iterator[str]:
    """Describe each origin from which this one result holds a purged document, or may."""
    for origin_index, origin in enumerate(result.sources):
        made_from = f"it was made from snapshot {origin.snapshot} of {origin.output}"
        for ledger in ledgers(origin):
            names = None
            if ledger.is_searchable_by_name(origin.recipe, origin.snapshot):
                names = _purged_names_in_index(storage, result, origin_index, ledger)
            # A list is the index's exact answer, even if it is empty. None means that only the snapshot can be judged.
            if names is not None:
                if names:
                    yield f"{made_from}, and holds documents that have been purged: {some(names)}"
            elif ledger.may_have_held_purged(origin.snapshot, origin.fingerprint):
                # The ledger has a fingerprint only for a snapshot that a purge could read.
                verb = "held" if ledger.affected_snapshots.get(origin.snapshot) else "may have held"
                yield f"{made_from}, which {verb} documents that have been purged"


def _purged_names_in_index(
    storage: Storage, result: DerivedManifest[Any], origin_index: int, ledger: Ledger
) -> list[str] | None:
    """Return the purged names among the documents from one origin, or None if there is no index that can be read."""
    paths = [path for path in result.files if path.startswith("index/")]
    if not paths:
        return None
    purged = Blocklist(frozenset(ledger.purged_entries))
    names: set[str] = set()
    try:
        for path in paths:
            for rows in read_part(storage, result.part(path), remedy=""):
                from_origin = arrays.take(rows, np.flatnonzero(arrays.view(rows["origin"]) == origin_index))
                names.update(row.name.value for row in purged.find(from_origin))
    except DamagedError:
        return None
    return sorted(names)
