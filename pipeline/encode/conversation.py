"""The encoder of conversations, for supervised fine-tuning.

A record is a list of messages, or a prompt with a completion. For each batch, the encoder:

1. renders every record with the model's chat template, and rejects those that it cannot render faithfully;
2. tokenizes the rendered texts;
3. finds the tokens of the assistant's answers, and marks them with 1 in the column `assistant_masks`;
4. adds the column `compared` (see compared.py), and counts the tokens of each role for the statistics.

Without a template, a prompt and its completion are joined as they are, and framed with BOS and EOS like a text.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.config import ChatConfig, CorpusConfig
from pipeline.encode.chat.conversations import Record, read_conversation
from pipeline.encode.chat.masks import mask_of
from pipeline.encode.chat.messages import BadConversationError
from pipeline.encode.chat.records import context_fields, prompt_fields, record_values
from pipeline.encode.chat.templates import ChatFormat, choose_format, with_template_of
from pipeline.encode.chat_readers import ChatReader, FirstRevisionChatReader
from pipeline.encode.compared import compared_column
from pipeline.encode.encoder import RESERVED_COLUMNS, EncoderOptions
from pipeline.encode.reader import RowReader
from pipeline.encode.rendering import ROLES, TRAINED, RenderedRow, Renderer
from pipeline.encode.text import text_field_recipe
from pipeline.output.columns import COMPARED, MASKS
from pipeline.output.recipe import Setting, Settings
from pipeline.output.snapshot import Snapshot
from pipeline.read.batch import Batch
from pipeline.read.fields import Field, Fields
from pipeline.read.masking import Masker
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import ChatCounts, Framed, Framing, choose_framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import Piece

# A framing that is only the text, with no token around it.
_NO_FRAMING = Framing((Piece(0, text=0),))


class ChatEncoder:
    """Makes one row, or a few, of each conversation. `encoder.Encoder` says what each member is for."""

    name: ClassVar[str] = "chat"
    revision: ClassVar[int] = 4

    def __init__(self, spec: Spec, options: EncoderOptions) -> None:
        self._spec = spec
        self._options = options
        self.chat = choose_format(spec, options.chat, options.saved.get("chat.date"))
        if self.chat:
            # A template writes BOS and all other special tokens itself, as strings that must become those tokens.
            self.framing = _NO_FRAMING
            self.special_tokens = "match"
        else:
            self.framing = choose_framing(spec, options.encode, pair=False)
            self.special_tokens = options.encode.special_tokens
        self.encodes_mask_markers = self.chat is not None

        as_text = options.encode.special_tokens == "text"
        masker = Masker.of(self.fields(options.corpus), spec.special_texts, as_text=as_text)
        self._renderer = Renderer(spec, options, self.chat, masker)
        if self.chat is None and options.corpus.messages_field is not None:
            raise self._renderer.missing_template_error()

    @staticmethod
    def choose_template(spec: Spec, options: ChatConfig) -> tuple[Spec, ChatFormat | None]:
        spec = with_template_of(spec, options)
        return spec, choose_format(spec, options, None)

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        if corpus.messages_field is not None:
            turns = [Field("corpus.messages_field", (corpus.messages_field,), as_json=True)]
        else:
            completion = Field("corpus.completion_field", (str(corpus.completion_field),), as_json=True)
            turns = [*prompt_fields(corpus), completion]
        return Fields((*turns, *context_fields(corpus)), corpus, (*RESERVED_COLUMNS, MASKS, COMPARED))

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        for record in _records(batch, corpus):
            with suppress(BadConversationError):
                for message in read_conversation(record).messages:
                    yield message["content"]

    @staticmethod
    def reader(snapshot: Snapshot) -> RowReader:
        if snapshot.manifest.encoder.revision == 1:
            return FirstRevisionChatReader(snapshot)
        return ChatReader(snapshot)

    def recipe(self) -> Settings:
        corpus = self._options.corpus
        chat = self._options.chat
        recipe: dict[str, Setting] = {"framing": "the chat template" if self.chat else self.framing.describe()}
        if self.chat:
            recipe.update(self.chat.recipe())
        recipe["chat.train_on"] = chat.train_on
        # These two are left out at their defaults, so that the recipes of outputs that lack them still match.
        if chat.turns != ChatConfig.turns:
            recipe["chat.turns"] = chat.turns
        if chat.allow_loss:
            recipe["chat.allow_loss"] = sorted(chat.allow_loss)
        recipe["corpus.messages_field"] = corpus.messages_field
        recipe["corpus.completion_field"] = corpus.completion_field
        recipe["corpus.tools_field"] = corpus.tools_field
        if corpus.messages_field is None:
            recipe.update(text_field_recipe(corpus))
        return recipe

    def layout(self) -> str:
        if self.chat is None:
            return self.framing.in_words()
        template_name, _ = self.chat.sources[0]
        return f"the chat template {template_name} says"

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        rows: list[RenderedRow] = []
        rows_per_document = []
        rejects: dict[int, str] = {}
        events: Counter[str] = Counter()
        for index, record in enumerate(_records(batch, self._options.corpus)):
            try:
                self._reject_negative_example(record)
                rendered = self._renderer.render(record, events)
            except BadConversationError as error:
                rejects[index] = str(error)
            else:
                rows += rendered
                rows_per_document.append(len(rendered))

        texts = arrays.strings([row.plain_text for row in rows])
        ids = self._renderer.encode(rows, texts, engine)

        starts, ends = self._renderer.token_spans(ids, rows, Ragged.of(texts).lengths, engine)
        labels = np.array([label for row in rows for label in row.span_labels], np.int64)
        is_trained = labels == TRAINED
        mask = mask_of(len(ids.values), starts[is_trained], ends[is_trained])
        framed = self._frame(ids, mask, dtype)
        for label, role in enumerate(ROLES):
            events[f"tokens.{role}"] += int((ends - starts)[labels == label].sum())
        events["added_by_rows"] += _tokens_before_last_rows(ids, rows_per_document)

        # Repeat each document's source, id and kept fields for each of its rows.
        accepted = replace(batch.reject(rejects), texts=[])
        document_of_row = np.repeat(np.arange(len(rows_per_document)), rows_per_document)
        batch_of_rows = replace(accepted.take(document_of_row), texts=[texts])
        return batch_of_rows, self._finish(framed, framed.columns[MASKS], rows, events)

    def _reject_negative_example(self, record: Record) -> None:
        """Data for KTO marks its bad answers with `"label": false`. Fine-tuning on those would teach them."""
        if str(record.label).lower() == "false" and "label" not in self._options.chat.allow_loss:
            raise BadConversationError(
                'its "label" is false, which marks a bad answer; to train on it all the same, '
                "set chat.allow_loss=[label]"
            )

    def _frame(self, ids: Ragged, mask: Ints, dtype: str) -> Framed:
        """Put the framing around each row, and add the loss mask as a column that covers the framing too."""
        framed = self.framing.apply([ids], dtype)
        if self._options.chat.train_on == "all":
            mask = np.ones(len(framed.ids.values), np.uint8)
        elif len(self.framing.pieces) > 1:
            mask = self._extend_mask(mask, framed)
        framed.columns[MASKS] = mask
        return framed

    def _extend_mask(self, mask: Ints, framed: Framed) -> Ints:
        """Add a 0 for each framing token before a text, such as BOS, and a 1 for each one after it, such as EOS.

        The pieces here are those of the framing. For BOS, a text and EOS, `is_after_text` is [0, 0, 1].
        """
        is_text = np.array([piece.text is not None for piece in self.framing.pieces])
        is_after_text = (np.cumsum(is_text) - is_text).astype(np.uint8)

        def for_each_token(value_of_piece: Ints) -> Ints:
            # `framed.lengths` has the number of tokens in each piece of each row's framing.
            return np.repeat(np.tile(value_of_piece, len(framed.ids)), framed.lengths.ravel())

        extended = for_each_token(is_after_text)
        extended[for_each_token(is_text)] = mask
        return extended

    def _finish(self, framed: Framed, mask: Ints, rows: list[RenderedRow], events: Counter[str]) -> Framed:
        """Add the `compared` column and the counts for the statistics."""
        events["trained"] += int(mask.sum())
        if self.chat:
            # The statistics tell inserted special tokens from those in the text. A template inserts all of its own.
            special_ids = np.array(list(self._spec.special.values()), np.int64)
            counts = np.bincount(framed.ids.values, minlength=self._spec.size)[special_ids]
            occurs = counts > 0
            framed.inserted.update(zip(special_ids[occurs].tolist(), counts[occurs].tolist(), strict=True))
        framed.row_columns[COMPARED] = compared_column([row.compared for row in rows])
        record_texts = arrays.strings([row.record_text for row in rows])
        return replace(framed, chat=ChatCounts(events, mask, record_texts))


def _tokens_before_last_rows(ids: Ragged, rows_per_document: list[int]) -> int:
    """Count the tokens that giving answers their own rows has added: those of all rows but each document's last."""
    last_rows = np.cumsum(rows_per_document, dtype=np.int64) - 1
    return len(ids.values) - int(ids.lengths[last_rows].sum())


def _records(batch: Batch, corpus: CorpusConfig) -> Iterator[Record]:
    """Yield the batch's records. The values come in the order of `ChatEncoder.fields`."""
    for values in record_values(batch, corpus):
        if corpus.messages_field is None:
            prompt, completion, *context = values
            yield Record(prompt, completion, *context)
        else:
            messages, *context = values
            yield Record(messages, None, *context)
