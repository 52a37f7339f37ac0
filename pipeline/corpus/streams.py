"""Open a shard as a stream of bytes: local or remote, unpacked, and in UTF-8."""

import bz2
import codecs
import io
import lzma
import re
import shlex
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import pyarrow as pa
from backports import zstd
from isal import igzip, isal_zlib

from pipeline.corpus.shard import Shard
from pipeline.errors import CorpusError
from pipeline.remote import RemoteFile, is_url

BLOCK_BYTES = 1 << 20
_MAGIC = {b"\x1f\x8b": "gzip (.gz)", b"\x28\xb5\x2f\xfd": "zstd (.zst)", b"\xfd7zXZ": "xz (.xz)", b"PK\x03\x04": "zip"}
# Containers whose first bytes could pass for text.
_CONTAINERS = {
    "a tar archive": re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL),
    "a WARC or WET file": re.compile(rb"WARC/[01]\.\d+\r\n"),
    "a Parquet file": re.compile(rb"PAR1\x15"),
    "an Arrow file": re.compile(rb"ARROW1\x00"),
    "an SQLite database": re.compile(rb"SQLite format 3\x00"),
    "an ar or cpio archive": re.compile(rb"!<arch>\n|07070[127][0-9A-Fa-f]{70}"),
    "a 7z, RAR, bzip2 or LZ4 file": re.compile(rb"7z\xbc\xaf|Rar!\x1a\x07|BZh\d1AY&SY|\x04\x22\x4d\x18"),
}
_HOLE = bytes(512)
_SPOOLED_BYTES = 64 << 20
_CORRUPT: tuple[Any, ...] = (
    OSError,
    EOFError,
    UnicodeError,
    lzma.LZMAError,
    zstd.ZstdError,
    isal_zlib.error,
    pa.ArrowException,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


class UnreadableError(Exception):
    """A file cannot be read any further. The message says why."""


class NotTextError(UnreadableError):
    """A file does not start as text in the expected encoding does."""


@contextmanager
def explained(shard: Shard) -> Iterator[None]:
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


@contextmanager
def seekable(stream: IO[bytes], shard: Shard) -> Iterator[IO[bytes]]:
    """A table or a zip is not read from start to end. A packed one is copied: to memory, or if large to TMPDIR."""
    if not shard.compression and not shard.is_member:
        yield stream
        return
    with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as copy:
        shutil.copyfileobj(stream, copy, BLOCK_BYTES)
        copy.seek(0)
        yield copy


def open_raw(shard: Shard, *, sequential: bool) -> IO[bytes]:
    if is_url(shard.location):
        return io.BufferedReader(RemoteFile(shard.location, shard.size, sequential=sequential))
    return open(shard.location, "rb")


def unpacked(raw: IO[bytes], shard: Shard) -> Any:
    """Each of these reads every member or frame, and raises on a truncated one."""
    match shard.compression:
        case "gzip":
            return igzip.IGzipFile(fileobj=raw, mode="rb")  # type: ignore[no-untyped-call]
        case "zstd":
            window = zstd.DecompressionParameter.window_log_max
            return zstd.ZstdFile(raw, options={window: window.bounds()[1]})
        case "bz2":
            return io.BufferedReader(BlockStream(_every_stream(raw, bz2.BZ2Decompressor, padding=b"")))
        case "xz":
            return io.BufferedReader(BlockStream(_every_stream(raw, lzma.LZMADecompressor, padding=b"\0")))
    return raw


def _every_stream(raw: IO[bytes], decompressor: Callable[[], Any], padding: bytes) -> Iterator[bytes]:
    """`BZ2File` and `LZMAFile` take padding, or a later stream with a damaged start, for the end of the file."""
    data = raw.read(BLOCK_BYTES)
    while data:
        stream = decompressor()
        while not stream.eof:
            if stream.needs_input and not (data := data or raw.read(BLOCK_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            yield stream.decompress(data, BLOCK_BYTES)
            data = b""
        data = stream.unused_data.lstrip(padding)
        while not data and (more := raw.read(BLOCK_BYTES)):
            data = more.lstrip(padding)


def blocks(stream: IO[bytes], encoding: str) -> Iterator[bytes]:
    """The text as UTF-8, without a byte-order mark. Invalid bytes stay invalid, to be rejected."""
    first = stream.read(BLOCK_BYTES)
    for name, start in _CONTAINERS.items():
        if start.match(first):
            raise NotTextError(f"it is {name}, which its name does not say")
    source: Iterator[bytes] = chain([first], iter(lambda: stream.read(BLOCK_BYTES), b""))
    if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
        text = codecs.iterdecode(source, encoding, "surrogateescape")
        source = (piece.encode("utf-8", "surrogatepass") for piece in text)
    head = next(source, b"")
    _refuse_foreign(head)
    for block in chain([head.removeprefix(codecs.BOM_UTF8)], source):
        if b"\0" in block and _HOLE in block:  # the first test is much the quicker
            raise NotTextError("it has a long run of null bytes, as a crashed write leaves, and text does not")
        yield block


def _refuse_foreign(head: bytes) -> None:
    for magic, name in _MAGIC.items():
        if head.startswith(magic):
            raise NotTextError(f"it is compressed with {name}, which its name does not say")
    start = head[:16]
    wide = len(start) >= 4 and (any(start[0::2]) != any(start[1::2]))
    if wide or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        order = "" if not wide else "-le" if start[0] else "-be"
        raise NotTextError(f"it is UTF-16, not UTF-8: set corpus.encoding=utf-16{order}")


class BlockStream(io.RawIOBase):
    """Blocks as a file again."""

    def __init__(self, source: Iterator[bytes]) -> None:
        self._source = source
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._block:
            self._block = memoryview(next(filter(None, self._source), b""))
        count = min(len(buffer), len(self._block))
        buffer[:count] = self._block[:count]
        self._block = self._block[count:]
        return count
