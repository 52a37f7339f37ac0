"""`Storage` in an S3 bucket, through s3fs. The methods are documented in `storage.py`.

An object appears atomically when its upload ends, so a write needs no rename. `swap` is S3's conditional write, with
the ETag as the version. S3 cannot replace several objects in one step, and has no locks: see `lease.py`.

Every request goes through `_request`, which retries it if the network fails. Requests are slow but independent, so
the methods that take many paths send them from several threads.
"""

import io
import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from pipeline.errors import StorageError
from pipeline.progress import log
from pipeline.remote import RemoteFile, filesystem, retry
from pipeline.storage.lease import hold_lease
from pipeline.storage.ranges import ByteRange, read_joined
from pipeline.storage.storage import Entry, Scratch

T = TypeVar("T")
# One request. It is given the s3fs file system, and the object's full path as `bucket/key`.
Request = Callable[[Any, str], T]
_THREADS = 32
_MIN_CHUNK_BYTES = 16 << 20
# These three are limits of S3.
_MAX_KEYS_PER_DELETE = 1000
_MAX_CHUNKS_PER_UPLOAD = 10_000
_MAX_SINGLE_COPY_BYTES = 5 * 10**9
# The error codes that say that another writer came first. ConditionalRequestConflict is not one: it asks for a retry.
_LOST_RACE = ("PreconditionFailed", "NoSuchKey")


class _Upload(NamedTuple):
    """An open multipart upload. `call` sends a request about it, and `etags` collects its chunks' ETags in order."""

    call: Callable[..., Any]
    etags: list[str]


