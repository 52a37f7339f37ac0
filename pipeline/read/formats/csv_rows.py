"""Parse CSV and TSV rows one by one with Python's `csv`. This slow path defines the result that Arrow's must match.

Each row ends in one of four ways:

- It is a record.
- It is blank, and is skipped.
- It is a reject: too large, badly quoted within one line, not UTF-8, or with the wrong number of cells.
- It stops the run, because rows may be lost. The file is truncated, or a quote is not closed where it should be.

The last case matters most in files that were written without quoting, where a text may start with a quote:

    1,"So it begins
    2,More text
    3,and so it ends"

To a parser this is one valid record with three lines. `_looks_like_joined_rows` guards against that, from two
lines on in a TSV file, and from ten in a CSV file.
"""

import csv
import io
import re
from collections.abc import Iterator

from pipeline.read.fields import Fields, find_name
from pipeline.read.formats.csv_header import Header
from pipeline.read.read_errors import UnreadableError
from pipeline.read.records import INVALID_UTF8, BadRecordError, Record, too_large
from pipeline.read.streams import BLOCK_BYTES, chunks_as_file

# A record is suspected of being joined rows if it has this many lines that each look like a row. Tabs are rare in a
# text, so two lines are enough there. Commas are common, and a few lines may have the right number by chance.
MIN_JOINED_LINES = 10
_MIN_JOINED_LINES_WITH_TABS = 2
_QUOTING_HINT = "if quotes are ordinary text, set corpus.quoted=false"
_SPACES = re.compile(" *")
# The "surrogateescape" error handler decodes each invalid byte to one of these characters.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_rows(chunks: Iterator[bytes], lines_before: int, header: Header, fields: Fields) -> Iterator[Record]:
    """Yield the records in these chunks, which start at a row, after `lines_before` lines of the file."""
    corpus = fields.corpus
    # This limit is global to the process, so it is only ever raised. `_LineFeed` enforces ours.
    csv.field_size_limit(max(csv.field_size_limit(), corpus.max_record_bytes))
    feed = _LineFeed(chunks, lines_before, corpus.max_record_bytes, quoted=corpus.quoted)
    rows = csv.reader(
        feed,
        strict=True,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if corpus.quoted else csv.QUOTE_NONE,
        skipinitialspace=header.padded,
    )
    checker = _RowChecker(header, fields)
    while True:
        line = feed.start_record()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except _RecordTooLargeError:
            yield line, too_large(corpus)
            continue
        except csv.Error as error:
            yield line, _reject_bad_quoting(error, line, feed)
            continue

        # Spreadsheets write an empty row as only its delimiters. But a lone quoted cell is a text, however blank.
        if not "".join(cells).strip():
            is_lone_quoted_cell = len(cells) == 1 and '"' in feed.record_lines[0]
            if not is_lone_quoted_cell:
                continue
        # By setting corpus.delimiter, the user vouches for the file's quoting.
        if not corpus.delimiter and _looks_like_joined_rows(feed.record_lines, header):
            raise UnreadableError(
                f"a quote on line {line} joins lines that each look like a row; {_QUOTING_HINT}, "
                "and if they are meant so, give the delimiter as corpus.delimiter"
            )
        if header.padded:
            cells = list(_restore_indentation(cells, "".join(feed.record_lines), quoted=corpus.quoted))
        yield line, checker.record_of(cells, line, feed.record_lines[-1])


def _reject_bad_quoting(error: csv.Error, line: int, feed: "_LineFeed") -> BadRecordError:
    """Return the reject for a row that `csv` refused. Raise if it is not certain that the next line starts a record."""
    spans_lines = feed.line_count > line
    reached_end_of_file = "end of data" in str(error)
    if spans_lines or reached_end_of_file or feed.record_lines[0].count('"') % 2:
        raise UnreadableError(f"the quote that opens on line {line} is not closed properly; {_QUOTING_HINT}") from None
    return BadRecordError(f"malformed quoting ({error}); {_QUOTING_HINT}")


def _looks_like_joined_rows(lines: list[str], header: Header) -> bool:
    """Return whether a record has many lines, each with just as many delimiters as a row has."""
    min_lines = _MIN_JOINED_LINES_WITH_TABS if header.delimiter == "\t" else MIN_JOINED_LINES
    delimiters_per_row = len(header.names) - 1
    if len(lines) < min_lines or delimiters_per_row == 0:
        return False
    return all(line.count(header.delimiter) == delimiters_per_row for line in lines)


