"""Shuffle more documents than fit in memory.

Every document gets a seeded key. One pass deals the documents into files by ranges of keys, and
a second sorts each file by key. The result is the order of the keys, however many files there are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from pipeline import arrays
from pipeline.arrays import Ints

Keys = npt.NDArray[np.uint64]
_INDEX = np.dtype([("key", "<u8"), ("length", "<i8")])


@dataclass(frozen=True)
class Documents:
    ids: Ints
    lengths: Ints

    def take(self, order: Ints) -> "Documents":
        """By slices: Arrow's `take` would first build an index of 8 bytes for every token."""
        offsets = arrays.offsets_of(self.lengths)
        spans = zip(offsets[order].tolist(), offsets[order + 1].tolist(), strict=True)
        return Documents(np.concatenate([self.ids[:0], *(self.ids[a:b] for a, b in spans)]), self.lengths[order])


def seeded_keys(seed: int, start: int, count: int) -> Keys:
    """SplitMix64, by position. NumPy's generators may change between releases, and this may not."""
    with np.errstate(over="ignore"):
        positions = np.arange(start + 1, start + count + 1, dtype=np.uint64)
        return _mix(_mix(np.array([seed], np.uint64)) + positions * np.uint64(0x9E3779B97F4A7C15))


def _mix(value: Keys) -> Keys:
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


class Spill:
    def __init__(self, folder: Path, buckets: int, dtype: str) -> None:
        self._folder, self._buckets, self._dtype = folder, buckets, dtype
        folder.mkdir(parents=True)

    def add(self, documents: Documents, keys: Keys) -> None:
        bucket_of = ((keys >> np.uint64(32)) * np.uint64(self._buckets)) >> np.uint64(32)
        order = np.argsort(bucket_of, kind="stable")
        documents, index = documents.take(order), np.empty(len(order), _INDEX)
        index["key"], index["length"] = keys[order], documents.lengths
        offsets = arrays.offsets_of(documents.lengths)
        borders = np.searchsorted(bucket_of[order], np.arange(self._buckets + 1, dtype=np.uint64))
        for bucket in np.flatnonzero(np.diff(borders)):
            start, end = borders[bucket], borders[bucket + 1]
            for suffix, data in (("ids", documents.ids[offsets[start] : offsets[end]]), ("index", index[start:end])):
                with (self._folder / f"{bucket}.{suffix}").open("ab") as file:
                    file.write(data.data)

    def drain(self) -> Iterator[Documents]:
        """The documents in the order of their keys, a bucket at a time. The files go as they are read."""
        for bucket in range(self._buckets):
            ids, index = (self._folder / f"{bucket}.{suffix}" for suffix in ("ids", "index"))
            if index.exists():
                entries = np.fromfile(index, _INDEX)
                yield Documents(np.fromfile(ids, self._dtype), entries["length"]).take(np.argsort(entries["key"]))
                ids.unlink()
                index.unlink()
        self._folder.rmdir()
