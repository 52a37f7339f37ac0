"""The measures behind the quality rules of Gopher and FineWeb, for many documents at a time.

A word is a run of letters, accents and digits. Any other visible character is a word too, but a run of dots or of
hyphens is one, and a single mark between two letters or digits joins them, unless it is a dash or a slash.
An apostrophe there starts a word, as in `it` and `'s`.
"""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntFlag, auto
from functools import cache, cached_property

import numpy as np
import numpy.typing as npt

from pipeline import arrays
from pipeline.arrays import Ints, Mask
from pipeline.words.repeats import Floats, Spans, repeated_runs, repeats

# Of a longer document, the start is measured.
MOST_CHARACTERS = 1 << 20
STOP_WORDS = "the be to of and that have with"
_SHORT_LINE = 30
_OF_A_SCRIPT = 0.2
_NEWLINE, _DOT, _HYPHEN, _HASH, _ELLIPSIS, _BULLET = map(ord, "\n.-#…•")
_APOSTROPHE, _CURLY_APOSTROPHE = map(ord, "'\u2019")
_ENDS_A_SENTENCE = re.compile(
    r"(?!.*INVERTED).*(FULL STOP|QUESTION MARK|EXCLAMATION MARK|DANDA|SIGN KHAN|MARK SHAD|MYANMAR SIGN SECTION)"
)


class _Is(IntFlag):
    KNOWN = auto()
    SPACE = auto()
    ALPHANUMERIC = auto()
    LETTER = auto()
    JOINER = auto()
    FULL_STOP = auto()
    UNSPACED = auto()
    WITHOUT_STOPS = auto()
    # A syllable to a character makes words short, and these scripts of southern India make them long.
    SYLLABIC = auto()
    LONG_WORDED = auto()


_SCRIPTS = {
    _Is.UNSPACED: ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
    _Is.WITHOUT_STOPS: ("THAI", "LAO"),
    _Is.SYLLABIC: ("HANGUL", "ETHIOPIC"),
    _Is.LONG_WORDED: ("TAMIL", "MALAYALAM", "KANNADA", "TELUGU"),
}
_WORD_MEASURES = re.compile(r".*words|.*word_length|hashes|ellipses|newlines|.*grams?")


def _flags_of(character: str) -> int:
    name = unicodedata.name(character, "")
    is_part = unicodedata.category(character)[0] in "LMN" or character in "\u200c\u200d"
    holds = {
        _Is.SPACE: character.isspace(),
        _Is.ALPHANUMERIC: is_part,
        _Is.LETTER: character.isalpha(),
        _Is.JOINER: not (is_part or character.isspace() or character in "-—/"),
        _Is.FULL_STOP: bool(_ENDS_A_SENTENCE.match(name)),
        **{flag: name.startswith(scripts) for flag, scripts in _SCRIPTS.items()},
    }
    return _Is.KNOWN | sum(flag for flag, is_so in holds.items() if is_so)


@cache
def _table() -> npt.NDArray[np.uint16]:
    return np.zeros(0x110000, np.uint16)


