"""Enumerate the files under a local path, a URL or a dataset on the Hub, leaving out what is not data."""

import dataclasses
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from stat import S_ISDIR, S_ISREG
from typing import Any

from pipeline.config import MARKER, CorpusConfig
from pipeline.corpus.listing.names import why_not_data
from pipeline.corpus.listing.patterns import files_under, local_matches, remote_matches
from pipeline.corpus.shard import local_stamp, remote_stamp
from pipeline.errors import CorpusError, redact
from pipeline.remote import filesystem, is_bucket, is_http, is_url, patiently, retry

# Options of a card that change neither which records there are nor their text.
_HARMLESS = {
    *("name", "version", "description", "data_dir", "data_files", "features", "columns"),
    *("batch_size", "block_size", "chunksize", "use_threads", "fragment_scan_options", "low_memory", "memory_map"),
}
_BY_UNIT = {"line": ("text_unit", "line"), "paragraph": ("separator", ""), "document": ("text_unit", "file")}
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_SAVED_DATASET = "state.json"


class Pins:
    """A branch can move during a run. So each is resolved once, and only that commit is read."""

    def __init__(self) -> None:
        self._roots: dict[str, str] = {}

    def pinned(self, url: str) -> str:
        if not url.startswith("hf://") or is_bucket(url):
            return url
        from huggingface_hub import HfApi

        fs, path = filesystem(url)
        place = retry(url, lambda: fs.resolve_path(path))
        if place.root not in self._roots:
            about = retry(
                url, lambda: HfApi().repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type)
            )
            self._roots[place.root] = f"{place.root.partition('@')[0]}@{about.sha}"
        return f"hf://{self._roots[place.root]}/{place.path}".rstrip("/")

    def as_given(self, url: str, given: str) -> str:
        """A pinned URL without its commit, which must stay out of the sources' names."""
        for root, pinned in sorted(self._roots.items(), reverse=True):
            if f"{url}/".startswith(f"hf://{pinned}/") and given.startswith(f"hf://{root}"):
                return url.replace(pinned, root, 1)
        return url


def data_files(corpus: CorpusConfig) -> tuple[str, list[str]]:
    """The repository's root and the files of one config and split, as paths or as hf:// URLs of one commit."""
    import datasets

    name = str(corpus.dataset)
    split = corpus.split or "train"
    try:
        builder = patiently(lambda: datasets.load_dataset_builder(name, corpus.config, revision=corpus.revision))
    except Exception as error:  # `datasets` passes on the errors of the Hub client and of YAML
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise CorpusError(
            f"Cannot resolve corpus.dataset={name}: {reason}",
            "Check the name, corpus.config, corpus.revision, your network and HF_TOKEN.",
        ) from None
    splits = {str(key): [str(file) for file in files] for key, files in (builder.config.data_files or {}).items()}
    if not splits.get(split):
        raise CorpusError(f"{name} has no split {split}.", f"Set corpus.split to one of: {', '.join(splits)}.")
    _check_card(builder.config, corpus)
    root = re.match(r"hf://datasets/[^@]+@[^/]+", splits[split][0])
    return root[0] if root else os.path.abspath(name), splits[split]


def _check_card(card: Any, corpus: CorpusConfig) -> None:
    """`load_dataset` applies the options of a dataset's card. We give its texts, or say what stands in the way."""
    defaults = type(card)()
    options = {
        field.name: value
        for field in dataclasses.fields(card)
        if field.name not in _HARMLESS
        and repr(value := getattr(card, field.name)) != repr(getattr(defaults, field.name))
    }
    if hasattr(card, "sample_by"):  # it reads plain text by the line, unless told otherwise
        options["sample_by"] = card.sample_by
    for option, value in options.items():
        ours = {"sep": "delimiter", "delimiter": "delimiter", "field": "records_field", "encoding": "encoding"}
        key, wanted = _BY_UNIT.get(value, ("", "")) if option == "sample_by" else (ours.get(option, ""), value)
        if key and getattr(corpus, key, None) == wanted:
            continue
        as_it_lies = "To read its files as they lie, give them as corpus.path."
        raise CorpusError(
            f"{corpus.dataset} is meant to be read with the option {option}={value!r}.",
            f"Add corpus.{key}={shlex.quote(wanted)}. {as_it_lies}"
            if key
            else f"tokenmill has no such option. {as_it_lies}",
        )