class S3Storage:
    """The files below one `s3://` URL."""

    folder = None

    def __init__(self, root: str) -> None:
        self.root = root.rstrip("/")
        _, self._prefix = filesystem(self.root)  # The URL without its scheme: `bucket/some/folder`.
        self._scratch = Scratch(Path(tempfile.gettempdir()))

    def read(self, path: str) -> bytes | None:
        return self._request_or(path, lambda fs, full_path: bytes(fs.cat_file(full_path)), if_missing=None)

    def read_many(self, paths: Iterable[str]) -> Iterator[bytes | None]:
        return _in_threads(self.read, paths)

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        return read_joined(ranges, partial(_in_threads, self._read_range))

    def _read_range(self, wanted: ByteRange) -> bytes:
        def get(fs: Any, full_path: str) -> bytes:
            return bytes(fs.cat_file(full_path, start=wanted.start, end=wanted.end))

        return self._request_or(wanted.path, get, if_missing=b"")

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        # The ETag is read first. If the object changes before its content is read, a later swap fails, which is safe.
        etag = self._request_or(path, lambda fs, full_path: str(fs.info(full_path).get("ETag", "")), if_missing="")
        data = self.read(path) if etag else None
        if data is None:
            return None
        return data, etag

    def open(self, path: str) -> IO[bytes]:
        return io.BufferedReader(RemoteFile(f"{self.root}/{path}"))

    @contextmanager
    def local(self, path: str) -> Iterator[Path]:
        copy = self.scratch()
        try:
            # This is one request. Reading through `open` would first ask for the size, and then for each block.
            self._request(path, lambda fs, full_path: fs.get_file(full_path, str(copy)))
            yield copy
        finally:
            copy.unlink(missing_ok=True)

    def children(self, folder: str = "") -> list[str]:
        def list_names(fs: Any, full_path: str) -> list[str]:
            names = [child[len(full_path) :].strip("/") for child in fs.ls(full_path, detail=False)]
            return sorted(name for name in names if name)

        return self._request_or(folder, list_names, if_missing=[])

    def files(self, folder: str = "") -> dict[str, Entry]:
        # `fs.find` needs three requests for an empty folder, and a job lists one such folder for each phase.
        prefix = f"{self._prefix}/{folder}".rstrip("/") + "/"
        arguments = {"Bucket": self._bucket, "Prefix": prefix.partition("/")[2]}

        def list_page(fs: Any, full_path: str) -> dict[str, Any]:
            return dict(fs.call_s3("list_objects_v2", **arguments, **fs.req_kw))

        found = {}
        while True:
            page: dict[str, Any] = self._request_or(folder, list_page, if_missing={})
            for info in page.get("Contents", ()):
                if not info["Key"].endswith("/"):  # Some tools mark a folder with an empty object of such a name.
                    path = f"{self._bucket}/{info['Key']}".removeprefix(f"{self._prefix}/")
                    found[path] = Entry(info["Size"], info["LastModified"].timestamp())
            if not page.get("IsTruncated"):
                return found
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def scratch(self) -> Path:
        descriptor, name = tempfile.mkstemp(prefix=self._scratch.prefix(), dir=self._scratch.folder)
        os.close(descriptor)
        return Path(name)

    def put(self, local: Path, path: str) -> None:
        chunk_bytes = _chunk_bytes(local.stat().st_size)

        def upload(fs: Any, full_path: str) -> None:
            fs.put_file(str(local), full_path, chunksize=chunk_bytes, max_concurrency=2)

        self._write_request(path, upload)
        local.unlink()

    def put_stream(self, blocks: Iterable[bytes], path: str, size: int) -> None:
        # `fs.open` is of no use here: it publishes the partial object if an exception ends the write.
        with self._multipart_upload(path) as upload:
            for number, chunk in enumerate(_equal_chunks(blocks, _chunk_bytes(size)), 1):
                answer = upload.call("upload_part", PartNumber=number, Body=chunk)
                upload.etags.append(answer["ETag"])

    def copy(self, source: str, path: str) -> None:
        full_source = f"{self._prefix}/{source}"
        size = self._write_request(source, lambda fs, full_path: int(fs.info(full_path)["size"]))
        if size <= _MAX_SINGLE_COPY_BYTES:
            self._write_request(path, lambda fs, full_path: fs.cp_file(full_source, full_path))
        else:
            self._copy_in_chunks(full_source, path, size)

    def _copy_in_chunks(self, full_source: str, path: str, size: int) -> None:
        """Copy a large object. s3fs would copy it in chunks of 50 MB, one at a time, and fail above 524 GB."""
        chunk_bytes = _chunk_bytes(size)
        with self._multipart_upload(path) as upload:

            def copy_chunk(start: int) -> str:
                last = min(size, start + chunk_bytes) - 1
                answer = upload.call(
                    "upload_part_copy",
                    PartNumber=start // chunk_bytes + 1,
                    CopySource=full_source,
                    CopySourceRange=f"bytes={start}-{last}",
                )
                return str(answer["CopyPartResult"]["ETag"])

            upload.etags.extend(_in_threads(copy_chunk, range(0, size, chunk_bytes)))

    def copy_many(self, sources: dict[str, str]) -> None:
        list(_in_threads(lambda path: self.copy(sources[path], path), sources))

    def swap(self, path: str, data: bytes, version: str | None) -> bool:
        condition = {"IfMatch": version} if version else {"mode": "create"}

        def put_if_unchanged(fs: Any, full_path: str) -> bool:
            try:
                fs.pipe_file(full_path, data, **condition)
            except OSError as error:
                if not _is_lost_race(error):
                    raise
                return False
            return True

        if self._write_request(path, put_if_unchanged):
            return True
        # If the write succeeded and only its answer was lost, the retry has lost the race against ourselves.
        return self.read(path) == data

    def replace_together(self, sources: dict[str, str], obsolete: Collection[str]) -> bool:
        return False

    def delete(self, paths: Iterable[str]) -> None:
        list(_in_threads(self._delete_batch, _batches(paths, _MAX_KEYS_PER_DELETE)))

    def _delete_batch(self, paths: list[str]) -> None:
        objects = [{"Key": self._key(path)} for path in paths]

        def send(fs: Any, full_path: str) -> None:
            if len(objects) == 1:
                fs.call_s3("delete_object", Bucket=self._bucket, **objects[0])
                return
            # This request succeeds even if some of its objects could not be deleted.
            errors = fs.call_s3("delete_objects", Bucket=self._bucket, Delete={"Objects": objects}).get("Errors")
            if errors:
                raise OSError(f"{errors[0].get('Key')} was not deleted: {errors[0].get('Message')}")

        self._request_or("", send, if_missing=None)

    def remove_folder(self, folder: str) -> None:
        """Do nothing, since a bucket has no folders."""

    def abort_uploads(self) -> None:
        """Abort all open multipart uploads. S3 charges for their chunks, and no listing of objects shows them.

        If one belongs to a task that is still running, that task starts its upload again.
        """
        try:
            while uploads := self._call("", "list_multipart_uploads", Prefix=self._key("")).get("Uploads"):
                for upload in uploads:
                    self._call("", "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
        except StorageError as error:  # These requests need permissions that the user may lack.
            log.warning("unfinished uploads were not removed: %s", error.message)

    def working(self) -> AbstractContextManager[None]:
        return self._scratch.swept()

    def exclusive(self) -> AbstractContextManager[None]:
        return hold_lease(self)

    @property
    def _bucket(self) -> str:
        return self._prefix.partition("/")[0]

    def _key(self, path: str) -> str:
        """Return a file's key within the bucket."""
        return f"{self._prefix}/{path}".partition("/")[2]

    def _request(self, path: str, request: Request[T]) -> T:
        """Send a request about `path`, with retries."""
        full_path = f"{self._prefix}/{path}".rstrip("/")

        def attempt() -> T:
            # The file system is not kept in this object, which is pickled and sent to other processes.
            fs, _ = filesystem(self.root)
            return request(fs, full_path)

        return retry(f"{self.root}/{path}", attempt)

    def _request_or(self, path: str, request: Request[T], *, if_missing: T) -> T:
        try:
            return self._request(path, request)
        except FileNotFoundError:
            return if_missing

    def _write_request(self, path: str, request: Request[T]) -> T:
        """Send a request that writes. "Not found" then usually means that the bucket does not exist."""
        try:
            return self._request(path, request)
        except FileNotFoundError as error:
            raise StorageError(f"Cannot write to {self.root}: {error}.", "Check that the bucket exists.") from None

    def _call(self, path: str, operation: str, **arguments: object) -> Any:
        """Call an operation of the S3 API for which s3fs has no suitable method."""
        return self._write_request(path, lambda fs, _: fs.call_s3(operation, Bucket=self._bucket, **arguments))

    @contextmanager
    def _multipart_upload(self, path: str) -> Iterator[_Upload]:
        """Start an upload. It is completed when the block ends, and aborted if the block raises."""
        call_on_object = partial(self._call, path, Key=self._key(path))
        upload_id = call_on_object("create_multipart_upload")["UploadId"]
        upload = _Upload(partial(call_on_object, UploadId=upload_id), [])
        try:
            yield upload
            chunks = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(upload.etags, 1)]
            upload.call("complete_multipart_upload", MultipartUpload={"Parts": chunks})
        except Exception:
            upload.call("abort_multipart_upload")
            raise


def _is_lost_race(error: OSError) -> bool:
    """Return whether a conditional write failed on its condition. s3fs keeps botocore's error as the cause."""
    response = getattr(error.__cause__, "response", {})
    return isinstance(error, FileExistsError) or response.get("Error", {}).get("Code") in _LOST_RACE


def _chunk_bytes(object_bytes: int) -> int:
    """Return a chunk size with which an object of this size needs no more chunks than S3 allows."""
    return max(_MIN_CHUNK_BYTES, math.ceil(object_bytes / _MAX_CHUNKS_PER_UPLOAD))


def _equal_chunks(blocks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Cut a stream into chunks that all have one size, except the last. Cloudflare R2 accepts no others."""
    buffer = bytearray()
    for block in blocks:
        buffer += block
        while len(buffer) > size:
            yield bytes(buffer[:size])
            del buffer[:size]
    yield bytes(buffer)


def _in_threads(action: Callable[[Any], T], items: Iterable[object]) -> Iterator[T]:
    """Map `action` over the items in threads. Results come in order, and only a few hundred are held at a time."""
    with ThreadPoolExecutor(_THREADS) as threads:
        for batch in _batches(items, 8 * _THREADS):
            yield from threads.map(action, batch)


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
