"""Array helpers that let the rest of the code handle a whole batch at once, with no Python loop over its tokens.

There are three kinds:

- `Ragged`, which holds rows of unequal length, such as the token ids of many documents, in two flat NumPy arrays;
- conversions between NumPy and Arrow, which share the memory where they can;
- small vectorized steps that several packages need, such as `offsets_of` and `is_among`.

The conversions build Arrow arrays straight from buffers. The usual ways, `pyarrow.array`, `pyarrow.scalar` and
`to_numpy`, import pandas on their first call, which would cost every worker a third of a second and 40 MB.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

T = TypeVar("T")
Ints = npt.NDArray[np.integer[Any]]
Mask = npt.NDArray[np.bool_]
# From this mean length on, a Python call for each row costs less than a further copy of all the rows.
_LONG_ROW = 512


def offsets_of(lengths: Ints | Mask | Sequence[int]) -> npt.NDArray[np.int64]:
    """Return where each row starts, and where the last one ends: lengths [2, 3] give [0, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranks(lengths: Ints) -> Ints:
    """Return the index of each value within its row: lengths [2, 3] give [0, 1, 0, 1, 2]."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def changes(values: Ints) -> Mask:
    """Mark where each run of equal values starts: [7, 7, 8] gives [True, False, True]."""
    differs = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return differs


def scramble(values: Ints) -> Ints:
    """Hash each 64-bit integer, with the finalizer of SplitMix64.

    This must never change, because seeded shuffles and the stored signatures of documents are defined by it.
    """
    values = values ^ (values >> np.uint64(30))
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def numbers(values: npt.NDArray[Any]) -> pa.Array:
    """Return a NumPy array as an Arrow array. It is copied only if it is not contiguous."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def view(array: pa.Array) -> Ints:
    """Return an Arrow array of numbers as a NumPy array on the same memory. It must have no nulls."""
    dtype = np.dtype(str(array.type))
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def strings(values: Sequence[str | None]) -> pa.Array:
    """Return Python strings as an Arrow array. None becomes null, and a lone surrogate is written as its escape."""
    try:
        # This is the fast path. It raises at a None or a lone surrogate.
        return encoded_strings(list(map(str.encode, values)))  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError):
        return encoded_strings([None if text is None else text.encode("utf-8", "backslashreplace") for text in values])


def encoded_strings(values: Sequence[bytes | None]) -> pa.Array:
    """Return bytes as an Arrow array of strings. They must be valid UTF-8, which is not checked."""
    validity = None
    data: Sequence[Any] = values
    if None in values:
        data = [value or b"" for value in values]
        validity = pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))
    lengths = np.fromiter(map(len, data), np.int64, len(data))
    offsets = pa.py_buffer(_as_int32(offsets_of(lengths)))
    return pa.Array.from_buffers(pa.string(), len(data), [validity, offsets, pa.py_buffer(b"".join(data))])


def take(array: Any, indices: Ints) -> Any:
    """Return the rows at these indices, of an Arrow array or a record batch."""
    return array.take(numbers(indices))


def nulls(array: pa.Array) -> Mask:
    """Mark the values of an Arrow array that are null."""
    if not array.null_count:
        return np.zeros(len(array), bool)
    return view(array.is_null().cast(pa.uint8())) > 0


def is_among(values: Ints, members: Ints) -> Mask:
    """Mark the values that occur in `members`, which must be sorted. Unlike `np.isin`, this sorts nothing again."""
    if not len(members):
        return np.zeros(len(values), bool)
    nearest = members.take(np.searchsorted(members, values), mode="clip")
    found: Mask = nearest == values
    return found


def row_hashes(rows: pa.Array, seed: int) -> Ints:
    """Return the XXH3 hash of each row of a binary or string array.

    This must never change, because samples and validation splits are defined by it.
    """
    data = Ragged.of(rows)
    # A short row is copied faster than a view of it is made.
    pieces = data.views() if data.has_long_rows else data.copies()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces, repeat(seed)), np.uint64, len(rows))


