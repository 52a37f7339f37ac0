"""The interface of an encoder, and the function that turns its result into the rows that are stored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.config import ChatConfig, CorpusConfig, EncodeConfig
from pipeline.encode.chat.templates import ChatFormat
from pipeline.encode.reader import RowReader
from pipeline.output.columns import IDS, ROW_COLUMNS, TOKEN_TYPES
from pipeline.output.recipe import Settings
from pipeline.output.snapshot import Snapshot
from pipeline.read.batch import Batch
from pipeline.read.fields import Fields
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import Framed, Framing
from pipeline.tokenizer.spec import Spec

# Our own columns have these names. If `corpus.keep_fields` names one, that field is stored as `record_NAME`.
RESERVED_COLUMNS = (*ROW_COLUMNS, TOKEN_TYPES.name)


@dataclass(frozen=True)
class EncoderOptions:
    """The configuration that an encoder is built from.

    `saved` holds the recipe of the current snapshot, if there is one. A recipe is the set of settings that decide an
    output's rows. The chat encoder takes the template's date from there, so that rows do not change from day to day.
    """

    corpus: CorpusConfig
    encode: EncodeConfig
    chat: ChatConfig
    saved: Settings = field(default_factory=dict)


class Encoder(Protocol):
    """Turns a batch of documents into rows of token ids.

    An encoder is sent to worker processes, so it must be picklable. It must return the same columns for every batch,
    an empty one included.
    """

    # The name under which a manifest records this encoder.
    name: ClassVar[str]
    # Raise this with any correction that changes rows. The next refresh then encodes the corpus again.
    revision: ClassVar[int]
    # The special tokens that are put around each text, such as BOS and EOS.
    framing: Framing
    # How the engine must treat a special token's string: as that token ("match"), or as ordinary text ("text").
    special_tokens: str
    # `corpus.mask` can replace personal data with a special token, such as <EMAIL>. A *mask marker* is the private
    # character that stands for such a token in the text. It has nothing to do with a loss mask or a template's markers.
    # If this is false, the worker turns those characters into ids. If it is true, the encoder does that itself.
    encodes_mask_markers: bool

    def __init__(self, spec: Spec, options: EncoderOptions) -> None: ...

    @staticmethod
    def choose_template(spec: Spec, options: ChatConfig) -> tuple[Spec, ChatFormat | None]:
        """Return the tokenizer as it is to be validated and saved, and the chat template if rows are made with one."""

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        """Return the fields to read from each record of the corpus."""

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        """Yield the texts of a batch from which a new vocabulary is learned."""

    @staticmethod
    def reader(snapshot: Snapshot) -> RowReader:
        """Return the reader for a snapshot that this encoder wrote."""

    def recipe(self) -> Settings:
        """Return the settings that decide this encoder's rows. One of them must be named `framing`."""

    def layout(self) -> str:
        """Describe for a person how a row is laid out, such as "<s> text </s>"."""

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        """Tokenize a batch.

        The returned batch has one entry for each row of tokens. A document that cannot be encoded is moved to its
        rejects.
        """


def to_rows(batch: Batch, framed: Framed) -> pa.RecordBatch:
    """Join the two results of `Encoder.encode` into the Arrow rows that an output stores."""
    columns = {
        IDS: framed.ids.as_lists(),
        "length": arrays.numbers(framed.ids.lengths.astype(np.int64)),
    }
    # The columns `source`, `row` and `id`, which say where each document came from.
    origins = batch.names()
    columns.update(zip(origins.schema.names, origins.columns, strict=True))
    for name, values in framed.columns.items():
        columns[name] = Ragged(values, framed.ids.offsets).as_lists()
    return arrays.record_batch(columns | batch.metadata | framed.row_columns)
