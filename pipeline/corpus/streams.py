"""Open a shard as a stream of bytes: local or remote, unpacked, and in UTF-8."""

import bz2
import codecs
import io
import lzma
from collections.abc import Callable, Iterator
from typing import IO, Any

from backports import zstd
from isal import igzip

from pipeline.corpus.shard import Shard
from pipeline.remote import RemoteFile, is_url

BLOCK_BYTES = 1 << 20
_MAGIC = {b"\x1f\x8b": "gzip (.gz)", b"\x28\xb5\x2f\xfd": "zstd (.zst)", b"\xfd7zXZ": "xz (.xz)", b"PK\x03\x04": "zip"}


class UnreadableError(Exception):
    """A file cannot be read any further. The message says why."""


class NotTextError(UnreadableError):
    """A file does not start as text in the expected encoding does."""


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
    source = iter(lambda: stream.read(BLOCK_BYTES), b"")
    if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
        text = codecs.iterdecode(source, encoding, "surrogateescape")
        source = (piece.encode("utf-8", "surrogatepass") for piece in text)
    head = next(source, b"")
    _refuse_foreign(head)
    yield head.removeprefix(codecs.BOM_UTF8)
    yield from source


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
        self._source, self._block = source, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._block:
            self._block = memoryview(next(filter(None, self._source), b""))
        count = min(len(buffer), len(self._block))
        buffer[:count], self._block = self._block[:count], self._block[count:]
        return count
