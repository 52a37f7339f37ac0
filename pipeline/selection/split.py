"""The hash split, which chooses validation documents, and the keys by which such a document is recognised later.

A document is chosen if a seeded hash of one value, by default its tokens, falls into the lowest `validation_fraction`
of all hashes. No other document has a say. So a refresh moves no document between the splits, documents with equal
values stay together, and a larger fraction chooses all that a smaller one did. `held_out.py` completes the split.
"""

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError, plural
from pipeline.progress import log
from pipeline.selection.figures import SelectFigures
from pipeline.selection.sources import MixInput

NO_KEY = 0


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


def keys_of(rows: pa.RecordBatch, source: MixInput) -> pa.RecordBatch:
    """Hashes of each document's `content`, of its `id`, and of its `place`: the id together with its file.

    A file that is one document has no id, and its name is its place. `member` is the place in this source of a mix.
    """
    keys = {"content": arrays.row_hashes(source.reader.contents(rows), 1), **id_keys(rows)}
    positions = position_keys(rows)
    starts_a_file = arrays.nulls(rows["id"]) & (arrays.view(rows["row"]) == 0)
    keys["place"][starts_a_file] = positions[starts_a_file]
    name = arrays.row_hashes(arrays.strings([source.name]), 6)
    keys["member"] = np.where(keys["place"] == NO_KEY, NO_KEY, arrays.scramble(keys["place"] + name))
    keys["position"] = positions if source.reader.has_unstable_ids else np.full(len(rows), NO_KEY, np.uint64)
    return arrays.record_batch({name: arrays.numbers(values) for name, values in keys.items()})


def position_keys(rows: pa.RecordBatch) -> Ints:
    """Of its file and row. A folder that split conversations by their tokens knows those without an id by no more."""
    return arrays.scramble(_file_keys(rows, 4) + arrays.view(rows["row"]).astype(np.uint64))


def _file_keys(rows: pa.RecordBatch, seed: int) -> Ints:
    files = rows["source"].dictionary_encode()
    return arrays.row_hashes(Ragged.of(files.dictionary).as_binary(), seed)[arrays.view(files.indices)]


def id_keys(rows: pa.RecordBatch) -> dict[str, Ints]:
    ids = np.full(len(rows), NO_KEY, np.uint64)
    places = ids.copy()
    if len(own := np.flatnonzero(~arrays.nulls(rows["id"]))):
        ids[own] = arrays.row_hashes(Ragged.of(rows["id"]).take(own).as_binary(), 2)
        places[own] = arrays.scramble(ids[own] + _file_keys(rows, 3)[own])
    return {"id": ids, "place": places}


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
