"""The folder of a pack, an export or a selection: files that are made from snapshots, and tokenmill.json about them.

Tasks write under .tokenmill/work. The commit announces the new result in manifests/, adds the files that are
named after their content, and replaces all others in one step. Earlier results keep the former for their readers.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from pipeline.config import MARKER
from pipeline.errors import BusyError, DamagedError, RefusedError, some
from pipeline.output import legacy
from pipeline.output.output import Marker, Output, refuse_later_format
from pipeline.output.recipe import digest
from pipeline.output.state import STATE
from pipeline.remote import is_url
from pipeline.storage.parts import Part
from pipeline.storage.places import open_storage
from pipeline.storage.sealed import checksum_of, decode, decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, location_of, write

F = TypeVar("F")
Files = dict[str, Part | bytes]
WORK = f"{PRIVATE}/work"
WORK_ORIGINS = "sources.json"
DAMAGE_MARK = f"{PRIVATE}/damaged"
_MANIFESTS = "manifests"
_REGISTER = f"{PRIVATE}/derived"
_MOST_EARLIER = 1000
_NAMED_AFTER_CONTENT = re.compile(r".*-[0-9a-f]{16}-\d+\.\w+")
# What `datasets` and Megatron's data loader leave beside the data. They are stale once it is replaced.
_CACHES = re.compile(r"(.*/)?cache-\w+\.arrow|[^/]+/cache/\w+_indices/[^/]+")
_NOT_CONTENT = re.compile(
    rf"{re.escape(PRIVATE)}/.*|{_MANIFESTS}/\d+\.json|slurm/tokenmill-.*|\.DS_Store|\.git(keep|ignore)|{MARKER}"
)


class Origin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A snapshot that the folder was made from. `name` is its name in the mix, and `location` its whole path."""

    name: str
    output: str
    snapshot: int
    fingerprint: str
    recipe: str
    location: str = ""


