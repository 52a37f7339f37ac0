"""Turn the items of test sets into the two tables that documents are searched for.

- Every long string gives *phrases* (`words/phrases.py`). A document that has one quotes the item.
- A short question gives a row of `words/questions.py`, with the strings that count together with it.

An item that gives neither cannot be checked. The words of a URL or an e-mail address weigh nothing in either table,
since a page that links to an item's source does not quote the item.

The documents exist only as token ids. So the strings are tokenized with the corpus's tokenizer too, and whatever that
changes or loses is then the same on both sides. Most tokenizers lose nothing, and then that step is skipped.
"""

import re
import unicodedata
from functools import lru_cache

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.read.items import Item
from pipeline.selection.sources import MixInput
from pipeline.selection.words.fold import WORD
from pipeline.selection.words.of_rows import decoder_of
from pipeline.selection.words.phrases import MIN_WORDS, Phrases, phrases_of, weights_of
from pipeline.selection.words.questions import QUESTION_WORDS, QuestionCollector, ShortItem
from pipeline.selection.words.runs import Words
from pipeline.selection.words.texts import Texts
from pipeline.tokenizer.engines.reference import TokenizersEngine
from pipeline.tokenizer.token_text import TokenText

# An address runs to the next space, or to the next character of Chinese or Japanese, which put no space after it.
_ADDRESS = re.compile(
    r"""
    (?<![A-Za-z0-9_.+-])
    (
        (?: [A-Za-z]++:// | www\. | (?:[a-z0-9-]++\.)++ [a-z]{2,}+ / ) [^\s"<>\u3000-\u9fff\uff00-\uffef]*+
        | [A-Za-z0-9_.+-]++ @ [A-Za-z0-9-]++ (?:\.[A-Za-z0-9-]++)++
    )
    """,
    re.VERBOSE,
)
# The keys under which test sets have their questions. A string that ends with a question mark is one too.
_QUESTION_KEY = re.compile(r"q|(.*[_ ])?(question|query|prompt|problem|input|instruction)s?(_text)?|stem|goal")
# The keys of strings that describe an item, and are no part of what it says.
_LABEL_KEY = re.compile(r"(.*[_ ])?(id|idx|type|category|subject|topic|task|split|level|language|role|from)")
# Some test sets join the answers that they accept into one string.
_BETWEEN_ANSWERS = re.compile(r";\s|\n|\|")
# A string with more characters than this is not short in any script.
_MAX_SHORT_CHARACTERS = 200


