"""Read a unit's shards, whatever their formats, as batches of documents."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import IO

import msgspec

from pipeline.config import CorpusConfig
from pipeline.corpus.batch import Batch, BatchBuilder
from pipeline.corpus.fields import Fields
from pipeline.corpus.formats import FORMATS
from pipeline.corpus.formats.jsonl import read_json_lines
from pipeline.corpus.formats.tables import read_row_groups
from pipeline.corpus.listing.archives import data_members, is_archive
from pipeline.corpus.listing.names import UNKNOWN_FORMAT, describe, is_markdown
from pipeline.corpus.records import Block, in_blocks
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import BLOCK_BYTES, explained, open_raw, seekable, unpacked
from pipeline.corpus.units import FileRange, Unit, find_spans
from pipeline.errors import CorpusError, some
from pipeline.progress import log
from pipeline.remote import is_http

# Segments grow, so that a very large file does not give more parts than a process can map.
_OF_EACH_SIZE = 8
_LARGEST_MULTIPLE = 10


@dataclass(frozen=True)
class FileBlock:
    """A block of a file's records, with the number of the first. One without a block announces the file."""

    file: Shard
    first_row: int = 0
    block: Block | None = None


def read_unit(
    unit: Unit, span: FileRange | None, fields: Fields, on_read: Callable[[int], None]
) -> Iterator[FileBlock]:
    """`on_read` is told of the bytes that are read, as they are stored."""
    for shard in unit.shards:
        if is_archive(shard):
            yield from _read_archive(shard, fields, on_read)
            continue
        yield FileBlock(shard)
        if span is not None and span.start == span.end:
            continue
        row = span.rows_before if span else 0
        reported = 0
        share = shard.size // unit.pieces
        start = span.start if span and shard.format != "parquet" else 0
        with explained(shard), open_raw(shard, sequential=not FORMATS[shard.format].seeks) as file:
            for block in _read_file(file, shard, fields) if span is None else _read_span(file, shard, span, fields):
                yield FileBlock(shard, row, block)
                position = min(max(0, file.tell() - start), share)
                on_read(position - reported)
                row += block.rows
                reported = position
        on_read(share - reported)


def in_batches(blocks: Iterable[FileBlock], fields: Fields) -> Iterator[Batch]:
    builder = BatchBuilder(fields)
    for item in blocks:
        builder.start(item.file.source)
        if item.block is None:
            continue
        with explained(item.file):
            builder.add(item.block.parse(), item.first_row)
        if builder.is_full:
            del item  # a block can be as large as the largest record
            batch = builder.build()
            builder = BatchBuilder(fields)
            yield batch
    yield builder.build()


def spans_of(unit: Unit, fields: Fields) -> list[FileRange | None]:
    """The spans of all the pieces of the file that this unit is a piece of."""
    shard = unit.shards[0]
    with explained(shard), open_raw(shard, sequential=not FORMATS[shard.format].seeks) as file:
        return find_spans(file, shard, unit.pieces, fields.corpus)


def _read_span(file: IO[bytes], shard: Shard, span: FileRange, fields: Fields) -> Iterator[Block]:
    if shard.format == "parquet":
        return read_row_groups(file, fields, range(span.start, span.end), span.rows_before)
    file.seek(span.start)
    source = iter(lambda: file.read(min(BLOCK_BYTES, span.end - file.tell())), b"")
    return read_json_lines(source, fields, span.lines_before)


def _read_file(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    if shard.size == 0 and (shard.is_member or not is_http(shard.location)):  # a web server need not say the size
        yield from in_blocks([(1, {fields.plain_path: ""})] if shard.format == "text" else [], fields)
        return
    format = FORMATS[shard.format]
    stream = unpacked(file, shard)
    with seekable(stream, shard) if format.seeks else nullcontext(stream) as readable:
        yield from format.read(readable, shard, fields)


def _read_archive(archive: Shard, fields: Fields, on_read: Callable[[int], None]) -> Iterator[FileBlock]:
    """Markdown is data only where nothing else is, which shows at the archive's end. Then it is read once more."""
    passed_over: dict[str, list[str]] = {}
    reported = 0
    has_data = False
    for markdown in (False, True):
        if markdown and (has_data or not any(map(is_markdown, passed_over.get(UNKNOWN_FORMAT, ())))):
            break
        passed_over.clear()
        with explained(archive), open_raw(archive, sequential=archive.format == "tar") as raw:
            for member, file in data_members(raw, archive, fields.corpus, passed_over, markdown=markdown):
                has_data = True
                row = 0
                yield FileBlock(member)
                with explained(member):
                    for block in _read_file(file, member, fields):
                        yield FileBlock(member, row, block)
                        position = min(max(reported, raw.tell()), archive.size)
                        on_read(position - reported)
                        row += block.rows
                        reported = position
    on_read(archive.size - reported)
    if fields.whole and UNKNOWN_FORMAT in passed_over:  # a test set, of which nothing may be missed
        raise CorpusError(f"the format of {some(passed_over[UNKNOWN_FORMAT])} in {archive.source} is unknown.")
    if UNKNOWN_FORMAT in passed_over or not has_data:
        log.warning("in %s, passed over: %s", archive.source, describe(passed_over) or "nothing, since it is empty")


class Segment(msgspec.Struct, forbid_unknown_fields=True):
    """The records from `first_row` to before `end_row`. The last two fields hold once all its blocks are read."""

    number: int
    first_row: int
    end_row: int = 0
    is_last: bool = False


def segment_bytes(unit: Unit, corpus: CorpusConfig) -> int | None:
    """The size of the unit's first segments, unpacked, if it is cut into segments."""
    shard = unit.shards[0]
    size = max(1, int(corpus.split_mb * unit.scale * 1e6))
    is_stream = (
        len(unit.shards) == 1 and shard.compression and shard.format in FORMATS and not FORMATS[shard.format].seeks
    )
    return size if is_stream and corpus.split_mb and shard.size >= size else None


def in_segments(blocks: Iterable[FileBlock], size: int) -> Iterator[tuple[Segment, Iterator[FileBlock]]]:
    """Cut a large compressed file into segments while it is read.

    Such a file can only be read from its start, and unpacking is much quicker than tokenizing. So
    several workers each unpack all of it, and tokenize only every Nth segment. Nothing is unpacked to
    disk, and a run that was killed passes over the segments that it has.
    """

    def numbered() -> Iterator[tuple[Segment, FileBlock]]:
        segment = Segment(0, 0)
        filled = 0
        for item in blocks:
            if filled >= size * min(_LARGEST_MULTIPLE, 1 + segment.number // _OF_EACH_SIZE):
                segment = Segment(segment.number + 1, item.first_row)
                filled = 0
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
