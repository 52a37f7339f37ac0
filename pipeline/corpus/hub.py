"""Resolve a dataset repository, on the Hub or in a folder, to its data files."""

import os
import re

from pipeline.config import CorpusConfig
from pipeline.errors import CorpusError


def data_files(corpus: CorpusConfig) -> tuple[str, list[str]]:
    """The repository's root and the files of one config and split, as paths or hf:// URLs."""
    import datasets

    name, split = str(corpus.dataset), corpus.split or "train"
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
    # The root of a Hub repository ends with its commit, which must stay out of the sources' names.
    root = re.match(r"hf://datasets/[^@]+@[^/]+", splits[split][0])
    return root[0] if root else os.path.abspath(name), splits[split]
