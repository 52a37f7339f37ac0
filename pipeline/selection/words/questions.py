"""Find the documents that have a short question of a benchmark together with its answer.

"Where did fortune cookies originate?" is too short to be a phrase (see `phrases.py`), and so is "In San Francisco".
Either may occur by chance. But a document that has both has quoted the item. So an item's short strings count together:
a document quotes the item if it has the whole question, and enough of its other strings to make eight words. They may
stand anywhere in it. The question is needed because options such as "all of the above" and "none of the above" occur
together on many an innocent page.

1. `Questions.search` looks for the questions in all documents, as it would for any phrase. Few documents have one.
2. Only those are searched for the other strings of the items that have this question.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.selection.words.phrases import MIN_WORDS, NOT_FOUND, WORD_WEIGHT, Phrases, lower_labels
from pipeline.selection.words.runs import Words

# A document is first searched for this many words of each question, so a question must have as many.
QUESTION_WORDS = 3


class ShortString(NamedTuple):
    """A string that is looked for as a whole: the hash of its words as a run, their number, and their weight."""

    hash: int
    size: int
    weight: int
    # The hash of its first `QUESTION_WORDS` words.
    opening: int


def least_weight(phrase_words: int) -> int:
    """Return what the strings that one document has of an item must weigh together."""
    return min(MIN_WORDS, phrase_words) * WORD_WEIGHT


@dataclass(frozen=True)
class Questions:
    """A table of short items to search documents for.

    Attributes:
        phrase_words: The size of an ordinary phrase.
        columns: The table. For each question of each item, it has a row for the question itself, and one for each
            string that counts together with it. `question` is the question's hash, by which the rows are sorted.
            `item` is the item's label, and the other columns are the fields of the row's `ShortString`.
    """

    phrase_words: int
    columns: dict[str, Ints]

    def search(self, words: Words) -> Ints:
        """Return, for each document, the lowest label among the items that it quotes, or NOT_FOUND."""
        found = np.full(len(words.hashes), NOT_FOUND, np.int64)
        hits: set[tuple[int, int]] = set()
        for documents, first_rows in self._questions.hits(words):
            hits.update(zip(documents.tolist(), first_rows.tolist(), strict=True))
        for document, first_row in hits:
            items = self._quoted_items(words, document, first_row)
            lower_labels(found, np.full(len(items), document), items)
        return found

    def _quoted_items(self, words: Words, document: int, first_row: int) -> Ints:
        """Return the items that a document quotes, among those whose question starts at this row of the table."""
        questions = self.columns["question"]
        rows = slice(first_row, int(np.searchsorted(questions, questions[first_row], side="right")))
        hashes = self.columns["hash"][rows]
        sizes = self.columns["size"][rows]
        start, end = words.hashes.offsets[document : document + 2]
        is_present = np.zeros(len(hashes), bool)
        for size in np.unique(sizes).tolist():
            runs = words.runs_at(np.arange(start, end - size + 1), size)
            is_present[sizes == size] = arrays.is_among(hashes[sizes == size], np.sort(runs))
        items, item_of_row = np.unique(self.columns["item"][rows], return_inverse=True)
        weights = np.bincount(item_of_row, self.columns["weight"][rows] * is_present)
        return items[weights >= least_weight(self.phrase_words)]

    @cached_property
    def _questions(self) -> Phrases:
        """The distinct questions as phrases, each labelled with its first row in the table."""
        questions = self.columns["question"]
        first_rows = np.flatnonzero(arrays.changes(questions))
        is_question = self.columns["hash"] == questions
        other_sizes = sorted(set(self.columns["size"][is_question].tolist()) - {QUESTION_WORDS})
        openings = np.unique(self.columns["opening"][is_question])
        return Phrases(QUESTION_WORDS, other_sizes, questions[first_rows], first_rows, openings)


class ShortItem(NamedTuple):
    """An item that may have a short question. Its strings are given by their indices in a `Words`."""

    label: int
    questions: range
    # All its strings, the questions included.
    members: range


class QuestionCollector:
    """Builds the columns of `Questions`, item by item."""

    _ROW = np.dtype(
        [("question", "u8"), ("item", "i4"), ("hash", "u8"), ("size", "i4"), ("weight", "i4"), ("opening", "u8")]
    )

    def __init__(self, phrase_words: int) -> None:
        self._least_weight = least_weight(phrase_words)
        self._rows = [np.zeros(0, self._ROW)]

    def add(self, words: Words, weights: Ints, items: list[ShortItem]) -> list[int]:
        """Add some items, whose strings are in `words`. Return the labels of those that a document could quote."""
        strings = _short_strings(words, weights)
        rows = []
        for label, questions, members in items:
            for question in questions:
                counted = self._counted_with(question, members, strings, words.hashes)
                rows += [(counted[0].hash, label, *string) for string in counted]
        self._rows.append(np.array(rows, self._ROW))
        return list({label for _, label, *_ in rows})

    def finish(self) -> dict[str, Ints]:
        rows = np.concatenate(self._rows)
        order = np.argsort(rows["question"], kind="stable")
        rows = rows[order]
        # An item may have one question twice, and its strings must not count twice for that.
        _, distinct = np.unique(rows[["question", "item", "hash"]], return_index=True)
        return {name: rows[name][distinct] for name in self._ROW.names or ()}

    def _counted_with(
        self, question: int, members: range, strings: list[ShortString], words: Ragged
    ) -> list[ShortString]:
        """Return a question and then the strings that count with it, or nothing if they are too light together."""
        if strings[question].weight >= self._least_weight:  # It is a phrase, and is found by itself.
            return []
        if strings[question].size < QUESTION_WORDS:
            # "Why?" cannot be searched for, so the longest string that is no phrase takes its place.
            short = [member for member in members if strings[member].weight < self._least_weight]
            question = max(short, key=lambda member: strings[member].weight)
        if strings[question].size < QUESTION_WORDS or strings[question].weight < 2 * WORD_WEIGHT:
            return []
        question_words = words[question].tobytes()
        # An answer that only repeats words of the question adds nothing to it.
        others = {strings[member] for member in members if words[member].tobytes() not in question_words}
        counted = [strings[question], *others]
        return counted if sum(string.weight for string in counted) >= self._least_weight else []


def _short_strings(words: Words, weights: Ints) -> list[ShortString]:
    offsets = words.hashes.offsets
    sizes = words.hashes.lengths
    starts = offsets[:-1]
    string_weights = np.diff(arrays.offsets_of(weights)[offsets])
    columns = words.runs_at(starts, sizes), sizes, string_weights, words.runs_at(starts, QUESTION_WORDS)
    return list(map(ShortString._make, zip(*(column.tolist() for column in columns), strict=True)))
