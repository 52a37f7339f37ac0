"""One text a row, or a pair of texts, framed as the tokenizer's template and `encode.bos` and `encode.eos` say."""

from collections.abc import Iterator
from typing import ClassVar

from pipeline.chat.templates import ChatFormat
from pipeline.config import CorpusConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.fields import Field, Fields, text_field
from pipeline.encoders.encoder import TAKEN_NAMES, EncoderOptions
from pipeline.output.columns import TOKEN_TYPES, TokenColumn
from pipeline.output.recipe import Settings
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import Framed, choose_framing
from pipeline.tokenizer.spec import Spec


def text_entries(corpus: CorpusConfig) -> Settings:
    paths = list(text_field(corpus).paths)
    if corpus.text_template is not None:
        return {"corpus.text_template": corpus.text_template}
    return {"corpus.text_field": paths if len(paths) > 1 else paths[0]}


class TextEncoder:
    name: ClassVar[str] = "text"
    revision: ClassVar[int] = 1
    columns: ClassVar[tuple[TokenColumn, ...]] = ()
    may_cut: ClassVar[bool] = True
    chat: ChatFormat | None = None

    def __init__(self, spec: Spec, options: EncoderOptions) -> None:
        self._corpus = options.corpus
        self.special_tokens = options.encode.special_tokens
        self.framing = choose_framing(spec, options.encode, pair=len(self.fields(options.corpus).texts) > 1)

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        return Fields((text_field(corpus),), corpus, TAKEN_NAMES)

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        return (text for column in batch.texts for text in column.to_pylist())

    def recipe(self) -> Settings:
        return {
            "framing": self.framing.describe(),
            **text_entries(self._corpus),
            "corpus.pair_field": self._corpus.pair_field,
        }

    def layout(self) -> str:
        return self.framing.in_words()

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        return batch, self.framing.encode(batch.texts, engine, dtype)


class PairEncoder(TextEncoder):
    """Adds the column `token_type_ids`, which says which of the two texts each token is from."""

    name: ClassVar[str] = "pair"
    columns: ClassVar[tuple[TokenColumn, ...]] = (TOKEN_TYPES,)

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        pair = Field("corpus.pair_field", (str(corpus.pair_field),))
        return Fields((text_field(corpus), pair), corpus, TAKEN_NAMES)

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        batch, framed = super().encode(batch, engine, dtype)
        framed.columns[TOKEN_TYPES.name] = self.framing.type_ids(framed)
        return batch, framed
