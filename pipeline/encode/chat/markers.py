"""Recognize a template's markers, such as `<|im_end|>`, `[/INST]` or `[|user|]`, in the text that it writes.

They are recognized by their shape and not from the vocabulary, since a marker need not be a token.
"""

import os
import re

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\[\|[^\[\]\s]+\|\]")
# A marker with any whitespace before it, for matching at a given position.
NEXT_MARKER = re.compile(rf"\s*(?:{MARKER.pattern})")
# A bracket that is still open at the end of a text, with what follows it.
_UNFINISHED_MARKER = re.compile(r"(<[^<>]*|\[[^\[\]]*)\Z")


def common_prefix(texts: list[str]) -> str:
    """Return what all the texts start with, cut back so that it does not end inside a marker.

    For `<|bot|><think>` and `<|bot|><tool_call>`, that is `<|bot|>` and not `<|bot|><t`.
    """
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)
    return _UNFINISHED_MARKER.sub("", shared)


def are_a_pair(opener: str, closer: str) -> bool:
    """Return whether two markers differ only in punctuation, as `<result>` and `</result>` do."""
    return opener != closer and re.findall(r"\w+", opener) == re.findall(r"\w+", closer)
