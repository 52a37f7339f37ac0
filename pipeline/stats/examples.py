"""The command that opens the document behind an example."""

import re
import shlex
from typing import TypeVar

import msgspec

from pipeline.stats.counts import Example, Loss, Place

E = TypeVar("E", Place, Loss, Example)


def with_command(example: E) -> E:
    """An output can be moved, so the command in stats.json is one to run in the output's folder."""
    return msgspec.structs.replace(example, show=show_command(".", example.source, example.row))


def show_command(output: str, source: str, row: int, snapshot: int | None = None) -> str:
    keys = {"output.dir": output, "snapshot": snapshot, "show.source": source, "show.row": row}
    return " ".join(["tokenmill show", *(_word(key, str(value)) for key, value in keys.items() if value is not None)])


def _word(key: str, value: str) -> str:
    """For a shell. A value that our command line would unquote, or take for null, first gets quotes for that."""
    if re.fullmatch(r"null|'.*'|\".*\"", value, re.DOTALL):
        value = "'" + value.replace("'", "\\'") + "'"
    if value.isprintable():
        return f"{key}={shlex.quote(value)}"
    return f"{key}=$'" + "".join(f"\\x{byte:02x}" for byte in value.encode()) + "'"
