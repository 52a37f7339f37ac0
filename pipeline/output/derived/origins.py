"""The links between a derived folder and the outputs that it was made from.

A takedown must reach every pack that holds the document, so each side knows the other. A derived folder's manifest
names its outputs. An output has a register of the folders that were made from it: one small file for each, in
`.tokenmill/derived/`, so that two jobs never write the same file.
"""

from collections.abc import Iterator
from contextlib import suppress

from pipeline.errors import RefusedError
from pipeline.output.derived.manifest import Origin
from pipeline.output.output import Output
from pipeline.output.recipe import digest
from pipeline.remote import is_url
from pipeline.storage.storage import PRIVATE, Storage, location_of, write

_REGISTER = f"{PRIVATE}/derived"


def find_outputs(derived: Storage, origin: Origin, given: str | None) -> Iterator[Output]:
    """Yield every output that could be the origin today. `given` is where the user says that it is.

    Folders get moved and copied, often together. So a relative path is tried from the working directory, and from
    each folder above the derived one.
    """
    candidates = [given, origin.location, origin.output]
    if derived.folder and not is_url(origin.output):
        candidates += [str(parent / origin.output) for parent in derived.folder.parents]
    seen: set[str] = set()
    for candidate in filter(None, candidates):
        with suppress(RefusedError):  # Something else is there.
            output = Output(candidate)
            location = location_of(output.storage)
            if location in seen:
                continue
            seen.add(location)
            if output.is_claimed():
                yield output


def register(output: Storage, derived: Storage) -> None:
    """Tell an output of a folder that is made from it, so that `purge` looks there."""
    location = location_of(derived)
    path = f"{_REGISTER}/{digest(location)}"
    if output.read(path) != location.encode():
        with output.working():
            write(output, path, location.encode())


def registered(output: Storage) -> list[str]:
    """Return the locations of the folders that were made from an output."""
    entries = output.read_many(output.files(_REGISTER))
    return sorted(entry.decode(errors="replace") for entry in entries if entry)
