"""The families of tokenizers that a fast engine may take. Each is here only because the parity tests cover it."""

from enum import Enum

from pipeline.tokenizer.files import Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import steps
from pipeline.tokenizer.token_text import TokenText

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
# The patterns by which each family splits a text before ByteLevel.
SPLITS = {
    "cl100k": [rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"],
    "Qwen 2": [rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"],
    "Qwen 3.5": [rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"],
    "o200k": [rf"{_WORDS[0]}{_CONTRACTION}?|{_WORDS[1]}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"],
    "Tekken": [rf"{_WORDS[0]}|{_WORDS[1]}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"],
    "DeepSeek V3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
# GPT-2's split, after each digit has been set apart.
STARCODER = "StarCoder"
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
# Text with a byte that has no token goes to the reference. These are of control characters, and of unused planes.
_RARE_BYTES = {*range(0x09), *range(0x0E, 0x20), 0x7F, *range(0xF1, 0xF5)}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND = {"type": "Prepend", "prepend": "▁"}


class Prefix(Enum):
    """Where a SentencePiece tokenizer puts a `▁` in front: of each stretch between added tokens, or only of some."""

    NEVER = "never"
    EVERY_STRETCH = "prepend"
    UNLESS_THERE = "always"
    FIRST_UNLESS_THERE = "first"


def split_of(spec: Spec) -> str | None:
    """The name of a byte-level tokenizer's split."""
    *before, last = list(steps(spec.stored.get("pre_tokenizer"))) or [Json()]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space", True):
        return None
    if last.get("use_regex", True):
        return STARCODER if before == [_EACH_DIGIT] else None if before else "GPT-2"
    # With one pattern that matches everything, removing what does not match changes nothing.
    ways = [("Isolated", False), ("Removed", True)][: 2 if len(before) == 1 else 1]
    if all(step["type"] == "Split" and (step.get("behavior"), step.get("invert")) in ways for step in before):
        patterns = [step.get("pattern", {}).get("Regex") for step in before]
        return next((name for name, known in SPLITS.items() if patterns == known), None)
    return None


def prefix_of(spec: Spec) -> Prefix | None:
    """None unless the tokenizer only turns spaces into `▁`, and splits nowhere."""
    normalizers, split = (list(steps(spec.stored.get(name))) for name in ("normalizer", "pre_tokenizer"))
    if not normalizers and [(s["type"], s.get("replacement"), s.get("split")) for s in split] == [
        ("Metaspace", "▁", False)
    ]:
        return next((prefix for prefix in Prefix if prefix.value == split[0].get("prepend_scheme")), None)
    # Gemma splits at spaces, of which none is left by then.
    if all((s["type"], s.get("pattern"), s.get("invert")) == ("Split", {"String": " "}, False) for s in split):
        return (
            Prefix.NEVER
            if normalizers == [_REPLACE]
            else Prefix.EVERY_STRETCH
            if normalizers == [_PREPEND, _REPLACE]
            else None
        )
    return None


def gigatoken_obstacle(spec: Spec) -> str | None:
    """Why gigatoken may not take this tokenizer, or None if it may."""
    model = spec.model
    if spec.model_type != "BPE":
        return f"its {spec.model_type} model is not a BPE"
    for option in (
        "continuing_subword_prefix",
        "end_of_word_suffix",
        "byte_fallback" if spec.byte_level else "ignore_merges",
    ):
        if model.get(option):
            return f"its model sets {option}"
    if set(TokenText.of_spec(spec).missing_bytes()) - (_RARE_BYTES if spec.byte_level else set()):
        return "its vocabulary lacks some bytes"
    if spec.byte_level and spec.step_types("normalizer") not in ([], ["NFC"]):
        return "it has a normalizer other than NFC"
    if (split_of(spec) if spec.byte_level else prefix_of(spec)) is None:
        return "it splits text in a way that gigatoken is not known to follow"
    if not spec.byte_level and any(t["normalized"] and {" ", "▁"} & set(content) for content, t in spec.added.items()):
        return "it has a normalized token with a space in it"
    return None


def has_bert_normalizer(spec: Spec) -> bool:
    """Whether the normalizer works a character at a time, and no added token is matched after it."""
    is_matched_later = any(token["normalized"] for token in spec.added.values())
    return (
        spec.model_type == "WordPiece" and spec.step_types("normalizer") == ["BertNormalizer"] and not is_matched_later
    )
