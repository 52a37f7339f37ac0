"""Read many small byte ranges from a bucket in few requests.

A shuffle reads thousands of small ranges, and each request to S3 costs time and money. Many of those ranges lie side
by side in their file, although they are wanted at different times. So `read_joined` looks ahead:

1. Take the next 512 MiB of wanted ranges.
2. Sort them, and join neighbours into requests of about 4 MiB.
3. Fetch those, and keep the bytes in a temporary file.
4. Yield the ranges from that file, in the order in which they were wanted.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import IO, NamedTuple

from pipeline.arrays import in_groups

_READ_AHEAD_BYTES = 512 << 20
_IN_MEMORY_BYTES = 32 << 20
_REQUEST_BYTES = 4 << 20


class ByteRange(NamedTuple):
    """The bytes of a file from `start` up to, but not including, `end`."""

    path: str
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class _Request(NamedTuple):
    """One range to fetch, and the adjacent wanted ranges that it is made of."""

    joined: ByteRange
    members: list[ByteRange]


class _Buffered(NamedTuple):
    """Where a wanted range lies in the temporary file. The size is smaller if the stored file was short."""

    offset: int
    size: int


Fetch = Callable[[list[ByteRange]], Iterable[bytes]]


def read_joined(ranges: Iterable[ByteRange], fetch: Fetch) -> Iterator[bytes]:
    """Yield the bytes of each range, in order. `fetch` makes one request for each range that it is given."""
    for wanted in in_groups(ranges, attrgetter("size"), _READ_AHEAD_BYTES):
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as buffer:
            buffered = _fetch_into(buffer, _join_neighbours(wanted), fetch)
            for byte_range in wanted:
                buffer.seek(buffered[byte_range].offset)
                yield buffer.read(buffered[byte_range].size)


def _join_neighbours(ranges: list[ByteRange]) -> list[_Request]:
    requests: list[_Request] = []
    for byte_range in sorted(set(ranges)):
        if requests and _can_extend(requests[-1].joined, byte_range):
            joined, members = requests.pop()
            members.append(byte_range)
            requests.append(_Request(joined._replace(end=byte_range.end), members))
        else:
            requests.append(_Request(byte_range, [byte_range]))
    return requests


def _can_extend(joined: ByteRange, following: ByteRange) -> bool:
    is_adjacent = joined.path == following.path and joined.end == following.start
    return is_adjacent and joined.size < _REQUEST_BYTES


def _fetch_into(buffer: IO[bytes], requests: list[_Request], fetch: Fetch) -> dict[ByteRange, _Buffered]:
    buffered = {}
    for group in in_groups(requests, attrgetter("joined.size"), _IN_MEMORY_BYTES):
        answers = fetch([request.joined for request in group])
        for request, data in zip(group, answers, strict=True):
            for member in request.members:
                start = member.start - request.joined.start
                offset = buffer.tell()
                size = buffer.write(data[start : start + member.size])
                buffered[member] = _Buffered(offset, size)
    return buffered
