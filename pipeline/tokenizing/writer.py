"""Write a unit's parts, its rejects and, last, its receipt."""

import os
from operator import itemgetter
from typing import Self

import msgspec
import pyarrow as pa

from pipeline.arrays import Ragged, in_groups
from pipeline.corpus.batch import BATCH_BYTES, Batch
from pipeline.corpus.blocklist import hash_of
from pipeline.corpus.reader import Segment
from pipeline.corpus.shard import Identity
from pipeline.encoders.encoder import to_rows
from pipeline.output.columns import IDS
from pipeline.output.receipts import PARTS, UnitReceipt, damage_path, receipt_path
from pipeline.stats.counts import Counts
from pipeline.storage.parts import FileWriter, PartWriter
from pipeline.storage.sealed import seal
from pipeline.storage.storage import Storage, write
from pipeline.tokenizer.framing import Framed


class UnitWriter:
    """With `sorts`, the rows are put in the order of their sources' names, which is the order of a folder's files.

    An archive can only be read in its own order. So its rows wait in a scratch file until it has ended.
    """

    def __init__(self, storage: Storage, id: str, part_bytes: int, *, sorts: bool) -> None:
        self._storage = storage
        self._id = id
        self._parts = PartWriter(storage, f"{PARTS}/{id}", part_bytes)
        self._rejects = FileWriter(storage)
        self._blocked: set[str] = set()
        self._unusable: set[str] = set()
        self._unsorted = storage.scratch().open("w+b") if sorts else None
        self._runs: list[tuple[str, int, int]] = []
        self._schema: pa.Schema = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._parts.discard()
        self._rejects.discard()
        if self._unsorted:
            self._unsorted.close()
            os.unlink(self._unsorted.name)

    def add(self, batch: Batch, framed: Framed) -> None:
        self._rejects.write(msgspec.json.Encoder().encode_lines(batch.rejects))
        self._rejects.rows += len(batch.rejects)
        self._blocked.update(map(hash_of, batch.blocked))
        self._unusable.update(map(hash_of, batch.unusable))
        if not len(batch):
            return
        rows = to_rows(batch, framed)
        if self._unsorted is None:
            self._parts.add(rows, len(framed.ids.values))
            return
        self._schema = rows.schema
        for source, start, end in batch.source_runs():
            self._runs.append((source, self._unsorted.tell(), self._unsorted.write(rows[start:end].serialize())))

    def finish(self, engine: str, sources: dict[str, Identity], counts: Counts, segment: Segment | None) -> UnitReceipt:
        for runs in in_groups(sorted(self._runs), itemgetter(2), BATCH_BYTES // 2):
            rows = pa.concat_batches([self._read_run(start, size) for _, start, size in runs])
            self._parts.add(rows, len(Ragged.of(rows[IDS]).values))
        receipt = UnitReceipt(
            unit=self._id,
            engine=engine,
            sources=sources,
            parts=self._parts.finish(),
            rejects=self._rejects.store(f"{PARTS}/{self._id}", "rejects") if self._rejects.rows else None,
            counts=msgspec.Raw(msgspec.json.encode(counts)),
            segment=segment,
            blocked=sorted(self._blocked),
            unusable=sorted(self._unusable),
        )
        write(self._storage, receipt_path(self._id), seal(receipt, indented=False))
        self._storage.delete([damage_path(self._id)])
        return receipt

    def _read_run(self, start: int, size: int) -> pa.RecordBatch:
        assert self._unsorted is not None
        self._unsorted.seek(start)
        return pa.ipc.read_record_batch(pa.py_buffer(self._unsorted.read(size)), self._schema)
