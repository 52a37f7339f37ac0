"""Read the text and the words of a snapshot's stored rows, once for all who need them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pyarrow as pa

from pipeline.arrays import Ragged
from pipeline.encode.reader import RowReader
from pipeline.memory import release_memory
from pipeline.output.columns import IDS
from pipeline.output.snapshot import Snapshot
from pipeline.selection.words.runs import Words
from pipeline.selection.words.texts import Decoder, Texts
from pipeline.tokenizer.token_text import TokenText

# Working on about this many tokens at a time keeps the arrays small, and the calls from Python few.
_CHUNK_TOKENS = 1 << 18
# The decoder of the tokenizer that this process has used last, by that tokenizer's hash.
_last_decoder: dict[str, Decoder] = {}


@dataclass(frozen=True)
class Chunk:
    """A few consecutive rows. Their text and their words are worked out when they are first asked for."""

    rows: pa.RecordBatch
    reader: RowReader

    @classmethod
    def split(cls, rows: pa.RecordBatch, reader: RowReader) -> Iterator[Self]:
        """Yield all rows of a batch, in chunks."""
        start = 0
        for ids in Ragged.of(rows[IDS]).chunks(_CHUNK_TOKENS):
            yield cls(rows.slice(start, len(ids)), reader)
            start += len(ids)

    @cached_property
    def texts(self) -> Texts:
        """The text of each row, without its framing. A special token in it counts as a space."""
        utf8 = self.reader.compared_texts(self.rows)
        if utf8 is not None:  # Conversations store their own words, since their ids have the template's too.
            return Texts.of_utf8(utf8)
        return decoder_of(self.reader.snapshot).decode(self.reader.unframed_ids(self.rows))

    @cached_property
    def words(self) -> Words:
        return Words.of(self.texts)

    def words_with_background(self) -> Words:
        """Return `words`, with those of each conversation's system messages and documents in front."""
        background = self.reader.background_texts(self.rows)
        if background is None:
            return self.words
        own = self.reader.compared_texts(self.rows)
        assert own is not None
        return Words.of(Texts.of_utf8(Ragged.side_by_side([background, own])))


def decoder_of(snapshot: Snapshot) -> Decoder:
    """Return the decoder of a snapshot's ids. It is slow to build, so it is kept."""
    tokenizer = snapshot.manifest.recipe.tokenizer
    if tokenizer not in _last_decoder:
        _last_decoder.clear()
        _last_decoder[tokenizer] = Decoder(TokenText(snapshot.spec()).word_bytes(snapshot.vocabulary()))
        release_memory()  # Parsing a large tokenizer has left tens of megabytes.
    return _last_decoder[tokenizer]
