"""Documents in memory, on their way from an output to a pack or an export."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged, in_groups, scramble
from pipeline.output.columns import IDS

# How much is held at once: a few copies of this many tokens. A document or a row costs as much as 40.
WINDOW = 8_000_000
COST_OF_A_PIECE = 40


def seeded_keys(seed: int, positions: Ints) -> Ints:
    """SplitMix64, by position. NumPy's generators may change between releases, and this may not."""
    steps = (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return scramble(scramble(np.array([seed % 2**64], np.uint64)) + steps)


def inside_framing(ids: Ragged, framing: list[int]) -> tuple[Ints, Ints]:
    """Where each document's own tokens start and end. One of these ids may stand before them, and one after."""
    starts = ids.offsets[:-1].copy()
    ends = ids.offsets[1:].copy()
    filled = np.flatnonzero(ids.lengths)
    starts[filled] += np.isin(ids.values[starts[filled]], framing)
    ends[filled] -= np.isin(ids.values[ends[filled] - 1], framing)
    return starts, np.maximum(starts, ends)


@dataclass(frozen=True)
class Documents:
    """`tokens` has the ids and every other column with a value for each token. `metadata` has a row a document."""

    tokens: dict[str, Ints]
    offsets: Ints
    metadata: pa.RecordBatch

    @classmethod
    def from_arrow(cls, rows: pa.RecordBatch, dtypes: dict[str, str]) -> "Documents":
        columns = {name: Ragged.of(rows[name], dtype) for name, dtype in dtypes.items()}
        values = {name: column.values for name, column in columns.items()}
        return cls(values, columns[IDS].offsets, rows.drop_columns(list(dtypes)))

    @classmethod
    def joined(cls, pieces: Sequence["Documents"]) -> "Documents":
        if len(pieces) == 1:
            return pieces[0]
        tokens = {name: np.concatenate([piece.tokens[name] for piece in pieces]) for name in pieces[0].tokens}
        offsets = arrays.offsets_of(np.concatenate([piece.lengths for piece in pieces]))
        return cls(tokens, offsets, pa.concat_batches([piece.metadata for piece in pieces]))

    def to_arrow(self) -> pa.RecordBatch:
        columns = {name: self.column(name).as_binary() for name in self.tokens}
        return arrays.record_batch(columns | dict(zip(self.metadata.schema.names, self.metadata.columns, strict=True)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def size(self) -> int:
        return int(self.offsets[-1])

    def column(self, name: str) -> Ragged:
        return Ragged(self.tokens[name], self.offsets)

    def with_metadata(self, name: str, values: Ints) -> "Documents":
        metadata = self.metadata.drop_columns([name]) if name in self.metadata.schema.names else self.metadata
        return Documents(self.tokens, self.offsets, metadata.append_column(name, arrays.numbers(values)))

    def take(self, rows: Ints) -> "Documents":
        if len(rows) == len(self) and np.array_equal(rows, np.arange(len(self))):
            return self
        tokens = {name: self.column(name).take(rows).values for name in self.tokens}
        return Documents(tokens, arrays.offsets_of(self.lengths[rows]), arrays.take(self.metadata, rows))

    def rows(self, start: int, end: int) -> "Documents":
        offsets = self.offsets[start : end + 1]
        tokens = {name: values[offsets[0] : offsets[-1]] for name, values in self.tokens.items()}
        return Documents(tokens, offsets - offsets[0], self.metadata[start:end])

    def cut(self, places: Ints) -> "Documents":
        """Pieces that also end at these tokens. `start` in `metadata` says where in its document each one starts."""
        borders = np.concatenate([self.offsets, places[places < self.size]])
        borders.sort(kind="stable")
        borders = borders[np.diff(borders, prepend=-1) > 0]
        owners = self.column(IDS).owners(borders[:-1])
        pieces = Documents(self.tokens, borders, arrays.take(self.metadata, owners))
        before = arrays.view(pieces.metadata["start"]) if "start" in self.metadata.schema.names else 0
        return pieces.with_metadata("start", before + borders[:-1] - self.offsets[owners])


def weight_of(tokens: int, documents: int, row_length: int) -> int:
    return tokens + COST_OF_A_PIECE * (documents + tokens // row_length)


def in_windows(stream: Iterable[Documents], row_length: int) -> Iterator[Documents]:
    groups = in_groups(filter(len, stream), lambda some: weight_of(some.size, len(some), row_length), WINDOW)
    return map(Documents.joined, groups)
