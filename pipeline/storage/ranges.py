"""Read many small ranges of files in few requests."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from pipeline.arrays import in_groups

_READ_AHEAD_BYTES = 512 << 20
_IN_MEMORY_BYTES = 32 << 20
_REQUEST_BYTES = 4 << 20


class ByteRange(NamedTuple):
    path: str
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def read_joined(ranges: Iterable[ByteRange], fetch: Callable[[list[ByteRange]], Iterable[bytes]]) -> Iterator[bytes]:
    """Ranges that lie side by side are fetched as one, and wait for their turn in a temporary file."""
    for wanted in in_groups(ranges, attrgetter("size"), _READ_AHEAD_BYTES):
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
            places: dict[ByteRange, tuple[int, int]] = {}
            for runs in in_groups(_runs(wanted), lambda run: _whole(run).size, _IN_MEMORY_BYTES):
                for run, data in zip(runs, fetch(list(map(_whole, runs))), strict=True):
                    for own in run:
                        first = own.start - run[0].start
                        places[own] = file.tell(), file.write(data[first : first + own.size])
            for offset, size in map(places.__getitem__, wanted):
                file.seek(offset)
                yield file.read(size)


def _runs(ranges: list[ByteRange]) -> list[list[ByteRange]]:
    runs: list[list[ByteRange]] = []
    for own in sorted(set(ranges)):
        last = _whole(runs[-1]) if runs else None
        if last and (last.path, last.end) == (own.path, own.start) and last.size < _REQUEST_BYTES:
            runs[-1].append(own)
        else:
            runs.append([own])
    return runs


def _whole(run: list[ByteRange]) -> ByteRange:
    return run[0]._replace(end=run[-1].end)
