"""Logging and progress, both on stderr.

Progress takes this way from a worker to the screen:

1. Code deep inside a task calls `advance()`. It need not know where it is running.
2. Whoever runs the task has wrapped it in `reporting(send)`, which adds the figures up and calls `send` now and then.
   In a worker process, `send` is a message to the driver, which is the process that the user started.
3. The driver passes the figures to a `Progress`. That draws a bar on a terminal, and logs an occasional plain line
   anywhere else, such as under cron or Slurm.
"""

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
_BAR_WITH_TOTAL = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
_BAR_WITHOUT_TOTAL = "{desc} {elapsed}"


@dataclass
class _Reporter:
    """Adds up a task's progress, and sends it only a few times a second.

    Each message wakes the driver, which then takes a core away from a worker.
    """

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


# The reporters of the tasks that are running in this process. If one task runs another, the inner one is last.
_reporters: list[_Reporter] = []


def advance(amount: float, text_bytes: int = 0, tokens: int = 0) -> None:
    """Report that the running task has done `amount` more of its work, in the unit of its estimated cost.

    The amounts need not add up to that cost, since the rest is counted when the task ends. Outside a task, this does
    nothing.
    """
    if _reporters:
        _reporters[-1].add(amount, text_bytes, tokens)


@contextmanager
def reporting(send: Callable[[float, int, int], None]) -> Iterator[None]:
    """Pass on to `send(amount, text_bytes, tokens)` what the code in this block reports with `advance`."""
    _reporters.append(_Reporter(send))
    try:
        yield
        _reporters[-1].flush()
    finally:
        _reporters.pop()


class _PlainFormatter(logging.Formatter):
    """Formats a log line, without secrets or control characters. Off a terminal, the line starts with the time."""

    def format(self, record: logging.LogRecord) -> str:
        stamp = "" if sys.stderr.isatty() else self.formatTime(record, "%Y-%m-%d %H:%M:%S ")
        level = "warning: " if record.levelno >= logging.WARNING else ""
        clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # This erases a bar that may be on the line.
        return f"{clear}{stamp}{level}{printable(redact(record.getMessage()))}"


def log_to_stderr() -> None:
    """Set up logging for the command line and cluster jobs. Python callers configure the logger themselves."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def size(count: float) -> str:
    """Format a number of bytes for people, as in "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


class Progress:
    """Shows how much of some work is done, with the rate of text and the number of tokens so far.

    `total` is the amount of the work, in the unit that is given to `advance`. If it is None, the time that has passed
    is shown in place of a percentage.
    """

    def __init__(self, title: str, total: float | None) -> None:
        self._title = title
        self._has_total = total is not None
        self._total = max(total or 1, 1)
        self._done = 0.0
        self._text_bytes = 0
        self._tokens = 0
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # Its monitor is a thread, which is not safe in a process that forks workers.
            layout = _BAR_WITH_TOTAL if self._has_total else _BAR_WITHOUT_TOTAL
            self._bar = tqdm(desc=title, total=self._total, bar_format=layout, leave=False, miniters=0)

    def advance(self, amount: float, text_bytes: int = 0, tokens: int = 0) -> None:
        amount = min(amount, self._total - self._done)
        self._done += amount
        self._text_bytes += text_bytes
        self._tokens += tokens

        now = time.monotonic()
        elapsed = now - self._start_time
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(self._throughput(elapsed)), refresh=False)
            self._bar.update(amount)
        elif now - self._last_line_time >= _SECONDS_BETWEEN_LINES:
            self._last_line_time = now
            self._log_line(elapsed)

    def _throughput(self, elapsed: float) -> list[str]:
        notes = []
        if self._text_bytes:
            notes.append(f"{self._text_bytes / 1e6 / elapsed:.1f} MB/s")
        if self._tokens:
            notes.append(f"{self._tokens:,} tokens")
        return notes

    def _log_line(self, elapsed: float) -> None:
        done = f"{self._done / self._total:.0%}" if self._has_total else f"{elapsed:,.0f} s so far"
        notes = [done, *self._throughput(elapsed)]
        if self._done > 0:
            seconds_left = elapsed * (self._total / self._done - 1)
            notes.append(f"{seconds_left:,.0f} s left")
        log.info("%s: %s", self._title, ", ".join(notes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.close()
