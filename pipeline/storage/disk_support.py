"""File system calls that the disk modules share: flushing, and finding out what a disk cannot do.

Disks differ. exFAT and buckets that are mounted through FUSE have no hard links, and often no symbolic links.
Some network file systems have no locks. They say so only when the call is tried, each with an error number of its own.
"""

import errno
import os
from pathlib import Path

from pipeline.errors import RefusedError

NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EMLINK, errno.EINVAL)
_NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in _NO_FOLDER_SYNC and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, so that they survive a power failure."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def try_hard_link(source: Path, link: Path) -> bool:
    """Create a hard link. Returns False if the disk has none, and raises FileExistsError if the name is taken."""
    try:
        os.link(source, link)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        return False
    return True


def no_safe_commit(root: str) -> RefusedError:
    return RefusedError(
        f"The disk under {root} has neither hard links nor file locks, so two runs could overwrite each other.",
        "Use a disk that has one of them, or give a bucket by its s3:// URL.",
    )
