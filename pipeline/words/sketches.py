"""MinHash in its bottom-k form: a document's sketch is the lowest hashes of its runs of five words.

One hash function is enough for it, and a short document's sketch holds all its runs. So it is small,
and its similarity to another is exact.
"""

import numpy as np
import numpy.typing as npt

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.words.runs import Words

RUN_WORDS = 5
SIZE = 128
BANDS = 16
# A band has 8 of a full sketch's hashes on average, and should seldom fall short of this.
_MOST_IN_A_BAND = 6
_MISSED_AT_THRESHOLD = 0.02
_HALF = np.uint64(32)
_LOW = np.uint64(2**32 - 1)


def _tags(rows: Ragged) -> Ints:
    """Each value's row, in the upper half of a number. One sort of such numbers sorts every row."""
    return np.repeat(np.arange(len(rows), dtype=np.uint64) << _HALF, rows.lengths)


def sketch(words: Words) -> Ragged:
    """The words of a document that has fewer than five are one run. One with none has an empty sketch."""
    rows = words.hashes
    runs = words.runs(RUN_WORDS)
    filled = np.flatnonzero(rows.lengths)
    starts = rows.offsets[filled]
    ends = rows.offsets[filled + 1]
    first = np.zeros(len(rows), np.uint64)
    first[filled] = words.runs_at(starts, np.minimum(ends - starts, RUN_WORDS))
    for back in range(1, RUN_WORDS):  # these runs would reach into the next document
        runs[np.maximum(ends - back, starts)] = first[filled]
    keys = _tags(rows) | runs >> _HALF
    keys.sort()
    # Among a million documents of a single run, 32 bits would make a hundred pairs alike. They get the other 32 too.
    single = filled[keys[starts] == keys[ends - 1]]
    if len(single):
        keys = np.concatenate([keys, single.astype(np.uint64) << _HALF | first[single] & _LOW])
        keys.sort()
    keys = keys[arrays.changes(keys)]
    borders = np.searchsorted(keys, np.arange(len(rows) + 1, dtype=np.uint64) << _HALF)
    sizes = np.minimum(np.diff(borders), SIZE)
    lowest = keys[np.repeat(borders[:-1], sizes) + arrays.ranks(sizes)]
    return Ragged(lowest.astype(np.uint32), arrays.offsets_of(sizes))


def band_size(threshold: float) -> int:
    """The most hashes in a band's key with which a pair at the threshold still shares one, nearly always."""
    sizes = range(1, _MOST_IN_A_BAND + 1)
    return max((size for size in sizes if (1 - threshold**size) ** BANDS <= _MISSED_AT_THRESHOLD), default=1)


def band_keys(sketches: Ragged, size: int) -> tuple[Ints, Ints]:
    """Rows and their keys. Similar documents are likely to have a key in common, and others are not.

    A hash's last bits name its band, and a key is made of the lowest `size` hashes of one band.
    """
    values = sketches.values.astype(np.uint64)
    keys = _tags(sketches) * np.uint64(BANDS) | values % np.uint64(BANDS) << _HALF | values
    keys.sort()
    starts = np.flatnonzero(arrays.changes(keys >> _HALF))
    sums = np.append(np.uint64(0), np.cumsum(arrays.scramble(keys & _LOW)))
    ends = np.minimum(np.append(starts[1:], len(keys)), starts + size)
    return (keys[starts] >> _HALF).astype(np.int64) // BANDS, sums[ends] - sums[starts]


def similarities(ours: Ragged, theirs: Ragged) -> npt.NDArray[np.float64]:
    """The Jaccard similarity of each pair of sketches, among the hashes that are low enough to be in both."""
    ceilings = np.full(len(ours), _LOW)
    for side in (ours, theirs):
        full = np.flatnonzero(side.lengths == SIZE)
        ceilings[full] = np.minimum(ceilings[full], side.values[side.offsets[full + 1] - 1])
    keys = np.concatenate([_tags(side) | side.values.astype(np.uint64) for side in (ours, theirs)])
    keys.sort()
    ends = np.searchsorted(keys, np.arange(len(ours), dtype=np.uint64) << _HALF | ceilings, side="right")
    starts = (ours.offsets + theirs.offsets)[:-1]
    distinct = arrays.offsets_of(arrays.changes(keys))
    either = distinct[ends] - distinct[starts]
    return np.asarray((ends - starts - either) / np.maximum(either, 1))
