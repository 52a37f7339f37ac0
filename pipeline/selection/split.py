"""The hash split, which draws validation documents.

A document is drawn if a seeded hash of one value falls into the lowest `validation_fraction` of all hashes. No other
document has a say, and nothing is remembered. So every folder draws the same documents, and a larger fraction draws all
that a smaller one did. `select.split_by` says which value is hashed:

    auto        the document's id, so that an edit does not move it; without an id, as for `ids`
    ids         its token ids
    a column    such as `url`, which keeps the documents together that agree in it

With the first two, a conversation is drawn by its first question. Many records may answer one question, each under an
id of its own, and they must not be split.

`held_out.py` completes the split with the copies of the documents that are drawn here.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError, plural
from pipeline.progress import log
from pipeline.selection.sources import MixInput

# The values of `select.split_by` that name no column.
AUTO = "auto"
TOKEN_IDS = "ids"


@dataclass(frozen=True)
class HashSplit:
    """The values of `select.validation_fraction`, `select.split_seed` and `select.split_by`."""

    fraction: float = 0.0
    seed: int = 0
    by: str = AUTO

    @classmethod
    def of(cls, options: SelectConfig) -> Self:
        return cls(options.validation_fraction, options.split_seed, options.split_by)

    def draws(self, rows: pa.RecordBatch, source: MixInput, candidates: Mask) -> Mask:
        """Say which of the candidates among these rows are drawn for validation."""
        if self.by == AUTO and source.reader.is_split_by_id:
            hashes = self._hashes_of_record_ids(rows, source)
        elif self.by in (AUTO, TOKEN_IDS):
            hashes = arrays.row_hashes(source.reader.split_values(rows), self.seed)
        else:
            _require_values(rows, source, candidates, self.by)
            hashes = arrays.row_hashes(Ragged.of(rows[self.by]).as_binary(), self.seed)
        return candidates & (hashes < int(self.fraction * 2**64))

    def _hashes_of_record_ids(self, rows: pa.RecordBatch, source: MixInput) -> Ints:
        """Hash each row's id or, if that is missing or empty, its tokens."""
        ids = Ragged.of(rows["id"])
        has_id = (ids.lengths > 0) & ~arrays.nulls(rows["id"])
        hashes = np.zeros(len(rows), np.uint64)
        if not has_id.all():
            hashes[:] = arrays.row_hashes(source.reader.split_values(rows), self.seed)
        if has_id.any():
            hashes[has_id] = arrays.row_hashes(ids.as_binary(), self.seed)[has_id]
        return hashes

    def warn_of_size(self, drawn: int, total: int) -> None:
        """Warn if far more or fewer documents were drawn than asked for, as when `by` has few distinct values."""
        expected = self.fraction * total
        tolerance = max(4 * expected**0.5, expected / 2)  # Four standard deviations, or half of it.
        if expected and (not drawn or abs(drawn - expected) > tolerance):
            log.warning(
                "select.validation_fraction=%g with select.split_by=%s holds out %s of %s",
                self.fraction,
                self.by,
                f"{drawn:,}",
                plural(total, "document"),
            )


def _require_values(rows: pa.RecordBatch, source: MixInput, candidates: Mask, column: str) -> None:
    """Refuse documents that lack the column. They would all get the same hash, and land in the same split."""
    source.require_distinct_values(rows, column, "select.split_by")
    lacking = np.flatnonzero(candidates & arrays.nulls(rows[column]))
    if len(lacking):
        index = int(lacking[0])
        document = f"row {rows['row'][index]} of {rows['source'][index]}"
        raise ConfigError(
            f"select.split_by={column}, and {document} in {source.snapshot.storage.root} has no {column}.",
            "Choose a column that every document has. An id is read from corpus.id_field.",
        )
