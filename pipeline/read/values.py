"""Convert the values of records to strings, one at a time or a column at a time.

Ids and kept fields are stored as strings. A field may be a number in one record and a string in the next, and an output
column needs one type. The two conversions must agree, or a value would depend on how its block was parsed.

`selection/filters/cells.py` tells a value's type from these strings again, so their forms must stay as they are.
"""

import json
from typing import Any

import pyarrow as pa

from pipeline.arrays import Ragged
from pipeline.read.fields import MISSING

# With the integers, these are the types that Arrow casts to the same strings as `as_string` gives.
_CASTABLE_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.bool_(), pa.null())
_JSON_TYPE_NAMES = {
    type(None): "null",
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "a boolean",
}


def as_string(value: Any) -> str | None:
    """Return any value as a string, or None if it is null or missing. Lists and objects become JSON."""
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    # Only NaN differs from itself, and pandas writes NaN for a missing value.
    if value is None or value is MISSING or value != value:
        return None
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, bool | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def as_strings(column: pa.Array) -> pa.Array | None:
    """Apply `as_string` to a whole column at once. Return None if Arrow cannot do that, or the UTF-8 is invalid."""
    if column.type not in _CASTABLE_TYPES and not pa.types.is_integer(column.type):
        return None
    try:
        cast = column if column.type == pa.string() else column.cast(pa.string())
        cast.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return cast


def is_utf8(data: bytes) -> bool:
    """Return whether the bytes are valid UTF-8. Arrow checks that without building a Python string."""
    return data.isascii() or as_strings(Ragged.from_bytes([data]).as_strings()) is not None


def type_name(value: Any) -> str:
    """Name a value's type in JSON's terms, to complete a message such as "the record is ..."."""
    if type(value) in _JSON_TYPE_NAMES:
        return _JSON_TYPE_NAMES[type(value)]
    if isinstance(value, int | float):
        return "a number"
    return f"of type {type(value).__name__}"
