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
    """`texts` is the text, then its pair if there is one. `utf8` is the same as bytes, `size` long in all."""

    source: str
    row: int
    texts: tuple[str, ...]
    utf8: tuple[bytes, ...]
    size: int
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
        self._limit = corpus.max_record_bytes

    def sort(self, record: Any, source: str, row: int) -> Document | Bad | None:
        """A document, the reason to reject the record, or None for an empty text."""
        if type(record) is not dict:
            hint = " (if the file is one JSON array, set corpus.format=json)" if isinstance(record, list) else ""
            return record if isinstance(record, Bad) else Bad(f"the record is {_kind(record)}, not an object{hint}")
        corpus = self._corpus
        first = self._text(record, corpus.text_field)
        if isinstance(first, Bad):
            return first
        id = record.get(corpus.id_field)
        if type(id) is not str:
            id = _as_string(lookup(record, corpus.id_field))
        document = Document(source, row, first[:1], first[1:], len(first[1]), id, ())
        if corpus.pair_field is not None:
            second = self._text(record, corpus.pair_field)
            if isinstance(second, Bad):
                return second
            document.texts += second[:1]
            document.utf8 += second[1:]
            document.size += len(second[1])
        if corpus.keep_fields:
            document.kept = tuple(_as_string(lookup(record, field)) for field in corpus.keep_fields)
        if document.size > self._limit:
            return too_large(corpus)
        return document if document.size else None

    def _text(self, record: dict[str, Any], field: str) -> tuple[str, bytes] | Bad:
        text = record[field] if field in record else lookup(record, field)
        try:
            if type(text) is bytes and self._corpus.newlines == "keep":
                return text.decode(), text
            if type(text) is bytes:
                text = text.decode()
            if type(text) is not str:
                return Bad(
                    no_such_field(field, record) if text is MISSING else f"{field!r} is {_kind(text)}, not a string"
                )
            if self._corpus.newlines == "lf":
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            return text, text.encode()
        except UnicodeDecodeError:
            return Bad(f"{field!r} is not valid UTF-8")
        except UnicodeEncodeError:
            return Bad(f"{field!r} holds a lone surrogate, which is not Unicode text")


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
