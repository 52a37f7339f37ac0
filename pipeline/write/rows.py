"""Lay documents into rows of `pack.length` tokens, and write those rows. This is the task of a pack's last phase.

There are three strategies. With a length of 8, and documents of 5, 6, 3 and 2 tokens:

    concat      AAAAABBB  BBBCCCDD           join all, and cut every 8 tokens: full rows, but many documents are cut
    best_fit    BBBBBBDD  AAAAACCC           cut only documents that are longer than a row, and fit the pieces together
    none        AAAAA  BBBBBB  CCC  DD       one document a row, or several rows if it is longer than one

With `none` there may be no length, and then nothing is cut.

No token is lost, except the last short row with `pack.drop_last`. Beside the rows, a task writes an index with a row
for each piece, by which `show` and `purge` trace a packed row back to its documents.

order.py has put a split's documents in their order, in numbered blocks. A task gets a range of those blocks.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged, offsets_of, ranks
from pipeline.config import PackConfig
from pipeline.config.sections.pack import DEFAULT_LENGTH
from pipeline.execution.work import TaskReceipt, Work
from pipeline.output.columns import IDS, PAIR_PARTS
from pipeline.selection.documents import Documents, seeded_keys
from pipeline.selection.seen import Seen
from pipeline.storage.parts import Part, PartWriter
from pipeline.write.fim import ROOM, Infiller
from pipeline.write.layouts import lay_out, sequence_lengths, written_ids
from pipeline.write.order import MOST_TASKS, Blocks, WriteTask

# A task starts a new file of rows after this many bytes, unless the pack is huge.
FILE_BYTES = 1 << 30
# A rough size of a token with all its columns, to estimate a pack's size before it is written.
_USUAL_TOKEN_BYTES = 5
# Rows are written in Arrow batches of about this many tokens.
_BATCH_TOKENS = 2_000_000
# What the index says of each piece: its source in the mix, its document's file, row and id, and its offset in that.
INDEX_COLUMNS = ["origin", "source", "row", "id", "start"]


@dataclass(frozen=True)
class Rows:
    """Packed rows: pieces of documents end to end, and where each row starts among those pieces."""

    pieces: Documents
    # The index of each row's first piece, and last the number of pieces.
    first_pieces: Ints

    @classmethod
    def single(cls, pieces: Documents) -> "Rows":
        return cls(pieces, np.array([0, len(pieces)]))

    def __len__(self) -> int:
        return len(self.first_pieces) - 1

    @property
    def token_offsets(self) -> Ints:
        """Where each row's tokens start, and where the last row's end."""
        return self.pieces.offsets[self.first_pieces]

    @property
    def cuts(self) -> int:
        """The number of pieces that do not start at the start of their document."""
        return int(np.count_nonzero(arrays.view(self.pieces.metadata["start"])))

    def in_batches(self) -> Iterator["Rows"]:
        batch_numbers = self.token_offsets[1:] // _BATCH_TOKENS
        batch_ends = np.flatnonzero(np.diff(batch_numbers, append=-1)) + 1
        for start, end in pairwise([0, *batch_ends.tolist()]):
            first_pieces = self.first_pieces[start : end + 1]
            yield Rows(self.pieces.rows(first_pieces[0], first_pieces[-1]), first_pieces - first_pieces[0])


class Packed(TaskReceipt, frozen=True, kw_only=True):
    """What one task has packed. If it has no rows, it has neither `data` nor an `index`."""

    token_counts: Part
    data: list[Part]
    index: Part | None
    # Its share of those fields of `SplitFigures` that are sums, such as `rows` and `tokens`.
    counts: dict[str, int]
    # The tokens in its longest row.
    longest: int = 0


@dataclass(frozen=True)
class Packer:
    """Packs the tasks of one split."""

    work: Work
    blocks: Blocks
    # The resolved keys, with the split's own length.
    options: PackConfig
    # The id that fills short rows, or None if they stay short.
    pad_id: int | None
    vocabulary_size: int
    infiller: Infiller | None

    def __call__(self, task: WriteTask, prefix: str) -> Packed:
        # `datasets` maps every file into memory, and a process has a limited number of maps. So a huge pack gets
        # larger files.
        split_bytes = _USUAL_TOKEN_BYTES * int(self.blocks.tokens(task.split).sum())
        data = PartWriter(self.work.storage, prefix, max(FILE_BYTES, split_bytes // MOST_TASKS))
        index = self.work.writer(prefix)
        seen = Seen(self.vocabulary_size)
        counts: Counter[str] = Counter()
        longest = 0

        pack = self._concatenate if self.options.strategy == "concat" else self._fit
        for rows in pack(task, counts):
            counts["cuts"] += rows.cuts
            for batch in rows.in_batches():
                index.add(_index_rows(batch, first_row=counts["rows"]))
                data.add(self._columns(batch), batch.pieces.size)
                seen.add(written_ids(self.options.layout, batch.pieces.tokens))
                lengths = sequence_lengths(batch.pieces.tokens, batch.token_offsets)
                longest = max(longest, int(lengths.max()))
                long_rows = int(np.count_nonzero(lengths > DEFAULT_LENGTH))
                counts.update(rows=len(batch), tokens=batch.pieces.size, long_rows=long_rows)
        index_files = index.finish()  # This writer has no limit on a file's size, so it gives at most one.
        return Packed(
            token_counts=seen.write(self.work, prefix),
            data=data.finish(),
            index=index_files[0] if index_files else None,
            counts=dict(counts),
            longest=longest,
        )

    def no_rows(self, dtypes: dict[str, str]) -> pa.RecordBatch:
        """Return an empty batch with the columns of this split's rows. `datasets` needs one even for an empty split."""
        only_zero = np.zeros(1, np.int64)
        tokens = {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}
        return self._columns(Rows(Documents(tokens, only_zero, arrays.record_batch({})), only_zero))

    def _concatenate(self, task: WriteTask, counts: Counter[str]) -> Iterator[Rows]:
        """Yield a task's rows for the strategy `concat`.

        Rows are cut as if one task packed the whole split. A task writes the rows that start among its own tokens: it
        skips the tokens that complete the previous task's last row, and reads on into later blocks to fill its own.
        """
        length = self.options.length
        assert length is not None
        start = _round_up(task.before, length)
        end = _round_up(task.before + task.cost, length)
        if start == end:
            return
        for rows in concat(self._read_onwards(task), length, skip=start - task.before, count=end - start):
            is_short_last_row = rows.pieces.size < length * len(rows)
            if self.options.drop_last and is_short_last_row:
                counts.update(dropped=rows.pieces.size, cuts=rows.cuts)
            else:
                yield rows

    def _read_onwards(self, task: WriteTask) -> Iterator[Documents]:
        """Yield a task's documents, and then those of the later blocks, one block at a time for as long as asked."""
        yield from self.blocks.read(task.split, task.blocks)
        later_tokens = self.blocks.tokens(task.split)[task.blocks.stop :]
        for block in (task.blocks.stop + np.flatnonzero(later_tokens)).tolist():
            yield from self.blocks.read(task.split, range(block, block + 1))

    def _fit(self, task: WriteTask, counts: Counter[str]) -> Iterator[Rows]:
        """Yield a task's rows for the strategies `best_fit` and `none`.

        The documents are read in batches that fit in memory, and no row has pieces of two batches.
        """
        options = self.options
        for documents in self.blocks.read(task.split, task.blocks):
            pieces = self._cut_to_fit(documents)
            if self.infiller:
                pieces = self.infiller.rearrange(pieces, counts)

            if options.strategy == "none":
                yield Rows(pieces, np.arange(len(pieces) + 1))
            elif len(pieces):
                assert options.length is not None
                # The first document's shuffling key is a seed that is the same in every run.
                seed = int(arrays.view(documents.metadata["key"])[0]) if options.shuffle else None
                yield best_fit(pieces, options.length, seed)

    def _cut_to_fit(self, documents: Documents) -> Documents:
        """Cut the texts that are longer than a row. The selection has seen to it that conversations and pairs fit."""
        length = self.options.length
        # The two answers of a pair are never in one sequence, so together they may exceed the length.
        if length is None or PAIR_PARTS.name in documents.tokens:
            # This cuts nothing, but adds the column `start`.
            return documents.cut(np.zeros(0, np.int64))
        piece_length = length - ROOM if self.infiller else length
        return cut_long(documents, np.where(documents.lengths > length, piece_length, length))

    def _columns(self, rows: Rows) -> pa.RecordBatch:
        """Return rows as they are stored: padded if that is wanted, and in the columns of `pack.layout`."""
        columns = {name: Ragged(values, rows.token_offsets) for name, values in rows.pieces.tokens.items()}
        if self.pad_id is not None:
            length = self.options.length
            assert length is not None
            is_real = np.arange(length) < np.diff(rows.token_offsets)[:, None]
            for name, column in columns.items():
                padded = np.full(is_real.shape, self.pad_id if name == IDS else 0, column.values.dtype)
                padded[is_real] = column.values
                columns[name] = Ragged(padded.ravel(), np.arange(len(rows) + 1) * length)
        piece_lengths = Ragged(rows.pieces.lengths.astype(np.int32), rows.first_pieces)
        return lay_out(self.options.layout, columns, piece_lengths)


