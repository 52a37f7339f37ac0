"""Where a text can be cut in two without changing its ids.

Every split that is listed here starts a new word at a space that follows something else, and no
word looks further ahead than its own run of whitespace. A byte-level split also ends a word at a
lone line break. Where there is no split, as in SentencePiece, the vocabulary must have no entry
that spans the place. Added tokens are matched first, so none may span it or reach across it.
"""

import re
from dataclasses import dataclass

from pipeline.tokenizer.families import Prefix, prefix_of, split_of
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import steps

# The last byte of a character that is neither whitespace nor `▁`. Some blocks of punctuation are left out with them.
_AFTER_INK = rb"(?<=[!-~\x80-\xbf])(?<!\xc2[\x85\xa0])(?<![\xe1-\xe3][\x80\x81\x96\x9a].)"
_LETTER = rb"[A-Za-z\xc3-\xdf\xe0\xe4-\xed]"


@dataclass(frozen=True)
class Cuts:
    """A cut falls at the start of `pattern`'s group. The `dropped` bytes there are put back by the tokenizer itself."""

    pattern: re.Pattern[bytes]
    dropped: int = 0


def find_cuts(spec: Spec, special_tokens: str) -> Cuts | None:
    """None if no place is known to be safe."""
    cuts = _for_model(spec)
    if cuts is None:
        return None
    for content, token in spec.added.items():
        data = content.encode()
        if any(0 < match.start(1) - 1 < len(data) for match in cuts.pattern.finditer(b"a%sa" % data)):
            return None
        is_matched = special_tokens == "match" or not token["special"]
        if is_matched and (token["rstrip"] or token["single_word"] or (token["lstrip"] and re.match(_LETTER, data))):
            return None
        if not spec.byte_level and b" " in data:
            return None
    return cuts


def _for_model(spec: Spec) -> Cuts | None:
    normalizers, split = spec.step_types("normalizer"), list(steps(spec.stored.get("pre_tokenizer")))
    kinds = [step["type"] for step in split]
    if spec.byte_level:
        has_digits = (
            kinds == ["Digits", "ByteLevel"]
            and split[1].get("use_regex", True)
            and not split[1].get("add_prefix_space", True)
        )
        if normalizers in ([], ["NFC"]) and (has_digits or split_of(spec)):
            return Cuts(re.compile(rb"%s\n?((?<!\n) |(?<=\n)%s)" % (_AFTER_INK, _LETTER), re.DOTALL))
        return None
    # Beside an added token, a stretch of text may get a `▁` of its own.
    before, after = ({content.encode()[end] for content in spec.added} for end in (-1, 0))
    if kinds == ["BertPreTokenizer"] and normalizers in ([], ["BertNormalizer"]):
        return Cuts(_between(set(), set()))
    if spec.model_type == "BPE" and (prefix := prefix_of(spec)) and not spec.model.get("ignore_merges"):
        spanning = (
            match[0] for token in spec.model_vocab if "▁" in token[1:] for match in re.finditer("[^▁](?=▁)", token)
        )
        before |= {character.encode()[-1] for character in spanning}
        has_marks = "▁" in spec.model_vocab  # or it would be spelled in bytes, or fused into an unk
        return Cuts(_between(before, after), dropped=int(prefix is Prefix.EVERY_STRETCH)) if has_marks else None
    if (
        kinds in (["Metaspace"], ["WhitespaceSplit", "Metaspace"])
        and split[-1].get("split", True)
        and normalizers in ([], ["Precompiled"])
    ):
        beyond_ascii = set(range(0x80, 0x100))  # a precompiled map may turn those into anything
        return Cuts(_between(before | beyond_ascii, after | beyond_ascii))
    return None


def _between(not_before: set[int], not_after: set[int]) -> re.Pattern[bytes]:
    before, after = (b"".join(rb"\x%02x" % byte for byte in sorted({0, *side})) for side in (not_before, not_after))
    return re.compile(rb"%s(?<![%s])( )(?![%s])(?=%s)" % (_AFTER_INK, before, after, _LETTER), re.DOTALL)
