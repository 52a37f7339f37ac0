"""Go on with the training of a BPE where it stopped (continued BPE training: Purason et al., arXiv 2512.03989).

The words of the new corpus are cut by the old tokenizer. Then the most frequent pair of neighbouring tokens is merged
into a new one, again and again:

    Ġ κ α ι  ->  Ġ κ αι  ->  Ġκ αι  ->  Ġκαι

The new merges rank after all old ones, so the tokenizer will first cut a word as it always did, and then take just
these steps. So every new token can be reached, and no text gets longer.

All distinct words lie end to end in one array, as a linked list, and NumPy makes a merge in all of them at once. Counts
are not kept up to date. Every occurrence of a pair arises when the newer of its two tokens is made, so after that its
count can only fall. The heap therefore holds upper bounds, and only the pair at its top is counted again.
"""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pipeline.arrays import Ints, Ragged, changes

# Stands between two words, and in the place of a token that was merged into its left neighbour.
_NO_TOKEN = -1


class NewEntry(NamedTuple):
    """A learned entry, with the two entries that it joins. A character that the vocabulary lacked has no merge."""

    token: str
    merge: tuple[str, str] | None


class _Candidate(NamedTuple):
    """A pair of ids, or a character if `left` is `_NO_TOKEN`. Among equal counts, that sorts a character first."""

    negated_count: int
    left: int
    right: int
    positions: Ints  # where the pair may still start. No two candidates have the same ids, so this is never compared.


def continue_training(
    words: Ragged,
    counts: Ints,
    tokens: list[str],
    new_characters: dict[int, int],
    is_allowed: Callable[[str], bool],
) -> Iterator[NewEntry]:
    """Yield new entries, the most useful first, until every word is one token.

    `words` has the ids of each distinct word, `counts` how often each occurs, and `tokens` the string of each id.
    `new_characters` has the ids that stand for characters which the vocabulary lacks, each with the number of tokens
    that it takes without an entry. A character is at least as frequent as any pair that has it, so it comes first.
    """
    tokens = list(tokens)
    text = _Words(words, counts)
    heap = text.all_pairs()
    occurrences = np.bincount(words.values, np.repeat(counts, words.lengths), minlength=len(tokens))
    for id, old_length in new_characters.items():
        # An entry saves all but one of the character's byte tokens. To replace an unk saves none, but counts as one.
        saved_tokens = int(occurrences[id]) * max(1, old_length - 1)
        heap.append(_Candidate(-saved_tokens, _NO_TOKEN, id, np.zeros(0, np.int32)))
    heapq.heapify(heap)

    while heap:
        candidate = heapq.heappop(heap)
        if candidate.left == _NO_TOKEN:
            yield NewEntry(tokens[candidate.right], None)
            continue
        recounted = text.recount(candidate)
        if recounted.negated_count != candidate.negated_count:
            if recounted.negated_count:
                heapq.heappush(heap, recounted)
            continue
        left, right = tokens[candidate.left], tokens[candidate.right]
        if not is_allowed(left + right):
            continue
        for new_pair in text.merge(recounted, new_id=len(tokens)):
            heapq.heappush(heap, new_pair)
        tokens.append(left + right)
        yield NewEntry(left + right, (left, right))


class _Words:
    """The distinct words as they are cut so far. A *position* is the index that a token had at the start."""

    def __init__(self, words: Ragged, counts: Ints) -> None:
        with_borders = Ragged(words.values.astype(np.int32), words.offsets).ended(_NO_TOKEN)
        self._ids = with_borders.values
        self._counts = np.repeat(counts, with_borders.lengths)
        # The position before the first is -1, which NumPy takes for the last one. That is a border too.
        self._previous = np.arange(-1, len(self._ids) - 1, dtype=np.int32)
        self._next = np.arange(1, len(self._ids) + 1, dtype=np.int32)

    def all_pairs(self) -> list[_Candidate]:
        return self._pairs_at(np.flatnonzero(self._ids != _NO_TOKEN).astype(np.int32))

    def recount(self, pair: _Candidate) -> _Candidate:
        """Return the pair with the positions at which it still stands, and with its true count."""
        positions = pair.positions
        positions = positions[(self._ids[positions] == pair.left) & (self._ids[self._next[positions]] == pair.right)]
        count = self._counts[self._without_overlaps(pair, positions)].sum()
        return _Candidate(-int(count), pair.left, pair.right, positions)

    def merge(self, pair: _Candidate, new_id: int) -> list[_Candidate]:
        """Replace a pair that was just counted by a new token, and return the pairs that this token is part of."""
        starts = self._without_overlaps(pair, pair.positions)
        second_halves = self._next[starts]
        following = self._next[second_halves]
        self._ids[starts] = new_id
        self._ids[second_halves] = _NO_TOKEN
        self._next[starts] = following
        self._previous[following] = starts

        preceding = self._previous[starts]
        preceding_ids = self._ids[preceding]
        # A neighbour that is the new token too is among `starts` already.
        is_other_token = (preceding_ids != _NO_TOKEN) & (preceding_ids != new_id)
        return self._pairs_at(np.concatenate([preceding[is_other_token], starts]))

    def _without_overlaps(self, pair: _Candidate, positions: Ints) -> Ints:
        """Return the positions that a merge from left to right uses. In "a a a a", those are the first and third."""
        if pair.left != pair.right or len(positions) < 2:
            return positions
        indices = np.arange(len(positions))
        starts_run = np.append(True, self._next[positions[:-1]] != positions[1:])
        index_in_run = indices - np.maximum.accumulate(indices * starts_run)
        return np.compress(index_in_run % 2 == 0, positions)

    def _pairs_at(self, positions: Ints) -> list[_Candidate]:
        """Return a candidate for each different pair that starts at these positions, which keep their order."""
        positions = positions[self._ids[self._next[positions]] != _NO_TOKEN]
        if not len(positions):
            return []
        # Both ids of a pair go into one number, so that sorting brings equal pairs together.
        keys = self._ids[positions].astype(np.int64) << 32 | self._ids[self._next[positions]]
        order = np.argsort(keys, kind="stable")
        keys, positions = keys[order], positions[order]
        starts = np.flatnonzero(changes(keys))
        counts = np.add.reduceat(self._counts[positions], starts)

        borders = [*starts.tolist(), len(positions)]
        candidates = []
        for index, (key, count) in enumerate(zip(keys[starts].tolist(), counts.tolist(), strict=True)):
            left, right = divmod(key, 1 << 32)
            candidates.append(_Candidate(-count, left, right, positions[borders[index] : borders[index + 1]]))
        return candidates
