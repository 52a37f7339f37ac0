"""Conversations that are longer than a row of the pack. They are dealt with before any share is computed."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged
from pipeline.errors import RefusedError
from pipeline.output.columns import MASKS

_MOST_LOST = 0.01


@dataclass(frozen=True)
class RowLimit:
    """`pack.length` and `pack.too_long`."""

    length: int
    too_long: str

    @property
    def cuts(self) -> bool:
        return self.too_long == "turns"

    def kept(self, rows: pa.RecordBatch) -> Ints:
        """How many tokens of each row stay: all, or those up to the end of the last answer that fits, or none."""
        masks = Ragged.of(rows[MASKS])
        ends = np.append(0, np.flatnonzero(masks.values[:-1] > masks.values[1:]) + 1)
        starts = masks.offsets[:-1]
        last = ends[np.searchsorted(ends, starts + self.length, side="right") - 1]
        return np.where(masks.lengths <= self.length, masks.lengths, np.maximum(0, last - starts))

    def check(self, name: str, lengths: Counter[int], others: int) -> None:
        """`lengths` counts a source's rows that are left out as too long, and `others` those that stay."""
        count = lengths.total()
        if count and (not others or (self.too_long == "refuse" and count > _MOST_LOST * (count + others))):
            raise RefusedError(
                f"{count:,} of {count + others:,} conversations of {name} are longer than pack.length={self.length}.",
                f"With pack.length={max(lengths)} all fit. Or set pack.too_long=turns to keep the turns that fit, "
                "or pack.too_long=drop. Nothing was replaced.",
            )
