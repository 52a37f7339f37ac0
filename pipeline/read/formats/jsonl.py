"""Read a JSON file: tell which layout it has, and read it if that is JSON Lines.

A file's name does not settle the layout. C4 and Dolma ship JSON Lines under the name `.json`, and people save arrays as
`.jsonl`. So the start of the content decides:

    {"text": "a"}        JSON Lines: every line that is not blank is a record.
    {"text": "b"}

    [{"text": "a"},      An array, or objects that span several lines. `json_arrays.py` reads these.
     {"text": "b"}]

A malformed line is one reject. It stops the run only if it shows that more was lost: it is the cut-off end of the file,
or several records have run together in it.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from pipeline.read.fields import Fields
from pipeline.read.formats.json_arrays import read_json_values, starts_as_array
from pipeline.read.formats.json_records import JsonBlock
from pipeline.read.formats.json_structure import lists_at
from pipeline.read.formats.lines import LongLine, read_lines
from pipeline.read.read_errors import UnreadableError
from pipeline.read.records import BadRecordError, Block, Columns, Record, in_blocks, too_large
from pipeline.read.shard import Shard
from pipeline.read.streams import text_chunks

# A `[` alone on its line, followed by an object.
_INDENTED_ARRAY = re.compile(rb"\s*\[[ \t]*[\r\n]\s*\{")
# A `{` alone on its line, followed by a key.
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t]*[\r\n]\s*"')
# An object whose first line ends between two members, or just after a member's opening bracket.
_WRAPPED_OBJECT = re.compile(rb'\s*\{[^\r\n]*?(,[ \t]*[\r\n]\s*"|":\s*[\[{][ \t]*[\r\n])')
# The end of one record, followed by the start of another.
_RECORD_BORDER = re.compile(rb'\}\s*\{\s*"\w+"\s*:')


def read_json(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    chunks = text_chunks(file, fields.corpus.encoding)
    if fields.corpus.records_field is not None:
        chunks = lists_at(chunks, fields.corpus.records_field)
        head = _read_to_first_element(chunks)
        return read_json_values(head, chunks, fields)
    head = next(chunks, b"")
    if is_json_lines(head, shard.format):
        return read_json_lines(chain([head], chunks), fields)
    return read_json_values(head, chunks, fields)


def is_json_lines(head: bytes, format: str) -> bool:
    """Return whether a file that starts with `head` has one record on each line.

    A file named `.jsonl` is believed unless it is clearly indented JSON, since its first record may just be a bad one.
    """
    if _INDENTED_OBJECT.match(head):
        return False
    if format == "jsonl":
        return not _INDENTED_ARRAY.match(head)
    return not starts_as_array(head) and not _WRAPPED_OBJECT.match(head)


def _read_to_first_element(chunks: Iterator[bytes]) -> bytes:
    """Join chunks until they show a list's `[` and the byte after it, which tells what the list holds."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head.strip()) >= 2:
            break
    return head


def read_json_lines(chunks: Iterator[bytes], fields: Fields, lines_before: int = 0) -> Iterator[Block]:
    """Yield the blocks of JSON Lines. For a piece from the middle of a file, give the number of lines before it."""
    for lines in read_lines(chunks, fields.corpus.max_record_bytes, lines_before):
        if isinstance(lines, LongLine):
            error = too_large(fields.corpus, may_be_whole_file=lines.number == 1)
            yield from in_blocks([(lines.number, error)], fields)
        elif len(lines.non_blank):
            starts, ends = lines.content_ranges()
            block = JsonBlock(lines.data, starts, ends, lines=lines.first_number + lines.non_blank)
            yield Block(len(lines.non_blank), lines.size, partial(_parse_lines, block, fields))


def _parse_lines(block: JsonBlock, fields: Fields) -> Columns:
    if columns := block.columns(fields):
        return columns
    records = block.records()
    _refuse_truncated_last_line(block, records[-1])
    for index, (line, value) in enumerate(records):
        # An interrupted write that was resumed leaves two records on a line, and that is one reject. More than two
        # suggest that line ends were lost, and one reject would hide how much is missing.
        if type(value) is BadRecordError and len(_RECORD_BORDER.findall(block[index])) > 1:
            raise UnreadableError(f"several records run together on line {line}; check its line ends")
    return Columns.of_records(records, fields)


def _refuse_truncated_last_line(block: JsonBlock, last_record: Record) -> None:
    """Raise `EOFError` for a malformed line without a line end, which is what an incomplete download leaves."""
    line, value = last_record
    has_line_end = block.ends[-1] < len(block.data)
    if type(value) is BadRecordError and not has_line_end:
        raise EOFError(f"its last line, {line}, has no line end and is malformed ({value})")
