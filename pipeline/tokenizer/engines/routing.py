"""Divide a batch of texts between a fast engine and the reference, and encode long texts in pieces.

The router takes these steps for each batch:

1. Ask the fast engine for the offsets that need fallback. Usually there are none, and it encodes the whole batch.
2. Cut the texts at safe offsets (see `cuts.py`): a little before and after each such offset, and once a megabyte.
3. Give the pieces that need fallback to the reference, and the others to the fast engine.
4. Join the ids of each text's pieces.

For example, if the character X needs fallback:

    text     one two ... eight nine X ten eleven ... twenty
    pieces   one two ... eight| nine X ten| eleven ... twenty
    engine         fast       | reference |       fast

So a rare character costs about a kilobyte at the reference's speed, however long its document is. For a tokenizer
without safe cuts, each text is one piece.
"""

from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, offsets_of
from pipeline.tokenizer.engines.cuts import Cuts
from pipeline.tokenizer.engines.reference import Engine

# A longer text is cut into pieces of about this size. An engine needs tens of times the memory of its input.
PIECE_BYTES = 1 << 20
# When texts were cut, an engine gets about this much in one call, for the same reason.
_CALL_BYTES = 3 * PIECE_BYTES
# The cuts around an offset that needs fallback are looked for on a grid with cells of this many bytes.
_MARGIN = 512
# The least distance between two cuts, so that a piece is left between them even if a byte is dropped at the first.
_MIN_CUT_DISTANCE = 2

# The routes that a piece can take. `_FAST` is 0, so that `routes.any()` says whether any piece goes elsewhere.
_FAST = 0
_REFERENCE = 1
_DROPPED = -1


class FastEngine(Protocol):
    """An engine that is exact only on text that needs no fallback. Its texts are rows of UTF-8 bytes."""

    name: str

    def fallback_offsets(self, utf8: Ints) -> Ints:
        """Return the offsets of the strings and characters on which this engine may differ from the reference."""

    def encode(self, texts: Ragged) -> Ragged:
        """Return the ids of each text. No text may need fallback."""

    def encode_ended(self, texts: Ragged, end: int) -> Ragged:
        """Return the ids of each text, with the id `end` after them."""


