"""Work out where a text can be cut in two without changing its ids.

GPT-2, for example, starts a new word at the space of "one two", and no merge crosses from one word to the next. So the
ids of "one" followed by those of " two" are the ids of "one two". The router relies on that to encode a long text in
pieces, and to send only a small piece to the reference.

`find_cuts` gives the safe offsets as a regular expression over UTF-8 bytes, in two steps:

1. Choose a pattern for the tokenizer's family. Every known split starts a new word at a space that follows something
   else, and no word depends on what comes after its own run of whitespace. A SentencePiece BPE has no split, so there
   the pattern avoids the offsets that an entry of the vocabulary could span.
2. Check the added tokens. They are matched before anything else, so none may span a cut or depend on what is beyond it.

The patterns need not find every safe offset, but must never find an unsafe one. In doubt, a tokenizer gets no cuts.
"""

import re
from dataclasses import dataclass

from pipeline.tokenizer.engines.families import Prefix, prefix_of, split_of
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.spec import Spec

# Matches directly after a character that is neither whitespace nor `▁`.
_AFTER_NON_BLANK = (
    rb"(?<=[!-~\x80-\xbf])"  # visible ASCII, or the last byte of a longer character,
    rb"(?<!\xc2[\x85\xa0])"  # but not U+0085 or the no-break space,
    rb"(?<![\xe1-\xe3][\x80\x81\x96\x9a].)"  # nor any block of 64 code points that may have another space or `▁`
)
# An ASCII letter, or the first byte of a character that cannot be whitespace or `▁`.
_LETTER = rb"[A-Za-z\xc3-\xdf\xe0\xe4-\xed]"
# The cuts of a byte-level split, shown as `|`: "one| two" and "one\n|two". The pattern is the end of a word, perhaps
# one line break, and then group 1, which is the first byte after the cut.
_SPACE_WITHIN_A_LINE = rb"(?<!\n) "
_LETTER_THAT_STARTS_A_LINE = rb"(?<=\n)" + _LETTER
_BYTE_LEVEL_CUT = rb"%s\n?(%s|%s)" % (_AFTER_NON_BLANK, _SPACE_WITHIN_A_LINE, _LETTER_THAT_STARTS_A_LINE)
_NON_ASCII_BYTES = set(range(0x80, 0x100))


@dataclass(frozen=True)
class Cuts:
    """Where a tokenizer's texts may be cut: at the start of group 1 of any match of `pattern`.

    `dropped` is the number of bytes to leave out at a cut. It is 1 for a tokenizer that puts `▁` in front of every
    text, since "one two" must then be cut into "one" and "two", without the space.
    """

    pattern: re.Pattern[bytes]
    dropped: int = 0


def find_cuts(spec: Spec, special_tokens: str) -> Cuts | None:
    """Return where this tokenizer's texts may be cut, or None if no offset is known to be safe."""
    cuts = _byte_level_cuts(spec) if spec.byte_level else _cuts_at_spaces(spec)
    if cuts is None:
        return None
    if any(_may_span_a_cut(spec, content, cuts) for content in spec.added):
        return None
    if any(map(_depends_on_its_neighbours, spec.matched_tokens(special_tokens).values())):
        return None
    return cuts


def _byte_level_cuts(spec: Spec) -> Cuts | None:
    if spec.step_types("normalizer") not in ([], ["NFC"]):
        return None
    if _is_gpt2_split_after_digits(spec) or split_of(spec):
        return Cuts(re.compile(_BYTE_LEVEL_CUT, re.DOTALL))
    return None


def _is_gpt2_split_after_digits(spec: Spec) -> bool:
    """Return whether a Digits step, with any setting, is followed by GPT-2's split."""
    if spec.step_types("pre_tokenizer") != ["Digits", "ByteLevel"]:
        return False
    byte_level = spec.steps("pre_tokenizer")[-1]
    return bool(byte_level.get("use_regex", True)) and not byte_level.get("add_prefix_space", True)


def _cuts_at_spaces(spec: Spec) -> Cuts | None:
    """Return the cuts of a tokenizer that is not byte-level: BERT's, a SentencePiece BPE, or one like T5's."""
    normalizers = spec.step_types("normalizer")
    pre_tokenizers = spec.step_types("pre_tokenizer")
    if pre_tokenizers == ["BertPreTokenizer"] and normalizers in ([], ["BertNormalizer"]):
        return Cuts(_space_between_words(not_after=set(), not_before=set()))

    # The text beside an added token may get a `▁` of its own, so never cut at a space that could be next to one.
    not_after = {content.encode()[-1] for content in spec.added}
    not_before = {content.encode()[0] for content in spec.added}

    prefix = prefix_of(spec)
    if prefix and spec.model_type == "BPE" and not spec.model.get("ignore_merges"):
        if "▁" not in spec.model_vocab:  # a space would be encoded as bytes, or be fused into an unk token
            return None
        pattern = _space_between_words(not_after | _bytes_before_inner_spaces(spec), not_before)
        return Cuts(pattern, dropped=1 if prefix is Prefix.EVERY_SEGMENT else 0)

    ends_with_metaspace = pre_tokenizers in (["Metaspace"], ["WhitespaceSplit", "Metaspace"])
    splits_at_spaces = ends_with_metaspace and spec.steps("pre_tokenizer")[-1].get("split", True)
    if splits_at_spaces and normalizers in ([], ["Precompiled"]):
        # A precompiled normalizer may turn a character beyond ASCII into anything, a space included.
        return Cuts(_space_between_words(not_after | _NON_ASCII_BYTES, not_before | _NON_ASCII_BYTES))
    return None


def _bytes_before_inner_spaces(spec: Spec) -> set[int]:
    """Return the bytes that come before a `▁` inside an entry. With the entry ">▁</", no cut may follow a ">"."""
    found = set()
    for token in spec.model_vocab:
        if "▁" in token[1:]:
            for character in re.findall("[^▁](?=▁)", token):
                found.add(character.encode()[-1])
    return found


def _space_between_words(not_after: set[int], not_before: set[int]) -> re.Pattern[bytes]:
    """Return the pattern of a lone space in front of a letter, unless it is next to one of the given bytes."""
    parts = (_AFTER_NON_BLANK, _byte_class(not_after), _byte_class(not_before), _LETTER)
    return re.compile(rb"%s(?<!%s)( )(?!%s)(?=%s)" % parts, re.DOTALL)


def _byte_class(values: set[int]) -> bytes:
    # The byte 0 is always in it, because an empty class is a syntax error.
    escaped = [rb"\x%02x" % value for value in sorted({0, *values})]
    return b"[%s]" % b"".join(escaped)


def _may_span_a_cut(spec: Spec, content: str, cuts: Cuts) -> bool:
    """Return whether a cut could fall inside this added token, as it would inside "New York"."""
    token = content.encode()
    if not spec.byte_level and b" " in token:
        return True
    # Put a letter on each side, since the pattern looks at the neighbours of a cut.
    for match in cuts.pattern.finditer(b"a%sa" % token):
        offset_in_token = match.start(1) - 1
        if 0 < offset_in_token < len(token):
            return True
    return False


def _depends_on_its_neighbours(token: Json) -> bool:
    """Return whether an added token's flags make it look at, or take along, text that could be across a cut."""
    if token["rstrip"] or token["single_word"]:
        return True
    # With `lstrip` it takes the line break before it. A cut comes between the two only if it starts with a letter.
    return bool(token["lstrip"] and re.match(_LETTER, token["content"].encode()))
