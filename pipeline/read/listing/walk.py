"""Enumerate the files under one entry of `corpus.path`: a file, a folder, a wildcard pattern or a URL.

A walk gives the files, and the *root* to which their names are relative: the folder itself, the folder of a single
file, or the part of a pattern before its wildcards.

On the way it passes over what can be judged from one name, and does not descend into such folders: whatever is hidden,
temporary or excluded, and any output of tokenmill itself. `files.py` makes the decisions that need all files.

A local tree is walked folder by folder. A remote one is listed in one go, and each file's path is checked afterwards.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from stat import S_ISDIR, S_ISREG
from typing import Any, NamedTuple

from pipeline.config import MARKER, CorpusConfig
from pipeline.errors import CorpusError, redact
from pipeline.read.listing.hub import CommitPins
from pipeline.read.listing.names import EXCLUDED, PassedOver, base_name, why_not_data
from pipeline.read.listing.patterns import files_under, local_matches, remote_matches
from pipeline.read.shard import local_stamp, remote_stamp
from pipeline.remote import filesystem, is_bucket, is_http, is_url, retry

# A folder with one of these names belongs to a table format in which only the log says which files are current.
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
# The file in which `datasets.save_to_disk` lists a dataset's data files.
_SAVED_DATASET_STATE = "state.json"
# The reason for passing over a folder that has the file `MARKER`, which tokenmill puts into all that it writes.
_TOKENMILL_OUTPUT = "tokenmill output"


@dataclass(frozen=True)
class FoundFile:
    """A file that a walk has found.

    Attributes:
        location: The path or URL at which it is read.
        display_path: The location without credentials or a pinned commit. Its name in the output comes from this.
        real_path: The location with links resolved, which is the same for all names of one file.
        size: Its size in bytes, or 0 if a web server does not say.
        stamp: A string that changes whenever the content may have changed (see `read/shard.py`).
        named: Whether the user gave this very file, and not a folder or a pattern.
    """

    location: str
    display_path: str
    real_path: str
    size: int
    stamp: str
    named: bool = False


class Walk(NamedTuple):
    root: str
    files: list[FoundFile]


class _RemoteListing(NamedTuple):
    """fsspec's details of each file by its path, and the part of the requested path that has no wildcards."""

    files: dict[str, Any]
    base: str