class ItemCollector:
    """Collects the phrases and the short questions of items, each labelled with its item's number."""

    def __init__(self, source: MixInput, phrase_words: int) -> None:
        self._snapshot = source.snapshot
        self._phrase_words = phrase_words
        spec = source.snapshot.spec()
        token_text = TokenText(spec)
        # `added_prefix` is None for a tokenizer that loses letter case or line ends.
        is_lossless = token_text.loses_only_whitespace() and token_text.added_prefix() is not None
        self._engine = None if is_lossless else TokenizersEngine.of_spec(spec, "text")
        self._applies_nfc = "NFC" in spec.step_types("normalizer")
        self._unk_id = token_text.unk_id()
        self._other_sizes: set[int] = set()
        self._hashes: list[Ints] = [np.zeros(0, np.uint64)]
        self._labels: list[Ints] = [np.zeros(0, np.int32)]
        self._openings: list[Ints] = [np.zeros(0, np.uint64)]
        self._questions = QuestionCollector(phrase_words)

    def add(self, items: list[Item], first_label: int) -> Mask:
        """Add some items, which are numbered from `first_label`. Say which of them cannot be checked."""
        strings = [text for item in items for text in item.strings]
        labels = first_label + np.repeat(np.arange(len(items)), [len(item.strings) for item in items])
        is_unchecked = np.ones(len(items), bool)
        is_unchecked[self._add_phrases(strings, labels) - first_label] = False
        is_unchecked[self._add_questions(items, first_label) - first_label] = False
        if self._unk_id is not None:
            for text, label in zip(strings, labels.tolist(), strict=True):
                if not text.isascii():
                    self._add_with_unknown_words(text, label)
        return is_unchecked

    def phrases(self) -> Phrases:
        columns = []
        for batches in (self._hashes, self._labels, self._openings):
            columns.append(np.concatenate(batches))
            batches.clear()  # Free their memory before the sort.
        return Phrases.sorted(self._phrase_words, sorted(self._other_sizes), *columns)

    def question_columns(self) -> dict[str, Ints]:
        return self._questions.finish()

    def _add_phrases(self, strings: list[str], labels: Ints) -> Ints:
        """Add the phrases of some strings, and return the label of each phrase."""
        if not strings:
            return np.zeros(0, np.int32)
        found = phrases_of(*self._weighed_words(strings), self._phrase_words)
        self._hashes.append(found.hashes)
        self._labels.append(labels[found.owners].astype(np.int32))
        self._openings.append(found.openings)
        self._other_sizes |= found.other_sizes
        return self._labels[-1]

    def _add_questions(self, items: list[Item], first_label: int) -> Ints:
        """Add the items that have a short question, and return the labels of those that a document could quote."""
        strings: list[str] = []
        short_items = []
        for label, item in enumerate(items, first_label):
            questions, answers = _short_questions_and_answers(item)
            if questions:
                start = len(strings)
                strings += questions + answers
                short_items.append(ShortItem(label, range(start, start + len(questions)), range(start, len(strings))))
        labels = self._questions.add(*self._weighed_words(strings), short_items) if short_items else []
        return np.array(labels, np.int64)

    def _add_with_unknown_words(self, text: str, label: int) -> None:
        """Add more phrases for a string in which the tokenizer turns words into the unknown token.

        Such a word vanishes, so a quotation of 13 words may have only 12 in its ids. To find it, each run of 13 words
        is added as a string of its own. A word may be unknown in only one letter case, as with "É" in a vocabulary that
        has "é". A document may quote the string in any case, so all usual ones are tried.
        """
        text = " ".join(_cut_at_addresses(text)[::2])  # A run that starts inside an address would not show that.
        variants = list({text, text.lower(), text.upper(), text.title()})
        ids = self._encode(variants)
        for index, variant in enumerate(variants):
            if self._unk_id not in ids[index]:
                continue
            words = list(WORD.finditer(variant))
            last_words = words[self._phrase_words - 1 :]
            runs = [variant[first.start() : last.end()] for first, last in zip(words, last_words, strict=False)]
            runs = runs or [variant]
            self._add_phrases(runs, np.full(len(runs), label))

    def _weighed_words(self, strings: list[str]) -> tuple[Words, Ints]:
        """Return the words of some strings, and the weight of each word.

        The strings are split in pieces that are cut at the addresses, which shows the words that belong to one.
        """
        pieces_of_strings = list(map(_cut_at_addresses, strings))
        pieces = [piece for pieces in pieces_of_strings for piece in pieces]
        of_pieces = Words.of(self._as_in_documents(pieces))
        piece_counts = np.array(list(map(len, pieces_of_strings)))
        words = of_pieces.joined(arrays.offsets_of(piece_counts))
        weights = weights_of(words)
        is_address = arrays.ranks(piece_counts) % 2 == 1
        weights[np.repeat(is_address, of_pieces.hashes.lengths)] = 0
        return words, weights

    def _as_in_documents(self, strings: list[str]) -> Texts:
        """Return what the ids of these strings would decode to."""
        if self._engine:
            return decoder_of(self._snapshot).decode(self._encode(strings))
        if self._applies_nfc:
            strings = [unicodedata.normalize("NFC", text) for text in strings]
        return Texts.of_strings(strings)

    def _encode(self, texts: list[str]) -> Ragged:
        assert self._engine is not None
        return self._engine.encode(arrays.strings(texts))


def _cut_at_addresses(text: str) -> list[str]:
    """Return the pieces of a text. Every second one is an address: "see a.org/x !" gives "see ", "a.org/x" and " !"."""
    may_have_address = "/" in text or "@" in text or "www." in text
    return _ADDRESS.split(text) if may_have_address else [text]


def _short_questions_and_answers(item: Item) -> tuple[list[str], list[str]]:
    """Return the strings of an item that may be short questions, and those that would count together with one."""
    keyed = [(key, text) for key, text in zip(item.keys, item.strings, strict=True) if not _is_label_key(key)]
    questions = [text for key, text in keyed if _is_question_key(key) or text.rstrip().endswith(("?", "？"))]
    if not questions:
        # Any sentence may be the question. But after a long first one, the short ones are only its options.
        sentences = [text for _, text in keyed if _has_words(text, QUESTION_WORDS)]
        questions = [] if sentences and _has_words(sentences[0], MIN_WORDS) else sentences
    questions = [text for text in questions if len(text) <= _MAX_SHORT_CHARACTERS and not _is_long_prose(text)]
    if not questions:
        return [], []
    answers = [answer.strip() for _, text in keyed for answer in _BETWEEN_ANSWERS.split(text)]
    # A single letter is the name of an option, and nearly every page has one.
    answers = [answer for answer in answers if not re.fullmatch(r"\W*[A-Za-z]?\W*", answer)]
    return questions, [answer for answer in answers if len(answer) <= _MAX_SHORT_CHARACTERS]


@lru_cache(maxsize=256)
def _is_question_key(key: str) -> bool:
    return bool(_QUESTION_KEY.fullmatch(key))


@lru_cache(maxsize=256)
def _is_label_key(key: str) -> bool:
    return bool(_LABEL_KEY.fullmatch(key))


def _has_words(text: str, count: int) -> bool:
    """Return whether a text has at least about this many words, without its addresses."""
    start = " ".join(_cut_at_addresses(text[: 2 * _MAX_SHORT_CHARACTERS])[::2])
    # In a script without spaces, `WORD` finds single characters. Three of those count as one word.
    return len(start.split()) >= count or (not start.isascii() and len(WORD.findall(start)) >= 3 * count)


def _is_long_prose(text: str) -> bool:
    """Return whether a text surely gives a phrase. This quick test spares most items a second tokenizing."""
    return text.isascii() and len(set(filter(str.isalpha, text.lower().split()))) >= MIN_WORDS
