"""Compile the inner loops of this package to machine code, with Numba.

A loop is an ordinary function, in the part of Python that Numba knows: numbers, NumPy arrays and tuples.

- A `@kernel` is called from Python. It is compiled for the types in its annotations, and cannot change its arguments.
- A `@helper` is called from kernels, and becomes part of them.

Importing Numba takes half a second and 100 MB, and compiling all kernels takes several seconds. So a process does
neither until it calls a kernel, and only workers do call them. The first to need a kernel compiles it into a cache on
disk. The others wait for that, and they and all later jobs read it from there.

Mind three things in a loop:

- An index is not checked, unless NUMBA_BOUNDSCHECK=1 is set.
- Mixing a signed with an unsigned 64-bit integer gives a float, which is why the constants for hashes are `np.uint64`.
- Passing an array to a helper can cost more than the work on a character, since its references are counted.
"""

import fcntl
import gc
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args

import numpy as np
import numpy.typing as npt
import xxhash

from pipeline.memory import release_memory
from pipeline.progress import log

P = ParamSpec("P")
R = TypeVar("R")

# The arrays that kernels take. Each has one dimension, and is contiguous.
Bytes = npt.NDArray[np.uint8]
Uint16s = npt.NDArray[np.uint16]
Uint32s = npt.NDArray[np.uint32]
Hashes = npt.NDArray[np.uint64]
Int64s = npt.NDArray[np.int64]
# What a kernel may return besides: a record of named counts for each document.
Records = npt.NDArray[np.void]

_FOLDER = Path(__file__).parent
# With NumPy's error model, a division is not checked for zero, which would keep a loop from being optimized.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}

# The helpers that Numba has not been told of yet.
_new_helpers: list[Callable[..., Any]] = []


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Let kernels call this function."""
    _new_helpers.append(function)
    return function


def kernel(function: Callable[..., R]) -> Callable[..., R]:
    """Make this function run as machine code. An array of another type than its annotation says is converted first."""
    dtypes = _parameter_dtypes(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        pairs = zip(arguments, dtypes, strict=True)
        converted = [value if dtype is None else np.ascontiguousarray(value, dtype) for value, dtype in pairs]
        return _machine_code(function)(*converted)

    return call


@cache
def _machine_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel, or read it from the cache."""
    import numba
    from numba.extending import register_jitable

    while _new_helpers:
        register_jitable(**_OPTIONS)(_new_helpers.pop())
    signature = tuple(
        numba.int64 if dtype is None else numba.types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C", readonly=True)
        for dtype in _parameter_dtypes(function)
    )
    if folder := _cache_folder():
        lock_path = folder / f"{function.__module__}.{function.__name__}.lock"
        # If the cache fails, as on a full disk, the kernel is compiled without it.
        with suppress(OSError), _first_alone(lock_path), _cached_in(folder):
            return _compile(function, signature, is_cached=True)
    return _compile(function, signature, is_cached=False)


def _compile(function: Callable[..., Any], signature: tuple[Any, ...], *, is_cached: bool) -> Callable[..., Any]:
    import numba

    code = numba.njit(signature, cache=is_cached, **_OPTIONS)(function)
    if code.stats.cache_misses:  # The compiler has left much garbage.
        gc.collect()
        release_memory()
    return code


def _parameter_dtypes(function: Callable[..., Any]) -> list[type[np.generic] | None]:
    """Return the type of the items of each parameter, or None for a parameter that is an `int`."""
    dtypes = []
    for name, annotation in function.__annotations__.items():
        if name != "return":
            # `NDArray[X]` is `ndarray[shape, dtype[X]]`, or in newer NumPy an alias with the one argument X.
            last_argument = None if annotation is int else get_args(annotation)[-1]
            dtypes.append(next(iter(get_args(last_argument)), last_argument))
    return dtypes


@contextmanager
def _first_alone(lock_path: Path) -> Iterator[None]:
    """Let one process run the block while the others wait. Once one has finished it, nobody waits any more."""
    with lock_path.open("a") as lock:
        with suppress(OSError):  # Some network file systems have no locks. Each process then compiles for itself.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if lock_path.stat().st_size:
            lock.close()
            yield
        else:
            yield
            lock.write("compiled")


@contextmanager
def _cached_in(folder: Path) -> Iterator[None]:
    """Set Numba's folder, which is a global setting, for a moment. A program that calls us may have its own."""
    import numba

    config: Any = numba.config
    usual_folder = config.CACHE_DIR
    config.CACHE_DIR = str(folder)
    try:
        yield
    finally:
        config.CACHE_DIR = usual_folder


@cache
def _cache_folder() -> Path | None:
    """Return a folder for the machine code that can be written to, if there is any.

    Its name is a hash of all that the code depends on. Numba alone would notice only changes to a kernel's own file,
    and so would go on using an outdated helper or constant from another one.
    """
    import numba
    from llvmlite import binding  # type: ignore[import-untyped]

    sources = [path.read_text("utf-8") for path in sorted(_FOLDER.glob("*.py"))]
    # The machines of a cluster may share the folder, and differ in their processors.
    processor = binding.get_host_cpu_name()
    inputs = [sources, sys.version, numba.__version__, processor, os.environ.get("NUMBA_BOUNDSCHECK")]
    name = f"tokenmill-{xxhash.xxh3_64_hexdigest(repr(inputs).encode())}"
    for parent in _places_for_the_cache():
        with suppress(OSError):
            with suppress(FileExistsError):
                (parent / name).mkdir(parents=True)
                # Only the process that made the folder gets here, so the user reads this once.
                log.info("compiling the code that reads words; this can take a minute, and later commands reuse it")
            tempfile.TemporaryFile(dir=parent / name).close()
            return parent / name
    return None


def _places_for_the_cache() -> Iterator[Path]:
    """Yield the folders that Numba would try, in its order. Last comes one for a read-only system without a home."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    yield _FOLDER / "__pycache__"
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if user_cache.is_absolute():  # "~" stays as it is for a user who has no home.
        yield user_cache / "numba"
    with suppress(OSError):
        private = Path(tempfile.gettempdir(), f"tokenmill-{os.getuid()}")
        private.mkdir(mode=0o700, exist_ok=True)
        # What lies in the cache gets run. So it must not be a folder or a link that another user has put there.
        status = private.lstat()
        if status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077:
            yield private
