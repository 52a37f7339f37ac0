"""Read the words of a snapshot's stored rows, whatever kind of row they are."""

from collections.abc import Iterator
from functools import cached_property

import pyarrow as pa

from pipeline.arrays import Ints, Ragged
from pipeline.encode.reader import RowReader
from pipeline.output.columns import IDS
from pipeline.selection.words.fold import fold_ascii
from pipeline.selection.words.runs import WordReader, Words, sizes_of_folded
from pipeline.tokenizer.token_text import TokenText


class RowWords:
    """Finds the words in the rows of one snapshot. With `marks`, punctuation and symbols count as words too."""

    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self._word_readers: dict[bool, WordReader] = {}

    def of(self, rows: pa.RecordBatch, chosen: Ints | None = None, *, marks: bool = False) -> Iterator[Words]:
        """Yield the words of the rows, a few rows at a time. `chosen` limits this to the rows with these indices."""
        word_reader = self.word_reader(marks=marks)
        texts = self._reader.compared_texts(rows)
        if texts is not None:  # Conversations store their own words, since their ids have the template's too.
            return word_reader.of_utf8(texts if chosen is None else texts.take(chosen))
        ids = Ragged.of(rows[IDS])
        return word_reader.of_ids(ids if chosen is None else ids.take(chosen))

    def sizes(self, rows: pa.RecordBatch) -> Ints:
        """Return the bytes in each row's text, apart from whitespace and from the punctuation of ASCII."""
        texts = self._reader.compared_texts(rows)
        if texts is None:
            return self.word_reader().sizes(Ragged.of(rows[IDS]))
        return sizes_of_folded(fold_ascii(texts.as_binary().to_pylist(), marks=False))

    def word_reader(self, *, marks: bool = False) -> WordReader:
        """Return the object that finds the words in this snapshot's ids. It is slow to build, so it is kept."""
        if marks not in self._word_readers:
            self._word_readers[marks] = WordReader(self._token_bytes, marks=marks)
        return self._word_readers[marks]

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        snapshot = self._reader.snapshot
        return list(TokenText(snapshot.spec()).word_bytes(snapshot.vocabulary()))