class Router:
    """An `Engine` that gives the reference's ids, and uses the fast engine wherever it can, if there is one."""

    def __init__(self, reference: Engine, fast: FastEngine | None, cuts: Cuts | None) -> None:
        self.name = (fast or reference).name
        self._reference = reference
        self._fast = fast
        self._cuts = cuts

    def encode(self, texts: pa.Array) -> Ragged:
        utf8 = Ragged.of(texts)
        return self._encode_in_pieces(utf8, self._fallback_offsets(utf8))

    def encode_ended(self, texts: pa.Array, end: int) -> Ragged:
        utf8 = Ragged.of(texts)
        fallbacks = self._fallback_offsets(utf8)
        if self._fast and not len(fallbacks) and utf8.lengths.max(initial=0) <= PIECE_BYTES:
            return self._fast.encode_ended(utf8, end)
        return self._encode_in_pieces(utf8, fallbacks).ended(end)

    def _fallback_offsets(self, texts: Ragged) -> Ints:
        return self._fast.fallback_offsets(texts.values) if self._fast else np.zeros(0, np.int64)

    def _encode_in_pieces(self, texts: Ragged, fallbacks: Ints) -> Ragged:
        """Cut the texts, encode each piece with its engine, and return the ids of each text.

        All offsets count from the start of the batch, whose texts lie end to end in one array of bytes.
        """
        cuts = self._choose_cuts(texts, fallbacks)
        pieces = self._cut(texts, cuts)

        routes = np.full(len(pieces), _FAST if self._fast else _REFERENCE, np.int8)
        routes[pieces.owners(fallbacks)] = _REFERENCE
        # The piece that starts at a cut holds only the bytes to leave out there, which are often none.
        routes[np.searchsorted(pieces.offsets, cuts)] = _DROPPED

        call_borders = _call_borders(pieces) if len(cuts) else [0, len(pieces)]
        ids_by_call = [
            self._encode_by_route(pieces.rows(start, end), routes[start:end]) for start, end in pairwise(call_borders)
        ]
        ids = Ragged.joined(ids_by_call)

        # Every cut before a text has added two pieces, which moves the index of that text's first piece.
        earlier_cuts = np.searchsorted(cuts, texts.offsets)
        first_pieces = np.arange(len(texts) + 1) + 2 * earlier_cuts
        return Ragged(ids.values, ids.offsets[first_pieces])

    def _cut(self, texts: Ragged, cuts: Ints) -> Ragged:
        """Return the pieces of the texts. Each cut adds two: its dropped bytes, often none, and what follows them.

        So "one two" becomes "one", "" and " two" or, for a tokenizer whose cuts drop the space, "one", " " and "two".
        """
        if self._cuts is None or not len(cuts):
            return texts
        borders = np.concatenate([texts.offsets, cuts, cuts + self._cuts.dropped])
        return Ragged(texts.values, np.sort(borders, kind="stable"))

    def _encode_by_route(self, pieces: Ragged, routes: Ints) -> Ragged:
        """Return the ids of each piece, from one call to each engine. A dropped piece gets no ids."""
        if self._fast and not routes.any():
            return self._fast.encode(pieces)
        for_fast = np.flatnonzero(routes == _FAST)
        for_reference = np.flatnonzero(routes == _REFERENCE)

        results = [self._fast.encode(pieces.take(for_fast))] if self._fast else []
        reference_pieces = pieces if len(for_reference) == len(pieces) else pieces.take(for_reference)
        results.append(self._reference.encode(reference_pieces.as_strings()))
        ids = Ragged.joined(results)

        # The rows of `ids` are grouped by engine. Put them back into the order of the pieces.
        piece_of_row = np.concatenate([for_fast, for_reference])
        lengths = np.zeros(len(pieces), np.int64)
        lengths[piece_of_row] = ids.lengths
        if len(for_fast):  # The reference's rows alone are in that order already.
            ids = ids.take(np.argsort(piece_of_row, kind="stable"))
        return Ragged(ids.values, offsets_of(lengths))

    def _choose_cuts(self, texts: Ragged, fallbacks: Ints) -> Ints:
        """Return, in order, the first safe offset at or after each offset where a cut is wanted."""
        if self._cuts is None:
            return np.zeros(0, np.int64)
        utf8 = texts.values.data
        cuts = []
        earliest = 0
        for wanted, next_wanted in pairwise([*_wanted_cuts(texts, fallbacks), len(utf8)]):
            row = int(texts.owners(np.array([wanted]))[0])
            text_start, text_end = texts.offsets[row : row + 2].tolist()
            # Stop at the next wanted offset, so that a text without safe offsets is scanned only once.
            search_start = max(wanted, earliest) - text_start
            search_end = next_wanted + _MIN_CUT_DISTANCE - text_start
            # Search in a slice, so that the pattern sees nothing of the neighbouring texts.
            match = self._cuts.pattern.search(utf8[text_start:text_end], search_start, search_end)
            if match:
                cut = text_start + match.start(1)
                cuts.append(cut)
                earliest = cut + _MIN_CUT_DISTANCE
        return np.array(cuts, np.int64)


def _wanted_cuts(texts: Ragged, fallbacks: Ints) -> list[int]:
    """Return, in order, the offsets near which the texts should be cut, whether or not it is safe just there."""
    lengths = texts.lengths
    wanted: set[int] = set()
    for row in np.flatnonzero(lengths > PIECE_BYTES).tolist():
        wanted.update(range(texts.offsets[row] + PIECE_BYTES, texts.offsets[row + 1], PIECE_BYTES))

    # A text of a few cells is not worth cutting, and goes to the reference as it is.
    is_in_long_text = lengths[texts.owners(fallbacks)] > 4 * _MARGIN
    fallback_cells = set((fallbacks[is_in_long_text] // _MARGIN).tolist())
    # Cut in the cell on either side of each run of cells that need fallback.
    for cell in fallback_cells:
        for neighbour in (cell - 1, cell + 1):
            if neighbour > 0 and neighbour not in fallback_cells:
                wanted.add(neighbour * _MARGIN)
    return sorted(offset for offset in wanted if offset < len(texts.values))


def _call_borders(pieces: Ragged) -> list[int]:
    """Return the index of the first piece of each call to an engine, and last the number of pieces."""
    call_of_piece = pieces.offsets[:-1] // _CALL_BYTES
    later_starts = np.flatnonzero(np.diff(call_of_piece)) + 1
    return [0, *later_starts.tolist(), len(pieces)]
