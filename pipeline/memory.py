"""Tell glibc's allocator when to keep freed memory, and when to give it back."""

import ctypes
from contextlib import suppress

import pyarrow as pa

_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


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
