"""Expand wildcards in local and remote paths.

`glob` and fsspec have functions for this. But they take a folder that they cannot list for an empty one, so a missing
permission or a network error would silently shrink the corpus. The functions here let such errors through.
"""

import fnmatch
import os
import re
from collections.abc import Iterator
from typing import Any

_WILDCARD = re.compile(r"[*?\[]")
# For these protocols, fsspec's `find` lists everything under a prefix in one series of requests, and raises on failure.
_PROTOCOLS_WITH_RELIABLE_FIND = {"s3", "hf", "gs", "gcs", "abfs"}


def local_matches(folder: str, steps: list[str]) -> Iterator[str]:
    """Yield the paths below a folder that match a pattern, which is given split at its slashes.

    As in a shell, a wildcard does not match a leading dot, and `**` matches any number of folders.
    """
    if not steps:
        yield folder
        return
    step, *later_steps = steps
    try:
        names = _matching_names(folder, step)
    except (FileNotFoundError, NotADirectoryError):
        return
    if step == "**" and later_steps:
        yield from local_matches(folder, later_steps)  # Here `**` matches no folder at all.
        for name in names:
            if os.path.isdir(os.path.join(folder, name)):
                yield from local_matches(os.path.join(folder, name), steps)
    else:
        for name in names:
            yield from local_matches(os.path.join(folder, name), later_steps)


def _matching_names(folder: str, step: str) -> list[str]:
    if not _WILDCARD.search(step):
        os.lstat(os.path.join(folder, step))  # This raises if there is no such entry.
        return [step]
    names = os.listdir(folder)
    if not step.startswith("."):
        names = [name for name in names if not name.startswith(".")]
    return fnmatch.filter(names, step)


def remote_matches(fs: Any, base: str, pattern: str) -> dict[str, Any]:
    """Return fsspec's details of each file that matches a pattern, by path. `base` is its part without wildcards."""
    from fsspec.utils import glob_translate

    # For `bucket/train-*.jsonl`, S3 can list just the names that start with `train-`.
    name_prefix = _WILDCARD.split(pattern[len(base) + 1 :])[0]
    if name_prefix and "s3" in _protocols(fs):
        files = fs.find(base, detail=True, prefix=name_prefix)
    else:
        files = files_under(fs, base)
    expression = re.compile(glob_translate(pattern))
    return {path: details for path, details in files.items() if expression.match(path)}


def files_under(fs: Any, path: str) -> dict[str, Any]:
    """Return fsspec's details of each file at or below a remote path, by its path."""
    if _protocols(fs) & _PROTOCOLS_WITH_RELIABLE_FIND:
        return dict(fs.find(path, detail=True))
    try:
        to_visit = [fs.info(path)]
    except FileNotFoundError:
        return {}
    files = {}
    while to_visit:
        entry = to_visit.pop()
        if entry["type"] != "directory":
            files[entry["name"]] = entry
            continue
        for child in fs.ls(entry["name"], detail=True):
            # Some file systems list a folder among its own entries.
            if child["name"].rstrip("/") != entry["name"].rstrip("/"):
                to_visit.append(child)
    return files


def _protocols(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
