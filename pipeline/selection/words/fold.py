"""Fold UTF-8 text: reduce it to words with spaces between them, without case, accents or punctuation.

    "Café-Crème, No. 2"  ->  "cafe creme  no  2"

A word is a run of letters and digits. That definition does not depend on the tokenizer, whereas the space around a
punctuation mark does: WordPiece forgets it. In scripts that are written without spaces, each character is a word.

Folding has two steps:

1. `fold_ascii` folds the ASCII bytes with a table. It looks at each byte alone, so it can be applied once to every
   token of a vocabulary, and not to every document.
2. `Normalizer.fold` folds all other characters. It needs whole documents, since a character's bytes can be spread over
   several tokens.

Both have the option `marks`. With it, every other visible character is kept as a word of its own:

    "Café-Crème, No. 2"  ->  "cafe - creme ,  no .  2"
"""

import re
import string
import sys
import unicodedata
from collections.abc import Iterable

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged

# This is put after every text, to part its last word from the next text's first. It has four spaces because a text may
# end inside a character, and decoding that character then swallows up to three more bytes.
END = b"    "

# The scripts that are written without spaces, as the ranges of a character class.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar, Khmer
    "\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese, Japanese
)
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
# Finds roughly the words that folding gives, for callers that need their positions in the original text.
WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")

# The combining marks that writers often leave out. Others, such as the vowel signs of Indian scripts, tell words apart.
_ACCENT = re.compile(
    "[\u0300-\u036f\u0483-\u06ed\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe00-\ufe2f\U000e0100-\U000e01ef]"
)
_ZERO_WIDTH_SPACE = "\u200b"

_ASCII_MARKS = string.punctuation.encode()
_ASCII_MARK = re.compile(b"([%s])" % re.escape(_ASCII_MARKS))
# A table for `bytes.translate`. It lowers letters, keeps digits and all that is not ASCII, and blanks the rest.
_ASCII_TABLE = bytes(b if b > 0x7F or chr(b).isalnum() else 0x20 for b in range(256)).lower()
# The same, but it keeps the marks too.
_ASCII_TABLE_WITH_MARKS = bytes(b if b in _ASCII_MARKS else _ASCII_TABLE[b] for b in range(256))

# In UTF-8, every character outside ASCII starts with a byte of at least this value.
_FIRST_LEAD_BYTE = 0xC2
# The two entries of `Normalizer._actions` that are not the index of a replacement.
_UNSEEN = 0
_KEPT = -1


def fold_ascii(texts: Iterable[bytes], *, marks: bool) -> Ragged:
    """Fold the ASCII characters of each text, and leave all other bytes as they are."""
    if marks:
        return Ragged.from_bytes([_set_marks_apart(text).translate(_ASCII_TABLE_WITH_MARKS) for text in texts])
    return Ragged.from_bytes([text.translate(_ASCII_TABLE) for text in texts])


def _set_marks_apart(text: bytes) -> bytes:
    return b" ".join(_ASCII_MARK.split(text))


class Normalizer:
    """Folds the characters outside ASCII.

    It works out what to do with a character when it first meets it, since doing that for all of Unicode takes seconds.
    """

    def __init__(self, *, marks: bool) -> None:
        self._marks = marks
        # For each code point: _UNSEEN, _KEPT, or its row in `_replacements`. Invalid UTF-8 can decode to any 21 bits.
        self._actions = np.zeros(1 << 21, np.int32)
        # The UTF-8 of each replacement. Row 0 is unused, because 0 means _UNSEEN.
        self._replacements = Ragged(np.zeros(0, np.uint8), np.zeros(2, np.int64))

    def fold(self, texts: Ragged) -> Ragged:
        """Fold texts that `fold_ascii` has been applied to. Each must end with `END`."""
        starts, code_points = arrays.code_points(texts.values, _FIRST_LEAD_BYTE)
        actions = self._actions[code_points]
        if not actions.all():
            self._learn(np.unique(code_points[actions == _UNSEEN]).tolist())
            actions = self._actions[code_points]
        changed = np.flatnonzero(actions != _KEPT)
        if not len(changed):
            return texts
        return self._replace(texts, starts[changed], actions[changed])

    def _learn(self, code_points: list[int]) -> None:
        """Fill in the actions for these code points."""
        new_replacements: list[bytes] = []
        for code_point in code_points:
            character = chr(min(code_point, sys.maxunicode))
            # The categories of punctuation and of symbols, which include operators and emoji.
            is_mark = self._marks and unicodedata.category(character)[0] in "PS"
            folded = f" {character} " if is_mark else _fold_character(character)
            if folded == character:
                self._actions[code_point] = _KEPT
            else:
                self._actions[code_point] = len(self._replacements) + len(new_replacements)
                new_replacements.append(folded.encode())
        self._replacements = Ragged.joined([self._replacements, Ragged.from_bytes(new_replacements)])

    def _replace(self, texts: Ragged, starts: Ints, replacement_rows: Ints) -> Ragged:
        """Replace the characters that start at these byte offsets."""
        # A character has two bytes, or three from the lead byte 0xE0, or four from 0xF0.
        lead_bytes = texts.values[starts]
        ends = starts + 2 + (lead_bytes >= 0xE0) + (lead_bytes >= 0xF0)
        # A character that is cut short must not reach into the next one.
        ends = np.minimum(ends, np.append(starts[1:], len(texts.values)))
        return texts.substitute(starts, ends, self._replacements.take(replacement_rows))


def _fold_character(character: str) -> str:
    """Return what one character folds to: "É" to "e", "ﬁ" to "fi", "—" to " ", and "中" to " 中 "."""
    # NFKD splits off accents, and spells out ligatures. Going by way of upper case makes the Turkish dotless i an i.
    caseless = unicodedata.normalize("NFKD", character).upper().casefold()
    return "".join(map(_fold_decomposed, unicodedata.normalize("NFKD", caseless)))


def _fold_decomposed(character: str) -> str:
    """Fold a character that has no case and cannot be decomposed further."""
    category = unicodedata.category(character)
    # Invisible characters such as the soft hyphen stand inside words. Only the zero-width space parts them.
    is_invisible = category == "Cf" and character != _ZERO_WIDTH_SPACE
    is_accent = category in ("Mn", "Me") and _ACCENT.match(character)
    if is_invisible or is_accent:
        return ""
    is_letter_number_or_mark = category[0] in "LNM"
    if not is_letter_number_or_mark:
        return " "
    return f" {character} " if _UNSPACED_CHARACTER.match(character) else character
