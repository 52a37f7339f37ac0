"""JSON Lines, and JSON arrays: find where the records are. One bad record costs that record alone."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

import numpy as np

from pipeline.arrays import Ints
from pipeline.corpus.fields import Fields
from pipeline.corpus.json_records import JsonBlock
from pipeline.corpus.lines import LongLine, read_lines
from pipeline.corpus.records import Bad, Block, Columns, Record, in_blocks, too_large
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import UnreadableError, blocks

_ARRAY = re.compile(rb"\s*\[")
_NEXT_RECORD = re.compile(rb'\}\s*\{\s*"\w+"\s*:')
_INDENTED_ARRAY = re.compile(rb"\s*\[[ \t]*[\r\n]\s*\{")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t]*[\r\n]\s+"')
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _LF = b'"\\, \n'


def is_lines(head: bytes, format: str) -> bool:
    """C4 and Dolma name JSON Lines `.json`, so the content decides. Under `.jsonl` it must leave no doubt."""
    return not ((_INDENTED_ARRAY if format == "jsonl" else _ARRAY).match(head) or _INDENTED_OBJECT.match(head))


def read_json(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    source = blocks(file, fields.corpus.encoding)
    head = next(source)
    source = chain([head], source)
    if is_lines(head, shard.format):
        return read_json_lines(source, fields)
    return _read_values(source, fields, _Scanner(depth_of_records=1 if _ARRAY.match(head) else 0))


def read_json_lines(source: Iterator[bytes], fields: Fields, lines_before: int = 0) -> Iterator[Block]:
    for lines in read_lines(source, fields.corpus.max_record_bytes, lines_before):
        if isinstance(lines, LongLine):
            yield from in_blocks([(lines.first, too_large(fields.corpus))])
        elif len(lines.filled):
            block = JsonBlock(lines.data, *lines.content(), lines.first + lines.filled)
            yield Block(len(lines.filled), lines.size, partial(_parse_lines, block, fields))


def _parse_lines(block: JsonBlock, fields: Fields) -> Columns | list[Record]:
    records = block.parse(fields)
    for index, (line, record) in enumerate(records if isinstance(records, list) else ()):
        # Two, as an interrupted write leaves them, are one reject. More would hide a larger loss.
        if type(record) is Bad and len(_NEXT_RECORD.findall(block[index])) > 1:
            raise UnreadableError(f"several records run together on line {line}; check its line ends")
    return records


class _Scanner:
    """Follows strings and brackets from block to block, to find the bytes that end a record.

    Streaming parsers stop at the first bad record, and hold any large one whole.
    """

    def __init__(self, depth_of_records: int) -> None:
        self._depth_of_records = depth_of_records
        self.depth, self.in_string, self._escaping = 0, False, False

    def scan(self, block: bytes) -> tuple[bytes, Ints]:
        """The block with spaces for what stands between records, and the place after each record's end."""
        data = np.frombuffer(block, np.uint8)
        quotes = self._quotes(data)
        folded = data | 0x20  # square brackets as curly ones
        marks = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (data == _COMMA))
        marks = marks[np.searchsorted(quotes, marks) % 2 == self.in_string]
        steps = (folded[marks] == ord("{")).astype(np.int64) - (folded[marks] == ord("}"))
        after = self.depth + np.cumsum(steps)
        if (after < 0).any():
            raise UnreadableError("its JSON closes a bracket that was never opened")
        self.depth += int(steps.sum())
        self.in_string ^= len(quotes) % 2 == 1
        outermost = (steps != 0) & (np.minimum(after, after - steps) == 0)
        between = (steps == 0) & (after == self._depth_of_records)
        if self._depth_of_records:
            between |= outermost & (data[marks] != folded[marks])
        blanked = data.copy()
        blanked[marks[between]] = _SPACE
        return blanked.tobytes(), marks[between | (outermost & (steps < 0))] + 1

    def _quotes(self, data: Ints) -> Ints:
        """The quotes that no backslash escapes."""
        slashes = np.flatnonzero(data == _BACKSLASH)
        slashes = np.append(-1, slashes) if self._escaping else slashes
        starts_run = np.diff(slashes, prepend=-3) > 1
        in_run = slashes - np.maximum.accumulate(np.where(starts_run, slashes, -1))
        escaped = slashes[in_run % 2 == 0] + 1
        self._escaping = bool(len(escaped) and escaped[-1] == len(data))
        is_quote = data == _QUOTE
        is_quote[escaped[escaped < len(data)]] = False
        return np.flatnonzero(is_quote)


