"""Parts and their receipts.

A unit's id is `SLOT-CONTENT`. The slot hashes the recipe and the names and sizes of the unit's
shards, so a listing is enough to find candidates. The content hashes the shards' digests. All of
a unit's files start with its id, and its receipt is written last.
"""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.corpus.records import Document, Reject
from pipeline.corpus.shard import Identity
from pipeline.corpus.units import Unit
from pipeline.store.recipe import digest
from pipeline.store.storage import Storage
from pipeline.tokenizer.framing import Framed
from pipeline.version import FORMAT_VERSION

PARTS = "parts"
_OURS = re.compile(rf"{PARTS}/([0-9a-f]{{20}}-[0-9a-f]{{20}})\.([0-9a-f]{{16}}\.(arrow|rejects)|json|damaged)")
_COLUMNS = ("input_ids", "length", "source", "row", "id", "token_type_ids")
_WRITE_BACK_BYTES = 4 << 20


class Part(msgspec.Struct, frozen=True):
    """A file of a unit. For a file of rejects, `rows` counts its lines."""

    path: str
    rows: int
    tokens: int
    bytes: int
    checksum: str


class Receipt(msgspec.Struct, kw_only=True):
    """`counts` is left as JSON, since planning reads many receipts and needs none of it."""

    format_version: int = FORMAT_VERSION
    unit: str
    engine: str
    sources: dict[str, Identity]
    parts: list[Part]
    rejects: Part | None
    counts: msgspec.Raw

    def files(self) -> list[Part]:
        return [*self.parts, self.rejects] if self.rejects else self.parts


def slot_of(unit: Unit, recipe_id: str) -> str:
    return digest([recipe_id, unit.piece, unit.pieces, [(shard.source, shard.size) for shard in unit.shards]])[:20]


def unit_id(slot: str, digests: Iterable[str]) -> str:
    return f"{slot}-{digest(list(digests))[:20]}"


def slot_in(unit: str) -> str:
    return unit.partition("-")[0]


def owner_of(path: str) -> str | None:
    """The id of the unit that a file belongs to, or None if the file is not ours."""
    match = _OURS.fullmatch(path)
    return match[1] if match else None


def receipt_path(unit: str) -> str:
    return f"{PARTS}/{unit}.json"


def damage_path(unit: str) -> str:
    """While this file exists, the unit counts as missing."""
    return f"{PARTS}/{unit}.damaged"


def parse_receipt(data: bytes | None) -> Receipt | None:
    try:
        return None if data is None else msgspec.json.decode(data, type=Receipt)
    except ValueError:
        return None


def kept_column(field: str) -> str:
    return f"record_{field}" if field in _COLUMNS else field


def to_arrow(documents: list[Document], framed: Framed, keep_fields: list[str]) -> pa.RecordBatch:
    columns = {
        "input_ids": arrays.lists(framed.ids, framed.offsets),
        "length": arrays.numbers(np.diff(framed.offsets)),
        "source": arrays.strings([document.source for document in documents]),
        "row": arrays.numbers(np.array([document.row for document in documents], np.int64)),
        "id": arrays.strings([document.id for document in documents]),
    }
    if framed.type_ids is not None:
        columns["token_type_ids"] = arrays.lists(framed.type_ids, framed.offsets)
    for place, field in enumerate(keep_fields):
        columns[kept_column(field)] = arrays.strings([document.kept[place] for document in documents])
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def _write_back(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(os, "posix_fadvise"):  # reusing these pages is cheaper than filling the cache with new ones
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class _Scratch:
    """A scratch file that hashes what is written to it."""

    closed = False

    def __init__(self, storage: Storage) -> None:
        self._storage, self._path = storage, storage.scratch()
        self._file, self._hash = self._path.open("wb"), xxhash.xxh3_128()
        self.size = self.rows = self.tokens = self._written_back = 0
        self._thread = ThreadPoolExecutor(1)
        self._syncs: list[Future[None]] = []

    def write(self, data: Any) -> None:
        self._hash.update(data)
        self.size += self._file.write(data)
        if self.size - self._written_back > _WRITE_BACK_BYTES and (not self._syncs or self._syncs[-1].done()):
            # The disk works while we encode, and the final fsync has little to wait for.
            self._syncs.append(self._thread.submit(_write_back, self._file.fileno()))
            self._written_back = self.size

    def store(self, unit: str, extension: str) -> Part:
        self._thread.shutdown()
        for sync in self._syncs:
            sync.result()  # the kernel reports a failed write only once
        self._file.close()
        checksum = self._hash.hexdigest()
        part = Part(
            f"{PARTS}/{unit}.{checksum[:16]}.{extension}", self.rows, self.tokens, self.size, f"xxh3-128:{checksum}"
        )
        self._storage.put(self._path, part.path)
        return part

    def discard(self) -> None:
        self._thread.shutdown()
        self._path.unlink(missing_ok=True)


class UnitWriter:
    """Writes a unit's rows, as parts of a bounded size, and its rejects.

    Each file is named after its checksum, so no file ever replaces one with other content.
    """

    def __init__(self, storage: Storage, unit: str, part_bytes: int) -> None:
        self._storage, self._unit, self._part_bytes = storage, unit, part_bytes
        self._parts: list[Part] = []
        self._rows: _Scratch | None = None
        self._rejects: _Scratch | None = None
        self._stream: Any = None

    def add_rows(self, batch: pa.RecordBatch, tokens: int) -> None:
        if self._rows is None:
            self._rows = _Scratch(self._storage)
            # `datasets` loads only the stream format, and maps it only if it is not compressed.
            self._stream = pa.ipc.new_stream(self._rows, batch.schema)
        self._stream.write_batch(batch)
        self._rows.rows += batch.num_rows
        self._rows.tokens += tokens
        if self._rows.size >= self._part_bytes:
            self._end_part()

    def add_rejects(self, rejects: list[Reject]) -> None:
        if rejects:
            self._rejects = self._rejects or _Scratch(self._storage)
            self._rejects.write(msgspec.json.Encoder().encode_lines(rejects))
            self._rejects.rows += len(rejects)

    def _end_part(self) -> None:
        if self._rows is not None:
            self._stream.close()
            self._parts.append(self._rows.store(self._unit, "arrow"))
            self._rows = None

    def finish(self) -> tuple[list[Part], Part | None]:
        self._end_part()
        return self._parts, self._rejects.store(self._unit, "rejects") if self._rejects else None

    def discard(self) -> None:
        for scratch in filter(None, (self._rows, self._rejects)):
            scratch.discard()


def blocks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(1 << 20), b"")


def checksum_of(blocks: Iterable[bytes]) -> str:
    total = xxhash.xxh3_128()
    for block in blocks:
        total.update(block)
    return f"xxh3-128:{total.hexdigest()}"
