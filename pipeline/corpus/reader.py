"""Read a unit's shards, whatever their formats, as batches of documents."""

import lzma
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
from backports import zstd
from isal import isal_zlib

from pipeline.corpus.batch import Batch, BatchBuilder
from pipeline.corpus.fields import Fields
from pipeline.corpus.formats import FORMATS
from pipeline.corpus.jsonl import read_json_lines
from pipeline.corpus.records import Block, in_blocks
from pipeline.corpus.shard import Shard
from pipeline.corpus.spans import Span, find_spans
from pipeline.corpus.streams import BLOCK_BYTES, UnreadableError, open_raw, unpacked
from pipeline.corpus.tables import read_row_groups
from pipeline.corpus.units import Unit
from pipeline.errors import CorpusError
from pipeline.remote import is_http

_CORRUPT: tuple[Any, ...] = (
    OSError,
    EOFError,
    UnicodeError,
    lzma.LZMAError,
    zstd.ZstdError,
    isal_zlib.error,
    pa.ArrowException,
)
_NO_RECORDS = Block(0, 0, list)


@dataclass(frozen=True)
class FileBlock:
    """A block of a file's records, with the number of the first."""

    file: Shard
    first_row: int
    block: Block


def read_unit(unit: Unit, span: Span | None, fields: Fields, on_read: Callable[[int], None]) -> Iterator[FileBlock]:
    """`on_read` is told of the bytes that are read, as they are stored. Each file gives at least one block."""
    for shard in unit.shards:
        yield FileBlock(shard, 0, _NO_RECORDS)
        if span is not None and span.start == span.end:
            continue
        row, reported, share = span.rows_before if span else 0, 0, shard.size // unit.pieces
        start = span.start if span and shard.format != "parquet" else 0
        with _explained(shard), open_raw(shard, sequential=not FORMATS[shard.format].seeks) as file:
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
        with _explained(item.file):
            builder.add(item.block.parse(), item.first_row)
        if builder.is_full:
            del item  # a block can be as large as the largest record
            batch, builder = builder.build(), BatchBuilder(fields)
            yield batch
    yield builder.build()


def spans_of(unit: Unit, fields: Fields) -> list[Span | None]:
    """The spans of all the pieces of the file that this unit is a piece of."""
    shard = unit.shards[0]
    with _explained(shard), open_raw(shard, sequential=not FORMATS[shard.format].seeks) as file:
        return find_spans(file, shard, unit.pieces, fields.corpus)


@contextmanager
def _explained(shard: Shard) -> Iterator[None]:
    try:
        yield
    except (UnreadableError, *_CORRUPT) as error:
        # The whole path, since a bare name would leave out its namesakes in every folder.
        path = shard.source if shard.location.startswith("hf://") else shard.location  # that one holds a commit
        remedy = f"Mend or replace it, or go on without it: corpus.exclude={shlex.quote(path)}"
        if isinstance(error, UnreadableError):
            raise CorpusError(f"Cannot read {shard.source}: {error}.", remedy) from None
        form = " ".join(filter(None, (shard.compression, shard.format)))
        reason = " ".join(str(error).split())[:200]
        raise CorpusError(f"{shard.source} is truncated, corrupt or not {form}: {reason}", remedy) from None


def _read_span(file: IO[bytes], shard: Shard, span: Span, fields: Fields) -> Iterator[Block]:
    if shard.format == "parquet":
        return read_row_groups(file, fields, range(span.start, span.end), span.rows_before)
    file.seek(span.start)
    source = iter(lambda: file.read(min(BLOCK_BYTES, span.end - file.tell())), b"")
    return read_json_lines(source, fields, span.lines_before)


def _read_file(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    if shard.size == 0 and not is_http(shard.location):  # a web server need not say the size
        yield from in_blocks([(1, {fields.paths[0]: ""})] if shard.format == "text" else [])
        return
    format, stream = FORMATS[shard.format], unpacked(file, shard)
    with ExitStack() as stack:
        if format.seeks and shard.compression:
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        yield from format.read(stream, shard, fields)
