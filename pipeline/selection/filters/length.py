"""Leave out documents by their length: `select.min_tokens`, `select.max_tokens` and `pack.too_long`."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints
from pipeline.config import SelectConfig
from pipeline.selection.filters.filter import NO_MATCH, Filter, Reason
from pipeline.selection.sources import MixInput, Sources
from pipeline.selection.too_long import RowLimit

# The match of a document outside the range of the `select.*` keys. Any other match is of a document that does not fit
# a packed row and cannot be cut. It is the `pack.length` that would do, so that an error can name that.
OUT_OF_RANGE = 0
_UNLIMITED = 2**62


@dataclass(frozen=True)
class LengthFilter(Filter):
    """Leaves out the documents with too few or too many tokens, and those that a pack could only hold in pieces."""

    reason: ClassVar[Reason] = Reason("length", "too short or long", examples=0)

    min_tokens: int
    max_tokens: int
    row_limit: RowLimit | None

    @classmethod
    def configure(cls, sources: Sources, options: SelectConfig) -> Self | None:
        if not (options.min_tokens or options.max_tokens or sources.limit):
            return None
        return cls(options.min_tokens or 0, options.max_tokens or _UNLIMITED, sources.limit)

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        lengths = source.reader.document_lengths(rows)
        is_out_of_range = (lengths < self.min_tokens) | (lengths > self.max_tokens)
        matches = np.where(is_out_of_range, OUT_OF_RANGE, NO_MATCH)
        if self.row_limit:
            does_not_fit = self.row_limit.leaves_out(rows, source.reader) & ~is_out_of_range
            matches = np.where(does_not_fit, source.reader.needed_lengths(rows), matches)
        return matches[candidates]

    def describe(self, matches: Ints) -> list[str | None]:
        return [
            None if match == OUT_OF_RANGE else f"{match} tokens in one row, more than pack.length"
            for match in matches.tolist()
        ]

    def listed_matches(self, counts: Counter[int]) -> list[int]:
        """Lengths are not rules, so none is listed."""
        return []