class DerivedManifest(msgspec.Struct, Generic[F], frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`output` and `snapshot` are those of the first source. `number` counts the folder's results.

    `earlier` has the numbers of those whose files stay. With `pending` names, the result was never finished.
    """

    format_version: int = 2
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
    number: int = 0
    earlier: list[int] = []
    pending: list[str] | None = None

    def part(self, path: str) -> Part:
        return Part(path, 0, 0, self.files[path], self.checksums[path])


def read_manifest(storage: Storage, figures: type[F]) -> DerivedManifest[F] | None:
    """None if the folder is not that of a pack, an export or a selection."""
    data = storage.read(MARKER)
    marker = decode_or_none(data, Marker)
    refuse_later_format(storage.root, marker)
    return _decode(storage, data, figures, marker.kind) if marker and marker.output else None


def other_manifests(storage: Storage) -> dict[int, DerivedManifest[Any]]:
    """By number: of the earlier results, of the present one, and of any commit that was killed."""
    found = (
        decode_or_none(data, DerivedManifest[Any], legacy.derived_manifest)
        for data in storage.read_many(storage.files(_MANIFESTS))
    )
    return {manifest.number: manifest for manifest in found if manifest}


def _decode(storage: Storage, data: bytes | None, figures: type[F], kind: str) -> DerivedManifest[F]:
    try:
        return decode(data, DerivedManifest[figures], legacy.derived_manifest)  # type: ignore[valid-type]
    except ValueError as error:
        raise DamagedError(
            f"{storage.root}/{MARKER} {error}.",
            f"Replace it with the last file in {_MANIFESTS}/, and run `{kind}` again.",
        ) from None


def _manifest_path(number: int) -> str:
    return f"{_MANIFESTS}/{number:06}.json"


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


def register(output: Storage, folder: Storage) -> None:
    """Tell an output of a folder that is made from it, so that `purge` looks there."""
    location = location_of(folder)
    if output.read(path := f"{_REGISTER}/{digest(location)}") != location.encode():
        with output.working():
            write(output, path, location.encode())


def registered(output: Storage) -> list[str]:
    return sorted(data.decode(errors="replace") for data in output.read_many(output.files(_REGISTER)) if data)


class DerivedFolder(Generic[F]):
    def __init__(self, location: str, kind: str, figures: type[F]) -> None:
        self.kind = kind
        self.storage = open_storage(location, f"{kind}.dir")
        self._figures = figures

    def _sizes(self) -> dict[str, int]:
        return {path: entry.size for path, entry in self.storage.files().items() if not _NOT_CONTENT.fullmatch(path)}

    def read(self) -> DerivedManifest[F] | None:
        """Raises if the folder holds a file that is not ours."""
        names = sorted(self._sizes())
        data = self.storage.read(MARKER)
        marker = decode_or_none(data, Marker)
        refuse_later_format(self.storage.root, marker)
        is_other_kind = marker is not None and marker.kind != self.kind
        manifest = None if data is None or is_other_kind else _decode(self.storage, data, self._figures, self.kind)
        known = [m for m in (manifest, *other_manifests(self.storage).values()) if m and m.kind == self.kind]
        ours = {name for result in known for name in (*result.files, *(result.pending or ()))}
        foreign = [name for name in names if name not in ours and not (known and _CACHES.fullmatch(name))]
        if foreign or is_other_kind:
            raise RefusedError(
                f"{self.storage.root} holds files that `{self.kind}` did not write: {some(foreign or [MARKER])}.",
                f"Move them, or give a new or empty folder as {self.kind}.dir. Nothing was touched.",
            )
        return manifest

    def last_whole(self) -> DerivedManifest[Any] | None:
        """The newest result that has all its files, for a folder that has lost its tokenmill.json."""
        sizes = self._sizes().items()
        manifests = sorted(other_manifests(self.storage).items(), reverse=True)
        return next((manifest for _, manifest in manifests if manifest.files.items() <= sizes), None)

    def is_complete(self, manifest: DerivedManifest[F]) -> bool:
        if manifest.pending is not None or self.storage.read(DAMAGE_MARK) is not None:
            return False
        sizes = self._sizes()
        is_last = max(other_manifests(self.storage), default=0) <= manifest.number
        return is_last and all(sizes.get(name) == size for name, size in manifest.files.items())

    def publish(
        self, before: DerivedManifest[F] | None, new: DerivedManifest[F], files: Files, is_entry: Callable[[str], bool]
    ) -> DerivedManifest[F]:
        """Replace the result `before`, if that is still the folder's. `is_entry` tells what a reader opens."""
        storage = self.storage
        if before:
            write(storage, _manifest_path(before.number), seal(before))
        numbers = [int(name.removesuffix(".json")) for name in storage.children(_MANIFESTS) if name[0].isdigit()]
        parts = {name: self._stored(name, file, new.fingerprint) for name, file in files.items()}
        new = msgspec.structs.replace(
            new,
            files={name: part.bytes for name, part in parts.items()},
            checksums={name: part.checksum for name, part in parts.items()},
            number=max(numbers, default=0) + 1,
            earlier=[before.number, *before.earlier][:_MOST_EARLIER] if before else [],
        )
        if self.read() != before or not storage.swap(_manifest_path(new.number), seal(new), None):
            raise BusyError(f"Another `{self.kind}` is writing to {storage.root}.", "Run again when it has ended.")
        storage.copy_many({name: part.path for name, part in parts.items() if _NAMED_AFTER_CONTENT.fullmatch(name)})
        sources = {name: part.path for name, part in parts.items() if not _NAMED_AFTER_CONTENT.fullmatch(name)}
        sources[MARKER] = self._stored(MARKER, seal(new), new.fingerprint).path
        present = self._sizes()
        obsolete = [name for name in present if name not in files and not _NAMED_AFTER_CONTENT.fullmatch(name)]
        if not storage.replace_together(sources, obsolete):
            self._replace_in_turn(sources, obsolete, is_entry)
        storage.delete([DAMAGE_MARK])
        return new

    def _stored(self, name: str, file: Part | bytes, fingerprint: str) -> Part:
        if isinstance(file, Part):
            return file
        write(self.storage, path := f"{WORK}/{fingerprint}/{name}", file)
        return Part(path, 0, 0, len(file), checksum_of([file]))

    def _replace_in_turn(self, sources: dict[str, str], obsolete: list[str], is_entry: Callable[[str], bool]) -> None:
        """A bucket changes one object at a time. Where a reader could get half of each result, it gets neither."""
        if (
            sum(
                name.endswith((STATE, ".bin", ".idx", ".ds", ".index", ".npy", ".gz")) for name in (*sources, *obsolete)
            )
            > 1
        ):
            self.storage.delete(filter(is_entry, [*sources, *obsolete]))
        for turn in ((False, False), (False, True), (True, False)):
            self.storage.copy_many({n: path for n, path in sources.items() if (n == MARKER, is_entry(n)) == turn})
        self.storage.delete(obsolete)

    def tidy(self, current: DerivedManifest[F], keep: int, may_stay: Callable[[DerivedManifest[Any]], bool]) -> None:
        """Delete all but the last `keep` results, and the work files."""
        storage = self.storage
        others = other_manifests(storage)
        kept = [current, *filter(may_stay, filter(None, map(others.get, current.earlier[: keep - 1])))]
        needed = {name for result in kept for name in result.files}
        gone = [result for number, result in others.items() if number not in {result.number for result in kept}]
        storage.delete({name for result in gone for name in result.files} - needed)
        storage.delete(_manifest_path(result.number) for result in gone)
        for folder in {name.partition("/")[0] for result in others.values() for name in result.files if "/" in name}:
            storage.remove_folder(folder)
        self.clear_work()

    def clear_work(self, folder: str = WORK) -> None:
        """The files that say what the work is made from go last."""
        paths = self.storage.files(folder)
        self.storage.delete(path for path in paths if not path.endswith(WORK_ORIGINS))
        self.storage.delete(path for path in paths if path.endswith(WORK_ORIGINS))
        self.storage.remove_folder(folder)
