"""Follow the nesting of a JSON stream from chunk to chunk, without parsing it.

Streaming parsers would not do: they stop at the first bad record, and hold a large one in memory whole. So `_Scanner`
finds the brackets and commas with NumPy, and runs no Python for each byte:

1. Find the quotes that no backslash escapes.
2. Find the brackets and commas. One is inside a string if an odd number of quotes come before it, and is then ignored.
3. Add up the opening and closing brackets, to get the depth of each.

    JSON     [ { "a": "x,]" , "b": [ 1 ] } , { } ]
    depth    0 1            2      2   2 1 1 1 1 0

`find_record_ends` uses that to cut an array into records, and `lists_at` to pick the list of records out of an object.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.arrays import Ints
from pipeline.read.fields import find_name
from pipeline.read.read_errors import UnreadableError

_QUOTE, _BACKSLASH, _COMMA, _SPACE = b'"\\, '
# In ASCII, `[` and `]` differ from `{` and `}` only by this bit.
_CURLY_BIT = 0x20
# A string and a colon at the very end of the data.
_KEY_AT_END = re.compile(rb'("(?:[^"\\]|\\.)*")\s*:\s*\Z')
# How far before a bracket its key is looked for.
_MAX_KEY_BYTES = 1024


def find_record_ends(chunks: Iterator[bytes], *, in_array: bool) -> Iterator[tuple[bytes, Ints]]:
    """Yield each chunk, with the offsets in it before which a record may end.

    The punctuation between records (commas, and an array's own brackets) is replaced by spaces. So what lies between
    two offsets is one record with whitespace around it, or only whitespace.
    """
    scanner = _Scanner()
    record_depth = 1 if in_array else 0
    for chunk in filter(None, chunks):
        data = np.frombuffer(chunk, np.uint8).copy()
        marks = scanner.scan(data)
        is_outer_bracket = (marks.steps != 0) & (marks.depths == 0)
        is_separator = (marks.steps == 0) & (marks.depths == record_depth)
        if in_array:
            is_square = (data[marks.offsets] & _CURLY_BIT) == 0
            is_separator |= is_outer_bracket & is_square
        data[marks.offsets[is_separator]] = _SPACE
        ends_record = is_separator | (is_outer_bracket & (marks.steps < 0))
        yield data.tobytes(), marks.offsets[ends_record] + 1
    scanner.finish()
    # One more end, for a last value that no bracket closes, such as a number.
    yield b" ", np.array([1])


def lists_at(chunks: Iterator[bytes], path: str) -> Iterator[bytes]:
    """Yield the stream with only the list at a dotted path left of each top-level value.

    With the path `data`, `{"v": 1, "data": [{...}]}` becomes `[{...}]`. The line breaks of what is dropped are kept, so
    that the records still have their line numbers.
    """
    scanner = _Scanner()
    path_keys = path.split(".")
    # The key of each open bracket, down to the depth of the path. The top-level bracket has none, and gets "".
    open_keys: list[str] = []
    previous_bytes = b""  # The end of the earlier chunks, where a bracket's key may start.
    is_in_list = False  # Whether the wanted list is open, so that bytes are kept.
    value_had_list = False  # Whether the current top-level value has had that list.
    for chunk in filter(None, chunks):
        marks = scanner.scan(np.frombuffer(chunk, np.uint8))
        # Deeper brackets lie inside the records. They are the great majority, and the loop never sees them.
        is_shallow = (marks.steps != 0) & (marks.depths <= len(path_keys))
        kept = []
        start = 0  # Everything before this offset has been kept or dropped.
        for offset, step in zip(marks.offsets[is_shallow].tolist(), marks.steps[is_shallow].tolist(), strict=True):
            if step > 0:
                before = previous_bytes + chunk[max(0, offset - _MAX_KEY_BYTES) : offset]
                open_keys.append(_key_at_end(before[-_MAX_KEY_BYTES:]))
                if _keys_match(open_keys[1:], path_keys) and chunk[offset] == ord("["):
                    kept.append(_only_line_breaks(chunk, start, offset))
                    start = offset
                    is_in_list = True
                    value_had_list = True
                continue
            open_keys.pop()
            if is_in_list:  # The brackets inside the list are not shallow, so this one closes the list itself.
                kept.append(chunk[start : offset + 1])
                start = offset + 1
                is_in_list = False
            elif not open_keys:  # A top-level value has ended.
                if not value_had_list:
                    raise UnreadableError(f"it has no list under {path!r}; see corpus.records_field")
                value_had_list = False
        kept.append(chunk[start:] if is_in_list else _only_line_breaks(chunk, start, len(chunk)))
        yield b"".join(kept)
        previous_bytes = (previous_bytes + chunk[-_MAX_KEY_BYTES:])[-_MAX_KEY_BYTES:]
    scanner.finish()


def _keys_match(keys: list[str], wanted: list[str]) -> bool:
    return len(keys) == len(wanted) and all(find_name([key], name) for key, name in zip(keys, wanted, strict=True))


def _only_line_breaks(chunk: bytes, start: int, end: int) -> bytes:
    return b"\n" * chunk.count(b"\n", start, end)


def _key_at_end(data: bytes) -> str:
    """Return the key if the data ends with `"key":`, and otherwise ""."""
    closing_quote = max(0, data.rfind(b'"'))
    opening_quote = data.rfind(b'"', 0, closing_quote)
    match = _KEY_AT_END.search(data, opening_quote)
    try:
        return str(json.loads(match[1])) if match else ""
    except ValueError:
        return ""


@dataclass(frozen=True)
class _Marks:
    """The brackets and commas of one chunk that lie outside strings.

    Attributes:
        offsets: Where each is in the chunk.
        steps: 1 for an opening bracket, -1 for a closing one, and 0 for a comma.
        depths: How many pairs of brackets enclose it. That is 0 for the outermost brackets, and 1 for their commas.
    """

    offsets: Ints
    steps: Ints
    depths: Ints


class _Scanner:
    """Finds the marks in consecutive chunks, and carries the state at the end of each over to the next."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._ends_with_escape = False

    def scan(self, data: Ints) -> _Marks:
        quotes = self._unescaped_quotes(data)
        as_curly = data | _CURLY_BIT
        offsets = np.flatnonzero((as_curly == ord("{")) | (as_curly == ord("}")) | (data == _COMMA))
        # If the chunk starts inside a string, it takes an odd number of quotes to be outside.
        quotes_before = np.searchsorted(quotes, offsets)
        offsets = offsets[quotes_before % 2 == self._in_string]

        opens = as_curly[offsets] == ord("{")
        closes = as_curly[offsets] == ord("}")
        steps = opens.astype(np.int64) - closes
        depths_after = self._depth + np.cumsum(steps)
        if (depths_after < 0).any():
            raise UnreadableError("its JSON closes a bracket that was never opened")
        self._depth += int(steps.sum())
        self._in_string ^= len(quotes) % 2 == 1
        return _Marks(offsets, steps, depths=depths_after - opens)

    def finish(self) -> None:
        if self._depth or self._in_string:
            raise UnreadableError("its JSON ends with a bracket or a string still open")

    def _unescaped_quotes(self, data: Ints) -> Ints:
        """Return the offsets of the quotes that start or end a string.

        In a run of backslashes, the first, the third and so on each escape the byte after them.
        """
        backslashes = np.flatnonzero(data == _BACKSLASH)
        if self._ends_with_escape:  # The previous chunk's last backslash counts as standing at offset -1.
            backslashes = np.append(-1, backslashes)
        starts_run = np.diff(backslashes, prepend=-3) > 1  # -3 is adjacent to no offset, so the first starts a run.
        run_starts = np.maximum.accumulate(np.where(starts_run, backslashes, -1))
        index_in_run = backslashes - run_starts
        escaped = backslashes[index_in_run % 2 == 0] + 1
        self._ends_with_escape = bool(len(escaped) and escaped[-1] == len(data))
        is_quote = data == _QUOTE
        is_quote[escaped[escaped < len(data)]] = False
        return np.flatnonzero(is_quote)
