"""The errors that tokenmill expects, and helpers for wording messages.

An expected failure is a `TokenmillError`. Its message says what went wrong and where, and its remedy says what to do
about it. Each subclass has an exit code, so that a scheduler can tell a bad corpus from a full disk. The command line
prints these without a traceback. Any other exception, apart from `OSError`, is a bug.

Messages quote users' paths and text, so `redact` keeps secrets out of them, and `printable` keeps out control codes.
"""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NoReturn

# The `user:password@` or `token@` at the start of a URL.
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@:]*:[^\s@]*@|(?<=://)[^/\s@]+@")
# A URL, in group 1, and then its query. On the web, any `?` starts a query. In an object store it may be a wildcard or
# part of a name, so there it counts only if what follows looks like a secret.
_URL_QUERY = re.compile(
    r"((?:https?|ftp)://[^\s?]*|\w://[^\s?]*(?=\?\S*(?:signature|credential|token|key|secret|sig)\w*=))\?[^\s'\")]*",
    re.IGNORECASE,
)
# Control characters other than the line feed, Unicode's line separators and direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """Remove the user, the password and the query, which often holds a signature, from every URL in the text."""
    return _URL_QUERY.sub(r"\1", _URL_PASSWORD.sub("", text))


def printable(text: str) -> str:
    """Replace control characters by their escapes, so that a user's text cannot send commands to a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items for a message, as in "a, b, c and 12 more"."""
    rest = iter(items)
    shown = ", ".join(str(item) for item in islice(rest, limit))
    more = sum(1 for _ in rest)
    return f"{shown} and {more:,} more" if more else shown


def plural(count: int, noun: str) -> str:
    """Return "1 file" or "1,200 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class TokenmillError(Exception):
    """The base class of every expected failure."""

    exit_code = 1

    def __init__(self, message: str, remedy: str = "") -> None:
        self.message = redact(message)
        self.remedy = redact(remedy)
        super().__init__(self.message, self.remedy)

    def __str__(self) -> str:
        return f"{self.message}\n{self.remedy}" if self.remedy else self.message


class ConfigError(TokenmillError):
    """A command, key or value makes no sense."""

    exit_code = 2


class TokenizerError(TokenmillError):
    """The tokenizer cannot be found or trained, or fails validation."""

    exit_code = 3


class CorpusError(TokenmillError):
    """The corpus is missing or corrupt, or has too many bad records."""

    exit_code = 4


class RefusedError(TokenmillError):
    """Going on could replace data that the user means to keep."""

    exit_code = 5


@dataclass(frozen=True)
class FailedGate:
    """One figure that is beyond one gate's limit. It holds no text of any document."""

    gate: str  # the key, such as "gates.max_damaged"
    limit: float
    figure: str  # such as "mojibake" or "whitespace_share"
    value: float
    usual: float | None  # what the value was compared with, or None for a fixed ceiling
    sources: list[str]  # the first few files that caused it
    message: str
    show: str = ""  # the command that prints an example, if there is one


class GateError(TokenmillError):
    """The statistics are beyond the limit of a gate. `gates` is empty only if a gate could not be checked."""

    exit_code = 6
    # The path or URL of the stopped run's report, once that is written.
    report: str | None = None

    def __init__(self, message: str, remedy: str = "", gates: Iterable[FailedGate] = ()) -> None:
        super().__init__(message, remedy)
        self.gates = list(gates)


class DamagedError(TokenmillError):
    """An output does not match its manifest."""

    exit_code = 7


class StorageError(TokenmillError):
    """A disk or server failed."""

    exit_code = 8


class WorkerError(TokenmillError):
    """A worker process or a cluster job failed."""

    exit_code = 9


class BusyError(TokenmillError):
    """Another run holds the output. The code is EX_TEMPFAIL of sysexits.h."""

    exit_code = 75


def from_os_error(error: OSError) -> StorageError:
    """Turn an error of the operating system into an expected failure, for the command line to print."""
    location = f" at {error.filename}" if error.filename else ""
    return StorageError(
        f"A file operation failed{location}: {error.strerror or error}.",
        "Check free space and permissions, then run again. The published snapshot and finished parts are kept.",
    )


class SigtermHandler:
    """Makes SIGTERM act as Ctrl-C does, and remembers that it came, for the exit code.

    It has no exception of its own, because native code such as Ray's passes on only `KeyboardInterrupt` from a signal.
    """

    was_received = False

    def __call__(self, *_: object) -> NoReturn:
        self.was_received = True
        raise KeyboardInterrupt


def exit_code_of(error: BaseException) -> int:
    """Return the exit code of a command that ends with this exception. A signal gives 128 plus its number."""
    if isinstance(error, KeyboardInterrupt):
        handler = signal.getsignal(signal.SIGTERM)
        is_terminated = isinstance(handler, SigtermHandler) and handler.was_received
        return 128 + (signal.SIGTERM if is_terminated else signal.SIGINT)
    if isinstance(error, OSError):
        return StorageError.exit_code
    return error.exit_code if isinstance(error, TokenmillError) else 1


class OutdatedPlanError(TokenmillError):
    """Something that a job was planned from has changed while the job ran.

    The runner catches this and plans the job again, a few times. If it goes on happening, the user sees it. Each
    subclass has a second base class, which gives it its exit code. Raised directly, it has that of `DamagedError`.
    """

    exit_code = 7


class SourceChangedError(CorpusError, OutdatedPlanError):
    """A file changed between its listing and the end of its reading."""


class DamagedWorkError(DamagedError, OutdatedPlanError):
    """A task had recorded that it was done, but its files turned out to be missing or damaged."""


class SnapshotGoneError(DamagedError, OutdatedPlanError):
    """`gc` or `purge` deleted a snapshot while a job was reading it."""
