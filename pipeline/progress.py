"""Progress on stderr: a bar on a terminal, an occasional plain line anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from pipeline.errors import printable, redact

log = logging.getLogger("tokenmill")
_SECONDS_BETWEEN_LINES = 20
_SECONDS_BETWEEN_MESSAGES = 0.3


@dataclass
class _Reporter:
    """Adds figures up, since each message wakes the driver, which then takes a worker's core."""

    send: Callable[[float, int, int], None]
    amount: float = 0
    text_bytes: int = 0
    tokens: int = 0
    last_sent: float = field(default_factory=time.monotonic)

    def add(self, amount: float, text_bytes: int, tokens: int) -> None:
        self.amount += amount
        self.text_bytes += text_bytes
        self.tokens += tokens
        if time.monotonic() - self.last_sent > _SECONDS_BETWEEN_MESSAGES:
            self.flush()

    def flush(self) -> None:
        if self.amount or self.text_bytes or self.tokens:
            self.send(self.amount, self.text_bytes, self.tokens)
        self.amount = self.text_bytes = self.tokens = 0
        self.last_sent = time.monotonic()


_reporters: list[_Reporter] = []


def advance(amount: float, text_bytes: int = 0, tokens: int = 0) -> None:
    """Say that so much more of the present task's cost is done. What is left counts when the task ends."""
    if _reporters:
        _reporters[-1].add(amount, text_bytes, tokens)


@contextmanager
def reporting(send: Callable[[float, int, int], None]) -> Iterator[None]:
    _reporters.append(_Reporter(send))
    try:
        yield
        _reporters[-1].flush()
    finally:
        _reporters.pop()


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = "" if sys.stderr.isatty() else self.formatTime(record, "%Y-%m-%d %H:%M:%S ")
        level = "warning: " if record.levelno >= logging.WARNING else ""
        clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # a bar may be on this line
        return f"{clear}{stamp}{level}{printable(redact(record.getMessage()))}"


def log_to_stderr() -> None:
    """For the command line and cluster jobs. Python callers configure the `tokenmill` logger themselves."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


class Progress:
    """Shows how much of `total` is done, with the rate of text and the tokens so far.

    With no total, it shows the time that has passed.
    """

    def __init__(self, title: str, total: float | None) -> None:
        self._title = title
        self._total = max(total or 1, 1)
        self._measured = total is not None
        self._done = 0.0
        self._text_bytes = self._tokens = 0
        self._start = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # its monitor is a thread, and workers are forked
            layout = (
                "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}" if self._measured else "{desc} {elapsed}"
            )
            self._bar = tqdm(desc=title, total=self._total, bar_format=layout, leave=False, miniters=0)

    def advance(self, amount: float, text_bytes: int = 0, tokens: int = 0) -> None:
        amount = min(amount, self._total - self._done)
        self._done += amount
        self._text_bytes += text_bytes
        self._tokens += tokens
        now = time.monotonic()
        notes = []
        if self._text_bytes:
            notes.append(f"{self._text_bytes / 1e6 / (now - self._start):.1f} MB/s")
        if self._tokens:
            notes.append(f"{self._tokens:,} tokens")
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(notes), refresh=False)
            self._bar.update(amount)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            if self._done > 0:
                notes.append(f"{(now - self._start) * (self._total / self._done - 1):,.0f} s left")
            done = f"{self._done / self._total:.0%}" if self._measured else f"{now - self._start:,.0f} s so far"
            log.info("%s: %s", self._title, ", ".join([done, *notes]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.close()
