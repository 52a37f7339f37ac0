"""Read a unit's shards, whatever their formats, as batches of documents.

Reading has two stages:

    blocks = read_unit(unit, span, fields, on_read)    # open, decompress, and find where the records are
    for batch in in_batches(blocks, fields):           # parse the records, and gather them
        ...

They are separate because parsing is the costly one. A worker that shares a compressed file with others drops the blocks
of their segments between the two stages (see `segments.py`). Both stages are lazy, so memory does not grow with a file.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import IO

from pipeline.config import CorpusConfig
from pipeline.errors import CorpusError, some
from pipeline.progress import log
from pipeline.read.batch import Batch, BatchBuilder
from pipeline.read.fields import Fields
from pipeline.read.formats import FORMATS
from pipeline.read.formats.jsonl import read_json_lines
from pipeline.read.formats.tables import read_row_groups
from pipeline.read.listing.archives import data_members, is_archive, open_archive
from pipeline.read.listing.names import UNKNOWN_FORMAT, PassedOver, describe, is_markdown
from pipeline.read.read_errors import explain_read_errors
from pipeline.read.records import Block, FileBlock, Record, in_blocks
from pipeline.read.shard import Shard
from pipeline.read.spans import FileRange, find_spans
from pipeline.read.streams import BLOCK_BYTES, decompressed, open_raw, seekable
from pipeline.read.units import Unit
from pipeline.remote import is_http


def read_unit(
    unit: Unit, span: FileRange | None, fields: Fields, on_read: Callable[[int], None]
) -> Iterator[FileBlock]:
    """Yield the blocks of a unit's shards, in order. If the unit is a piece of a file, `span` says which.

    `on_read` is called with each further count of stored (still compressed) bytes, for a progress bar.
    """
    for shard in unit.shards:
        if is_archive(shard):
            yield from _read_archive(shard, fields, on_read)
        else:
            yield from _read_shard(shard, span, shard.size // unit.pieces, fields, on_read)


def in_batches(blocks: Iterable[FileBlock], fields: Fields) -> Iterator[Batch]:
    """Parse blocks, and gather them into batches. There is always a last batch, which may be empty."""
    builder = BatchBuilder(fields)
    for file_block in blocks:
        builder.start(file_block.file.source)
        if file_block.block is None:
            continue
        with explain_read_errors(file_block.file):
            builder.add(file_block.block.parse(), file_block.first_row)
        if builder.is_full:
            # Free the raw block and the builder's columns before the batch is encoded. One record can be huge.
            del file_block
            batch = builder.build()
            builder = BatchBuilder(fields)
            yield batch
    yield builder.build()


def open_files(shard: Shard, corpus: CorpusConfig) -> Iterator[tuple[Shard, IO[bytes]]]:
    """Yield a shard with its decompressed bytes or, of an archive, each member that is data.

    This is for a file that does not hold documents, such as a list of domains. Read it within `explain_read_errors`.
    """
    with explain_read_errors(shard), open_archive(shard) if is_archive(shard) else _open_shard(shard) as raw:
        files = data_members(raw, shard, corpus, {}, markdown_is_data=False) if is_archive(shard) else [(shard, raw)]
        for file, stored_bytes in files:
            yield file, decompressed(stored_bytes, file)


def spans_of(unit: Unit, fields: Fields) -> list[FileRange | None]:
    """Return the spans of all pieces of the file that this unit is a piece of."""
    shard = unit.shards[0]
    with explain_read_errors(shard), _open_shard(shard) as file:
        return find_spans(file, shard, unit.pieces, fields.corpus)


def _open_shard(shard: Shard) -> IO[bytes]:
    return open_raw(shard, sequential=not FORMATS[shard.format].seeks)


def _read_shard(
    shard: Shard, span: FileRange | None, expected_bytes: int, fields: Fields, on_read: Callable[[int], None]
) -> Iterator[FileBlock]:
    """Yield the blocks of a file or of one span of it. The counts given to `on_read` add up to `expected_bytes`."""
    yield FileBlock(shard)
    if span is not None and span.start == span.end:
        return
    row = span.rows_before if span else 0
    # The span of a Parquet file counts row groups, and says nothing about bytes.
    first_byte = span.start if span and shard.format != "parquet" else 0
    reported_bytes = 0
    with explain_read_errors(shard), _open_shard(shard) as file:
        blocks = _read_file(file, shard, fields) if span is None else _read_span(file, shard, span, fields)
        for block in blocks:
            yield FileBlock(shard, row, block)
            row += block.rows
            read_bytes = min(max(0, file.tell() - first_byte), expected_bytes)
            on_read(read_bytes - reported_bytes)
            reported_bytes = read_bytes
    on_read(expected_bytes - reported_bytes)


def _read_span(file: IO[bytes], shard: Shard, span: FileRange, fields: Fields) -> Iterator[Block]:
    if shard.format == "parquet":
        return read_row_groups(file, fields, range(span.start, span.end), span.rows_before)
    file.seek(span.start)
    chunks = iter(lambda: file.read(min(BLOCK_BYTES, span.end - file.tell())), b"")
    return read_json_lines(chunks, fields, span.lines_before)


def _read_file(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    """Decompress a whole file or an archive's member, and hand it to the reader of its format."""
    # A web server need not state a file's size, which is then listed as 0.
    size_is_known = shard.is_member or not is_http(shard.location)
    if shard.size == 0 and size_is_known:
        if shard.format == "text":  # An empty text file is one empty text. In other formats it has no records.
            empty_text: Record = (1, {fields.plain_path: ""})
            yield from in_blocks([empty_text], fields)
        return
    format = FORMATS[shard.format]
    stream = decompressed(file, shard)
    with seekable(stream, shard) if format.seeks else nullcontext(stream) as readable:
        yield from format.read(readable, shard, fields)


