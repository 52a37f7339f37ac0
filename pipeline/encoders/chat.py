"""Conversations, rendered with a chat template. Adds the column `assistant_masks`: 1 for each token to train on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.chat.conversations import Record, conversation
from pipeline.chat.masks import mask_of
from pipeline.chat.messages import BadConversationError
from pipeline.chat.records import context_fields, prompt_fields, values_of
from pipeline.chat.templates import choose_format
from pipeline.config import ChatConfig, CorpusConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.fields import Field, Fields
from pipeline.corpus.masking import Masker
from pipeline.encoders.compared import compared_column
from pipeline.encoders.encoder import TAKEN_NAMES, EncoderOptions
from pipeline.encoders.rendering import ROLES, TRAINED, Renderer, Text
from pipeline.encoders.text import text_entries
from pipeline.output.columns import COMPARED, LOSS_MASK, MASKS, TokenColumn
from pipeline.output.recipe import Settings
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import ChatCounts, Framed, Framing, choose_framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import Piece


class ChatEncoder:
    name: ClassVar[str] = "chat"
    revision: ClassVar[int] = 2
    columns: ClassVar[tuple[TokenColumn, ...]] = (LOSS_MASK,)
    may_cut: ClassVar[bool] = False

    def __init__(self, spec: Spec, options: EncoderOptions) -> None:
        self._spec = spec
        self._options = options
        self.chat = choose_format(spec, options.chat, options.saved.get("chat.date"))
        # A template does all the framing, and the strings that it writes are its tokens.
        self.framing = Framing((Piece(0, text=0),)) if self.chat else choose_framing(spec, options.encode, pair=False)
        self.special_tokens = "match" if self.chat else options.encode.special_tokens
        as_text = options.encode.special_tokens == "text"
        masker = Masker.of(self.fields(options.corpus), spec.special_texts, as_text=as_text)
        self._renderer = Renderer(spec, options, self.chat, masker)
        if self.chat is None and options.corpus.messages_field is not None:
            raise self._renderer.no_template()

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        if corpus.messages_field is not None:
            own = [Field("corpus.messages_field", (corpus.messages_field,), as_json=True)]
        else:
            completion = Field("corpus.completion_field", (str(corpus.completion_field),), as_json=True)
            own = [*prompt_fields(corpus), completion]
        return Fields((*own, *context_fields(corpus)), corpus, (*TAKEN_NAMES, MASKS, COMPARED))

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        for record in _records(batch, corpus):
            with suppress(BadConversationError):
                yield from (message["content"] for message in conversation(record).messages)

    def recipe(self) -> Settings:
        corpus = self._options.corpus
        chat = self._options.chat
        return {
            "framing": "the chat template" if self.chat else self.framing.describe(),
            **(self.chat.recipe() if self.chat else {}),
            "chat.train_on": chat.train_on,
            **({"chat.turns": chat.turns} if chat.turns != ChatConfig.turns else {}),
            **({"chat.allow_loss": sorted(chat.allow_loss)} if chat.allow_loss else {}),
            "corpus.messages_field": corpus.messages_field,
            "corpus.completion_field": corpus.completion_field,
            "corpus.tools_field": corpus.tools_field,
            **(text_entries(corpus) if corpus.messages_field is None else {}),
        }

    def layout(self) -> str:
        return f"the chat template {self.chat.sources[0][0]} says" if self.chat else self.framing.in_words()

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        texts: list[Text] = []
        rejects: dict[int, str] = {}
        events: Counter[str] = Counter()
        counts = []
        for document, record in enumerate(_records(batch, self._options.corpus)):
            try:
                self._refuse_bad_example(record)
                own = self._renderer.texts(record, events)
            except BadConversationError as error:
                rejects[document] = str(error)
            else:
                texts += own
                counts.append(len(own))
        column = arrays.strings([text.plain for text in texts])
        ids = self._renderer.encode(texts, column, engine)
        firsts, ends = self._renderer.spans(ids, texts, Ragged.of(column).lengths, engine)
        kinds = np.array([kind for text in texts for kind in text.kinds], np.int64)
        framed = self._framed(ids, mask_of(len(ids.values), firsts[kinds == TRAINED], ends[kinds == TRAINED]), dtype)
        for number, role in enumerate(ROLES):
            events[f"tokens.{role}"] += int((ends - firsts)[kinds == number].sum())
        kept = replace(batch.reject_unusable(rejects), texts=[]).take(np.repeat(np.arange(len(counts)), counts))
        return replace(kept, texts=[column]), self._with_counts(framed, framed.columns[MASKS], texts, events)

    def _with_counts(self, framed: Framed, mask: Ints, texts: list[Text], events: Counter[str]) -> Framed:
        """All the special tokens that a template writes count as inserted."""
        events["trained"] += int(mask.sum())
        if self.chat:
            special = np.array(list(self._spec.special.values()), np.int64)
            counts = np.bincount(framed.ids.values, minlength=self._spec.size)[special]
            framed.inserted.update(zip(special[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True))
        framed.row_columns[COMPARED] = compared_column([text.compared for text in texts])
        return replace(framed, chat=ChatCounts(events, mask, arrays.strings([text.literals for text in texts])))

    def _refuse_bad_example(self, record: Record) -> None:
        if str(record.label).lower() == "false" and "label" not in self._options.chat.allow_loss:
            raise BadConversationError(
                'its "label" is false, which marks a bad answer; to train on it all the same, '
                "set chat.allow_loss=[label]"
            )

    def _framed(self, ids: Ragged, mask: Ints, dtype: str) -> Framed:
        """What framing puts before a text is not trained on, and what it puts after is."""
        framed = self.framing.apply([ids], dtype)
        if self._options.chat.train_on == "all":
            mask = np.ones(len(framed.ids.values), np.uint8)
        elif len(self.framing.pieces) > 1:
            is_text = np.array([piece.text is not None for piece in self.framing.pieces])
            kinds = np.repeat(np.tile(np.cumsum(is_text) + is_text, len(ids)), framed.lengths.ravel()).astype(np.uint8)
            kinds[kinds == 2] = mask
            mask = kinds
        framed.columns[MASKS] = mask
        return framed


def _records(batch: Batch, corpus: CorpusConfig) -> Iterator[Record]:
    for turns, *others in values_of(batch, corpus):
        yield Record(turns, *others) if corpus.messages_field is None else Record(turns, None, *others)
