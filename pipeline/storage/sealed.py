"""Write JSON files that carry their own checksum, and check them when they are read.

One flipped digit in a manifest would still be valid JSON, and could make `gc` delete the wrong file. So such files are
*sealed*: their last field, `seal`, is the checksum of all the bytes before it.

    {
     "snapshot": 3,
     "seal": "5f0c...e1"
    }

A sealed file is still plain JSON for other programs. `decode` checks the seal, removes it, and converts the rest to a
typed struct. It also accepts a file without a seal, as the first release wrote them. A seal that is damaged beyond
recognition is not removed, and so stays as an unknown field. The structs of sealed files forbid those, so such a file
cannot pass for an unsealed one.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
import xxhash

T = TypeVar("T")
# Brings the JSON of an unsealed file to today's form. It raises ValueError if the file is damaged.
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
_SEAL = re.compile(rb',\n "seal": "([0-9a-f]{32})"\n\}\n\Z')
# The seal lies within this many bytes of the file's end.
_TAIL_BYTES = 64


def seal(value: msgspec.Struct, *, indented: bool = True, padding: int = 0) -> bytes:
    """Encode a struct as sealed JSON. `padding` is a number of spaces to add, which only change the file's size."""
    return seal_json(to_json(value) if indented else msgspec.json.encode(value), padding)


def seal_json(data: bytes, padding: int = 0) -> bytes:
    """Add the seal to a JSON object that is already encoded."""
    body = data.rstrip().removesuffix(b"}").rstrip() + b" " * padding
    return b'%s,\n "seal": "%s"\n}\n' % (body, xxhash.xxh3_128_hexdigest(body).encode())


def decode(data: bytes | None, kind: type[T], upgrade: Upgrade | None = None) -> T:
    """Check a stored file's seal, and decode it as `kind`. `upgrade` is applied only to a file without a seal.

    Raises ValueError, whose message is meant to follow the file's name, as in "is missing".
    """
    if data is None:
        raise ValueError("is missing")
    try:
        found = _SEAL.search(data[-_TAIL_BYTES:])
        if found:
            body = data[: -len(found[0])]
            if xxhash.xxh3_128_hexdigest(body).encode() != found[1]:
                raise ValueError("does not have its checksum")
            data = body + b"}"
        elif upgrade:
            upgraded = upgrade(msgspec.json.decode(data, type=dict))
            data = msgspec.json.encode(upgraded)
        return msgspec.json.decode(data, type=kind, dec_hook=_decode_custom)
    except (msgspec.DecodeError, UnicodeError, RecursionError, LookupError, TypeError) as error:
        raise ValueError(f"is corrupt: {error}") from None


def decode_or_none(data: bytes | None, kind: type[T], upgrade: Upgrade | None = None) -> T | None:
    """Like `decode`, but return None for a file that is missing or damaged."""
    try:
        return decode(data, kind, upgrade)
    except ValueError:
        return None


def to_json(value: object) -> bytes:
    """Encode a value as indented JSON, without a seal."""
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=_encode_custom), indent=1) + b"\n"


def checksum_of(blocks: Iterable[Any]) -> str:
    """Return the checksum of some blocks of bytes, in the form that manifests store."""
    hasher = xxhash.xxh3_128()
    for block in blocks:
        hasher.update(block)
    return f"xxh3-128:{hasher.hexdigest()}"


# msgspec calls these two for a class that it does not know. Such a class has `to_stored` and `from_stored`.
def _encode_custom(value: Any) -> object:
    return value.to_stored()


def _decode_custom(kind: Any, value: object) -> object:
    return kind.from_stored(value)
