"""Plain text: a document for each file, for each line, or between separator lines."""

from collections.abc import Iterator
from itertools import chain

from pipeline.config import CorpusConfig
from pipeline.corpus.records import INVALID_UTF8, Bad, Record, too_large
from pipeline.corpus.streams import NotTextError, lines


def read_plain(source: Iterator[bytes], corpus: CorpusConfig) -> Iterator[Record]:
    limit = corpus.max_record_bytes
    if corpus.text_unit == "file" and corpus.separator is None:
        yield 1, _whole(source, limit, corpus)
        return
    numbered = enumerate(chain.from_iterable(lines(source, limit)), 1)
    if corpus.separator is not None:
        yield from _separated(numbered, corpus.separator.strip().encode(), limit, corpus)
        return
    for number, line in numbered:
        if isinstance(line, int):
            yield number, too_large(corpus)
        elif not line.isspace():
            yield number, _record(_without_end(line), corpus)


def _whole(source: Iterator[bytes], limit: int, corpus: CorpusConfig) -> dict[str, str] | Bad:
    data = bytearray()
    try:
        for block in source:
            data += block
            if len(data) > limit:
                return too_large(corpus)
    except NotTextError as error:  # a source tree has the odd binary file, which is one bad record
        return Bad(str(error))
    return _record(data, corpus)


def _separated(
    numbered: Iterator[tuple[int, bytes | int]], separator: bytes, limit: int, corpus: CorpusConfig
) -> Iterator[Record]:
    data, length, first = bytearray(), 0, 0
    for number, line in chain(numbered, [(0, separator)]):
        if isinstance(line, int) or line.strip() != separator:
            first = first if length else number
            length += line if isinstance(line, int) else len(line)
            if length <= limit and not isinstance(line, int):
                data += line
        elif length:
            if length > limit:
                yield first, too_large(corpus)
            elif not data.isspace():
                yield first, _record(_without_end(bytes(data)), corpus)
            data, length = bytearray(), 0


def _without_end(data: bytes) -> bytes:
    return data.removesuffix(b"\n").removesuffix(b"\r")


def _record(data: bytes | bytearray, corpus: CorpusConfig) -> dict[str, str] | Bad:
    try:
        return {corpus.text_field: data.decode()}
    except UnicodeDecodeError:
        return Bad(INVALID_UTF8)
