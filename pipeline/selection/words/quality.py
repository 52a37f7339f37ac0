"""Compute the measures behind the quality rules of Gopher and FineWeb, for many documents at a time.

A measure is a number for each document, such as its count of words or the share of its lines that are bullet points.
The thresholds are in `selection/filters/quality.py`. They are kept apart so that the measures can be stored once, and
another threshold costs nothing.

The rules were defined with a linguistic word tokenizer, which is slow. These simple rules come close to one:

- A word is a run of letters, accents and digits.
- A single mark between two of those joins them, as in "3.14", unless it is a hyphen, a dash or a slash.
- An apostrophe there starts a new word, so "it's" is "it" and "'s".
- Any other visible character is a word by itself, except that a run of dots, or of hyphens, is one word.

So "It's 3.14, well-known..." has the words  It  's  3.14  ,  well  -  known  ...
"""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntFlag, auto
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.selection.words.repeats import Floats, SpanHasher, repeated_runs, repeats

# Of a longer document, only this many characters at the start are measured.
MAX_CHARACTERS = 1 << 20
STOP_WORDS = "the be to of and that have with"
_SHORT_LINE_CHARACTERS = 30
# A document counts as written in a script if more than this share of its characters are.
_SCRIPT_SHARE = 0.2
_NEWLINE, _DOT, _HYPHEN, _HASH, _ELLIPSIS, _BULLET = map(ord, "\n.-#…•")
_APOSTROPHE, _CURLY_APOSTROPHE = map(ord, "'\u2019")
# The zero-width non-joiner and joiner, which stand inside Persian and Indian words.
_ZERO_WIDTH_JOINERS = "\u200c\u200d"
# Matches the Unicode name of a character that ends a sentence, in any script.
_SENTENCE_END_NAME = re.compile(
    r"(?!.*INVERTED).*(FULL STOP|QUESTION MARK|EXCLAMATION MARK|DANDA|SIGN KHAN|MARK SHAD|MYANMAR SIGN SECTION)"
)


class _Is(IntFlag):
    """The properties of a character."""

    # Set for every character that has been classified, so that 0 means "not yet".
    CLASSIFIED = auto()
    SPACE = auto()
    ALPHANUMERIC = auto()
    LETTER = auto()
    # It joins the letters or digits on both its sides into one word.
    JOINER = auto()
    SENTENCE_END = auto()
    # The rest say that it belongs to a script for which some measures mean nothing.
    UNSPACED = auto()
    UNPUNCTUATED = auto()
    SHORT_WORDED = auto()
    LONG_WORDED = auto()


# How the Unicode names of each such script's characters start.
_SCRIPTS = {
    _Is.UNSPACED: ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
    _Is.UNPUNCTUATED: ("THAI", "LAO"),
    # One character is a whole syllable.
    _Is.SHORT_WORDED: ("HANGUL", "ETHIOPIC"),
    _Is.LONG_WORDED: ("TAMIL", "MALAYALAM", "KANNADA", "TELUGU"),
}


def measure(texts: Sequence[str]) -> dict[str, Floats]:
    """Return each measure by name, with a value for each text. It is NaN where it does not suit the script."""
    documents = _Documents([text[:MAX_CHARACTERS].replace("\r\n", "\n") for text in texts])
    word_measures = _word_measures(documents)
    line_measures = _line_measures(documents)
    # Of a long document only the start was counted, so estimate its words from that.
    word_measures["words"] *= np.maximum(1, [len(text) / MAX_CHARACTERS for text in texts])

    has_unusual_word_lengths = documents.written_in(_Is.SHORT_WORDED) | documents.written_in(_Is.LONG_WORDED)
    word_measures["word_length"][has_unusual_word_lengths] = np.nan
    line_measures["punctuated_lines"][documents.written_in(_Is.UNPUNCTUATED)] = np.nan
    is_unspaced = documents.written_in(_Is.UNSPACED)
    for values in word_measures.values():
        values[is_unspaced] = np.nan
    return word_measures | line_measures


class _Spans(NamedTuple):
    """Where some words or lines start and end, as indices into `_Documents.characters`."""

    starts: Ints
    ends: Ints


