"""Between NumPy and Arrow, without copies.

`pyarrow.array`, `pyarrow.scalar` and `to_numpy` import pandas on their first call, which would
cost every worker a third of a second and 40 MB. So arrays are built straight from buffers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

T = TypeVar("T")
Ints = npt.NDArray[np.integer[Any]]
Mask = npt.NDArray[np.bool_]
_LONG_ROW = 512


def offsets_of(lengths: Ints | Mask | Sequence[int]) -> npt.NDArray[np.int64]:
    """Where each item starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranks(lengths: Ints) -> Ints:
    """Each value's place in its row, for rows of these lengths."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def changes(values: Ints) -> Mask:
    """Whether each value is the first, or differs from the one before."""
    differs = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return differs


def scramble(values: Ints) -> Ints:
    """The last step of SplitMix64. Seeded orders and stored signatures are defined by it."""
    values = values ^ values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def numbers(values: npt.NDArray[Any]) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def view(array: pa.Array) -> Ints:
    """A numeric array without nulls, as NumPy sees the same memory."""
    dtype = np.dtype(str(array.type))
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def strings(values: Sequence[str | None]) -> pa.Array:
    try:
        return encoded_strings(list(map(str.encode, values)))  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError):
        return encoded_strings([None if text is None else text.encode("utf-8", "backslashreplace") for text in values])


def encoded_strings(values: Sequence[bytes | None]) -> pa.Array:
    """The values must be UTF-8."""
    valid = None
    data: Sequence[Any] = values
    if None in values:
        data = [value or b"" for value in values]
        valid = pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))
    offsets = pa.py_buffer(_narrow(offsets_of(np.fromiter(map(len, data), np.int64, len(data)))))
    return pa.Array.from_buffers(pa.string(), len(data), [valid, offsets, pa.py_buffer(b"".join(data))])


def take(array: Any, places: Ints) -> Any:
    """These rows of an array or of a record batch."""
    return array.take(numbers(places))


def nulls(array: pa.Array) -> Mask:
    return view(array.is_null().cast(pa.uint8())) > 0 if array.null_count else np.zeros(len(array), bool)


def is_among(values: Ints, members: Ints) -> Mask:
    """`members` is sorted."""
    if not len(members):
        return np.zeros(len(values), bool)
    found: Mask = members.take(np.searchsorted(members, values), mode="clip") == values
    return found


def row_hashes(rows: pa.Array, seed: int) -> Ints:
    """XXH3 of each row of a binary or string array. Samples and splits are defined by it."""
    data = Ragged.of(rows)
    pieces: Iterable[bytes | memoryview]
    if data.has_long_rows:
        pieces = data.views()
    elif pa.types.is_string(rows.type):  # three times as fast as `to_pylist`, and UTF-8 has no such byte
        pieces = data.terminated(b"\xff").split(b"\xff")
    else:
        pieces = data.as_binary().to_pylist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces, repeat(seed)), np.uint64, len(rows))


def code_points(utf8: Ints, least_lead: int) -> tuple[Ints, Ints]:
    """Where each character starts whose first byte is at least this (0xC2 or more), and its code point."""
    places = np.flatnonzero(utf8 >= least_lead)
    leads = utf8[places].astype(np.int32)
    points = (leads & 0x1F) << 6 | utf8[places + 1] & 0x3F
    for extra, lead in ((2, 0xE0), (3, 0xF0)):
        longer = np.flatnonzero(leads >= lead)
        points[longer] = (points[longer] & ~(1 << 5 * extra)) << 6 | utf8[places[longer] + extra] & 0x3F
    return places, points


def record_batch(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def in_groups(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive items, until their sizes reach the limit. It keeps no group alive once that is handed out."""
    groups: list[list[T]] = [[]]
    size = 0
    for item in items:
        groups[0].append(item)
        size += size_of(item)
        if size >= limit:
            del item
            size = 0
            groups.append([])
            yield groups.pop(0)
    if groups[0]:
        yield groups.pop()


