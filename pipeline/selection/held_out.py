"""Complete the validation split, so that no text in it is trained on: neither in this result, nor in a later one.

A *result* is what one `pack` or `export` writes into its folder. The next one into that folder is a later result.

The hash split (`split.py`) has *drawn* validation documents by looking at each one alone. That is not enough, and three
more kinds of document are held out here:

1. **Exact copies** of a drawn document. With another id, or another URL, they are not drawn themselves.
2. **Documents that an earlier result held out.** The folder's `HoldoutLedger` has their keys.
3. **Survivors of dedup.** If dedup drops a validation document, the copy that it keeps goes to validation instead.

For example, the hash split draws document 7. Document 9 has the same text under another id, and document 2 is a near
copy. Without dedup, 7 and 9 are held out. With near dedup, 7 and 9 are dropped in favour of 2, and 2 is held out.

Then the new ledger is written. It has the old keys, and those of the *protected* documents, which are the held-out ones
and their dropped copies: 2, 7 and 9. A later result knows a document by any of these keys (see `read/identity.py`):

    key        made of                          finds the document
    content    its tokens                       after it has been renamed
    id         its record id                    after it has been edited, even in another file
    place      its input file and record id     after it has been edited, if other files use the same record ids
    member     its mix source, file and id      after it has been edited, if other mix sources have the same files too

The keys `id` and `place` are its *names*. A name that a training document has too is *ambiguous*. It stays out of the
ledger, or a corpus whose ids are row numbers would lose "row 17" of every file to validation for the sake of one copy.

Each task covers a span, which is a range of documents. Validation documents are few beside the corpus, so any list of
their keys fits in memory: the spans' lists are merged into one file, and each task of the next phase reads all of it.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.errors import RefusedError
from pipeline.execution.work import TaskReceipt, Work
from pipeline.progress import log
from pipeline.read.identity import NO_KEY
from pipeline.selection.dedup.duplicates import Duplicates
from pipeline.selection.holdout_ledger import HOW_TO_FORGET, HoldoutLedger, sorted_keys
from pipeline.selection.sources import DocumentRange, Sources
from pipeline.selection.split import AUTO, TOKEN_IDS, HashSplit
from pipeline.selection.statuses import CountsByGroup, Decisions, Recount, Status, decisions_of
from pipeline.storage.parts import Part

# For each kind of key, an array with the key of each document of a span.
KeysByKind = dict[str, Ints]
_NAME_KINDS = ("id", "place")


class SpanHoldout(TaskReceipt, frozen=True, kw_only=True):
    """What the phase "holding out" has decided for one span."""

    # The final decisions, and their counts.
    recount: Recount
    # How many documents are held out only because the ledger has them.
    remembered: int
    # For each document, whether it is protected.
    is_protected: Part
    # The keys of the protected documents, with a column for each kind.
    protected_keys: Part
    # The names of the protected documents, sorted.
    protected_names: Part


class _BeforeDedup(NamedTuple):
    is_validation: Mask
    remembered: int


@dataclass(frozen=True)
class HeldOut:
    """The steps of the module's description. Call `hold_out`, and then `write_ledger` with what that returned."""

    work: Work
    sources: Sources
    split: HashSplit
    ledger: HoldoutLedger
    # For each original group: the decisions of the filters and of the hash split, and the documents' keys.
    filtered: CountsByGroup
    duplicates: Duplicates | None

    def hold_out(self) -> list[SpanHoldout]:
        """Decide the final status of every document."""
        spans = self.sources.spans
        drawn_lists = [counts.drawn_contents for counts in self.filtered.values() if counts.drawn_contents]
        drawn_contents = self._merge("merging held-out keys", drawn_lists)
        survivors = None
        if self.duplicates:
            list_survivors = partial(self._list_survivors, self.duplicates, drawn_contents)
            survivor_lists = self.work.map("finding held-out copies", spans, list_survivors, Part)
            survivors = self._merge("merging held-out copies", survivor_lists)
        hold_out_span = partial(self._hold_out_span, drawn_contents, survivors)
        holdouts = self.work.map("holding out", spans, hold_out_span, SpanHoldout)
        self._refuse_other_split(holdouts)
        self._warn_of_new_draw(holdouts)
        return holdouts

    def write_ledger(self, holdouts: list[SpanHoldout]) -> Part:
        """Write the file by which the next result will recognise this one's held-out documents."""
        names = self._merge("merging held-out names", [holdout.protected_names for holdout in holdouts])
        list_ambiguous = partial(self._list_ambiguous_names, [holdout.is_protected for holdout in holdouts], names)
        ambiguous_lists = self.work.map("finding ambiguous ids", self.sources.spans, list_ambiguous, Part)
        write = partial(self._write_ledger, [holdout.protected_keys for holdout in holdouts], ambiguous_lists)
        return self.work.run_one("recording what is held out", write, Part)

    # The tasks of `hold_out`.

    def _list_survivors(self, duplicates: Duplicates, drawn_contents: Part, span: DocumentRange, prefix: str) -> Part:
        """List the dedup survivor of each validation document of the span. It may lie in any span."""
        decisions = duplicates.decisions(span)
        survivors = np.where(decisions.are_copies, decisions.matches, np.arange(span.start, span.end))
        was_validation = self._before_dedup(span, self._keys_of(span), drawn_contents).is_validation
        # The numbers are stored plus 1, because a list drops 0, which means NO_KEY.
        return self._write_list(prefix, [(survivors[was_validation] + 1).astype(np.uint64)])

    def _hold_out_span(
        self, drawn_contents: Part, survivor_list: Part | None, span: DocumentRange, prefix: str
    ) -> SpanHoldout:
        keys = self._keys_of(span)
        before = self._before_dedup(span, keys, drawn_contents)
        decisions = self.duplicates.decisions(span) if self.duplicates else self._filtered_decisions(span)
        decisions.statuses[decisions.stay & before.is_validation] = Status.VALIDATION

        survivors = np.zeros(0, np.int64)
        if survivor_list:
            survivors = self._read_list(survivor_list).astype(np.int64) - 1  # `_list_survivors` has added 1.
        survivors_here = survivors[(survivors >= span.start) & (survivors < span.end)]
        decisions.statuses[survivors_here - span.start] = Status.VALIDATION
        decisions = decisions.by_document()  # All rows of a conversation go to the same split.

        # A dropped copy of a held-out document is protected too, or it would be trained on once that one is deleted.
        is_dropped_copy = decisions.are_copies & arrays.is_among(decisions.matches, survivors)
        is_protected = before.is_validation | (decisions.statuses == Status.VALIDATION) | is_dropped_copy
        protected_keys = {kind: column[is_protected] for kind, column in keys.items()}
        return SpanHoldout(
            recount=Recount.write(self.work, prefix, span, decisions, self.filtered),
            remembered=before.remembered,
            is_protected=self.work.write_numbers(prefix, is_protected=is_protected.view(np.uint8)),
            protected_keys=self.work.write_numbers(prefix, **protected_keys),
            protected_names=self._write_list(prefix, [protected_keys[kind] for kind in _NAME_KINDS]),
        )

    def _before_dedup(self, span: DocumentRange, keys: KeysByKind, drawn_contents: Part) -> _BeforeDedup:
        """Find the span's validation documents if there were no dedup: the drawn, their copies and the ledger's."""
        decisions = self._filtered_decisions(span)
        statuses = decisions.statuses
        is_copy_of_drawn = arrays.is_among(keys["content"], self._read_list(drawn_contents))
        statuses[(statuses == Status.TRAIN) & is_copy_of_drawn] = Status.VALIDATION

        ledger_keys = self.ledger.read(self.work.storage).all
        is_in_ledger = np.any([arrays.is_among(column, ledger_keys) for column in keys.values()], axis=0)
        remembered = np.flatnonzero((statuses == Status.TRAIN) & is_in_ledger)
        statuses[remembered] = Status.VALIDATION
        return _BeforeDedup(decisions.by_document().statuses == Status.VALIDATION, len(remembered))

    def _refuse_other_split(self, holdouts: list[SpanHoldout]) -> None:
        """Refuse settings that ask for a split which would exclude documents that were held out before.

        The ledger would keep those held out, but the split would then not be the one that the user has asked for.
        """
        conflict = self.ledger.conflict_with(self.split)
        has_remembered = any(holdout.remembered for holdout in holdouts)
        # A result without a ledger file may not know all its validation documents, so any conflict counts.
        if conflict and (has_remembered or not self.ledger.file):
            raise self._refusal(conflict)
        if has_remembered and not self.split.fraction:
            raise self._refusal("select.validation_fraction is 0, so there is no validation split to keep them in")

    def _warn_of_new_draw(self, holdouts: list[SpanHoldout]) -> None:
        """Warn when a folder goes from the draw by token ids to the default, if that makes a difference."""
        old = self.ledger.split
        has_changed = old.fraction and (old.by, self.split.by) == (TOKEN_IDS, AUTO)
        if has_changed and any(holdout.remembered for holdout in holdouts):
            log.warning(
                "%s drew its validation split by token ids. Those documents stay held out, and others are drawn by "
                "their record ids, which an earlier result may have had in train. "
                "To draw as before, set select.split_by=ids, which stands for token ids",
                self.work.storage.root,
            )

    # The tasks of `write_ledger`.

    def _list_ambiguous_names(self, masks: list[Part], protected_names: Part, span: DocumentRange, prefix: str) -> Part:
        """List the names of protected documents, from any span, that an unprotected document of this span has too."""
        is_protected = self.work.read_numbers(masks[span.number])["is_protected"] > 0
        is_other = ~is_protected & self._filtered_decisions(span).stay
        keys = self._keys_of(span)
        other_names = np.concatenate([keys[kind][is_other] for kind in _NAME_KINDS])
        is_ambiguous = arrays.is_among(other_names, self._read_list(protected_names))
        return self._write_list(prefix, [other_names[is_ambiguous]])

    def _write_ledger(self, protected_keys: list[Part], ambiguous_lists: list[Part], prefix: str) -> Part:
        keys = self._read_keys(protected_keys)
        old = self.ledger.read(self.work.storage)
        contents = sorted_keys([keys["content"]])
        self._refuse_unrecognisable(old.content_only, contents)

        names = sorted_keys([keys[kind] for kind in _NAME_KINDS])
        ambiguous = sorted_keys([self._read_list(file) for file in ambiguous_lists])
        all_keys = sorted_keys([old.all, contents, np.setdiff1d(names, ambiguous), keys["member"]])
        content_only = sorted_keys([keys["content"][keys["id"] == NO_KEY]])
        # A document without an id can be found only by its content. The next result reads these as `content_only`.
        is_only_key = arrays.is_among(all_keys, content_only).astype(np.uint8)
        return self.work.write_numbers(prefix, key=all_keys, is_only_key=is_only_key)

    def _refuse_unrecognisable(self, old_content_only: Ints, contents: Ints) -> None:
        """Refuse if a new recipe has changed the tokens of held-out documents that are known by nothing else.

        A *recipe* is the tokenizer and the settings that an output was made with.
        """
        recipes = {source.origin.recipe for source in self.sources.inputs}
        still_has_old_recipes = self.ledger.recipes.issubset(recipes)
        if still_has_old_recipes:
            return
        has_split_without_file = self.ledger.split.fraction and not self.ledger.file
        if has_split_without_file or not arrays.is_among(old_content_only, contents).all():
            raise self._refusal(
                "they have no ids, so they cannot be found again now that the tokenizer or its settings have changed"
            )

    def _refusal(self, cause: str) -> RefusedError:
        message = f"Documents that {self.work.storage.root} has held out would move into train: {cause}."
        return RefusedError(message, HOW_TO_FORGET)

    # Reading and writing. A *list* is a file of distinct keys, sorted.

    def _filtered_decisions(self, span: DocumentRange) -> Decisions:
        return decisions_of(span, self.work, self.filtered)

    def _keys_of(self, span: DocumentRange) -> KeysByKind:
        files = (self.filtered[group.number].keys for group in span.groups)
        return self._read_keys([file for file in files if file])

    def _read_keys(self, files: list[Part]) -> KeysByKind:
        rows = pa.concat_batches([self.work.read_whole(file) for file in files])
        return {kind: arrays.view(rows[kind]) for kind in rows.schema.names}

    def _write_list(self, prefix: str, pieces: list[Ints]) -> Part:
        return self.work.write_numbers(prefix, key=sorted_keys(pieces))

    def _read_list(self, file: Part) -> Ints:
        return self.work.read_numbers(file)["key"]

    def _merge(self, title: str, lists: list[Part]) -> Part:
        """Merge lists into one, so that each task of the next phase has one file to read, and not thousands."""
        if len(lists) == 1:
            return lists[0]
        return self.work.run_one(title, partial(self._write_merged, lists), Part)

    def _write_merged(self, lists: list[Part], prefix: str) -> Part:
        return self._write_list(prefix, [self._read_list(file) for file in lists])
