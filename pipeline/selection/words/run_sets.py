"""A large set of hashes, in which every run of words of a corpus can be looked up.

The members are sorted, and divided into buckets of about four by their leading bits. Nearly all runs are no members,
and reading a bucket from memory is slow. So each bucket has a Bloom filter of 64 bits, in which each of its members
sets four. A run is compared with the members only if its own four bits are set, as they are for one in 200 others.
"""

import numpy as np

from pipeline.arrays import Ints
from pipeline.selection.words.compiled import Hashes, Int64s, helper, kernel
from pipeline.selection.words.hashing import signed
from pipeline.selection.words.runs import Words, hash_runs

_MEMBERS_PER_BUCKET = 4
_BITS_PER_MEMBER = 4


class RunSet:
    """The set of these hashes, which must be distinct and in ascending order."""

    def __init__(self, members: Ints) -> None:
        self._members = members
        self._filters, self._bucket_offsets = _fill_buckets(members)

    def find_runs(self, words: Words, size: int) -> tuple[Ints, Ints]:
        """Find the runs of `size` words that are members. Return the first word of each, and the member's index."""
        hashes = words.hashes
        return _find_runs(hashes.values, hashes.offsets, size, self._members, self._filters, self._bucket_offsets)


@kernel
def _fill_buckets(members: Hashes) -> tuple[Hashes, Int64s]:
    """Return the Bloom filter of each bucket, and each bucket's offset among the members."""
    bucket_count = len(members) // _MEMBERS_PER_BUCKET + 1
    filters = np.zeros(bucket_count, np.uint64)
    offsets = np.zeros(bucket_count + 1, np.int64)
    for member in members:
        bucket = _bucket_of(member, bucket_count)
        filters[bucket] |= _bits_of(member)
        offsets[bucket + 1] += 1
    for bucket in range(bucket_count):
        offsets[bucket + 1] += offsets[bucket]
    return filters, offsets


@kernel
def _find_runs(
    words: Hashes, offsets: Int64s, size: int, members: Hashes, filters: Hashes, bucket_offsets: Int64s
) -> tuple[Int64s, Int64s]:
    starts = np.empty(len(words), np.int64)
    found = np.empty(len(words), np.int64)
    count = 0
    for document in range(len(offsets) - 1):
        for index, run in enumerate(hash_runs(words[offsets[document] : offsets[document + 1]], size)):
            bucket = _bucket_of(run, len(filters))
            bits = _bits_of(run)
            if filters[bucket] & bits != bits:
                continue
            for member in range(bucket_offsets[bucket], bucket_offsets[bucket + 1]):
                if members[member] == run:
                    starts[count] = offsets[document] + index
                    found[count] = member
                    count += 1
                    break
    return starts[:count], found[:count]


@helper
def _bucket_of(hash: np.uint64, bucket_count: int) -> int:
    """Scale the upper half of a hash to the number of a bucket."""
    return signed(((hash >> np.uint64(32)) * np.uint64(bucket_count)) >> np.uint64(32))


@helper
def _bits_of(hash: np.uint64) -> np.uint64:
    """Return the bits that a hash sets in its bucket's filter. Each is numbered by six bits of the lower half."""
    bits = np.uint64(0)
    for index in range(_BITS_PER_MEMBER):
        bits |= np.uint64(1) << ((hash >> np.uint64(6 * index)) & np.uint64(63))
    return bits
