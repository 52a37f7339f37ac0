"""The encoders of plain text: one text a row, or a pair of texts.

Each text is tokenized and then framed, which means that special tokens are put around it. The tokenizer's template
and the keys `encode.bos` and `encode.eos` say which: `text </s>` for most language models, and
`[CLS] text [SEP] pair [SEP]` for BERT.
"""

from collections.abc import Iterator
from typing import ClassVar

from pipeline.config import ChatConfig, CorpusConfig, PackConfig
from pipeline.encode.chat.templates import ChatFormat
from pipeline.encode.encoder import RESERVED_COLUMNS, EncoderOptions
from pipeline.encode.reader import RowReader
from pipeline.errors import ConfigError
from pipeline.output.columns import TOKEN_TYPES, TokenColumn
from pipeline.output.recipe import Settings
from pipeline.output.snapshot import Snapshot
from pipeline.read.batch import Batch
from pipeline.read.fields import Field, Fields, text_field
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import Framed, choose_framing
from pipeline.tokenizer.spec import Spec


class TextEncoder:
    """Makes one row of each text. `encoder.Encoder` says what each member is for."""

    name: ClassVar[str] = "text"
    revision: ClassVar[int] = 1
    encodes_mask_markers = False

    def __init__(self, spec: Spec, options: EncoderOptions) -> None:
        self._corpus = options.corpus
        self.special_tokens = options.encode.special_tokens
        has_two_texts = len(self.fields(options.corpus).texts) > 1
        self.framing = choose_framing(spec, options.encode, pair=has_two_texts)

    @staticmethod
    def choose_template(spec: Spec, options: ChatConfig) -> tuple[Spec, ChatFormat | None]:
        return spec, None

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        return Fields((text_field(corpus),), corpus, RESERVED_COLUMNS)

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        for column in batch.texts:
            yield from column.to_pylist()

    @staticmethod
    def reader(snapshot: Snapshot) -> RowReader:
        return RowReader(snapshot)

    def recipe(self) -> Settings:
        return {
            "framing": self.framing.describe(),
            **text_field_recipe(self._corpus),
            "corpus.pair_field": self._corpus.pair_field,
        }

    def layout(self) -> str:
        return self.framing.in_words()

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        return batch, self.framing.encode(batch.texts, engine, dtype)


class PairEncoder(TextEncoder):
    """Makes one row of two texts, with the column `token_type_ids`, which says which text each token is from."""

    name: ClassVar[str] = "pair"

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        second_text = Field("corpus.pair_field", (str(corpus.pair_field),))
        return Fields((text_field(corpus), second_text), corpus, RESERVED_COLUMNS)

    @staticmethod
    def reader(snapshot: Snapshot) -> RowReader:
        return PairReader(snapshot)

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        batch, framed = super().encode(batch, engine, dtype)
        framed.columns[TOKEN_TYPES.name] = self.framing.type_ids(framed)
        return batch, framed


class PairReader(RowReader):
    """Reads rows that each hold two texts."""

    noun: ClassVar[str] = "pairs of texts"
    token_columns: ClassVar[tuple[TokenColumn, ...]] = (TOKEN_TYPES,)

    def check_pack(self, options: PackConfig) -> None:
        super().check_pack(options)
        if options.fim_rate:
            raise ConfigError("Pairs of texts cannot be rearranged for fill-in-the-middle.", "Leave out pack.fim_rate.")


def text_field_recipe(corpus: CorpusConfig) -> Settings:
    """Return the recipe's entry for where a record's text comes from: a template of fields, or the fields to try."""
    paths = list(text_field(corpus).paths)
    if corpus.text_template is not None:
        return {"corpus.text_template": corpus.text_template}
    return {"corpus.text_field": paths if len(paths) > 1 else paths[0]}
