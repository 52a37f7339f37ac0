"""Open a shard as a stream of bytes.

The layers, from the storage upwards:

1. `open_raw` gives the stored bytes of a local or a remote file.
2. `decompressed` undoes the compression that the file's name states.
3. `text_chunks` gives a text format's reader UTF-8 without a byte-order mark. A reader that must jump around in the
   file (Parquet, Arrow, zip) gets `seekable` instead.

A wrong name or a damaged file must never pass for text or for a shorter file. So each layer checks what it can: that
compressed data is complete, and that text does not start as a binary format does.
"""

import bz2
import codecs
import io
import lzma
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

from isal import igzip

from pipeline.read.read_errors import NotTextError
from pipeline.read.shard import Shard
from pipeline.remote import RemoteFile, is_url
from pipeline.zstd import zstd

# The size of a chunk, and so about that of a block, since most readers make one block of records from each chunk.
# Stored segments end where blocks do, so this number is hashed into their ids.
BLOCK_BYTES = 1 << 20
# A copy that is made for seeking stays in memory up to this size, and moves to TMPDIR beyond it.
_MAX_IN_MEMORY_COPY_BYTES = 64 << 20
# Text never has this many null bytes in a row. A disk sector that was never written does.
_NULL_SECTOR = bytes(512)

_COMPRESSION_SIGNATURES = {
    b"\x1f\x8b": "gzip (.gz)",
    b"\x28\xb5\x2f\xfd": "zstd (.zst)",
    b"\xfd7zXZ": "xz (.xz)",
    b"PK\x03\x04": "zip",
}
# Containers whose first bytes could pass for text.
_CONTAINER_SIGNATURES = {
    "a tar archive": re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL),
    "a WARC or WET file": re.compile(rb"WARC/[01]\.\d+\r\n"),
    "a Parquet file": re.compile(rb"PAR1\x15"),
    "an Arrow file": re.compile(rb"ARROW1\x00"),
    "an SQLite database": re.compile(rb"SQLite format 3\x00"),
    "an ar or cpio archive": re.compile(rb"!<arch>\n|07070[127][0-9A-Fa-f]{70}"),
    "a 7z, RAR, bzip2 or LZ4 file": re.compile(rb"7z\xbc\xaf|Rar!\x1a\x07|BZh\d1AY&SY|\x04\x22\x4d\x18"),
}


def open_raw(shard: Shard, *, sequential: bool) -> IO[bytes]:
    """Open the shard's stored bytes. `sequential` tells a remote file that it will be read from start to end."""
    if is_url(shard.location):
        return io.BufferedReader(RemoteFile(shard.location, shard.size, sequential=sequential))
    return open(shard.location, "rb")


def decompressed(raw: IO[bytes], shard: Shard) -> Any:
    """Return a file object with the shard's decompressed bytes.

    A compressed file may be several streams end to end, as `cat a.gz b.gz` makes. All of them are read, and a truncated
    one raises an error.
    """
    match shard.compression:
        case "gzip":
            return igzip.IGzipFile(fileobj=raw, mode="rb")  # type: ignore[no-untyped-call]
        case "zstd":
            # By default, zstd refuses the large windows that `zstd --long` writes.
            window_limit = zstd.DecompressionParameter.window_log_max
            _, largest_window = window_limit.bounds()
            return zstd.ZstdFile(raw, options={window_limit: largest_window})
        case "bz2":
            return chunks_as_file(_decompress_all_streams(raw, bz2.BZ2Decompressor, padding=b""))
        case "xz":
            return chunks_as_file(_decompress_all_streams(raw, lzma.LZMADecompressor, padding=b"\0"))
    return raw


def _decompress_all_streams(raw: IO[bytes], new_decompressor: Callable[[], Any], padding: bytes) -> Iterator[bytes]:
    """Decompress streams that follow each other, with any number of `padding` bytes between them.

    This replaces `BZ2File` and `LZMAFile`. If the second stream has a damaged start, or padding before it, they take
    that for the end of the file, and drop the rest without an error.
    """
    data = raw.read(BLOCK_BYTES)
    while data:
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not data:
                data = raw.read(BLOCK_BYTES)
                if not data:
                    raise EOFError("it ends in the middle of a stream")
            yield decompressor.decompress(data, BLOCK_BYTES)
            data = b""
        # Find the start of the next stream, if there is one.
        data = decompressor.unused_data.lstrip(padding)
        while not data and (more := raw.read(BLOCK_BYTES)):
            data = more.lstrip(padding)


@contextmanager
def seekable(stream: IO[bytes], shard: Shard) -> Iterator[IO[bytes]]:
    """Give the stream in a form that can seek. A compressed file or an archive's member is copied for that."""
    if not shard.compression and not shard.is_member:
        yield stream
        return
    with tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_COPY_BYTES) as copy:
        shutil.copyfileobj(stream, copy, BLOCK_BYTES)
        copy.seek(0)
        yield copy


def text_chunks(stream: IO[bytes], encoding: str) -> Iterator[bytes]:
    """Yield the stream's text as UTF-8 without a byte-order mark, in at least one chunk, which may be empty.

    Bytes that are invalid in the encoding stay invalid, so that the record that holds them is rejected later.
    """
    first_bytes = stream.read(BLOCK_BYTES)
    _refuse_container(first_bytes)
    chunks: Iterator[bytes] = chain([first_bytes], iter(lambda: stream.read(BLOCK_BYTES), b""))
    if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
        texts = codecs.iterdecode(chunks, encoding, "surrogateescape")
        chunks = (text.encode("utf-8", "surrogatepass") for text in texts)
    head = next(chunks, b"")
    _refuse_compressed(head)
    _refuse_utf16(head)
    for chunk in chain([head.removeprefix(codecs.BOM_UTF8)], chunks):
        # Looking for one byte is much quicker than looking for 512, and nearly always settles it.
        if b"\0" in chunk and _NULL_SECTOR in chunk:
            raise NotTextError("it has a long run of null bytes, as a crashed write leaves, and text does not")
        yield chunk


def _refuse_container(head: bytes) -> None:
    for name, signature in _CONTAINER_SIGNATURES.items():
        if signature.match(head):
            raise NotTextError(f"it is {name}, which its name does not say")


def _refuse_compressed(head: bytes) -> None:
    for signature, name in _COMPRESSION_SIGNATURES.items():
        if head.startswith(signature):
            raise NotTextError(f"it is compressed with {name}, which its name does not say")


def _refuse_utf16(head: bytes) -> None:
    """Recognize UTF-16 by its byte-order mark, or because every second byte is null, as it is for Latin letters."""
    start = head[:16]
    even_bytes_are_null = not any(start[0::2])
    odd_bytes_are_null = not any(start[1::2])
    every_second_byte_is_null = len(start) >= 4 and even_bytes_are_null != odd_bytes_are_null
    if every_second_byte_is_null:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        return
    raise NotTextError(f"it is UTF-16, not UTF-8: set corpus.encoding={encoding}")


def chunks_as_file(chunks: Iterator[bytes]) -> "io.BufferedReader[Any]":
    """Wrap chunks as a readable file, for a library that wants one."""
    return io.BufferedReader(_ChunkStream(chunks))


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        # An empty chunk would look like the end of the file.
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count
