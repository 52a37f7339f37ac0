"""The readers of conversations and of preference pairs. reader.py says what each method is for.

These rows differ from texts in three ways:

- Only some tokens have a loss. A column says which.
- Most of their tokens may come from a chat template, which would make any two short conversations look alike. So they
  are compared by the column that compared.py describes, and not by their ids.
- A row that is cut just anywhere teaches a model nothing useful, so they are packed whole, or cut after an answer.
"""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.config import ExportConfig, MixConfig, PackConfig
from pipeline.encode.reader import RowReader
from pipeline.errors import ConfigError, RefusedError
from pipeline.output.columns import (
    BACKGROUND,
    COMPARED,
    CONTEXT,
    DIGEST,
    IDS,
    LOSS_MASK,
    MASKS,
    PAIR_COLUMNS,
    PAIR_PARTS,
    QUESTION,
    WORDS,
    TokenColumn,
)

# The first revision of the chat encoder whose column `compared` has the field `background`.
_REVISION_WITH_BACKGROUND = 4


class ChatReader(RowReader):
    """Reads conversations. One conversation can have several rows, which are always in the same batch."""

    noun: ClassVar[str] = "conversations"
    token_columns: ClassVar[tuple[TokenColumn, ...]] = (LOSS_MASK,)
    is_prose: ClassVar[bool] = False
    may_cut: ClassVar[bool] = False
    may_lose_turns: ClassVar[bool] = True
    pack_strategy: ClassVar[str] = "best_fit"
    # Another template, or another date in the same one, gives other ids.
    has_unstable_ids: ClassVar[bool] = True
    is_split_by_id: ClassVar[bool] = False
    # The column that is above 0 for the tokens that have a loss.
    _loss_column: ClassVar[str] = MASKS

    def is_continuation(self, rows: pa.RecordBatch) -> Mask:
        return arrays.nulls(rows[COMPARED].field(WORDS))

    def contents(self, rows: pa.RecordBatch) -> pa.Array:
        return rows[COMPARED].field(DIGEST)

    def compared_texts(self, rows: pa.RecordBatch) -> Ragged | None:
        return Ragged.of(rows[COMPARED].field(WORDS))

    def background_texts(self, rows: pa.RecordBatch) -> Ragged | None:
        texts = Ragged.of(rows[COMPARED].field(BACKGROUND))
        return texts if len(texts.values) else None

    def require_background(self) -> None:
        if self.snapshot.manifest.encoder.revision < _REVISION_WITH_BACKGROUND:
            raise RefusedError(
                f"The conversations of {self.snapshot.storage.root} are from an earlier release, whose rows do not "
                "have the text of their system messages, which select.benchmarks searches.",
                "Refresh it with `tokenmill run`.",
            )

    def contexts(self, rows: pa.RecordBatch) -> Ints:
        return arrays.view(rows[COMPARED].field(CONTEXT))

    def split_values(self, rows: pa.RecordBatch) -> pa.Array:
        """Split by the first question, so that all answers to one question end up on the same side."""
        return rows[COMPARED].field(QUESTION)

    def trained_tokens(self, rows: pa.RecordBatch, lengths: Ints) -> Ints:
        masks = Ragged.of(rows[self._loss_column])
        trained_before = arrays.offsets_of(masks.values > 0)
        starts = masks.offsets[:-1]
        counts: Ints = trained_before[starts + lengths] - trained_before[starts]
        return counts

    def shown_ids(self, ids: Ints) -> Ints:
        """Keep every id: the special tokens are the template's, and show where the turns start."""
        return ids

    def shown_columns(self, row: dict[str, Any]) -> dict[str, list[int]]:
        return {MASKS: row[MASKS]}

    def excerpt(self, ids: list[int]) -> str:
        return self._spec.compiled.decode(ids, skip_special_tokens=False)

    @property
    def search_mode(self) -> str:
        """A template's special strings became special tokens, so those in a searched text must do so too."""
        return "match"

    def fitting_lengths(self, rows: pa.RecordBatch, limit: int) -> Ints:
        """Keep a row that fits whole, and cut any other after its last answer that fits.

        For the mask 0 1 1 0 0 1 1, a limit of 7 keeps 7 tokens, a limit of 5 keeps 3, and a limit of 2 keeps none.
        """
        masks = Ragged.of(rows[MASKS])
        starts = masks.offsets[:-1]
        # An answer ends where the mask drops from 1 to 0. The leading 0 gives every search something to find.
        answer_ends = np.append(0, np.flatnonzero(masks.values[:-1] > masks.values[1:]) + 1)
        last_fitting = answer_ends[np.searchsorted(answer_ends, starts + limit, side="right") - 1]
        # That end lies in an earlier row if no answer of this one fits.
        cut_lengths = np.maximum(0, last_fitting - starts)
        return np.where(masks.lengths <= limit, masks.lengths, cut_lengths)

    def check_export(self, options: ExportConfig, mix: MixConfig) -> None:
        if not options.drop_masks:
            raise RefusedError(
                "An export has no place for assistant_masks, so every token would be trained on.",
                "Use `tokenmill pack`, which keeps the masks, or set export.drop_masks=true.",
            )
        if mix.by == "trained_tokens":
            raise ConfigError(
                "mix.by=trained_tokens counts by the masks that export.drop_masks=true drops.", "Use mix.by=tokens."
            )


