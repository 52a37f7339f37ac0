"""What an encoder declares and does, and the rows that come of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.chat.templates import ChatFormat
from pipeline.config import ChatConfig, CorpusConfig, EncodeConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.fields import Fields
from pipeline.output.columns import IDS, ROW_COLUMNS, TOKEN_TYPES, TokenColumn
from pipeline.output.recipe import Settings
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import Framed, Framing
from pipeline.tokenizer.spec import Spec

# A kept field of such a name is stored as `record_NAME`.
TAKEN_NAMES = (*ROW_COLUMNS, TOKEN_TYPES.name)


@dataclass(frozen=True)
class EncoderOptions:
    """`saved` is the recipe of the published snapshot, for an entry that must not change by itself."""

    corpus: CorpusConfig
    encode: EncodeConfig
    chat: ChatConfig
    saved: Settings = field(default_factory=dict)


class Encoder(Protocol):
    """It must pickle, and give the same columns for every batch, an empty one included.

    `columns` is what it gives for each token besides the id, and `may_cut` whether a piece of a row is of use.
    `special_tokens` is the mode of the engine that it is given. Raise `revision` with any correction that
    changes rows: a refresh then makes them again.
    """

    name: ClassVar[str]
    revision: ClassVar[int]
    columns: ClassVar[tuple[TokenColumn, ...]]
    may_cut: ClassVar[bool]
    framing: Framing
    special_tokens: str
    chat: ChatFormat | None

    def __init__(self, spec: Spec, options: EncoderOptions) -> None: ...

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        """What it reads of each record."""

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        """What a vocabulary is learned from."""

    def recipe(self) -> Settings:
        """Its entries in the recipe, `framing` among them."""

    def layout(self) -> str:
        """How a row is laid out, for a person."""

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        """The documents that give a row, with the others added to the rejects, and their tokens."""


def to_rows(batch: Batch, framed: Framed) -> pa.RecordBatch:
    """The rows of a part."""
    names = batch.names()
    columns = {
        IDS: framed.ids.as_lists(),
        "length": arrays.numbers(np.diff(framed.ids.offsets).astype(np.int64)),
        **dict(zip(names.schema.names, names.columns, strict=True)),
        **{name: Ragged(values, framed.ids.offsets).as_lists() for name, values in framed.columns.items()},
    }
    return arrays.record_batch(columns | batch.metadata | framed.row_columns)
