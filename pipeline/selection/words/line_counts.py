"""Count the lines and paragraphs of texts, for the quality rules.

An empty line has no character, and a blank one has only whitespace. The rules differ in which of those they count, and
each count follows its rule's reference implementation in datatrove.
"""

from typing import Any

import numpy as np

from pipeline.selection.words.compiled import Hashes, Int64s, Records, Uint16s, Uint32s, helper, kernel
from pipeline.selection.words.hashing import BASE, extend, first_occurrences, hash_characters, scramble
from pipeline.selection.words.properties import SENTENCE_END, SPACE

_SHORT_LINE_CHARACTERS = 30
_NEWLINE, _DOT, _HYPHEN, _ELLIPSIS, _BULLET = map(ord, "\n.-…•")
_COUNTS = np.dtype(
    [
        ("newlines", np.int64),
        # Gopher's quality rules count lines as `str.splitlines` does, which gives no empty last line.
        ("lines", np.int64),
        ("with_bullet", np.int64),
        ("with_ellipsis", np.int64),
        # Its repetition rules split at runs of newlines, which leaves an empty line only at either end.
        ("split_lines", np.int64),
        ("repeated", np.int64),
        ("repeated_characters", np.int64),
        # Their paragraphs are `re.split(r"\n{2,}", text.strip())`.
        ("paragraphs", np.int64),
        ("repeated_paragraphs", np.int64),
        ("repeated_paragraph_characters", np.int64),
        # FineWeb's rules look at the lines that are not blank.
        ("non_blank", np.int64),
        ("punctuated", np.int64),
        ("short", np.int64),
        ("copied_characters", np.int64),
    ]
)


@kernel
def count_lines(characters: Uint32s, offsets: Int64s, properties: Uint16s) -> Records:
    """Return the counts of each document."""
    all_counts = np.zeros(len(offsets) - 1, _COUNTS)
    for document, counts in enumerate(all_counts):
        text = characters[offsets[document] : offsets[document + 1]]
        starts, hashes = _split_lines(text)
        counts["newlines"] = len(hashes) - 1
        for number, first_equal in enumerate(first_occurrences(hashes)):
            line = text[starts[number] : starts[number + 1] - 1]
            is_last = number == len(hashes) - 1
            counts["lines"] += len(line) > 0 or not is_last
            counts["split_lines"] += len(line) > 0 or number == 0 or is_last
            if len(line):
                _count_line(line, first_equal < number, properties, counts)
        _count_paragraphs(text, starts, hashes, properties, counts)
    return all_counts


@helper
def _split_lines(text: Uint32s) -> tuple[Int64s, Hashes]:
    """Return where each line starts, and then where a further one would. Return the hash of each line too."""
    starts = np.empty(len(text) + 2, np.int64)
    hashes = np.empty(len(text) + 1, np.uint64)
    starts[0] = 0
    count = 0
    hash = BASE
    for index in range(len(text) + 1):
        if index < len(text) and text[index] != _NEWLINE:
            hash = extend(hash, text[index])
        else:
            hashes[count] = scramble(hash)
            hash = BASE
            count += 1
            starts[count] = index + 1
    return starts[: count + 1], hashes[:count]


@helper
def _count_line(line: Uint32s, is_repeat: bool, properties: Uint16s, counts: Any) -> None:
    """Add a line that is not empty to the counts."""
    counts["repeated"] += is_repeat
    counts["repeated_characters"] += is_repeat * len(line)
    start, end = _without_whitespace(line, properties)
    if start == end:
        return
    ends_with_dots = end >= 3 and line[end - 3] == line[end - 2] == line[end - 1] == _DOT
    counts["with_bullet"] += line[start] in (_HYPHEN, _BULLET)
    counts["with_ellipsis"] += ends_with_dots or line[end - 1] == _ELLIPSIS
    counts["non_blank"] += 1
    counts["punctuated"] += properties[line[-1]] & SENTENCE_END != 0
    counts["short"] += len(line) <= _SHORT_LINE_CHARACTERS
    counts["copied_characters"] += is_repeat * len(line)


@helper
def _count_paragraphs(text: Uint32s, starts: Int64s, line_hashes: Hashes, properties: Uint16s, counts: Any) -> None:
    """Add a text's paragraphs to the counts. The hash of a paragraph is made of those of its lines."""
    text_start, text_end = _without_whitespace(text, properties)
    hashes = np.empty(len(line_hashes), np.uint64)
    lengths = np.empty(len(line_hashes), np.int64)
    count = 0
    is_in_paragraph = False
    for number, hash in enumerate(line_hashes):
        start = max(starts[number], text_start)
        end = min(starts[number + 1] - 1, text_end)
        if start >= end:
            is_in_paragraph = False
            continue
        if end - start < starts[number + 1] - 1 - starts[number]:  # Stripping the text has shortened the line.
            hash = hash_characters(text[start:end])
        if is_in_paragraph:
            hashes[count - 1] = extend(hashes[count - 1], hash)
            lengths[count - 1] += 1 + end - start
        else:
            hashes[count] = extend(BASE, hash)
            lengths[count] = end - start
            count += 1
            is_in_paragraph = True

    counts["paragraphs"] = count
    for number, first_equal in enumerate(first_occurrences(hashes[:count])):
        if first_equal < number:
            counts["repeated_paragraphs"] += 1
            counts["repeated_paragraph_characters"] += lengths[number]


@helper
def _without_whitespace(text: Uint32s, properties: Uint16s) -> tuple[int, int]:
    """Return where a text starts and ends once it is stripped."""
    start = 0
    end = len(text)
    while start < end and properties[text[start]] & SPACE:
        start += 1
    while start < end and properties[text[end - 1]] & SPACE:
        end -= 1
    return start, end
