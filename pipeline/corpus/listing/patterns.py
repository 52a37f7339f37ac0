"""Match a pattern against listings that raise. `glob` and fsspec take a folder that they cannot list for empty."""

import fnmatch
import os
import re
from collections.abc import Iterator
from typing import Any

_WILDCARD = re.compile(r"[*?\[]")
# These list all that lies under a prefix with one series of requests, and raise if it fails.
_FLAT = {"s3", "hf", "gs", "gcs", "abfs"}


def local_matches(folder: str, steps: list[str]) -> Iterator[str]:
    """As in a shell, a wildcard matches no leading dot, and `**` any number of folders."""
    if not steps:
        yield folder
        return
    step, *rest = steps
    try:
        if not _WILDCARD.search(step):
            os.lstat(os.path.join(folder, step))
            names = [step]
        else:
            names = [name for name in os.listdir(folder) if step.startswith(".") or not name.startswith(".")]
            names = fnmatch.filter(names, step)
    except (FileNotFoundError, NotADirectoryError):
        return
    if step == "**" and rest:
        yield from local_matches(folder, rest)
        names = [name for name in names if os.path.isdir(os.path.join(folder, name))]
        rest = steps
    for name in names:
        yield from local_matches(os.path.join(folder, name), rest)


def _protocols(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def files_under(fs: Any, path: str) -> dict[str, Any]:
    """What the file system says of each file, by its path."""
    if _protocols(fs) & _FLAT:
        return dict(fs.find(path, detail=True))
    try:
        left = [fs.info(path)]
    except FileNotFoundError:
        return {}
    files = {}
    while left:
        entry = left.pop()
        if entry["type"] == "directory":
            inner = fs.ls(entry["name"], detail=True)
            left += [item for item in inner if item["name"].rstrip("/") != entry["name"].rstrip("/")]
        else:
            files[entry["name"]] = entry
    return files


def remote_matches(fs: Any, base: str, pattern: str) -> dict[str, Any]:
    from fsspec.utils import glob_translate

    prefix = _WILDCARD.split(pattern[len(base) + 1 :])[0]
    files = fs.find(base, detail=True, prefix=prefix) if prefix and "s3" in _protocols(fs) else files_under(fs, base)
    fits = re.compile(glob_translate(pattern)).match
    return {name: entry for name, entry in files.items() if fits(name)}
