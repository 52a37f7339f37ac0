"""JSON Lines, and JSON arrays. One bad record costs that record alone."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from jiter import from_json

from pipeline.config import CorpusConfig
from pipeline.corpus.records import INVALID_UTF8, Bad, Record, too_large
from pipeline.corpus.streams import UnreadableError, lines

_STRUCTURE = re.compile(rb'["\[\]{},]')
_STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_ARRAY = re.compile(rb"\s*\[")
_NEXT_RECORD = re.compile(rb'\}\s*\{\s*"\w+"\s*:')
_INDENTED_ARRAY = re.compile(rb"\s*\[[ \t]*[\r\n]\s*\{")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t]*[\r\n]\s+"')


def parse(data: bytes) -> Any:
    try:
        return from_json(data, cache_mode="keys")
    except ValueError:
        pass
    # The slower parser also takes raw control characters, deeper nesting, and lone surrogates,
    # which do no harm in a field that is not read.
    try:
        return json.loads(data.decode("utf-8-sig"), strict=False)
    except UnicodeDecodeError:
        return Bad(INVALID_UTF8)
    except RecursionError:
        return Bad("the JSON is nested too deeply")
    except json.JSONDecodeError as error:
        return Bad(f"malformed JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}")
    except ValueError:
        return Bad("malformed JSON: a number has thousands of digits")


def is_lines(head: bytes, format: str) -> bool:
    """C4 and Dolma name JSON Lines `.json`, so the content decides. Under `.jsonl` it must leave no doubt."""
    return not ((_INDENTED_ARRAY if format == "jsonl" else _ARRAY).match(head) or _INDENTED_OBJECT.match(head))


def read_json(source: Iterator[bytes], format: str, corpus: CorpusConfig) -> Iterator[Record]:
    head = next(source)
    source = chain([head], source)
    if is_lines(head, format):
        return read_lines(source, corpus)
    return _read_values(source, corpus, depth_of_records=1 if _ARRAY.match(head) else 0)


def read_lines(source: Iterator[bytes], corpus: CorpusConfig, lines_before: int = 0) -> Iterator[Record]:
    every_line = chain.from_iterable(lines(source, corpus.max_record_bytes))
    for number, line in enumerate(every_line, lines_before + 1):
        if isinstance(line, int):
            yield number, too_large(corpus)
        elif not line.isspace():
            record = parse(line)
            # Two, as an interrupted write leaves them, are one reject. More would hide a larger loss.
            if type(record) is Bad and len(_NEXT_RECORD.findall(line)) > 1:
                raise UnreadableError(f"several records run together on line {number}; check its line ends")
            yield number, record


class _Value:
    """The bytes of one record as they come in, given up when they pass the limit."""

    def __init__(self, corpus: CorpusConfig) -> None:
        self._corpus, self._limit = corpus, corpus.max_record_bytes
        self._pieces: list[bytes] = []
        self._length, self._line, self._first_line = 0, 1, 1
        self._key, self._keys = f'"{corpus.text_field.rpartition(".")[2]}"'.encode().lower(), 0

    def add(self, data: bytes) -> None:
        if not self._length:
            stripped = data.lstrip()
            self._first_line = self._line + data.count(b"\n", 0, len(data) - len(stripped))
            self._line, data = self._first_line, stripped
        self._line += data.count(b"\n")
        self._length += len(data)
        self._keys += data.lower().count(self._key)
        self._pieces = [*self._pieces, data] if self._length <= self._limit else []

    def take(self) -> Iterator[Record]:
        if self._length:
            record = parse(b"".join(self._pieces)) if self._pieces else too_large(self._corpus)
            # A stray quote joins many records into one, and rejecting that as one would hide the loss.
            if isinstance(record, Bad) and self._keys > 1:
                raise UnreadableError(f"several records run together from line {self._first_line} ({record.reason})")
            yield self._first_line, record
        self._pieces, self._length, self._keys = [], 0, 0


def _read_values(source: Iterator[bytes], corpus: CorpusConfig, depth_of_records: int) -> Iterator[Record]:
    """The elements of an array, or indented objects that follow each other.

    This only finds where records end. Streaming parsers stop at the first bad one, and hold any
    large one whole.
    """
    value, depth, in_string, carry = _Value(corpus), 0, False, b""
    for block in source:
        block, carry = carry + block, b""
        start = position = 0
        while position < len(block):
            if in_string:
                position = _STRING_BODY.match(block, position).end()  # type: ignore[union-attr]
                if block[position:] == b"\\":  # what it escapes is in the next block
                    block, carry = block[:-1], b"\\"
                in_string = position >= len(block)
                position += 1
                continue
            if (found := _STRUCTURE.search(block, position)) is None:
                break
            mark, position, before = found[0], found.end(), depth
            in_string = mark == b'"'
            depth += (mark in b"[{") - (mark in b"]}")
            if depth < 0:
                raise UnreadableError("its JSON closes a bracket that was never opened")
            between = mark == b"," and depth == depth_of_records
            bracket = depth_of_records == 1 and mark in b"[]" and min(before, depth) == 0
            if between or bracket or (before, depth) == (1, 0):
                value.add(block[start : found.start() if between or bracket else position])
                start = position
                yield from value.take()
        value.add(block[start:])
    if depth or in_string:
        raise UnreadableError("its JSON ends with a bracket or a string still open")
    yield from value.take()