class _Documents:
    """The characters of many documents in one array, with a newline after each document."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.count = len(texts)
        self.sizes = np.array(list(map(len, texts)), np.int64)
        self.offsets = arrays.offsets_of(self.sizes + 1)
        # The code point of each character.
        self.characters = np.frombuffer("\n".join([*texts, ""]).encode("utf-32-le"), "<u4")
        self.hasher = SpanHasher(self.characters)
        table = _property_table()
        unclassified = self.characters[table.take(self.characters) == 0]
        for code_point in set(unclassified.tolist()):
            table[code_point] = _classify(chr(code_point))
        self._properties = table.take(self.characters)

    def are(self, flag: _Is) -> Mask:
        """Say which characters have a property."""
        return (self._properties & np.uint16(flag)).astype(bool)

    def owners(self, indices: Ints) -> Ints:
        """Return the document that each of these characters is in. The indices must be sorted."""
        return np.repeat(np.arange(self.count), np.diff(np.searchsorted(indices, self.offsets)))

    def total(self, owners: Ints, weights: Ints | Mask | None = None) -> Floats:
        """Add up the weights of each document's items, or count the items. `owners` has each item's document."""
        return np.bincount(owners, weights, self.count).astype(np.float64)

    def count_characters(self, mask: Mask) -> Floats:
        """Count, for each document, the characters for which the mask is true."""
        return np.diff(np.searchsorted(np.flatnonzero(mask), self.offsets)).astype(np.float64)

    def written_in(self, script: _Is) -> Mask:
        return self.count_characters(self.are(script)) > _SCRIPT_SHARE * self.sizes

    @cached_property
    def words(self) -> _Spans:
        """The words of all documents, by the rules in the module's docstring."""
        current = self.characters[1:]
        previous = self.characters[:-1]
        in_word = self.are(_Is.ALPHANUMERIC)
        in_word[1:-1] |= self.are(_Is.JOINER)[1:-1] & in_word[:-2] & in_word[2:]
        is_apostrophe = (current == _APOSTROPHE) | (current == _CURLY_APOSTROPHE)
        continues_a_run = (current == previous) & ((current == _DOT) | (current == _HYPHEN))
        # Entry i says whether character i is in the same word as character i - 1.
        is_continuation = np.zeros(len(self.characters) + 1, bool)
        is_continuation[1:-1] = (in_word[1:] & in_word[:-1] & ~is_apostrophe) | continues_a_run
        is_visible = ~self.are(_Is.SPACE)
        starts = np.flatnonzero(is_visible & ~is_continuation[:-1])
        ends = np.flatnonzero(is_visible & ~is_continuation[1:]) + 1
        return _Spans(starts, ends)


