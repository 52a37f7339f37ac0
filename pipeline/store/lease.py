"""A lock for object stores, which have none: an object that its holder keeps renewing.

It only spares work. Two holders can overlap (after a long pause, say), and then the conditional
commit still lets just one of them publish.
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
from pipeline.store.scratch import is_running
from pipeline.store.storage import PRIVATE, Storage
from pipeline.store.stored import decode_or_none
from pipeline.version import FORMAT_VERSION

PATH = f"{PRIVATE}/lease.json"
RENEW_SECONDS = 20
EXPIRE_SECONDS = 120


class _Lease(msgspec.Struct):
    holder: str
    host: str
    pid: int
    renewed: float
    format_version: int = FORMAT_VERSION

    def is_live(self) -> bool:
        is_fresh = abs(time.time() - self.renewed) <= EXPIRE_SECONDS
        return is_fresh and (self.host != socket.gethostname() or is_running(self.pid))


@contextmanager
def lease(storage: Storage) -> Iterator[None]:
    holder = uuid.uuid4().hex

    def present() -> tuple[_Lease | None, str | None]:
        stored = storage.read_versioned(PATH)
        return (decode_or_none(stored[0], _Lease), stored[1]) if stored else (None, None)

    def write(version: str | None) -> bool:
        mine = _Lease(holder, socket.gethostname(), os.getpid(), time.time())
        return storage.swap(PATH, msgspec.json.encode(mine), version)

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(StorageError):
                current, version = present()
                if current and current.holder == holder:
                    write(version)

    other, version = present()
    if (other and other.is_live()) or not write(version):
        raise BusyError(
            f"{storage.root} is in use by {f'process {other.pid} on {other.host}' if other else 'another run'}.",
            f"Run again when that run has ended. If it was killed, its lease lapses within {EXPIRE_SECONDS} s.",
        )
    done = threading.Event()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with suppress(StorageError):
            current, _ = present()
            if current and current.holder == holder:
                storage.delete([PATH])
