"""Find the files of a dataset on the Hugging Face Hub.

There are two ways to name one:

- `corpus.dataset=NAME`. `dataset_files` asks the `datasets` library which files a config and a split have. We then read
  those files with our own readers, so nothing is converted or cached.
- `corpus.path=hf://...`, which is walked like any other URL.

Either way, all files are read at one commit, since a branch can move during a run. `datasets` resolves the commit in
the first case, and `CommitPins` in the second.
"""

import dataclasses
import os
import re
import shlex
from typing import Any, NamedTuple

from pipeline.config import CorpusConfig
from pipeline.errors import CorpusError
from pipeline.remote import filesystem, is_bucket, retry, retry_on_rate_limit

# The options of a dataset's card that change neither which records there are nor their text.
_HARMLESS_OPTIONS = {
    *("name", "version", "description", "data_dir", "data_files", "features", "columns"),
    *("batch_size", "block_size", "chunksize", "use_threads", "fragment_scan_options", "low_memory", "memory_map"),
}
# The `corpus.*` key that does the same as an option of a card, when it is given the same value.
_KEY_FOR_OPTION = {"sep": "delimiter", "delimiter": "delimiter", "field": "records_field", "encoding": "encoding"}
_MAX_REASON_CHARACTERS = 300


class _Setting(NamedTuple):
    key: str
    value: Any


# The `corpus.*` setting for each value of the option `sample_by`, which says what a document of plain text is.
_SETTING_FOR_SAMPLE_BY = {
    "line": _Setting("text_unit", "line"),
    "paragraph": _Setting("separator", ""),
    "document": _Setting("text_unit", "file"),
}


class DatasetFiles(NamedTuple):
    """A repository's root, and the files of one split: as local paths, or as `hf://` URLs of one commit."""

    root: str
    paths: list[str]


def dataset_files(corpus: CorpusConfig) -> DatasetFiles:
    """Return the files of the config and the split that the settings choose from `corpus.dataset`."""
    import datasets

    name = str(corpus.dataset)
    try:
        builder = retry_on_rate_limit(
            lambda: datasets.load_dataset_builder(name, corpus.config, revision=corpus.revision)
        )
    except Exception as error:  # `datasets` passes on the errors of the Hub client and of YAML, with no common base.
        reason = " ".join(str(error).split())[:_MAX_REASON_CHARACTERS] or type(error).__name__
        raise CorpusError(
            f"Cannot resolve corpus.dataset={name}: {reason}",
            "Check the name, corpus.config, corpus.revision, your network and HF_TOKEN.",
        ) from None

    files_by_split = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    split = corpus.split or "train"
    if not files_by_split.get(split):
        raise CorpusError(f"{name} has no split {split}.", f"Set corpus.split to one of: {', '.join(files_by_split)}.")
    _check_card_options(builder.config, corpus)
    paths = [str(file) for file in files_by_split[split]]
    hub_root = re.match(r"hf://datasets/[^@]+@[^/]+", paths[0])
    return DatasetFiles(hub_root[0] if hub_root else os.path.abspath(name), paths)


def _check_card_options(card: Any, corpus: CorpusConfig) -> None:
    """Raise an error unless our settings give the same texts as `load_dataset` would.

    A dataset's card (the header of its README) may set options for reading, such as a delimiter. They are not applied
    automatically. The error names the setting that matches one, if there is such a setting.
    """
    alternative = "To read its files without that option, give them as corpus.path."
    for option, value in _options_that_affect_texts(card).items():
        setting = _equivalent_setting(option, value)
        if setting is None:
            remedy = f"tokenmill has no such option. {alternative}"
        elif getattr(corpus, setting.key) != setting.value:
            remedy = f"Add corpus.{setting.key}={shlex.quote(setting.value)}. {alternative}"
        else:
            continue
        raise CorpusError(f"{corpus.dataset} is meant to be read with the option {option}={value!r}.", remedy)


def _options_that_affect_texts(card: Any) -> dict[str, Any]:
    defaults = type(card)()
    options = {}
    for field in dataclasses.fields(card):
        if field.name in _HARMLESS_OPTIONS:
            continue
        value = getattr(card, field.name)
        if repr(value) != repr(getattr(defaults, field.name)):  # Not every option's type can be compared.
            options[field.name] = value
    # This one counts even at its default: `datasets` reads plain text by the line, and our default is by the file.
    if hasattr(card, "sample_by"):
        options["sample_by"] = card.sample_by
    return options


def _equivalent_setting(option: str, value: Any) -> _Setting | None:
    if option == "sample_by":
        return _SETTING_FOR_SAMPLE_BY.get(value)
    if option in _KEY_FOR_OPTION:
        return _Setting(_KEY_FOR_OPTION[option], value)
    return None


class CommitPins:
    """Resolves each branch of a Hub repository to a commit, once, so that a listing sees one state of it."""

    def __init__(self) -> None:
        # For example, "datasets/org/name" maps to "datasets/org/name@COMMIT".
        self._pinned_roots: dict[str, str] = {}

    def pin(self, url: str) -> str:
        """Return a repository's URL with its commit in it. Any other URL is returned as it is."""
        if not url.startswith("hf://") or is_bucket(url):
            return url
        from huggingface_hub import HfApi

        fs, path = filesystem(url)
        parts = retry(url, lambda: fs.resolve_path(path))
        if parts.root not in self._pinned_roots:
            repository = retry(
                url, lambda: HfApi().repo_info(parts.repo_id, revision=parts.revision, repo_type=parts.repo_type)
            )
            root_without_revision = parts.root.partition("@")[0]
            self._pinned_roots[parts.root] = f"{root_without_revision}@{repository.sha}"
        return f"hf://{self._pinned_roots[parts.root]}/{parts.path}".rstrip("/")

    def unpin(self, url: str, given_url: str) -> str:
        """Return a pinned URL in the form that the user gave. A commit in a file's name would change with each push."""
        # In reverse order, `name@branch` is tried before `name`, which is its prefix.
        for root, pinned_root in sorted(self._pinned_roots.items(), reverse=True):
            if f"{url}/".startswith(f"hf://{pinned_root}/") and given_url.startswith(f"hf://{root}"):
                return url.replace(pinned_root, root, 1)
        return url
