"""Measure the runs of words (n-grams) that a document repeats within itself, for Gopher's rules.

In "to be or to be", the commonest run of two words is "to be". Its 5 characters occur twice, which gives 10.
"""

import numpy as np

from pipeline.selection.words.compiled import Hashes, Int64s, helper, kernel
from pipeline.selection.words.hashing import extend, first_occurrences

# The rules look at the commonest run of 2 to 4 words, and at all repeated runs of 5 to 10 words.
LARGEST_TOP_SIZE = 4
LARGEST_SIZE = 10


@kernel
def count_run_characters(hashes: Hashes, lengths: Int64s, offsets: Int64s) -> Int64s:
    """Return a table with a row for each document, and a column for each size of run, from each word's hash and length.

    Up to LARGEST_TOP_SIZE, an entry is the length of the commonest run times how often it occurs. For the larger
    sizes, it is the length of all runs that have occurred before.

    A run can only occur twice if the run that is one word shorter does. So each size looks only at the starts that the
    size before it found repeated, and in ordinary prose few are left.
    """
    table = np.zeros((len(offsets) - 1, LARGEST_SIZE + 1), np.int64)
    for document in range(len(offsets) - 1):
        words = hashes[offsets[document] : offsets[document + 1]]
        word_lengths = lengths[offsets[document] : offsets[document + 1]]
        # The words at which a repeated run may start, and the hash of the run so far from each.
        count = len(words)
        starts = np.empty(count, np.int64)
        runs = np.empty(count, np.uint64)
        for start in range(count):
            starts[start] = start
            runs[start] = words[start] >> np.uint64(1)  # Without the shift, "a b" and "b a" would have one hash.

        for size in range(2, min(LARGEST_SIZE, len(words)) + 1):
            # Extend each run by one word. The last may have no room for that.
            if count and starts[count - 1] + size > len(words):
                count -= 1
            for index in range(count):
                runs[index] = extend(runs[index], words[starts[index] + size - 1])
            firsts = first_occurrences(runs[:count])
            occurrences = np.zeros(count, np.int64)
            for first in firsts:
                occurrences[first] += 1

            if size <= LARGEST_TOP_SIZE:
                table[document, size] = _commonest_run_characters(word_lengths, size, starts, occurrences)
            else:
                table[document, size] = _repeated_run_characters(word_lengths, size, starts, firsts)

            # Move the runs that occur more than once to the front. Any other is overwritten by the next.
            count = 0
            for index, first in enumerate(firsts):
                starts[count] = starts[index]
                runs[count] = runs[index]
                count += occurrences[first] > 1
    return table


@helper
def _commonest_run_characters(word_lengths: Int64s, size: int, starts: Int64s, occurrences: Int64s) -> int:
    """Return the length of the commonest run, with a space between its words, times how often it occurs.

    Of runs that are equally common, the earliest counts.
    """
    best_start = 0
    most = 1
    for index, count in enumerate(occurrences):
        if count > most:
            best_start = starts[index]
            most = count
    return most * (_length_of_run(word_lengths, best_start, size) + size - 1)


@helper
def _repeated_run_characters(word_lengths: Int64s, size: int, starts: Int64s, firsts: Int64s) -> int:
    """A run that overlaps one that was counted is skipped, so that no word counts twice. Spaces do not count."""
    characters = 0
    counted_until = 0
    for index, first in enumerate(firsts):
        if first < index and starts[index] >= counted_until:
            characters += _length_of_run(word_lengths, starts[index], size)
            counted_until = starts[index] + size
    return characters


@helper
def _length_of_run(word_lengths: Int64s, start: int, size: int) -> int:
    length = 0
    for index in range(start, start + size):
        length += word_lengths[index]
    return length