class _Documents:
    """The characters of all, each document followed by a line end."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.count = len(texts)
        self.sizes = np.array(list(map(len, texts)), np.int64)
        self.offsets = arrays.offsets_of(self.sizes + 1)
        self.points = np.frombuffer("\n".join([*texts, ""]).encode("utf-32-le"), "<u4")
        table = _table()
        for point in set(self.points[table.take(self.points) == 0].tolist()):
            table[point] = _flags_of(chr(point))
        self._flags = table.take(self.points)
        self.spans = Spans(self.points)

    def are(self, flag: _Is) -> Mask:
        return (self._flags & np.uint16(flag)).astype(bool)

    def owners(self, places: Ints) -> Ints:
        """The places are sorted."""
        return np.repeat(np.arange(self.count), np.diff(np.searchsorted(places, self.offsets)))

    def total(self, owners: Ints, weights: Ints | Mask | None = None) -> Floats:
        return np.bincount(owners, weights, self.count).astype(np.float64)

    def count_of(self, is_so: Mask) -> Floats:
        return np.diff(np.searchsorted(np.flatnonzero(is_so), self.offsets)).astype(np.float64)

    def are_mostly(self, flag: _Is) -> Mask:
        return self.count_of(self.are(flag)) > _OF_A_SCRIPT * self.sizes

    @cached_property
    def words(self) -> tuple[Ints, Ints]:
        """Where each starts and ends."""
        points = self.points
        inside = self.are(_Is.ALPHANUMERIC)
        inside[1:-1] |= self.are(_Is.JOINER)[1:-1] & inside[:-2] & inside[2:]
        goes_on = np.zeros(len(points) + 1, bool)
        is_run = (points[1:] == points[:-1]) & ((points[1:] == _DOT) | (points[1:] == _HYPHEN))
        is_apostrophe = (points[1:] == _APOSTROPHE) | (points[1:] == _CURLY_APOSTROPHE)
        goes_on[1:-1] = inside[1:] & inside[:-1] & ~is_apostrophe | is_run
        ink = ~self.are(_Is.SPACE)
        return np.flatnonzero(ink & ~goes_on[:-1]), np.flatnonzero(ink & ~goes_on[1:]) + 1


def measure(texts: Sequence[str]) -> dict[str, Floats]:
    """Each measure for each text. It is NaN where it says nothing of text in that script."""
    documents = _Documents([text[:MOST_CHARACTERS].replace("\r\n", "\n") for text in texts])
    measures = _of_words(documents) | _of_lines(documents)
    measures["words"] *= np.maximum(1, [len(text) / MOST_CHARACTERS for text in texts])
    is_unspaced = documents.are_mostly(_Is.UNSPACED)
    measures["word_length"][documents.are_mostly(_Is.SYLLABIC) | documents.are_mostly(_Is.LONG_WORDED)] = np.nan
    measures["punctuated_lines"][documents.are_mostly(_Is.WITHOUT_STOPS)] = np.nan
    for name in filter(_WORD_MEASURES.fullmatch, measures):
        measures[name][is_unspaced] = np.nan
    return measures


def _share(part: Floats, whole: Floats | Ints) -> Floats:
    return part / np.maximum(whole, 1)


def _of_words(documents: _Documents) -> dict[str, Floats]:
    starts, ends = documents.words
    points = documents.points
    lengths = ends - starts
    owners = documents.owners(starts)
    count = documents.total(owners)
    is_real = documents.are(_Is.ALPHANUMERIC)[ends - 1]
    real = documents.total(owners, is_real)
    has_letter = np.logical_or.reduceat(documents.are(_Is.LETTER), starts) if len(starts) else is_real
    dots = documents.total(owners, (points[starts] == _DOT) * (lengths // 3))
    hashes = documents.spans.hashes(starts, ends)
    tops, repeated = repeated_runs(hashes, lengths, owners, documents.count)
    return {
        "words": real,
        "word_length": _share(documents.total(owners, lengths * is_real), real),
        "hashes": _share(documents.count_of(points == _HASH), count),
        "ellipses": _share(dots + documents.count_of(points == _ELLIPSIS), count),
        "alphabetic_words": _share(documents.total(owners, has_letter), count),
        "stop_words": np.sum([documents.total(owners[hashes == word]) > 0 for word in _stop_words()], 0, np.float64),
        "newlines": _share(documents.count_of(points == _NEWLINE) - 1, count),
        **{f"top_{size}gram": _share(top, documents.sizes) for size, top in tops.items()},
        **{f"repeated_{size}grams": _share(total, documents.sizes) for size, total in repeated.items()},
    }


@cache
def _stop_words() -> Ints:
    words = _Documents([STOP_WORDS])
    return words.spans.hashes(*words.words)


def _of_lines(documents: _Documents) -> dict[str, Floats]:
    points = documents.points
    total = documents.total
    ends = np.flatnonzero(points == _NEWLINE)
    starts = np.append(0, ends[:-1] + 1)
    lengths = ends - starts
    owners = documents.owners(starts)
    is_first = arrays.changes(owners)
    is_last = np.append(is_first[1:], True)
    word_starts, word_ends = documents.words
    first_word, past_words = np.searchsorted(word_starts, [starts, ends])
    inked = np.flatnonzero(past_words > first_word)
    ink_starts = word_starts[first_word[inked]]
    ink_ends = word_ends[past_words[inked] - 1]
    own = owners[inked]
    has_dots = np.all([points[ink_ends - back] == _DOT for back in (1, 2, 3)], axis=0) if len(points) > 3 else False
    lines = total(owners, ~is_last | (lengths > 0))
    is_repeat = repeats(documents.spans.hashes(starts, ends), owners)
    is_item = (lengths > 0) | is_first | is_last
    is_counted = is_repeat & (lengths > 0)
    without_newlines = total(owners, lengths)
    return {
        "bullet_lines": _share(total(own, np.isin(points[ink_starts], [_HYPHEN, _BULLET])), lines),
        "ellipsis_lines": _share(total(own, (points[ink_ends - 1] == _ELLIPSIS) | has_dots), lines),
        **_of_paragraphs(documents, starts[lengths > 0], ends[lengths > 0], ink_starts, ink_ends),
        "repeated_lines": _share(total(owners, is_counted), total(owners, is_item)),
        "repeated_line_chars": _share(total(owners, lengths * is_counted), documents.sizes),
        "punctuated_lines": _share(total(own, documents.are(_Is.FULL_STOP)[ends[inked] - 1]), total(own)),
        "short_lines": _share(total(own, lengths[inked] <= _SHORT_LINE), total(own)),
        "copied_line_chars": _share(total(own, (lengths * is_repeat)[inked]), without_newlines),
    }


def _of_paragraphs(documents: _Documents, starts: Ints, ends: Ints, inks: Ints, ink_ends: Ints) -> dict[str, Floats]:
    """From the lines that are not empty, and where the ink of those that are not blank starts and ends."""
    firsts = documents.offsets[1:].copy()
    lasts = documents.offsets[:-1].copy()
    np.minimum.at(firsts, documents.owners(inks), inks)
    np.maximum.at(lasts, documents.owners(inks), ink_ends)
    owners = documents.owners(starts)
    starts = np.maximum(starts, firsts[owners])
    ends = np.minimum(ends, lasts[owners])
    starts, ends, owners = (values[starts < ends] for values in (starts, ends, owners))
    opens = arrays.changes(owners)
    opens[1:] |= starts[1:] > ends[:-1] + 1
    starts, ends, owners = starts[opens], ends[np.roll(opens, -1)], owners[opens]
    is_repeat = repeats(documents.spans.hashes(starts, ends), owners)
    return {
        "repeated_paragraphs": _share(documents.total(owners, is_repeat), documents.total(owners)),
        "repeated_paragraph_chars": _share(documents.total(owners, (ends - starts) * is_repeat), documents.sizes),
    }
