"""Tokenized documents in memory, on their way from an output to a pack or an export.

`Documents` keeps the tokens of many documents end to end in one array, with the offsets at which each starts. Cutting
them into pieces then only adds offsets, and copies no token.

A corpus does not fit in memory, so tasks work on windows: runs of documents whose weight stays near `WINDOW`.
`seeded_keys` gives documents the random numbers by which they are sampled and shuffled.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged, in_groups, scramble
from pipeline.output.columns import IDS

# The weight of a window, in tokens. A task holds a few copies of one window at a time.
WINDOW = 8_000_000
# The offsets and metadata of a document, or of a packed row, take as much memory as this many tokens.
COST_OF_A_PIECE = 40


@dataclass(frozen=True)
class Documents:
    """Some documents, or pieces of documents."""

    # The ids, and every other column that has a value for each token, by name.
    tokens: dict[str, Ints]
    # Where each document starts in those arrays, and where the last one ends.
    offsets: Ints
    # A row for each document.
    metadata: pa.RecordBatch

    @classmethod
    def from_arrow(cls, rows: pa.RecordBatch, dtypes: dict[str, str]) -> "Documents":
        """Undo `to_arrow`. `dtypes` names the columns that have a value for each token, and gives their types."""
        columns = {name: Ragged.of(rows[name], dtype) for name, dtype in dtypes.items()}
        tokens = {name: column.values for name, column in columns.items()}
        return cls(tokens, columns[IDS].offsets, rows.drop_columns(list(dtypes)))

    @classmethod
    def joined(cls, batches: Sequence["Documents"]) -> "Documents":
        if len(batches) == 1:
            return batches[0]
        tokens = {}
        for name in batches[0].tokens:
            tokens[name] = np.concatenate([batch.tokens[name] for batch in batches])
        offsets = arrays.offsets_of(np.concatenate([batch.lengths for batch in batches]))
        return cls(tokens, offsets, pa.concat_batches([batch.metadata for batch in batches]))

    def to_arrow(self) -> pa.RecordBatch:
        """Return a row for each document. Its tokens are stored as bytes, which Arrow reorders faster than lists."""
        columns = {name: self.column(name).as_binary() for name in self.tokens}
        columns.update(zip(self.metadata.schema.names, self.metadata.columns, strict=True))
        return arrays.record_batch(columns)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def size(self) -> int:
        """The number of tokens in all the documents."""
        return int(self.offsets[-1])

    def column(self, name: str) -> Ragged:
        return Ragged(self.tokens[name], self.offsets)

    def with_metadata(self, name: str, values: Ints) -> "Documents":
        """Return the same documents with a column of metadata added or replaced."""
        metadata = self.metadata
        if name in metadata.schema.names:
            metadata = metadata.drop_columns([name])
        return Documents(self.tokens, self.offsets, metadata.append_column(name, arrays.numbers(values)))

    def take(self, indices: Ints) -> "Documents":
        """Return the documents with these indices, in this order."""
        takes_all_in_order = len(indices) == len(self) and np.array_equal(indices, np.arange(len(self)))
        if takes_all_in_order:
            return self
        tokens = {name: self.column(name).take(indices).values for name in self.tokens}
        return Documents(tokens, arrays.offsets_of(self.lengths[indices]), arrays.take(self.metadata, indices))

    def rows(self, start: int, end: int) -> "Documents":
        """Return the documents from `start` up to `end`, without copying their tokens."""
        offsets = self.offsets[start : end + 1]
        tokens = {name: values[offsets[0] : offsets[-1]] for name, values in self.tokens.items()}
        return Documents(tokens, offsets - offsets[0], self.metadata[start:end])

    def cut(self, token_offsets: Ints) -> "Documents":
        """Cut the documents into pieces at these offsets, and drop the empty ones.

        Each piece gets its document's metadata, and the column `start`, which is its offset in that document. Documents
        of 5 and 4 tokens that are cut at 3 and 7 give pieces of 3, 2, 2 and 2 tokens, with the starts 0, 3, 0 and 2.
        """
        offsets = np.concatenate([self.offsets, token_offsets[token_offsets < self.size]])
        offsets.sort(kind="stable")
        is_distinct = np.diff(offsets, prepend=-1) > 0
        offsets = offsets[is_distinct]
        document_of_piece = self.column(IDS).owners(offsets[:-1])
        pieces = Documents(self.tokens, offsets, arrays.take(self.metadata, document_of_piece))
        starts = offsets[:-1] - self.offsets[document_of_piece]
        if "start" in self.metadata.schema.names:
            # These documents were pieces already.
            starts = starts + arrays.view(pieces.metadata["start"])
        return pieces.with_metadata("start", starts)


def in_windows(stream: Iterable[Documents], row_length: int) -> Iterator[Documents]:
    """Join consecutive batches of documents until each result has the weight of a window."""

    def weight(documents: Documents) -> int:
        return weight_of(documents.size, len(documents), row_length)

    non_empty = filter(len, stream)
    return map(Documents.joined, in_groups(non_empty, weight, WINDOW))


def weight_of(tokens: int, documents: int, row_length: int) -> int:
    """Return the memory that it takes to pack these documents into rows, in tokens."""
    rows = tokens // row_length
    return tokens + COST_OF_A_PIECE * (documents + rows)


def seeded_keys(seed: int, positions: Ints) -> Ints:
    """Return a random 64-bit number for each position, which depends only on the seed and that position.

    So any task can draw the numbers of its own documents. This is SplitMix64. It is written out here because NumPy's
    generators may change between its releases, and a seed must always give the same pack.
    """
    steps = (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return scramble(scramble(np.array([seed % 2**64], np.uint64)) + steps)
