"""What a pack does with a conversation that is longer than its rows (`pack.too_long`).

A long text is cut into pieces, but a piece of a conversation would teach a model to answer without the question. So:

    refuse   leaves such conversations out, and fails if they are more than 1% of their source
    drop     leaves them out
    turns    cuts each after its last answer that fits, and leaves it out only if none does

A preference pair fits if its prompt and its longer answer do together, and it is never cut.

The selection applies this, and not the packer, so that a mix's shares count only tokens that are really packed.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.config import PackConfig
from pipeline.encode.reader import RowReader
from pipeline.errors import RefusedError

_MAX_REFUSED_SHARE = 0.01


@dataclass(frozen=True)
class RowLimit:
    """The values of `pack.length` and `pack.too_long`. A folder stores them among its settings, under these names."""

    length: int
    too_long: str

    @classmethod
    def of(cls, pack: PackConfig) -> Self | None:
        """Return the limit for resolved keys. There is none if rows have any length, or if `concat` cuts everything."""
        if pack.length is None or pack.strategy == "concat":
            return None
        return cls(pack.length, pack.too_long)

    def leaves_out(self, rows: pa.RecordBatch, reader: RowReader) -> Mask:
        """Say which rows cannot be packed."""
        if reader.may_cut:
            return np.zeros(len(rows), bool)
        if self.too_long == "turns":
            return np.equal(reader.fitting_lengths(rows, self.length), 0)
        return reader.needed_lengths(rows) > self.length

    def taken_lengths(self, rows: pa.RecordBatch, reader: RowReader) -> Ints:
        """Return how many tokens of each row are packed. A row that is left out keeps its length, to be counted."""
        lengths = arrays.view(rows["length"])
        if reader.may_cut or self.too_long != "turns":
            return lengths
        fitting = reader.fitting_lengths(rows, self.length)
        return np.where(fitting > 0, fitting, lengths)

    def check(self, source_name: str, reader: RowReader, too_long_lengths: Counter[int], others: int) -> None:
        """Refuse if too much of a source is left out.

        `too_long_lengths` counts the rows that do not fit, by the length that they need. `others` counts the rest.
        """
        too_long = too_long_lengths.total()
        if not too_long:
            return
        total = too_long + others
        loses_too_much = self.too_long == "refuse" and too_long > _MAX_REFUSED_SHARE * total
        if loses_too_much or not others:
            keep_turns = "pack.too_long=turns to keep the turns that fit, or " if reader.may_lose_turns else ""
            raise RefusedError(
                f"{too_long:,} of {total:,} {reader.noun} of {source_name} are longer than pack.length={self.length}.",
                f"With pack.length={max(too_long_lengths)} all fit. Or set {keep_turns}pack.too_long=drop. "
                "Nothing was replaced.",
            )
