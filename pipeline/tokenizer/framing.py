"""Put tokens such as BOS and EOS around the ids of each document.

Engines encode bare texts. What goes around them is the *framing*, which is decided once for a run, and then applied to
every batch:

1. `choose_framing` starts from the tokenizer's template, and adds or removes BOS and EOS as the settings say. By
   default it adds EOS if the template lacks it, so that documents stay apart when they are packed into one row.
2. `Framing.encode` has an engine encode a batch, and puts the tokens in. It works on whole arrays, never on one row.

For example, Llama's template is `<s> A`, where A is the text, and its framing is `<s> A </s>`. If <s> is 1 and </s>
is 2, the texts [5, 6] and [7] become the rows [1, 5, 6, 2] and [1, 7, 2].
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Mask, Ragged, offsets_of
from pipeline.config import EncodeConfig
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.roles import ends_a_turn
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import TEXT_NAMES, Piece, split_template, template
from pipeline.tokenizer.token_text import TokenText


def choose_framing(spec: Spec, encode: EncodeConfig, *, pair: bool) -> "Framing":
    """Return the framing for single texts or for pairs. `encode.bos` and `encode.eos` are True, False or "auto"."""
    pieces = template(spec.stored, pair=pair)
    head, body, tail = split_template(pieces)
    # Only in "match" mode can a text bring a BOS or EOS with it. "auto" then does not add a second one.
    texts_may_have_tokens = encode.special_tokens == "match"

    # The head: what comes before the text.
    bos_id = spec.role_id("bos")
    # To name a token as `encode.bos_token` also asks for it, and so does the tokenizer's own `add_bos_token`.
    wants_bos = encode.bos is True or encode.bos_token or spec.config.get("add_bos_token")
    if encode.bos is False:
        head = _without(head, bos_id)
    elif wants_bos and _lacks(head, bos_id):
        head = [Piece(pieces[0].type_id, token=spec.roles["bos"].token, id=bos_id), *head]
    head_is_only_bos = [piece.id for piece in head] == [bos_id]
    bos_if_absent = encode.bos == "auto" and texts_may_have_tokens and head_is_only_bos

    # The tail: what comes after it. An EOS that the template itself has is always inserted.
    eos_id = spec.role_id("eos")
    eos_if_absent = False
    if encode.eos is False:
        tail = _without(tail, eos_id)
    elif _lacks(tail, eos_id):
        eos_if_absent = encode.eos == "auto" and texts_may_have_tokens and not tail
        tail = [*tail, Piece(pieces[-1].type_id, token=spec.roles["eos"].token, id=eos_id)]

    line_break_ids = _line_breaks_after_eos(spec) if eos_if_absent else ()
    return Framing((*head, *body, *tail), eos_if_absent, bos_if_absent, line_break_ids)


def _line_breaks_after_eos(spec: Spec) -> tuple[int, ...]:
    """Return the ids of the line breaks that may follow EOS in a text. Chat templates put one after a turn's end."""
    if not ends_a_turn(spec.roles["eos"].token):
        return ()
    whitespace = TokenText.of_spec(spec).whitespace
    return tuple(id for id, text in whitespace.items() if text in ("\n", "\r\n"))


def _lacks(pieces: list[Piece], id: int | None) -> bool:
    """Return whether the tokenizer has such a token, and the pieces do not."""
    return id is not None and all(piece.id != id for piece in pieces)


def _without(pieces: list[Piece], id: int | None) -> list[Piece]:
    """Return the head or tail of a template without its BOS or EOS.

    If that token is not there, the tokens that are there do its job, as BERT's [CLS] and [SEP] do. So they all go.
    """
    if any(piece.id == id for piece in pieces):
        return [piece for piece in pieces if piece.id != id]
    return []


@dataclass(frozen=True)
class ChatCounts:
    """What the statistics need to know about a batch of conversations, besides its ids.

    Framing makes none of this. The encoder of conversations attaches it to its `Framed`.
    """

    events: Counter[str]  # how often each thing that the statistics count has happened, by its name
    mask: Ints  # the loss mask, with one value for each token
    content: pa.Array  # for each row, the text in which to look for the strings of special tokens


@dataclass(frozen=True)
class Framed:
    """The finished rows of a batch. Framing fills in the first four fields, and an encoder may add the others."""

    ids: Ragged
    text_pieces: list[int]  # the index of each text among the pieces of the framing
    inserted: dict[int, int]  # how many times framing added each id
    lengths: Ints  # lengths[row, piece] is the number of ids that this piece has in this row
    columns: dict[str, Ints] = field(default_factory=dict)  # further columns with a value for each of `ids.values`
    chat: ChatCounts | None = None
    row_columns: dict[str, pa.Array] = field(default_factory=dict)  # further columns with a value for each row

    @cached_property
    def texts(self) -> list[Ragged]:
        """The ids without framing: those of every row's first text and, for pairs, those of every second one."""
        pieces = Ragged(self.ids.values, offsets_of(self.lengths.ravel()))
        pieces_per_row = self.lengths.shape[1]
        return [pieces.take(np.arange(index, len(pieces), pieces_per_row)) for index in self.text_pieces]