class Walker:
    """Walks the entries of `corpus.path`, one after the other.

    Attributes:
        passed_over: What all walks so far have left out.
        found_splits: Whether `corpus.split` has been applied to a saved `DatasetDict`.
    """

    def __init__(self, corpus: CorpusConfig) -> None:
        self.passed_over: PassedOver = defaultdict(list)
        self.found_splits = False
        self._corpus = corpus
        # An excluded path may also be relative to the working directory, as the shell completes it.
        existing_paths = [os.path.abspath(pattern) for pattern in corpus.exclude if os.path.lexists(pattern)]
        self._exclude = [*corpus.exclude, *existing_paths]
        self._pins = CommitPins()
        self._root = ""  # The root of the current walk. Each way of walking sets it before it yields a file.

    def walk(self, given: str) -> Walk:
        """Return the root and the files of one path or URL, as the user gave it."""
        # The root is known only once the generator has run, so the files are collected first.
        files = list(self._walk_remote(given) if is_url(given) else self._walk_local(given))
        return Walk(self._root, files)

    # What is passed over

    def _relative(self, path: str) -> str:
        return path[len(self._root) :].lstrip("/")

    def _passes_over(self, path: str, *, named: bool = False) -> bool:
        """Return whether a file or folder is left out for its name, and if so note the reason."""
        relative = self._relative(path)
        name = base_name(path)
        reason = why_not_data(self._corpus, self._exclude, relative, path, named=named)
        if name in _TABLE_LOGS and reason != EXCLUDED:
            raise CorpusError(
                f"{relative} is the log of a {_TABLE_LOGS[name]} table, whose files also hold deleted and old rows.",
                f"Export the table as plain Parquet. To read every file all the same, set corpus.exclude={name}.",
            )
        if reason:
            self.passed_over[reason].append(relative)
        return bool(reason)

    def _passes_over_any_step(self, path: str, is_output: Callable[[str], bool]) -> bool:
        """Return whether a file, or any folder between it and the root, is left out.

        This is for a file that was not reached folder by folder, but from a pattern or a remote listing.
        """
        current = self._root.rstrip("/")
        for name in self._relative(path).split("/"):
            if is_output(current):
                self._note_output(current)
                return True
            current = f"{current}/{name}"
            if self._passes_over(current):
                return True
        return False

    def _note_output(self, folder: str) -> None:
        self.passed_over[_TOKENMILL_OUTPUT].append(self._relative(folder) or ".")

    # Local paths

    def _walk_local(self, given: str) -> Iterator[FoundFile]:
        path = os.path.abspath(os.path.expanduser(given.removeprefix("file://")))
        if os.path.isdir(path):
            self._root = path
            yield from self._visit_folder(path, os.path.realpath(path), ancestors=frozenset())
        elif os.path.lexists(path):
            self._root = os.path.dirname(path)
            if not self._passes_over(path, named=True):
                yield from self._visit(path, os.path.realpath(path), ancestors=frozenset(), named=True)
        else:
            yield from self._walk_local_pattern(path, given)

    def _walk_local_pattern(self, pattern: str, given: str) -> Iterator[FoundFile]:
        # The longest leading part that exists is taken literally, since a folder may have brackets in its name.
        self._root = pattern
        while not os.path.isdir(self._root):
            self._root = os.path.dirname(self._root)
        try:
            paths = sorted(set(local_matches(self._root, self._relative(pattern).split("/"))))
        except OSError as error:
            raise _unreadable_error(self._relative(error.filename) or error.filename, error) from None
        if not paths:
            raise _missing_error(given)
        for path in paths:
            if not self._passes_over_any_step(path, is_output=lambda folder: os.path.exists(f"{folder}/{MARKER}")):
                yield from self._visit(path, os.path.realpath(path), ancestors=frozenset())

    def _visit(
        self, path: str, real_path: str, ancestors: frozenset[str], *, named: bool = False
    ) -> Iterator[FoundFile]:
        """Yield the file at this path, or the files below it. `ancestors` has the real paths of the folders above."""
        try:
            stat = os.stat(path)
        except OSError as error:
            # A broken link may point into a missing mount, and is an error. A file that was just deleted is not.
            if os.path.lexists(path):
                raise _unreadable_error(self._relative(path), error) from None
            return
        if S_ISDIR(stat.st_mode):
            yield from self._visit_folder(path, real_path, ancestors)
        elif S_ISREG(stat.st_mode):
            yield FoundFile(path, path, real_path, stat.st_size, local_stamp(stat), named)
        else:
            self.passed_over["not a regular file"].append(self._relative(path))

    def _visit_folder(self, path: str, real_path: str, ancestors: frozenset[str]) -> Iterator[FoundFile]:
        if real_path in ancestors:  # A link has led back up the tree.
            return
        try:
            with os.scandir(path) as scan:
                entries = {entry.name: entry for entry in scan}
        except OSError as error:
            raise _unreadable_error(self._relative(path) or path, error) from None
        if MARKER in entries:
            self._note_output(path)
            return
        dataset_entries = self._saved_dataset_entries(path, entries.keys())
        ancestors |= {real_path}
        for name, entry in sorted(entries.items()):
            if self._passes_over(entry.path):
                continue
            if dataset_entries is not None and name not in dataset_entries:
                self.passed_over["not part of the saved dataset"].append(self._relative(entry.path))
                continue
            # `realpath` makes a system call for each step of a path, so it is used only for links.
            entry_real_path = os.path.realpath(entry.path) if entry.is_symlink() else f"{real_path}/{name}"
            yield from self._visit(entry.path, entry_real_path, ancestors)

    def _saved_dataset_entries(self, folder: str, names: Collection[str]) -> set[str] | None:
        """If `datasets.save_to_disk` wrote this folder, return the names in it to read. Otherwise return None.

        Of a `DatasetDict`, that is the folder of `corpus.split`. Of a `Dataset`, it is the files that its state lists,
        since files of an earlier save may still lie beside them.
        """
        if "dataset_dict.json" in names and self._corpus.split:
            wanted = {self._corpus.split}
            self.found_splits = True
        elif _SAVED_DATASET_STATE in names and "dataset_info.json" in names:
            wanted = _files_in_saved_state(f"{folder}/{_SAVED_DATASET_STATE}")
        else:
            return None
        if missing := sorted(wanted - set(names)):
            raise CorpusError(
                f"The saved dataset {folder} has no {missing[0]}.", "Check corpus.split, or save the dataset again."
            )
        return wanted

    # URLs

    def _walk_remote(self, given: str) -> Iterator[FoundFile]:
        try:
            # The URLs of a `corpus.dataset` already have their commit.
            url = given if self._corpus.dataset else self._pins.pin(given)
            fs, path = filesystem(url)
            if is_bucket(url):
                fs.invalidate_cache()
            if is_http(url):  # A web server cannot be listed, so the URL is one file.
                self._root = redact(url).rpartition("/")[0]
                details = retry(url, lambda: fs.info(path))
                yield FoundFile(url, redact(url), url, details["size"] or 0, remote_stamp(details), named=True)
                return
            listing = self._list_remote(url, fs, path)
        except FileNotFoundError:
            raise _missing_error(given) from None
        if not listing.files:
            raise _missing_error(given)
        yield from self._choose_remote_files(listing, given, url, path)

    def _list_remote(self, url: str, fs: Any, path: str) -> _RemoteListing:
        """List a remote path. It is taken literally first, and as a pattern only if that finds nothing."""
        if self._corpus.dataset:
            # A dataset names each of its files, and `info` answers for a whole folder from one cached listing.
            files = retry(url, lambda: {path: fs.info(path)})
        else:
            files = retry(url, lambda: files_under(fs, path))
        base = re.sub(r"/[^/]*[*?\[].*", "", path, flags=re.DOTALL)  # Up to the first step with a wildcard.
        if files or base == path:
            return _RemoteListing(files, base=path)
        return _RemoteListing(retry(url, lambda: remote_matches(fs, base, path)), base)

    def _choose_remote_files(self, listing: _RemoteListing, given: str, url: str, path: str) -> Iterator[FoundFile]:
        """Set the root, and yield the files that are not passed over.

        `given` is what the user wrote, `url` is that with any Hub commit pinned, and `path` is fsspec's form of `url`.
        """
        url_prefix = _url_prefix(url, path)

        def display_path_of(name: str) -> str:
            return self._pins.unpin(redact(url_prefix) + name, given)

        named = list(listing.files) == [path]
        self._root = display_path_of(path.rpartition("/")[0] if named else listing.base)
        markers = [name for name in listing.files if name.endswith(f"/{MARKER}")]
        outputs = {display_path_of(marker.removesuffix(f"/{MARKER}")) for marker in markers}
        for name, details in sorted(listing.files.items()):
            # Some tools stand in for a folder with an empty object whose name ends in a slash.
            if details["type"] != "file" or name.endswith("/"):
                continue
            display_path = display_path_of(name)
            if named:
                is_left_out = self._passes_over(display_path, named=True)
            else:
                is_left_out = self._passes_over_any_step(display_path, is_output=outputs.__contains__)
            if not is_left_out:
                stamp = remote_stamp(details)
                yield FoundFile(url_prefix + name, display_path, display_path, details["size"], stamp, named)


def _url_prefix(url: str, path: str) -> str:
    """Return what must stand before one of fsspec's paths to make it a URL again.

    For some schemes fsspec keeps the host in the path, and the prefix is just `s3://`. For others it drops the host and
    the user, and the prefix is `sftp://user@host`.
    """
    trimmed_url = url.rstrip("/")
    if trimmed_url.endswith(path):
        return trimmed_url.removesuffix(path)
    return url.partition("://")[0] + "://"


def _files_in_saved_state(state_path: str) -> set[str]:
    try:
        with open(state_path, "rb") as file:
            return {entry["filename"] for entry in json.load(file)["_data_files"]}
    except (ValueError, KeyError, TypeError):
        raise CorpusError(f"{state_path} is corrupt.", "Save the dataset again.") from None


def _missing_error(given: str) -> CorpusError:
    remedy = "Check the path and its mount."
    if "," in given:
        remedy += " For several, write corpus.path=[a,b]."
    return CorpusError(f"corpus.path={given} does not exist, or matches nothing.", remedy)


def _unreadable_error(name: str, error: OSError) -> CorpusError:
    return CorpusError(
        f"Cannot read {name}: {error.strerror}.",
        "Check its permissions, or its target if it is a link. Or leave it out with corpus.exclude.",
    )