def _index_rows(rows: Rows, first_row: int) -> pa.RecordBatch:
    """Return the index's row for each piece. `packed_row` counts from the task's first row."""
    row_of_piece = first_row + np.repeat(np.arange(len(rows)), np.diff(rows.first_pieces))
    return rows.pieces.metadata.select(INDEX_COLUMNS).append_column("packed_row", arrays.numbers(row_of_piece))


def _round_up(number: int, step: int) -> int:
    return (number + step - 1) // step * step


def concat(stream: Iterable[Documents], length: int, skip: int, count: int) -> Iterator[Rows]:
    """Join a stream's documents, pass over `skip` tokens, and cut the next `count` into rows of `length`.

    The stream comes in batches, which seldom end where a row does. So each batch first completes the row that the one
    before left *open*, then gives full rows, and leaves its rest open. With a length of 4, and a `skip` of 1:

        batches    AAABBB   CCCCCDDD
        rows        AABB  BCCC  CCDD  D      the second row is open between the batches

    If the stream ends first, the last row is short, and is yielded by itself.
    """
    # No row is open if this is None or has no pieces. `skip` and `count` go down as the batches pass.
    open_row: Documents | None = None
    for documents in stream:
        room_in_open_row = length - open_row.size if open_row else 0

        # Cut the batch at both ends of the wanted tokens and at the end of each row, and keep the wanted pieces.
        wanted = np.array([skip, skip + count], np.int64)
        row_ends = np.arange(skip + room_in_open_row, min(documents.size, skip + count), length)
        pieces = documents.cut(np.append(row_ends, wanted))
        first, end = np.searchsorted(pieces.offsets, np.minimum(wanted, documents.size)).tolist()
        pieces = pieces.rows(first, end)
        skip = max(0, skip - documents.size)
        count -= pieces.size

        if open_row:
            # Only this one row is copied to be joined. All others are views of their batch.
            pieces_that_fit = int(np.searchsorted(pieces.offsets, min(room_in_open_row, pieces.size)))
            open_row = Documents.joined([open_row, pieces.rows(0, pieces_that_fit)])
            pieces = pieces.rows(pieces_that_fit, len(pieces))
            if open_row.size == length:
                yield Rows.single(open_row)
                open_row = None
        if not open_row:
            first_pieces = np.searchsorted(pieces.offsets, np.arange(0, pieces.size + 1, length))
            pieces_in_full_rows = first_pieces[-1]
            yield Rows(pieces.rows(0, pieces_in_full_rows), first_pieces)
            open_row = pieces.rows(pieces_in_full_rows, len(pieces))
        if not count:
            break
    if open_row:
        yield Rows.single(open_row)


