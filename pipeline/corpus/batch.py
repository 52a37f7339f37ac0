"""A batch: a few megabytes of documents as Arrow columns, with the records among them that gave no document."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.corpus.fields import Fields
from pipeline.corpus.records import Bad, Columns, Record, values_of

BATCH_BYTES = 7 << 18  # a little under two blocks
_COST_OF_A_RECORD = 16


class Reject(msgspec.Struct, frozen=True):
    source: str
    line: int
    reason: str


@dataclass(frozen=True)
class Batch:
    """`texts` has a column for each field of the encoder, and `labels` the id and the kept fields.

    `places` says where each document is from: its `source` as an index into `sources`, its `row`
    and its `line`. `empty` counts the empty texts of each source.
    """

    sources: list[str]
    places: pa.RecordBatch
    texts: list[pa.Array]
    labels: dict[str, pa.Array]
    rejects: list[Reject] = field(default_factory=list)
    empty: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return int(self.places.num_rows)

    @cached_property
    def sizes(self) -> Ints:
        """The bytes of text in each document."""
        return sum((Ragged.of(text).lengths for text in self.texts), np.zeros(len(self), np.int64))

    def source_runs(self) -> list[tuple[str, int, int]]:
        """Each source that has documents here, with the first of them and the one after the last."""
        borders = np.searchsorted(arrays.view(self.places["source"]), np.arange(len(self.sources) + 1)).tolist()
        return [(name, a, b) for name, (a, b) in zip(self.sources, pairwise(borders), strict=True) if a < b]

    def place(self, document: int) -> tuple[str, int]:
        """A document's source and row."""
        return self.sources[self.places["source"][document].as_py()], self.places["row"][document].as_py()

    def with_rejects(self, more: list[Reject]) -> "Batch":
        order = {source: number for number, source in enumerate(self.sources)}
        return replace(self, rejects=sorted([*self.rejects, *more], key=lambda r: (order[r.source], r.line)))

    def take(self, documents: Ints) -> "Batch":
        return replace(
            self,
            places=arrays.take(self.places, documents),
            texts=[arrays.take(text, documents) for text in self.texts],
            labels={name: arrays.take(label, documents) for name, label in self.labels.items()},
        )


class BatchBuilder:
    """Gathers the blocks of one or more files. Every record ends as a document, an empty text or a reject."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._sources: list[str] = []
        self._rejects: list[Reject] = []
        self._chunks: list[list[pa.Array]] = []  # the three places, the texts and the labels
        self._places: list[tuple[int, int, int]] = []  # of single records, not yet in a chunk
        self._values: list[list[str | None]] = []
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= BATCH_BYTES

    def start(self, source: str) -> None:
        """What is added next is from this source, which is counted even if it has no records."""
        if self._sources[-1:] != [source]:
            self._sources.append(source)

    def add(self, block: Columns | list[Record], first_row: int) -> None:
        if isinstance(block, Columns):
            self._add_columns(block, first_row)
            return
        for row, (line, record) in enumerate(block, first_row):
            values = values_of(record, self._fields)
            if isinstance(values, Bad):
                self._rejects.append(Reject(self._sources[-1], line, values.reason))
            else:
                self._places.append((len(self._sources) - 1, row, line))
                self._values.append(values)
                self._size += sum(map(len, filter(None, values)))
            self._size += 8 * _COST_OF_A_RECORD

    def _add_columns(self, block: Columns, first_row: int) -> None:
        self._end_records()
        count = len(block.lines)
        places = [np.full(count, len(self._sources) - 1), np.arange(first_row, first_row + count), block.lines]
        texts = block.texts
        if self._fields.corpus.newlines == "lf":
            import pyarrow.compute as pc

            texts = [pc.replace_substring(pc.replace_substring(text, "\r\n", "\n"), "\r", "\n") for text in texts]
        absent = pa.nulls(count, pa.string())
        strings = [*texts, *(block.labels.get(path, absent) for path in self._fields.labels.values())]
        self._chunks.append([*(arrays.numbers(place.astype(np.int64, copy=False)) for place in places), *strings])
        self._size += sum(column.nbytes for column in strings) + count * _COST_OF_A_RECORD

    def _end_records(self) -> None:
        if self._places:
            self._chunks.append(self._as_chunk())
            self._places, self._values = [], []

    def _as_chunk(self) -> list[pa.Array]:
        places = np.array(self._places, np.int64).reshape(-1, 3).T
        width = len(self._fields.texts) + len(self._fields.labels)
        strings = [arrays.strings([values[column] for values in self._values]) for column in range(width)]
        return [*map(arrays.numbers, places), *strings]

    def build(self) -> Batch:
        self._end_records()
        chunks, self._chunks = self._chunks or [self._as_chunk()], []
        columns = chunks[0] if len(chunks) == 1 else [pa.concat_arrays(pieces) for pieces in zip(*chunks, strict=True)]
        end_of_texts = 3 + len(self._fields.texts)
        batch = Batch(
            sources=self._sources,
            places=pa.RecordBatch.from_arrays(columns[:3], names=["source", "row", "line"]),
            texts=columns[3:end_of_texts],
            labels=dict(zip(self._fields.labels, columns[end_of_texts:], strict=True)),
            rejects=self._rejects,
        )
        if batch.sizes.all():
            return batch
        counts = np.bincount(arrays.view(columns[0])[batch.sizes == 0]).tolist()
        batch.empty.update(dict(zip(self._sources, counts, strict=False)))
        return batch.take(np.flatnonzero(batch.sizes))
