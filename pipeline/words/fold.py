"""Reduce UTF-8 text to words with spaces between them: no case, no accents and no punctuation.

A word is a stretch of letters and digits. That does not depend on the tokenizer, whereas the space around
a punctuation mark does: WordPiece forgets it. In scripts without spaces, each character is a word of its own.
"""

import re
import sys
import unicodedata
from collections.abc import Iterable

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged

# Ends every text. It is so long that a character which is cut short cannot swallow it.
END = b"    "
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar, Khmer
    "\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
# Marks that are often left out. Others, such as the vowel signs of India, tell words apart.
_IS_ACCENT = re.compile(
    "[\u0300-\u036f\u0483-\u06ed\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe00-\ufe2f\U000e0100-\U000e01ef]"
).match
_ASCII_SIGNS = b"<=>+*/%^$"
_ASCII_SIGN = re.compile(b"[%s]" % re.escape(_ASCII_SIGNS))
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]").match
# Roughly the same words, for where their places in a text are wanted.
WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_ZERO_WIDTH_SPACE = "\u200b"
_ASCII = bytes(b if b > 0x7F or chr(b).isalnum() or b in _ASCII_SIGNS else 0x20 for b in range(256)).lower()
_UNSEEN = 0
_KEPT = -1


def fold_ascii(texts: Iterable[bytes], *, signs: bool) -> Ragged:
    """With `signs`, an operator is a word of its own."""
    return Ragged.from_bytes(
        [_ASCII_SIGN.sub(rb" \g<0> " if signs else b" ", text).translate(_ASCII) for text in texts]
    )


def _folded(character: str) -> str:
    """By way of upper case, which also joins the dotless i with its capital."""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).upper().casefold())
    return "".join(map(_folded_part, parts))


def _folded_part(part: str) -> str:
    category = unicodedata.category(part)
    if (category == "Cf" and part != _ZERO_WIDTH_SPACE) or (category in ("Mn", "Me") and _IS_ACCENT(part)):
        return ""
    if category[0] not in "LNM":
        return " "
    return f" {part} " if _IS_UNSPACED(part) else part


class Normalizer:
    """Folds all that is not ASCII. It learns each character when it first meets it: all of Unicode takes seconds."""

    def __init__(self, *, signs: bool) -> None:
        self._signs = signs
        self._numbers = np.zeros(1 << 21, np.int32)  # for each code point: unseen, kept, or its replacement
        self._replacements = Ragged(np.zeros(0, np.uint8), np.zeros(2, np.int64))

    def fold(self, text: Ragged) -> Ragged:
        """Each row must end with `END`."""
        places, points = arrays.code_points(text.values, 0xC2)
        numbers = self._numbers[points]
        if not numbers.all():
            self._learn(np.unique(points[numbers == _UNSEEN]).tolist())
            numbers = self._numbers[points]
        changed = np.flatnonzero(numbers != _KEPT)
        return self._replace(text, places[changed], numbers[changed]) if len(changed) else text

    def _learn(self, points: list[int]) -> None:
        new: list[bytes] = []
        for point in points:
            character = chr(min(point, sys.maxunicode))
            is_sign = self._signs and unicodedata.category(character) in ("Sm", "Sc")
            if (folded := f" {character} " if is_sign else _folded(character)) == character:
                self._numbers[point] = _KEPT
            else:
                self._numbers[point] = len(self._replacements) + len(new)
                new.append(folded.encode())
        self._replacements = Ragged.joined([self._replacements, Ragged.from_bytes(new)])

    def _replace(self, text: Ragged, starts: Ints, numbers: Ints) -> Ragged:
        leads = text.values[starts]
        ends = np.minimum(starts + 2 + (leads >= 0xE0) + (leads >= 0xF0), np.append(starts[1:], len(text.values)))
        return text.substitute(starts, ends, self._replacements.take(numbers))
