"""The folder of a pack or an export: files that are made from snapshots, and tokenmill.json about them.

Tasks write under .tokenmill/work. The commit announces the new names in tokenmill.json, copies the
data into place, and then switches the few files that a reader starts from.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from pipeline.config import MARKER
from pipeline.errors import BusyError, DamagedError, RefusedError, some
from pipeline.output import legacy
from pipeline.output.output import Marker, Output, open_storage, refuse_later_format
from pipeline.remote import is_url
from pipeline.storage.parts import Part
from pipeline.storage.sealed import checksum_of, decode, decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, location_of, write
from pipeline.version import FORMAT_VERSION

F = TypeVar("F")
WORK = f"{PRIVATE}/work"
# What `datasets` and Megatron's data loader leave beside the data. They are stale once it is replaced.
_CACHES = re.compile(r"(.*/)?cache-\w+\.arrow|[^/]+/cache/\w+_indices/[^/]+")
_NOT_CONTENT = re.compile(rf"{re.escape(PRIVATE)}/.*|slurm/tokenmill-.*|\.DS_Store|\.git(keep|ignore)|{MARKER}")


class Origin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A snapshot that the folder was made from. `name` is its name in the mix, and `location` its whole path."""

    name: str
    output: str
    snapshot: int
    fingerprint: str
    recipe: str
    location: str = ""


class DerivedManifest(msgspec.Struct, Generic[F], frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`output` and `snapshot` are those of the first source. During a commit, `pending` has the old names."""

    format_version: int = FORMAT_VERSION
    kind: str
    output: str
    snapshot: int
    snapshot_fingerprint: str
    fingerprint: str
    sources: list[Origin]
    settings: dict[str, Any]
    figures: F
    files: dict[str, int] = {}
    checksums: dict[str, str] = {}
    pending: list[str] | None = None

    def part(self, path: str) -> Part:
        return Part(path, 0, 0, self.files[path], self.checksums[path])


def read_record(storage: Storage, figures: type[F]) -> DerivedManifest[F] | None:
    """None if the folder is not that of a pack, an export or a selection."""
    data = storage.read(MARKER)
    marker = decode_or_none(data, Marker)
    refuse_later_format(storage.root, marker)
    return _decode(storage, data, figures, marker.kind) if marker and marker.output else None


def _decode(storage: Storage, data: bytes | None, figures: type[F], kind: str) -> DerivedManifest[F]:
    try:
        return decode(data, DerivedManifest[figures], legacy.derived_manifest)  # type: ignore[valid-type]
    except ValueError as error:
        raise DamagedError(f"{storage.root}/{MARKER} {error}.", f"Delete the folder, and run `{kind}` again.") from None


def find_outputs(storage: Storage, origin: Origin, given: str | None) -> Iterator[Output]:
    """Wherever an origin may be now. A relative path may be from here, or from a folder above the one made of it."""
    places = [given, origin.location, origin.output]
    if storage.folder and not is_url(origin.output):
        places += [str(parent / origin.output) for parent in storage.folder.parents]
    seen: set[str] = set()
    for place in filter(None, places):
        with suppress(RefusedError):
            output = Output(place)
            if (location := location_of(output.storage)) not in seen:
                seen.add(location)
                if output.is_claimed():
                    yield output


class DerivedFolder(Generic[F]):
    def __init__(self, location: str, kind: str, figures: type[F]) -> None:
        self.kind = kind
        self.storage = open_storage(location, f"{kind}.dir")
        self._figures = figures

    def _sizes(self) -> dict[str, int]:
        return {path: entry.size for path, entry in self.storage.files().items() if not _NOT_CONTENT.fullmatch(path)}

    def read(self) -> tuple[DerivedManifest[F] | None, str | None]:
        """The folder's record, and its version. Raises if the folder holds a file that is not ours."""
        data, version = self.storage.read_versioned(MARKER) or (None, None)
        marker = decode_or_none(data, Marker)
        root = self.storage.root
        refuse_later_format(root, marker)
        record = None
        names = self._sizes().keys()
        if data is not None and (marker is None or marker.kind == self.kind):
            record = _decode(self.storage, data, self._figures, self.kind)
            ours = {*record.files, *(record.pending or ())}
            foreign = [name for name in names if name not in ours and not _CACHES.fullmatch(name)]
        else:
            foreign = [*names, *([MARKER] if marker else [])]
        if foreign:
            raise RefusedError(
                f"{root} holds files that `{self.kind}` did not write: {some(sorted(foreign))}.",
                f"Move them, or give a new or empty folder as {self.kind}.dir. Nothing was touched.",
            )
        return record, version

    def is_complete(self, record: DerivedManifest[F]) -> bool:
        sizes = self._sizes()
        return record.pending is None and all(sizes.get(name) == size for name, size in record.files.items())

    def publish(
        self, record: DerivedManifest[F], files: dict[str, Part | bytes], is_entry: Callable[[str], bool]
    ) -> None:
        """A reader opens an entry file first. They are withdrawn if more than one file that it goes on to changes."""
        storage = self.storage
        (before, version) = self.read()
        present = self._sizes()
        old = before.checksums if before and before.pending is None else {}
        record = msgspec.structs.replace(
            record,
            files={name: file.bytes if isinstance(file, Part) else len(file) for name, file in files.items()},
            checksums={
                name: file.checksum if isinstance(file, Part) else checksum_of([file]) for name, file in files.items()
            },
        )
        version = self._write(msgspec.structs.replace(record, pending=sorted(present)), version)
        changed = [n for n in files if (old.get(n), present.get(n)) != (record.checksums[n], record.files[n])]
        replaced = [name for name in changed if name in present]
        self._place(files, [name for name in changed if name not in present and not is_entry(name)])
        entries = [name for name in files if is_entry(name) and (name in changed or len(replaced) > 1)]
        if len(replaced) > 1:
            storage.delete(name for name in present if is_entry(name))
        self._place(files, [name for name in replaced if not is_entry(name)] + entries)
        obsolete = sorted(present.keys() - files.keys(), key=lambda name: not is_entry(name))
        storage.delete(obsolete)
        for folder in {name.partition("/")[0] for name in obsolete if "/" in name}:
            storage.remove_folder(folder)
        self._write(record, version)
        self.clear_work()

    def _write(self, record: DerivedManifest[F], version: str | None) -> str:
        data = seal(record)
        written = self.storage.swap(MARKER, data, version) and self.storage.read_versioned(MARKER)
        if not written or written[0] != data:
            raise BusyError(f"Another `{self.kind}` is writing to {self.storage.root}.", "Run again when it has ended.")
        return written[1]

    def _place(self, files: dict[str, Part | bytes], names: Collection[str]) -> None:
        for name in names:
            if isinstance(file := files[name], Part):
                self.storage.copy(file.path, name)
            else:
                write(self.storage, name, file)

    def clear_work(self) -> None:
        self.storage.delete(self.storage.files(WORK))
        self.storage.remove_folder(WORK)
