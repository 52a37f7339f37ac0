"""Find the script in which each document is written, such as Latin, Greek or Han.

A document belongs to the script whose letters take most of its bytes. Bytes are counted and not letters, so that a few
English names do not outweigh the Chinese around them. Japanese mixes three scripts, and is reported as one.

Python's Unicode tables have no property for the script. But a letter's name starts with it, as in "GREEK SMALL LETTER
ALPHA", and that is exact enough to label documents.
"""

import unicodedata
from functools import cache

import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged, code_points, offsets_of

# The label of a document that has only digits, punctuation and symbols.
NO_LETTERS = "(no letters)"
_SCRIPT_OF_FIRST_WORD = {"CJK": "Han", "HIRAGANA": "Japanese", "KATAKANA": "Japanese"}
# The first words that are only the start of a script's name, as in "OL CHIKI" or "TAI THAM".
_FIRST_OF_TWO_WORDS = {"OL", "OLD", "TAI", "NEW", "MEETEI"}
# Han letters count as Japanese in a document that has at least this many bytes of kana for each byte of them.
_MIN_KANA_FOR_HAN = 0.1
# In UTF-8, every character beyond ASCII starts with this byte or a higher one.
_FIRST_LEAD_BYTE = 0xC2
# An ASCII letter is in lower case if it has this bit.
_LOWER_CASE_BIT = 0x20


def scripts_of(column: pa.Array) -> list[str]:
    """Return the script of each text in an Arrow array of strings."""
    texts = Ragged.of(column)
    bytes_by_script = _letter_bytes_by_script(texts)
    if "Han" in bytes_by_script and "Japanese" in bytes_by_script:
        han = bytes_by_script["Han"]
        is_japanese = bytes_by_script["Japanese"] >= _MIN_KANA_FOR_HAN * han
        bytes_by_script["Japanese"] = bytes_by_script["Japanese"] + han * is_japanese
        bytes_by_script["Han"] = han * ~is_japanese
    # `argmax` takes the first of equal counts, so a text without any letter gets the first name.
    names = [NO_LETTERS, *sorted(bytes_by_script)]
    table = np.stack([np.zeros(len(texts)), *(bytes_by_script[name] for name in names[1:])])
    return [names[index] for index in table.argmax(axis=0).tolist()]


def _letter_bytes_by_script(texts: Ragged) -> dict[str, Ints]:
    """Return, for each script that occurs, how many bytes its letters take in each text."""
    in_lower_case = texts.values | _LOWER_CASE_BIT
    is_ascii_letter = (in_lower_case >= ord("a")) & (in_lower_case <= ord("z"))
    letters_before_text = offsets_of(is_ascii_letter)[texts.offsets]
    bytes_by_script: dict[str, Ints] = {"Latin": np.diff(letters_before_text)}

    # Each different character beyond ASCII is looked up once.
    offsets, points = code_points(texts.values, _FIRST_LEAD_BYTE)
    distinct_points, index_of_point = np.unique(points, return_inverse=True)
    distinct_scripts = [script_of_letter(chr(point)) for point in distinct_points.tolist()]
    rows = texts.owners(offsets)
    sizes = 2 + (points >= 0x800) + (points >= 0x10000)  # each character's bytes in UTF-8
    for script in filter(None, set(distinct_scripts)):
        is_in_script = np.array([other == script for other in distinct_scripts])[index_of_point]
        sizes_by_row = np.bincount(rows[is_in_script], sizes[is_in_script], len(texts)).astype(np.int64)
        bytes_by_script[script] = bytes_by_script.get(script, 0) + sizes_by_row
    return bytes_by_script


@cache
def script_of_letter(character: str) -> str | None:
    """Return the script of a letter, or None for any other character."""
    # A variant, such as a full-width or a bold "A", is first turned into the plain letter.
    letter = unicodedata.normalize("NFKC", character)[0]
    if unicodedata.category(letter) not in ("Lu", "Ll", "Lt", "Lo"):
        return None
    words = unicodedata.name(letter, "UNNAMED").split()
    if words[0] in _SCRIPT_OF_FIRST_WORD:
        return _SCRIPT_OF_FIRST_WORD[words[0]]
    return " ".join(words[: 2 if words[0] in _FIRST_OF_TWO_WORDS else 1]).title()
