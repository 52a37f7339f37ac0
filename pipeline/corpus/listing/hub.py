"""Corpora on the Hub: pin a URL to one commit, and resolve a dataset repository to its data files."""

import dataclasses
import os
import re
import shlex
from typing import Any

from pipeline.config import CorpusConfig
from pipeline.errors import CorpusError
from pipeline.remote import filesystem, is_bucket, retry

# Options of a card that change neither which records there are nor their text.
_HARMLESS = {
    *("name", "version", "description", "data_dir", "data_files", "features", "columns"),
    *("batch_size", "block_size", "chunksize", "use_threads", "fragment_scan_options", "low_memory", "memory_map"),
}
_BY_UNIT = {"line": ("text_unit", "line"), "paragraph": ("separator", ""), "document": ("text_unit", "file")}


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
        builder = datasets.load_dataset_builder(name, corpus.config, revision=corpus.revision)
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
