"""Compare and swap for a file on a disk: replace it only if nobody else has changed it since it was read.

A file system has no such call. Checking the version and then renaming is not enough, since another writer can come
between the two. A lock would close that gap, but on many clusters a lock holds on one machine only. So we use hard
links, which the file server creates atomically:

1. Write the new content to a scratch file, the *offer*.
2. Take a numbered *ticket* for this change, by linking to the first free name of `CHANGE.0`, `CHANGE.1` and so on.
   CHANGE is a hash of the file's path and expected version, so rivals for one change draw from one series. A ticket
   holds the name of its offer. Delete the offers of all earlier tickets.
3. Check the file's version.
4. Rename the offer into place.

Say that A has ticket 0, and B comes later. B finds that ticket, and deletes A's offer. If B is in time, A's rename
fails, and A starts again. If B is too late, A has replaced the file, and B's check fails. So only one of them wins. A
writer that is paused or killed blocks nobody, and leaves only a ticket and a scratch file.

On a disk without hard links, steps 3 and 4 are done under a file lock instead.
"""

import fcntl
import os
import random
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from pipeline.storage.disk_support import NO_LOCKS, make_folder, no_safe_commit, sync, try_hard_link
from pipeline.storage.storage import PRIVATE, Storage, stage

_LONGEST_PAUSE_SECONDS = 0.05


def compare_and_swap(storage: Storage, folder: Path, path: str, data: bytes, version: str | None) -> bool:
    """Do `Storage.swap` for a storage whose files lie in `folder`."""
    target = folder / path
    make_folder(target.parent)
    while True:
        offer = stage(storage, data)
        sync(offer)
        tickets = _take_ticket(storage, folder, f"{path} {version}", offer)
        if tickets is None:
            return _rename_under_lock(storage, folder, path, offer, version)
        try:
            is_swapped = _rename_if_unchanged(storage, folder, path, offer, version)
        except FileNotFoundError:
            if offer.exists():
                raise
            # A later writer has deleted our offer. The pause keeps two writers from doing that to each other forever.
            time.sleep(random.random() * _LONGEST_PAUSE_SECONDS)
            continue
        for ticket in tickets:
            ticket.unlink(missing_ok=True)
        return is_swapped


def _take_ticket(storage: Storage, folder: Path, change: str, offer: Path) -> list[Path] | None:
    """Take the next ticket for a change, and delete the offers of the earlier ones.

    Returns all tickets up to ours, or None if the disk has no hard links. The folder is never listed, because NFS
    may answer a listing from a stale cache.
    """
    ticket_folder = folder / PRIVATE / "offers"
    make_folder(ticket_folder)
    change_id = xxhash.xxh3_64_hexdigest(change.encode())
    content = stage(storage, offer.name.encode())
    tickets: list[Path] = []
    while True:
        ticket = ticket_folder / f"{change_id}.{len(tickets)}"
        tickets.append(ticket)
        try:
            is_linked = try_hard_link(content, ticket)
        except FileExistsError:
            _delete_offer_of(ticket, offer.parent)
        else:
            content.unlink()
            return tickets if is_linked else None


def _delete_offer_of(ticket: Path, scratch_folder: Path) -> None:
    # After a power failure, a ticket may be empty or hold null bytes.
    with suppress(FileNotFoundError, IsADirectoryError):
        offer_name = ticket.read_text(errors="replace").strip("\0")
        os.unlink(scratch_folder / os.path.basename(offer_name))


def _rename_under_lock(storage: Storage, folder: Path, path: str, offer: Path, version: str | None) -> bool:
    # This is not the lock of `Storage.exclusive`, which the caller or a long run may be holding.
    with (folder / PRIVATE / "swap.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno in NO_LOCKS:
                raise no_safe_commit(storage.root) from None
            raise
        return _rename_if_unchanged(storage, folder, path, offer, version)


def _rename_if_unchanged(storage: Storage, folder: Path, path: str, offer: Path, version: str | None) -> bool:
    target = folder / path
    sync(target.parent)  # Opening a folder makes NFS drop what it has cached of it.
    _, present_version = storage.read_versioned(path) or (None, None)
    if present_version != version:
        offer.unlink(missing_ok=True)
        return False
    os.replace(offer, target)
    sync(target.parent)
    return True
