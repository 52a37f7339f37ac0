"""Parse a block of JSON records: all at once with msgspec or, if one of them is odd, one by one with `json`."""

import json
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, strings
from pipeline.corpus.fields import MISSING, Fields, lookup, spelling
from pipeline.corpus.records import INVALID_UTF8, BadRecordError, Columns, Record, as_string, is_utf8

_SHALLOW = msgspec.json.Decoder(dict[str, msgspec.Raw])
_MOST_NAMES = 200


@dataclass(frozen=True)
class JsonBlock:
    """Records that lie in `data` from `starts` to `ends`, with only whitespace between them."""

    data: bytes
    starts: Ints
    ends: Ints
    lines: Ints

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]]

    def records(self) -> list[Record]:
        return [(line, _parse_record(self[index])) for index, line in enumerate(self.lines.tolist())]

    def columns(self, fields: Fields) -> Columns | None:
        """None unless msgspec is sure to give what `records` would."""
        data = np.frombuffer(self.data, np.uint8)
        # Within a JSON value, `}` is never followed by `{`. So no record runs on into the next.
        if fields.whole or (data[self.starts] != ord("{")).any() or (data[self.ends - 1] != ord("}")).any():
            return None
        if (self.ends - self.starts).max() > fields.corpus.max_record_bytes or not is_utf8(self.data):
            return None
        try:
            try:
                return self._decode(tuple(_SHALLOW.decode(self[0])), fields)
            except msgspec.ValidationError:  # a later record has further names
                return self._decode(tuple(sorted(set().union(*_SHALLOW.decode_lines(self.data)))), fields)
        except (ValueError, RecursionError):
            return None

    def _decode(self, names: tuple[str, ...], fields: Fields) -> Columns | None:
        """`names` has all the fields of all records. Only with them is it known how a wanted one is spelled."""
        spellings = {path: _spellings(names, path) for path in fields.paths}
        if len(names) > _MOST_NAMES or any(len(found) > 1 for found in spellings.values()):
            return None
        wanted = {path: found[0] for path, found in spellings.items() if found}
        records = _decoder(names, frozenset(wanted.values())).decode_lines(self.data)
        if len(records) != len(self.lines):
            return None
        columns = {}
        for path, name in wanted.items():
            values = list(map(attrgetter(f"field{names.index(name)}"), records))
            if not spelling([name], path):
                values = [None if (found := lookup({name: value}, path)) is MISSING else found for value in values]
            if (column := _column(values, path, fields)) is None:
                return None
            columns[path] = column
        return Columns.of_paths(columns, self.lines, fields)


def _spellings(names: tuple[str, ...], path: str) -> list[str]:
    """The names that may lead to the path. We take `ID` for `id`, and a key with a dot in it for a nested one."""
    return [name for name in names if f"{path.casefold()}.".startswith(f"{name.strip().casefold()}.")]


@lru_cache(maxsize=16)
def _decoder(names: tuple[str, ...], wanted: frozenset[str]) -> msgspec.json.Decoder[Any]:
    """A field that nobody reads is not parsed: as objects, it could take thirty times its size."""
    fields = [
        (f"field{number}", Any if name in wanted else msgspec.Raw, msgspec.field(default=None, name=name))
        for number, name in enumerate(names)
    ]
    return msgspec.json.Decoder(msgspec.defstruct("Record", fields, forbid_unknown_fields=True, gc=False))


def _column(values: list[Any], path: str, fields: Fields) -> pa.Array | None:
    """None if a text is of another type than it should be."""
    if any(text.as_json and path in text.paths for text in fields.texts):
        if path in fields.labels.values():
            return None
        return strings([None if value is None else msgspec.json.encode(value).decode() for value in values])
    if set(map(type, values)) <= {str, type(None)}:
        return strings(values)
    return None if path in fields.text_paths else strings(list(map(as_string, values)))


def _parse_record(data: bytes) -> Any:
    """`json` also takes raw control characters and lone surrogates, which do no harm in a field that is not read."""
    try:
        return json.loads(data.decode("utf-8-sig"), strict=False)
    except UnicodeDecodeError:
        return BadRecordError(INVALID_UTF8)
    except RecursionError:
        return BadRecordError("the JSON is nested too deeply")
    except json.JSONDecodeError as error:
        return BadRecordError(f"malformed JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}")
    except ValueError:
        return BadRecordError("malformed JSON: a number has thousands of digits")
