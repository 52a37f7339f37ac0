"""Conversations as texts, and those as ids. It knows which tokens each span of a text became."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.chat.conversations import Conversation, Record, conversation, with_strings
from pipeline.chat.literals import Literals, check_swapped_back
from pipeline.chat.masks import ByteOffsets, overlapping, utf8_places
from pipeline.chat.messages import BadConversationError
from pipeline.chat.pieces import IN_CONTENT, Piece, pieces_of
from pipeline.chat.rows import RowMaker
from pipeline.chat.templates import ChatFormat
from pipeline.corpus.masking import Masker
from pipeline.encoders.compared import Compared
from pipeline.encoders.encoder import EncoderOptions
from pipeline.errors import TokenizerError
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.spec import Spec

ROLES = ("system", "user", "assistant", "tool", "other")
TRAINED = -1
_ROLE_NUMBERS = {role: number for number, role in enumerate(ROLES)}
_TURNS = [f"turns.{role}" for role in ROLES]


@dataclass(frozen=True, slots=True)
class Text:
    """A row. `edges` has the start and end of each span, and `kinds` its role's number or `TRAINED`.

    With `back`, the text has stand-ins for the special strings of its messages, which `literals` holds.
    """

    text: str
    edges: list[int]
    kinds: list[int]
    compared: Compared
    literals: str = ""
    back: dict[int, str] | None = None

    @property
    def plain(self) -> str:
        return self.text.translate(self.back) if self.back else self.text


class Renderer:
    """Without a `chat` format, a prompt and its completion are joined as they are."""

    def __init__(self, spec: Spec, options: EncoderOptions, chat: ChatFormat | None, masker: Masker) -> None:
        self._spec = spec
        self._options = options
        self._chat = chat
        self._masker = masker
        self._maker = RowMaker(options.chat)

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self._spec, self._options, self._chat, self._masker)

    def no_template(self) -> TokenizerError:
        is_off = self._options.chat.template == "none"
        cause = "chat.template is none" if is_off else f"{self._spec.files.origin} has no chat template"
        return TokenizerError(
            f"Conversations need a chat template, and {cause}.",
            "Give the template of the model that you tune as chat.template=FILE.",
        )

    @cached_property
    def _offsets(self) -> ByteOffsets:
        return ByteOffsets(self._spec)

    @cached_property
    def _literals(self) -> Literals:
        assert self._chat is not None
        return Literals(self._spec, self._chat)

    def texts(self, record: Record, events: Counter[str], *, with_prompt: bool = False) -> list[Text]:
        """The record's rows. `with_prompt` puts before them what a served model would be given for the completion."""
        talk = conversation(record)
        for kind, what in talk.unplaced.items():
            self._require_consent(kind, f"it has {what}, which would be left out")
        try:
            as_json = msgspec.json.encode((talk.messages, talk.tools, talk.variables))
        except UnicodeEncodeError:
            raise BadConversationError("it holds a lone surrogate, which is not Unicode text") from None
        texts = self._render(talk, as_json, with_prompt) if self._chat else self._join(talk, record, with_prompt)
        for message in talk.messages:
            events[_TURNS[_ROLE_NUMBERS.get(message["role"], -1)]] += 1
        return texts

    def _require_consent(self, kind: str, loss: str) -> None:
        if kind not in self._options.chat.allow_loss:
            raise BadConversationError(f"{loss}; consent with chat.allow_loss=[{kind}]")

    def _join(self, talk: Conversation, record: Record, with_prompt: bool) -> list[Text]:
        if len(talk.messages) != 2 or talk.tools or isinstance(record.turns, list):
            raise self.no_template()
        prompt, completion = (message["content"] for message in talk.messages)
        if not completion:
            raise BadConversationError("it has nothing to train on: the completion is empty")
        if 1 not in talk.trained and self._options.chat.train_on != "all":
            raise BadConversationError("it has nothing to train on: the completion is marked as not to be learned")
        for piece in pieces_of(talk):
            if piece.kind != "messages" and piece != Piece("reasoning", 1, IN_CONTENT):
                self._require_consent(piece.kind, f"only a chat template could write {piece.describe(talk)}")
        text = prompt + completion
        edges = [0, len(prompt), len(prompt), len(text), len(prompt), len(text)]
        row = Text(text, edges, [1, 2, TRAINED], Compared.of(talk, pieces_of(talk)), text)
        return [Text(prompt, [], [], row.compared), row] if with_prompt else [row]

    def _render(self, talk: Conversation, as_json: bytes, with_prompt: bool) -> list[Text]:
        assert self._chat is not None
        pieces = pieces_of(talk)
        compared = Compared.of(talk, pieces)
        literals = as_json.decode() if self._literals.found_in(as_json) else ""
        back = None
        given = talk
        if literals and self._options.encode.special_tokens == "text":
            talk, back = self._literals.hide(talk, literals)
        if any(stand_in.encode() in as_json for stand_in in self._masker.markers):
            parts = with_strings([talk.messages, talk.tools, talk.variables], self._masker.with_tokens)
            talk = replace(talk, messages=parts[0], tools=parts[1], variables=parts[2])
        roles = [_ROLE_NUMBERS.get(message["role"], len(ROLES) - 1) for message in talk.messages]
        finder = self._chat.finder_for(talk)
        texts: list[Text] = []
        for row in self._maker.rows(finder, talk, pieces if talk is given else pieces_of(talk)):
            passes = row.rendered.passes
            if back:
                check_swapped_back(row.rendered.text, back)
            edges = [edge for span in (*passes, *row.trained) for edge in span[-2:]]
            kinds = [roles[index] for index, _, _ in passes] + [TRAINED] * len(row.trained)
            own = (compared.following(), "") if texts else (compared, literals)
            texts.append(Text(row.rendered.text, edges, kinds, *own, back))
        if not with_prompt:
            return texts
        variables = talk.variables | {"add_generation_prompt": True}
        prompt = finder.render(replace(talk, messages=talk.messages[: talk.prompt_end], variables=variables))
        return [Text(prompt.text, [], [], compared, "", back), *texts]

    def encode(self, texts: list[Text], column: pa.Array, engine: Engine) -> Ragged:
        """`column` has their plain form."""
        ids = engine.encode(column)
        rows = [row for row, text in enumerate(texts) if text.back]
        own = [self._literals.encode([texts[row].text], texts[row].back or {}) for row in rows]
        return ids.replace_rows(rows, Ragged.joined(own)) if rows else ids

    def spans(self, ids: Ragged, texts: list[Text], sizes: Ints, engine: Engine) -> tuple[Ints, Ints]:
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
