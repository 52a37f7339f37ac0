"""Read CSV and TSV files, as spreadsheets and scripts save them.

`csv_header.py` finds the header and the delimiter. The rows then go to one of two parsers:

- `csv_arrow.py` parses a whole chunk at once with Arrow. It is fast, and takes only perfectly regular rows.
- `csv_rows.py` parses row by row with Python's `csv`. It can reject one bad row and go on.

Arrow reads from the start for as long as the file is regular, and `csv` reads all the rest:

    chunk     1        2        3                       4
    rows      regular  regular  one has a stray quote   regular
    parser    Arrow    Arrow    csv                     csv

There is no way back to Arrow. A quoted cell may hold line breaks, so after an irregular row only `csv` knows where the
next record starts.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO

from pipeline.read.fields import Fields, find_name
from pipeline.read.formats.csv_arrow import parse_regular_rows
from pipeline.read.formats.csv_header import Header, find_header, guess_header
from pipeline.read.formats.csv_rows import read_rows
from pipeline.read.read_errors import UnreadableError
from pipeline.read.records import Block, in_blocks
from pipeline.read.shard import Shard
from pipeline.read.streams import text_chunks

# Below this size, a call of Arrow's reader costs more than it saves.
_MIN_BYTES_FOR_ARROW = 2048


def read_delimited(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    chunks = text_chunks(file, fields.corpus.encoding)
    head = next(chunks)
    if not head.strip():
        return
    header = guess_header(head, shard.format) if fields.entire_record else find_header(head, shard.format, fields)
    column_of_path = _wanted_columns(header, fields)

    lines_before = header.line
    header_size = sum(map(len, head.splitlines(keepends=True)[: header.line]))
    unread = head[header_size:]
    while len(unread) >= _MIN_BYTES_FOR_ARROW:
        rows = parse_regular_rows(unread, header, column_of_path, fields)
        if rows is None:
            break
        # The rows had to be parsed to know that they are regular. All that is left for `parse` is to number the lines.
        line_numbers = lines_before + 1 + rows.columns.lines
        yield Block(len(line_numbers), rows.size, partial(replace, rows.columns, lines=line_numbers))
        lines_before += unread.count(b"\n", 0, rows.size)
        unread = unread[rows.size :] + next(chunks, b"")
    yield from in_blocks(read_rows(chain([unread], chunks), lines_before, header, fields), fields)


def _wanted_columns(header: Header, fields: Fields) -> dict[str, str]:
    """Return the name in the header of each wanted path that the file has."""
    column_of_path = {}
    for path in fields.paths:
        name = find_name(header.names, path)
        if name is None:
            continue
        if header.names.count(name) > 1:
            raise UnreadableError(f"its header has the column {name!r} twice")
        column_of_path[path] = name
    return column_of_path
