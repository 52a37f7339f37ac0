"""Tell from the name of an added token what it is for.

No file says that `<|unused7|>` is a spare slot, or that `</think>` closes `<think>`, so this goes by convention. The
rules and the statistics use it for warnings and counts only, and it never affects an id.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

# The name of a spare slot, such as <unused7>, <extra_id_3> or <|reserved_special_token_12|>.
_RESERVED = re.compile(r"(unused|reserved|special|extra_id|place.?holder)\D*\d+", re.IGNORECASE)
# A marker is a name in brackets, such as <think>, <|tel_start|> or [/INST].
_MARKER = re.compile(r"(?P<left><\||<|\[)(?P<slash>/?)(?P<name>[\w-]+)(?P<right>\|>|>|\])")
# For each ending of an opening marker's name, the ending of its closing marker's.
_CLOSING_SUFFIXES = {"_start": "_end", "_begin": "_end", "_START": "_END", "_BEGIN": "_END"}


class MarkerPair(NamedTuple):
    """Two tokens that enclose a span of text, such as `<think>` and `</think>`."""

    opener: str
    closer: str


def is_reserved(token: str) -> bool:
    """Return whether the token is named like a spare slot."""
    return _RESERVED.search(token) is not None


def marker_pairs(tokens: Collection[str]) -> list[MarkerPair]:
    """Return the pairs among these tokens. `<s>` and `</s>` are none: they frame a text, and need not balance in it."""
    pairs = []
    for token in tokens:
        closer = closer_of(token)
        if token != "<s>" and closer is not None and closer in tokens:
            pairs.append(MarkerPair(token, closer))
    return pairs


def closer_of(token: str) -> str | None:
    """Return the name of the token that would close this one: `<a_end>` for `<a_start>`, and `</a>` for `<a>`."""
    marker = _MARKER.fullmatch(token)
    if not marker or marker["slash"]:
        return None
    left, name, right = marker.group("left", "name", "right")
    for opening, closing in _CLOSING_SUFFIXES.items():
        if name.endswith(opening):
            return f"{left}{name.removesuffix(opening)}{closing}{right}"
    return f"{left}/{name}{right}"


def opener_of(token: str) -> str | None:
    """Return `<a>` for a token like `</a>`, and None for a token without a slash."""
    marker = _MARKER.fullmatch(token)
    if not marker or not marker["slash"]:
        return None
    return "".join(marker.group("left", "name", "right"))
