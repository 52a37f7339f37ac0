"""The splits that a vocabulary can be trained with: the named ones of `train.split`, or a skeleton's own.

No token spans two words, so the split limits what can be learned. GPT-2's takes a vowel sign for punctuation, and cuts
the Hindi "हिन्दी" into six words. o200k's keeps it whole, and also keeps punctuation with the line break after it.
"""

from pipeline.tokenizer.engines.families import SPLITS
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.template import steps

DEFAULT_SPLIT = "o200k"
# The pattern of each value of `train.split`. All are of families that get the fast engine.
PATTERNS = {
    "o200k": SPLITS["o200k"][0],
    "qwen": SPLITS["Qwen 3.5"][0],
    "llama3": SPLITS["cl100k"][0],
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
}
# This step writes a text in the byte alphabet. With `use_regex`, it first applies GPT-2's pattern.
GPT2_STEP = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
BYTES_STEP = GPT2_STEP | {"use_regex": False}


def named_pre_tokenizer(name: str) -> Json:
    """Return the pre-tokenizer for a value of `train.split`."""
    if name == "gpt2":
        return GPT2_STEP
    return {"type": "Sequence", "pretokenizers": [split_step(PATTERNS[name]), BYTES_STEP]}


def split_step(pattern: str) -> Json:
    """Return the step that makes a word of each match of a pattern, and of the text between two matches."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def known_pattern(pre_tokenizer: Json) -> str | None:
    """Return the one of PATTERNS that this pre-tokenizer applies, if it does nothing else."""
    *earlier, last = steps(pre_tokenizer)
    if last["type"] != "ByteLevel" or last.get("add_prefix_space", True):
        return None
    if last.get("use_regex", True):
        return None if earlier else PATTERNS["gpt2"]
    return next((pattern for pattern in PATTERNS.values() if earlier == [split_step(pattern)]), None)
