"""Open a published snapshot as a `datasets.Dataset`."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from pipeline.output.output import Output
from pipeline.output.recipe import digest
from pipeline.output.snapshot import download
from pipeline.storage.disk import DiskStorage

if TYPE_CHECKING:
    from datasets import Dataset


def load(dir: str | os.PathLike[str], snapshot: int | None = None) -> "Dataset":
    """The rows of the current snapshot, or of an older one, memory-mapped.

    Unlike `datasets.load_from_disk`, this refuses a part that is cut short, and from S3 it
    downloads only the parts of this snapshot, into the cache of `datasets`.
    """
    import datasets

    found = Output(os.fspath(dir)).snapshot(snapshot)
    if found.storage.folder is None:
        cache = DiskStorage(os.path.join(datasets.config.HF_DATASETS_CACHE, "tokenmill", digest(found.storage.root)))
        download(found, cache)
        found = replace(found, storage=cache)
    found.require_loadable()
    return datasets.load_from_disk(f"{found.storage.folder}/{found.folder}", keep_in_memory=False)