@dataclass(frozen=True)
class Framing:
    """The pieces that make up each row, in order: texts and single tokens."""

    pieces: tuple[Piece, ...]
    # The last piece is EOS, and is left out where the text ends with EOS already.
    eos_if_absent: bool = False
    # The first piece is BOS, and is left out where the text starts with BOS already.
    bos_if_absent: bool = False
    # A text also counts as ending with EOS if one of these ids follows that, as the "\n" of "<|im_end|>\n" does.
    line_break_ids: tuple[int, ...] = ()

    def encode(self, texts: list[pa.Array], engine: Engine, dtype: str) -> Framed:
        """Encode and frame a batch. `texts` has the column of first texts and, for pairs, that of second ones."""
        end_id = self.pieces[-1].id
        if end_id is None or self.eos_if_absent or len(self.pieces) != 2:
            return self.apply([engine.encode(column) for column in texts], dtype)
        # That leaves the usual framing, `A </s>`. The engine can add that one id without copying the others.
        ids = engine.encode_ended(texts[0], end_id)
        return Framed(
            Ragged(ids.values.astype(dtype, copy=False), ids.offsets),
            text_pieces=[0],
            inserted={end_id: len(ids)},
            lengths=np.column_stack([ids.lengths - 1, np.ones(len(ids), np.int64)]),
        )

    def apply(self, texts: list[Ragged], dtype: str) -> Framed:
        """Frame a batch that is encoded already. `texts` has the ids of the first texts, and of any second ones.

        Everything that a row can contain is put into one table, and a single `take` then copies its entries into
        place. For `<s> A </s>` and the texts [5, 6] and [7], with a placeholder for the piece A:

            table     0: [5, 6]   1: [7]   2: [<s>]   3: [placeholder]   4: [</s>]   5: []
            choices   [[2, 0, 4], [2, 1, 4]]

        The empty last entry is chosen for a BOS or EOS that is left out.
        """
        row_count = len(texts[0])
        pieces_per_row = len(self.pieces)
        table = self._table(texts, dtype)
        first_token_entry = len(texts) * row_count
        empty_entry = len(table) - 1

        choices = np.empty((row_count, pieces_per_row), np.int64)
        for index, piece in enumerate(self.pieces):
            if piece.text is None:
                choices[:, index] = first_token_entry + index
            else:
                choices[:, index] = piece.text * row_count + np.arange(row_count)
        if self.eos_if_absent:
            choices[self._ends_with_eos(table, choices[:, -2]), -1] = empty_entry
        if self.bos_if_absent:
            choices[self._starts_with_bos(table, choices[:, 1]), 0] = empty_entry

        chosen = table.take(choices.ravel())
        rows = Ragged(chosen.values, chosen.offsets[::pieces_per_row])
        lengths = chosen.lengths.reshape(row_count, pieces_per_row)
        return Framed(rows, self._text_pieces(), self._count_inserted(lengths), lengths)

    def type_ids(self, framed: Framed) -> Ints:
        """Return the type id of every token of the batch, which is that of the piece that the token belongs to."""
        piece_types = np.array([piece.type_id for piece in self.pieces], np.uint8)
        return np.repeat(np.tile(piece_types, len(framed.ids)), framed.lengths.ravel())

    def describe(self) -> str:
        """Return the framing in short, such as `<s>(1) A </s>(2)`. This is part of the recipe, so it must not change.

        ":1" after a piece is its type id. "?" marks a token that may be left out, and "??" one with `line_break_ids`.
        """
        words = []
        for piece in self.pieces:
            word = f"{piece.token}({piece.id})" if piece.text is None else TEXT_NAMES[piece.text]
            words.append(f"{word}:{piece.type_id}" if piece.type_id else word)
        if self.bos_if_absent:
            words[0] += "?"
        if self.eos_if_absent:
            words[-1] += "?"
        if self.line_break_ids:
            words[-1] += "?"
        return " ".join(words)

    def in_words(self) -> str:
        """Return the framing in words for the user, such as `<s> text </s>`."""
        words = []
        for piece in self.pieces:
            words.append(piece.token or ("pair" if piece.text else "text"))
        if self.eos_if_absent or self.bos_if_absent:
            return " ".join(words) + ", without doubling a token that the text has already"
        return " ".join(words)

    def _table(self, texts: list[Ragged], dtype: str) -> Ragged:
        """Return the table for `apply`: every text, then one id for each piece, and last an empty entry."""
        piece_ids = np.array([piece.id or 0 for piece in self.pieces])
        values = np.concatenate([*(text.values for text in texts), piece_ids], dtype=dtype, casting="unsafe")
        lengths = np.concatenate([*(text.lengths for text in texts), [1] * len(self.pieces), [0]])
        return Ragged(values, offsets_of(lengths))

    def _ends_with_eos(self, table: Ragged, entries: Ints) -> Mask:
        last_offsets = table.offsets[entries + 1] - 1
        last_offsets -= np.isin(table.values[last_offsets], self.line_break_ids)  # step back over one line break
        is_inside_entry = last_offsets >= table.offsets[entries]
        ends_with_eos: Mask = is_inside_entry & (table.values[last_offsets] == self.pieces[-1].id)
        return ends_with_eos

    def _starts_with_bos(self, table: Ragged, entries: Ints) -> Mask:
        first_ids = table.values[table.offsets[entries]]
        starts_with_bos: Mask = (table.lengths[entries] > 0) & (first_ids == self.pieces[0].id)
        return starts_with_bos

    def _text_pieces(self) -> list[int]:
        """Return the index of the first text's piece, and then that of the second's, whichever comes first in a row."""
        index_of_text = {piece.text: index for index, piece in enumerate(self.pieces) if piece.text is not None}
        return [index_of_text[text] for text in sorted(index_of_text)]

    def _count_inserted(self, lengths: Ints) -> dict[int, int]:
        inserted: dict[int, int] = {}
        for piece, total in zip(self.pieces, lengths.sum(axis=0).tolist(), strict=True):
            if piece.id is not None:
                inserted[piece.id] = inserted.get(piece.id, 0) + total
        return inserted
