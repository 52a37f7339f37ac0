"""Find where the pieces of a large file start, and how many lines and records come before each."""

import codecs
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import IO

import msgspec
import numpy as np

from pipeline.config import CorpusConfig
from pipeline.corpus.jsonl import is_lines
from pipeline.corpus.lines import Lines, LongLine, read_lines
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import blocks
from pipeline.corpus.tables import open_parquet


class Span(msgspec.Struct, frozen=True):
    """A range of bytes, or of Parquet row groups."""

    start: int
    end: int
    lines_before: int = 0
    rows_before: int = 0


def find_spans(file: IO[bytes], shard: Shard, pieces: int, corpus: CorpusConfig) -> list[Span | None]:
    """One span for each piece. None stands for the whole file, where it turns out not to split."""
    if shard.format == "parquet":
        marks = _parquet_marks(file, pieces)
    else:
        start = 3 * (file.read(3) == codecs.BOM_UTF8)
        file.seek(0)
        source = blocks(file, "utf-8")
        head = next(source)
        if not is_lines(head, shard.format) or b"\n" not in head:
            return [None, *[Span(0, 0)] * (pieces - 1)]
        marks = _line_marks(read_lines(chain([head], source), corpus.max_record_bytes), start, shard.size, pieces)
    spans: list[Span | None] = [Span(a[0], b[0], a[1], a[2]) for a, b in pairwise(marks)]
    return spans + [Span(0, 0)] * (pieces - len(spans))


def _line_marks(source: Iterator[Lines | LongLine], offset: int, size: int, pieces: int) -> list[tuple[int, int, int]]:
    """Piece N starts with the first line, after the start of piece N - 1, that lies N shares into the file."""
    marks, count, rows = [(offset, 0, 0)], 0, 0
    for lines in source:
        starts = offset + (lines.borders[:-1] if isinstance(lines, Lines) else np.zeros(1, np.int64))
        filled = lines.filled if isinstance(lines, Lines) else np.zeros(1, np.int64)
        line = -1
        while len(marks) < pieces:
            line = max(line + 1, int(np.searchsorted(starts, -(-size * len(marks) // pieces))))
            if line >= len(starts):
                break
            marks.append((int(starts[line]), count + line, rows + int(np.searchsorted(filled, line))))
        offset, count, rows = offset + lines.size, count + len(lines), rows + len(filled)
    return [*marks, (offset, count, rows)]


def _parquet_marks(file: IO[bytes], pieces: int) -> list[tuple[int, int, int]]:
    metadata = open_parquet(file).metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    total = sum(group.total_byte_size for group in groups)
    marks, size, rows = [(0, 0, 0)], 0, 0
    for index, group in enumerate(groups):
        if index and size * pieces >= total * len(marks) and len(marks) < pieces:
            marks.append((index, rows, rows))
        size, rows = size + group.total_byte_size, rows + group.num_rows
    return [*marks, (len(groups), rows, rows)]
