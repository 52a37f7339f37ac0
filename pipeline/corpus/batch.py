"""A batch: a few megabytes of documents as Arrow columns, with the records among them that gave no document."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.corpus.fields import Field, Fields
from pipeline.corpus.records import Columns, too_large

BATCH_BYTES = 7 << 18  # a little under two blocks
_COST_OF_A_RECORD = 16


class Reject(msgspec.Struct, frozen=True):
    source: str
    line: int
    reason: str


@dataclass(frozen=True)
class Batch:
    """`texts` has a column for each field of the encoder, and `metadata` the id and the kept fields.

    `places` says where each document is from: its `source` as an index into `sources`, its `row`
    and its `line`. `empty` counts the empty texts of each source. `blocked` has the names by which a blocklist
    made rejects of documents, and `unusable` the ids of those that an encoder did.
    """

    sources: list[str]
    places: pa.RecordBatch
    texts: list[pa.Array]
    metadata: dict[str, pa.Array]
    rejects: list[Reject] = field(default_factory=list)
    empty: Counter[str] = field(default_factory=Counter)
    blocked: set[str] = field(default_factory=set)
    unusable: set[str] = field(default_factory=set)
    masked: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return int(self.places.num_rows)

    @cached_property
    def sizes(self) -> Ints:
        """The bytes of text in each document."""
        return sum((Ragged.of(text).lengths for text in self.texts), np.zeros(len(self), np.int64))

    @cached_property
    def follows(self) -> Mask:
        """Which rows are further ones of the record before, as an encoder may make them."""
        sources, rows = self._sources_and_rows
        return ~(arrays.changes(sources) | arrays.changes(rows))

    def source_runs(self) -> list[tuple[str, int, int]]:
        """Each source that has documents here, with the first of them and the one after the last."""
        borders = np.searchsorted(arrays.view(self.places["source"]), np.arange(len(self.sources) + 1)).tolist()
        return [(name, a, b) for name, (a, b) in zip(self.sources, pairwise(borders), strict=True) if a < b]

    def place(self, document: int) -> tuple[str, int]:
        """A document's source and row."""
        sources, rows = self._sources_and_rows
        return self.sources[sources[document]], int(rows[document])

    @cached_property
    def _sources_and_rows(self) -> tuple[Ints, Ints]:
        return arrays.view(self.places["source"]), arrays.view(self.places["row"])

    def names(self) -> pa.RecordBatch:
        """The columns by which a document is known in the output."""
        sources = arrays.strings(self.sources).take(self.places["source"])
        return arrays.record_batch({"source": sources, "row": self.places["row"], "id": self.metadata["id"]})

    def reject(self, reasons: dict[int, str]) -> "Batch":
        """With the documents at these places made rejects."""
        rejects = [Reject(self.place(n)[0], self.places["line"][n].as_py(), why) for n, why in reasons.items()]
        order = {source: number for number, source in enumerate(self.sources)}
        rejects = sorted([*self.rejects, *rejects], key=lambda reject: (order[reject.source], reject.line))
        return replace(self.take(np.delete(np.arange(len(self)), list(reasons))), rejects=rejects)

    def reject_unusable(self, reasons: dict[int, str]) -> "Batch":
        """Such a reason may quote the record, so a blocklist must reach the reject too."""
        if not reasons:
            return self
        names = self.names().to_pylist()
        own = [names[place] for place in reasons]
        ids = {name["id"].strip() if name["id"] else f"{name['source']}:{name['row']}" for name in own}
        return replace(self.reject(reasons), unusable=ids | {name["source"] for name in own if not name["id"]})

    def take(self, documents: Ints) -> "Batch":
        return replace(
            self,
            places=arrays.take(self.places, documents),
            texts=[arrays.take(text, documents) for text in self.texts],
            metadata={name: arrays.take(label, documents) for name, label in self.metadata.items()},
        )


class BatchBuilder:
    """Gathers the blocks of one or more files. Every record ends as a document, an empty text or a reject."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._sources: list[str] = []
        self._blocks: list[Columns] = []
        self._places: list[Ints] = []
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= BATCH_BYTES

    def start(self, source: str) -> None:
        """What is added next is from this source, which is counted even if it has no records."""
        if self._sources[-1:] != [source]:
            self._sources.append(source)

    def add(self, block: Columns, first_row: int) -> None:
        count = len(block.lines)
        self._blocks.append(block)
        self._places.append(
            np.stack([np.full(count, len(self._sources) - 1), first_row + np.arange(count), block.lines])
        )
        self._size += sum(column.nbytes for column in chain(*block.texts, block.metadata)) + count * _COST_OF_A_RECORD

    def build(self) -> Batch:
        if not self._blocks:
            self.add(Columns.of_records([], self._fields), 0)
        fields = self._fields
        blocks = self._blocks
        places = np.concatenate(self._places, axis=1, dtype=np.int64)
        pieces = [_joined([block.texts[number] for block in blocks]) for number in range(len(fields.texts))]
        batch = Batch(
            sources=self._sources,
            places=arrays.record_batch(dict(zip(("source", "row", "line"), map(arrays.numbers, places), strict=True))),
            texts=list(map(self._text, fields.texts, pieces)),
            metadata=dict(zip(fields.metadata, _joined([block.metadata for block in blocks]), strict=True)),
        )
        large = np.flatnonzero(batch.sizes > fields.corpus.max_record_bytes)
        reasons = dict.fromkeys(large.tolist(), str(too_large(fields.corpus)))
        for block, start in zip(blocks, accumulate((len(b.lines) for b in blocks), initial=0), strict=False):
            reasons |= {start + place: reason for place, reason in block.rejects.items()}
        return _without_empty(batch.reject(reasons) if reasons else batch)

    def _text(self, wanted: Field, pieces: list[pa.Array]) -> pa.Array:
        has_lf = self._fields.corpus.newlines == "lf" and not wanted.as_json
        if not wanted.between and not has_lf:
            return pieces[0]
        import pyarrow.compute as pc

        text = pieces[0]
        if wanted.between:
            nothing, *between = arrays.strings(["", *wanted.between])
            text = pc.binary_join_element_wise(*chain(*zip(between, pieces, strict=False)), between[-1], nothing)
        return pc.replace_substring(pc.replace_substring(text, "\r\n", "\n"), "\r", "\n") if has_lf else text


def _joined(blocks: list[list[pa.Array]]) -> list[pa.Array]:
    return blocks[0] if len(blocks) == 1 else [pa.concat_arrays(pieces) for pieces in zip(*blocks, strict=True)]


def _without_empty(batch: Batch) -> Batch:
    if batch.sizes.all():
        return batch
    counts = np.bincount(arrays.view(batch.places["source"])[batch.sizes == 0]).tolist()
    batch.empty.update(dict(zip(batch.sources, counts, strict=False)))
    return batch.take(np.flatnonzero(batch.sizes))
