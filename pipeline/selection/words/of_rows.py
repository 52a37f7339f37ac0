"""Read the words of a snapshot's stored rows, whatever kind of row they are."""

from collections.abc import Iterator

import pyarrow as pa

from pipeline.arrays import Ints, Ragged
from pipeline.encode.reader import RowReader
from pipeline.output.columns import IDS
from pipeline.selection.words.runs import WordReader, Words
from pipeline.tokenizer.token_text import TokenText


class RowWords:
    """Finds the words in the rows of one snapshot. With `signs`, operators such as + count as words."""

    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self._word_readers: dict[bool, WordReader] = {}

    def of(self, rows: pa.RecordBatch, chosen: Ints | None = None, *, signs: bool = False) -> Iterator[Words]:
        """Yield the words of the rows, a few rows at a time. `chosen` limits this to the rows with these indices."""
        word_reader = self.word_reader(signs=signs)
        texts = self._reader.compared_texts(rows)
        if texts is not None:
            return word_reader.of_utf8(texts if chosen is None else texts.take(chosen))
        ids = Ragged.of(rows[IDS])
        return word_reader.of_ids(ids if chosen is None else ids.take(chosen))

    def word_reader(self, *, signs: bool = False) -> WordReader:
        """Return the object that finds the words in this snapshot's ids. It is slow to build, so it is kept."""
        if signs not in self._word_readers:
            snapshot = self._reader.snapshot
            token_bytes = TokenText(snapshot.spec()).word_bytes(snapshot.vocabulary())
            self._word_readers[signs] = WordReader(token_bytes, signs=signs)
        return self._word_readers[signs]
