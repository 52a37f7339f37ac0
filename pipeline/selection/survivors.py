"""Decide, in their order, which of the documents that have a similar earlier one stay.

A document goes if it is similar to one that stayed. Taking whole connected groups would be simpler, but
in a chain of small edits the last document may have nothing in common with the first.

Not every similar pair is known, since a key pairs a document with only three others. So the first
document that stays although it is similar to a removed one becomes that one's heir, and later documents
that are similar to the removed one go in its favour.
"""

import mmap
import tempfile

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints


class Survivors:
    """Two numbers for each document, plus one so that 0 is none. They lie in a sparse file, not in memory."""

    def __init__(self, documents: int) -> None:
        with tempfile.TemporaryFile() as file:
            file.truncate(16 * documents)
            self._mapped = mmap.mmap(file.fileno(), 0)
        self._keepers, self._heirs = np.frombuffer(self._mapped, np.int64).reshape(2, -1)

    def judge(self, numbers: Ints, matches: Ints) -> Ints:
        """The next similar pairs, sorted by both their sides. Returns the documents that go."""
        self._mapped.madvise(mmap.MADV_DONTNEED)
        borders = np.append(np.flatnonzero(arrays.changes(numbers)), len(numbers))
        documents, earliest = numbers[borders[:-1]], matches[borders[:-1]]
        is_plain = (self._keepers[earliest] == 0) & ~np.isin(earliest, documents)
        self._keepers[documents[is_plain]] = earliest[is_plain] + 1
        for index in np.flatnonzero(~is_plain).tolist():
            self._judge_one(int(documents[index]), matches[borders[index] : borders[index + 1]].tolist())
        gone: Ints = documents[self._keepers[documents] != 0]
        return gone

    def _judge_one(self, document: int, matches: list[int]) -> None:
        stayed = (match + 1 for match in matches if not self._keepers[match])
        self._keepers[document] = next(stayed, 0) or next(filter(None, map(self._heirs.__getitem__, matches)), 0)
        if not self._keepers[document]:
            self._heirs[matches] = document + 1

    def standing_for(self, documents: Ints) -> Ints:
        """Each document itself or, if it went, the one that it went for."""
        keepers = self._keepers[documents]
        return np.where(keepers, keepers - 1, documents)
