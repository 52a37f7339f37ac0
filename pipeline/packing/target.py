"""A folder derived from a snapshot. It is built beside its place, and renamed into it when whole."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config import MARKER
from pipeline.errors import BusyError, ConfigError, RefusedError, some
from pipeline.remote import is_url
from pipeline.store.disk import DiskStorage, make_folder, sync, try_lock
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output, to_json
from pipeline.store.recipe import digest
from pipeline.version import FORMAT_VERSION

Figures = dict[str, Any]
# What `datasets` and Megatron's data loader leave beside the data. They are stale once it is replaced.
_CACHES = re.compile(r"(.*/)?cache-\w+\.arrow|[^/]+/cache/\w+_indices/[^/]+|\.DS_Store")


class Target:
    def __init__(self, location: str, kind: str, output: Output) -> None:
        if is_url(location):
            raise ConfigError(f"{kind}.dir={location} is a URL.", "Give a local folder, and copy it afterwards.")
        self._name, self._kind, self._output = location, kind, output
        self._folder = Path(location).expanduser().resolve()
        source = output.storage.folder.resolve() if isinstance(output.storage, DiskStorage) else None
        if self._folder in (source, Path.cwd()) or os.path.ismount(self._folder):
            raise ConfigError(
                f"{kind}.dir={location} cannot be replaced as a whole.",
                "Give a folder of its own, such as one inside it.",
            )

    def ensure(
        self, manifest: Manifest, settings: dict[str, Any], write: Callable[[Path, str], Figures]
    ) -> tuple[Figures, bool]:
        """Have `write` fill the folder, unless it is up to date. Returns the figures, and whether it was."""
        fingerprint = digest([self._kind, manifest.fingerprint, manifest.recipe, settings])[:16]
        record, sizes = self._present()
        if record.get("fingerprint") == fingerprint and record["files"] == sizes:
            return record["figures"], True
        if record["files"] and record["settings"].get("name") != settings.get("name"):
            raise RefusedError(
                f"{self._name} holds the export {record['settings']['name']}, which this one would replace.",
                f"Give each export a folder of its own as {self._kind}.dir. Nothing was touched.",
            )
        with self._staging() as staging:
            fresh = staging / "new"
            fresh.mkdir()
            figures = write(fresh, fingerprint)
            record = {
                "format_version": FORMAT_VERSION,
                "kind": self._kind,
                "output": self._output.root,
                "snapshot": manifest.snapshot,
                "snapshot_fingerprint": manifest.fingerprint,
                "fingerprint": fingerprint,
                "settings": settings,
                "figures": figures,
                "files": _sizes(fresh),
            }
            (fresh / MARKER).write_bytes(to_json(record))
            for path in [*fresh.rglob("*"), fresh]:
                sync(path)
            self._present()  # somebody may have put a file there since
            if self._folder.exists():
                self._folder.rename(staging / "old")
            fresh.rename(self._folder)
            sync(self._folder.parent)
        return figures, False

    def _present(self) -> tuple[dict[str, Any], dict[str, int]]:
        """The folder's record and its files. Raises if any of them is not ours."""
        if self._folder.is_file():
            raise RefusedError(f"{self._name} is a file.", f"Give a new or empty folder as {self._kind}.dir.")
        try:
            record = msgspec.json.decode((self._folder / MARKER).read_bytes(), type=dict[str, Any])
        except (FileNotFoundError, ValueError):
            record = {}
        sizes = _sizes(self._folder)
        if record.get("kind") == self._kind:
            sizes = {name: size for name, size in sizes.items() if name != MARKER and not _CACHES.fullmatch(name)}
        else:
            record = {"files": {}}
        if foreign := sorted(sizes.keys() - record["files"].keys()):
            raise RefusedError(
                f"{self._name} holds files that `{self._kind}` did not write: {some(foreign)}.",
                f"Move them, or give a new or empty folder as {self._kind}.dir. Nothing was touched.",
            )
        return record, sizes

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        staging = self._folder.with_name(f".{self._folder.name}.tokenmill-partial")
        make_folder(staging)
        with (staging / "lock").open("a") as lock:
            if not try_lock(lock):
                raise BusyError(f"{self._name} is being written by another process.", "Run again when it has ended.")
            try:
                for leftover in ("new", "old"):
                    shutil.rmtree(staging / leftover, ignore_errors=True)
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)


def _sizes(folder: Path) -> dict[str, int]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path.lstat().st_size for path in paths}
