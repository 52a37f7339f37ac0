"""Find where the pieces of a large file start, and how many lines and records come before each."""

import codecs
from itertools import chain, pairwise
from typing import IO

import msgspec

from pipeline.config import CorpusConfig
from pipeline.corpus.jsonl import is_lines
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import blocks, lines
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
        marks = [(start, 0, 0)]
        offset, count, rows = marks[0]
        for line in chain.from_iterable(lines(chain([head], source), corpus.max_record_bytes)):
            if offset * pieces >= shard.size * len(marks) and len(marks) < pieces:
                marks.append((offset, count, rows))
            count += 1
            offset += line if isinstance(line, int) else len(line)
            rows += isinstance(line, int) or not line.isspace()
        marks.append((offset, count, rows))
    spans: list[Span | None] = [Span(a[0], b[0], a[1], a[2]) for a, b in pairwise(marks)]
    return spans + [Span(0, 0)] * (pieces - len(spans))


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
