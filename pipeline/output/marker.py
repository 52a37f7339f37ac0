"""tokenmill.json, the file that marks a folder as ours and says what kind of folder it is.

Every release reads this file first. It refuses a folder whose `format_version` is later than it knows, and so never
misreads one.
"""

import msgspec

from pipeline.config import MARKER
from pipeline.errors import RefusedError
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import Storage
from pipeline.version import NEWEST_FORMAT


class Marker(msgspec.Struct, frozen=True):
    """The fields that tokenmill.json has in every format. `kind` is output, pack, export or select.

    A derived folder's file has many more. Of those, `output` is the path of the output that it was made from.
    """

    format_version: int
    kind: str
    output: str | msgspec.UnsetType = msgspec.UNSET


def read_marker(storage: Storage) -> Marker | None:
    """Return the folder's marker, or None if it is missing or damaged. Raises if its format is too new."""
    marker = decode_or_none(storage.read(MARKER), Marker)
    if marker and marker.format_version > NEWEST_FORMAT:
        raise RefusedError(
            f"{storage.root} has format {marker.format_version}, and this tokenmill knows up to {NEWEST_FORMAT}.",
            "Upgrade tokenmill.",
        )
    return marker
