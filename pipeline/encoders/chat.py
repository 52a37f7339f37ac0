"""Conversations, rendered with a chat template. Adds the column `assistant_masks`: 1 for each token to train on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import msgspec
import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.chat.conversations import BadConversationError, Conversation, Record, conversation
from pipeline.chat.literals import Literals, check_swapped_back
from pipeline.chat.masks import ByteOffsets, mask_of, overlapping, utf8_places
from pipeline.chat.pieces import pieces_of
from pipeline.chat.records import context_fields, prompt_fields, values_of
from pipeline.chat.rows import RowMaker
from pipeline.chat.templates import choose_format
from pipeline.config import ChatConfig, CorpusConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.fields import Field, Fields
from pipeline.encoders.compared import Compared, compared_column
from pipeline.encoders.encoder import TAKEN_NAMES, EncoderOptions
from pipeline.encoders.text import text_entries
from pipeline.errors import TokenizerError
from pipeline.output.columns import COMPARED, LOSS_MASK, MASKS, TokenColumn
from pipeline.output.recipe import Settings
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import ChatCounts, Framed, Framing, choose_framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import Piece

_ROLES = ("system", "user", "assistant", "tool", "other")
_ROLE_NUMBERS = {role: number for number, role in enumerate(_ROLES)}
_TURNS = [f"turns.{role}" for role in _ROLES]
_TRAINED = -1


@dataclass(frozen=True, slots=True)
class _Text:
    """A row. `edges` has the start and end of each span, and `kinds` its role's number or `_TRAINED`.

    With `back`, the text has stand-ins for the special strings of its messages, which `literals` holds.
    """

    text: str
    edges: list[int]
    kinds: list[int]
    compared: Compared
    literals: str = ""
    back: dict[int, str] | None = None


class ChatEncoder:
    name: ClassVar[str] = "chat"
    revision: ClassVar[int] = 2
    columns: ClassVar[tuple[TokenColumn, ...]] = (LOSS_MASK,)
    may_cut: ClassVar[bool] = False

    def __init__(self, spec: Spec, options: EncoderOptions) -> None:
        self._spec = spec
        self._options = options
        self._maker = RowMaker(options.chat)
        self.chat = choose_format(spec, options.chat, options.saved.get("chat.date"))
        # A template does all the framing, and the strings that it writes are its tokens.
        self.framing = Framing((Piece(0, text=0),)) if self.chat else choose_framing(spec, options.encode, pair=False)
        self.special_tokens = "match" if self.chat else options.encode.special_tokens
        if self.chat is None and options.corpus.messages_field is not None:
            raise self._no_template()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_offsets", "_literals")}
        return state | {"_maker": RowMaker(self._options.chat)}

    def _no_template(self) -> TokenizerError:
        is_off = self._options.chat.template == "none"
        cause = "chat.template is none" if is_off else f"{self._spec.files.origin} has no chat template"
        return TokenizerError(
            f"Conversations need a chat template, and {cause}.",
            "Give the template of the model that you tune as chat.template=FILE.",
        )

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

    @cached_property
    def _offsets(self) -> ByteOffsets:
        return ByteOffsets(self._spec)

    @cached_property
    def _literals(self) -> Literals:
        assert self.chat is not None
        return Literals(self._spec, self.chat)

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        texts: list[_Text] = []
        rejects: dict[int, str] = {}
        events: Counter[str] = Counter()
        counts = []
        for document, record in enumerate(_records(batch, self._options.corpus)):
            try:
                self._refuse_bad_example(record)
                own = self._render(conversation(record), events) if self.chat else [self._join(record)]
            except BadConversationError as error:
                rejects[document] = str(error)
            else:
                texts += own
                counts.append(len(own))
        column = arrays.strings([text.text.translate(text.back) if text.back else text.text for text in texts])
        ids = self._with_literals_as_text(engine.encode(column), texts)
        firsts, ends = self._spans(ids, texts, Ragged.of(column).lengths, engine)
        kinds = np.array([kind for text in texts for kind in text.kinds], np.int64)
        roles = range(len(_ROLES))
        mask = mask_of(len(ids.values), firsts[kinds == _TRAINED], ends[kinds == _TRAINED])
        framed = self._framed(ids, mask, dtype)
        for role in roles:
            events[f"tokens.{_ROLES[role]}"] += int((ends - firsts)[kinds == role].sum())
        if self.chat is None:
            events.update({"turns.user": len(texts), "turns.assistant": len(texts)})
        events["trained"] += int(framed.columns[MASKS].sum())
        content = arrays.strings([text.literals for text in texts]) if self.chat else column
        kept = replace(batch.reject_unusable(rejects), texts=[]).take(np.repeat(np.arange(len(counts)), counts))
        columns = {COMPARED: compared_column([text.compared for text in texts])}
        return (
            replace(kept, texts=[column]),
            replace(framed, chat=ChatCounts(events, framed.columns[MASKS], content), row_columns=columns),
        )

    def _refuse_bad_example(self, record: Record) -> None:
        if str(record.label).lower() == "false" and "label" not in self._options.chat.allow_loss:
            raise BadConversationError(
                'its "label" is false, which marks a bad answer; to train on it all the same, '
                "set chat.allow_loss=[label]"
            )

    def _join(self, record: Record) -> _Text:
        talk = conversation(record)
        if len(talk.messages) != 2 or talk.tools or isinstance(record.turns, list):
            raise self._no_template()
        prompt, completion = (message["content"] for message in talk.messages)
        if not completion:
            raise BadConversationError("it has nothing to train on: the completion is empty")
        text = prompt + completion
        edges = [0, len(prompt), len(prompt), len(text), len(prompt), len(text)]
        return _Text(text, edges, [1, 2, _TRAINED], Compared.of(talk, pieces_of(talk)))

    def _render(self, talk: Conversation, events: Counter[str]) -> list[_Text]:
        assert self.chat is not None
        try:
            as_json = msgspec.json.encode((talk.messages, talk.tools, talk.variables))
        except UnicodeEncodeError:
            raise BadConversationError("it holds a lone surrogate, which is not Unicode text") from None
        pieces = pieces_of(talk)
        compared = Compared.of(talk, pieces)
        literals = as_json.decode() if self._literals.found_in(as_json) else ""
        back = None
        if literals and self._options.encode.special_tokens == "text":
            talk, back = self._literals.hide(talk, literals)
            pieces = pieces_of(talk)
        roles = [_ROLE_NUMBERS.get(message["role"], len(_ROLES) - 1) for message in talk.messages]
        texts: list[_Text] = []
        for row in self._maker.rows(self.chat.finder_for(talk), talk, pieces):
            passes = row.rendered.passes
            if back:
                check_swapped_back(row.rendered.text, back)
            edges = [edge for span in (*passes, *row.trained) for edge in span[-2:]]
            kinds = [roles[index] for index, _, _ in passes] + [_TRAINED] * len(row.trained)
            own = (compared.following(), "") if texts else (compared, literals)
            texts.append(_Text(row.rendered.text, edges, kinds, *own, back))
        for role in roles:
            events[_TURNS[role]] += 1
        return texts

    def _with_literals_as_text(self, ids: Ragged, texts: list[_Text]) -> Ragged:
        rows = [row for row, text in enumerate(texts) if text.back]
        if not rows:
            return ids
        own = [self._literals.encode([texts[row].text], texts[row].back or {}) for row in rows]
        return ids.replace_rows(rows, Ragged.joined(own))

    def _spans(self, ids: Ragged, texts: list[_Text], sizes: Ints, engine: Engine) -> tuple[Ints, Ints]:
        """The tokens of each span of each text, among all the batch's tokens."""
        offsets = self._offsets
        places = offsets.places(ids)
        edges: list[int] = []
        starts = places[ids.offsets]
        for text, is_even in zip(texts, (np.diff(starts) == sizes).tolist(), strict=True):
            if is_even and not text.back and offsets.keeps(text.text):
                edges += utf8_places(text.text, text.edges)
            else:
                encode = (
                    partial(self._literals.encode, back=text.back)
                    if text.back
                    else lambda t: engine.encode(arrays.strings(t))
                )
                edges += offsets.measure(text.text, text.edges, encode).tolist()
        owners = np.repeat(np.arange(len(texts)), [len(text.edges) for text in texts])
        found = np.array(edges, np.int64) + starts[owners]
        firsts, ends = overlapping(places, found[0::2], found[1::2])
        low = ids.offsets[owners[0::2]]
        high = ids.offsets[owners[0::2] + 1]
        firsts = np.clip(firsts, low, high)
        return firsts, np.where(found[1::2] > found[0::2], np.clip(ends, firsts, high), firsts)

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
        if self.chat is None:
            return framed
        special = np.array(list(self._spec.special.values()), np.int64)
        counts = np.bincount(ids.values, minlength=self._spec.size)[special]
        return replace(
            framed, inserted=dict(zip(special[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True))
        )


def _records(batch: Batch, corpus: CorpusConfig) -> Iterator[Record]:
    for turns, *others in values_of(batch, corpus):
        yield Record(turns, *others) if corpus.messages_field is None else Record(turns, None, *others)
