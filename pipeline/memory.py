"""Tell glibc's allocator when to keep freed memory, and when to give it back to the system.

Both functions only tune speed and memory use. With another C library, which lacks these calls, they do nothing.
"""

import ctypes
from contextlib import suppress

import pyarrow as pa

# The numbers of two parameters of `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Make this process reuse the memory that it frees.

    A worker frees and allocates the same few megabytes for every batch. By default those go back to the system each
    time, and every page of them then costs a page fault again.
    """
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        # Arrow has an allocator of its own, to which these settings would not apply.
        pa.set_memory_pool(pa.system_memory_pool())
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # Blocks below this size come from the heap, where they can be reused.
        mallopt(_M_TRIM_THRESHOLD, 96 << 20)  # The heap shrinks only when this much at its end is free.


def release_memory() -> None:
    """Give free memory back to the system.

    Loading a tokenizer leaves much of it. Call this before forking, or it would count towards the size of every worker.
    """
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