def _read_archive(archive: Shard, fields: Fields, on_read: Callable[[int], None]) -> Iterator[FileBlock]:
    """Yield the blocks of each member that is data, as if it were a file named `ARCHIVE/MEMBER`.

    Markdown files are data only in an archive that has no other data, and that is known only at its end. Such an
    archive is read a second time, with Markdown taken as text.
    """
    passed_over: PassedOver = {}
    reported_bytes = 0
    has_data = False
    for markdown_is_data in (False, True):
        passed_over.clear()
        with explain_read_errors(archive), open_archive(archive) as raw:
            members = data_members(raw, archive, fields.corpus, passed_over, markdown_is_data=markdown_is_data)
            for member, file in members:
                has_data = True
                for file_block in _read_member(file, member, fields):
                    yield file_block
                    if file_block.block:
                        read_bytes = min(max(reported_bytes, raw.tell()), archive.size)
                        on_read(read_bytes - reported_bytes)
                        reported_bytes = read_bytes
        has_markdown = any(map(is_markdown, passed_over.get(UNKNOWN_FORMAT, ())))
        if has_data or not has_markdown:
            break
    on_read(archive.size - reported_bytes)

    unknown = passed_over.get(UNKNOWN_FORMAT)
    if unknown and fields.entire_record:  # This is a test set, of which nothing may be missed.
        raise CorpusError(f"the format of {some(unknown)} in {archive.source} is unknown.")
    if not has_data and not passed_over:
        log.warning("the archive %s holds no files", archive.source)
    elif unknown or not has_data:
        log.warning("in %s, passed over: %s", archive.source, describe(passed_over))


def _read_member(file: IO[bytes], member: Shard, fields: Fields) -> Iterator[FileBlock]:
    yield FileBlock(member)
    row = 0
    with explain_read_errors(member):
        for block in _read_file(file, member, fields):
            yield FileBlock(member, row, block)
            row += block.rows
