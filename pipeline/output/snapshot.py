"""Read a published snapshot of an output: its statistics, its tokenizer and its rows.

Every command reads snapshots through `Snapshot`, which checks each file against the manifest before it is used.
Readers take no lock, so `gc` may delete a snapshot while it is being read. That raises SnapshotGoneError, on which a
job plans again. Any other missing or changed file raises DamagedError.
"""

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
from pipeline.output.state import INFO, STATE, DatasetState, StoreState
from pipeline.output.store import manifest_path, snapshot_folder
from pipeline.storage.parts import Part, read_part, stored_checksum
from pipeline.storage.sealed import checksum_of, decode, decode_or_none
from pipeline.storage.storage import Storage
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec

T = TypeVar("T")
# The files in a snapshot's folder.
STATS = "stats.json"
VALIDATION = "validation.json"
REPORT = "report.html"
REJECTS = "rejects.jsonl"
TOKENS = "tokens.parquet"
SOURCES = "sources.parquet"
PROFILES = "profiles.parquet"  # A snapshot of an earlier release has none.
NO_ROWS = "empty.arrow"  # A snapshot without parts has this, because `datasets` needs at least one data file.

REBUILD = "Run again with output.rebuild=true, which publishes a new snapshot and reuses the undamaged parts."
_RUN_AGAIN = "Run `tokenmill verify`, then `tokenmill run` to make it again."


@dataclass(frozen=True)
class Snapshot:
    """One snapshot. `storage` is that of the whole output."""

    storage: Storage
    manifest: Manifest

    @classmethod
    def open(cls, storage: Storage, number: int) -> "Snapshot":
        """Read and check a snapshot's manifest. Use `Output.snapshot` for a number that a user gave."""
        path = manifest_path(number)
        try:
            manifest = decode(storage.read(path), Manifest, partial(legacy.manifest, storage))
            if manifest.snapshot != number:
                raise ValueError(f"is that of snapshot {manifest.snapshot}")
            if contradiction := manifest.contradiction():
                raise ValueError(contradiction)
        except ValueError as error:
            raise DamagedError(f"{storage.root}/{path} {error}.", REBUILD) from None
        return cls(storage, manifest)

    @property
    def number(self) -> int:
        return self.manifest.snapshot

    @property
    def folder(self) -> str:
        return snapshot_folder(self.number)

    @property
    def data_files(self) -> list[str]:
        """The paths of the Arrow files that `datasets` loads, from the top of the output."""
        return [part.path for part in self.manifest.parts] or [f"{self.folder}/{NO_ROWS}"]

    @property
    def dataset_state(self) -> DatasetState:
        """The state.json with which `datasets` opens the snapshot's folder."""
        return DatasetState.of([f"../../{path}" for path in self.data_files], self.manifest.fingerprint)

    def has(self, name: str) -> bool:
        """Return whether a file of the snapshot's folder is there and intact."""
        path = f"{self.folder}/{name}"
        if name == STATE:  # The manifest has no checksum of this file, but says what it must hold.
            return decode_or_none(self.storage.read(path), DatasetState) == self.dataset_state
        expected = self.manifest.files.get(name)
        return expected is not None and stored_checksum(self.storage, path) == expected.checksum

    def read(self, name: str) -> bytes:
        """Read and check a file of the snapshot's folder."""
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

    def tokenizer_files(self) -> dict[str, bytes]:
        """Read the saved tokenizer. The keys are paths such as `tokenizer/tokenizer.json`."""
        files = {}
        for name in self.manifest.files:
            # Callers write files under these names, so none may lead out of their folder.
            if name.startswith("tokenizer/") and ".." not in name.split("/"):
                files[name] = self.read(name)
        return files

    def spec(self) -> Spec:
        """Load the tokenizer that made the rows."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.tokenizer_files().items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            files = read_files(f"{folder}/tokenizer")
            return Spec.merge(replace(files, origin=self.manifest.tokenizer.origin))

    def vocabulary(self, ids: list[int] | None = None) -> list[str]:
        """Return the token of each of these ids, or of all ids, as the tokenizer's files write it.

        A vocabulary may have gaps. An id in one gets an empty string.
        """
        known_ids = arrays.view(self._token_table["id"])
        wanted = np.arange(self.manifest.tokenizer.size) if ids is None else np.array(ids, np.int64)
        # For an id in a gap, this finds a neighbour's row, which `are_known` then rules out.
        rows = np.maximum(np.searchsorted(known_ids, wanted, side="right") - 1, 0)
        tokens = arrays.take(self._token_table["token"], rows).to_pylist()
        are_known = known_ids[rows] == wanted
        return [token if is_known else "" for token, is_known in zip(tokens, are_known, strict=True)]

    @cached_property
    def _token_table(self) -> dict[str, pa.Array]:
        """The columns `id` and `token` of tokens.parquet, which is sorted by id."""
        import pyarrow.parquet as pq

        table = pq.ParquetFile(pa.BufferReader(self.read(TOKENS))).read(["id", "token"], use_threads=False)
        return {name: table[name].combine_chunks() for name in table.column_names}

    def batches(
        self, columns: list[str] | None = None, parts: Iterable[Part] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows in order. By default, all columns of all parts are read."""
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

    def files_to_load(self) -> list[Part]:
        """Return the files that `datasets` needs to open the snapshot's folder."""
        if not self.has(STATE):
            raise self._damaged(f"{self.folder}/{STATE}")
        small_files = {STATE: self.storage.read(f"{self.folder}/{STATE}") or b"", INFO: self.read(INFO)}
        if not self.manifest.parts:
            small_files[NO_ROWS] = self.read(NO_ROWS)
        files = list(self.manifest.parts)
        for name, content in small_files.items():
            path = f"{self.folder}/{name}"
            files.append(Part(path, rows=0, tokens=0, bytes=len(content), checksum=checksum_of([content])))
        return files

    def _damaged(self, path: str) -> DamagedError:
        """Return the error for a file that cannot be read. The cause may be that `gc` has deleted the snapshot."""
        state = decode_or_none(self.storage.read(STATE), StoreState)
        if state and self.number in state.dropped:
            return SnapshotGoneError(
                f"Snapshot {self.number} of {self.storage.root} was deleted while it was being read.", "Run again."
            )
        return DamagedError(f"{self.storage.root}/{path} is missing or damaged.", _RUN_AGAIN)
