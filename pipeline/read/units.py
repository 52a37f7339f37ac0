"""Divide shards into units of work.

A unit is what one worker tokenizes at a time, and what a refresh reuses or runs again. With `corpus.split_mb=100`:

    a.jsonl      350 MB       three units: the pieces 0, 1 and 2 of the file (see `spans.py`)
    b.jsonl.gz   350 MB       one unit, which is cut into segments while it is read (see `segments.py`)
    c.jsonl       20 MB       one unit
    d/*.txt      5,000 files  one unit for each group of neighbours, of about 16 MiB

The steps:

1. Choose a *scale*. Each unit writes at least one output file (a part), and a reader maps them all into memory, so
   their number is limited. The scale starts at 1 and doubles until the units are few enough. It multiplies all sizes.
2. Join small neighbouring files into groups.
3. Make a unit of each group, of each remaining file, or of each piece of a large file.

The division depends only on names and sizes. So the tasks of a cluster agree on it without talking to each other, and
adding a file leaves the units of most other files as they were.
"""

import codecs
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import xxhash

from pipeline.config import CorpusConfig
from pipeline.read.formats import FORMATS
from pipeline.read.shard import Shard

# These four decide where groups end. If one changes, every existing output tokenizes its small files again.
_SMALL_FILE_BYTES = 2 << 20  # Only files below this size are grouped.
_GROUP_BYTES = 16 << 20  # The average cost of a group.
_FILE_OVERHEAD_BYTES = 8 << 10  # Opening a file is counted as costing as much as reading this many bytes.
_MAX_UNGROUPED_FILES = 64  # A corpus with no more small files than this is not grouped at all.

# The number of units to stay below. A process can map about 65,000 files, and this leaves room for growth.
MOST_UNITS = 30_000
_MAX_SCALE = 1024
# Files that a refresh adds get at most this many times the scale that a fresh run would choose.
_MAX_REFRESH_SCALE_FACTOR = 8
# Used to estimate how many segments a compressed file will give.
_TYPICAL_COMPRESSION_RATIO = 4


class Unit(msgspec.Struct, frozen=True):
    """The work that one worker takes at a time: several whole shards, one shard, or a piece of one.

    Attributes:
        shards: The files, in the order of the output's rows.
        piece: Which piece of the file this is, from 0.
        pieces: How many pieces the file is cut into, or 1 if it is read whole.
        scale: The factor on the sizes of its pieces, segments, groups and parts. It is 1 except in a huge corpus.
    """

    shards: tuple[Shard, ...]
    piece: int = 0
    pieces: int = 1
    scale: int = 1

    @property
    def size(self) -> int:
        """The stored bytes that the unit reads. For a piece, this is an estimate."""
        return sum(shard.size for shard in self.shards) // self.pieces

    @property
    def cost(self) -> int:
        """An estimate of the work, in bytes, by which units are shared among workers."""
        return self.size + _FILE_OVERHEAD_BYTES * len(self.shards)

    @property
    def name(self) -> str:
        first = self.shards[0].source
        if self.pieces > 1:
            return f"{first} (piece {self.piece + 1} of {self.pieces})"
        if len(self.shards) > 1:
            return f"{first} to {self.shards[-1].source}"
        return first


class _Group(NamedTuple):
    """Neighbouring small shards that form one unit, or a single shard of any size."""

    shards: tuple[Shard, ...]
    scale: int


class _Division(NamedTuple):
    scale_of_new_files: int
    groups: list[_Group]


def divide(shards: list[Shard], corpus: CorpusConfig, known_scales: Mapping[str, int] | None = None) -> list[Unit]:
    """Return the units for these shards, in order.

    `known_scales` has the scale of each source that the output already holds. Such a file keeps its scale, so that its
    units stay the same and are reused.
    """
    # First divide as a fresh run would. If that and the output both have only the scale 1, as usual, this is final.
    division = _divide_at_smallest_scale(shards, corpus, known_scales={}, max_scale=_MAX_SCALE)
    if known_scales and max(division.scale_of_new_files, *known_scales.values()) > 1:
        # The known files may have used up MOST_UNITS, which would drive the new files to the largest scale. Since a
        # unit has only one worker, it is better to exceed the limit than to make huge units.
        max_scale = min(_MAX_REFRESH_SCALE_FACTOR * division.scale_of_new_files, _MAX_SCALE)
        division = _divide_at_smallest_scale(shards, corpus, known_scales, max_scale)

    units = []
    for group in division.groups:
        pieces = _piece_count(group.shards[0], corpus, group.scale)
        units += [Unit(group.shards, piece, pieces, group.scale) for piece in range(pieces)]
    return units


