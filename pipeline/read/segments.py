"""Cut a large compressed file into segments while it is read, so that several workers can share it.

Such a file can only be read from its start. But decompressing is much quicker than tokenizing, so every worker
decompresses all of it, and parses and tokenizes only every Nth segment:

    segment     0      1      2      3      4
    worker A    work   skip   work   skip   work
    worker B    skip   work   skip   work   skip

Nothing is unpacked to disk. Each finished segment is stored by itself, so a run that was killed skips those that it
has. A segment ends where a block does. All workers therefore cut the file alike, as long as the readers in `formats/`
keep their block borders.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec

from pipeline.config import CorpusConfig
from pipeline.read.formats import FORMATS
from pipeline.read.records import FileBlock
from pipeline.read.units import Unit

# Segments grow, so that a huge file does not give more parts than a process can map. The first eight have the base
# size, the next eight twice that, and so on, up to ten times.
_SEGMENTS_PER_SIZE = 8
_MAX_SIZE_MULTIPLE = 10


class Segment(msgspec.Struct, forbid_unknown_fields=True):
    """The records of a compressed file from `first_row` to before `end_row`. It is stored in a receipt.

    `end_row` and `is_last` are final only after all of the segment's blocks have been read.
    """

    number: int
    first_row: int
    end_row: int = 0
    is_last: bool = False


def in_segments(blocks: Iterable[FileBlock], base_size: int) -> Iterator[tuple[Segment, Iterator[FileBlock]]]:
    """Yield each segment with its blocks. As with `groupby`, moving on to the next segment skips unread blocks."""
    # All blocks of a segment come with the same `Segment` object, so it equals itself however it is updated meanwhile.
    for segment, pairs in groupby(_assign_segments(blocks, base_size), key=lambda pair: pair[0]):
        yield segment, (file_block for _, file_block in pairs)


def _assign_segments(blocks: Iterable[FileBlock], base_size: int) -> Iterator[tuple[Segment, FileBlock]]:
    segment = Segment(number=0, first_row=0)
    segment_size = 0
    for file_block in blocks:
        multiple = min(_MAX_SIZE_MULTIPLE, 1 + segment.number // _SEGMENTS_PER_SIZE)
        if segment_size >= base_size * multiple:
            segment = Segment(segment.number + 1, file_block.first_row)
            segment_size = 0
        if file_block.block:
            segment.end_row = file_block.first_row + file_block.block.rows
            segment_size += file_block.block.size
        yield segment, file_block
    segment.is_last = True


def segment_bytes(unit: Unit, corpus: CorpusConfig) -> int | None:
    """Return the base size of the unit's segments in decompressed bytes, or None if it is not cut into segments."""
    if len(unit.shards) != 1 or not corpus.split_mb:
        return None
    (shard,) = unit.shards
    # Archives and tables are never cut this way.
    is_streamed = shard.format in FORMATS and not FORMATS[shard.format].seeks
    size = max(1, int(corpus.split_mb * unit.scale * 1e6))
    return size if is_streamed and shard.compression and shard.size >= size else None


def cover_whole_file(segments: list[Segment]) -> bool:
    """Return whether these segments, in order, cover their file from start to end without a gap or an overlap."""
    next_row = 0
    for number, segment in enumerate(segments):
        if segment.number != number or segment.first_row != next_row:
            return False
        next_row = segment.end_row
    return bool(segments) and segments[-1].is_last