def code_points(utf8: Ints, least_lead: int) -> tuple[Ints, Ints]:
    """Decode the characters of UTF-8 bytes whose first byte is at least `least_lead`, which must be 0xC2 or more.

    Returns the offset at which each of them starts, and its code point. ASCII is always skipped.
    """
    offsets = np.flatnonzero(utf8 >= least_lead)
    leads = utf8[offsets].astype(np.int32)
    # Decode each as if it had two bytes: five bits from the first, and six from the second.
    points = ((leads & 0x1F) << 6) | (utf8[offsets + 1] & 0x3F)
    # Then append six bits from the third byte, and from the fourth, to the characters that have one.
    for byte_index, least_lead_with_byte in ((2, 0xE0), (3, 0xF0)):
        longer = np.flatnonzero(leads >= least_lead_with_byte)
        # The first byte of a longer character has one more bit that only marks the length. So far it has
        # been taken for part of the value: as bit 10 after two bytes, and as bit 15 after three.
        length_bit = 1 << (5 * byte_index)
        next_bits = utf8[offsets[longer] + byte_index] & 0x3F
        points[longer] = ((points[longer] & ~length_bit) << 6) | next_bits
    return offsets, points


def record_batch(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def in_groups(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield lists of consecutive items. A list ends with the item that brings its total size to `limit` or above.

    The items can be large, so no variable here refers to a group while the caller has it. That is why the group is
    popped from a list as it is yielded, and why `item` is deleted. The caller can then free it before the next is read.
    """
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
    """Rows of unequal length, such as the token ids of documents or the bytes of texts.

    The rows lie end to end in `values`, and row `i` is `values[offsets[i] : offsets[i + 1]]`. So the rows [1, 2], []
    and [3] have the values [1, 2, 3] and the offsets [0, 2, 2, 3]. The first offset is always 0. This is the layout of
    Arrow's lists and strings, so converting copies no values. No method changes a `Ragged` in place.
    """

    values: Ints
    offsets: Ints

    @classmethod
    def of(cls, array: pa.Array, dtype: npt.DTypeLike = np.uint8) -> "Ragged":
        """View an Arrow array of lists, or one of strings or binary whose bytes are read as values of `dtype`."""
        if pa.types.is_list(array.type):
            offsets = view(array.offsets) if len(array) else np.zeros(1, np.int32)
            values = view(array.values)
            return cls(values[offsets[0] : offsets[-1]], offsets.astype(np.int64) - offsets[0])
        if not len(array):
            return cls(np.empty(0, dtype), np.zeros(1, np.int64))
        _, offset_buffer, data_buffer = array.buffers()
        offset_type = np.dtype(np.int64 if array.type in (pa.large_binary(), pa.large_string()) else np.int32)
        # The array may be a slice of a larger one, whose buffers it shares.
        offsets = np.frombuffer(offset_buffer, offset_type, len(array) + 1, array.offset * offset_type.itemsize)
        values = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]].view(dtype)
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
        """Concatenate: the rows of the first piece, then those of the second, and so on."""
        if len(pieces) == 1:
            return pieces[0]
        lengths = np.concatenate([piece.lengths for piece in pieces])
        return cls(np.concatenate([piece.values for piece in pieces]), offsets_of(lengths))

    @classmethod
    def side_by_side(cls, columns: Sequence["Ragged"]) -> "Ragged":
        """Join row by row: row `i` of the result is row `i` of each column in turn. All must have as many rows."""
        if len(columns) == 1:
            return columns[0]
        joined = cls.joined(columns)
        interleaved_order = np.arange(len(joined)).reshape(len(columns), -1).T.ravel()
        pieces = joined.take(interleaved_order)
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
        """Return a view of the rows from `start` up to, and without, `end`."""
        offsets = self.offsets[start : end + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def chunks(self, size: int) -> Iterator["Ragged"]:
        """Yield the rows in chunks of about `size` values. A row is never cut."""
        starts = np.flatnonzero(changes(self.offsets[:-1] // size)).tolist()
        return map(self.rows, starts, [*starts[1:], len(self)])

    def slices(self, starts: Ints, ends: Ints) -> "Ragged":
        """Return a row for each range `values[start:end]`. The ranges must be in order, and must not overlap."""
        # Cut at every start and end. The even rows are then the gaps, and the odd rows are the ranges.
        borders = np.append(0, np.column_stack([starts, ends]))
        return Ragged(self.values, borders).take(np.arange(1, len(borders) - 1, 2))

    def owners(self, indices: Ints) -> Ints:
        """Return the number of the row in which each of these indices into `values` lies."""
        return np.searchsorted(self.offsets, indices, side="right") - 1

    def take(self, rows: Ints) -> "Ragged":
        """Return the rows with these numbers, in that order."""
        # Arrow copies binary rows whole. For rows of a list array, it would first compute an index for every value.
        return Ragged.of(take(self.as_binary(), rows), self.values.dtype)

    def replace_rows(self, rows: Ints | Sequence[int], new: "Ragged") -> "Ragged":
        """Put the rows of `new` in place of the rows with these numbers."""
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(new))
        return Ragged.joined([self, new]).take(order)

    def substitute(self, starts: Ints, ends: Ints, new: "Ragged") -> "Ragged":
        """Put a row of `new` in place of each range `values[start:end]`. Each range must lie within one row."""
        # As in `slices`, cutting at every start and end makes the ranges the odd rows.
        borders = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [len(self.values)]])
        values = Ragged(self.values, borders).replace_rows(2 * np.arange(len(new)) + 1, new).values
        # Each row moves by as much as the replacements before it have grown.
        growth = offsets_of(new.lengths - (ends - starts))
        return Ragged(values, self.offsets + growth[np.searchsorted(starts, self.offsets)])

    def decode(self, table: "Ragged") -> "Ragged":
        """Replace each value `v` by row `v` of the table. With a table of the tokens' bytes, this decodes ids."""
        decoded = table.take(self.values)
        return Ragged(decoded.values, decoded.offsets[self.offsets])

    @property
    def has_long_rows(self) -> bool:
        return len(self.values) > _LONG_ROW * len(self)

    def views(self) -> Iterator[memoryview]:
        """Yield each row as a view of the memory. With `map`, no Python code runs for a row."""
        borders = self.offsets.tolist()
        return map(self.values.data.__getitem__, map(slice, borders, borders[1:]))

    def copies(self) -> Iterator[bytes]:
        """Yield the bytes of each row, without building a list of them all."""
        sizes = self.lengths * self.values.itemsize
        return map(BytesIO(self.values.data).read, sizes.tolist())

    def where(self, keeps: Mask) -> "Ragged":
        """Keep only the marked values. Every row stays, even if it becomes empty."""
        return Ragged(self.values[keeps], offsets_of(keeps)[self.offsets])

    def without_last(self) -> "Ragged":
        """Drop the last value of each row. No row may be empty."""
        return self.slices(self.offsets[:-1], self.offsets[1:] - 1)

    def ended(self, end: int) -> "Ragged":
        """Append the value `end` to each row."""
        return Ragged(np.insert(self.values, self.offsets[1:], end), self.offsets + np.arange(len(self) + 1))

    def terminated(self, end: bytes) -> bytes:
        """Join rows of bytes into one `bytes`, with `end` after each row."""
        # For long rows, Python's `join` is faster, since it copies only once. For many short rows, Arrow's `take` is.
        if self.has_long_rows:
            return end.join([*self.views(), b""])
        values = np.concatenate([self.values, np.frombuffer(end, np.uint8)])
        with_end_as_last_row = Ragged(values, np.append(self.offsets, len(values)))
        end_row = len(self)
        each_row_then_end = np.column_stack([np.arange(len(self)), np.full(len(self), end_row)]).ravel()
        return with_end_as_last_row.take(each_row_then_end).values.tobytes()

    def as_binary(self) -> pa.Array:
        """Return an Arrow array with the raw bytes of each row."""
        offsets = self.offsets.astype(np.int64, copy=False) * self.values.itemsize
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(self.values))]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    def as_strings(self) -> pa.Array:
        """Return an Arrow array of strings. The rows must be valid UTF-8, which is not checked."""
        buffers = [None, pa.py_buffer(_as_int32(self.offsets)), pa.py_buffer(self.values)]
        return pa.Array.from_buffers(pa.string(), len(self), buffers)

    def as_lists(self) -> pa.Array:
        return pa.ListArray.from_arrays(numbers(_as_int32(self.offsets)), numbers(self.values))


def _as_int32(offsets: Ints) -> Ints:
    if offsets[-1] >= 2**31:
        raise OverflowError("a batch exceeds Arrow's 32-bit offsets")
    return offsets.astype(np.int32)
