"""The manifest of a derived folder's snapshot. The field names of these structs are part of the stored format."""

import re
from typing import Any, Generic, TypeVar

import msgspec

from pipeline.output.manifest import StoredFile
from pipeline.output.store import snapshot_folder
from pipeline.storage.parts import Part

# The type of a job's figures: its counts of documents, rows and tokens.
F = TypeVar("F")
# What a job publishes, by path. Each is a file that a task has written among the work files, or the content itself.
Files = dict[str, Part | bytes]
DERIVED_FORMAT = 3
# The first release had a `t` or a `v` after the hash.
_SHARED_FILE = re.compile(r"(\w+/data|index/\w+|held-out)-[0-9a-f]{16}[tv]?-\d+\.(arrow|index|keys)")


def is_shared(path: str) -> bool:
    """Return whether a file is named after its content, so that several snapshots can use it.

    These are a pack's rows and its index, and the keys of the documents that the folder has held out.
    """
    return _SHARED_FILE.fullmatch(path) is not None


class Origin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A snapshot of an output, from which a derived result was made."""

    # The source's name in the mix.
    name: str
    # The output's path as the user gave it. It may be relative.
    output: str
    snapshot: int
    fingerprint: str
    recipe: str
    # The output's absolute path or URL.
    location: str = ""


class DerivedManifest(msgspec.Struct, Generic[F], frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What one result of `pack`, `export` or `select` was made from, and which files it has."""

    format_version: int = DERIVED_FORMAT
    # The command that made it: pack, export or select.
    kind: str
    # These three repeat the first of the `sources`. So `snapshot` is the output's number, and `number` is ours.
    output: str
    snapshot: int
    snapshot_fingerprint: str
    number: int = 0
    # A hash of the sources and the settings. A job with the same fingerprint would write the same files.
    fingerprint: str
    sources: list[Origin]
    # Where the tokenizer came from, for a person.
    tokenizer: str = ""
    settings: dict[str, Any]
    figures: F
    # The sizes and checksums of the result's files, by their paths from the top of the folder.
    files: dict[str, int] = {}
    checksums: dict[str, str] = {}
    # A pack's further files in `snapshots/N/`, by their paths from there.
    snapshot_files: dict[str, StoredFile] = {}
    # Only in format 1: the files of a commit that was killed. Such a result is of no use.
    pending: list[str] | None = None

    @property
    def folder(self) -> str:
        return snapshot_folder(self.number)

    @property
    def shared_files(self) -> list[str]:
        return [path for path in self.files if is_shared(path)]

    @property
    def fixed_files(self) -> list[str]:
        """The files of fixed name. They are at the top of the folder only while this result is the current one."""
        return [path for path in self.files if not is_shared(path)]

    def part(self, path: str) -> Part:
        """Return the record of one of the `files`, with which it can be read and checked."""
        return Part(path, rows=0, tokens=0, bytes=self.files[path], checksum=self.checksums[path])

    def snapshot_parts(self) -> list[Part]:
        """Return the records of the `snapshot_files`."""
        return [
            Part(f"{self.folder}/{name}", rows=0, tokens=0, bytes=file.bytes, checksum=file.checksum)
            for name, file in self.snapshot_files.items()
        ]
