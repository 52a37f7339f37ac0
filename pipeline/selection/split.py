"""The hash split, which chooses validation documents.

A document is chosen if a seeded hash of one value, by default its tokens, falls into the lowest `validation_fraction`
of all hashes. No other document has a say. So a refresh moves no document between the splits, documents with equal
values stay together, and a larger fraction chooses all that a smaller one did. `held_out.py` completes the split.
"""

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Mask, Ragged
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError, plural
from pipeline.progress import log
from pipeline.selection.figures import SelectFigures
from pipeline.selection.sources import MixInput


def hash_split(rows: pa.RecordBatch, source: MixInput, candidates: Mask, options: SelectConfig) -> Mask:
    """Return which of the candidates among these rows are chosen for validation."""
    if options.split_by == "ids":
        values = source.reader.split_values(rows)
    else:
        _require_values(rows, source, candidates, options.split_by)
        values = Ragged.of(rows[options.split_by]).as_binary()
    threshold = int(options.validation_fraction * 2**64)
    return candidates & (arrays.row_hashes(values, options.split_seed) < threshold)


def _require_values(rows: pa.RecordBatch, source: MixInput, candidates: Mask, column: str) -> None:
    """Refuse documents that lack the column. They would all get the same hash, and land in the same split."""
    lacking = np.flatnonzero(candidates & arrays.nulls(rows[column]))
    if len(lacking):
        index = int(lacking[0])
        document = f"row {rows['row'][index]} of {rows['source'][index]}"
        raise ConfigError(
            f"select.split_by={column}, and {document} in {source.snapshot.storage.root} has no {column}.",
            "Choose a column that every document has. An id is read from corpus.id_field.",
        )


def warn_of_split(figures: SelectFigures, options: SelectConfig) -> None:
    """Warn if the split is far from the size that was asked for, as when `split_by` has few distinct values."""
    actual = sum(source.validation_documents for source in figures.sources)
    total = sum(source.considered - source.removed.total() for source in figures.sources)
    expected = options.validation_fraction * total
    tolerance = max(4 * expected**0.5, expected / 2)  # Four standard deviations, or half of it.
    if expected and (not actual or abs(actual - expected) > tolerance):
        log.warning(
            "select.validation_fraction=%g with select.split_by=%s holds out %s of %s",
            options.validation_fraction,
            options.split_by,
            f"{actual:,}",
            plural(total, "document"),
        )
