"""The tokens that are put around each document."""

import difflib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, offsets_of
from pipeline.config import EncodeConfig
from pipeline.errors import ConfigError, some
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.roles import ends_a_turn
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import Piece, template
from pipeline.tokenizer.token_text import TokenText


@dataclass(frozen=True)
class ChatCounts:
    """What the statistics need of conversations. `content` is where to look for special tokens' strings."""

    events: Counter[str]
    mask: Ints
    content: pa.Array


@dataclass(frozen=True)
class Framed:
    """The rows of a batch. `columns` has what else there is for each token, as flat as the ids.

    `inserted` counts the ids that framing added. `lengths` has the length of each piece of each row, and
    `text_pieces` says which of those are the texts.
    """

    ids: Ragged
    text_pieces: list[int]
    inserted: dict[int, int]
    lengths: Ints
    columns: dict[str, Ints] = field(default_factory=dict)
    chat: ChatCounts | None = None
    row_columns: dict[str, pa.Array] = field(default_factory=dict)

    @cached_property
    def texts(self) -> list[Ragged]:
        """The ids of each text, without framing."""
        pieces = Ragged(self.ids.values, offsets_of(self.lengths.ravel()))
        return [pieces.take(np.arange(place, len(pieces), self.lengths.shape[1])) for place in self.text_pieces]


@dataclass(frozen=True)
class Framing:
    """`eos_if_absent`: the last piece is our own EOS, which a text that ends with EOS does without.

    So does one that has an id of `line_ends` after its EOS. `bos_if_absent` is the same for the first piece.
    """

    pieces: tuple[Piece, ...]
    eos_if_absent: bool = False
    bos_if_absent: bool = False
    line_ends: tuple[int, ...] = ()

    def describe(self) -> str:
        """Such as `<s>(1) A </s>(2)`. Part of the recipe."""
        words = [
            ("AB"[piece.text] if piece.text is not None else f"{piece.token}({piece.id})")
            + (f":{piece.type_id}" if piece.type_id else "")
            for piece in self.pieces
        ]
        words[0] += "?" * self.bos_if_absent
        return " ".join(words) + "?" * (self.eos_if_absent + bool(self.line_ends))

    def in_words(self) -> str:
        words = " ".join(piece.token or ("text", "pair")[piece.text or 0] for piece in self.pieces)
        is_optional = self.eos_if_absent or self.bos_if_absent
        return words + (", without doubling a token that the text has already" if is_optional else "")

    @property
    def _text_pieces(self) -> list[int]:
        places = {piece.text: place for place, piece in enumerate(self.pieces) if piece.text is not None}
        return [places[text] for text in sorted(places)]

    def encode(self, texts: list[pa.Array], engine: Engine, dtype: str) -> Framed:
        """Most often a row is a text and EOS, and the engine's own array can hold that."""
        end = self.pieces[-1].id
        if len(self.pieces) != 2 or end is None or self.eos_if_absent:
            return self.apply(list(map(engine.encode, texts)), dtype)
        ids = engine.encode_ended(texts[0], end)
        lengths = np.column_stack([ids.lengths - 1, np.ones(len(ids), np.int64)])
        return Framed(Ragged(ids.values.astype(dtype, copy=False), ids.offsets), [0], {end: len(ids)}, lengths)

    def apply(self, texts: list[Ragged], dtype: str) -> Framed:
        """Frame a batch. `texts` has the ids of every first text and, with pairs, of every second."""
        count = len(texts[0])
        width = len(self.pieces)
        # All that a row is made of: each text, each piece's token, and last nothing.
        tokens = np.array([piece.id or 0 for piece in self.pieces])
        stock = Ragged(
            np.concatenate([*(text.values for text in texts), tokens], dtype=dtype, casting="unsafe"),
            offsets_of(np.concatenate([*(text.lengths for text in texts), [1] * width, [0]])),
        )
        order = np.empty((count, width), np.int64)
        for place, piece in enumerate(self.pieces):
            is_token = piece.text is None
            order[:, place] = len(texts) * count + place if is_token else (piece.text or 0) * count + np.arange(count)
        if self.eos_if_absent:
            last = order[:, -2]
            ends = stock.offsets[last + 1] - 1
            ends -= np.isin(stock.values[ends], self.line_ends)
            order[(ends >= stock.offsets[last]) & (stock.values[ends] == self.pieces[-1].id), -1] = len(stock) - 1
        if self.bos_if_absent:
            first = order[:, 1]
            order[(stock.lengths[first] > 0) & (stock.values[stock.offsets[first]] == self.pieces[0].id), 0] = (
                len(stock) - 1
            )
        pieces = stock.take(order.ravel())
        lengths = pieces.lengths.reshape(count, width)
        inserted: dict[int, int] = {}
        for piece, total in zip(self.pieces, lengths.sum(axis=0).tolist(), strict=True):
            if piece.id is not None:
                inserted[piece.id] = inserted.get(piece.id, 0) + total
        return Framed(Ragged(pieces.values, pieces.offsets[::width]), self._text_pieces, inserted, lengths)

    def type_ids(self, framed: Framed) -> Ints:
        types = np.array([piece.type_id for piece in self.pieces], np.uint8)
        return np.repeat(np.tile(types, len(framed.ids)), framed.lengths.ravel())


