"""Read a unit's shards, whatever their formats, as batches of documents."""

import lzma
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import pyarrow as pa
from backports import zstd
from isal import isal_zlib

from pipeline.config import CorpusConfig
from pipeline.corpus.delimited import read_delimited
from pipeline.corpus.jsonl import read_json, read_lines
from pipeline.corpus.plain import read_plain
from pipeline.corpus.records import Document, Record, Reject, Sorter
from pipeline.corpus.shard import Shard
from pipeline.corpus.spans import Span, find_spans
from pipeline.corpus.streams import BLOCK_BYTES, UnreadableError, blocks, open_raw, unpacked
from pipeline.corpus.tables import read_arrow, read_parquet
from pipeline.corpus.units import Unit
from pipeline.errors import CorpusError
from pipeline.remote import is_http

BATCH_BYTES = 2 << 20
_COST_OF_A_RECORD = 128
_CORRUPT: tuple[Any, ...] = (
    OSError,
    EOFError,
    UnicodeError,
    lzma.LZMAError,
    zstd.ZstdError,
    isal_zlib.error,
    pa.ArrowException,
)


@dataclass
class Batch:
    """`empty` has the source of each empty text. `consumed` is the bytes of input, as stored, behind it."""

    documents: list[Document] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    consumed: int = 0
    text_bytes: int = 0


def read_unit(unit: Unit, span: Span | None, corpus: CorpusConfig) -> Iterator[Batch]:
    sorter, batch, size = Sorter(corpus), Batch(), 0
    if span is not None and span.start == span.end:
        return
    for shard in unit.shards:
        source, reported = shard.source, 0
        with _opened(shard) as file:
            start = span.start if span and shard.format != "parquet" else 0
            for row, (line, record) in enumerate(_records(file, shard, span, corpus), span.rows_before if span else 0):
                result = sorter.sort(record, source, row)
                if isinstance(result, Document):
                    batch.documents.append(result)
                    batch.text_bytes += result.size
                    size += len(result.id or "") + (sum(map(len, filter(None, result.kept))) if result.kept else 0)
                elif result is None:
                    batch.empty.append(source)
                else:
                    batch.rejects.append(Reject(source, line, result.reason))
                size += _COST_OF_A_RECORD
                if size + batch.text_bytes >= BATCH_BYTES:
                    step = min(max(0, file.tell() - start), shard.size // unit.pieces) - reported
                    batch.consumed, reported = batch.consumed + step, reported + step
                    yield batch
                    batch, size = Batch(), 0
        batch.consumed += shard.size // unit.pieces - reported
    yield batch


def spans_of(unit: Unit, corpus: CorpusConfig) -> list[Span | None]:
    """The spans of all the pieces of the file that this unit is a piece of."""
    with _opened(unit.shards[0]) as file:
        return find_spans(file, unit.shards[0], unit.pieces, corpus)


@contextmanager
def _opened(shard: Shard) -> Iterator[IO[bytes]]:
    # The whole path, since a bare name would leave out its namesakes in every folder.
    remedy = f"Mend or replace it, or go on without it: corpus.exclude={shlex.quote(shard.location)}"
    try:
        with open_raw(shard) as file:
            yield file
    except UnreadableError as error:
        raise CorpusError(f"Cannot read {shard.source}: {error}.", remedy) from None
    except _CORRUPT as error:
        form = " ".join(filter(None, (shard.compression, shard.format)))
        reason = " ".join(str(error).split())[:200]
        raise CorpusError(f"{shard.source} is truncated, corrupt or not {form}: {reason}", remedy) from None


def _records(file: IO[bytes], shard: Shard, span: Span | None, corpus: CorpusConfig) -> Iterator[Record]:
    if shard.size == 0 and not is_http(shard.location):  # a web server need not say the size
        return iter([(1, {corpus.text_field: ""})] if shard.format == "text" else [])
    if span is not None and shard.format == "parquet":
        return read_parquet(file, corpus, range(span.start, span.end), span.rows_before)
    if span is not None:
        file.seek(span.start)
        return read_lines(
            iter(lambda: file.read(min(BLOCK_BYTES, span.end - file.tell())), b""), corpus, span.lines_before
        )
    stream = unpacked(file, shard)
    if shard.format in ("parquet", "arrow"):
        return _table(stream, shard, corpus)
    source = blocks(stream, corpus.encoding)
    if shard.format == "text":
        return read_plain(source, corpus)
    if shard.format in ("csv", "tsv"):
        return read_delimited(source, shard, corpus)
    return read_json(source, shard.format, corpus)


def _table(stream: IO[bytes], shard: Shard, corpus: CorpusConfig) -> Iterator[Record]:
    with ExitStack() as stack:
        if shard.compression:  # a table is not read from start to end
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        yield from read_parquet(stream, corpus) if shard.format == "parquet" else read_arrow(stream, corpus)
