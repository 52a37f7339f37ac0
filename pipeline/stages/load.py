"""Open a published snapshot as a `datasets.Dataset`."""

import os
from typing import TYPE_CHECKING

from pipeline.store.output import Output, snapshot_folder
from pipeline.store.reading import local_copy

if TYPE_CHECKING:
    from datasets import Dataset


def load(dir: str | os.PathLike[str], snapshot: int | None = None) -> "Dataset":
    """The rows of the current snapshot, or of an older one, memory-mapped.

    Unlike `datasets.load_from_disk`, this refuses a part that is cut short, and from S3 it
    downloads only the parts of this snapshot.
    """
    import datasets

    output = Output(os.fspath(dir))
    manifest = output.manifest(snapshot)
    return datasets.load_from_disk(
        str(local_copy(output, manifest) / snapshot_folder(manifest.snapshot)), keep_in_memory=False
    )
