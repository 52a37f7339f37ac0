"""Expected failures. Each names its cause, place and remedy, and has an exit code of its own."""

import re
from collections.abc import Iterable
from itertools import islice

_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@:]*:[^\s@]*@|(?<=://)[^/\s@]+@")
# In an object store `?` is a wildcard or part of a name, unless what follows looks like a secret.
_URL_QUERY = re.compile(
    r"((?:https?|ftp)://[^\s?]*|\w://[^\s?]*(?=\?\S*(?:signature|credential|token|key|secret|sig)\w*=))\?[^\s'\")]*",
    re.IGNORECASE,
)
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """Remove the user, password and query (a signature, often) from every URL in the text."""
    return _URL_QUERY.sub(r"\1", _URL_PASSWORD.sub("", text))


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    rest = iter(items)
    shown = ", ".join(str(item) for item in islice(rest, limit))
    more = sum(1 for _ in rest)
    return f"{shown} and {more:,} more" if more else shown


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class TokenmillError(Exception):
    """The base of every expected failure."""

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


class GateError(TokenmillError):
    """The statistics exceed a ceiling that the user set."""

    exit_code = 6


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
    place = f" at {error.filename}" if error.filename else ""
    return StorageError(
        f"A file operation failed{place}: {error.strerror or error}.",
        "Check free space and permissions, then run again. The published snapshot and finished parts are kept.",
    )


class OutdatedPlanError(TokenmillError):
    """What a job was planned from no longer holds. The runner plans again, a few times."""

    exit_code = 7


class SourceChangedError(CorpusError, OutdatedPlanError):
    """A file changed between its listing and the end of its reading."""


class DamagedWorkError(DamagedError, OutdatedPlanError):
    """Files of a task that had its receipt turned out not to be whole."""


class SnapshotGoneError(DamagedError, OutdatedPlanError):
    """`gc` or `purge` deleted a snapshot while a job was reading it."""
