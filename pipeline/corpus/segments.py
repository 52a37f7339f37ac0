"""Cut a large compressed file into segments while it is read.

Such a file can only be read from its start, and unpacking is much quicker than tokenizing. So
several workers each unpack all of it, and tokenize only every Nth segment. Nothing is unpacked to
disk, and a run that was killed passes over the segments that it has.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec

from pipeline.config import CorpusConfig
from pipeline.corpus.formats import FORMATS
from pipeline.corpus.reader import FileBlock
from pipeline.corpus.units import Unit

# Segments grow, so that a very large file does not give more parts than a process can map.
_OF_EACH_SIZE = 8
_LARGEST_MULTIPLE = 10


class Segment(msgspec.Struct, forbid_unknown_fields=True):
    """The records from `first_row` to before `end_row`. The last two fields hold once all its blocks are read."""

    number: int
    first_row: int
    end_row: int = 0
    is_last: bool = False


def segment_bytes(unit: Unit, corpus: CorpusConfig) -> int | None:
    """The size of the unit's first segments, unpacked, if it is cut into segments."""
    shard, size = unit.shards[0], max(1, int(corpus.split_mb * 1e6))
    is_stream = (
        len(unit.shards) == 1 and shard.compression and shard.format in FORMATS and not FORMATS[shard.format].seeks
    )
    return size if is_stream and corpus.split_mb and shard.size >= size else None


def in_segments(blocks: Iterable[FileBlock], size: int) -> Iterator[tuple[Segment, Iterator[FileBlock]]]:
    def numbered() -> Iterator[tuple[Segment, FileBlock]]:
        segment, filled = Segment(0, 0), 0
        for item in blocks:
            if filled >= size * min(_LARGEST_MULTIPLE, 1 + segment.number // _OF_EACH_SIZE):
                segment, filled = Segment(segment.number + 1, item.first_row), 0
            if item.block:
                segment.end_row = item.first_row + item.block.rows
                filled += item.block.size
            yield segment, item
        segment.is_last = True

    for segment, items in groupby(numbered(), lambda item: item[0]):
        yield segment, (item for _, item in items)


def are_whole(segments: list[Segment]) -> bool:
    """Whether they follow each other without a gap or an overlap, from the file's start to its end."""
    places = [(segment.number, segment.first_row) for segment in segments]
    return (
        bool(segments) and segments[-1].is_last and places == list(enumerate([0, *(s.end_row for s in segments[:-1])]))
    )
