"""Follow JSON's strings and brackets from block to block, with no Python for a byte.

Streaming parsers stop at the first bad record, and hold any large one whole.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.arrays import Ints
from pipeline.corpus.fields import spelling
from pipeline.corpus.streams import UnreadableError

_QUOTE, _BACKSLASH, _COMMA, _SPACE = b'"\\, '
_KEY_BEFORE = re.compile(rb'("(?:[^"\\]|\\.)*")\s*:\s*\Z')
_LONGEST_KEY = 1024


@dataclass(frozen=True)
class Marks:
    """The brackets and commas outside strings. `steps` is 1 where one opens, and -1 where one closes."""

    places: Ints
    steps: Ints
    depths: Ints  # of what a mark stands in: 0 for the outermost brackets, 1 for their commas


class Scanner:
    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaping = False

    def marks(self, data: Ints) -> Marks:
        quotes, folded = self._quotes(data), data | 0x20  # square brackets as curly ones
        places = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (data == _COMMA))
        places = places[np.searchsorted(quotes, places) % 2 == self._in_string]
        steps = (folded[places] == ord("{")).astype(np.int64) - (folded[places] == ord("}"))
        after = self._depth + np.cumsum(steps)
        if (after < 0).any():
            raise UnreadableError("its JSON closes a bracket that was never opened")
        self._depth += int(steps.sum())
        self._in_string ^= len(quotes) % 2 == 1
        return Marks(places, steps, after - (steps > 0))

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

    def finish(self) -> None:
        if self._depth or self._in_string:
            raise UnreadableError("its JSON ends with a bracket or a string still open")


def record_ends(source: Iterator[bytes], *, in_array: bool) -> Iterator[tuple[bytes, Ints]]:
    """Each block with spaces for what stands between records, and the place after each record's end."""
    scanner = Scanner()
    for block in filter(None, source):
        data = np.frombuffer(block, np.uint8).copy()
        marks = scanner.marks(data)
        outermost = (marks.steps != 0) & (marks.depths == 0)
        between = (marks.steps == 0) & (marks.depths == in_array)
        if in_array:
            between |= outermost & (data[marks.places] & 0x20 == 0)
        data[marks.places[between]] = _SPACE
        yield data.tobytes(), marks.places[between | (outermost & (marks.steps < 0))] + 1
    scanner.finish()
    yield b" ", np.array([1])


def lists_at(source: Iterator[bytes], path: str) -> Iterator[bytes]:
    """Of each outermost value, the list at a dotted path. Of the rest, only the line breaks stay."""
    scanner = Scanner()
    steps = path.split(".")
    tail = b""
    keys: list[str] = []  # that lead to the innermost open bracket, as far as the path goes
    is_inside = was_found = False
    for block in filter(None, source):
        marks = scanner.marks(np.frombuffer(block, np.uint8))
        pieces = []
        start = 0
        near = (marks.steps != 0) & (marks.depths <= len(steps))
        for place, step in zip(marks.places[near].tolist(), marks.steps[near].tolist(), strict=True):
            if step > 0:
                keys.append(_key_before((tail + block[max(0, place - _LONGEST_KEY) : place])[-_LONGEST_KEY:]))
                fits = len(keys) > len(steps) and all(
                    spelling([key], name) for key, name in zip(keys[1:], steps, strict=True)
                )
                if fits and block[place] == ord("["):
                    pieces.append(b"\n" * block.count(b"\n", start, place))
                    start = place
                    is_inside = True
                    was_found = True
                continue
            keys.pop()
            if is_inside:
                pieces.append(block[start : place + 1])
                start = place + 1
                is_inside = False
            elif not keys:
                if not was_found:
                    raise UnreadableError(f"it has no list under {path!r}; see corpus.records_field")
                was_found = False
        yield b"".join([*pieces, block[start:] if is_inside else b"\n" * block.count(b"\n", start)])
        tail = (tail + block[-_LONGEST_KEY:])[-_LONGEST_KEY:]
    scanner.finish()


def _key_before(data: bytes) -> str:
    found = _KEY_BEFORE.search(data, data.rfind(b'"', 0, max(0, data.rfind(b'"'))))
    try:
        return str(json.loads(found[1])) if found else ""
    except ValueError:
        return ""
