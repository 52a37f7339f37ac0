"""Read from URLs, such as those of S3, web servers and the Hugging Face Hub, through fsspec.

A long job meets network failures, so every request goes through `retry`. That tries a few more times if the failure may
pass, waits if the server asks us to slow down, and otherwise fails at once with a `StorageError`. All its waits are
bounded, so a job never hangs on a server that is gone. `RemoteFile` builds on it, to resume a download at the byte
where it broke off.
"""

import io
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from pipeline.errors import ConfigError, StorageError, TokenmillError, redact
from pipeline.progress import log

T = TypeVar("T")
# The seconds to wait before each further attempt at a request that has failed.
RETRY_PAUSES = (0.5, 2.0, 8.0)
_MAX_RATE_LIMIT_WAITS = 3
_MAX_RATE_LIMIT_SECONDS = 600
_BLOCK_BYTES = 8 << 20
# These are proper answers, and no failures of the network, so asking again would change nothing.
_FINAL_ERRORS = (FileNotFoundError, FileExistsError, TokenmillError)


def is_url(path: str) -> bool:
    """Whether a path has a scheme other than `file://`."""
    return re.match(r"(?!file://)[a-z][a-z0-9+.-]*://", path) is not None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_bucket(url: str) -> bool:
    """Whether a URL leads into a bucket of the Hub. Unlike a repository there, a bucket has no commits."""
    return url.startswith("hf://buckets/")


def filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system for a URL, and the path within it."""
    import fsspec

    # Listings are not cached, because other processes write to the same folders.
    options: dict[str, Any] = {"use_listings_cache": False}
    if is_http(url):
        options |= _http_options(url)
    elif url.startswith(("s3://", "s3a://")):
        options |= _s3_options(url)
    try:
        # fsspec's own `url_to_fs` does the same, but takes `::` in a file's name for a chain of file systems.
        fs_class = fsspec.get_filesystem_class(url.partition("://")[0])
        fs = fs_class(**fs_class._get_kwargs_from_urls(url) | options)
        path = fs_class._strip_protocol(url)
    except (ImportError, ValueError) as error:
        remedy = "For S3, run `pip install '.[s3]'` in the checkout. Other schemes need their fsspec package."
        raise ConfigError(f"Cannot open {url}: {error}.", remedy) from None
    return fs, path


def _http_options(url: str) -> dict[str, Any]:
    # A URL with a query is sent as it is, because quoting a signed URL again would break its signature.
    options: dict[str, Any] = {"encoded": "?" in url}
    without_query = url.partition("?")[0]
    if without_query.lower().endswith((".gz", ".gzip", ".tgz")):
        # Some servers label such a file `Content-Encoding: gzip`. The client would unpack it, and then our reader too.
        options["client_kwargs"] = {"auto_decompress": False, "headers": {"Accept-Encoding": "identity"}}
    return options


def _s3_options(url: str) -> dict[str, Any]:
    if redact(url) != url:
        raise ConfigError(
            f"The S3 URL {url} carries credentials or a query.",
            "Remove them. Credentials come from the AWS environment variables, a profile or a role.",
        )
    return {
        # botocore must make some attempts, since only it can repeat a single page of a listing. They are few, because
        # they multiply with the attempts of s3fs and with ours.
        "config_kwargs": {"retries": {"total_max_attempts": 3, "mode": "standard"}},
        # With more, s3fs asks for an object's size before each read.
        "max_concurrency": 1,
    }


def retry(url: str, action: Callable[[], T]) -> T:
    """Make a request, and repeat it a few times if the network or the server fails.

    A missing file raises `FileNotFoundError`. A refusal, or a failure that lasts, raises `StorageError`.
    """
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return retry_on_rate_limit(action)
        except Exception as raised:  # Each backend of fsspec has its own types of exception.
            error = _true_cause(raised, url)
            if getattr(error, "status", None) in (404, 410):
                raise FileNotFoundError(url) from None
            if isinstance(error, _FINAL_ERRORS):
                raise
            reason = redact(str(error)) or type(error).__name__
            pause = None if _is_refusal(error) else next(pauses, None)
            if pause is None:
                raise StorageError(
                    f"Cannot reach {url}: {reason}",
                    "Check the endpoint and your credentials, then run again. Finished parts are kept.",
                ) from None
            log.warning("A request for %s failed (%s). We are trying again in %g s.", redact(url), reason, pause)
            time.sleep(pause)


def _true_cause(error: Exception, url: str) -> BaseException:
    """Unwrap an error of a web server. fsspec reports each as a missing file, with the real error as its cause."""
    if is_http(url) and isinstance(error, FileNotFoundError):
        return error.__cause__ or error
    return error


def _is_refusal(error: BaseException) -> bool:
    """Whether the request itself is at fault, or lacks permission, so that repeating it cannot help."""
    status = getattr(error, "status", None)
    # 408 is a timeout and 429 a rate limit. Both pass, as the errors from 500 on may.
    if isinstance(status, int) and status < 500 and status not in (408, 429):
        return True
    # botocore's errors are recognised by their names, because it is an optional dependency.
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__


def retry_on_rate_limit(action: Callable[[], T]) -> T:
    """Make a request, and repeat it after the wait that the Hub's rate limit asks for.

    The Hub's own client does that only for downloads and listings.
    """
    for _ in range(_MAX_RATE_LIMIT_WAITS):
        try:
            return action()
        except Exception as error:
            seconds = _requested_wait(error)
            if seconds is None:
                raise
            log.warning("The server limits our requests. We are waiting %d s, as it asks.", seconds)
            time.sleep(seconds)
    return action()


def _requested_wait(error: BaseException | None) -> int | None:
    """Return the seconds to wait, if the error or one of its causes is an HTTP 429 that names a time."""
    while error is not None:
        response: Any = getattr(error, "response", None)
        if getattr(response, "status_code", None) == 429:
            # The Hub sends `RateLimit: "api";r=0;t=55`, where t is in seconds. Other servers send `Retry-After: 55`.
            from_hub = re.search(r"\bt=(\d+)", response.headers.get("ratelimit", ""))
            seconds = from_hub or re.match(r"(\d+)$", response.headers.get("retry-after", ""))
            return min(int(seconds[1]) + 1, _MAX_RATE_LIMIT_SECONDS) if seconds else None
        error = error.__cause__
    return None


class RemoteFile(io.RawIOBase):
    """A remote file for reading. When a read fails, it opens the file again and goes on from the same byte.

    It normally asks for ranges of bytes, which not every web server supports. So a caller that will read from start to
    end says `sequential=True`, and gets one plain download. Ranges are then used only after a seek, or after a failure
    in the middle of the file. Giving `size`, if it is known, saves a request.
    """

    def __init__(self, url: str, size: int | None = None, *, sequential: bool = False) -> None:
        self._url = url
        self._size = size
        self._position = 0
        self._file: Any = None
        self._is_streaming = sequential and is_http(url)

    def _opened(self) -> Any:
        if self._file is None:
            fs, path = filesystem(self._url)
            # A block size of 0 makes fsspec stream the file.
            self._file = fs.open(path, "rb", block_size=0 if self._is_streaming else _BLOCK_BYTES)
        return self._file

    def _read(self, count: int) -> bytes:
        try:
            file = self._opened()
            if not self._is_streaming:
                file.seek(self._position)
            return bytes(file.read(count))
        except Exception:
            # The next attempt opens the file again. A plain download can only start at the first byte.
            self._file = None
            self._is_streaming = self._is_streaming and self._position == 0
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
        if self._is_streaming and offset != self._position:
            self._file = None
            self._is_streaming = offset == 0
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