def _read_values(source: Iterator[bytes], fields: Fields, scanner: _Scanner) -> Iterator[Block]:
    """The elements of an array, or indented objects that follow each other."""
    pending: list[bytes] = []  # of the record that has not ended; given up when it passes the limit
    length = keys = 0
    line = first_line = 1
    key = f'"{fields.text_paths[0].rpartition(".")[2]}"'.encode().lower()
    for raw in chain(filter(None, source), [None]):
        if raw is None and (scanner.depth or scanner.in_string):
            raise UnreadableError("its JSON ends with a bracket or a string still open")
        block, ends = (b" ", np.array([1])) if raw is None else scanner.scan(raw)
        if len(ends):
            if length and not pending:
                bad = too_large(fields.corpus)
                _refuse_joined(keys + block[: ends[0]].lower().count(key), first_line, bad)
                yield from in_blocks([(first_line, bad)])
                line += block.count(b"\n", 0, ends[0])
                block, ends, length = block[ends[0] :], ends - ends[0], 0
            found = _records_in(b"".join([*pending, block[: ends[-1]]]), ends + length, first_line if length else line)
            if len(found.lines):
                yield Block(len(found.lines), len(found.data), partial(_parse_values, found, fields, key))
            line += block.count(b"\n", 0, ends[-1])
            pending, length, keys, block = [], 0, 0, block[ends[-1] :]
        if not length:
            first_line = line = line + block.count(b"\n", 0, len(block) - len(block.lstrip()))
            block = block.lstrip()
        if block:
            line, length, keys = line + block.count(b"\n"), length + len(block), keys + block.lower().count(key)
            pending = [*pending, block] if length <= fields.corpus.max_record_bytes else []


def _records_in(data: bytes, ends: Ints, first_line: int) -> JsonBlock:
    """The records that end at these places, without the whitespace around them."""
    values = np.frombuffer(data, np.uint8)
    ink = (values != _SPACE) & ((values < 9) | (values > 13))
    edges = np.flatnonzero(np.diff(ink, prepend=False, append=False))
    rises, falls = edges[0::2], edges[1::2]
    starts = np.append(0, ends[:-1])
    filled = np.searchsorted(falls, starts, side="right") < np.searchsorted(rises, ends)
    starts, ends = starts[filled], ends[filled]
    starts = np.maximum(starts, rises[np.searchsorted(falls, starts, side="right")])
    ends = np.minimum(ends, falls[np.searchsorted(rises, ends) - 1])
    return JsonBlock(data, starts, ends, first_line + np.searchsorted(np.flatnonzero(values == _LF), starts))


def _parse_values(block: JsonBlock, fields: Fields, key: bytes) -> Columns | list[Record]:
    records = block.parse(fields)
    for index, (line, record) in enumerate(records if isinstance(records, list) else ()):
        if len(block[index]) > fields.corpus.max_record_bytes:
            record = too_large(fields.corpus)
            records[index] = line, record  # type: ignore[index]
        if type(record) is Bad:
            _refuse_joined(block[index].lower().count(key), line, record)
    return records


def _refuse_joined(keys: int, line: int, bad: Bad) -> None:
    """A stray quote joins many records into one, and rejecting that as one would hide the loss."""
    if keys > 1:
        raise UnreadableError(f"several records run together from line {line} ({bad.reason})")
