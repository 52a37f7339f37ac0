"""Which documents their own content holds out, and the keys by which a held-out document is known again."""

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError, plural
from pipeline.progress import log
from pipeline.selection.sources import MixInput
from pipeline.stats.model import SelectFigures

NO_KEY = 0


def is_drawn(rows: pa.RecordBatch, source: MixInput, candidates: Mask, options: SelectConfig) -> Mask:
    """One value decides, so a refresh moves no document, and equal values stay together."""
    by = options.split_by
    if by == "ids":
        values = source.split_values(rows)
    else:
        values = Ragged.of(rows[by]).as_binary()
        if len(blank := np.flatnonzero(candidates & arrays.nulls(rows[by]))):
            place = f"row {rows['row'][int(blank[0])]} of {rows['source'][int(blank[0])]}"
            raise ConfigError(
                f"select.split_by={by}, and {place} in {source.snapshot.storage.root} has no {by}.",
                "Choose a column that every document has. An id is read from corpus.id_field.",
            )
    return candidates & (arrays.row_hashes(values, options.split_seed) < int(options.validation_fraction * 2**64))


def keys_of(rows: pa.RecordBatch, source: MixInput) -> pa.RecordBatch:
    """Hashes of each document's `content`, of its `id`, and of its `place`: the id together with its file.

    A file that is one document has no id, and its name is its place. `member` is the place in this source of a mix.
    """
    keys = {"content": arrays.row_hashes(source.contents(rows), 1), **id_keys(rows)}
    positions = position_keys(rows)
    starts_a_file = arrays.nulls(rows["id"]) & (arrays.view(rows["row"]) == 0)
    keys["place"][starts_a_file] = positions[starts_a_file]
    name = arrays.row_hashes(arrays.strings([source.name]), 6)
    keys["member"] = np.where(keys["place"] == NO_KEY, NO_KEY, arrays.scramble(keys["place"] + name))
    keys["position"] = positions if source.is_chat else np.full(len(rows), NO_KEY, np.uint64)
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
    held = sum(source.validation_documents for source in figures.sources)
    total = sum(source.considered - sum(msgspec.structs.astuple(source.removed)) for source in figures.sources)
    wanted = options.validation_fraction * total
    is_far = abs(held - wanted) > max(4 * wanted**0.5, wanted / 2)
    if wanted and (is_far or not held):
        log.warning(
            "select.validation_fraction=%g with select.split_by=%s holds out %s of %s",
            *(options.validation_fraction, options.split_by, f"{held:,}", plural(total, "document")),
        )
