"""What the name of a special token says: that it opens or closes a span, or is kept in reserve."""

import re
from collections.abc import Collection

_RESERVED = re.compile(r"(unused|reserved|special|extra_id|place.?holder)\D*\d+", re.IGNORECASE)
_SUFFIXES = (("_start", "_end"), ("_begin", "_end"), ("_START", "_END"), ("_BEGIN", "_END"))
_MARKER = re.compile(r"(<\||<|\[)(/?)([\w-]+)(\|>|>|\])")


def is_reserved(token: str) -> bool:
    return _RESERVED.search(token) is not None


def closer_of(token: str) -> str | None:
    """The token that would close this one."""
    match = _MARKER.fullmatch(token)
    if not match or match[2]:
        return None
    for start, end in _SUFFIXES:
        if match[3].endswith(start):
            return f"{match[1]}{match[3].removesuffix(start)}{end}{match[4]}"
    return f"{match[1]}/{match[3]}{match[4]}"


def opener_of(token: str) -> str | None:
    """The token that one like `</think>` would close."""
    match = _MARKER.fullmatch(token)
    return f"{match[1]}{match[3]}{match[4]}" if match and match[2] else None


def marker_pairs(tokens: Collection[str]) -> list[tuple[str, str]]:
    """Opening and closing markers. <s> and </s> are left out: they frame, and need not balance in a text."""
    closers = ((token, closer_of(token)) for token in tokens if token != "<s>")
    return [(token, closer) for token, closer in closers if closer is not None and closer in tokens]
