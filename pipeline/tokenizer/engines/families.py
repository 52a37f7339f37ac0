"""Recognize the families of tokenizers that a fast engine may take.

A family is a way of preparing text for the model. This module knows three kinds:

- A byte-level BPE splits text into words with regular expressions. `split_of` names the split, such as "GPT-2".
- A SentencePiece BPE turns spaces into `▁` and does not split. `prefix_of` says where it puts an extra `▁` in front.
- A WordPiece model with BERT's normalizer is recognized by `has_bert_normalizer`.

This is an allowlist. A family is here only because the tests compare its fast engine with the reference on every code
point. Anything else goes to the reference, even if gigatoken would load it.
"""

from enum import Enum

from pipeline.tokenizer.files import Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# The parts that the split patterns below have in common.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LOWER_WORD = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+"
_UPPER_WORD = f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*"
# The patterns of each family's Split steps, in order. They are compared as strings with those of tokenizer.json.
SPLITS = {
    "cl100k": [rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n]*|{_SPACES}"],
    "Qwen 2": [rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}|{_PUNCTUATION}[\r\n]*|{_SPACES}"],
    "Qwen 3.5": [
        rf"{_CONTRACTION}|{_WORD_PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
    ],
    "o200k": [
        rf"{_LOWER_WORD}{_CONTRACTION}?|{_UPPER_WORD}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n/]*|{_SPACES}"
    ],
    "Tekken": [rf"{_LOWER_WORD}|{_UPPER_WORD}|\p{{N}}|{_PUNCTUATION}[\r\n/]*|{_SPACES}"],
    "DeepSeek V3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
# The name of the split that makes each digit a word, and then applies GPT-2's pattern.
STARCODER = "StarCoder"
# The bytes that a byte-level vocabulary may lack: those of control characters and of unused Unicode planes. Text with
# such a byte needs fallback, which is affordable only because it is rare.
_RARE_BYTES = {*range(0x09), *range(0x0E, 0x20), 0x7F, *range(0xF1, 0xF5)}
# Steps as tokenizer.json writes them.
_ISOLATE_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND_SPACE_MARK = {"type": "Prepend", "prepend": "▁"}


class Prefix(Enum):
    """Where a SentencePiece tokenizer puts an extra `▁`. A segment is a run of text between added tokens.

    The values are those of the Metaspace step's `prepend_scheme`, apart from "prepend", which is the Prepend step.
    """

    NEVER = "never"
    EVERY_SEGMENT = "prepend"  # in front of every segment
    UNLESS_THERE = "always"  # in front of every segment that does not start with one already
    FIRST_UNLESS_THERE = "first"  # the same, but only for the segment at the start of the text


def gigatoken_obstacle(spec: Spec) -> str | None:
    """Return why gigatoken may not take this tokenizer, as a clause for the user, or None if it may."""
    if spec.model_type != "BPE":
        return f"its {spec.model_type} model is not a BPE"
    # Each of these two options is usual in one family, and is not on the allowlist for the other.
    unsupported_in_family = "byte_fallback" if spec.byte_level else "ignore_merges"
    for option in ("continuing_subword_prefix", "end_of_word_suffix", unsupported_in_family):
        if spec.model.get(option):
            return f"its model sets {option}"

    missing_bytes = set(TokenText.of_spec(spec).missing_bytes())
    tolerated = _RARE_BYTES if spec.byte_level else set()
    if missing_bytes - tolerated:
        return "its vocabulary lacks some bytes"
    if spec.byte_level and spec.step_types("normalizer") not in ([], ["NFC"]):
        return "it has a normalizer other than NFC"
    family = split_of(spec) if spec.byte_level else prefix_of(spec)
    if family is None:
        return "it splits text in a way that gigatoken is not known to follow"
    if not spec.byte_level and _has_normalized_token_with_space(spec):
        return "it has a normalized token with a space in it"
    return None


def split_of(spec: Spec) -> str | None:
    """Return the name of a byte-level tokenizer's split, or None if it is not a known one."""
    pre_tokenizers = spec.steps("pre_tokenizer")
    if not pre_tokenizers:
        return None
    *earlier, last = pre_tokenizers
    if last["type"] != "ByteLevel" or last.get("add_prefix_space", True):
        return None
    if last.get("use_regex", True):  # the ByteLevel step has GPT-2's pattern built in
        if not earlier:
            return "GPT-2"
        return STARCODER if earlier == [_ISOLATE_EACH_DIGIT] else None

    if not all(_makes_each_match_a_word(step, is_only_split=len(earlier) == 1) for step in earlier):
        return None
    patterns = [step.get("pattern", {}).get("Regex") for step in earlier]
    for name, known_patterns in SPLITS.items():
        if patterns == known_patterns:
            return name
    return None


def prefix_of(spec: Spec) -> Prefix | None:
    """Return where a SentencePiece tokenizer puts an extra `▁`.

    The result is None for any tokenizer that does more to a text than turn its spaces into `▁`.
    """
    normalizers = spec.steps("normalizer")
    pre_tokenizers = spec.steps("pre_tokenizer")
    # Recent files do it in one Metaspace step.
    if not normalizers and len(pre_tokenizers) == 1 and _is_metaspace_without_split(pre_tokenizers[0]):
        scheme = pre_tokenizers[0].get("prepend_scheme")
        return next((prefix for prefix in Prefix if prefix.value == scheme), None)
    # Older ones do it in the normalizer. Gemma then splits at spaces, which does nothing, since none is left.
    if all(map(_splits_at_spaces, pre_tokenizers)):
        if normalizers == [_REPLACE_SPACES]:
            return Prefix.NEVER
        if normalizers == [_PREPEND_SPACE_MARK, _REPLACE_SPACES]:
            return Prefix.EVERY_SEGMENT
    return None


def has_bert_normalizer(spec: Spec) -> bool:
    """Return whether this is a WordPiece tokenizer whose normalizer `wordpiece.py` can replace with a table.

    That engine looks for added tokens only in the raw text, so none may be matched after normalization.
    """
    if spec.model_type != "WordPiece" or spec.step_types("normalizer") != ["BertNormalizer"]:
        return False
    return not any(token["normalized"] for token in spec.added.values())


def _makes_each_match_a_word(step: Json, *, is_only_split: bool) -> bool:
    if step["type"] != "Split":
        return False
    mode = (step.get("behavior"), step.get("invert"))
    # Some files remove what does not match instead. That is the same for a lone pattern, which matches all text.
    return mode == ("Isolated", False) or (is_only_split and mode == ("Removed", True))


def _is_metaspace_without_split(step: Json) -> bool:
    return (step["type"], step.get("replacement"), step.get("split")) == ("Metaspace", "▁", False)


def _splits_at_spaces(step: Json) -> bool:
    return (step["type"], step.get("pattern"), step.get("invert")) == ("Split", {"String": " "}, False)


def _has_normalized_token_with_space(spec: Spec) -> bool:
    normalized = [content for content, token in spec.added.items() if token["normalized"]]
    return any(" " in content or "▁" in content for content in normalized)
