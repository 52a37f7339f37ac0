"""Find the header and the delimiter of a CSV or TSV file.

The header need not be the first line, and the name `.csv` does not promise commas:

    Export of 3 May         a title
                            a blank line
    id;text                 the header, on line 3, with the delimiter ";"
    1;Hello, world

For a corpus, the text field's name is known, and `find_header` looks for the line and the delimiter that show it. For a
test set no name is known, so `guess_header` goes by the table's shape.
"""

import csv
import io
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from pipeline.read.field_advice import no_such_field
from pipeline.read.fields import Fields, find_name
from pipeline.read.read_errors import UnreadableError

# The delimiters that are tried for each format, the likeliest first.
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
# The header must lie within this much of the file's start.
_HEADER_WITHIN_BYTES = 1 << 16
_HEADER_WITHIN_LINES = 20
# A guess looks at the shape of this many rows, and expects the header among the first few that are not blank.
_SAMPLED_ROWS = 200
_HEADER_WITHIN_SAMPLED_ROWS = 3
# A cell that is longer than this is taken for data, and not for a column's name.
_MAX_NAME_WORDS = 4
_MAX_NAME_BYTES = 64


@dataclass(frozen=True)
class Header:
    """A table's column names, and how its rows are written.

    Attributes:
        line: The header's line, from 1. It is 0 if the file has no header.
        names: The name of each column. One may be empty.
        delimiter: The character between two cells.
        padded: Whether a space follows each delimiter, as in `id, text`. The rows are then taken to have it too.
    """

    line: int
    names: list[str]
    delimiter: str
    padded: bool


def find_header(head: bytes, format: str, fields: Fields) -> Header:
    """Return the first line of `head` in which, with some delimiter, one cell is the name of the text field."""
    corpus = fields.corpus
    text_field = fields.texts[0]
    delimiters = corpus.delimiter or _DELIMITERS[format]
    quoting: Any = csv.QUOTE_MINIMAL if corpus.quoted else csv.QUOTE_NONE
    # For each delimiter, the number of cells that are not empty in each line so far.
    widths_above: dict[str, list[int]] = {delimiter: [] for delimiter in delimiters}
    likeliest_names: list[str] = []  # Only for the error, which shows them as the header.
    lines = head[:_HEADER_WITHIN_BYTES].splitlines()[:_HEADER_WITHIN_LINES]
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line.decode("utf-8", "replace")], delimiter=delimiter, quoting=quoting), [])
            names = _clean_names(cells)
            width = sum(map(bool, names))
            if any(find_name(names, path) is not None for path in text_field.paths):
                if _is_only_a_title(widths_above[delimiter], width):
                    return Header(number, names, delimiter, _is_padded(cells))
                raise UnreadableError(
                    f"its header has {no_such_field(text_field, dict.fromkeys(likeliest_names))}. "
                    f"If line {number} is the header, remove the lines above it"
                )
            widths_above[delimiter].append(width)
            # The first line is the likeliest header, unless it has only one cell, as a title does.
            if len(names) > len(likeliest_names) and (number == 1 or len(likeliest_names) < 2):
                likeliest_names = names
    raise UnreadableError(f"its header has {no_such_field(text_field, dict.fromkeys(likeliest_names))}")


def _is_only_a_title(widths_above: list[int], header_width: int) -> bool:
    """Return whether the lines above a possible header can be skipped.

    They might instead be the real header and its rows, one of which happens to have a cell that says `text`. To rule
    that out, they must be narrower than the header or, above a single column, end with a blank line.
    """
    if not widths_above:
        return True
    if header_width > 1:
        return max(widths_above) < header_width
    return max(widths_above) <= 1 and widths_above[-1] == 0


class _Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class _Trial:
    """The start of a file as it looks with one delimiter. `width` is the most common number of cells in a row."""

    delimiter: str
    rows: list[_Row]
    width: int

    @classmethod
    def of(cls, text: str, delimiter: str) -> "_Trial":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows = [_Row(reader.line_num, cells) for cells in islice(reader, _SAMPLED_ROWS) if "".join(cells).strip()]
        rows_of_width = Counter(len(row.cells) for row in rows)
        width = max(rows_of_width, key=lambda width: (rows_of_width[width], width), default=1)
        return cls(delimiter, rows, width)

    def plausibility(self) -> tuple[bool, int]:
        """Rank this delimiter: first by whether it gives a header, and then by how many rows have the same width.

        The header counts most because a character that is merely common in the texts does not occur in it.
        """
        if self.width == 1:
            return False, 0
        first_rows = self.rows[:_HEADER_WITHIN_SAMPLED_ROWS]
        has_header = any(len(row.cells) == self.width and _look_like_names(row.cells) for row in first_rows)
        return has_header, sum(len(row.cells) == self.width for row in self.rows)

    def first_full_row(self) -> _Row | None:
        """Return the first row of the usual width. A title with empty cells after it does not count."""
        least_filled = 1 if self.width == 1 else 2
        for row in self.rows:
            if len(row.cells) == self.width and sum(map(bool, row.cells)) >= least_filled:
                return row
        return None


def guess_header(head: bytes, format: str) -> Header:
    """Guess the header from the table's shape. If the file starts with data, its columns are named by their numbers."""
    text = head[:_HEADER_WITHIN_BYTES].decode("utf-8", "replace")
    trials = [_Trial.of(text, delimiter) for delimiter in _DELIMITERS[format]]
    best = max(trials, key=_Trial.plausibility)
    row = best.first_full_row()
    if row is None or not _look_like_names(row.cells) or row.line > _HEADER_WITHIN_LINES:
        row = _Row(line=0, cells=[""] * best.width)

    names = _clean_names(row.cells)
    unique_names = []
    for index, name in enumerate(names):
        is_unique = name and names.count(name) == 1
        unique_names.append(name if is_unique else f"{name}{index}")
    return Header(row.line, unique_names, best.delimiter, _is_padded(row.cells))


def _look_like_names(cells: list[str]) -> bool:
    return all(len(cell.split()) <= _MAX_NAME_WORDS and len(cell.encode()) <= _MAX_NAME_BYTES for cell in cells)


def _clean_names(cells: list[str]) -> list[str]:
    """Strip spaces and quotes. `csv` leaves the quotes on a cell if a space stands before them."""
    return [cell.strip().strip('"') for cell in cells]


def _is_padded(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
