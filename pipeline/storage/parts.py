"""Write and read *parts*: the large files that tasks produce, each with a checksum.

A part is hashed while it is written, and its name contains the start of that hash: `PREFIX.HASH.EXTENSION`. So a file
is never replaced by one with other content, and a task that runs twice does no harm. The `Part` record goes into a
receipt or a manifest, and a reader checks the file against it.

`FileWriter` writes any bytes. `PartWriter` builds on it to write rows as Arrow streams.
"""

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

_FLUSH_EVERY_BYTES = 4 << 20
_NO_SIZE_LIMIT = 2**62


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The record of a stored file. For a file of lines, `rows` counts those. Counts that do not apply are 0."""

    path: str
    rows: int
    tokens: int
    bytes: int
    checksum: str


class FileWriter:
    """Writes one part to a scratch file. End it with `store` or `discard`.

    The caller may add to `rows` and `tokens`, which go into the part's record. Pass `read_soon` if the file is about
    to be read again, so that it stays in the page cache.
    """

    closed = False  # pyarrow looks for this on a file that it writes to.

    def __init__(self, storage: Storage, *, read_soon: bool = False) -> None:
        self.size = 0
        self.rows = 0
        self.tokens = 0
        self._storage = storage
        self._read_soon = read_soon
        self._path = storage.scratch()
        self._file = self._path.open("wb")
        self._hasher = xxhash.xxh3_128()
        self._flusher = ThreadPoolExecutor(1)
        self._flushes: list[Future[None]] = []
        self._size_at_last_flush = 0

    def write(self, data: Any) -> None:
        self._hasher.update(data)
        self.size += self._file.write(data)
        # Flushing in the background lets the disk work while we do, so the final fsync has little to wait for.
        is_flush_due = self.size - self._size_at_last_flush > _FLUSH_EVERY_BYTES
        if is_flush_due and (not self._flushes or self._flushes[-1].done()):
            self._flushes.append(self._flusher.submit(self._flush))
            self._size_at_last_flush = self.size

    def _flush(self) -> None:
        os.fsync(self._file.fileno())
        if hasattr(os, "posix_fadvise") and not self._read_soon:
            # The kernel reuses these cache pages faster than it finds new ones.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def store(self, prefix: str, extension: str) -> Part:
        """Move the file to `PREFIX.HASH.EXTENSION` in the storage, and return its record."""
        self._flusher.shutdown()
        for flush in self._flushes:
            flush.result()  # The kernel reports a failed write only once, and it may have told that thread.
        self._file.close()
        digest = self._hasher.hexdigest()
        part = Part(f"{prefix}.{digest[:16]}.{extension}", self.rows, self.tokens, self.size, f"xxh3-128:{digest}")
        self._storage.put(self._path, part.path)
        return part

    def discard(self) -> None:
        self._flusher.shutdown()
        self._path.unlink(missing_ok=True)


class PartWriter:
    """Writes batches of rows to parts, and starts a new part whenever one has reached `part_bytes`.

    The format is the Arrow IPC stream, because `datasets` loads no other. Leave `compression` off for a file that
    `datasets` will open: it can memory-map only uncompressed ones.
    """

    def __init__(
        self, storage: Storage, prefix: str, part_bytes: int = _NO_SIZE_LIMIT, compression: str | None = None
    ) -> None:
        self._storage = storage
        self._prefix = prefix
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
        """Store the open part, if there is one, and return all parts so far. More rows may be added afterwards."""
        if self._file is not None:
            self._stream.close()
            self._parts.append(self._file.store(self._prefix, "arrow"))
            self._file = None
        return self._parts

    def discard(self) -> None:
        """Drop the open part. Those that are stored already stay."""
        if self._file is not None:
            self._file.discard()


def empty_part(no_rows: pa.RecordBatch) -> bytes:
    """Return an Arrow stream of one empty batch. `datasets` cannot open a dataset that has no file, or no batch."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, no_rows.schema) as writer:
        writer.write_batch(no_rows)
    return bytes(sink.getvalue())


def read_part(storage: Storage, part: Part, remedy: str) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a part. If it is missing or damaged, raise DamagedError with `remedy` as the advice.

    The checksum is checked before the first row, because Arrow trusts the offsets in a file, and could crash on
    damaged ones. Only the packs of the first release have no checksums.
    """
    try:
        with storage.local(part.path) as path:
            with path.open("rb") as file:
                if part.checksum and checksum_of(blocks_of(file)) != part.checksum:
                    raise _damaged(storage, part, remedy)
            with pa.OSFile(str(path)) as file:
                yield from pa.ipc.open_stream(file)
    except FileNotFoundError:
        raise _damaged(storage, part, remedy) from None


def checked_blocks(storage: Storage, part: Part, remedy: str) -> Iterator[bytes]:
    """Yield a part's bytes in one pass. If they were not the right ones, raise DamagedError after the last block."""
    hasher = xxhash.xxh3_128()
    with suppress(FileNotFoundError):
        for block in stream(storage, part.path):
            hasher.update(block)
            yield block
    if part.checksum != f"xxh3-128:{hasher.hexdigest()}":
        raise _damaged(storage, part, remedy)


def has_checksum(storage: Storage, part: Part) -> bool:
    """Read a part in full, and return whether it has its checksum."""
    return stored_checksum(storage, part.path) == part.checksum


def stored_checksum(storage: Storage, path: str) -> str | None:
    """Compute a stored file's checksum. Returns None if there is no such file."""
    try:
        return checksum_of(stream(storage, path))
    except FileNotFoundError:
        return None


def _damaged(storage: Storage, part: Part, remedy: str) -> DamagedError:
    return DamagedError(f"{storage.root}/{part.path} is missing or damaged.", remedy)
