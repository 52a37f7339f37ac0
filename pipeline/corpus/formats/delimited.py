"""CSV and TSV, as spreadsheets and scripts save them."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, islice
from typing import IO

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, offsets_of
from pipeline.corpus.fields import Fields, no_such_field, spelling
from pipeline.corpus.records import (
    INVALID_UTF8,
    BadRecordError,
    Block,
    Columns,
    Record,
    as_strings,
    in_blocks,
    too_large,
)
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import BLOCK_BYTES, BlockStream, UnreadableError, blocks

# Below this, a call of Arrow's reader costs more than it saves.
_LEAST_BYTES = 2048
_HINT = "if quotes are ordinary text, set corpus.quoted=false"
_SPACES = re.compile(" *")
_UNDECODED = re.compile("[\udc80-\udcff]")
_HEADER_WITHIN_LINES = 20
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_MOST_WORDS_IN_A_NAME = 4
_JOINED_LINES = 10


@dataclass(frozen=True)
class Header:
    """`padded`: it is written as `id, text`, which says that the rows have that space too."""

    line: int
    names: list[str]
    delimiter: str
    padded: bool


class _TooLargeError(Exception):
    pass


class _Lines:
    """Feeds `csv.reader`, counts lines, and skips the rest of a record that passes the limit."""

    def __init__(self, source: Iterator[bytes], limit: int, *, quoted: bool) -> None:
        self._text = io.TextIOWrapper(io.BufferedReader(BlockStream(source)), "utf-8", "surrogateescape", newline="")
        self._limit = limit
        self._quoted = quoted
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


def read_delimited(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    """Arrow parses the file for as long as it is regular. After an odd row, only `csv` knows where records start."""
    source = blocks(file, fields.corpus.encoding)
    head = next(source)
    if not head.strip():
        return
    header = guess_header(head, shard.format) if fields.whole else find_header(head, shard.format, fields)
    names = {path: name for path in fields.paths if (name := spelling(header.names, path)) is not None}
    if twice := [name for name in names.values() if header.names.count(name) > 1]:
        raise UnreadableError(f"its header has the column {twice[0]!r} twice")
    before = header.line
    data = head[sum(map(len, head.splitlines(True)[: header.line])) :]
    while len(data) >= _LEAST_BYTES and (found := _regular_rows(data, header, names, fields)):
        columns, end = found
        yield Block(len(columns.lines), end, partial(replace, columns, lines=before + 1 + columns.lines))
        before += data.count(b"\n", 0, end)
        data = data[end:] + next(source, b"")
    yield from in_blocks(_records(chain([data], source), before, header, fields), fields)


def _regular_rows(data: bytes, header: Header, names: dict[str, str], fields: Fields) -> tuple[Columns, int] | None:
    """The whole rows in `data`, with the number of lines before each, and the last one's end."""
    import pyarrow.compute as pc
    import pyarrow.csv

    values = np.frombuffer(data, np.uint8)
    quoted = fields.corpus.quoted
    breaks = np.flatnonzero(values == ord("\n"))
    outside = np.flatnonzero(np.searchsorted(np.flatnonzero((values == ord('"')) & quoted), breaks) % 2 == 0)
    if not len(outside) or len(data) > fields.corpus.max_record_bytes or not header.delimiter.isascii():
        return None
    joins_lines = header.delimiter == "\t" and len(outside) <= outside[-1]  # which may be refused
    if header.padded or joins_lines or not all(header.names) or fields.lacking(names) or not fields.are_strings:
        return None
    firsts = np.append(0, outside[:-1] + 1)
    if not fields.corpus.delimiter and _may_join_rows(values, breaks, firsts, outside, header):
        return None
    end = int(breaks[outside[-1]]) + 1
    mark = f"\\x{ord(header.delimiter):02x}"
    cell = rf'(?:"(?:[^"\r]|""|\r\n)*"|[^"{mark}\r\n]*)' if quoted else rf"[^{mark}\r\n]*"
    text = as_strings(Ragged(values, np.array([0, end])).as_strings())
    if text is None or not pc.match_substring_regex(text, rf"^(?:{cell}(?:{mark}{cell})*\r?\n)*$")[0].as_py():
        return None
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data[:end]),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=end + 1, column_names=header.names),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, quote_char=quoted and '"', newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                include_columns=list(set(names.values())), column_types=dict.fromkeys(names.values(), pa.string())
            ),
        )
    except pa.ArrowException:
        return None
    columns = {path: table[name].combine_chunks() for path, name in names.items()}
    # Arrow drops a byte-order mark, and a row whose cells are all blank is no record.
    inked = (pc.match_substring_regex(column, r"[^\pZ\pC]") for column in columns.values())
    if table.num_rows != len(outside) or data.startswith(codecs.BOM_UTF8) or reduce(pc.or_, inked).false_count:
        return None
    regular = Columns.of_paths(columns, firsts, fields)
    return (regular, end) if regular else None


