"""Megatron's indexed dataset: raw ids in .bin, and where each document lies in .idx."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.arrays import offsets_of
from pipeline.progress import Progress
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.reading import read_ids

# Megatron's own rule. It has no uint32.
_UINT16_BELOW = 65_500
_DTYPE_CODES = {"uint16": 8, "int32": 4}


def write_megatron(folder: Path, name: str, output: Output, manifest: Manifest) -> dict[str, Any]:
    """Each document is one sequence. The three tables of the index are filled side by side."""
    dtype = np.dtype("<u2" if manifest.tokenizer.size < _UINT16_BELOW else "<i4")
    count = manifest.documents
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _DTYPE_CODES[dtype.name], count, count + 1)
    documents = tokens = 0
    with (
        (folder / f"{name}.bin").open("wb") as data,
        (folder / f"{name}.idx").open("wb") as index,
        Progress("exporting", manifest.tokens) as progress,
    ):
        index.write(header)
        for ids, lengths in (batch for part in manifest.parts for batch in read_ids(output, part)):
            data.write(ids.astype(dtype, copy=False).data)
            index.seek(len(header) + 4 * documents)
            index.write(lengths.astype("<i4").data)
            index.seek(len(header) + 4 * count + 8 * documents)
            index.write(((tokens + offsets_of(lengths)[:-1]) * dtype.itemsize).astype("<i8").data)
            index.seek(len(header) + 12 * count + 8 * documents)
            index.write(np.arange(documents, documents + len(lengths), dtype="<i8").data)
            documents, tokens = documents + len(lengths), tokens + len(ids)
            progress.advance(len(ids), tokens=len(ids))
        index.seek(len(header) + 20 * count)
        index.write(struct.pack("<q", count))
    return {"prefix": name, "dtype": dtype.name, "documents": documents, "tokens": tokens}
