"""What an encoder declares and does, and the rows that come of it."""

from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.config import CorpusConfig, EncodeConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.fields import Fields
from pipeline.store.recipe import Settings
from pipeline.tokenizer.engine import Engine
from pipeline.tokenizer.framing import Framed, Framing
from pipeline.tokenizer.spec import Spec


class Encoder(Protocol):
    """It must pickle, and give the same columns for every batch, an empty one included."""

    name: ClassVar[str]
    framing: Framing

    def __init__(self, spec: Spec, corpus: CorpusConfig, encode: EncodeConfig) -> None: ...

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        """What it reads of each record. A vocabulary is trained on these too."""

    def recipe(self) -> Settings:
        """Its entries in the recipe, `framing` among them."""

    def layout(self) -> str:
        """How a row is laid out, for a person."""

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        """The documents that give a row, with the others added to the rejects, and their tokens."""


def to_rows(batch: Batch, framed: Framed) -> pa.RecordBatch:
    """The rows of a part."""
    id, *kept = batch.labels.items()
    columns = {
        "input_ids": framed.ids.as_lists(),
        "length": arrays.numbers(np.diff(framed.ids.offsets).astype(np.int64)),
        "source": arrays.strings(batch.sources).take(batch.places["source"]),
        "row": batch.places["row"],
        "id": id[1],
        **{name: Ragged(values, framed.ids.offsets).as_lists() for name, values in framed.columns.items()},
        **dict(kept),
    }
    return arrays.record_batch(columns)
