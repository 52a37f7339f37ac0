"""MinHash sketches, by which near copies are found without comparing every document with every other.

Two documents are near copies if they share most of their runs of five words. The measure is the Jaccard similarity:
the runs that both have, divided by the runs that either has.

1. `sketch` keeps the 128 lowest hashes of a document's runs. That is a random sample which is the same for the same
   runs in any document.
2. `band_keys` makes up to 16 keys of a sketch. Similar documents very likely have a key in common, and others do not,
   so only documents that share a key need to be compared. This is locality-sensitive hashing.
3. `similarities` estimates the Jaccard similarity of such pairs from their sketches.

This is the bottom-k form of MinHash. The classic form needs 128 hash functions, and this one needs one. Also, a short
document's sketch holds all its runs, so it is small and its similarity to another short one is exact.

In a long text, punctuation is noise: one copy has curly quotes, and another has lost its bullets. In a short one it can
be the whole difference, as between `x + 12 = -5` and `x + 12 = 5`. So there are two kinds of sketch, and the bytes of a
document's letters and digits decide which it gets:

    bytes         `marked`: each other visible character is a word too    `words`: only letters and digits
    up to 300     yes
    301 to 600    yes                                                     yes
    over 600                                                              yes

Two documents are compared by `marked` if both have it. The middle row is there so that a copy which is a little longer
than its original, and lies across a border, still has one kind in common with it.

Only the first step is compiled, so that a job whose sketches are stored need not load Numba. The others sort many rows
with one call. For that they put each 32-bit hash in the lower half of a 64-bit number, and its row's index in the upper
half. Such numbers are called `tagged` here.
"""

import numpy as np
import numpy.typing as npt

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.selection.words.compiled import Hashes, Int64s, Uint32s, helper, kernel
from pipeline.selection.words.hashing import signed
from pipeline.selection.words.runs import hash_runs

RUN_WORDS = 5
# The borders in the table above.
MOST_BYTES_ONLY_MARKED = 300
MOST_BYTES_WITH_MARKS = 600
# The most hashes in a sketch.
SIZE = 128
BANDS = 16
# A band gets 8 of a full sketch's hashes on average. A key must use fewer, so that a band seldom falls short.
_MAX_BAND_SIZE = 6
# The share of the pairs exactly at the threshold that may have no key in common, and so be missed.
_MISSED_AT_THRESHOLD = 0.02
_SLOTS_PER_HASH = 3
_EMPTY = -1
_HALF_BITS = np.uint64(32)
_LOWER_HALF = np.uint64(2**32 - 1)


def sketch(words: Ragged) -> Ragged:
    """Return the sketch of each document: the lowest distinct 32-bit hashes of its runs, in ascending order.

    `words` has the hashes of each document's words. If those are fewer than five, they are one run. A document without
    words has an empty sketch.
    """
    return Ragged(*_sketch(words.values, words.offsets))


