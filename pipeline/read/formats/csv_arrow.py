"""Parse a chunk of regular CSV or TSV rows at once with Arrow. This is the fast path.

Arrow's parser is more lenient than `csv_rows.py`, and the two must never give different documents. So Arrow's result is
used only where they are known to agree:

1. Find the line breaks outside quotes, which end the rows. What follows the last one is left for the next chunk.
2. Give up if the slow path might take a record for several rows that a stray quote has joined.
3. Check the rows against a strict grammar, with one regular expression.
4. Parse them with Arrow.
5. Give up if Arrow has dropped something, or kept a row that the slow path would skip.

Giving up is always safe, since the slow path then reads the same rows.
"""

import codecs
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, offsets_of
from pipeline.read.fields import Fields
from pipeline.read.formats.csv_header import Header
from pipeline.read.formats.csv_rows import MIN_JOINED_LINES
from pipeline.read.records import Columns
from pipeline.read.values import as_strings


class RegularRows(NamedTuple):
    """The parsed rows in the first `size` bytes of a chunk. Their lines are counted from 0 at the chunk's start."""

    columns: Columns
    size: int


class _RowLayout(NamedTuple):
    """The offset of each LF in a chunk, and the indices of each complete row's first and last line."""

    line_breaks: Ints
    first_lines: Ints
    last_lines: Ints


def parse_regular_rows(
    data: bytes, header: Header, column_of_path: dict[str, str], fields: Fields
) -> RegularRows | None:
    """Parse the complete rows in `data`, which starts at a row. Return None if the slow path must read them."""
    corpus = fields.corpus
    if not _suits_arrow(header, column_of_path, fields) or len(data) > corpus.max_record_bytes:
        return None
    utf8 = np.frombuffer(data, np.uint8)
    layout = _find_rows(utf8, quoted=corpus.quoted)
    if layout is None:
        return None
    if header.delimiter == "\t" and (layout.last_lines > layout.first_lines).any():
        return None  # With tabs, any record of several lines is suspect.
    # By setting corpus.delimiter, the user vouches for the file's quoting.
    if not corpus.delimiter and _may_have_joined_rows(utf8, layout, header):
        return None

    size = int(layout.line_breaks[layout.last_lines[-1]]) + 1
    if not _follows_strict_grammar(utf8, size, header.delimiter, quoted=corpus.quoted):
        return None
    table = _read_with_arrow(data[:size], header, set(column_of_path.values()), quoted=corpus.quoted)
    # Arrow drops empty lines, which shifts the line numbers, and a byte-order mark, which here is part of a text.
    if table is None or table.num_rows != len(layout.last_lines) or data.startswith(codecs.BOM_UTF8):
        return None
    columns_by_path = {path: table[name].combine_chunks() for path, name in column_of_path.items()}
    if _may_have_blank_row(list(columns_by_path.values())):
        return None
    columns = Columns.of_paths(columns_by_path, layout.first_lines, fields)
    return RegularRows(columns, size) if columns else None


def _suits_arrow(header: Header, column_of_path: dict[str, str], fields: Fields) -> bool:
    """Return whether the header and the wanted fields need none of the slow path's special handling."""
    header_is_plain = header.delimiter.isascii() and not header.padded and all(header.names)
    return header_is_plain and fields.are_strings and not fields.first_missing(column_of_path)


def _find_rows(utf8: Ints, *, quoted: bool) -> _RowLayout | None:
    """Find the complete rows, if there are any. A line break ends a row if an even number of quotes come before it."""
    line_breaks = np.flatnonzero(utf8 == ord("\n"))
    quotes = np.flatnonzero(utf8 == ord('"')) if quoted else np.zeros(0, np.int64)
    last_lines = np.flatnonzero(np.searchsorted(quotes, line_breaks) % 2 == 0)
    if not len(last_lines):
        return None
    first_lines = np.append(0, last_lines[:-1] + 1)
    return _RowLayout(line_breaks, first_lines, last_lines)


def _may_have_joined_rows(utf8: Ints, layout: _RowLayout, header: Header) -> bool:
    """Return whether a record has many lines that each look like a row. This mirrors the test in `csv_rows.py`."""
    has_many_lines = layout.last_lines - layout.first_lines + 1 >= MIN_JOINED_LINES
    delimiters_per_row = len(header.names) - 1
    if not has_many_lines.any() or delimiters_per_row == 0:
        return False
    delimiters = np.flatnonzero(utf8 == ord(header.delimiter))
    delimiters_in_line = np.diff(np.searchsorted(delimiters, layout.line_breaks), prepend=0)
    # This is a running count of the lines that do not look like rows. Over a suspect record, it does not rise.
    other_lines_before = offsets_of(delimiters_in_line != delimiters_per_row)
    all_look_like_rows = other_lines_before[layout.last_lines + 1] == other_lines_before[layout.first_lines]
    return bool((all_look_like_rows & has_many_lines).any())


def _follows_strict_grammar(utf8: Ints, size: int, delimiter: str, *, quoted: bool) -> bool:
    """Return whether the first `size` bytes are valid UTF-8, with quotes only around whole cells, and no lone CR."""
    import pyarrow.compute as pc

    text = as_strings(Ragged(utf8, np.array([0, size])).as_strings())
    if text is None:
        return False
    escaped_delimiter = f"\\x{ord(delimiter):02x}"
    if quoted:
        quoted_cell = r'"(?:[^"\r]|""|\r\n)*"'
        cell = rf'(?:{quoted_cell}|[^"{escaped_delimiter}\r\n]*)'
    else:
        cell = rf"[^{escaped_delimiter}\r\n]*"
    row = rf"{cell}(?:{escaped_delimiter}{cell})*\r?\n"
    return bool(pc.match_substring_regex(text, rf"^(?:{row})*$")[0].as_py())


def _read_with_arrow(data: bytes, header: Header, wanted_names: set[str], *, quoted: bool) -> pa.Table | None:
    """Parse the wanted columns as strings. Return None if Arrow refuses, as for a row with too few or many cells."""
    import pyarrow.csv

    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=header.names),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, quote_char='"' if quoted else False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=list(wanted_names), column_types=dict.fromkeys(wanted_names, pa.string())
            ),
        )
    except pa.ArrowException:
        return None


def _may_have_blank_row(columns: list[pa.Array]) -> bool:
    """Return whether some row has only spaces and control characters in these columns. The slow path might skip it."""
    import pyarrow.compute as pc

    is_non_blank = (pc.match_substring_regex(column, r"[^\pZ\pC]") for column in columns)
    return bool(reduce(pc.or_, is_non_blank).false_count)
