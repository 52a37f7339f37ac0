"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pipeline.config import CorpusConfig
from pipeline.corpus.records import (
    INVALID_UTF8,
    Bad,
    Record,
    no_such_field,
    spelling,
    text_fields,
    too_large,
    wanted_fields,
)
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import BLOCK_BYTES, BlockStream, UnreadableError
from pipeline.progress import log

_HEADER_WITHIN_LINES = 20
_HINT = "if quotes are ordinary text, set corpus.quoted=false"
_SPACES = re.compile(" *")
_UNDECODED = re.compile("[\udc80-\udcff]")


class _TooLargeError(Exception):
    pass


class _Lines:
    """Feeds `csv.reader`, counts lines, and skips the rest of a record that passes the limit."""

    def __init__(self, source: Iterator[bytes], limit: int, *, quoted: bool) -> None:
        self._text = io.TextIOWrapper(io.BufferedReader(BlockStream(source)), "utf-8", "surrogateescape", newline="")
        self._limit, self._quoted = limit, quoted
        self.count = self._length = self._quotes = 0
        self.record: list[str] = []

    def start_record(self) -> int:
        self._length = self._quotes = 0
        self.record = []
        return self.count + 1

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        pieces: list[str] = []
        while piece := self._text.readline(BLOCK_BYTES):
            self._length += len(piece)
            self._quotes += piece.count('"') if self._quoted else 0
            pieces = [*pieces, piece] if self._length <= self._limit else []
            if piece[-1] in "\r\n":
                self.count += 1
                if pieces or self._quotes % 2 == 0:
                    break
        if self._length > self._limit:
            if self._quotes % 2:
                raise UnreadableError(f"a quote is never closed; {_HINT}")
            raise _TooLargeError
        if not pieces:
            raise StopIteration
        self.record.append("".join(pieces))
        return self.record[-1]


def read_delimited(source: Iterator[bytes], shard: Shard, corpus: CorpusConfig) -> Iterator[Record]:
    head = next(source)
    if not head.strip():
        return
    limit = corpus.max_record_bytes
    csv.field_size_limit(max(csv.field_size_limit(), limit))
    header_line, dialect, header = _find_header(head, shard.format, corpus)
    feed = _Lines(chain([head], source), limit, quoted=corpus.quoted)
    while feed.count < header_line:
        feed.start_record()
        next(feed)
    rows = csv.reader(feed, strict=True, **dialect)
    names = [spelling(header, field) for field in wanted_fields(corpus)]
    if twice := [name for name in names if name is not None and header.count(name) > 1]:
        raise UnreadableError(f"its header has the column {twice[0]!r} twice")
    named = max(place for place, name in enumerate(header) if name) + 1
    ends_with_text = header[named - 1] in names[: len(text_fields(corpus))]
    suspicious = dialect["delimiter"] == "\t" and len(header) > 1  # many a TSV has no quoting
    while True:
        line = feed.start_record()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except _TooLargeError:
            yield line, too_large(corpus)
            continue
        except csv.Error as error:
            # After any of these, where the next record starts is unknown.
            if feed.count > line or "end of data" in str(error) or feed.record[0].count('"') % 2:
                raise UnreadableError(f"the quote that opens on line {line} is not closed properly; {_HINT}") from None
            yield line, Bad(f"malformed quoting ({error}); {_HINT}")
            continue
        # Spreadsheets write an empty row as its delimiters. A lone quoted cell is a text, however blank.
        if not "".join(cells).strip() and (len(cells) != 1 or '"' not in feed.record[0]):
            continue
        if suspicious and len(feed.record) > 1 and all(row.count("\t") == len(header) - 1 for row in feed.record):
            log.warning("%s:%d: a quote joins lines that each look like a row; %s", shard.source, line, _HINT)
            suspicious = False
        if dialect["skipinitialspace"]:
            cells = list(_with_indentation(cells, "".join(feed.record), quoted=corpus.quoted))
        # A stray delimiter shifts the cells, and the text would be cut short without a word.
        spills = len(cells) > len(header) or any(cells[named:]) if ends_with_text else any(cells[len(header) :])
        if len(cells) < named or spills:
            counts = f"the row has {len(cells)} cells and the header {named}"
            yield line, Bad(f"{counts}; check its quoting and corpus.delimiter")
        elif any(not cell.isascii() and _UNDECODED.search(cell) for cell in cells):
            yield line, Bad(INVALID_UTF8)
        else:
            yield line, dict(zip(header, cells, strict=False))


def _with_indentation(cells: list[str], record: str, *, quoted: bool) -> Iterator[str]:
    """`csv` skips every space before a cell, and only the first belongs to the delimiter."""
    start = 0
    for cell in cells:
        spaces = _SPACES.match(record, start).end() - start  # type: ignore[union-attr]
        in_quotes = quoted and record.startswith('"', start + spaces)
        yield cell if in_quotes else " " * (spaces - (start > 0)) + cell
        start += spaces + len(cell) + (cell.count('"') + 2 if in_quotes else 0) + 1


def _find_header(head: bytes, format: str, corpus: CorpusConfig) -> tuple[int, dict[str, Any], list[str]]:
    """The first line that names the text field, with the delimiter that makes it do so."""
    quoting = csv.QUOTE_MINIMAL if corpus.quoted else csv.QUOTE_NONE
    delimiters = corpus.delimiter or ("\t,;|" if format == "tsv" else ",;\t|")
    widest: list[str] = []
    filled: dict[str, list[int]] = {delimiter: [] for delimiter in delimiters}  # each earlier line's cells
    for number, line in enumerate(head[: 1 << 16].splitlines()[:_HEADER_WITHIN_LINES], 1):
        for delimiter in delimiters:
            dialect = {"delimiter": delimiter, "quoting": quoting}
            cells = next(csv.reader([line.decode("utf-8", "replace")], **dialect), [])  # type: ignore[arg-type]
            # A header written as `id, text` says that the rows have that space too.
            padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            cells = [cell.strip().strip('"') for cell in cells]
            if spelling(cells, corpus.text_field) is not None:
                if _is_title(filled[delimiter], sum(map(bool, cells))):
                    return number, dialect | {"skipinitialspace": padded}, cells
                raise UnreadableError(
                    f"its header has {no_such_field(corpus.text_field, widest)}. "
                    f"If line {number} is the header, remove the lines above it"
                )
            filled[delimiter].append(sum(map(bool, cells)))
            if len(cells) > len(widest) and (number == 1 or len(widest) < 2):
                widest = cells
    raise UnreadableError(f"its header has {no_such_field(corpus.text_field, widest)}")


def _is_title(above: list[int], width: int) -> bool:
    """Whether lines with so many cells cannot be a header and its rows, one of which happens to say `text`."""
    if width > 1:
        return max(above, default=0) < width
    return not above or (max(above) <= 1 and not above[-1])