@kernel
def _sketch(hashes: Hashes, offsets: Int64s) -> tuple[Uint32s, Int64s]:
    sketches = np.empty(len(hashes) + len(offsets), np.uint32)
    sketch_offsets = np.zeros(len(offsets), np.int64)
    end = 0
    for document in range(len(offsets) - 1):
        words = hashes[offsets[document] : offsets[document + 1]]
        if len(words):
            runs = hash_runs(words, min(RUN_WORDS, len(words)))
            # Hashes are spread evenly, so the lowest SIZE nearly always lie in the range where the lowest 1.5 * SIZE
            # are expected. Only if the document repeats itself must all be looked at.
            count = _write_lowest(runs, SIZE * 3 // 2, sketches[end:])
            if count < SIZE and len(runs) > SIZE * 3 // 2:
                count = _write_lowest(runs, len(runs), sketches[end:])
            # Among a million documents of a single run, 32 bits would make about a hundred pairs equal by chance. So
            # such a document gets the other 32 bits of its hash as a second entry.
            upper, lower = runs[0] >> _HALF_BITS, runs[0] & _LOWER_HALF
            if count == 1 and upper != lower:
                sketches[end] = min(upper, lower)
                sketches[end + 1] = max(upper, lower)
                count = 2
            end += count
        sketch_offsets[document + 1] = end
    return sketches[:end], sketch_offsets


@helper
def _write_lowest(runs: Hashes, expected: int, lowest: Uint32s) -> int:
    """Write up to SIZE of the lowest distinct upper halves of the hashes, in ascending order, and return their number.

    Only hashes in the range where the lowest `expected` should lie are looked at. They are sorted by a table in which
    a value's slot grows with the value. If that slot is taken, the larger of the two moves on to the next.
    """
    slot_count = _SLOTS_PER_HASH * min(expected, len(runs))
    slots = np.empty(slot_count + len(runs), np.int64)  # The surplus is for those that move past the last slot.
    used = slot_count
    for slot in range(used):
        slots[slot] = _EMPTY
    for run in runs:
        value = signed(run >> _HALF_BITS)
        slot = (value * _SLOTS_PER_HASH * len(runs)) >> 32
        if slot >= slot_count:
            continue
        while slot < used and slots[slot] != _EMPTY and slots[slot] != value:
            slots[slot], value = min(slots[slot], value), max(slots[slot], value)
            slot += 1
        slots[slot] = value
        used = max(used, slot + 1)

    count = 0
    for value in slots[:used]:
        if count < SIZE:
            lowest[count] = value  # An empty slot is overwritten by the next value.
            count += value != _EMPTY
    return count


def band_size(threshold: float) -> int:
    """Return how many hashes make one key: the most with which a pair at the threshold nearly always shares a key.

    A pair with the similarity s agrees on the key of one band with a probability of about s^size. More hashes in a key
    mean fewer pairs to compare in vain.
    """
    for size in range(_MAX_BAND_SIZE, 1, -1):
        shares_no_key = (1 - threshold**size) ** BANDS
        if shares_no_key <= _MISSED_AT_THRESHOLD:
            return size
    return 1


def band_keys(sketches: Ragged, size: int) -> tuple[Ints, Ints]:
    """Return the keys of all sketches, as two parallel arrays: the index of the sketch, and the key.

    A hash belongs to the band `hash % BANDS`. The key of a band is the sum of its `size` lowest hashes, each scrambled
    to 64 bits. With 2 bands and a size of 2, the sketch [2, 3, 4, 7, 8] has the bands [2, 4, 8] and [3, 7], and so one
    key from 2 and 4, and one from 3 and 7. An empty band gives no key.
    """
    hashes = sketches.values.astype(np.uint64)
    # The tag here is `row * BANDS + band`, so sorting puts each band of each sketch together.
    bands = hashes % np.uint64(BANDS)
    tagged = (_row_tags(sketches) * np.uint64(BANDS)) | (bands << _HALF_BITS) | hashes
    tagged.sort()
    band_starts = np.flatnonzero(arrays.changes(tagged >> _HALF_BITS))
    band_ends = np.append(band_starts[1:], len(tagged))
    key_ends = np.minimum(band_ends, band_starts + size)
    running_sums = np.append(np.uint64(0), np.cumsum(arrays.scramble(tagged & _LOWER_HALF)))
    rows = (tagged[band_starts] >> _HALF_BITS).astype(np.int64) // BANDS
    return rows, running_sums[key_ends] - running_sums[band_starts]


def band_keys_of_both(words: Ragged, marked: Ragged, size: int) -> tuple[Ints, Ints]:
    """Return the keys of both sketches of each document, as `band_keys` does, in the order of the documents."""
    word_rows, word_keys = band_keys(words, size)
    marked_rows, marked_keys = band_keys(marked, size)
    rows = np.concatenate([word_rows, marked_rows])
    # One kind is inverted. Without punctuation both would give the same keys, and pair a document with itself.
    keys = np.concatenate([word_keys, ~marked_keys])
    order = np.argsort(rows, kind="stable")
    return rows[order], keys[order]


def similarities(ours: Ragged, theirs: Ragged) -> npt.NDArray[np.float64]:
    """Estimate the Jaccard similarity of `ours[i]` and `theirs[i]`, for each i.

    A full sketch says nothing of the hashes above its last, so only those up to the lower of the two last hashes count.
    If a sketch were full with three, [1, 4, 6] and [1, 5, 9] would be compared up to 6. Both have 1, and either has 1,
    4, 5 and 6, which gives 1/4.
    """
    ceilings = np.full(len(ours), _LOWER_HALF)
    for side in (ours, theirs):
        full = np.flatnonzero(side.lengths == SIZE)
        last_hashes = side.values[side.offsets[full + 1] - 1]
        ceilings[full] = np.minimum(ceilings[full], last_hashes)

    # Merge each pair's two sketches. A hash that both have then stands twice in a row.
    tagged = np.concatenate([_row_tags(side) | side.values.astype(np.uint64) for side in (ours, theirs)])
    tagged.sort()
    starts = (ours.offsets + theirs.offsets)[:-1]
    ends = np.searchsorted(tagged, np.arange(len(ours), dtype=np.uint64) << _HALF_BITS | ceilings, side="right")
    distinct_before = arrays.offsets_of(arrays.changes(tagged))
    in_either = distinct_before[ends] - distinct_before[starts]
    in_both = ends - starts - in_either
    return np.asarray(in_both / np.maximum(in_either, 1))


def _row_tags(rows: Ragged) -> Ints:
    """Return, for each value, its row's index in the upper half of a 64-bit number."""
    return np.repeat(np.arange(len(rows), dtype=np.uint64) << _HALF_BITS, rows.lengths)
