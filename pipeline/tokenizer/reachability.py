"""Find the entries of a vocabulary that no text can give, and say why.

A model never sees such an entry in training, so its embedding stays random. The usual cause is a botched extension of a
BPE model: entries were appended without merges, or with merges that never get their turn. With the merges "a b" and
then "b c" and "a bc", the text "abc" becomes "ab" and "c", so the entry "abc" is out of reach.

1. Encode the texts of all entries, a few hundred to a call. Every id that comes out is reachable. This is quick, and
   leaves only a few percent of a sound vocabulary in doubt.
2. Encode the text of each of those alone, and then between some neighbours, because they decide where a text is cut.
3. For an entry that has still not appeared, apply the merges to its own letters. If they do not build it, the model is
   the cause. If they do, the cause is a step before the model, such as a pre-tokenizer that cuts its text in two.

An entry may hold only a part of a character, and then has no text to encode. It is reachable if the merges build it.
"""

import math
import re
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from pipeline.tokenizer.byte_alphabet import BYTE_ALPHABET, to_alphabet
from pipeline.tokenizer.library import try_encode
from pipeline.tokenizer.roles import model_unk
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_names import is_reserved
from pipeline.tokenizer.token_text import TokenText

_ENTRIES_PER_CALL = 256
# The neighbours between which an entry's text is tried. Some whitespace needs a word after it, "'t" needs a letter
# before it, and BERT's "##ing" needs the start of a word that no longer entry continues.
_CONTEXTS = ("{}", "a{}", "{}b", "a{}b", "a{} b", "{}\tb", "{}1", ".{}", "\n{}", "0{}", "ж{}")
# What BPE starts from: a character or, in a model that falls back on bytes, the entry of a byte.
_BYTE_ENTRY = "<0x[0-9A-F]{2}>"
_SYMBOL = re.compile(f"{_BYTE_ENTRY}|.", re.DOTALL)
_BYTE_LETTERS = frozenset(BYTE_ALPHABET.values())
# RoBERTa and its relatives keep GPT-2's marker as a plain entry, and round their size up with made-up words.
_LEFTOVER_OF_FAIRSEQ = re.compile(r"<\|endoftext\|>|madeupword\d+")


class Cause(Enum):
    """Why no text gives an entry."""

    NO_MERGE = auto()  # no merge of the BPE model makes it
    MERGE_PREEMPTED = auto()  # a merge makes it, but earlier merges always take its letters first
    TEXT_TAKEN = auto()  # its text is changed, cut apart or matched by another token before it can become this entry


class Unreachable(NamedTuple):
    """An entry that no text gives."""

    id: int
    token: str
    cause: Cause


def unreachable_entries(spec: Spec) -> list[Unreachable]:
    """Return the entries that no text gives, in order of id. The tokenizer must be able to encode."""
    token_text = TokenText.of_spec(spec)
    merges = _MergeRules(spec) if spec.model_type == "BPE" and not spec.has_subword_affixes else None
    unreachable = []
    for token in _entries_in_doubt(spec, token_text):
        token_id = spec.vocab[token]
        text = _text_of(token, spec, token_text)
        if text is not None and _some_context_gives(spec, text, token_id):
            continue
        cause = merges.fault(token) if merges and token not in spec.added else None
        if cause:
            unreachable.append(Unreachable(token_id, token, cause))
        elif text is not None:  # A part of a character has no text to try, so only the merges can rule it out.
            unreachable.append(Unreachable(token_id, token, Cause.TEXT_TAKEN))
    return sorted(unreachable, key=lambda entry: entry.id)


def _entries_in_doubt(spec: Spec, token_text: TokenText) -> list[str]:
    """Encode all entries, one on each line, and return those that did not come out although they are meant to."""
    line_end = to_alphabet(b"\n") if spec.byte_level else "\n"
    entries = list(spec.model_vocab)
    seen_ids: set[int] = set()
    for start in range(0, len(entries), _ENTRIES_PER_CALL):
        lines = token_text.bytes_of(line_end.join(entries[start : start + _ENTRIES_PER_CALL]))
        seen_ids.update(try_encode(spec.compiled, lines.decode("utf-8", "ignore")))
    unseen = [token for token, token_id in spec.vocab.items() if token_id not in seen_ids]
    return [token for token in unseen if _is_meant_for_text(token, spec)]


def _is_meant_for_text(token: str, spec: Spec) -> bool:
    if token in spec.special_texts or token == model_unk(spec.stored):
        return False
    if token in spec.added:
        return True
    # A model has entries for single characters and bytes to be complete, whether or not they are ever used.
    letters = _without_affixes(token, spec)
    is_in_alphabet = letters in _BYTE_LETTERS if spec.byte_level else _SYMBOL.fullmatch(letters)
    return not (is_in_alphabet or is_reserved(token) or _LEFTOVER_OF_FAIRSEQ.fullmatch(token))


def _without_affixes(token: str, spec: Spec) -> str:
    """Remove the marks of an entry's place in a word, as in BERT's "##ing" or CLIP's "ing</w>"."""
    token = token.removeprefix(spec.model.get("continuing_subword_prefix") or "")
    return token.removesuffix(spec.model.get("end_of_word_suffix") or "")


def _text_of(token: str, spec: Spec, token_text: TokenText) -> str | None:
    """Return the text that should give an entry, or None if the entry holds only a part of a character."""
    if token in spec.added:
        return token_text.of(token)
    if spec.model.get("byte_fallback") and re.search(_BYTE_ENTRY, token):
        return None
    try:
        return token_text.bytes_of(_without_affixes(token, spec)).decode()
    except UnicodeDecodeError:
        return None


def _some_context_gives(spec: Spec, text: str, token_id: int) -> bool:
    trials = [context.format(text) for context in _CONTEXTS]
    trials.append(text.removeprefix(" "))  # for the tokenizers that put a space in front themselves
    return any(token_id in try_encode(spec.compiled, trial) for trial in trials)


class _MergeRules:
    """The merges of a BPE model, to apply to single entries.

    The library could do that only with a second copy of the model, which would take seconds to compile.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        # Entries share most of their pairs, so each pair is looked up only once.
        self._rank = cache(self._look_up_rank)

    def _look_up_rank(self, left: str, right: str) -> float:
        rank = self._spec.merges.rank_of(left, right)
        return math.inf if rank is None else rank

    def fault(self, token: str) -> Cause | None:
        """Return why the merges do not build an entry from its own letters, or None if they do."""
        symbols = _SYMBOL.findall(token) if self._spec.model.get("byte_fallback") else list(token)
        if len(symbols) == 1:  # a character that was not written in the byte alphabet, such as "α"
            return Cause.NO_MERGE
        while len(symbols) > 1:
            ranks = list(map(self._rank, symbols, symbols[1:]))
            lowest = min(ranks)
            if lowest == math.inf:
                return Cause.MERGE_PREEMPTED if self._has_merge(token) else Cause.NO_MERGE
            first = ranks.index(lowest)
            symbols[first : first + 2] = [symbols[first] + symbols[first + 1]]
        return None

    def _has_merge(self, token: str) -> bool:
        return any(self._rank(token[:cut], token[cut:]) < math.inf for cut in range(1, len(token)))
