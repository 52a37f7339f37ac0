"""Read a unit's shards, whatever their formats, as batches of documents."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import IO

from pipeline.corpus.archives import data_members, is_archive
from pipeline.corpus.batch import Batch, BatchBuilder
from pipeline.corpus.fields import Fields
from pipeline.corpus.formats import FORMATS
from pipeline.corpus.jsonl import read_json_lines
from pipeline.corpus.names import UNKNOWN_FORMAT, describe, is_markdown
from pipeline.corpus.records import Block, in_blocks
from pipeline.corpus.shard import Shard
from pipeline.corpus.spans import Span, find_spans
from pipeline.corpus.streams import BLOCK_BYTES, explained, open_raw, seekable, unpacked
from pipeline.corpus.tables import read_row_groups
from pipeline.corpus.units import Unit
from pipeline.progress import log
from pipeline.remote import is_http


@dataclass(frozen=True)
class FileBlock:
    """A block of a file's records, with the number of the first. One without a block announces the file."""

    file: Shard
    first_row: int = 0
    block: Block | None = None


def read_unit(unit: Unit, span: Span | None, fields: Fields, on_read: Callable[[int], None]) -> Iterator[FileBlock]:
    """`on_read` is told of the bytes that are read, as they are stored."""
    for shard in unit.shards:
        if is_archive(shard):
            yield from _read_archive(shard, fields, on_read)
            continue
        yield FileBlock(shard)
        if span is not None and span.start == span.end:
            continue
        row, reported, share = span.rows_before if span else 0, 0, shard.size // unit.pieces
        start = span.start if span and shard.format != "parquet" else 0
        with explained(shard), open_raw(shard, sequential=not FORMATS[shard.format].seeks) as file:
            for block in _read_file(file, shard, fields) if span is None else _read_span(file, shard, span, fields):
                yield FileBlock(shard, row, block)
                position = min(max(0, file.tell() - start), share)
                on_read(position - reported)
                row, reported = row + block.rows, position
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
            batch, builder = builder.build(), BatchBuilder(fields)
            yield batch
    yield builder.build()


def spans_of(unit: Unit, fields: Fields) -> list[Span | None]:
    """The spans of all the pieces of the file that this unit is a piece of."""
    shard = unit.shards[0]
    with explained(shard), open_raw(shard, sequential=not FORMATS[shard.format].seeks) as file:
        return find_spans(file, shard, unit.pieces, fields.corpus)


def _read_span(file: IO[bytes], shard: Shard, span: Span, fields: Fields) -> Iterator[Block]:
    if shard.format == "parquet":
        return read_row_groups(file, fields, range(span.start, span.end), span.rows_before)
    file.seek(span.start)
    source = iter(lambda: file.read(min(BLOCK_BYTES, span.end - file.tell())), b"")
    return read_json_lines(source, fields, span.lines_before)


def _read_file(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    if shard.size == 0 and (shard.is_member or not is_http(shard.location)):  # a web server need not say the size
        yield from in_blocks([(1, {fields.plain_path: ""})] if shard.format == "text" else [], fields)
        return
    format, stream = FORMATS[shard.format], unpacked(file, shard)
    with seekable(stream, shard) if format.seeks else nullcontext(stream) as readable:
        yield from format.read(readable, shard, fields)


def _read_archive(archive: Shard, fields: Fields, on_read: Callable[[int], None]) -> Iterator[FileBlock]:
    """Markdown is data only where nothing else is, which shows at the archive's end. Then it is read once more."""
    passed_over, reported, has_data = dict[str, list[str]](), 0, False
    for markdown in (False, True):
        if markdown and (has_data or not any(map(is_markdown, passed_over.get(UNKNOWN_FORMAT, ())))):
            break
        passed_over.clear()
        with explained(archive), open_raw(archive, sequential=archive.format == "tar") as raw:
            for member, file in data_members(raw, archive, fields.corpus, passed_over, markdown=markdown):
                has_data, row = True, 0
                yield FileBlock(member)
                with explained(member):
                    for block in _read_file(file, member, fields):
                        yield FileBlock(member, row, block)
                        position = min(max(reported, raw.tell()), archive.size)
                        on_read(position - reported)
                        row, reported = row + block.rows, position
    on_read(archive.size - reported)
    if UNKNOWN_FORMAT in passed_over or not has_data:
        log.warning("in %s, passed over: %s", archive.source, describe(passed_over) or "nothing, since it is empty")
