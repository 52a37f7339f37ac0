"""Divide shards into units of work: a piece of a large file, one file, or a group of small ones.

The division follows from the listing alone, so tasks that never meet agree on it.
"""

import codecs
import math
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from typing import IO

import msgspec
import numpy as np
import xxhash

from pipeline.config import CorpusConfig
from pipeline.corpus.formats import FORMATS
from pipeline.corpus.formats.jsonl import is_lines
from pipeline.corpus.formats.plain import Lines, LongLine, read_lines
from pipeline.corpus.formats.tables import open_parquet
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import blocks

# These decide the borders of groups: after a change, every output would redo its small files.
_SMALL_BYTES = 2 << 20
_GROUP_BYTES = 16 << 20
_COST_OF_A_FILE = 8 << 10
_FEW_FILES = 64
# A process can map about 65,000 files, and a reader maps every part.
MOST_UNITS = 30_000
_LARGEST_SCALE = 1024
_LATE_SCALE = 8
_USUAL_PACKING = 4


class Unit(msgspec.Struct, frozen=True):
    """Its pieces, segments, groups and parts are `scale` times as large as in a small corpus."""

    shards: tuple[Shard, ...]
    piece: int = 0
    pieces: int = 1
    scale: int = 1

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards) // self.pieces

    @property
    def cost(self) -> int:
        return self.size + _COST_OF_A_FILE * len(self.shards)

    @property
    def name(self) -> str:
        first = self.shards[0].source
        if self.pieces > 1:
            return f"{first} (piece {self.piece + 1} of {self.pieces})"
        return first if len(self.shards) == 1 else f"{first} to {self.shards[-1].source}"


def divide(shards: list[Shard], corpus: CorpusConfig, known: Mapping[str, int] | None = None) -> list[Unit]:
    """A file that the output has keeps its `known` scale. That of the others doubles until the units are few enough.

    Where the known files have used up that number, more units are better than huge ones, of which each has one worker.
    """
    scale, groups = _fitting(shards, corpus, {}, _LARGEST_SCALE)
    if known and max(scale, *known.values()) > 1:
        _, groups = _fitting(shards, corpus, known, min(_LATE_SCALE * scale, _LARGEST_SCALE))
    return [
        Unit(group, piece, pieces, own)
        for group, own in groups
        for pieces in [_pieces(group[0], corpus, own)]
        for piece in range(pieces)
    ]


def _fitting(
    shards: list[Shard], corpus: CorpusConfig, known: Mapping[str, int], largest: int
) -> tuple[int, list[tuple[tuple[Shard, ...], int]]]:
    """The least scale of the unknown files that gives few enough units, and the groups at that scale."""
    scale = 1
    while True:
        groups = list(_groups([(shard, known.get(shard.source, scale)) for shard in shards], corpus))
        count = sum(_stretches(group[0], corpus, own) if len(group) == 1 else 1 for group, own in groups)
        if count <= MOST_UNITS or scale == largest:
            return scale, groups
        scale *= 2


def _groups(scaled: list[tuple[Shard, int]], corpus: CorpusConfig) -> Iterator[tuple[tuple[Shard, ...], int]]:
    """Each file by itself, or with its neighbours if it is small."""
    grouping = sum(shard.size < _SMALL_BYTES * scale for shard, scale in scaled) > _FEW_FILES
    group: list[Shard] = []
    groups_scale = 1
    for shard, scale in scaled:
        joins = grouping and shard.size < _SMALL_BYTES * scale and shard.format in FORMATS
        joins = joins and _pieces(shard, corpus, scale) == 1
        if group and (not joins or scale != groups_scale):
            yield tuple(group), groups_scale
            group = []
        group.append(shard)
        groups_scale = scale
        if not joins or _ends_group(shard, scale):
            yield tuple(group), scale
            group = []
    if group:
        yield tuple(group), groups_scale


def _pieces(shard: Shard, corpus: CorpusConfig, scale: int) -> int:
    lines = shard.format in ("jsonl", "json") and codecs.lookup(corpus.encoding).name == "utf-8"
    lines = lines and corpus.records_field is None
    if corpus.split_mb and not shard.compression and (lines or shard.format == "parquet"):
        return max(1, int(shard.size / (corpus.split_mb * scale * 1e6)))
    return 1


def _stretches(shard: Shard, corpus: CorpusConfig, scale: int) -> int:
    """About how many parts a file gives: one for each piece or, if it is compressed, for each segment."""
    size = corpus.split_mb * scale * 1e6
    if not shard.compression or not 0 < size <= shard.size:
        return _pieces(shard, corpus, scale)
    return math.ceil(_USUAL_PACKING * shard.size / size)


def _ends_group(shard: Shard, scale: int) -> bool:
    """Each file decides by its own name and size, so a new file moves no other group's border."""
    return xxhash.xxh3_64_intdigest(shard.source.encode()) % (_GROUP_BYTES * scale) < shard.size + _COST_OF_A_FILE


class FileRange(msgspec.Struct, frozen=True):
    """A range of bytes, or of Parquet row groups."""

    start: int
    end: int
    lines_before: int = 0
    rows_before: int = 0


def find_spans(file: IO[bytes], shard: Shard, pieces: int, corpus: CorpusConfig) -> list[FileRange | None]:
    """One span for each piece. None stands for the whole file, where it turns out not to split."""
    if shard.format == "parquet":
        marks = _parquet_marks(file, pieces)
    else:
        start = 3 * (file.read(3) == codecs.BOM_UTF8)
        file.seek(0)
        source = blocks(file, "utf-8")
        head = next(source)
        if not is_lines(head, shard.format) or b"\n" not in head:
            return [None, *[FileRange(0, 0)] * (pieces - 1)]
        marks = _line_marks(read_lines(chain([head], source), corpus.max_record_bytes), start, shard.size, pieces)
    spans: list[FileRange | None] = [FileRange(a[0], b[0], a[1], a[2]) for a, b in pairwise(marks)]
    return spans + [FileRange(0, 0)] * (pieces - len(spans))


def _line_marks(source: Iterator[Lines | LongLine], offset: int, size: int, pieces: int) -> list[tuple[int, int, int]]:
    """Piece N starts with the first line, after the start of piece N - 1, that lies N shares into the file."""
    marks = [(offset, 0, 0)]
    count = 0
    rows = 0
    for lines in source:
        starts = offset + (lines.borders[:-1] if isinstance(lines, Lines) else np.zeros(1, np.int64))
        filled = lines.filled if isinstance(lines, Lines) else np.zeros(1, np.int64)
        line = -1
        while len(marks) < pieces:
            line = max(line + 1, int(np.searchsorted(starts, -(-size * len(marks) // pieces))))
            if line >= len(starts):
                break
            marks.append((int(starts[line]), count + line, rows + int(np.searchsorted(filled, line))))
        offset += lines.size
        count += len(lines)
        rows += len(filled)
    return [*marks, (offset, count, rows)]


def _parquet_marks(file: IO[bytes], pieces: int) -> list[tuple[int, int, int]]:
    metadata = open_parquet(file).metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    total = sum(group.total_byte_size for group in groups)
    marks = [(0, 0, 0)]
    size = 0
    rows = 0
    for index, group in enumerate(groups):
        if index and size * pieces >= total * len(marks) and len(marks) < pieces:
            marks.append((index, rows, rows))
        size += group.total_byte_size
        rows += group.num_rows
    return [*marks, (len(groups), rows, rows)]
