"""Compute the measures behind the quality rules of Gopher and FineWeb, for many documents at a time.

A measure is a number for each document, such as its count of words or the share of its lines that are bullet points.
The thresholds are in `selection/filters/quality.py`. They are kept apart so that the measures can be stored once, and
another threshold costs nothing.

Most measures are a ratio of two counts, which `word_counts.py`, `line_counts.py` and `repeats.py` take.
"""

from functools import cache

import numpy as np
import numpy.typing as npt

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.selection.words import properties
from pipeline.selection.words.compiled import Hashes, Int64s, Uint16s, Uint32s, kernel
from pipeline.selection.words.line_counts import count_lines
from pipeline.selection.words.repeats import LARGEST_SIZE, LARGEST_TOP_SIZE, count_run_characters
from pipeline.selection.words.texts import Texts
from pipeline.selection.words.word_counts import count_present, split_words

Floats = npt.NDArray[np.float64]

# Of a longer document, only this many characters at the start are measured.
MAX_CHARACTERS = 1 << 20
STOP_WORDS = "the be to of and that have with"
# A document counts as written in a script if more than this share of its characters are.
_SCRIPT_SHARE = 0.2
_NEWLINE, _CARRIAGE_RETURN = map(ord, "\n\r")


def measure(texts: Texts) -> dict[str, Floats]:
    """Return each measure by name, with a value for each text. It is NaN where it does not suit the script."""
    table = properties.table_for(texts)
    characters = _measured_part(texts.characters)
    word_measures, word_count = _word_measures(characters, table)
    line_measures, newlines = _line_measures(characters, table)
    word_measures["newlines"] = _ratio(newlines, word_count)
    # Of a long document only the start was counted, so estimate its words from that.
    word_measures["words"] *= np.maximum(1, texts.characters.lengths / MAX_CHARACTERS)

    def written_in(script: int) -> Mask:
        if not (table[texts.alphabet] & script).any():
            return np.zeros(len(texts), bool)
        return _count_having(characters.values, characters.offsets, table, script) > _SCRIPT_SHARE * characters.lengths

    has_unusual_word_lengths = written_in(properties.SHORT_WORDED) | written_in(properties.LONG_WORDED)
    word_measures["word_length"][has_unusual_word_lengths] = np.nan
    line_measures["punctuated_lines"][written_in(properties.UNPUNCTUATED)] = np.nan
    is_unspaced = written_in(properties.UNSPACED)
    for values in word_measures.values():
        values[is_unspaced] = np.nan
    return word_measures | line_measures


def _word_measures(characters: Ragged, table: Uint16s) -> tuple[dict[str, Floats], Ints]:
    """Return the measures that depend on words, and the number of words.

    Marks count as words, except in `words` and `word_length`.
    """
    hashes, lengths, offsets, counts = split_words(characters.values, characters.offsets, table)
    word_count = np.diff(offsets)
    measures = {
        "words": counts["alphanumeric"].astype(np.float64),
        "word_length": _ratio(counts["alphanumeric_characters"], counts["alphanumeric"]),
        "hashes": _ratio(counts["hash_signs"], word_count),
        "ellipses": _ratio(counts["ellipses"], word_count),
        "alphabetic_words": _ratio(counts["with_letter"], word_count),
        "stop_words": count_present(hashes, offsets, _stop_word_hashes()).astype(np.float64),
    }
    run_characters = count_run_characters(hashes, lengths, offsets)
    sizes = characters.lengths
    for size in range(2, LARGEST_SIZE + 1):
        name = f"top_{size}gram" if size <= LARGEST_TOP_SIZE else f"repeated_{size}grams"
        measures[name] = _ratio(run_characters[:, size], sizes)
    return measures, word_count


def _line_measures(characters: Ragged, table: Uint16s) -> tuple[dict[str, Floats], Ints]:
    """Return the measures that depend on lines and paragraphs, and the number of newlines."""
    counts = count_lines(characters.values, characters.offsets, table)
    sizes = characters.lengths
    measures = {
        "bullet_lines": _ratio(counts["with_bullet"], counts["lines"]),
        "ellipsis_lines": _ratio(counts["with_ellipsis"], counts["lines"]),
        "repeated_paragraphs": _ratio(counts["repeated_paragraphs"], counts["paragraphs"]),
        "repeated_paragraph_chars": _ratio(counts["repeated_paragraph_characters"], sizes),
        "repeated_lines": _ratio(counts["repeated"], counts["split_lines"]),
        "repeated_line_chars": _ratio(counts["repeated_characters"], sizes),
        "punctuated_lines": _ratio(counts["punctuated"], counts["non_blank"]),
        "short_lines": _ratio(counts["short"], counts["non_blank"]),
        "copied_line_chars": _ratio(counts["copied_characters"], sizes - counts["newlines"]),
    }
    return measures, counts["newlines"]


def _ratio(part: Ints, total: Ints) -> Floats:
    """Divide counts, with 0 for 0 / 0."""
    return part / np.maximum(total, 1)


@cache
def _stop_word_hashes() -> Hashes:
    texts = Texts.of_strings([STOP_WORDS])
    hashes, *_ = split_words(texts.characters.values, texts.characters.offsets, properties.table_for(texts))
    return hashes


def _measured_part(characters: Ragged) -> Ragged:
    """Return the first MAX_CHARACTERS of each document, with a newline in place of each CRLF."""
    if (characters.lengths > MAX_CHARACTERS).any():
        starts = characters.offsets[:-1]
        characters = characters.slices(starts, starts + np.minimum(characters.lengths, MAX_CHARACTERS))
    values, offsets = characters.values, characters.offsets
    returns = np.flatnonzero(values[:-1] == _CARRIAGE_RETURN)
    if not len(returns):
        return characters
    ends_its_document = arrays.is_among(returns + 1, offsets)
    dropped = returns[(values[returns + 1] == _NEWLINE) & ~ends_its_document]
    return Ragged(np.delete(values, dropped), offsets - np.searchsorted(dropped, offsets))


@kernel
def _count_having(characters: Uint32s, offsets: Int64s, table: Uint16s, flag: int) -> Int64s:
    """Count the characters of each document that have a property."""
    counts = np.zeros(len(offsets) - 1, np.int64)
    for document in range(len(counts)):
        for character in characters[offsets[document] : offsets[document + 1]]:
            counts[document] += table[character] & flag != 0
    return counts