def _word_measures(documents: _Documents) -> dict[str, Floats]:
    """Return the measures that depend on words. Marks count as words, except in `words` and `word_length`."""
    starts, ends = documents.words
    characters = documents.characters
    lengths = ends - starts
    owners = documents.owners(starts)
    word_count = documents.total(owners)

    is_alphanumeric = documents.are(_Is.ALPHANUMERIC)[ends - 1]
    alphanumeric_count = documents.total(owners, is_alphanumeric)
    # `reduceat` fails on an empty list of words.
    has_letter = np.logical_or.reduceat(documents.are(_Is.LETTER), starts) if len(starts) else np.zeros(0, bool)
    # Every three dots in a row are an ellipsis, as is the single character.
    ellipses = documents.total(owners, (characters[starts] == _DOT) * (lengths // 3))
    ellipses += documents.count_characters(characters == _ELLIPSIS)
    # The newline after each document is not part of it.
    newlines = documents.count_characters(characters == _NEWLINE) - 1

    word_hashes = documents.hasher.hashes(starts, ends)
    distinct_stop_words = np.zeros(documents.count)
    for stop_word in _stop_word_hashes():
        distinct_stop_words += documents.total(owners[word_hashes == stop_word]) > 0

    measures = {
        "words": alphanumeric_count,
        "word_length": _ratio(documents.total(owners, lengths * is_alphanumeric), alphanumeric_count),
        "hashes": _ratio(documents.count_characters(characters == _HASH), word_count),
        "ellipses": _ratio(ellipses, word_count),
        "alphabetic_words": _ratio(documents.total(owners, has_letter), word_count),
        "stop_words": distinct_stop_words,
        "newlines": _ratio(newlines, word_count),
    }
    runs = repeated_runs(word_hashes, lengths, owners, documents.count)
    for size, run_characters in runs.commonest.items():
        measures[f"top_{size}gram"] = _ratio(run_characters, documents.sizes)
    for size, run_characters in runs.repeated.items():
        measures[f"repeated_{size}grams"] = _ratio(run_characters, documents.sizes)
    return measures


def _line_measures(documents: _Documents) -> dict[str, Floats]:
    """Return the measures that depend on lines and paragraphs.

    An empty line has no character, and a blank one has only whitespace. The rules differ in which of those they count,
    and each measure follows its rule's reference implementation in datatrove.
    """
    characters = documents.characters
    total = documents.total
    ends = np.flatnonzero(characters == _NEWLINE)
    starts = np.append(0, ends[:-1] + 1)
    lengths = ends - starts
    owners = documents.owners(starts)
    is_non_empty = lengths > 0
    is_first = arrays.changes(owners)
    is_last = np.append(is_first[1:], True)
    is_repeat = repeats(documents.hasher.hashes(starts, ends), owners)

    # The lines that have a word, and their spans without the whitespace at either end.
    words = documents.words
    first_word, after_last_word = np.searchsorted(words.starts, [starts, ends])
    non_blank = np.flatnonzero(after_last_word > first_word)
    stripped = _Spans(words.starts[first_word[non_blank]], words.ends[after_last_word[non_blank] - 1])
    non_blank_owners = owners[non_blank]
    non_blank_count = total(non_blank_owners)

    # Gopher's quality rules count lines as `str.splitlines` does, which gives no empty last line.
    line_count = total(owners, ~is_last | is_non_empty)
    starts_with_bullet = np.isin(characters[stripped.starts], [_HYPHEN, _BULLET])
    ends_with_ellipsis = characters[stripped.ends - 1] == _ELLIPSIS
    if len(characters) > 3:
        ends_with_ellipsis |= np.all([characters[stripped.ends - back] == _DOT for back in (1, 2, 3)], axis=0)

    # Gopher's repetition rules split at runs of newlines, which leaves an empty line only at either end.
    split_line_count = total(owners, is_non_empty | is_first | is_last)
    is_non_empty_repeat = is_repeat & is_non_empty

    # FineWeb's rules look at the lines that are not blank.
    ends_a_sentence = documents.are(_Is.SENTENCE_END)[ends[non_blank] - 1]
    is_short = lengths[non_blank] <= _SHORT_LINE_CHARACTERS
    copied_characters = total(non_blank_owners, (lengths * is_repeat)[non_blank])

    return {
        "bullet_lines": _ratio(total(non_blank_owners, starts_with_bullet), line_count),
        "ellipsis_lines": _ratio(total(non_blank_owners, ends_with_ellipsis), line_count),
        **_paragraph_measures(documents, _Spans(starts[is_non_empty], ends[is_non_empty]), stripped),
        "repeated_lines": _ratio(total(owners, is_non_empty_repeat), split_line_count),
        "repeated_line_chars": _ratio(total(owners, lengths * is_non_empty_repeat), documents.sizes),
        "punctuated_lines": _ratio(total(non_blank_owners, ends_a_sentence), non_blank_count),
        "short_lines": _ratio(total(non_blank_owners, is_short), non_blank_count),
        "copied_line_chars": _ratio(copied_characters, total(owners, lengths)),
    }


def _paragraph_measures(documents: _Documents, non_empty_lines: _Spans, stripped_lines: _Spans) -> dict[str, Floats]:
    """Return the measures of repeated paragraphs. The paragraphs of a text are `re.split(r"\\n{2,}", text.strip())`."""
    # Strip each document: find its first and last visible character, and clip its lines to those. Each search
    # starts from the document's other end, so that a blank document keeps no line.
    text_starts = documents.offsets[1:].copy()
    text_ends = documents.offsets[:-1].copy()
    stripped_owners = documents.owners(stripped_lines.starts)
    np.minimum.at(text_starts, stripped_owners, stripped_lines.starts)
    np.maximum.at(text_ends, stripped_owners, stripped_lines.ends)
    owners = documents.owners(non_empty_lines.starts)
    starts = np.maximum(non_empty_lines.starts, text_starts[owners])
    ends = np.minimum(non_empty_lines.ends, text_ends[owners])
    is_left = starts < ends
    starts, ends, owners = starts[is_left], ends[is_left], owners[is_left]

    # A line opens a paragraph if it is its document's first, or if more than one newline comes before it.
    opens_paragraph = arrays.changes(owners)
    opens_paragraph[1:] |= starts[1:] > ends[:-1] + 1
    closes_paragraph = np.roll(opens_paragraph, -1)
    starts, ends, owners = starts[opens_paragraph], ends[closes_paragraph], owners[opens_paragraph]

    is_repeat = repeats(documents.hasher.hashes(starts, ends), owners)
    return {
        "repeated_paragraphs": _ratio(documents.total(owners, is_repeat), documents.total(owners)),
        "repeated_paragraph_chars": _ratio(documents.total(owners, (ends - starts) * is_repeat), documents.sizes),
    }


def _ratio(part: Floats, total: Floats | Ints) -> Floats:
    """Divide counts, with 0 for 0 / 0."""
    return part / np.maximum(total, 1)


@cache
def _stop_word_hashes() -> Ints:
    stop_words = _Documents([STOP_WORDS])
    return stop_words.hasher.hashes(*stop_words.words)


@cache
def _property_table() -> npt.NDArray[np.uint16]:
    """Return this process's table of the `_Is` flags of each code point. `_Documents` fills it in as it goes."""
    return np.zeros(0x110000, np.uint16)


def _classify(character: str) -> int:
    """Return the `_Is` flags of one character."""
    name = unicodedata.name(character, "")
    # The categories of letters, marks (such as accents) and numbers.
    is_alphanumeric = unicodedata.category(character)[0] in "LMN" or character in _ZERO_WIDTH_JOINERS
    properties = {
        _Is.CLASSIFIED: True,
        _Is.SPACE: character.isspace(),
        _Is.ALPHANUMERIC: is_alphanumeric,
        _Is.LETTER: character.isalpha(),
        _Is.JOINER: not (is_alphanumeric or character.isspace() or character in "-—/"),
        _Is.SENTENCE_END: bool(_SENTENCE_END_NAME.match(name)),
    }
    for flag, name_starts in _SCRIPTS.items():
        properties[flag] = name.startswith(name_starts)
    return sum(flag for flag, applies in properties.items() if applies)