def _restore_indentation(cells: list[str], raw_record: str, *, quoted: bool) -> Iterator[str]:
    """Give back the spaces that `skipinitialspace` took from the cells of a padded file.

    In `1,    return x`, only the first space belongs to the delimiter, and the others are the text's indentation.
    """
    position = 0
    for cell in cells:
        spaces = _SPACES.match(raw_record, position).end() - position  # type: ignore[union-attr]
        if quoted and raw_record.startswith('"', position + spaces):
            yield cell
            written_size = len(cell) + cell.count('"') + 2  # Its quotes were doubled, and two more enclose it.
        else:
            padding = 1 if position > 0 else 0
            yield " " * (spaces - padding) + cell
            written_size = len(cell)
        position += spaces + written_size + 1  # The 1 is the delimiter.


class _RowChecker:
    """Turns a row's cells into a record, if they fit the header."""

    def __init__(self, header: Header, fields: Fields) -> None:
        self._names = header.names
        # A spreadsheet may add columns without a name at the end. A row need not have cells for those.
        self._width = max(index for index, name in enumerate(header.names) if name) + 1
        text_columns = [find_name(header.names, path) for path in fields.text_paths]
        self._text_is_last = header.names[self._width - 1] in text_columns

    def record_of(self, cells: list[str], line: int, last_raw_line: str) -> dict[str, str] | BadRecordError:
        has_too_few = len(cells) < self._width
        has_too_many = len(cells) > self._width and self._has_stray_delimiter(cells)
        if has_too_few and not last_raw_line.endswith(("\n", "\r")):
            raise EOFError(
                f"its last row, on line {line}, has no line end, and only {len(cells)} of {self._width} cells"
            )
        if has_too_few or has_too_many:
            counts = f"the row has {len(cells)} cells and the header {self._width}"
            return BadRecordError(f"{counts}; check its quoting and corpus.delimiter")
        for cell in cells:
            if not cell.isascii() and _UNDECODED_BYTE.search(cell):
                return BadRecordError(INVALID_UTF8)
        return dict(zip(self._names, cells, strict=False))

    def _has_stray_delimiter(self, cells: list[str]) -> bool:
        """Return whether extra cells suggest an unquoted delimiter, which would cut a text short without a word.

        The header `id,text,,` has four `_names`, and a `_width` of two, since its last two columns have no name.
        """
        if self._text_is_last:
            # Even an empty extra cell counts, since the text may have ended with a comma.
            return len(cells) > len(self._names) or any(cells[self._width :])
        return any(cells[len(self._names) :])


class _RecordTooLargeError(Exception):
    """Signals that `_LineFeed` has skipped a record. It passes through `csv.reader`, which stays usable."""


class _LineFeed:
    """Feeds lines to `csv.reader`, and keeps what that does not: the line count, and the current record's raw lines.

    It also enforces the size limit. The rest of a record that passes it is skipped, without being held in memory, up to
    the first line end at which all its quotes are closed.
    """

    def __init__(self, chunks: Iterator[bytes], lines_before: int, max_size: int, *, quoted: bool) -> None:
        self.line_count = lines_before
        self.record_lines: list[str] = []
        self._text = io.TextIOWrapper(chunks_as_file(chunks), "utf-8", "surrogateescape", newline="")
        self._max_size = max_size
        self._quoted = quoted
        self._first_line = lines_before + 1
        self._record_size = 0
        self._record_quotes = 0

    def start_record(self) -> int:
        """Forget the previous record, and return the number of the line on which the next starts."""
        self.record_lines = []
        self._record_size = 0
        self._record_quotes = 0
        self._first_line = self.line_count + 1
        return self._first_line

    def __iter__(self) -> "_LineFeed":
        return self

    def __next__(self) -> str:
        pieces: list[str] = []  # A very long line is read in several pieces.
        while piece := self._text.readline(BLOCK_BYTES):
            self._record_size += len(piece)
            if self._quoted:
                self._record_quotes += piece.count('"')
            fits = self._record_size <= self._max_size
            if fits:
                pieces.append(piece)
            if piece[-1] in "\r\n":
                self.line_count += 1
                # A line that fits goes to `csv`. A record that does not is skipped until its quotes are closed.
                if fits or self._record_quotes % 2 == 0:
                    break
        if self._record_size > self._max_size:
            if self._record_quotes % 2:
                raise UnreadableError(
                    f"in the row on line {self._first_line}, a quote is never closed; {_QUOTING_HINT}"
                )
            raise _RecordTooLargeError
        if not pieces:
            raise StopIteration
        line = "".join(pieces)
        self.record_lines.append(line)
        return line
