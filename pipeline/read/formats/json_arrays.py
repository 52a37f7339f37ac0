"""Read JSON whose records are not one to a line: the elements of an array, or indented objects that follow each other.

The file may be far larger than memory, so it is never parsed as a whole. For each chunk:

1. `json_structure.find_record_ends` finds where records end, and blanks out the array's brackets and commas.
2. The records that have ended become a block. The start of the next one is kept for the following chunk.
3. The block is parsed just as a block of JSON Lines is (see `json_records.py`).

For example:

    input      [{"text": "a"}, {"text": "b, c"}, {"te
    blanked     {"text": "a"}  {"text": "b, c"}  {"te
    records     ^-----------^  ^--------------^  (kept for the next chunk)

One stray quote turns strings and structure inside out, and can make thousands of records look like one. So a bad record
in which the text field's key occurs more than once stops the run, and is not counted as a single reject.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from pipeline.arrays import Ints
from pipeline.read.fields import Fields
from pipeline.read.formats.json_records import JsonBlock
from pipeline.read.formats.json_structure import find_record_ends
from pipeline.read.read_errors import UnreadableError
from pipeline.read.records import BadRecordError, Block, Columns, in_blocks, too_large

_ARRAY_START = re.compile(rb"\s*\[")
_STRING_ARRAY_START = re.compile(rb'\s*\[\s*"')
# The other whitespace characters lie between the tab and the CR.
_SPACE, _TAB, _LF, _CR = b" \t\n\r"
# The search for the end of a run of whitespace looks at most this far ahead in one step, which bounds its memory.
_MAX_LOOKAHEAD_BYTES = 1 << 16


@dataclass
class _OpenRecord:
    """The start of a record that has not ended yet. Past the size limit its bytes are dropped, and only counted."""

    first_line: int
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0
    text_keys: int = 0  # How often the text field's key occurs in it.

    @property
    def was_dropped(self) -> bool:
        return self.size > 0 and not self.pieces


def starts_as_array(head: bytes) -> bool:
    return _ARRAY_START.match(head) is not None


def read_json_values(head: bytes, rest: Iterator[bytes], fields: Fields) -> Iterator[Block]:
    """Yield the blocks of a file whose first chunk is `head`. In an array of strings, each string is a document."""
    in_array = starts_as_array(head)
    parse = partial(_parse_values, fields=fields, strings_are_texts=bool(_STRING_ARRAY_START.match(head)))
    text_key = _text_key(fields)
    line = 1  # The line on which the unread part of the chunk starts.
    record = _OpenRecord(line)
    # Each of the three steps takes what it needs off the front of `chunk`, and moves `line` past that.
    for chunk, ends in find_record_ends(chain([head], rest), in_array=in_array):
        # Reject the open record if it has ended and was too large.
        if len(ends) and record.was_dropped:
            end = ends[0]
            error = too_large(fields.corpus, may_be_whole_file=not in_array)
            _refuse_joined_records(record.text_keys + chunk[:end].lower().count(text_key), record.first_line, error)
            yield from in_blocks([(record.first_line, error)], fields)
            line += chunk.count(b"\n", 0, end)
            chunk = chunk[end:]
            ends = ends - end
            record = _OpenRecord(line)

        # Make a block of all records that end in this chunk.
        if len(ends):
            end = ends[-1]
            block = _locate_records(b"".join([*record.pieces, chunk[:end]]), ends + record.size, record.first_line)
            if len(block.lines):
                yield Block(len(block.lines), len(block.data), partial(parse, block))
            line += chunk.count(b"\n", 0, end)
            chunk = chunk[end:]
            record = _OpenRecord(line)

        # Keep the rest as the open record, without the whitespace before it.
        if record.size == 0:
            whitespace_size = len(chunk) - len(chunk.lstrip())
            line += chunk.count(b"\n", 0, whitespace_size)
            chunk = chunk[whitespace_size:]
            record.first_line = line
        if chunk:
            line += chunk.count(b"\n")
            record.size += len(chunk)
            record.text_keys += chunk.lower().count(text_key)
            record.pieces = [*record.pieces, chunk] if record.size <= fields.corpus.max_record_bytes else []


def _text_key(fields: Fields) -> bytes:
    """Return the text field's key as it stands in the JSON, in lower case: `"body"` for the path `page.Body`."""
    name = fields.text_paths[0].rpartition(".")[2]
    return f'"{name}"'.encode().lower()


def _locate_records(data: bytes, ends: Ints, first_line: int) -> JsonBlock:
    """Cut the data at `ends`, trim the whitespace around each piece, and drop the pieces that have nothing else."""
    values = np.frombuffer(data, np.uint8)
    size = len(values)
    starts = _skip_whitespace(values, np.append(0, ends[:-1]), ends)
    is_record = starts < ends
    starts = starts[is_record]
    # Trailing whitespace is leading whitespace in the reversed data.
    ends = size - _skip_whitespace(values[::-1], size - ends[is_record], size - starts)
    line_ends_before = np.searchsorted(np.flatnonzero(values == _LF), starts)
    return JsonBlock(data, starts, ends, lines=first_line + line_ends_before)


def _skip_whitespace(values: Ints, starts: Ints, ends: Ints) -> Ints:
    """Return each start moved past any whitespace, but not past its end.

    A record can be huge, so not every byte is tested. All starts look two bytes ahead at once, and those that saw only
    whitespace go on, twice as far each time.
    """
    starts = starts.copy()
    moving = np.flatnonzero(starts < ends)
    lookahead = 2
    while len(moving):
        offsets = np.minimum(starts[moving, None] + np.arange(lookahead), len(values) - 1)
        ahead = values[offsets]  # One row of bytes for each moving start.
        is_content = (ahead != _SPACE) & ((ahead < _TAB) | (ahead > _CR))
        found_content = is_content.any(axis=1)
        distances = np.where(found_content, is_content.argmax(axis=1), lookahead)
        starts[moving] = np.minimum(starts[moving] + distances, ends[moving])
        moving = moving[~found_content & (starts[moving] < ends[moving])]
        lookahead = min(2 * lookahead, _MAX_LOOKAHEAD_BYTES)
    return starts


def _parse_values(block: JsonBlock, *, fields: Fields, strings_are_texts: bool) -> Columns:
    if columns := block.columns(fields):
        return columns
    records = []
    for index, (line, value) in enumerate(block.records()):
        if len(block[index]) > fields.corpus.max_record_bytes:
            value = too_large(fields.corpus)
        elif strings_are_texts and type(value) is str:
            value = {fields.paths[0]: value}
        if type(value) is BadRecordError:
            _refuse_joined_records(block[index].lower().count(_text_key(fields)), line, value)
        records.append((line, value))
    return Columns.of_records(records, fields)


def _refuse_joined_records(text_keys: int, line: int, error: BadRecordError) -> None:
    """Stop the run if a bad record has the text field's key several times, and so is probably several records."""
    if text_keys > 1:
        raise UnreadableError(f"several records run together from line {line} ({error})")