@dataclass(frozen=True)
class Ragged:
    """Rows of unequal length, end to end: the ids of documents, or the bytes of texts. `offsets` starts at 0."""

    values: Ints
    offsets: Ints

    @classmethod
    def of(cls, array: pa.Array, dtype: npt.DTypeLike = np.uint8) -> "Ragged":
        """A view of a list array, or of a string or binary array whose bytes are values of `dtype`."""
        if pa.types.is_list(array.type):
            offsets = view(array.offsets) if len(array) else np.zeros(1, np.int32)
            values = view(array.values)
            return cls(values[offsets[0] : offsets[-1]], offsets.astype(np.int64) - offsets[0])
        if not len(array):
            return cls(np.empty(0, dtype), np.zeros(1, np.int64))
        width = np.dtype(np.int64 if array.type in (pa.large_binary(), pa.large_string()) else np.int32)
        offsets = np.frombuffer(array.buffers()[1], width, len(array) + 1, array.offset * width.itemsize)
        values = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]].view(dtype)
        return cls(values, (offsets.astype(np.int64) - offsets[0]) // values.itemsize)

    @classmethod
    def from_rows(cls, rows: Sequence[npt.NDArray[Any]], dtype: npt.DTypeLike) -> "Ragged":
        values = np.concatenate(rows, dtype=dtype, casting="unsafe") if rows else np.empty(0, dtype)
        return cls(values, offsets_of(list(map(len, rows))))

    @classmethod
    def from_bytes(cls, rows: Sequence[bytes]) -> "Ragged":
        return cls(np.frombuffer(b"".join(rows), np.uint8), offsets_of(list(map(len, rows))))

    @classmethod
    def joined(cls, pieces: Sequence["Ragged"]) -> "Ragged":
        """The rows of all the pieces, one piece after the other."""
        if len(pieces) == 1:
            return pieces[0]
        lengths = np.concatenate([piece.lengths for piece in pieces])
        return cls(np.concatenate([piece.values for piece in pieces]), offsets_of(lengths))

    @classmethod
    def side_by_side(cls, columns: Sequence["Ragged"]) -> "Ragged":
        """The first rows of all the columns as one row, then the second ones, and so on."""
        if len(columns) == 1:
            return columns[0]
        joined = cls.joined(columns)
        pieces = joined.take(np.arange(len(joined)).reshape(len(columns), -1).T.ravel())
        return cls(pieces.values, pieces.offsets[:: len(columns)])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Ints:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def equals(self, other: "Ragged") -> bool:
        return np.array_equal(self.offsets, other.offsets) and np.array_equal(self.values, other.values)

    def rows(self, start: int, end: int) -> "Ragged":
        offsets = self.offsets[start : end + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def chunks(self, size: int) -> Iterator["Ragged"]:
        """Whole rows, with about so many values at a time."""
        starts = np.flatnonzero(changes(self.offsets[:-1] // size)).tolist()
        return map(self.rows, starts, [*starts[1:], len(self)])

    def slices(self, starts: Ints, ends: Ints) -> "Ragged":
        """A row for each stretch of the values. The stretches must be in order, and not overlap."""
        borders = np.append(0, np.column_stack([starts, ends]))
        return Ragged(self.values, borders).take(np.arange(1, len(borders) - 1, 2))

    def owners(self, places: Ints) -> Ints:
        """The row that each of these values is in."""
        return np.searchsorted(self.offsets, places, side="right") - 1

    def take(self, rows: Ints) -> "Ragged":
        """As bytes, which Arrow copies a row at a time. For a list it would first index every value."""
        return Ragged.of(take(self.as_binary(), rows), self.values.dtype)

    def replace_rows(self, rows: Ints | Sequence[int], new: "Ragged") -> "Ragged":
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(new))
        return Ragged.joined([self, new]).take(order)

    def substitute(self, starts: Ints, ends: Ints, new: "Ragged") -> "Ragged":
        """With a row of `new` in place of each stretch of the values. No stretch may cross a border of rows."""
        borders = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [len(self.values)]])
        values = Ragged(self.values, borders).replace_rows(2 * np.arange(len(new)) + 1, new).values
        growth = offsets_of(new.lengths - (ends - starts))
        return Ragged(values, self.offsets + growth[np.searchsorted(starts, self.offsets)])

    def spell(self, table: "Ragged") -> "Ragged":
        """Each row with every id replaced by its row of the table."""
        spelled = table.take(self.values)
        return Ragged(spelled.values, spelled.offsets[self.offsets])

    @property
    def has_long_rows(self) -> bool:
        return len(self.values) > _LONG_ROW * len(self)

    def views(self) -> Iterator[memoryview]:
        borders = self.offsets.tolist()
        return map(self.values.data.__getitem__, map(slice, borders, borders[1:]))

    def where(self, keeps: Mask) -> "Ragged":
        """Each row with only these of its values."""
        return Ragged(self.values[keeps], offsets_of(keeps)[self.offsets])

    def without_last(self) -> "Ragged":
        """Each row less its last value."""
        return self.slices(self.offsets[:-1], self.offsets[1:] - 1)

    def ended(self, end: int) -> "Ragged":
        """Each row with this value after it."""
        return Ragged(np.insert(self.values, self.offsets[1:], end), self.offsets + np.arange(len(self) + 1))

    def terminated(self, end: bytes) -> bytes:
        """The rows, which are bytes, each with `end` after it. Python copies once, and Arrow is quicker for a row."""
        if self.has_long_rows:
            return end.join([*self.views(), b""])
        values = np.concatenate([self.values, np.frombuffer(end, np.uint8)])
        stock = Ragged(values, np.append(self.offsets, len(values)))
        return stock.take(
            np.column_stack([np.arange(len(self)), np.full(len(self), len(self))]).ravel()
        ).values.tobytes()

    def as_binary(self) -> pa.Array:
        offsets = self.offsets.astype(np.int64, copy=False) * self.values.itemsize
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(self.values))]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    def as_strings(self) -> pa.Array:
        """The values must be UTF-8."""
        buffers = [None, pa.py_buffer(_narrow(self.offsets)), pa.py_buffer(self.values)]
        return pa.Array.from_buffers(pa.string(), len(self), buffers)

    def as_lists(self) -> pa.Array:
        return pa.ListArray.from_arrays(numbers(_narrow(self.offsets)), numbers(self.values))


def _narrow(offsets: Ints) -> Ints:
    if offsets[-1] >= 2**31:
        raise OverflowError("a batch exceeds Arrow's 32-bit offsets")
    return offsets.astype(np.int32)
