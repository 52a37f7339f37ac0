"""Predict the tokenizer that `transformers` 5 builds from a folder whose config names a model's tokenizer class.

Such a class, as `LlamaTokenizer`, takes only the vocabulary, the merges and the added tokens from tokenizer.json. It
builds the normalizer and the pre-tokenizer anew, from its own code and two settings of tokenizer_config.json: `legacy`
and `add_prefix_space`. If those steps differ from the stored ones, it may give other ids than we do.

We cannot ask `transformers`, which is not among our dependencies. So this module repeats what the classes of the most
common models do, and a test compares it with the real ones.
"""

from collections.abc import Callable
from typing import NamedTuple

from pipeline.tokenizer.files import Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import steps

_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NFC = {"type": "NFC"}


class _Steps(NamedTuple):
    """The two fields of tokenizer.json that a class replaces."""

    normalizer: Json | None
    pre_tokenizer: Json


def rebuilt_by_class(spec: Spec) -> Json | None:
    """Return the tokenizer.json that the config's class amounts to.

    The result is None if the class is not one that we know to rebuild, or if it builds just what is stored.
    """
    class_name = spec.config.get("tokenizer_class") or ""
    build_steps = _STEPS_OF_CLASS.get(class_name.removesuffix("Fast").removesuffix("Tokenizer"))
    if build_steps is None or spec.model_type != "BPE":
        return None
    new_steps = build_steps(spec.config)._asdict()
    has_same_steps = all(_essentials(step) == _essentials(spec.stored.get(name)) for name, step in new_steps.items())
    if has_same_steps and not spec.model.get("ignore_merges"):
        return None
    # None of these classes passes `ignore_merges` on to its model.
    return spec.effective | new_steps | {"model": spec.effective["model"] | {"ignore_merges": False}}


def _essentials(component: Json | None) -> list[Json]:
    """Return a component's steps in a form that can be compared: with defaults, and without what changes no id."""
    return [{"use_regex": True} | step | {"trim_offsets": None} for step in steps(component)]


def _llama(config: Json) -> _Steps:
    """Llama's class, which Mistral uses too, puts a "▁" before the text. With `legacy`, also after each added token."""
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    return _Steps(None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False})


def _gemma(config: Json) -> _Steps:
    normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    return _Steps(normalizer, _split({"String": " "}, "MergedWithPrevious"))


def _gpt2(config: Json) -> _Steps:
    return _Steps(None, _byte_level(config, use_regex=True))


def _gpt_neox(config: Json) -> _Steps:
    return _Steps(_NFC, _byte_level(config, use_regex=True))


def _qwen2(config: Json) -> _Steps:
    pre_tokenizers = [_split({"Regex": _QWEN2_PATTERN}, "Isolated"), _byte_level(config, use_regex=False)]
    return _Steps(_NFC, {"type": "Sequence", "pretokenizers": pre_tokenizers})


def _split(pattern: Json, behavior: str) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _byte_level(config: Json, *, use_regex: bool) -> Json:
    add_prefix_space = bool(config.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


# By the name of the class, without "Tokenizer" or "TokenizerFast".
_STEPS_OF_CLASS: dict[str, Callable[[Json], _Steps]] = {
    "Llama": _llama,
    "Gemma": _gemma,
    "GPT2": _gpt2,
    "Roberta": _gpt2,
    "GPTNeoX": _gpt_neox,
    "Qwen2": _qwen2,
}
