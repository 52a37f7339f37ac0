"""The version of the program, and the versions of the file formats that it writes."""

from functools import cache
from pathlib import Path

__version__ = "0.2.0"
# The `format_version` of JSON results, and of stored files that every release can read. It is part of each recipe.
FORMAT_VERSION = 1
# The highest `format_version` that this release reads. A folder gets it if an older release would misread that folder,
# so that the older release refuses it instead. `output/marker.py` checks that.
NEWEST_FORMAT = 3


@cache
def code_digest() -> str:
    """Return a hash of the package's source, which tells apart two checkouts with the same version number."""
    import hashlib  # imported here, since it would add milliseconds to every start

    total = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        total.update(path.read_bytes())
    return total.hexdigest()[:16]