def _may_join_rows(values: Ints, breaks: Ints, firsts: Ints, lasts: Ints, header: Header) -> bool:
    """`_joins_rows` for all the records of a block, which lie from the lines `firsts` to the lines `lasts`."""
    are_long = lasts - firsts + 1 >= _JOINED_LINES
    if not are_long.any() or len(header.names) == 1:
        return False
    marks = np.diff(np.searchsorted(np.flatnonzero(values == ord(header.delimiter)), breaks), prepend=0)
    unlike = offsets_of(marks != len(header.names) - 1)
    return bool((unlike[lasts + 1] == unlike[firsts])[are_long].any())


def _joins_rows(lines: list[str], header: Header) -> bool:
    """Whether a record's lines each look like a row. Tabs are rare in a text, and commas are not."""
    marks = len(header.names) - 1
    is_long = len(lines) >= (2 if header.delimiter == "\t" else _JOINED_LINES)
    return is_long and marks > 0 and all(line.count(header.delimiter) == marks for line in lines)


def _records(source: Iterator[bytes], before: int, header: Header, fields: Fields) -> Iterator[Record]:
    corpus = fields.corpus
    names = header.names
    csv.field_size_limit(max(csv.field_size_limit(), corpus.max_record_bytes))
    feed = _Lines(source, corpus.max_record_bytes, quoted=corpus.quoted)
    feed.count = before
    rows = csv.reader(
        feed,
        strict=True,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if corpus.quoted else csv.QUOTE_NONE,
        skipinitialspace=header.padded,
    )
    named = max(place for place, name in enumerate(names) if name) + 1
    ends_with_text = names[named - 1] in [spelling(names, path) for path in fields.text_paths]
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
            yield line, BadRecordError(f"malformed quoting ({error}); {_HINT}")
            continue
        # Spreadsheets write an empty row as its delimiters. A lone quoted cell is a text, however blank.
        if not "".join(cells).strip() and (len(cells) != 1 or '"' not in feed.record[0]):
            continue
        if not corpus.delimiter and _joins_rows(feed.record, header):
            raise UnreadableError(
                f"a quote on line {line} joins lines that each look like a row; {_HINT}, "
                "and if they are meant so, give the delimiter as corpus.delimiter"
            )
        if header.padded:
            cells = list(_with_indentation(cells, "".join(feed.record), quoted=corpus.quoted))
        # A stray delimiter shifts the cells, and the text would be cut short without a word.
        spills = len(cells) > len(names) or any(cells[named:]) if ends_with_text else any(cells[len(names) :])
        if len(cells) < named and not feed.record[-1].endswith(("\n", "\r")):
            raise EOFError(f"its last row, on line {line}, has no line end, and only {len(cells)} of {named} cells")
        if len(cells) < named or spills:
            counts = f"the row has {len(cells)} cells and the header {named}"
            yield line, BadRecordError(f"{counts}; check its quoting and corpus.delimiter")
        elif any(not cell.isascii() and _UNDECODED.search(cell) for cell in cells):
            yield line, BadRecordError(INVALID_UTF8)
        else:
            yield line, dict(zip(names, cells, strict=False))