def _divide_at_smallest_scale(
    shards: list[Shard], corpus: CorpusConfig, known_scales: Mapping[str, int], max_scale: int
) -> _Division:
    """Double the scale of the new files until the corpus gives few enough parts, or `max_scale` is reached."""
    scale = 1
    while True:
        scales = [known_scales.get(shard.source, scale) for shard in shards]
        groups = list(_group_small_files(shards, scales, corpus))
        part_count = sum(_estimated_part_count(group, corpus) for group in groups)
        if part_count <= MOST_UNITS or scale == max_scale:
            return _Division(scale, groups)
        scale *= 2


def _group_small_files(shards: list[Shard], scales: list[int], corpus: CorpusConfig) -> Iterator[_Group]:
    """Yield runs of small neighbours that have the same scale as groups, and every other shard by itself."""
    small_count = sum(shard.size < _SMALL_FILE_BYTES * scale for shard, scale in zip(shards, scales, strict=True))
    uses_groups = small_count > _MAX_UNGROUPED_FILES
    group: list[Shard] = []
    group_scale = 1
    for shard, scale in zip(shards, scales, strict=True):
        can_join = uses_groups and _can_be_grouped(shard, corpus, scale)
        if group and (not can_join or scale != group_scale):
            yield _Group(tuple(group), group_scale)
            group = []
        group.append(shard)
        group_scale = scale
        if not can_join or _ends_group(shard, scale):
            yield _Group(tuple(group), scale)
            group = []
    if group:
        yield _Group(tuple(group), group_scale)


def _can_be_grouped(shard: Shard, corpus: CorpusConfig, scale: int) -> bool:
    is_small = shard.size < _SMALL_FILE_BYTES * scale
    is_archive = shard.format not in FORMATS
    return is_small and not is_archive and _piece_count(shard, corpus, scale) == 1


def _ends_group(shard: Shard, scale: int) -> bool:
    """Return whether a group ends after this file.

    This is content-defined chunking. The hash of the name acts as a random number, so that a file ends a group with
    the probability of its cost divided by a group's cost. With a running total, one new file would move every later
    border, and a refresh would redo all those groups.
    """
    draw = xxhash.xxh3_64_intdigest(shard.source.encode()) % (_GROUP_BYTES * scale)
    return draw < shard.size + _FILE_OVERHEAD_BYTES


def _piece_count(shard: Shard, corpus: CorpusConfig, scale: int) -> int:
    if not corpus.split_mb or not _can_be_read_from_the_middle(shard, corpus):
        return 1
    return max(1, int(shard.size / (corpus.split_mb * scale * 1e6)))


def _can_be_read_from_the_middle(shard: Shard, corpus: CorpusConfig) -> bool:
    """Return whether a reader can start at a row group of the file (Parquet) or at a line (JSON Lines in UTF-8)."""
    if shard.compression:
        return False
    if shard.format in ("jsonl", "json"):
        return codecs.lookup(corpus.encoding).name == "utf-8" and corpus.records_field is None
    return shard.format == "parquet"


def _estimated_part_count(group: _Group, corpus: CorpusConfig) -> int:
    """Estimate the parts that a group gives: one for each piece or segment, or else one in all."""
    if len(group.shards) > 1:
        return 1
    (shard,) = group.shards
    split_bytes = corpus.split_mb * group.scale * 1e6
    has_segments = shard.compression and 0 < split_bytes <= shard.size
    if has_segments:
        return math.ceil(_TYPICAL_COMPRESSION_RATIO * shard.size / split_bytes)
    return _piece_count(shard, corpus, group.scale)
