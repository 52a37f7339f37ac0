"""Arrow arrays built straight from buffers.

`pyarrow.array` imports pandas on its first call, which would cost every worker a third of a
second and 40 MB.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Ints = npt.NDArray[np.integer[Any]]


def offsets_of(lengths: Ints | Sequence[int]) -> npt.NDArray[np.int64]:
    """Where each item starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def numbers(values: npt.NDArray[Any]) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def lists(values: Ints, offsets: Ints) -> pa.Array:
    return pa.ListArray.from_arrays(numbers(_narrow(offsets)), numbers(values))


def strings(values: Sequence[str | None]) -> pa.Array:
    data = [value.encode("utf-8", "backslashreplace") if value else b"" for value in values]
    valid = None
    if None in values:
        valid = pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))
    offsets = pa.py_buffer(_narrow(offsets_of(list(map(len, data)))))
    return pa.Array.from_buffers(pa.string(), len(data), [valid, offsets, pa.py_buffer(b"".join(data))])


def view(array: pa.Array) -> Ints:
    """A numeric array without nulls, as NumPy sees the same memory."""
    dtype = np.dtype(str(array.type))
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def unnest(array: pa.Array) -> tuple[Ints, Ints]:
    """The flat values of a list array, and the length of each list."""
    offsets = view(array.offsets)
    return view(array.values)[offsets[0] : offsets[-1]], np.diff(offsets).astype(np.int64)


def _narrow(offsets: Ints) -> Ints:
    if offsets[-1] >= 2**31:
        raise OverflowError("a batch exceeds Arrow's 32-bit offsets")
    return offsets.astype(np.int32)