def _with_indentation(cells: list[str], record: str, *, quoted: bool) -> Iterator[str]:
    """`csv` skips every space before a cell, and only the first belongs to the delimiter."""
    start = 0
    for cell in cells:
        spaces = _SPACES.match(record, start).end() - start  # type: ignore[union-attr]
        in_quotes = quoted and record.startswith('"', start + spaces)
        yield cell if in_quotes else " " * (spaces - (start > 0)) + cell
        start += spaces + len(cell) + (cell.count('"') + 2 if in_quotes else 0) + 1


def find_header(head: bytes, format: str, fields: Fields) -> Header:
    """The first line that names the text field, with the delimiter that makes it do so."""
    corpus = fields.corpus
    field = fields.texts[0]
    delimiters = corpus.delimiter or _DELIMITERS[format]
    widest: list[str] = []
    filled: dict[str, list[int]] = {delimiter: [] for delimiter in delimiters}  # each earlier line's cells
    for number, line in enumerate(head[: 1 << 16].splitlines()[:_HEADER_WITHIN_LINES], 1):
        for delimiter in delimiters:
            text = [line.decode("utf-8", "replace")]
            rows = csv.reader(text, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if corpus.quoted else csv.QUOTE_NONE)
            cells = next(rows, [])
            padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            cells = [cell.strip().strip('"') for cell in cells]
            if any(spelling(cells, path) is not None for path in field.paths):
                if _is_title(filled[delimiter], sum(map(bool, cells))):
                    return Header(number, cells, delimiter, padded)
                raise UnreadableError(
                    f"its header has {no_such_field(field, dict.fromkeys(widest))}. "
                    f"If line {number} is the header, remove the lines above it"
                )
            filled[delimiter].append(sum(map(bool, cells)))
            if len(cells) > len(widest) and (number == 1 or len(widest) < 2):
                widest = cells
    raise UnreadableError(f"its header has {no_such_field(field, dict.fromkeys(widest))}")


def _is_title(above: list[int], width: int) -> bool:
    """Whether lines with so many cells cannot be a header and its rows, one of which happens to say `text`."""
    if width > 1:
        return max(above, default=0) < width
    return not above or (max(above) <= 1 and not above[-1])


def guess_header(head: bytes, format: str) -> Header:
    """For a file whose fields nobody has named. If it starts with a row of text, its columns go by their numbers."""
    text = head[: 1 << 16].decode("utf-8", "replace")
    tables = {}
    for delimiter in _DELIMITERS[format]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows = [(reader.line_num, cells) for cells in islice(reader, 200) if "".join(cells).strip()]
        widths = Counter(len(cells) for _, cells in rows)
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        # The header has the delimiter too, which a mark that is only common in the texts does not.
        is_headed = width > 1 and any(len(cells) == width and _are_names(cells) for _, cells in rows[:3])
        tables[delimiter] = (is_headed, widths[width] * (width > 1)), width, rows
    delimiter = max(tables, key=lambda delimiter: tables[delimiter][0])
    _, width, rows = tables[delimiter]
    full = ((line, cells) for line, cells in rows if len(cells) == width and sum(map(bool, cells)) >= min(2, width))
    line, cells = next(full, (0, []))
    if not (cells and _are_names(cells)) or line > _HEADER_WITHIN_LINES:
        line = 0
        cells = [""] * width
    names = [cell.strip().strip('"') for cell in cells]
    names = [name if name and names.count(name) == 1 else f"{name}{place}" for place, name in enumerate(names)]
    return Header(line, names, delimiter, padded=width > 1 and all(cell.startswith(" ") for cell in cells[1:]))


def _are_names(cells: list[str]) -> bool:
    return all(len(cell.split()) <= _MOST_WORDS_IN_A_NAME and len(cell.encode()) <= 64 for cell in cells)
