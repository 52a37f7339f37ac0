"""The reader of a snapshot's rows: what they hold, and how to read, compare, count, show and pack them.

Selection, packing and `show` treat each kind of row a little differently. Two texts are copies if their ids are equal,
but two conversations are copies if their messages are, whatever template rendered them. A text may be cut across two
packed rows, and a conversation may not. All such differences are methods of a reader, so that its callers ask for what
they need, and never for the kind of row.

`RowReader` reads plain text, and is the base of the readers in text.py and chat_readers.py. Its methods take `rows`, a
batch of stored rows, and return one value for each row unless they say otherwise.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.config import ExportConfig, MixConfig, PackConfig
from pipeline.errors import ConfigError
from pipeline.output.columns import IDS, TokenColumn
from pipeline.output.snapshot import Snapshot
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# `texts` decodes this many tokens at a time, to bound its memory.
_DECODED_TOKENS = 1 << 18


@dataclass(frozen=True)
class RowReader:
    """Reads rows that each hold one text."""

    snapshot: Snapshot

    # What the rows are, in the words of a message to the user.
    noun: ClassVar[str] = "texts"
    # The columns that have a value for each token, besides the ids.
    token_columns: ClassVar[tuple[TokenColumn, ...]] = ()
    # Whether the rows are running text, which rules for the quality of web pages can judge.
    is_prose: ClassVar[bool] = True
    # Whether a piece of a row is still useful training data, so that a pack may cut or rearrange the row.
    may_cut: ClassVar[bool] = True
    # Whether `pack.too_long=turns` can shorten a row that may not be cut anywhere else.
    may_lose_turns: ClassVar[bool] = False
    # What `pack.strategy=auto` means for these rows.
    pack_strategy: ClassVar[str] = "concat"
    # Whether these rows can be in one mix with rows of another kind.
    mixes_with_other_kinds: ClassVar[bool] = True
    # Whether a row's ids can change although its record and its tokenizer did not. A validation document is then also
    # remembered by its file and row number.
    has_unstable_ids: ClassVar[bool] = False
    # Whether the validation split goes by a record's id where there is one. If not, it always goes by `split_values`.
    is_split_by_id: ClassVar[bool] = True

    # Reading

    @property
    def framing_ids(self) -> list[int]:
        """The ids that may stand before or after a text, such as BOS and EOS."""
        return self.snapshot.manifest.framing_ids

    def texts(self, rows: pa.RecordBatch) -> Iterator[str]:
        """Decode each row, without its framing."""
        added_prefix = self.added_prefix or ""
        for chunk in self.unframed_ids(rows).chunks(_DECODED_TOKENS):
            for utf8 in chunk.decode(self._token_bytes).views():
                yield str(utf8, "utf-8", "replace").removeprefix(added_prefix)

    @property
    def decodes_faithfully(self) -> bool:
        """Whether `texts` gives back letter case and line ends. BERT's tokenizer, for one, loses both."""
        return self.added_prefix is not None

    def is_continuation(self, rows: pa.RecordBatch) -> Mask:
        """Say which rows belong to the same document as the row before them. A text has only one row."""
        return np.zeros(len(rows), bool)

    def unframed_ids(self, rows: pa.RecordBatch) -> Ragged:
        ids = Ragged.of(rows[IDS])
        starts, ends = inside_framing(ids, self.framing_ids)
        return ids.slices(starts, ends)

    @cached_property
    def _spec(self) -> Spec:
        """The snapshot's tokenizer. Only worker tasks should use this, or it would be pickled with every task."""
        return self.snapshot.spec()

    @cached_property
    def _token_bytes(self) -> Ragged:
        """The UTF-8 bytes of each token, by id."""
        token_text = TokenText(self.snapshot.spec())
        return Ragged.from_bytes([token_text.bytes_of(token) for token in self.snapshot.vocabulary()])

    @cached_property
    def added_prefix(self) -> str | None:
        """The spaces that the tokenizer puts before a text. None if a text does not survive a round trip."""
        return TokenText(self.snapshot.spec()).added_prefix()

    # Comparing

    def contents(self, rows: pa.RecordBatch) -> pa.Array:
        """Return bytes that are equal for exact copies, also across outputs with another framing or type of ids."""
        ids = self.unframed_ids(rows)
        return Ragged(ids.values.astype("<u4", copy=False), ids.offsets).as_binary()

    def compared_texts(self, rows: pa.RecordBatch) -> Ragged | None:
        """Return the UTF-8 whose words count for near deduplication and the search for benchmarks.

        None means that the words are read from the rows' ids, as they are for texts.
        """
        return None

    def require_words(self) -> None:
        """Raise an error if the words that are compared would not be what the documents themselves say."""

    def background_texts(self, rows: pa.RecordBatch) -> Ragged | None:
        """Return the UTF-8 that is searched for benchmarks besides `compared_texts`, or None if there is none."""
        return None

    def require_background(self) -> None:
        """Raise an error if the rows may have text that the search for benchmarks would miss."""

    def contexts(self, rows: pa.RecordBatch) -> Ints:
        """Return a hash of what two rows must share, besides their words, to be copies. For texts that is nothing."""
        return np.zeros(len(rows), np.uint64)

    def split_values(self, rows: pa.RecordBatch) -> pa.Array:
        """Return the bytes whose hash decides between train and validation, where no id or other column does.

        These must never change between releases, or the same keys would hold out other documents.
        """
        return Ragged.of(rows[IDS]).as_binary()

    # Counting

    def document_lengths(self, rows: pa.RecordBatch) -> Ints:
        """Return the length of each row's document. For a document with several rows, that is its longest row's."""
        lengths = arrays.view(rows["length"])
        is_first = ~self.is_continuation(rows)
        if is_first.all():
            return lengths
        longest = np.maximum.reduceat(lengths, np.flatnonzero(is_first))
        document_of_row = np.cumsum(is_first) - 1
        return np.asarray(longest[document_of_row])

    def trained_tokens(self, rows: pa.RecordBatch, lengths: Ints) -> Ints:
        """Count the tokens that have a loss, among the first `lengths[i]` tokens of each row `i`."""
        return lengths

    # Showing

    def shown_ids(self, ids: Ints) -> Ints:
        """Return the ids of one row that make up the text that `show` prints. The framing is left out."""
        row = Ragged(ids, np.array([0, len(ids)]))
        starts, ends = inside_framing(row, self.framing_ids)
        return ids[starts[0] : ends[0]]

    def shown_columns(self, row: dict[str, Any]) -> dict[str, list[int]]:
        """Return the lists that `show` gives for one row besides its ids, by their names in its JSON."""
        return {}

    def excerpt(self, ids: list[int]) -> str:
        """Decode the ids of one row for a report."""
        return self._spec.compiled.decode(ids, skip_special_tokens=True)

    @property
    def search_mode(self) -> str:
        """The value of `encode.special_tokens` with which to tokenize a text that is searched for in the rows."""
        return str(self.snapshot.manifest.recipe.entries["encode.special_tokens"])

    # Packing

    def needed_lengths(self, rows: pa.RecordBatch) -> Ints:
        """Return the least `pack.length` at which each row's document is packed without a cut."""
        return self.document_lengths(rows)

    def fitting_lengths(self, rows: pa.RecordBatch, limit: int) -> Ints:
        """Return how many leading tokens of each row are worth keeping if at most `limit` fit. It may be 0."""
        return np.minimum(arrays.view(rows["length"]), limit)

    def check_pack(self, options: PackConfig) -> None:
        """Raise an error if the rows cannot be packed with these keys. `options.strategy` is never "auto"."""
        if options.layout == "reward":
            raise ConfigError(
                f"pack.layout=reward is for preference pairs, and {self.snapshot.storage.root} holds {self.noun}.",
                "Choose pack.layout=trl or pack.layout=labels.",
            )

    def check_export(self, options: ExportConfig, mix: MixConfig) -> None:
        """Raise an error if the rows cannot be exported with these keys. An export holds only ids."""


def inside_framing(ids: Ragged, framing_ids: list[int]) -> tuple[Ints, Ints]:
    """Return where each row's text starts and ends in `ids.values`, without a framing id at either end.

    With BOS = 1 and EOS = 2, the rows [1, 7, 8, 2] and [9, 2] give the starts [1, 4] and the ends [3, 5].
    """
    starts = ids.offsets[:-1].copy()
    ends = ids.offsets[1:].copy()
    non_empty = np.flatnonzero(ids.lengths)
    starts[non_empty] += np.isin(ids.values[starts[non_empty]], framing_ids)
    ends[non_empty] -= np.isin(ids.values[ends[non_empty] - 1], framing_ids)
    # A row that is a single framing id has lost it at both ends.
    return starts, np.maximum(starts, ends)
