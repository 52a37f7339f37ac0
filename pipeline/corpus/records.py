"""Sort records into documents, empty texts and rejects. Every record ends as exactly one of them."""

import json
from typing import Any

import msgspec

from pipeline.config import CorpusConfig
from pipeline.errors import some

INVALID_UTF8 = "invalid UTF-8 (if the file is in Latin-1 or another encoding, set corpus.encoding)"
MISSING: Any = object()


class Bad(msgspec.Struct):
    """A record that a reader could not make out."""

    reason: str


# What a reader yields: the line where a record starts (its number from 1, in a table), and the record.
Record = tuple[int, Any]


class Reject(msgspec.Struct, frozen=True):
    source: str
    line: int
    reason: str


class Document(msgspec.Struct, gc=False):
    """`texts` is the text, then its pair if there is one. `utf8` is the same as bytes."""

    source: str
    row: int
    texts: tuple[str, ...]
    utf8: tuple[bytes, ...]
    id: str | None
    kept: tuple[str | None, ...]


def too_large(corpus: CorpusConfig) -> Bad:
    return Bad(f"the record is larger than corpus.max_record_mb={corpus.max_record_mb:g}")


def text_fields(corpus: CorpusConfig) -> list[str]:
    return [corpus.text_field] if corpus.pair_field is None else [corpus.text_field, corpus.pair_field]


def wanted_fields(corpus: CorpusConfig) -> list[str]:
    return [*text_fields(corpus), corpus.id_field, *corpus.keep_fields]


def spelling(names: Any, field: str) -> str | None:
    """The name that is `field`, or the only one that differs from it just in case or padding."""
    if field in names:
        return field
    folded = field.casefold()
    alike = [name for name in names if name.strip().casefold() == folded]
    return alike[0] if len(alike) == 1 else None


def lookup(record: Any, field: str) -> Any:
    """The value of a field, which is dotted if it is nested."""
    if not isinstance(record, dict):
        return MISSING
    if (name := spelling(record, field)) is not None:
        return record[name]
    outer, dot, inner = field.partition(".")
    return lookup(record[name], inner) if dot and (name := spelling(record, outer)) is not None else MISSING


def no_such_field(field: str, names: Any) -> str:
    return (
        f"no field {field!r} (fields: {some((repr(name[:40]) for name in names), 12) or 'none'}); see corpus.text_field"
    )


class Sorter:
    def __init__(self, corpus: CorpusConfig) -> None:
        self._corpus = corpus
        self._fields = text_fields(corpus)
        self._limit = int(corpus.max_record_mb * 1e6)

    def sort(self, record: Any, source: str, row: int) -> Document | Bad | None:
        """A document, the reason to reject the record, or None for an empty text."""
        if type(record) is not dict:
            return record if isinstance(record, Bad) else Bad(f"the record is {_kind(record)}, not an object")
        texts, utf8 = [], []
        for field in self._fields:
            text = record[field] if field in record else lookup(record, field)
            try:
                if type(text) is bytes:
                    data, text = text, text.decode()
                elif type(text) is str:
                    data = text.encode()
                elif text is MISSING:
                    return Bad(no_such_field(field, record))
                else:
                    return Bad(f"{field!r} is {_kind(text)}, not a string")
            except UnicodeDecodeError:
                return Bad(f"{field!r} is not valid UTF-8")
            except UnicodeEncodeError:
                return Bad(f"{field!r} holds a lone surrogate, which is not Unicode text")
            if len(data) > self._limit:
                return too_large(self._corpus)
            texts.append(self._line_ends(text))
            utf8.append(data if texts[-1] is text else texts[-1].encode())
        if not any(texts):
            return None
        kept = tuple(_as_string(lookup(record, field)) for field in self._corpus.keep_fields)
        return Document(source, row, tuple(texts), tuple(utf8), _as_string(lookup(record, self._corpus.id_field)), kept)

    def _line_ends(self, text: str) -> str:
        return text.replace("\r\n", "\n").replace("\r", "\n") if self._corpus.newlines == "lf" else text


def _as_string(value: Any) -> str | None:
    """One type for a column, whatever types its field takes from row to row."""
    if type(value) is str:
        return value
    if value is None or value is MISSING or value != value:  # NaN is how pandas writes "none"
        return None
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, bool | int | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _kind(value: Any) -> str:
    names = {type(None): "null", dict: "an object", list: "a list", str: "a string", bool: "a boolean"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else f"of type {type(value).__name__}")
