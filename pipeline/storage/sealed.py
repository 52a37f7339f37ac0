"""Stored JSON: sealed with a checksum when it is written, and checked and typed when it is read."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
import xxhash

T = TypeVar("T")
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
_SEAL = re.compile(rb',\n "seal": "([0-9a-f]{32})"\n\}\n\Z')
_SEAL_BYTES = 64


def checksum_of(blocks: Iterable[Any]) -> str:
    total = xxhash.xxh3_128()
    for block in blocks:
        total.update(block)
    return f"xxh3-128:{total.hexdigest()}"


def _to_plain(value: Any) -> object:
    """A class that is no struct says itself how it is stored."""
    return value.to_stored()


def _from_plain(kind: Any, value: object) -> object:
    return kind.from_stored(value)


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=_to_plain), indent=1) + b"\n"


def seal(value: msgspec.Struct, *, indented: bool = True) -> bytes:
    return seal_json(to_json(value) if indented else msgspec.json.encode(value))


def seal_json(data: bytes) -> bytes:
    """The JSON object with a last field, `seal`, which is the checksum of all the bytes before it."""
    body = data.rstrip().removesuffix(b"}").rstrip()
    return b'%s,\n "seal": "%s"\n}\n' % (body, xxhash.xxh3_128_hexdigest(body).encode())


def decode(data: bytes | None, kind: type[T], upgrade: Upgrade | None = None) -> T:
    """Raises ValueError with the reason. A sealed kind forbids unknown fields, and so a seal that is damaged.

    `upgrade` is applied to a file that has no seal.
    """
    if data is None:
        raise ValueError("is missing")
    try:
        if found := _SEAL.search(data[-_SEAL_BYTES:]):
            body = data[: -len(found[0])]
            if xxhash.xxh3_128_hexdigest(body).encode() != found[1]:
                raise ValueError("does not have its checksum")
            data = body + b"}"
        elif upgrade:
            data = msgspec.json.encode(upgrade(msgspec.json.decode(data, type=dict)))
        return msgspec.json.decode(data, type=kind, dec_hook=_from_plain)
    except (msgspec.DecodeError, UnicodeError, RecursionError, LookupError, TypeError) as error:
        raise ValueError(f"is corrupt: {error}") from None


def decode_or_none(data: bytes | None, kind: type[T], upgrade: Upgrade | None = None) -> T | None:
    try:
        return decode(data, kind, upgrade)
    except ValueError:
        return None