def choose_framing(spec: Spec, encode: EncodeConfig, *, pair: bool) -> Framing:
    """Start from the tokenizer's template, and add or remove BOS and EOS as asked."""
    pieces = template(spec.stored, pair=pair)
    places = [place for place, piece in enumerate(pieces) if piece.text is not None] or [0]
    head = pieces[: places[0]]
    body = pieces[places[0] : places[-1] + 1]
    tail = pieces[places[-1] + 1 :]
    bos = spec.role_id("bos")
    eos = spec.role_id("eos")
    if encode.bos is False:
        head = _without(head, bos)
    elif (encode.bos is True or encode.bos_token or spec.config.get("add_bos_token")) and _lacks(head, bos):
        head = [Piece(pieces[0].type_id, token=spec.roles["bos"].token, id=bos), *head]
    eos_if_absent = False
    if encode.eos is False:
        tail = _without(tail, eos)
    elif _lacks(tail, eos):
        eos_if_absent = encode.eos == "auto" and encode.special_tokens == "match" and not tail
        tail = [*tail, Piece(pieces[-1].type_id, token=spec.roles["eos"].token, id=eos)]
    bos_if_absent = encode.bos == "auto" and encode.special_tokens == "match" and [piece.id for piece in head] == [bos]
    line_ends: tuple[int, ...] = ()
    if eos_if_absent and ends_a_turn(spec.roles["eos"].token):  # chat templates write a line break after it
        line_ends = tuple(id for id, text in TokenText.of_spec(spec).whitespace.items() if text in ("\n", "\r\n"))
    return Framing((*head, *body, *tail), eos_if_absent, bos_if_absent, line_ends)


def _lacks(pieces: list[Piece], id: int | None) -> bool:
    return id is not None and all(piece.id != id for piece in pieces)


def _without(pieces: list[Piece], id: int | None) -> list[Piece]:
    """Where the role's token is not in the template, what is there plays its part ([CLS], [SEP])."""
    kept = [piece for piece in pieces if piece.id != id]
    return kept if len(kept) < len(pieces) else []


def with_chosen_tokens(spec: Spec, encode: EncodeConfig) -> Spec:
    chosen = {
        role: token for role, token in (("bos", encode.bos_token), ("eos", encode.eos_token)) if token is not None
    }
    chosen = {
        role: token for role, token in chosen.items() if role not in spec.roles or spec.roles[role].token != token
    }
    if not chosen or spec.mistyped or any(file.problem for file in spec.files.by_kind.values()):
        return spec
    ids = spec.model_vocab | {content: token["id"] for content, token in spec.declared.items()}
    for role, token in chosen.items():
        if token not in ids:
            near = difflib.get_close_matches(token, list(spec.declared), n=5, cutoff=0)
            raise ConfigError(
                f"encode.{role}_token={token} is not a token of {spec.files.origin}.",
                f"Give a token's exact string, such as {some(near)}." if near else "It has no special tokens.",
            )
    forms = {"single": template(spec.stored), "pair": template(spec.stored, pair=True)}
    swaps = {}
    for role, edge in (("bos", 0), ("eos", -1)):
        if role in chosen and forms["single"][edge].token is not None:
            swaps[role] = Piece(0, token=chosen[role], id=ids[chosen[role]])
    by_kind = dict(spec.files.by_kind)
    if swaps:
        processor = _processor({name: _swapped(pieces, forms["single"], swaps) for name, pieces in forms.items()})
        by_kind[TOKENIZER] = replace(by_kind[TOKENIZER], data=spec.stored | {"post_processor": processor})
    return Spec.merge(replace(spec.files, by_kind=by_kind, chosen_roles=chosen))


def _swapped(pieces: list[Piece], single: list[Piece], swaps: dict[str, Piece]) -> list[Piece]:
    """What the template puts first, or last, plays the role. It is replaced at that end."""
    pieces = list(pieces)
    for role, edge in (("bos", 0), ("eos", -1)):
        if role in swaps and pieces[edge].token == single[edge].token:
            pieces[edge] = replace(swaps[role], type_id=pieces[edge].type_id)
    return pieces


def _processor(forms: dict[str, list[Piece]]) -> Json:
    def item(piece: Piece) -> Json:
        kind, name = ("SpecialToken", piece.token) if piece.text is None else ("Sequence", "AB"[piece.text])
        return {kind: {"id": name, "type_id": piece.type_id}}

    tokens = {
        p.token: {"id": p.token, "ids": [p.id], "tokens": [p.token]} for form in forms.values() for p in form if p.token
    }
    return {
        "type": "TemplateProcessing",
        **{name: list(map(item, form)) for name, form in forms.items()},
        "special_tokens": tokens,
    }
