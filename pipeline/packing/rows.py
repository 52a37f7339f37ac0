"""One task of a pack: lay a stretch of documents into rows, losing no token, and write them and their index."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged, offsets_of, ranks
from pipeline.config import PackConfig
from pipeline.jobs.work import TaskReceipt, Work
from pipeline.output.columns import IDS
from pipeline.packing.fim import ROOM, Infiller
from pipeline.packing.layouts import lay_out, written_ids
from pipeline.packing.order import MOST_TASKS, Blocks, WriteTask
from pipeline.selection.documents import Documents, seeded_keys
from pipeline.selection.seen import Seen
from pipeline.storage.parts import Part, PartWriter

FILE_BYTES = 1 << 30
_USUAL_TOKEN_BYTES = 5
_BATCH_TOKENS = 2_000_000
INDEX_COLUMNS = ["origin", "source", "row", "id", "start"]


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
        count -= pieces.size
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


class Packed(TaskReceipt, frozen=True, kw_only=True):
    """What one task has packed. If it has no rows, it has neither `data` nor an `index`."""

    token_counts: Part
    data: list[Part]
    index: Part | None
    counts: dict[str, int]


@dataclass(frozen=True)
class Packer:
    work: Work
    blocks: Blocks
    options: PackConfig
    pad_id: int | None
    vocabulary_size: int
    infiller: Infiller | None

    def __call__(self, task: WriteTask, stem: str) -> Packed:
        # A reader maps every file, so those of a huge pack grow.
        whole = _USUAL_TOKEN_BYTES * int(self.blocks.tokens(task.split).sum())
        data = PartWriter(self.work.storage, stem, max(FILE_BYTES, whole // MOST_TASKS))
        seen = Seen(self.vocabulary_size)
        index = self.work.writer(stem)
        counts: Counter[str] = Counter()
        for rows in self._concat(task, counts) if self.options.strategy == "concat" else self._fit(task, counts):
            counts["cuts"] += int(np.count_nonzero(arrays.view(rows.pieces.metadata["start"])))
            ends = np.flatnonzero(np.diff(rows.borders[1:] // _BATCH_TOKENS, append=-1)) + 1
            for start, end in zip([0, *ends.tolist()], ends.tolist(), strict=False):
                batch = rows.rows(start, end)
                numbers = counts["rows"] + np.repeat(np.arange(len(batch)), np.diff(batch.starts))
                index.add(
                    batch.pieces.metadata.select(INDEX_COLUMNS).append_column("packed_row", arrays.numbers(numbers)), 0
                )
                data.add(self.columns(batch), batch.pieces.size)
                seen.add(written_ids(self.options.layout, batch.pieces.tokens))
                counts.update(rows=len(batch), tokens=batch.pieces.size)
        return Packed(
            token_counts=seen.write(self.work, stem),
            data=data.finish(),
            index=next(iter(index.finish()), None),
            counts=dict(counts),
        )

    def _concat(self, task: WriteTask, counts: Counter[str]) -> Iterator[Rows]:
        """A task has the rows that start among its tokens. To fill the last one, it reads on into the next blocks."""
        length = self.options.length
        tokens = self.blocks.tokens(task.split)
        start, end = (-(-place // length) * length for place in (task.before, task.before + task.cost))
        later = np.flatnonzero(tokens[task.blocks.stop :]) + task.blocks.stop
        stretches = chain([task.blocks], (range(block, block + 1) for block in later.tolist()))
        stream = chain.from_iterable(self.blocks.read(task.split, blocks) for blocks in stretches)
        if start == end:
            return
        for rows in concat(stream, length, start - task.before, end - start):
            if self.options.drop_last and rows.pieces.size < length * len(rows):
                counts.update(
                    dropped=rows.pieces.size, cuts=int(np.count_nonzero(arrays.view(rows.pieces.metadata["start"])))
                )
            else:
                yield rows

    def _fit(self, task: WriteTask, counts: Counter[str]) -> Iterator[Rows]:
        options = self.options
        room = ROOM if self.infiller else 0
        for documents in self.blocks.read(task.split, task.blocks):
            if options.strategy == "none":
                pieces = documents.cut(np.zeros(0, np.int64))
            else:
                pieces = cut_long(documents, options.length - room * (documents.lengths > options.length))
            if self.infiller:
                pieces = self.infiller.rearrange(pieces, counts)
            if options.strategy == "none":
                yield Rows(pieces, np.arange(len(pieces) + 1))
            elif len(pieces):
                seed = int(arrays.view(documents.metadata["key"])[0]) if options.shuffle else None
                yield best_fit(pieces, options.length, seed)

    def columns(self, rows: Rows) -> pa.RecordBatch:
        columns = {name: Ragged(values, rows.borders) for name, values in rows.pieces.tokens.items()}
        if self.pad_id is not None:
            is_real = np.arange(self.options.length) < np.diff(rows.borders)[:, None]
            for name, column in columns.items():
                padded = np.full(is_real.shape, self.pad_id if name == IDS else 0, column.values.dtype)
                padded[is_real] = column.values
                columns[name] = Ragged(padded.ravel(), np.arange(len(rows) + 1) * self.options.length)
        pieces = Ragged(rows.pieces.lengths.astype(np.int32), rows.starts)
        columns = lay_out(self.options.layout, columns, pieces, is_packed=self.options.strategy != "none")
        return arrays.record_batch({name: column.as_lists() for name, column in columns.items()})

    def no_rows(self, dtypes: dict[str, str]) -> pa.RecordBatch:
        start = np.zeros(1, np.int64)
        tokens = {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}
        return self.columns(Rows(Documents(tokens, start, arrays.record_batch({})), start))
