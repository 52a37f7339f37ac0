"""Drop the lines of a web page that are not prose, for `corpus.drop_lines=menus`.

The text of a crawled page still has its menus, buttons and footers. They are many short lines without punctuation,
for which quality rules reject the whole page. So, as in C4 (Raffel et al., 2020), a line stays only if it has an end
mark and at least five words:

    Home | About | Contact                 dropped: it has no end mark
    All rights reserved.                   dropped: it has three words
    The river rose by a metre overnight.   stays

C4's rule is for English, and would empty every page in a script without spaces. So the end marks of all scripts
count, the words of those scripts are estimated from their characters, and Thai and Lao need no end mark.

All lines of a batch are judged at once, as one Arrow array. No Python runs for each line.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.config import CorpusConfig
from pipeline.read.batch import Batch

_MIN_WORDS = 5
_LF, _CR = b"\n\r"

# These patterns are for RE2. Its \s is only ASCII, so the other spaces are added, and the word space of Ethiopic.
_SPACE = r"\s\pZ\x{200B}\x{FEFF}፡"
_END_MARKS = (
    ".!?…‼⁇⁈⁉"
    "。｡．！？"  # Chinese and Japanese
    "\u037e։"  # Greek and Armenian
    "؟۔"  # Arabic and Urdu
    "।॥෴꯫᱾"  # Indian scripts
    "።፧"  # Ethiopic
    "។៕။།༎᠃᙮"  # Khmer, Myanmar, Tibetan, Mongolian and Canadian syllabics
)
# As in C4, a closing quotation mark ends a line by itself. Brackets, other quotes and notes such as [3] may follow.
_ENDS_A_SENTENCE = rf"""[{_END_MARKS}"”」』](?:[\p{{Pe}}\p{{Pf}}\p{{Pi}}\p{{Cf}}'{_SPACE}]|\[\w{{1,4}}\])*$"""
_HAS_SPACED_WORDS = rf"^[{_SPACE}]*(?:[^{_SPACE}]+[{_SPACE}]+){{{_MIN_WORDS - 1}}}[^{_SPACE}]"
# A word in letters that are written with spaces, which may stand inside a Chinese sentence.
_SPACED_WORD = r"[\p{Latin}\p{Cyrillic}\p{Greek}\p{Hangul}\d]+"
# Thai and Lao end a sentence with a space, and join its words. So prose has long stretches, and a menu has short ones.
_UNPUNCTUATED_PROSE = r"[\x{0E00}-\x{0EFF}]{25}"

# The scripts without spaces: the first and the last code point, and about how many characters make a word.
_CHARACTERS_PER_WORD = (
    (0x0E00, 0x0FFF, 4),  # Thai, Lao, Tibetan
    (0x1000, 0x109F, 4),  # Myanmar
    (0x1780, 0x17FF, 4),  # Khmer
    (0x3040, 0x9FFF, 1.39),  # Japanese, Chinese
    (0x20000, 0x3FFFF, 1.39),  # rare Chinese characters
)
# In UTF-8, each of their characters starts with a byte of at least this value.
_UNSPACED_LEAD_BYTE = 0xE0
# Every Thai or Lao character starts with just this byte.
_THAI_LEAD_BYTE = 0xE0


def drop_lines(batch: Batch, corpus: CorpusConfig) -> Batch:
    """Return the batch without the lines that `corpus.drop_lines` names. A text that loses all counts as empty."""
    if corpus.drop_lines is None:
        return batch
    (column,) = batch.texts  # The key is refused for pairs and conversations.
    texts = Ragged.of(column)
    lines = _lines_of(texts)
    kept_lines = np.flatnonzero(_is_prose(lines))

    kept = lines.take(kept_lines)
    first_kept_line_of_text = np.searchsorted(lines.offsets[kept_lines], texts.offsets)
    cleaned = _without_last_line_end(Ragged(kept.values, kept.offsets[first_kept_line_of_text]))
    counts = Counter(
        lines=len(lines) - len(kept_lines),
        bytes=len(texts.values) - len(cleaned.values),
        emptied=int(np.count_nonzero(cleaned.lengths == 0)),
    )
    return replace(batch, texts=[cleaned.as_strings()], dropped_lines=counts).without_empty_texts()


def _lines_of(texts: Ragged) -> Ragged:
    """Return the lines of all texts, each with its line end."""
    borders = np.sort(np.concatenate([texts.offsets, np.flatnonzero(texts.values == _LF) + 1]), kind="stable")
    return Ragged(texts.values, borders[arrays.changes(borders)])


def _is_prose(lines: Ragged) -> Mask:
    strings = lines.as_strings()
    is_prose = _matches(strings, _ENDS_A_SENTENCE)
    with_end_mark = np.flatnonzero(is_prose)
    with_few_spaces = with_end_mark[~_matches(arrays.take(strings, with_end_mark), _HAS_SPACED_WORDS)]
    is_prose[with_few_spaces] = _estimate_unspaced_words(lines.take(with_few_spaces)) >= _MIN_WORDS

    # Most lines lack the first byte of Thai and Lao, and need no search.
    owners = lines.owners(np.flatnonzero(lines.values == _THAI_LEAD_BYTE))
    maybe_thai = owners[arrays.changes(owners)]
    is_prose[maybe_thai] |= _matches(arrays.take(strings, maybe_thai), _UNPUNCTUATED_PROSE)
    return is_prose


def _estimate_unspaced_words(lines: Ragged) -> Ints:
    """Return about how many words each line has, or 0 if it has no character of a script without spaces."""
    import pyarrow.compute as pc

    offsets, code_points = arrays.code_points(lines.values, _UNSPACED_LEAD_BYTE)
    shares_of_a_word = np.zeros(len(code_points))
    for first, last, characters in _CHARACTERS_PER_WORD:
        shares_of_a_word[(code_points >= first) & (code_points <= last)] = 1 / characters
    words = np.bincount(lines.owners(offsets), shares_of_a_word, len(lines))
    undecided = np.flatnonzero((words > 0) & (words < _MIN_WORDS))
    words[undecided] += arrays.view(pc.count_substring_regex(lines.take(undecided).as_strings(), _SPACED_WORD))
    return words.astype(np.int64)


def _without_last_line_end(texts: Ragged) -> Ragged:
    starts = texts.offsets[:-1]
    ends = texts.offsets[1:].copy()
    with_text = np.flatnonzero(texts.lengths)
    for line_end in (_LF, _CR):
        ends[with_text] -= texts.values[ends[with_text] - 1] == line_end
    return texts.slices(starts, ends)


def _matches(strings: pa.Array, pattern: str) -> Mask:
    import pyarrow.compute as pc

    return arrays.view(pc.match_substring_regex(strings, pattern).cast(pa.uint8())) > 0
