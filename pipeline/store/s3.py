"""Storage in an S3 bucket. Objects are uploaded whole from local files, and never streamed out:
s3fs would publish a partial object if an exception ended a streamed write."""

import io
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from pipeline.errors import StorageError
from pipeline.remote import RemoteFile, filesystem, retry
from pipeline.store.lease import lease
from pipeline.store.storage import Entry

T = TypeVar("T")
_REQUESTS_AT_ONCE = 32
_UPLOAD_CHUNK_BYTES = 16 << 20
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class S3Storage:
    def __init__(self, root: str) -> None:
        self.root = root.rstrip("/")
        self._prefix = filesystem(self.root)[1]
        self._scratch = Path(tempfile.gettempdir())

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

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        # The ETag is taken first: if the object changes in between, a swap fails, which is safe.
        version = self._or_else(path, lambda fs, key: str(fs.info(key).get("ETag", "")), "")
        data = self.read(path) if version else None
        return None if data is None else (data, version)

    def open(self, path: str) -> IO[bytes]:
        return io.BufferedReader(RemoteFile(f"{self.root}/{path}"))

    def children(self, folder: str = "") -> list[str]:
        def names(fs: Any, key: str) -> list[str]:
            return sorted(filter(None, (name[len(key) :].strip("/") for name in fs.ls(key, detail=False))))

        return self._or_else(folder, names, [])

    def files(self, folder: str) -> dict[str, Entry]:
        found: dict[str, Any] = self._or_else(folder, lambda fs, key: fs.find(key, detail=True), {})
        return {
            key[len(self._prefix) + 1 :]: Entry(info["size"], info["LastModified"].timestamp())
            for key, info in found.items()
        }

    def scratch(self) -> Path:
        self._scratch.mkdir(exist_ok=True)
        return self._scratch / f"tokenmill-{uuid.uuid4().hex}"

    def put(self, local: Path, path: str) -> None:
        self._write(
            path, lambda fs, key: fs.put_file(str(local), key, chunksize=_UPLOAD_CHUNK_BYTES, max_concurrency=2)
        )
        local.unlink()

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

    def delete(self, paths: Iterable[str]) -> None:
        list(_in_threads(lambda path: self._or_else(path, lambda fs, key: fs.rm_file(key), None), paths))

    @contextmanager
    def working(self) -> Iterator[None]:
        outer, self._scratch = self._scratch, Path(tempfile.mkdtemp(prefix="tokenmill-"))
        try:
            yield
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = outer

    def exclusive(self) -> AbstractContextManager[None]:
        return lease(self)


def _in_threads(action: Callable[[str], T], paths: Iterable[str]) -> Iterator[T]:
    """In order, and only a few hundred ahead of the reader."""
    rest = iter(paths)
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        while chunk := list(islice(rest, 8 * _REQUESTS_AT_ONCE)):
            yield from threads.map(action, chunk)
