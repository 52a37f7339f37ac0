"""Ways to lay documents into rows. None loses a token."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.arrays import Ints, offsets_of, ranks
from pipeline.selection.documents import Documents, seeded_keys


@dataclass(frozen=True)
class Rows:
    """Pieces of documents, end to end, and the index of the first piece of each row (and one past the last)."""

    pieces: Documents
    starts: Ints

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def borders(self) -> Ints:
        """Where each row's tokens start, and where the last one's end."""
        return self.pieces.offsets[self.starts]

    def rows(self, start: int, end: int) -> "Rows":
        starts = self.starts[start : end + 1]
        return Rows(self.pieces.rows(starts[0], starts[-1]), starts - starts[0])


def concat(stream: Iterable[Documents], length: int, skip: int, count: int) -> Iterator[Rows]:
    """Join the documents, pass over `skip` tokens, and cut the next `count` every `length`. Only the last is short."""
    rest: Documents | None = None
    for documents in stream:
        missing = length - rest.size if rest else 0
        ends = np.array([skip, skip + count], np.int64)
        pieces = documents.cut(np.append(np.arange(skip + missing, min(documents.size, skip + count), length), ends))
        pieces = pieces.rows(*np.searchsorted(pieces.offsets, np.minimum(ends, documents.size)).tolist())
        skip = max(0, skip - documents.size)
        count = count - pieces.size
        if rest:  # only the first row is copied to be joined
            head = int(np.searchsorted(pieces.offsets, min(missing, pieces.size)))
            rest = Documents.joined([rest, pieces.rows(0, head)])
            pieces = pieces.rows(head, len(pieces))
            if rest.size == length:
                yield Rows(rest, np.array([0, len(rest)]))
                rest = None
        if not rest:
            starts = np.searchsorted(pieces.offsets, np.arange(0, pieces.size + 1, length))
            yield Rows(pieces.rows(0, starts[-1]), starts)
            rest = pieces.rows(starts[-1], len(pieces))
        if not count:
            break
    if rest:
        yield Rows(rest, np.array([0, len(rest)]))


def cut_long(documents: Documents, lengths: Ints | int) -> Documents:
    """Cut each document that is longer than its limit into pieces of that length, and a rest."""
    limits = np.broadcast_to(lengths, len(documents))
    cuts = np.maximum(documents.lengths - 1, 0) // limits
    return documents.cut(np.repeat(documents.offsets[:-1], cuts) + (1 + ranks(cuts)) * np.repeat(limits, cuts))


def best_fit(pieces: Documents, length: int, seed: int | None) -> Rows:
    """Best-fit decreasing: each piece, longest first, goes into the row that it fills best.

    The method leaves rows sorted by their longest piece, so they are then shuffled or, with no
    seed, put in the order of their first pieces.
    """
    row_of = np.empty(len(pieces), np.int64)
    sizes, counts = np.unique(pieces.lengths, return_counts=True)
    row_of[np.argsort(-pieces.lengths, kind="stable")] = _assign(sizes[::-1].tolist(), counts[::-1].tolist(), length)
    _, first_pieces, per_row = np.unique(row_of, return_index=True, return_counts=True)
    keys = first_pieces if seed is None else seeded_keys(seed, np.arange(len(per_row)))
    return Rows(pieces.take(np.argsort(keys[row_of], kind="stable")), offsets_of(per_row[np.argsort(keys)]))


def _assign(sizes: list[int], counts: list[int], length: int) -> list[int]:
    """Pieces of one size are placed together: the row that fits one best goes on doing so until it is full."""
    rooms: list[int] = []  # the distinct amounts of free room, sorted
    rows_with: dict[int, list[int]] = {}
    assigned: list[int] = []
    opened = 0
    for size, count in zip(sizes, counts, strict=True):
        while count:
            place = bisect_left(rooms, size)
            room = rooms[place] if place < len(rooms) else length
            each = min(count, room // size)
            if room == length:
                rows = list(range(opened, opened + count // each))
                opened += len(rows)
            else:
                rows = rows_with[room][-(count // each) :]
                del rows_with[room][-len(rows) :]
                if not rows_with[room]:
                    del rows_with[room], rooms[place]
            assigned += rows * each
            count -= each * len(rows)
            if left := room - each * size:
                if left not in rows_with:
                    insort(rooms, left)
                rows_with.setdefault(left, []).extend(rows)
    return assigned