@dataclass(frozen=True)
class Found:
    """A file, read at `location` and known by `shown`. `real` is the same for all names of one file.

    It is `named` if the user gave it by name.
    """

    location: str
    shown: str
    real: str
    size: int
    stamp: str
    named: bool = False


class Walker:
    """Finds the files of one `corpus.path` entry, and notes in `passed_over` what it leaves out."""

    def __init__(self, corpus: CorpusConfig) -> None:
        self.passed_over: dict[str, list[str]] = defaultdict(list)
        self._corpus = corpus
        self._split = corpus.split
        self.found_splits = False
        # A path as the shell completes it counts too.
        self._exclude = [*corpus.exclude, *(os.path.abspath(p) for p in corpus.exclude if os.path.lexists(p))]
        self._root = ""
        self._pins = Pins()
        self._is_dataset = bool(corpus.dataset)

    def walk(self, path: str) -> tuple[str, list[Found]]:
        """The folder that sources are relative to, and the files."""
        if is_url(path):
            found = list(self._remote(path))
        else:
            found = list(self._local(os.path.abspath(os.path.expanduser(path.removeprefix("file://"))), path))
        return self._root, found

    def _relative(self, path: str) -> str:
        return path[len(self._root) :].lstrip("/")

    def _skips(self, path: str, *, named: bool = False) -> bool:
        relative = self._relative(path)
        name = path.rpartition("/")[2]
        reason = why_not_data(self._corpus, self._exclude, relative, path, named=named)
        if name in _TABLE_LOGS and reason != "excluded":
            raise CorpusError(
                f"{relative} is the log of a {_TABLE_LOGS[name]} table, whose files also hold deleted and old rows.",
                f"Export the table as plain Parquet. To read every file all the same, set corpus.exclude={name}.",
            )
        if reason:
            self.passed_over[reason].append(relative)
        return bool(reason)

    def _local(self, path: str, given: str) -> Iterator[Found]:
        if os.path.isdir(path):
            self._root = path
            yield from self._folder(path, os.path.realpath(path), frozenset())
        elif os.path.lexists(path):
            self._root = os.path.dirname(path)
            if not self._skips(path, named=True):
                yield from self._entry(path, os.path.realpath(path), frozenset(), named=True)
        else:
            # The longest prefix that exists is taken literally: folders may have brackets in their names.
            self._root = path
            while not os.path.isdir(self._root):
                self._root = os.path.dirname(self._root)
            try:
                found = sorted(set(local_matches(self._root, self._relative(path).split("/"))))
            except OSError as error:
                raise _unreadable(self._relative(error.filename) or error.filename, error) from None
            if not found:
                raise _missing(given)
            for match in found:
                if self._clear_way(match, lambda folder: os.path.exists(f"{folder}/{MARKER}")):
                    yield from self._entry(match, os.path.realpath(match), frozenset())

    def _clear_way(self, path: str, is_output: Any) -> bool:
        """Whether neither the file nor any folder between it and the root is to be left out."""
        place = self._root.rstrip("/")
        for name in self._relative(path).split("/"):
            if is_output(place):
                self.passed_over["tokenmill output"].append(self._relative(place) or ".")
                return False
            place = f"{place}/{name}"
            if self._skips(place):
                return False
        return True

    def _entry(self, path: str, real: str, above: frozenset[str], *, named: bool = False) -> Iterator[Found]:
        try:
            stat = os.stat(path)
        except OSError as error:
            if os.path.lexists(path):  # a broken link may be a missing mount; a deleted file is just gone
                raise _unreadable(self._relative(path), error) from None
            return
        if S_ISDIR(stat.st_mode):
            yield from self._folder(path, real, above)
        elif S_ISREG(stat.st_mode):
            yield Found(path, path, real, stat.st_size, local_stamp(stat), named)
        else:
            self.passed_over["not a regular file"].append(self._relative(path))

    def _folder(self, path: str, real: str, above: frozenset[str]) -> Iterator[Found]:
        if real in above:
            return  # a link back up
        try:
            with os.scandir(path) as scan:
                entries = {entry.name: entry for entry in scan}
        except OSError as error:
            raise _unreadable(self._relative(path) or path, error) from None
        if MARKER in entries:
            self.passed_over["tokenmill output"].append(self._relative(path) or ".")
            return
        wanted = self._dataset_members(path, entries.keys())
        above |= {real}
        for name, entry in sorted(entries.items()):
            if self._skips(entry.path):
                continue
            if wanted is not None and name not in wanted:
                self.passed_over["not part of the saved dataset"].append(self._relative(entry.path))
                continue
            inner = os.path.realpath(entry.path) if entry.is_symlink() else f"{real}/{name}"
            yield from self._entry(entry.path, inner, above)

    def _dataset_members(self, folder: str, names: Any) -> set[str] | None:
        """In a folder of `save_to_disk`, the files or the split that belong to the dataset."""
        if "dataset_dict.json" in names and self._split:
            wanted = {self._split}
            self.found_splits = True
        elif _SAVED_DATASET in names and "dataset_info.json" in names:
            try:
                with open(f"{folder}/{_SAVED_DATASET}", "rb") as file:
                    wanted = {entry["filename"] for entry in json.load(file)["_data_files"]}
            except (ValueError, KeyError, TypeError):
                raise CorpusError(f"{folder}/{_SAVED_DATASET} is corrupt.", "Save the dataset again.") from None
        else:
            return None
        if missing := sorted(wanted - set(names)):
            raise CorpusError(
                f"The saved dataset {folder} has no {missing[0]}.", "Check corpus.split, or save the dataset again."
            )
        return wanted

    def _remote(self, given: str) -> Iterator[Found]:
        prefix = given.partition("://")[0] + "://"
        try:
            url = given if self._is_dataset else self._pins.pinned(given)
            fs, path = filesystem(url)
            if is_bucket(url):
                fs.invalidate_cache()
            if is_http(url):
                self._root = redact(url).rpartition("/")[0]
                info = retry(url, lambda: fs.info(path))
                yield Found(url, redact(url), url, info["size"] or 0, remote_stamp(info), named=True)
                return
            base = re.sub(r"/[^/]*[*?\[].*", "", path, flags=re.DOTALL)
            # A dataset names each file, and `info` answers for all of a folder's from one listing.
            files = retry(url, lambda: {path: fs.info(path)} if self._is_dataset else files_under(fs, path))
            if not files and base != path:
                files = retry(url, lambda: remote_matches(fs, base, path))
            else:
                base = path
        except FileNotFoundError:
            raise _missing(given) from None
        if not files:
            raise _missing(given)
        named = list(files) == [path]
        # fsspec drops a URL's host and user from the path for some schemes, and keeps it for others.
        prefix = url.rstrip("/").removesuffix(path) if url.rstrip("/").endswith(path) else prefix

        def shown(name: str) -> str:
            return self._pins.as_given(redact(prefix) + name, given)

        self._root = shown(path.rpartition("/")[0] if named else base)
        outputs = {shown(name.removesuffix(f"/{MARKER}")) for name in files if name.endswith(f"/{MARKER}")}
        for name, info in sorted(files.items()):
            if info["type"] != "file" or name.endswith("/"):
                continue
            place = shown(name)
            wanted = not self._skips(place, named=True) if named else self._clear_way(place, outputs.__contains__)
            if wanted:
                yield Found(prefix + name, place, place, info["size"], remote_stamp(info), named)


def _missing(path: str) -> CorpusError:
    remedy = "Check the path and its mount." + (" For several, write corpus.path=[a,b]." if "," in path else "")
    return CorpusError(f"corpus.path={path} does not exist, or matches nothing.", remedy)


def _unreadable(name: str, error: OSError) -> CorpusError:
    return CorpusError(f"Cannot read {name}: {error.strerror}.", "Mend it, or leave it out with corpus.exclude.")
