"""The version of the program, and that of the files which it writes."""

import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.1.0"
FORMAT_VERSION = 1
# Of a folder that a release which knows only format 1 would misread.
NEWEST_FORMAT = 2


@cache
def code_digest() -> str:
    """Tells apart two checkouts that have the same version number."""
    total = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        total.update(path.read_bytes())
    return total.hexdigest()[:16]
