"""A batch holds about 2 MiB of documents as Arrow columns. It is what an encoder works on.

`BatchBuilder` makes one from parsed blocks:

1. Concatenate the blocks' columns, and note the source, row and line of each record.
2. Fill in a text template, and normalize line ends if the settings ask for it.
3. Move bad and oversized records to `rejects`.
4. Drop the empty texts, and count them.

So every record ends as exactly one of a document, a reject or an empty text, and the counts add up. Later steps (the
blocklist, dropping lines, masking, the encoder) each return a changed copy of the batch.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.read.fields import Field, Fields
from pipeline.read.records import Columns, too_large

# A batch is full at 1.75 MiB. That is a little under two blocks, so that two blocks usually fill it.
BATCH_BYTES = int(1.75 * 2**20)
# What a record counts for beside its text, so that a batch of empty or bad records fills up too.
_RECORD_OVERHEAD_BYTES = 16


class Reject(msgspec.Struct, frozen=True):
    """A record that did not become a document: where it starts, and why. It is stored in the output."""

    source: str
    line: int
    reason: str


class SourceRun(NamedTuple):
    """The documents of a batch from `start` to before `end`, which all come from one source."""

    source: str
    start: int
    end: int


@dataclass(frozen=True)
class Batch:
    """Documents as columns, with an account of the records among them that gave no document.

    Attributes:
        sources: The names of the files that the batch covers, in order, including those that gave no document.
        origins: Where each document comes from: `source` (an index into `sources`), `row` and `line`.
        texts: One column for each of `Fields.texts`.
        metadata: The `id` column and the kept fields, by their names in the output.
        rejects: The records that did not become documents, in order.
        empty: The number of empty texts in each source.
        masked: How many pieces of personal data were replaced, by kind.
        dropped_lines: What `corpus.drop_lines` took: `lines`, `bytes`, and the texts that it `emptied`.
    """

    sources: list[str]
    origins: pa.RecordBatch
    texts: list[pa.Array]
    metadata: dict[str, pa.Array]
    rejects: list[Reject] = field(default_factory=list)
    empty: Counter[str] = field(default_factory=Counter)
    masked: Counter[str] = field(default_factory=Counter)
    dropped_lines: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return int(self.origins.num_rows)

    @cached_property
    def sizes(self) -> Ints:
        """The bytes of text in each document, over all its text columns."""
        sizes = np.zeros(len(self), np.int64)
        for column in self.texts:
            sizes += Ragged.of(column).lengths
        return sizes

    @cached_property
    def is_continuation(self) -> Mask:
        """Whether each entry comes from the same record as the one before.

        That happens only in a batch that an encoder has returned. It repeats a document for each row that it has made
        of it, and a conversation can give several.
        """
        starts_record = arrays.changes(self._source_indices) | arrays.changes(self._rows)
        return ~starts_record

    def source_runs(self) -> list[SourceRun]:
        """Return the range of documents of each source that has any."""
        borders = np.searchsorted(self._source_indices, np.arange(len(self.sources) + 1)).tolist()
        ranges = zip(self.sources, pairwise(borders), strict=True)
        return [SourceRun(source, start, end) for source, (start, end) in ranges if start < end]

    def source_and_row(self, document: int) -> tuple[str, int]:
        """Return the source and the row of the document at this index."""
        return self.sources[self._source_indices[document]], int(self._rows[document])

    def names(self) -> pa.RecordBatch:
        """Return the columns that identify each document in the output: `source`, `row` and `id`."""
        sources = arrays.strings(self.sources).take(self.origins["source"])
        return arrays.record_batch({"source": sources, "row": self.origins["row"], "id": self.metadata["id"]})

    def take(self, documents: Ints) -> "Batch":
        """Return a batch with the documents at these indices. Its rejects and counts stay as they are."""
        return replace(
            self,
            origins=arrays.take(self.origins, documents),
            texts=[arrays.take(column, documents) for column in self.texts],
            metadata={name: arrays.take(column, documents) for name, column in self.metadata.items()},
        )

    def reject(self, reasons: dict[int, str]) -> "Batch":
        """Return a batch in which the documents at these indices have become rejects, for these reasons."""
        if not reasons:
            return self
        rejects = list(self.rejects)
        for document, reason in reasons.items():
            source, _ = self.source_and_row(document)
            rejects.append(Reject(source, self.origins["line"][document].as_py(), reason))
        source_order = {source: index for index, source in enumerate(self.sources)}
        rejects.sort(key=lambda reject: (source_order[reject.source], reject.line))
        remaining = np.delete(np.arange(len(self)), list(reasons))
        return replace(self.take(remaining), rejects=rejects)

    def without_empty_texts(self) -> "Batch":
        """Return a batch in which the documents that have no text are only counted, in `empty`."""
        if self.sizes.all():
            return self
        counts = np.bincount(self._source_indices[self.sizes == 0], minlength=len(self.sources))
        empty = self.empty + Counter(dict(zip(self.sources, counts.tolist(), strict=True)))
        return replace(self.take(np.flatnonzero(self.sizes)), empty=empty)

    @cached_property
    def _source_indices(self) -> Ints:
        return arrays.view(self.origins["source"])

    @cached_property
    def _rows(self) -> Ints:
        return arrays.view(self.origins["row"])


class BatchBuilder:
    """Gathers the parsed blocks of one or more files into one batch."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._sources: list[str] = []
        self._blocks: list[Columns] = []
        # For each block, three arrays stacked: its records' source indices, rows and lines.
        self._origins: list[Ints] = []
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= BATCH_BYTES

    def start(self, source: str) -> None:
        """Say that the next blocks come from this source. It is listed in the batch even if none follow."""
        if not self._sources or self._sources[-1] != source:
            self._sources.append(source)

    def add(self, block: Columns, first_row: int) -> None:
        count = len(block.lines)
        source_indices = np.full(count, len(self._sources) - 1)
        rows = first_row + np.arange(count)
        self._blocks.append(block)
        self._origins.append(np.stack([source_indices, rows, block.lines]))
        self._size += sum(column.nbytes for column in chain(*block.texts, block.metadata))
        self._size += count * _RECORD_OVERHEAD_BYTES

    def build(self) -> Batch:
        if not self._blocks:  # An empty batch still needs its columns.
            self.add(Columns.of_records([], self._fields), first_row=0)
        batch = self._all_records()
        if reasons := self._reject_reasons(batch):
            batch = batch.reject(reasons)
        return batch.without_empty_texts()

    def _all_records(self) -> Batch:
        """Return a batch that still has an entry for every record, including the bad and the empty ones."""
        source_indices, rows, lines = map(arrays.numbers, np.concatenate(self._origins, axis=1, dtype=np.int64))
        texts = []
        for number, text_field in enumerate(self._fields.texts):
            columns = _concatenate([block.texts[number] for block in self._blocks])
            texts.append(self._finish_text(text_field, columns))
        metadata = _concatenate([block.metadata for block in self._blocks])
        return Batch(
            sources=self._sources,
            origins=arrays.record_batch({"source": source_indices, "row": rows, "line": lines}),
            texts=texts,
            metadata=dict(zip(self._fields.metadata, metadata, strict=True)),
        )

    def _finish_text(self, text_field: Field, columns: list[pa.Array]) -> pa.Array:
        text = _fill_template(text_field, columns) if text_field.is_template else columns[0]
        if self._fields.corpus.newlines == "lf" and not text_field.as_json:
            return _normalize_line_ends(text)
        return text

    def _reject_reasons(self, batch: Batch) -> dict[int, str]:
        """Return the reason for each record that is too large or that its reader rejected, by index in the batch."""
        corpus = self._fields.corpus
        oversized = np.flatnonzero(batch.sizes > corpus.max_record_bytes)
        reasons = dict.fromkeys(oversized.tolist(), str(too_large(corpus)))
        block_start = 0
        for block in self._blocks:
            for index, reason in block.rejects.items():
                reasons[block_start + index] = reason
            block_start += len(block.lines)
        return reasons


def _concatenate(columns_of_each_block: list[list[pa.Array]]) -> list[pa.Array]:
    """Join the first columns of all blocks, then the second ones, and so on."""
    if len(columns_of_each_block) == 1:
        return columns_of_each_block[0]
    return [pa.concat_arrays(pieces) for pieces in zip(*columns_of_each_block, strict=True)]


def _fill_template(template: Field, columns: list[pa.Array]) -> pa.Array:
    import pyarrow.compute as pc

    no_separator, *literals = arrays.strings(["", *template.literals])
    pieces = [literals[0]]
    for column, literal in zip(columns, literals[1:], strict=True):
        pieces += [column, literal]
    return pc.binary_join_element_wise(*pieces, no_separator)


def _normalize_line_ends(column: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    return pc.replace_substring(pc.replace_substring(column, "\r\n", "\n"), "\r", "\n")
