"""Hold the merges of a BPE model without turning them all into Python objects.

As objects, the merges of a large vocabulary would take 150 MB, and a run seldom needs them: it only passes them on to
an engine, and hashes them. So they stay raw JSON, and are parsed a chunk at a time.

tokenizer.json writes a merge as ["t", "h"] or, in older files, as the one string "t h". Both forms are accepted.
"""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from pipeline.arrays import Ints

# How many merges are parsed into objects at a time.
_MERGES_PER_CHUNK = 1 << 14


class _Summary(NamedTuple):
    """The results of one pass over the merges."""

    canonical_json: msgspec.Raw
    # The hash of each merge's two halves with a space between them, sorted. Hashes stand in for the strings,
    # which would take ten times the memory. Two of half a million collide with a chance below one in 100 million.
    hashes: Ints
    ranks: Ints  # the rank of the merge that has each of those hashes


class Merges:
    """The merges of a model, in order of rank. `stored` is the field `merges`: raw JSON, a list, or None."""

    def __init__(self, stored: object) -> None:
        self._json = stored if isinstance(stored, msgspec.Raw) else msgspec.json.encode(stored or [])

    def pairs(self) -> list[tuple[str, ...]]:
        """Return the two halves of every merge. This does build all the objects."""
        return list(map(_halves, chain.from_iterable(self._chunks())))

    def last(self, count: int) -> list[tuple[str, ...]]:
        """Return the two halves of each of the last `count` merges."""
        return list(map(_halves, deque(chain.from_iterable(self._chunks()), count)))

    def rank_of(self, left: str, right: str) -> int | None:
        """Return the rank of the merge of two halves, or None if there is none. Of repeats, the last counts."""
        _, hashes, ranks = self._summary
        wanted = hash(f"{left} {right}")
        found = ranks[hashes.searchsorted(wanted, side="left") : hashes.searchsorted(wanted, side="right")]
        return max(found.tolist(), default=None)

    @property
    def canonical_json(self) -> msgspec.Raw:
        """The merges as JSON in the older form, whichever form the file has, so that both get the same digest."""
        return self._summary.canonical_json

    @property
    def has_repeats(self) -> bool:
        """Whether some merge is listed twice."""
        hashes = self._summary.hashes
        return bool(np.any(hashes[1:] == hashes[:-1]))

    @cached_property
    def _summary(self) -> _Summary:
        json_chunks = []
        hash_chunks = [np.zeros(0, np.int64)]
        for chunk in self._chunks():
            as_strings = [merge if isinstance(merge, str) else " ".join(merge) for merge in chunk]
            json_chunks.append(msgspec.json.encode(as_strings)[1:-1])  # without the brackets
            hash_chunks.append(np.fromiter(map(hash, as_strings), np.int64, len(as_strings)))
        hashes = np.concatenate(hash_chunks)
        ranks = np.argsort(hashes).astype(np.int32)
        return _Summary(msgspec.Raw(b"[%s]" % b",".join(json_chunks)), hashes[ranks], ranks)

    def _chunks(self) -> Iterator[list[str | tuple[str, str]]]:
        raw_merges = msgspec.json.decode(self._json, type=list[msgspec.Raw])
        for start in range(0, len(raw_merges), _MERGES_PER_CHUNK):
            chunk = b"[%s]" % b",".join(raw_merges[start : start + _MERGES_PER_CHUNK])
            yield msgspec.json.decode(chunk, type=list[str | tuple[str, str]])


def _halves(merge: str | tuple[str, str]) -> tuple[str, ...]:
    return tuple(merge.split(" ")) if isinstance(merge, str) else merge
