"""Excerpts of documents that illustrate a figure, and the command that opens such a document.

Each example names its document by `source`, the file, and `row`, the record's number in that file. Its field `show`
holds the `tokenmill show` command that prints the document. The field is empty in receipts, and is filled in for
stats.json. The field names are part of both formats.
"""

import re
import shlex
from typing import NamedTuple, TypeVar

import msgspec


class Excerpt(msgspec.Struct, frozen=True, omit_defaults=True):
    """The text around a special token's string."""

    source: str
    row: int
    excerpt: str
    show: str = ""


class Loss(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """A passage that changes when it is encoded and decoded again."""

    source: str
    row: int
    whitespace_only: bool  # whether the document differs in nothing but whitespace
    before: str  # the document's text around the first difference
    after: str  # what its ids decode to there
    show: str = ""


class ChatChunk(NamedTuple):
    """Consecutive tokens, decoded, that are all trained on or all not."""

    text: str
    is_trained: bool


class ChatExample(msgspec.Struct, frozen=True, omit_defaults=True):
    """The start of the corpus's first conversation, cut wherever its loss mask changes."""

    source: str
    row: int
    stretches: list[ChatChunk]  # the name is part of the stored format
    show: str = ""


AnyExample = TypeVar("AnyExample", Excerpt, Loss, ChatExample)


def with_command(example: AnyExample) -> AnyExample:
    """Fill in `show`. An output can be moved, so the command is one to run inside the output's folder."""
    return msgspec.structs.replace(example, show=show_command(".", example.source, example.row))


def show_command(output: str, source: str, row: int, snapshot: int | None = None, unit: str | None = None) -> str:
    """Return the shell command that prints a document. With the id of its `unit`, it need not be published."""
    values = {"output.dir": output, "snapshot": snapshot, "show.source": source, "show.row": row, "show.unit": unit}
    arguments = [f"{key}={_quoted(str(value))}" for key, value in values.items() if value is not None]
    return " ".join(["tokenmill show", *arguments])


def _quoted(value: str) -> str:
    """Quote a value so that it passes unchanged through the shell, and then through our command line."""
    # Our command line reads `null` as no value and strips surrounding quotes, so such a value needs inner quotes.
    if re.fullmatch(r"null|'.*'|\".*\"", value, re.DOTALL):
        value = "'" + value.replace("'", "\\'") + "'"
    if value.isprintable():
        return shlex.quote(value)
    # A control character in a file name must not reach a terminal. In `$'...'`, the shell reads `\xNN` as a byte.
    escapes = "".join(f"\\x{byte:02x}" for byte in value.encode())
    return f"$'{escapes}'"
