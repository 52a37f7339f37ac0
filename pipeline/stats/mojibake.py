"""Find the texts that were decoded with the wrong encoding before they reached the corpus.

There are two signs:

- *Mojibake* is UTF-8 that was read as Latin-1 or Windows-1252. Each byte of a character has become a character of its
  own, so "é" is "Ã©" and "’" is "â€™". The first byte gives a letter from Â to ô, and the others mostly give symbols.
- The *replacement character* U+FFFD is what a decoder writes for bytes that it cannot read.

A regular expression over all text would be slow. So NumPy finds the few places where an accented letter stands before
another character that is not ASCII, and the expression sees only those.
"""

import numpy as np

from pipeline import arrays
from pipeline.arrays import Mask, Ragged

# The first byte in UTF-8 of the letters from À to ÿ, and the lowest first byte of any character that is not ASCII.
_ACCENTED_LETTER = 0xC3
_LEAST_FIRST_BYTE = 0xC2
_REPLACEMENT_CHARACTER = "\ufffd".encode()
# The expression needs a letter of two bytes, and two characters of up to three.
_WINDOW_BYTES = 8

# What a character's later bytes, 0x80 to 0xBF, become in either encoding.
_LATER_BYTES = bytes(range(0x80, 0xC0))
_STRAY = set(_LATER_BYTES.decode("latin-1") + _LATER_BYTES.decode("cp1252", "ignore"))
# Healthy text has these after an accented letter, as in "Spaß“", "CAFÉ®", "café »" or the Czech "Úžas".
_NATURAL = set("\xa0\xad«»‹›‘’“”…\u2013—®™°²³·\xb4šžœŠŽŒ\x85\x91\x92\x93\x94\x96\x97")


def _any_of(characters: set[str] | str) -> str:
    """Return an expression that matches the UTF-8 bytes of any of these characters."""
    spellings = ("".join(f"\\x{byte:02x}" for byte in character.encode()) for character in sorted(characters))
    return f"(?:{'|'.join(spellings)})"


def _letters(first: str, last: str) -> str:
    return _any_of({chr(point) for point in range(ord(first), ord(last) + 1)})


_MOJIBAKE = "|".join(
    [
        # A character of two bytes. Those of Western languages give Â or Ã, which hardly ever end a word.
        _any_of("ÂÃ") + _any_of(_STRAY),
        _letters("Ä", "ß") + _any_of(_STRAY - _NATURAL),
        # A character of three or four bytes.
        _letters("à", "ô") + _any_of(_STRAY - _NATURAL) + _any_of(_STRAY),
        _letters("à", "ô") + _any_of(_STRAY) + _any_of(_STRAY - _NATURAL),
    ]
)


def has_mojibake(texts: Ragged) -> Mask:
    """Mark the texts, given as UTF-8, that have mojibake or a replacement character."""
    data = texts.values
    marked = np.zeros(len(texts), bool)

    starts = np.flatnonzero(data == _REPLACEMENT_CHARACTER[0])
    is_replacement = (data[starts + 1] == _REPLACEMENT_CHARACTER[1]) & (data[starts + 2] == _REPLACEMENT_CHARACTER[2])
    marked[texts.owners(starts[is_replacement])] = True

    starts = np.flatnonzero((data[:-2] == _ACCENTED_LETTER) & (data[2:] >= _LEAST_FIRST_BYTE))
    starts = starts[data[starts + 2] != _ACCENTED_LETTER]  # two accented letters, as in "ação"
    if len(starts):
        import pyarrow.compute as pc  # imported late, to keep start-up quick

        rows = texts.owners(starts)
        offsets = starts[:, None] + np.arange(_WINDOW_BYTES)
        # A window must not reach into the next text.
        window_bytes = data.take(offsets, mode="clip") * (offsets < texts.offsets[rows + 1, None])
        windows = Ragged(window_bytes.ravel(), np.arange(len(starts) + 1) * _WINDOW_BYTES)
        matches = pc.match_substring_regex(windows.as_binary(), f"^(?:{_MOJIBAKE})")
        marked[rows[arrays.view(matches.cast("uint8")) > 0]] = True
    return marked
