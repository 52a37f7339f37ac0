"""The properties of characters that the quality measures need, as a table of bits for each code point."""

import re
import unicodedata

import numpy as np

from pipeline.selection.words.compiled import Uint16s
from pipeline.selection.words.texts import CODE_POINTS, Texts

# This is set for every character that has been classified, so that 0 means "not yet".
_CLASSIFIED = 1 << 0
SPACE = 1 << 1
ALPHANUMERIC = 1 << 2
LETTER = 1 << 3
# The character joins the letters or digits on both its sides into one word.
JOINER = 1 << 4
SENTENCE_END = 1 << 5
# The rest say that the character belongs to a script for which some measures mean nothing.
UNSPACED = 1 << 6
UNPUNCTUATED = 1 << 7
SHORT_WORDED = 1 << 8
LONG_WORDED = 1 << 9

# How the Unicode names of each such script's characters start.
_SCRIPTS = {
    UNSPACED: ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
    UNPUNCTUATED: ("THAI", "LAO"),
    # One character is a whole syllable.
    SHORT_WORDED: ("HANGUL", "ETHIOPIC"),
    LONG_WORDED: ("TAMIL", "MALAYALAM", "KANNADA", "TELUGU"),
}
# The zero-width non-joiner and joiner, which stand inside Persian and Indian words.
_ZERO_WIDTH_JOINERS = "\u200c\u200d"
# Matches the Unicode name of a character that ends a sentence, in any script.
_SENTENCE_END_NAME = re.compile(
    r"(?!.*INVERTED).*(FULL STOP|QUESTION MARK|EXCLAMATION MARK|DANDA|SIGN KHAN|MARK SHAD|MYANMAR SIGN SECTION)"
)

_table = np.zeros(CODE_POINTS, np.uint16)


def table_for(texts: Texts) -> Uint16s:
    """Return this process's table, after adding the characters of these texts to it."""
    for code_point in texts.alphabet[_table[texts.alphabet] == 0].tolist():
        _table[code_point] = _classify(chr(code_point))
    return _table


def _classify(character: str) -> int:
    name = unicodedata.name(character, "")
    # The categories of letters, marks (such as accents) and numbers.
    is_alphanumeric = unicodedata.category(character)[0] in "LMN" or character in _ZERO_WIDTH_JOINERS
    properties = {
        _CLASSIFIED: True,
        SPACE: character.isspace(),
        ALPHANUMERIC: is_alphanumeric,
        LETTER: character.isalpha(),
        JOINER: not (is_alphanumeric or character.isspace() or character in "-—/"),
        SENTENCE_END: bool(_SENTENCE_END_NAME.match(name)),
    }
    for flag, name_starts in _SCRIPTS.items():
        properties[flag] = name.startswith(name_starts)
    return sum(flag for flag, applies in properties.items() if applies)
