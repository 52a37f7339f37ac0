"""Fold text: reduce it to words with spaces between them, without case, accents or punctuation.

    "Café-Crème, No. 2"  ->  "cafe creme  no  2"

A word is a run of letters and digits. That definition does not depend on the tokenizer, whereas the space around a
punctuation mark does: WordPiece forgets it. In scripts that are written without spaces, each character is a word.

With the option `marks`, every other visible character is kept as a word of its own:

    "Café-Crème, No. 2"  ->  "cafe - creme ,  no .  2"

Each character is folded by itself, so folding is a look-up in a table.
"""

import re
import unicodedata
from functools import cache

import numpy as np

from pipeline.arrays import Ints, Ragged
from pipeline.selection.words.compiled import Bytes, Int64s, Uint32s, kernel
from pipeline.selection.words.texts import CODE_POINTS, Texts

# So many spaces end a folded text. They end its last word, and let any word be read eight bytes at a time.
PADDING = 8
_SPACE = ord(" ")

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


def fold(texts: Texts, *, marks: bool) -> Ragged:
    """Return the folded texts as UTF-8, each with PADDING spaces at its end."""
    table = _shared_table(marks)
    table.add(texts.alphabet)
    characters = texts.characters
    return Ragged(*_apply(characters.values, characters.offsets, table.utf8, table.starts, table.sizes))


@kernel
def _apply(characters: Uint32s, offsets: Int64s, utf8: Bytes, starts: Uint32s, sizes: Bytes) -> tuple[Bytes, Int64s]:
    total = PADDING * (len(offsets) - 1)
    for character in characters:
        total += sizes[character]
    folded = np.empty(total, np.uint8)
    folded_offsets = np.zeros(len(offsets), np.int64)
    end = np.uint64(0)
    for document in range(len(offsets) - 1):
        for character in characters[offsets[document] : offsets[document + 1]]:
            # Most characters give one byte, so that is copied before the loop. If there is none, it is overwritten.
            start = np.uint64(starts[character])
            size = np.uint64(sizes[character])
            folded[end] = utf8[start]
            if size > 1:
                for index in range(np.uint64(1), size):
                    folded[end + index] = utf8[start + index]
            end += size
        for _ in range(PADDING):
            folded[end] = _SPACE
            end += np.uint64(1)
        folded_offsets[document + 1] = end
    return folded, folded_offsets


class _FoldTable:
    """What each character folds to, as UTF-8: `utf8[starts[c] : starts[c] + sizes[c]]` for the code point c."""

    def __init__(self, *, marks: bool) -> None:
        self._marks = marks
        self._is_known = np.zeros(CODE_POINTS, bool)
        self.utf8: Ints = np.zeros(0, np.uint8)
        self.starts = np.zeros(CODE_POINTS, np.uint32)
        self.sizes = np.zeros(CODE_POINTS, np.uint8)

    def add(self, code_points: Ints) -> None:
        new = code_points[~self._is_known[code_points]]
        if not len(new):
            return
        folded = Ragged.from_bytes([self._fold(chr(code_point)).encode() for code_point in new.tolist()])
        # A character that folds to nothing gets the start 0, so that there is a byte at every start.
        self.starts[new] = np.where(folded.lengths, len(self.utf8) + folded.offsets[:-1], 0)
        self.sizes[new] = folded.lengths
        self.utf8 = np.concatenate([self.utf8, folded.values])
        self._is_known[new] = True

    def _fold(self, character: str) -> str:
        # The categories of punctuation and of symbols, which include operators and emoji.
        is_mark = self._marks and unicodedata.category(character)[0] in "PS"
        return f" {character} " if is_mark else _fold_character(character)


@cache
def _shared_table(marks: bool) -> _FoldTable:
    return _FoldTable(marks=marks)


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
