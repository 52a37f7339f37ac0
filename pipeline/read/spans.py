"""Find where each piece of a large uncompressed file starts and ends.

`units.py` decides from a file's size alone how many pieces it has. Here the file is opened, and cut into that many
spans of about equal size: JSON Lines between two lines, and Parquet between two row groups.

A span also says how many lines and records come before it, so that a record has the same row and line whether the file
is read whole or in pieces. For JSON Lines this takes one quick pass over the file, which finds line ends and parses
nothing. A file of 100 bytes, with lines that start at the bytes 0, 30, 45 and 80, gives these two pieces:

    FileRange(start=0, end=80)
    FileRange(start=80, end=100, lines_before=3, rows_before=3)    the first line that starts at byte 50 or later
"""

import codecs
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import IO, NamedTuple

import msgspec
import numpy as np

from pipeline.config import CorpusConfig
from pipeline.read.formats.jsonl import is_json_lines
from pipeline.read.formats.lines import Lines, LongLine, read_lines
from pipeline.read.formats.tables import open_parquet
from pipeline.read.shard import Shard
from pipeline.read.streams import text_chunks


class FileRange(msgspec.Struct, frozen=True):
    """The span of one piece: the bytes, or the Parquet row groups, from `start` to before `end`.

    `rows_before` is smaller than `lines_before` where the file has blank lines, since those are not records.
    """

    start: int
    end: int
    lines_before: int = 0
    rows_before: int = 0


_EMPTY_SPAN = FileRange(0, 0)


class _Border(NamedTuple):
    """Where one piece ends and the next starts. The position is a byte offset, or the index of a row group."""

    position: int
    lines_before: int
    rows_before: int


def find_spans(file: IO[bytes], shard: Shard, pieces: int, corpus: CorpusConfig) -> list[FileRange | None]:
    """Return one span for each piece. If the file has too few lines or row groups, the last spans are empty.

    A file may turn out not to have lines at all, as when a `.json` file holds one array. The first span is then None,
    which stands for the whole file.
    """
    if shard.format == "parquet":
        borders = _row_group_borders(file, pieces)
    else:
        has_bom = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
        file.seek(0)
        chunks = text_chunks(file, "utf-8")
        head = next(chunks)
        if not is_json_lines(head, shard.format) or b"\n" not in head:
            return [None, *[_EMPTY_SPAN] * (pieces - 1)]
        lines = read_lines(chain([head], chunks), corpus.max_record_bytes)
        borders = _line_borders(lines, len(codecs.BOM_UTF8) if has_bom else 0, shard.size, pieces)
    spans: list[FileRange | None] = [
        FileRange(start.position, end.position, start.lines_before, start.rows_before)
        for start, end in pairwise(borders)
    ]
    return spans + [_EMPTY_SPAN] * (pieces - len(spans))


def _line_borders(line_runs: Iterator[Lines | LongLine], offset: int, file_size: int, pieces: int) -> list[_Border]:
    """Return the start of each piece, and the end of the file. The first line starts at byte `offset`.

    Piece N starts with the first line that starts at least N/pieces into the file, and after the start of piece N - 1.
    """
    borders = [_Border(offset, 0, 0)]
    line_count = 0
    row_count = 0
    for lines in line_runs:
        if isinstance(lines, Lines):
            line_starts = offset + lines.borders[:-1]
            record_lines = lines.non_blank
        else:  # A line that is too long is one record, which will be rejected.
            line_starts = np.array([offset], np.int64)
            record_lines = np.array([0], np.int64)
        index = -1  # The last of these lines at which a piece starts. No two pieces may start at the same one.
        while len(borders) < pieces:
            ideal_start = -(-file_size * len(borders) // pieces)  # The division rounds up.
            index = max(index + 1, int(np.searchsorted(line_starts, ideal_start)))
            if index >= len(line_starts):
                break
            rows_before = row_count + int(np.searchsorted(record_lines, index))
            borders.append(_Border(int(line_starts[index]), line_count + index, rows_before))
        offset += lines.size
        line_count += len(lines)
        row_count += len(record_lines)
    return [*borders, _Border(offset, line_count, row_count)]


def _row_group_borders(file: IO[bytes], pieces: int) -> list[_Border]:
    """Return the first row group of each piece, and the end of the file. Only the Parquet footer is read."""
    metadata = open_parquet(file).metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    total_bytes = sum(group.total_byte_size for group in groups)
    borders = [_Border(0, 0, 0)]
    bytes_before = 0
    rows_before = 0
    for index, group in enumerate(groups):
        piece_is_full = bytes_before * pieces >= total_bytes * len(borders)
        if index > 0 and piece_is_full and len(borders) < pieces:
            borders.append(_Border(index, rows_before, rows_before))
        bytes_before += group.total_byte_size
        rows_before += group.num_rows
    return [*borders, _Border(len(groups), rows_before, rows_before)]