class FirstRevisionChatReader(ChatReader):
    """Reads the conversations that revision 1 of the chat encoder wrote.

    Each has one row and no `compared` column, so they are compared by their ids, as texts are.
    """

    is_continuation = RowReader.is_continuation
    contents = RowReader.contents
    compared_texts = RowReader.compared_texts
    contexts = RowReader.contexts
    split_values = RowReader.split_values
    is_split_by_id: ClassVar[bool] = True

    def require_words(self) -> None:
        raise RefusedError(
            f"The conversations of {self.snapshot.storage.root} are from an earlier release, whose rows do not "
            "tell their own words from the chat template's, as select.dedup=near and select.benchmarks need.",
            "Refresh it with `tokenmill run`.",
        )


class PreferenceReader(ChatReader):
    """Reads preference pairs. A row's ids are the prompt, the chosen answer and the rejected answer, end to end."""

    noun: ClassVar[str] = "preference pairs"
    token_columns: ClassVar[tuple[TokenColumn, ...]] = (PAIR_PARTS,)
    may_lose_turns: ClassVar[bool] = False
    # A preference trainer takes one pair a row, in columns that no other kind of row has.
    pack_strategy: ClassVar[str] = "none"
    mixes_with_other_kinds: ClassVar[bool] = False
    _loss_column: ClassVar[str] = PAIR_PARTS.name

    def shown_columns(self, row: dict[str, Any]) -> dict[str, list[int]]:
        return split_pair(row[IDS], row[PAIR_PARTS.name])

    def needed_lengths(self, rows: pa.RecordBatch) -> Ints:
        return longer_side_lengths(Ragged.of(rows[PAIR_PARTS.name]))

    def fitting_lengths(self, rows: pa.RecordBatch, limit: int) -> Ints:
        """Keep a pair whole or not at all."""
        return np.where(self.needed_lengths(rows) <= limit, arrays.view(rows["length"]), 0)

    def check_pack(self, options: PackConfig) -> None:
        if options.strategy != "none":
            raise ConfigError("A preference pair needs a row of its own.", "Leave out pack.strategy.")

    def check_export(self, options: ExportConfig, mix: MixConfig) -> None:
        raise RefusedError("An export has no place for preference pairs.", "Use `tokenmill pack`.")


def longer_side_lengths(parts: Ragged) -> Ints:
    """Return the length of each pair's prompt and longer answer together. A trainer never joins the two answers.

    `parts` numbers the tokens of the prompt 0, and those of the answers 1 and 2. For 0 0 1 2 2 2 the result is 5.
    """
    chosen_lengths = parts.where(parts.values == 1).lengths
    rejected_lengths = parts.where(parts.values == 2).lengths
    lengths: Ints = parts.lengths - np.minimum(chosen_lengths, rejected_lengths)
    return lengths


def split_pair(ids: list[int], parts: list[int]) -> dict[str, list[int]]:
    """Split one pair's ids into `prompt_ids`, `chosen_ids` and `rejected_ids`, which `parts` numbers 0, 1 and 2."""
    columns: dict[str, list[int]] = {name: [] for name in PAIR_COLUMNS}
    for token_id, part in zip(ids, parts, strict=True):
        columns[PAIR_COLUMNS[part]].append(token_id)
    return columns
