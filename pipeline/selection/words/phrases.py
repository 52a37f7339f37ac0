"""Find the documents that quote any of a large set of strings, such as the questions of a benchmark.

A document quotes a string if the two share a phrase, which is a run of `size` words (13 by default).

1. `phrases_of` hashes every phrase of the strings.
2. `Phrases.sorted` puts those hashes in one sorted table, each with a label that says where it is from.
3. `Phrases.search` hashes every run of a document, and looks it up with the help of `run_sets.py`.

Two kinds of phrase have another size than the usual one:

- A string that is shorter than `size` words is one phrase as a whole, if it has at least eight words.
- Words are weighted by how much they say. Thirteen Chinese characters, or "1 2 3 ... 13", occur by chance far more
  often than thirteen English words, so a phrase of those must be longer. A word that is only repeated, as in a row of
  zeros, weighs nothing.

Trying every such size at every word of a document would be slow. So the table also keeps the hash of each such phrase's
first eight words, its opening, and the other sizes are tried only where an opening occurs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.selection.words.run_sets import RunSet
from pipeline.selection.words.runs import Words

# The label for a document that has no phrase of the table.
NOT_FOUND = -1
# A string with fewer words is likely to occur by chance, and is not looked for.
MIN_WORDS = 8

# The weights of words, as integers so that their sums are exact.
WORD_WEIGHT = 20
_CJK_CHARACTER_WEIGHT = 14
_UNSPACED_LETTER_WEIGHT = 8
# The weight of a number that is one more or one less than the word before it.
_COUNTING_WEIGHT = 5
# So many words in a row must each equal the word two before, to count as a repetition: 0 0 0 0 0 0, or 0.5 0.5 0.5.
_REPEATED_WORDS = 4
# In these scripts each character is a word. They are told by the first two bytes of their UTF-8: first, last, weight.
_SCRIPT_WEIGHTS = (
    (0xE0B8, 0xE0BF, _UNSPACED_LETTER_WEIGHT),  # Thai, Lao, Tibetan
    (0xE180, 0xE182, _UNSPACED_LETTER_WEIGHT),  # Myanmar
    (0xE19E, 0xE19F, _UNSPACED_LETTER_WEIGHT),  # Khmer
    (0xE380, 0xE9BF, _CJK_CHARACTER_WEIGHT),  # Chinese, Japanese
    (0xF0A0, 0xF0BF, _CJK_CHARACTER_WEIGHT),  # rare Chinese characters
)
# The value of each word from "0" to "999", by its entry in `Words.heads`.
_NUMBER_OF_HEAD = {int.from_bytes(b"%d" % number, "little"): number for number in range(1000)}


@dataclass(frozen=True)
class StringPhrases:
    """The phrases of some strings."""

    # The hash of each phrase, and the index of the string that it is from.
    hashes: Ints
    owners: Ints
    # The sizes in words that occur besides the usual one, and the hash of the opening of each phrase of such a size.
    other_sizes: set[int]
    openings: Ints


def phrases_of(words: Words, weights: Ints, size: int) -> StringPhrases:
    """Return the phrases of some strings, given the weight of each word.

    From each word that has a weight, the phrase is the shortest run that weighs as much as `size` ordinary words.
    With a size of 3, "to be or not" has the phrases "to be or" and "be or not".
    """
    strings = words.hashes
    phrase_weight = size * WORD_WEIGHT
    opening_size = min(MIN_WORDS, size)
    weight_before = arrays.offsets_of(weights)

    starts = np.flatnonzero(weights)
    ends = np.searchsorted(weight_before, weight_before[starts] + phrase_weight)
    ends_in_its_string = ends <= strings.offsets[strings.owners(starts) + 1]

    # A string that is too light for a phrase is taken whole, from its first to its last word that has a weight. That is
    # unless it is lighter than an opening.
    weight_at_borders = weight_before[strings.offsets]
    string_weights = np.diff(weight_at_borders)
    taken_whole = np.flatnonzero((string_weights >= opening_size * WORD_WEIGHT) & (string_weights < phrase_weight))
    # `weight_before` stays level over words without a weight, so these two searches skip them at both ends.
    whole_starts = np.searchsorted(weight_before, weight_at_borders[taken_whole], side="right") - 1
    whole_ends = np.searchsorted(weight_before, weight_at_borders[taken_whole + 1])

    starts = np.concatenate([starts[ends_in_its_string], whole_starts])
    sizes = np.concatenate([ends[ends_in_its_string], whole_ends]) - starts
    return StringPhrases(
        hashes=words.runs_at(starts, sizes),
        owners=strings.owners(starts),
        other_sizes=set(np.unique(sizes).tolist()) - {size},
        openings=words.runs_at(starts[sizes != size], opening_size),
    )


@dataclass(frozen=True)
class Phrases:
    """A table of phrases to search documents for."""

    # The usual size of a phrase in words, and the other sizes that occur.
    size: int
    other_sizes: list[int]
    # The distinct hashes of the phrases in ascending order, and a label for each.
    hashes: Ints
    labels: Ints
    # The distinct hashes of the openings of the phrases that have one of `other_sizes`, in ascending order.
    openings: Ints

    @classmethod
    def sorted(cls, size: int, other_sizes: list[int], hashes: Ints, labels: Ints, openings: Ints) -> "Phrases":
        """Build the table from phrases in any order. A phrase that has several labels keeps the lowest."""
        order = np.argsort(hashes)
        hashes = hashes[order]
        labels = labels[order]
        del order  # It is as large as the table, which can take gigabytes.
        openings = np.sort(openings)
        openings = openings[arrays.changes(openings)]
        firsts = np.flatnonzero(arrays.changes(hashes))
        return cls(size, other_sizes, hashes[firsts], np.minimum.reduceat(labels, firsts), openings)

    def search(self, words: Words) -> Ints:
        """Return, for each document, the lowest label among the phrases that it holds, or NOT_FOUND."""
        found = np.full(len(words.hashes), NOT_FOUND, np.int64)
        for documents, labels in self.hits(words):
            lower_labels(found, documents, labels)
        return found

    def hits(self, words: Words) -> Iterator[tuple[Ints, Ints]]:
        """Yield, for one size of phrase after the other, the document and the label of each phrase that occurs."""
        if not len(self.hashes):
            return
        starts, table_rows = self._phrase_set.find_runs(words, self.size)
        yield words.hashes.owners(starts), self.labels[table_rows]
        if not len(self.openings):
            return
        at_opening, _ = self._opening_set.find_runs(words, min(MIN_WORDS, self.size))
        if not len(at_opening):
            return
        for size in self.other_sizes:
            starts = words.starts_that_fit(at_opening, size)
            hashes = words.runs_at(starts, size)
            table_rows = np.minimum(np.searchsorted(self.hashes, hashes), len(self.hashes) - 1)
            is_phrase = self.hashes[table_rows] == hashes
            yield words.hashes.owners(starts[is_phrase]), self.labels[table_rows[is_phrase]]

    @cached_property
    def _phrase_set(self) -> RunSet:
        return RunSet(self.hashes)

    @cached_property
    def _opening_set(self) -> RunSet:
        return RunSet(self.openings)


def lower_labels(found: Ints, documents: Ints, labels: Ints) -> None:
    """Give each of these documents its label in `found`, unless it has a lower one there."""
    # As an unsigned number NOT_FOUND is the largest, so any label replaces it.
    np.minimum.at(found.view(np.uint64), documents, labels.astype(np.uint64))


def weights_of(words: Words) -> Ints:
    """Return the weight of each word. "page 7 8 中" has the weights 20, 20, 5 and 14."""
    first_byte = words.heads & np.uint64(0xFF)
    second_byte = (words.heads >> np.uint64(8)) & np.uint64(0xFF)
    first_two_bytes = (first_byte << np.uint64(8)) | second_byte
    weights = np.full(len(first_byte), WORD_WEIGHT)
    for first, last, weight in _SCRIPT_WEIGHTS:
        weights[(first_two_bytes >= first) & (first_two_bytes <= last)] = weight

    # The value of each word that is a small number, and NaN for all others.
    numbers = np.full(len(first_byte), np.nan)
    with_digit = np.flatnonzero((first_byte >= ord("0")) & (first_byte <= ord("9")))
    numbers[with_digit] = [_NUMBER_OF_HEAD.get(head, np.nan) for head in words.heads[with_digit].tolist()]
    is_counting = np.abs(np.diff(numbers)) == 1
    weights[1:][is_counting] = _COUNTING_WEIGHT
    weights[_repeated_words(words)] = 0
    return weights


def _repeated_words(words: Words) -> Ints:
    """Return the indices of the words that only go on repeating one word, or two by turns."""
    hashes = words.hashes.values
    repeats = 2 + np.flatnonzero(hashes[2:] == hashes[:-2])
    repeats = repeats[words.hashes.owners(repeats) == words.hashes.owners(repeats - 2)]
    # Consecutive indices form a stretch. Within one, an index minus its position in `repeats` stays the same.
    stretch_of_repeat = np.cumsum(arrays.changes(repeats - np.arange(len(repeats))))
    in_long_stretches: Ints = repeats[np.bincount(stretch_of_repeat)[stretch_of_repeat] >= _REPEATED_WORDS]
    return in_long_stretches
