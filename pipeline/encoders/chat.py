"""Conversations, rendered with a chat template. Adds the column `assistant_masks`: 1 for each token to train on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import msgspec
import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.chat.conversations import BadConversationError, Conversation, conversation
from pipeline.chat.literals import Literals, check_swapped_back
from pipeline.chat.masks import ByteOffsets, mask_of, overlapping, utf8_places
from pipeline.chat.templates import choose_format
from pipeline.config import CorpusConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.fields import Field, Fields, text_field
from pipeline.encoders.encoder import TAKEN_NAMES, EncoderOptions
from pipeline.encoders.text import text_entries
from pipeline.errors import TokenizerError
from pipeline.output.columns import LOSS_MASK, MASKS, TokenColumn
from pipeline.output.recipe import Settings
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import ChatCounts, Framed, Framing, choose_framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import Piece

_ROLES = ("system", "user", "assistant", "tool", "other")
_ROLE_NUMBERS = {role: number for number, role in enumerate(_ROLES)}
_TRAINED = -1


@dataclass(frozen=True, slots=True)
class _Text:
    """`edges` has the start and end of each span, and `kinds` its role's number or `_TRAINED`.

    With `back`, the text has stand-ins for the special strings of its messages, which `literals` holds.
    """

    text: str
    edges: list[int]
    kinds: list[int]
    literals: str = ""
    back: dict[int, str] | None = None


class ChatEncoder:
    name: ClassVar[str] = "chat"
    revision: ClassVar[int] = 1
    columns: ClassVar[tuple[TokenColumn, ...]] = (LOSS_MASK,)
    may_cut: ClassVar[bool] = False

    def __init__(self, spec: Spec, options: EncoderOptions) -> None:
        self._spec = spec
        self._options = options
        self.chat = choose_format(spec, options.chat, options.saved.get("chat.date"))
        # A template does all the framing, and the strings that it writes are its tokens.
        self.framing = Framing((Piece(0, text=0),)) if self.chat else choose_framing(spec, options.encode, pair=False)
        self.special_tokens = "match" if self.chat else options.encode.special_tokens
        if self.chat is None and options.corpus.messages_field is not None:
            raise self._no_template()

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            object.__new__,
            (type(self),),
            {k: v for k, v in vars(self).items() if k not in ("_offsets", "_literals")},
        )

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
            own = [text_field(corpus, as_json=True), completion]
        tools = Field("corpus.tools_field", (corpus.tools_field, "functions"), as_json=True, is_optional=True)
        system = Field("system", ("system",), as_json=True, is_optional=True)
        return Fields((*own, tools, system), corpus, (*TAKEN_NAMES, MASKS))

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        for values in _values(batch, corpus):
            try:
                yield from (message.get("content", "") for message in _conversation(values).messages)
            except BadConversationError:
                continue

    def recipe(self) -> Settings:
        corpus = self._options.corpus
        return {
            "framing": "the chat template" if self.chat else self.framing.describe(),
            **(self.chat.recipe() if self.chat else {}),
            "chat.train_on": self._options.chat.train_on,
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
        return Literals(self._spec)

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        texts: list[_Text] = []
        rejects: dict[int, str] = {}
        events: Counter[str] = Counter()
        for document, values in enumerate(_values(batch, self._options.corpus)):
            try:
                texts.append(self._render(_conversation(values), events) if self.chat else self._join(values))
            except BadConversationError as error:
                rejects[document] = str(error)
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
        counts = ChatCounts(
            events, framed.columns[MASKS], arrays.strings([text.literals for text in texts]) if self.chat else column
        )
        return replace(batch.reject_unusable(rejects), texts=[column]), replace(framed, chat=counts)

    def _join(self, values: list[Any]) -> _Text:
        prompt, completion = values[:2]
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            raise self._no_template()
        if not completion:
            raise BadConversationError("it has nothing to train on: the completion is empty")
        text = prompt + completion
        middle = len(prompt)
        return _Text(text, [0, middle, middle, len(text), middle, len(text)], [1, 2, _TRAINED])

    def _render(self, talk: Conversation, events: Counter[str]) -> _Text:
        assert self.chat is not None
        finder = self.chat.finders[-1 if talk.tools else 0]
        train_on = self.chat.train_on
        literals = self._literals.found_in(talk)
        back = None
        if literals and self._options.encode.special_tokens == "text":
            talk, back = self._literals.hide(talk, literals)
        messages = talk.messages
        rendered = finder.template.render(messages, talk.tools)
        if back:
            check_swapped_back(rendered.text, back)
        answers = [(0, 0, len(rendered.text))]
        if train_on != "all":
            finder.require_certainty(talk)
            answers = [a for a in finder.answers(rendered, messages) if a[0] < 0 or _is_trained(talk, a[0])]
        if train_on == "last" and answers:
            answers = (
                [answer for answer in answers if answer[0] == answers[-1][0]] if answers[-1][0] >= 0 else answers[-1:]
            )
        if not any(end > start for _, start, end in answers):
            raise BadConversationError("it has nothing to train on: there is no answer of the assistant")
        for message in messages:
            events[f"turns.{message['role'] if message['role'] in _ROLES else 'other'}"] += 1
        if finder.drops_tool_calls and any(message.get("tool_calls") for message in messages):
            events["dropped_tool_calls"] += 1
        kinds = [_ROLE_NUMBERS.get(messages[index]["role"], len(_ROLES) - 1) for index, _, _ in rendered.passes]
        edges = [edge for _, start, end in (*rendered.passes, *answers) for edge in (start, end)]
        return _Text(rendered.text, edges, kinds + [_TRAINED] * len(answers), literals, back)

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


def _values(batch: Batch, corpus: CorpusConfig) -> Iterator[list[Any]]:
    columns = (
        [text and msgspec.json.decode(text) for text in column.to_pylist()] if field.as_json else column.to_pylist()
        for field, column in zip(ChatEncoder.fields(corpus).texts, batch.texts, strict=True)
    )
    return map(list, zip(*columns, strict=True))


def _conversation(values: list[Any]) -> Conversation:
    return conversation(values[0], values[1] if len(values) == 4 else None, *values[-2:])


def _is_trained(talk: Conversation, index: int) -> bool:
    """Fine-tuning files mark an answer that is not to be learned with a weight of 0."""
    message = talk.messages[index]
    return index >= talk.first_trained and message.get("weight", message.get("loss_weight")) != 0
