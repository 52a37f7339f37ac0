"""The one reader of a published snapshot: its files, and its rows by batches of columns. All of it is checked."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.errors import DamagedError, SnapshotGoneError
from pipeline.output import legacy
from pipeline.output.manifest import Manifest
from pipeline.output.state import INFO, STATE, DatasetState, OutputState
from pipeline.progress import Progress
from pipeline.storage.parts import Part, checked_blocks, read_part, stored_checksum
from pipeline.storage.sealed import checksum_of, decode, decode_or_none, to_json
from pipeline.storage.storage import Storage, write
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec

T = TypeVar("T")
MANIFEST = "manifest.json"
STATS = "stats.json"
VALIDATION = "validation.json"
REPORT = "report.html"
REJECTS = "rejects.jsonl"
TOKENS = "tokens.parquet"
SOURCES = "sources.parquet"
NO_ROWS = "empty.arrow"
PIN = "pinned"
DAMAGE = "damaged"
REBUILD = "Run again with output.rebuild=true, which publishes afresh and reuses the sound parts."
_RUN_AGAIN = "Run `tokenmill verify`, then `tokenmill run` to make it again."


def snapshot_folder(number: int) -> str:
    return f"snapshots/{number:06}"


@dataclass(frozen=True)
class Snapshot:
    storage: Storage
    manifest: Manifest

    @classmethod
    def open(cls, storage: Storage, number: int) -> "Snapshot":
        path = f"{snapshot_folder(number)}/{MANIFEST}"
        try:
            snapshot = cls(storage, decode(storage.read(path), Manifest, partial(legacy.manifest, storage)))
            if snapshot.number != number:
                raise ValueError(f"is that of snapshot {snapshot.number}")
            if contradiction := snapshot.manifest.contradiction():
                raise ValueError(contradiction)
        except ValueError as error:
            raise DamagedError(f"{storage.root}/{path} {error}.", REBUILD) from None
        return snapshot

    @property
    def number(self) -> int:
        return self.manifest.snapshot

    @property
    def folder(self) -> str:
        return snapshot_folder(self.number)

    @property
    def data_files(self) -> list[str]:
        return [part.path for part in self.manifest.parts] or [f"{self.folder}/{NO_ROWS}"]

    @property
    def dataset_state(self) -> DatasetState:
        """The state.json with which `datasets` opens the snapshot's own folder."""
        return DatasetState.of([f"../../{path}" for path in self.data_files], self.manifest.fingerprint)

    def has(self, name: str) -> bool:
        """Whether one of the snapshot's own files is there, with its checksum."""
        path = f"{self.folder}/{name}"
        if name == STATE:
            return decode_or_none(self.storage.read(path), DatasetState) == self.dataset_state
        expected = self.manifest.files.get(name)
        return expected is not None and stored_checksum(self.storage, path) == expected.checksum

    def read(self, name: str) -> bytes:
        data = self.storage.read(f"{self.folder}/{name}")
        expected = self.manifest.files.get(name)
        if data is None or expected is None or checksum_of([data]) != expected.checksum:
            raise self._damaged(f"{self.folder}/{name}")
        return data

    def read_json(self, name: str, kind: type[T]) -> T:
        try:
            return decode(self.read(name), kind)
        except ValueError:
            raise self._damaged(f"{self.folder}/{name}") from None

    def spec(self) -> Spec:
        """The tokenizer that made the rows."""
        with tempfile.TemporaryDirectory() as folder:
            for name in self.manifest.files:
                if name.startswith("tokenizer/") and ".." not in name.split("/"):
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(self.read(name))
            return Spec.merge(replace(read_files(f"{folder}/tokenizer"), origin=self.manifest.tokenizer.origin))

    def vocabulary(self, ids: list[int] | None = None) -> list[str]:
        """The token of each id, or of these, as the tokenizer's files write it. An id without one gets an empty one."""
        known = arrays.view(self._entries["id"])
        tokens = self._entries["token"]
        wanted = np.arange(self.manifest.tokenizer.size) if ids is None else np.array(ids, np.int64)
        places = np.maximum(np.searchsorted(known, wanted, side="right") - 1, 0)
        found = zip(arrays.take(tokens, places).to_pylist(), known[places] == wanted, strict=True)
        return [token if is_known else "" for token, is_known in found]

    @cached_property
    def _entries(self) -> dict[str, pa.Array]:
        import pyarrow.parquet as pq

        table = pq.ParquetFile(pa.BufferReader(self.read(TOKENS))).read(["id", "token"], use_threads=False)
        return {name: table[name].combine_chunks() for name in table.column_names}

    def batches(
        self, columns: list[str] | None = None, parts: Iterable[Part] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows of all parts, or of these, with all columns, or these."""
        for part in self.manifest.parts if parts is None else parts:
            try:
                for batch in read_part(self.storage, part, _RUN_AGAIN):
                    yield batch if columns is None else batch.select(columns)
            except DamagedError:
                raise self._damaged(part.path) from None

    @cached_property
    def schema(self) -> pa.Schema:
        try:
            with self.storage.open(self.data_files[0]) as file:
                return pa.ipc.open_stream(file).schema
        except (OSError, pa.ArrowException, UnicodeError):
            raise self._damaged(self.data_files[0]) from None

    def require_loadable(self) -> None:
        """`datasets` would load a part that is cut between two batches without an error."""
        for name in (STATE, INFO):
            if not self.has(name):
                raise self._damaged(f"{self.folder}/{name}")
        sizes = self.storage.files("parts")
        for part in self.manifest.parts:
            if part.path not in sizes or sizes[part.path].size != part.bytes:
                raise self._damaged(part.path)

    def _damaged(self, path: str) -> DamagedError:
        state = decode_or_none(self.storage.read(STATE), OutputState)
        if state and self.number in state.dropped:
            return SnapshotGoneError(
                f"Snapshot {self.number} of {self.storage.root} was deleted while it was being read.", "Run again."
            )
        return DamagedError(f"{self.storage.root}/{path} is missing or damaged.", _RUN_AGAIN)


def download(snapshot: Snapshot, cache: Storage) -> None:
    """Only this snapshot's parts are downloaded, and each only once."""
    present = cache.files("parts")
    manifest = snapshot.manifest
    missing = [part for part in manifest.parts if part.path not in present or present[part.path].size != part.bytes]
    with cache.working(), Progress("downloading", sum(part.bytes for part in missing)) as progress:
        for part in missing:
            write(cache, part.path, checked_blocks(snapshot.storage, part, "Run `tokenmill verify`, then a refresh."))
            progress.advance(part.bytes)
        for name in (INFO,) if manifest.parts else (INFO, NO_ROWS):
            write(cache, f"{snapshot.folder}/{name}", snapshot.read(name))
        write(cache, f"{snapshot.folder}/{STATE}", to_json(snapshot.dataset_state))
