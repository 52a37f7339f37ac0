"""Decide, in document order, which of the documents that resemble an earlier one stay.

**A document is removed if it is similar to one that stayed.** Removing all but one of each connected group would be
simpler, but in a chain of small edits the last document may have nothing in common with the first. If A ~ B and B ~ C,
but not A ~ C, then B is removed in favour of A, and C stays.

**Not every similar pair is known,** since a key pairs a document with only three others. Suppose that D is a copy of C,
but was paired only with B, which is removed. By the first rule alone, D would stay, and so would each further copy. So
the document that stays although it is similar to a removed one becomes that one's *heir*: C is the heir of B. Later
documents that are similar to B are removed in favour of C. They resemble C by way of B, and may not do so directly.
"""

import mmap
import tempfile

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints

# The arrays store a document's number plus 1, so that the zeros of a new file mean "nobody".
_NOBODY = 0


class Survivors:
    """Remembers two things of each removed document: its survivor, and its heir.

    That is 16 bytes for every document of the corpus. They lie in a sparse file, so only those that are set take room.
    """

    def __init__(self, documents: int) -> None:
        with tempfile.TemporaryFile() as file:
            file.truncate(16 * documents)
            self._mapped = mmap.mmap(file.fileno(), 0)
        self._survivors, self._heirs = np.frombuffer(self._mapped, np.int64).reshape(2, -1)

    def decide(self, numbers: Ints, matches: Ints) -> Ints:
        """Take the next similar pairs, sorted by number and then by match, and return the documents to remove."""
        self._mapped.madvise(mmap.MADV_DONTNEED)  # Release the pages that earlier calls touched. The file keeps them.
        offsets = np.append(np.flatnonzero(arrays.changes(numbers)), len(numbers))
        documents = numbers[offsets[:-1]]
        earliest_matches = matches[offsets[:-1]]
        # Most documents need no loop: their earliest match has stayed, and this call cannot change that.
        is_simple = (self._survivors[earliest_matches] == _NOBODY) & ~np.isin(earliest_matches, documents)
        self._survivors[documents[is_simple]] = earliest_matches[is_simple] + 1
        for index in np.flatnonzero(~is_simple).tolist():
            self._decide_one(int(documents[index]), matches[offsets[index] : offsets[index + 1]].tolist())
        removed: Ints = documents[self._survivors[documents] != _NOBODY]
        return removed

    def _decide_one(self, document: int, matches: list[int]) -> None:
        for match in matches:
            if self._survivors[match] == _NOBODY:  # The match has stayed.
                self._survivors[document] = match + 1
                return
        for match in matches:
            if self._heirs[match] != _NOBODY:
                self._survivors[document] = self._heirs[match]
                return
        self._heirs[matches] = document + 1

    def survivor_of(self, documents: Ints) -> Ints:
        """Return, for each document, the one that stays in its place. That is the document itself if it stays."""
        stored = self._survivors[documents]
        return np.where(stored == _NOBODY, documents, stored - 1)
