"""Put an archive's rows in the order of its members' names, which is the order of a folder's files."""

import pyarrow as pa

from pipeline.arrays import Ragged
from pipeline.corpus import batch as batches
from pipeline.store.parts import IDS, PartWriter
from pipeline.store.storage import Storage


class SortingWriter:
    """An archive can only be read in its own order. So its rows wait in a scratch file until it has ended."""

    def __init__(self, storage: Storage, parts: PartWriter) -> None:
        self._path, self._parts = storage.scratch(), parts
        self._file = self._path.open("w+b")
        self._runs: list[tuple[str, int, int]] = []
        self._schema: pa.Schema = None

    def add(self, rows: pa.RecordBatch, runs: list[tuple[str, int, int]]) -> None:
        self._schema = rows.schema
        for source, start, end in runs:
            self._runs.append((source, self._file.tell(), self._file.write(rows[start:end].serialize())))

    def flush(self) -> None:
        held, size = [], 0
        for number, (_, start, length) in enumerate(sorted(self._runs), 1):
            self._file.seek(start)
            held.append(pa.ipc.read_record_batch(pa.py_buffer(self._file.read(length)), self._schema))
            size += length
            if size >= batches.BATCH_BYTES // 2 or number == len(self._runs):
                rows = pa.concat_batches(held)
                self._parts.add(rows, len(Ragged.of(rows[IDS]).values))
                held, size = [], 0

    def discard(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)
