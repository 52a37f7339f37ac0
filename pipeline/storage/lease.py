"""A lock for buckets, which have none of their own.

The lock is a *lease*: a small object that names its holder, and the time at which the holder last renewed it. A thread
renews it for as long as the lock is held. If the holder is killed, the lease expires, and another process may take it.

A holder that was only paused can wake up after that, so two holders can overlap. That wastes work but harms no data,
because only one of them can win the conditional write that commits a result.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from pipeline.errors import BusyError, StorageError
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import PRIVATE, Storage, is_running
from pipeline.version import FORMAT_VERSION

PATH = f"{PRIVATE}/lease.json"
RENEW_SECONDS = 20
EXPIRE_SECONDS = 120


class _Lease(msgspec.Struct):
    """The stored lease. `holder` is a random id, and `renewed` a Unix time."""

    holder: str
    host: str
    pid: int
    renewed: float
    format_version: int = FORMAT_VERSION

    def is_live(self) -> bool:
        """Return whether the lease still holds. That of a dead process on this host is free at once."""
        # A time far in the future comes from a wrong clock, and must not keep the lease alive.
        if abs(time.time() - self.renewed) > EXPIRE_SECONDS:
            return False
        return self.host != socket.gethostname() or is_running(self.pid)


@contextmanager
def hold_lease(storage: Storage) -> Iterator[None]:
    """Hold the storage's lease, or raise BusyError if another process does."""
    holder = uuid.uuid4().hex
    other, version = _read_lease(storage)
    is_taken = other is not None and other.is_live()
    if is_taken or not _write_lease(storage, holder, version):
        user = f"process {other.pid} on {other.host}" if other else "another run"
        raise BusyError(
            f"{storage.root} is in use by {user}.",
            f"Run again when that run has ended. If it was killed, its lease lapses within {EXPIRE_SECONDS} s.",
        )
    released = threading.Event()
    threading.Thread(target=_keep_renewing, args=(storage, holder, released), daemon=True).start()
    try:
        yield
    finally:
        released.set()
        with suppress(StorageError):  # A lease that cannot be deleted expires by itself.
            lease, _ = _read_lease(storage)
            if lease and lease.holder == holder:
                storage.delete([PATH])


def _keep_renewing(storage: Storage, holder: str, released: threading.Event) -> None:
    while not released.wait(RENEW_SECONDS):
        with suppress(StorageError):
            lease, version = _read_lease(storage)
            if lease and lease.holder == holder:
                _write_lease(storage, holder, version)


def _read_lease(storage: Storage) -> tuple[_Lease | None, str | None]:
    """Return the lease, if there is a valid one, and the version of its object."""
    data, version = storage.read_versioned(PATH) or (None, None)
    return decode_or_none(data, _Lease), version


def _write_lease(storage: Storage, holder: str, version: str | None) -> bool:
    lease = _Lease(holder, socket.gethostname(), os.getpid(), time.time())
    return storage.swap(PATH, msgspec.json.encode(lease), version)
