"""Write the files of one unit: its parts, its rejects and, last, its receipt.

Parts and rejects are named after their content and appear whole. Only the receipt makes them count, so a worker that
is killed at any point leaves files that nothing refers to, and which `gc` deletes.
"""

import os
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple, Self

import msgspec
import pyarrow as pa

from pipeline.arrays import Ragged, in_groups
from pipeline.build.takedowns import UnitFilter
from pipeline.encode.encoder import to_rows
from pipeline.output.columns import IDS
from pipeline.output.receipts import PARTS, UnitReceipt, damage_path, receipt_path
from pipeline.read.batch import BATCH_BYTES, Batch
from pipeline.read.segments import Segment
from pipeline.read.shard import Identity, Shard
from pipeline.stats.counts import Counts
from pipeline.storage.parts import FileWriter, PartWriter
from pipeline.storage.sealed import seal
from pipeline.storage.storage import Storage, write
from pipeline.tokenizer.framing import Framed


class UnitWriter:
    """Takes a unit's batches one by one. Use it in a `with` block, which removes its scratch files.

    An archive can only be read in the order in which it was packed. With `sort_by_source`, its rows are stored in the
    order of the members' names, so that it gives the same rows as the unpacked folder would.
    """

    def __init__(self, storage: Storage, id: str, part_bytes: int, *, sort_by_source: bool) -> None:
        self._storage = storage
        self._id = id
        self._parts = PartWriter(storage, f"{PARTS}/{id}", part_bytes)
        self._rejects = FileWriter(storage)
        self._sorter = _SourceSorter(storage) if sort_by_source else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._parts.discard()
        self._rejects.discard()
        if self._sorter:
            self._sorter.discard()

    def add(self, batch: Batch, framed: Framed) -> None:
        self._rejects.write(msgspec.json.Encoder().encode_lines(batch.rejects))
        self._rejects.rows += len(batch.rejects)
        if not len(batch):
            return
        rows = to_rows(batch, framed)
        if self._sorter is None:
            self._parts.add(rows, len(framed.ids.values))
            return
        for source, start, end in batch.source_runs():
            self._sorter.add(source, rows[start:end])

    def finish(
        self,
        engine: str,
        sources: dict[Shard, Identity],
        counts: Counts,
        segment: Segment | None,
        unit_filter: UnitFilter,
    ) -> UnitReceipt:
        """Store the last part, the rejects and the receipt, and return the receipt."""
        if self._sorter:
            for rows in self._sorter.sorted_batches():
                self._parts.add(rows, len(Ragged.of(rows[IDS]).values))
        receipt = UnitReceipt(
            unit=self._id,
            engine=engine,
            sources={shard.source: identity for shard, identity in sources.items()},
            parts=self._parts.finish(),
            rejects=self._rejects.store(f"{PARTS}/{self._id}", "rejects") if self._rejects.rows else None,
            counts=msgspec.Raw(msgspec.json.encode(counts)),
            segment=segment,
            blocked=sorted(unit_filter.named),
            dropped_by_name=unit_filter.named,
            dropped_copies=unit_filter.copies,
            unusable=sorted(unit_filter.unusable),
        )
        write(self._storage, receipt_path(self._id), seal(receipt, indented=False))
        # If the unit was made again because it was damaged, it is valid from here on.
        self._storage.delete([damage_path(self._id)])
        return receipt


class _Chunk(NamedTuple):
    """Consecutive rows of one source, and the bytes that they take in the scratch file."""

    source: str
    offset: int
    size: int


class _SourceSorter:
    """Holds rows in a scratch file, and gives them back in the order of their sources' names."""

    def __init__(self, storage: Storage) -> None:
        self._file = storage.scratch().open("w+b")
        self._chunks: list[_Chunk] = []
        self._schema: pa.Schema = None

    def add(self, source: str, rows: pa.RecordBatch) -> None:
        self._schema = rows.schema
        offset = self._file.tell()
        size = self._file.write(rows.serialize())
        self._chunks.append(_Chunk(source, offset, size))

    def sorted_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield all rows. The chunks of small files are joined, since each batch costs its readers some time."""
        for chunks in in_groups(sorted(self._chunks), attrgetter("size"), BATCH_BYTES // 2):
            yield pa.concat_batches([self._read(chunk) for chunk in chunks])

    def _read(self, chunk: _Chunk) -> pa.RecordBatch:
        self._file.seek(chunk.offset)
        return pa.ipc.read_record_batch(pa.py_buffer(self._file.read(chunk.size)), self._schema)

    def discard(self) -> None:
        self._file.close()
        os.unlink(self._file.name)
