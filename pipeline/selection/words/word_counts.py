"""Split texts into words as the quality rules see them, and count those words.

The rules were defined with a linguistic word tokenizer, which is slow. These simple rules come close to one:

- A word is a run of letters, accents and digits.
- A single mark between two of those joins them, as in "3.14", unless it is a hyphen, a dash or a slash.
- An apostrophe there starts a new word, so "it's" is "it" and "'s".
- Any other visible character is a word by itself, except that a run of dots, or of hyphens, is one word.

So "It's 3.14, well-known..." has the words  It  's  3.14  ,  well  -  known  ...
"""

import numpy as np

from pipeline.selection.words.compiled import Hashes, Int64s, Records, Uint16s, Uint32s, helper, kernel
from pipeline.selection.words.hashing import BASE, extend, scramble
from pipeline.selection.words.properties import ALPHANUMERIC, JOINER, LETTER, SPACE

_DOT, _HYPHEN, _HASH, _ELLIPSIS = map(ord, ".-#…")
_APOSTROPHE, _CURLY_APOSTROPHE = map(ord, "'\u2019")
_COUNTS = np.dtype(
    [
        # The words that are not marks, and their characters.
        ("alphanumeric", np.int64),
        ("alphanumeric_characters", np.int64),
        ("with_letter", np.int64),
        ("hash_signs", np.int64),
        # Every three dots in a row are an ellipsis, as is the single character.
        ("ellipses", np.int64),
    ]
)


@kernel
def split_words(characters: Uint32s, offsets: Int64s, properties: Uint16s) -> tuple[Hashes, Int64s, Int64s, Records]:
    """Return the hash and the length of each word, each document's offset in those, and each document's counts."""
    hashes = np.empty(len(characters), np.uint64)
    lengths = np.empty(len(characters), np.int64)
    word_offsets = np.zeros(len(offsets), np.int64)
    all_counts = np.zeros(len(offsets) - 1, _COUNTS)
    word = 0
    for document, counts in enumerate(all_counts):
        text = characters[offsets[document] : offsets[document + 1]]
        end = 0
        while end < len(text):
            start = end
            first = text[start]
            end += 1
            if properties[first] & SPACE:
                continue

            hash = extend(BASE, first)
            found = properties[first]  # The properties that any character of the word has.
            if found & ALPHANUMERIC or (_is_apostrophe(first) and _is_inside(text, start, properties)):
                while end < len(text):
                    character = text[end]
                    if not properties[character] & ALPHANUMERIC:
                        if not properties[character] & JOINER or _is_apostrophe(character):
                            break
                        if not _is_inside(text, end, properties):
                            break
                    hash = extend(hash, character)
                    found |= properties[character]
                    end += 1
                counts["alphanumeric"] += 1
                counts["alphanumeric_characters"] += end - start
                counts["with_letter"] += found & LETTER != 0
            elif first in (_DOT, _HYPHEN):
                while end < len(text) and text[end] == first:
                    hash = extend(hash, first)
                    end += 1
                if first == _DOT:
                    counts["ellipses"] += (end - start) // 3
            hashes[word] = scramble(hash)
            lengths[word] = end - start
            word += 1

        word_offsets[document + 1] = word
        counts["hash_signs"] = _count(text, _HASH)
        counts["ellipses"] += _count(text, _ELLIPSIS)
    return hashes[:word], lengths[:word], word_offsets, all_counts


@helper
def _is_apostrophe(character: int) -> bool:
    return character in (_APOSTROPHE, _CURLY_APOSTROPHE)


@helper
def _is_inside(text: Uint32s, index: int, properties: Uint16s) -> bool:
    """Return whether a character stands between two letters or digits."""
    if index == 0 or index == len(text) - 1:
        return False
    return bool(properties[text[index - 1]] & properties[text[index + 1]] & ALPHANUMERIC)


@helper
def _count(text: Uint32s, wanted: int) -> int:
    count = 0
    for index in range(len(text)):
        count += text[index] == wanted
    return count


@kernel
def count_present(hashes: Hashes, offsets: Int64s, wanted: Hashes) -> Int64s:
    """Count, for each document, how many of the wanted words it has."""
    counts = np.zeros(len(offsets) - 1, np.int64)
    for document in range(len(counts)):
        for word in wanted:
            for hash in hashes[offsets[document] : offsets[document + 1]]:
                if hash == word:
                    counts[document] += 1
                    break
    return counts
