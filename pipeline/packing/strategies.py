"""Two ways to lay documents into rows of a fixed length. Neither loses a token."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from pipeline.arrays import Ints, offsets_of
from pipeline.packing.spill import Documents, seeded_keys


@dataclass(frozen=True)
class Rows:
    """Pieces of documents, end to end, and the index of the first piece of each row (and one past the last)."""

    pieces: Documents
    starts: Ints


class Concat:
    """Join the documents and cut every `length` tokens. Only the very last row is short."""

    def __init__(self, length: int, dtype: str) -> None:
        self._length = length
        self.rest = Documents(np.empty(0, dtype), np.empty(0, np.int64))

    def rows(self, documents: Documents) -> Rows:
        ids = np.concatenate([self.rest.ids, documents.ids])
        row_borders = np.arange(0, len(ids) + 1, self._length)
        borders = np.union1d(offsets_of(np.concatenate([self.rest.lengths, documents.lengths])), row_borders)
        starts, lengths = np.searchsorted(borders, row_borders), np.diff(borders)
        self.rest = Documents(ids[row_borders[-1] :].copy(), lengths[starts[-1] :].copy())
        return Rows(Documents(ids[: row_borders[-1]], lengths[: starts[-1]]), starts)


def best_fit(documents: Documents, length: int, seed: int | None, rows_before: int) -> Rows:
    """Best-fit decreasing: each piece, longest first, goes into the row that it fills best.

    Only a document longer than a row is cut. The method leaves rows sorted by their longest piece,
    so they are then shuffled or, with no seed, put in the order of their first pieces.
    """
    full, rest = np.divmod(documents.lengths, length)
    counts = full + (rest > 0)
    pieces = np.full(int(counts.sum()), length, np.int64)
    pieces[offsets_of(counts)[1:][rest > 0] - 1] = rest[rest > 0]
    row_of = np.empty(len(pieces), np.int64)
    longest_first = np.argsort(-pieces, kind="stable")
    row_of[longest_first] = _assign(pieces[longest_first].tolist(), length)
    _, first_pieces, sizes = np.unique(row_of, return_index=True, return_counts=True)
    keys = first_pieces if seed is None else seeded_keys(seed + 1, rows_before, len(sizes))
    order = np.argsort(keys[row_of], kind="stable")
    return Rows(Documents(documents.ids, pieces).take(order), offsets_of(sizes[np.argsort(keys)]))


def _assign(pieces: list[int], length: int) -> list[int]:
    rooms: list[int] = []  # the distinct amounts of free room, sorted
    rows_with: dict[int, list[int]] = {}
    assigned, count = [], 0
    for piece in pieces:
        place = bisect_left(rooms, piece)
        if place == len(rooms):
            row, room, count = count, length, count + 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[room], rooms[place]
        if room > piece:
            if room - piece not in rows_with:
                insort(rooms, room - piece)
            rows_with.setdefault(room - piece, []).append(row)
        assigned.append(row)
    return assigned
