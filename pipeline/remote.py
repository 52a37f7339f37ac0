"""Access to fsspec URLs, with bounded retries."""

import io
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from pipeline.errors import ConfigError, StorageError, TokenmillError, redact
from pipeline.progress import log

T = TypeVar("T")
RETRY_PAUSES = (0.5, 2.0, 8.0)
_MOST_WAITS = 3
_LONGEST_WAIT = 600
_BLOCK_BYTES = 8 << 20
# The server answered, so asking again changes nothing.
_ANSWERS = (FileNotFoundError, FileExistsError, TokenmillError)


def is_url(path: str) -> bool:
    return re.match(r"(?!file://)[a-z][a-z0-9+.-]*://", path) is not None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_bucket(url: str) -> bool:
    """A Hub bucket, unlike a repository, has no commits."""
    return url.startswith("hf://buckets/")


def filesystem(url: str) -> tuple[Any, str]:
    """The file system of a URL and the path in it. Listings are not cached: others write too."""
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if is_http(url):
        options["encoded"] = "?" in url  # quoting a signed URL again would break its signature
        if url.partition("?")[0].lower().endswith((".gz", ".gzip", ".tgz")):
            # Some servers label such a file `Content-Encoding: gzip`, and it must be unpacked only once.
            options["client_kwargs"] = {"auto_decompress": False, "headers": {"Accept-Encoding": "identity"}}
    elif url.startswith(("s3://", "s3a://")):
        if redact(url) != url:
            raise ConfigError(
                f"The S3 URL {url} carries credentials or a query.",
                "Remove them. Credentials come from the AWS environment variables, a profile or a role.",
            )
        # Only botocore repeats a single page of a listing. More attempts would multiply with those of s3fs and ours.
        options["config_kwargs"] = {"retries": {"total_max_attempts": 3, "mode": "standard"}}
        options["max_concurrency"] = 1  # or s3fs asks for an object's size before each read
    try:
        # Not `url_to_fs`, which takes `::` in a name for a chain of file systems.
        kind = fsspec.get_filesystem_class(url.partition("://")[0])
        fs = kind(**kind._get_kwargs_from_urls(url) | options)
        path = kind._strip_protocol(url)
    except (ImportError, ValueError) as error:
        remedy = "For S3, run `pip install '.[s3]'` in the checkout. Other schemes need their fsspec package."
        raise ConfigError(f"Cannot open {url}: {error}.", remedy) from None
    return fs, path


def patiently(action: Callable[[], T]) -> T:
    """Wait as long as the Hub's rate limit asks. Its client does so only for downloads and listings."""
    for _ in range(_MOST_WAITS):
        try:
            return action()
        except Exception as error:
            if (seconds := _asked_wait(error)) is None:
                raise
            log.warning("the server limits our requests; waiting %d s, as it asks", seconds)
            time.sleep(seconds)
    return action()


def _asked_wait(error: BaseException | None) -> int | None:
    while error is not None and getattr(getattr(error, "response", None), "status_code", None) != 429:
        error = error.__cause__
    headers = error.response.headers if error else {}  # type: ignore[attr-defined]
    told = re.search(r"\bt=(\d+)", headers.get("ratelimit", "")) or re.match(r"(\d+)$", headers.get("retry-after", ""))
    return min(int(told[1]) + 1, _LONGEST_WAIT) if told else None


def retry(url: str, action: Callable[[], T]) -> T:
    """Run a request, repeating it a few times if the network or the server fails."""
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return patiently(action)
        except Exception as raised:  # each fsspec backend has exception types of its own
            # For a web server, fsspec reports every failure as a missing file, with the true one as its cause.
            error = raised.__cause__ or raised if is_http(url) and isinstance(raised, FileNotFoundError) else raised
            status = getattr(error, "status", None)
            if status in (404, 410):
                raise FileNotFoundError(url) from None
            if isinstance(error, _ANSWERS):
                raise
            is_refusal = isinstance(status, int) and status < 500 and status not in (408, 429)
            denied = is_refusal or isinstance(error, PermissionError) or "Credentials" in type(error).__name__
            pause = None if denied else next(pauses, None)
            reason = redact(str(error)) or type(error).__name__
            if pause is None:
                raise StorageError(
                    f"Cannot reach {url}: {reason}",
                    "Check the endpoint and your credentials, then run again. Finished parts are kept.",
                ) from None
            log.warning("%s: %s; trying again in %g s", redact(url), reason, pause)
            time.sleep(pause)


class RemoteFile(io.RawIOBase):
    """A remote file that reopens and goes on from the same byte when a read fails."""

    def __init__(self, url: str, size: int | None = None, *, sequential: bool = False) -> None:
        self._url = url
        self._size = size
        self._position = 0
        self._file: Any = None
        # A web server need not serve ranges, so a sequential reader starts with a plain stream.
        self._stream = sequential and is_http(url)

    def _opened(self) -> Any:
        if self._file is None:
            fs, path = filesystem(self._url)
            self._file = fs.open(path, "rb", block_size=0 if self._stream else _BLOCK_BYTES)
        return self._file

    def _read(self, count: int) -> bytes:
        try:
            file = self._opened()
            if not self._stream:
                file.seek(self._position)
            return bytes(file.read(count))
        except Exception:
            self._file = None
            self._stream = self._stream and self._position == 0
            raise

    def readinto(self, buffer: Any) -> int:
        data = retry(self._url, lambda: self._read(len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._size or retry(self._url, lambda: int(self._opened().size))
        elif whence == io.SEEK_CUR:
            offset += self._position
        if self._stream and offset != self._position:
            self._file = None
            self._stream = offset == 0
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()