def cut_long(documents: Documents, limits: Ints) -> Documents:
    """Cut each document into pieces of its limit, and a rest. With a limit of 4, 10 tokens give 4, 4 and 2."""
    cut_counts = np.maximum(documents.lengths - 1, 0) // limits
    document_starts = np.repeat(documents.offsets[:-1], cut_counts)
    offsets_in_document = (1 + ranks(cut_counts)) * np.repeat(limits, cut_counts)
    return documents.cut(document_starts + offsets_in_document)


def best_fit(pieces: Documents, length: int, seed: int | None) -> Rows:
    """Pack pieces by best-fit decreasing: each piece, longest first, goes into the fullest row that has room for it.

    That leaves the rows sorted by their longest piece, which would bias training. So they are then shuffled or, without
    a seed, put in the order of their first pieces.
    """
    sizes, counts = np.unique(pieces.lengths, return_counts=True)
    longest_first = np.argsort(-pieces.lengths, kind="stable")
    row_of_piece = np.empty(len(pieces), np.int64)
    row_of_piece[longest_first] = _assign(sizes[::-1].tolist(), counts[::-1].tolist(), length)

    _, first_piece_of_row, pieces_in_row = np.unique(row_of_piece, return_index=True, return_counts=True)
    row_keys = first_piece_of_row if seed is None else seeded_keys(seed, np.arange(len(pieces_in_row)))
    piece_order = np.argsort(row_keys[row_of_piece], kind="stable")
    return Rows(pieces.take(piece_order), offsets_of(pieces_in_row[np.argsort(row_keys)]))


def _assign(sizes: list[int], counts: list[int], length: int) -> list[int]:
    """Return the row of each piece. There are `counts[i]` pieces of `sizes[i]` tokens, and the sizes descend.

    Placing the pieces one by one would be slow in Python. But the row that fits a piece best also fits the next piece
    of that size best, until it is full. And rows with equal free room are interchangeable. So each turn of the loop
    fills many rows at once.
    """
    # The rows that are not full, by their free room, and the keys of that in ascending order.
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    row_count = 0
    assigned: list[int] = []
    for size, unplaced in zip(sizes, counts, strict=True):
        while unplaced:
            # Find the least room that holds such a piece. If there is none, new rows are opened.
            room_index = bisect_left(rooms, size)
            room = rooms[room_index] if room_index < len(rooms) else length
            pieces_a_row = min(unplaced, room // size)
            rows_wanted = unplaced // pieces_a_row
            if room == length:
                rows = list(range(row_count, row_count + rows_wanted))
                row_count += rows_wanted
            else:
                rows = rows_by_room[room][-rows_wanted:]
                del rows_by_room[room][-len(rows) :]
                if not rows_by_room[room]:
                    del rows_by_room[room]
                    del rooms[room_index]
            assigned += rows * pieces_a_row
            unplaced -= pieces_a_row * len(rows)

            room_left = room - pieces_a_row * size
            if room_left:
                if room_left not in rows_by_room:
                    insort(rooms, room_left)
                rows_by_room.setdefault(room_left, []).extend(rows)
    return assigned
