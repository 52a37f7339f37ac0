"""A task's files: each is named after its checksum, and checked against that when it is read."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from pipeline.errors import DamagedError
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import Storage, blocks_of, stream

_WRITE_BACK_BYTES = 4 << 20


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file that a task wrote. For a file of rejects, `rows` counts its lines."""

    path: str
    rows: int
    tokens: int
    bytes: int
    checksum: str


class FileWriter:
    """A scratch file that hashes what is written to it. `read_soon` keeps it in the page cache."""

    closed = False

    def __init__(self, storage: Storage, *, read_soon: bool = False) -> None:
        self._storage = storage
        self._path = storage.scratch()
        self._read_soon = read_soon
        self._file = self._path.open("wb")
        self._hash = xxhash.xxh3_128()
        self.size = self.rows = self.tokens = self._written_back = 0
        self._thread = ThreadPoolExecutor(1)
        self._syncs: list[Future[None]] = []

    def write(self, data: Any) -> None:
        self._hash.update(data)
        self.size += self._file.write(data)
        if self.size - self._written_back > _WRITE_BACK_BYTES and (not self._syncs or self._syncs[-1].done()):
            # The disk works while we do, and the final fsync has little to wait for.
            self._syncs.append(self._thread.submit(self._write_back))
            self._written_back = self.size

    def _write_back(self) -> None:
        os.fsync(self._file.fileno())
        if hasattr(os, "posix_fadvise") and not self._read_soon:  # reusing these pages is cheaper than taking new ones
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def store(self, stem: str, extension: str) -> Part:
        """No file ever replaces one with other content, so a task that runs twice does no harm."""
        self._thread.shutdown()
        for sync in self._syncs:
            sync.result()  # the kernel reports a failed write only once
        self._file.close()
        checksum = self._hash.hexdigest()
        part = Part(f"{stem}.{checksum[:16]}.{extension}", self.rows, self.tokens, self.size, f"xxh3-128:{checksum}")
        self._storage.put(self._path, part.path)
        return part

    def discard(self) -> None:
        self._thread.shutdown()
        self._path.unlink(missing_ok=True)


class PartWriter:
    """Rows as Arrow streams: `datasets` loads no other form, and maps a file only if it is not compressed."""

    def __init__(self, storage: Storage, stem: str, part_bytes: int = 2**62, compression: str | None = None) -> None:
        self._storage = storage
        self._stem = stem
        self._part_bytes = part_bytes
        self._options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
        self._parts: list[Part] = []
        self._file: FileWriter | None = None

    def add(self, rows: pa.RecordBatch, tokens: int = 0) -> None:
        if self._file is None:
            self._file = FileWriter(self._storage)
            self._stream = pa.ipc.new_stream(self._file, rows.schema, options=self._options)
        self._stream.write_batch(rows)
        self._file.rows += rows.num_rows
        self._file.tokens += tokens
        if self._file.size >= self._part_bytes:
            self.finish()

    def finish(self) -> list[Part]:
        if self._file is not None:
            self._stream.close()
            self._parts.append(self._file.store(self._stem, "arrow"))
            self._file = None
        return self._parts

    def discard(self) -> None:
        if self._file is not None:
            self._file.discard()


def empty_part(rows: pa.RecordBatch) -> bytes:
    """`datasets` opens neither a dataset without a file nor a stream without a batch."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return bytes(sink.getvalue())


def stored_checksum(storage: Storage, path: str) -> str | None:
    """None if there is no such file."""
    try:
        return checksum_of(stream(storage, path))
    except FileNotFoundError:
        return None


def is_sound(storage: Storage, part: Part) -> bool:
    return stored_checksum(storage, part.path) == part.checksum


def checked_blocks(storage: Storage, part: Part, remedy: str) -> Iterator[bytes]:
    """A part's bytes. It raises after the last of them if they are not the right ones."""
    total = xxhash.xxh3_128()
    with suppress(FileNotFoundError):
        for block in stream(storage, part.path):
            total.update(block)
            yield block
    if part.checksum != f"xxh3-128:{total.hexdigest()}":
        raise DamagedError(f"{storage.root}/{part.path} is missing or damaged.", remedy)


def read_part(storage: Storage, part: Part, remedy: str) -> Iterator[pa.RecordBatch]:
    """The checksum is checked first, since Arrow trusts the offsets that it reads."""
    damaged = DamagedError(f"{storage.root}/{part.path} is missing or damaged.", remedy)
    try:
        with storage.local(part.path) as path:
            with path.open("rb") as file:
                if part.checksum and checksum_of(blocks_of(file)) != part.checksum:
                    raise damaged
            with pa.OSFile(str(path)) as file:
                yield from pa.ipc.open_stream(file)
    except FileNotFoundError:
        raise damaged from None
