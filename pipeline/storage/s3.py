"""Storage in an S3 bucket."""

import io
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from pipeline.errors import BusyError, StorageError
from pipeline.progress import log
from pipeline.remote import RemoteFile, filesystem, retry
from pipeline.storage.ranges import ByteRange, read_joined
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import PRIVATE, Entry, Scratch, Storage, is_running, stage, stream
from pipeline.version import FORMAT_VERSION

T = TypeVar("T")
_REQUESTS_AT_ONCE = 32
_KEYS_A_REQUEST = 1000
_UPLOAD_CHUNK_BYTES = 16 << 20
_MOST_PIECES = 10_000
_LARGEST_PLAIN_COPY = 5 * 10**9
# S3's 409, ConditionalRequestConflict, is not among these: it asks for another try.
_LOST_RACE = ("PreconditionFailed", "NoSuchKey")
PATH = f"{PRIVATE}/lease.json"
RENEW_SECONDS = 20
EXPIRE_SECONDS = 120


class S3Storage:
    folder = None

    def __init__(self, root: str) -> None:
        self.root = root.rstrip("/")
        self._prefix = filesystem(self.root)[1]
        self._scratch = Scratch(Path(tempfile.gettempdir()))

    def _request(self, path: str, action: Callable[[Any, str], T]) -> T:
        key = f"{self._prefix}/{path}".rstrip("/")
        return retry(f"{self.root}/{path}", lambda: action(filesystem(self.root)[0], key))

    def _or_else(self, path: str, action: Callable[[Any, str], T], absent: T) -> T:
        try:
            return self._request(path, action)
        except FileNotFoundError:
            return absent

    def _write(self, path: str, action: Callable[[Any, str], T]) -> T:
        try:
            return self._request(path, action)
        except FileNotFoundError as error:
            raise StorageError(f"Cannot write to {self.root}: {error}.", "Check that the bucket exists.") from None

    def read(self, path: str) -> bytes | None:
        return self._or_else(path, lambda fs, key: bytes(fs.cat_file(key)), None)

    def read_many(self, paths: Iterable[str]) -> Iterator[bytes | None]:
        return _in_threads(self.read, paths)

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        def read(wanted: ByteRange) -> bytes:
            path, start, end = wanted
            return self._or_else(path, lambda fs, key: bytes(fs.cat_file(key, start=start, end=end)), b"")

        return read_joined(ranges, partial(_in_threads, read))

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        # The ETag is taken first: if the object changes in between, a swap fails, which is safe.
        version = self._or_else(path, lambda fs, key: str(fs.info(key).get("ETag", "")), "")
        data = self.read(path) if version else None
        return None if data is None else (data, version)

    def open(self, path: str) -> IO[bytes]:
        return io.BufferedReader(RemoteFile(f"{self.root}/{path}"))

    @contextmanager
    def local(self, path: str) -> Iterator[Path]:
        copy = stage(self, stream(self, path))
        try:
            yield copy
        finally:
            copy.unlink(missing_ok=True)

    def children(self, folder: str = "") -> list[str]:
        def names(fs: Any, key: str) -> list[str]:
            return sorted(filter(None, (name[len(key) :].strip("/") for name in fs.ls(key, detail=False))))

        return self._or_else(folder, names, [])

    def files(self, folder: str = "") -> dict[str, Entry]:
        found: dict[str, Any] = self._or_else(folder, lambda fs, key: fs.find(key, detail=True), {})
        return {
            key[len(self._prefix) + 1 :]: Entry(info["size"], info["LastModified"].timestamp())
            for key, info in found.items()
            if not key.endswith("/")
        }

    def scratch(self) -> Path:
        descriptor, name = tempfile.mkstemp(prefix=self._scratch.prefix(), dir=self._scratch.folder)
        os.close(descriptor)
        return Path(name)

    def put(self, local: Path, path: str) -> None:
        piece = _piece_bytes(local.stat().st_size)
        self._write(path, lambda fs, key: fs.put_file(str(local), key, chunksize=piece, max_concurrency=2))
        local.unlink()

    def put_stream(self, blocks: Iterable[bytes], path: str, size: int) -> None:
        """Not with `fs.open`, which publishes the partial object if an exception ends the write."""
        with self._upload(path) as (call, tags):
            for number, piece in enumerate(_in_pieces(blocks, _piece_bytes(size)), 1):
                tags.append(call("upload_part", PartNumber=number, Body=piece)["ETag"])

    @contextmanager
    def _upload(self, path: str) -> Iterator[tuple[Callable[..., Any], list[str]]]:
        """A way to make requests of a new upload, and the list for its pieces' ETags."""
        start = partial(self._call, path, Key=f"{self._prefix}/{path}".partition("/")[2])
        call = partial(start, UploadId=start("create_multipart_upload")["UploadId"])
        tags: list[str] = []
        try:
            yield call, tags
            pieces = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
            call("complete_multipart_upload", MultipartUpload={"Parts": pieces})
        except Exception:
            call("abort_multipart_upload")
            raise

    def _call(self, path: str, operation: str, **arguments: object) -> Any:
        return self._write(path, lambda fs, key: fs.call_s3(operation, Bucket=key.partition("/")[0], **arguments))

    def copy(self, source: str, path: str) -> None:
        """s3fs would copy a large object in pieces of 50 MB, one at a time, and fail above 524 GB."""
        size = self._write(source, lambda fs, key: int(fs.info(key)["size"]))
        if size <= _LARGEST_PLAIN_COPY:
            self._write(path, lambda fs, key: fs.cp_file(f"{self._prefix}/{source}", key))
            return
        step = _piece_bytes(size)
        with self._upload(path) as (call, tags):

            def copy_piece(start: int) -> str:
                origin = {
                    "CopySource": f"{self._prefix}/{source}",
                    "CopySourceRange": f"bytes={start}-{min(size, start + step) - 1}",
                }
                return str(call("upload_part_copy", PartNumber=start // step + 1, **origin)["CopyPartResult"]["ETag"])

            tags += _in_threads(copy_piece, range(0, size, step))

    def copy_many(self, sources: dict[str, str]) -> None:
        list(_in_threads(lambda path: self.copy(sources[path], path), sources))

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        def attempt(fs: Any, key: str) -> bool:
            try:
                fs.pipe_file(key, data, **({"IfMatch": version} if version else {"mode": "create"}))
            except OSError as error:
                code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                if code not in _LOST_RACE and not isinstance(error, FileExistsError):
                    raise
                return False
            return True

        # A retry loses the race against its own first attempt, if only the answer to that was lost.
        return self._write(path, attempt) or self.read(path) == data

    def replace_together(self, sources: dict[str, str], obsolete: Collection[str]) -> bool:
        return False

    def delete(self, paths: Iterable[str]) -> None:
        keys = ({"Key": f"{self._prefix}/{path}".partition("/")[2]} for path in paths)
        list(_in_threads(self._delete_keys, iter(lambda: list(islice(keys, _KEYS_A_REQUEST)), [])))

    def _delete_keys(self, keys: list[dict[str, str]]) -> None:
        def attempt(fs: Any, key: str) -> None:
            bucket = key.partition("/")[0]
            if len(keys) == 1:
                fs.call_s3("delete_object", Bucket=bucket, **keys[0])
            elif errors := fs.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": keys}).get("Errors"):
                raise OSError(f"{errors[0].get('Key')} was not deleted: {errors[0].get('Message')}")

        self._or_else("", attempt, None)

    def remove_folder(self, folder: str) -> None:
        """A bucket has no folders."""

    def abort_uploads(self) -> None:
        """S3 charges for their pieces, and no listing of objects shows them.

        If one belongs to a task that is still running, that task starts its upload again.
        """
        prefix = f"{self._prefix}/".partition("/")[2]
        try:
            while uploads := self._call("", "list_multipart_uploads", Prefix=prefix).get("Uploads"):
                for upload in uploads:
                    self._call("", "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
        except StorageError as error:  # these requests need permissions of their own
            log.warning("unfinished uploads were not removed: %s", error.message)

    def working(self) -> AbstractContextManager[None]:
        return self._scratch.swept()

    def exclusive(self) -> AbstractContextManager[None]:
        return lease(self)


def _piece_bytes(size: int) -> int:
    return max(_UPLOAD_CHUNK_BYTES, -(-size // _MOST_PIECES))


def _in_pieces(blocks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """All but the last have one size, as Cloudflare R2 demands."""
    held = bytearray()
    for block in blocks:
        held += block
        while len(held) > size:
            yield bytes(held[:size])
            del held[:size]
    yield bytes(held)


def _in_threads(action: Callable[[Any], T], paths: Iterable[object]) -> Iterator[T]:
    """In order, and only a few hundred ahead of the reader."""
    rest = iter(paths)
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        while chunk := list(islice(rest, 8 * _REQUESTS_AT_ONCE)):
            yield from threads.map(action, chunk)


class _Lease(msgspec.Struct):
    holder: str
    host: str
    pid: int
    renewed: float
    format_version: int = FORMAT_VERSION

    def is_live(self) -> bool:
        is_fresh = abs(time.time() - self.renewed) <= EXPIRE_SECONDS
        return is_fresh and (self.host != socket.gethostname() or is_running(self.pid))


@contextmanager
def lease(storage: Storage) -> Iterator[None]:
    """A lock for object stores, which have none: an object that its holder keeps renewing.

    It only spares work. Two holders can overlap (after a long pause, say), and then the conditional
    commit still lets just one of them publish.
    """
    holder = uuid.uuid4().hex

    def present() -> tuple[_Lease | None, str | None]:
        stored = storage.read_versioned(PATH)
        return (decode_or_none(stored[0], _Lease), stored[1]) if stored else (None, None)

    def write(version: str | None) -> bool:
        mine = _Lease(holder, socket.gethostname(), os.getpid(), time.time())
        return storage.swap(PATH, msgspec.json.encode(mine), version)

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(StorageError):
                current, version = present()
                if current and current.holder == holder:
                    write(version)

    other, version = present()
    if (other and other.is_live()) or not write(version):
        raise BusyError(
            f"{storage.root} is in use by {f'process {other.pid} on {other.host}' if other else 'another run'}.",
            f"Run again when that run has ended. If it was killed, its lease lapses within {EXPIRE_SECONDS} s.",
        )
    done = threading.Event()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with suppress(StorageError):
            current, _ = present()
            if current and current.holder == holder:
                storage.delete([PATH])
