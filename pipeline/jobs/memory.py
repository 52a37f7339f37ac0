"""Tell glibc's allocator how we use memory. With any other C library, these do nothing."""

import ctypes
from contextlib import suppress

import pyarrow as pa

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """A worker frees and takes the same few megabytes for every batch. Fresh pages would each cost a fault."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        pa.set_memory_pool(pa.system_memory_pool())
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 96 << 20)


def release_memory() -> None:
    """Give back what loading a tokenizer left free, or every forked worker would count it as its own."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
