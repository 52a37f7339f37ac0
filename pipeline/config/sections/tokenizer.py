"""The keys that choose a tokenizer, check it, and say how it encodes a document."""

import os
from dataclasses import dataclass

from pipeline.config.commands import Group
from pipeline.config.key import InRecipe, NoEffect, Section, key
from pipeline.config.sections.compare import WITHOUT_CANDIDATES
from pipeline.config.sections.corpus import BESIDE_MESSAGES_FIELD
from pipeline.errors import ConfigError


@dataclass(kw_only=True)
class TokenizerConfig(Section):
    """Which tokenizer to use: one of your own, or a preset whose vocabulary is learned from the corpus."""

    READ_BY = (Group.LOADS_TOKENIZER,)

    preset: str | None = key(
        "whitespace-32k",
        "A preset is a tokenizer design that comes with tokenmill. Its vocabulary is learned from your corpus. On "
        "the command line, choose it with `tokenizer=NAME`.",
        manual="tokenizers.md#presets",
        overview="tokenizer=NAME",
        recipe=InRecipe.BY_EFFECT,
        no_effect=[NoEffect(lambda config: config.tokenizer.path, "beside tokenizer.path")],
    )
    path: str | None = key(
        None,
        "Your tokenizer: a folder, a JSON file, or the name of a model on the Hugging Face Hub. Without this key, a "
        "preset is used.",
        overview="tokenizer.path=PATH",
        recipe=InRecipe.BY_EFFECT,
        known_as=["model", "tokenizer.name", "tokenizer.dir"],
    )
    revision: str | None = key(
        None,
        "The branch, tag or commit to download, if `tokenizer.path` names a model on the Hub.",
        no_effect=[
            NoEffect(
                lambda config: not config.tokenizer.path or os.path.exists(config.tokenizer.path),
                "unless tokenizer.path is a Hub id",
            )
        ],
    )
    vocabulary: str | None = key(
        None,
        "Where the vocabulary comes from, if the tokenizer's files have none. Give `train` to learn it from the "
        "corpus, or name another tokenizer to borrow it from.",
        default_text="`train` for a preset",
        recipe=InRecipe.BY_EFFECT,
    )


@dataclass(kw_only=True)
class ValidateConfig(Section):
    """How strictly the tokenizer is checked before it is used."""

    READ_BY = (Group.LOADS_TOKENIZER,)

    strict: bool = key(
        False,
        "If true, a warning about the tokenizer stops the command, as an error does.",
        changes_result=False,
    )
    ignore: list[str] = key(
        [],
        "The names of validation rules to ignore. What they find does not stop the command.",
        manual="rules.md",
        changes_result=False,
    )


def _check_framing_choice(name: str, value: object) -> None:
    if value not in ("auto", True, False):
        raise ConfigError(
            f"{name}={value} is not valid.", f"Choose one of: auto, true, false. To name the token, set {name}_token."
        )


@dataclass(kw_only=True)
class EncodeConfig(Section):
    """How a document's text becomes token ids, and which special tokens are put around it."""

    READ_BY = (Group.LOADS_TOKENIZER, "compare")
    NO_EFFECT = (WITHOUT_CANDIDATES,)

    bos: bool | str = key(
        "auto",
        "Whether each document starts with the beginning-of-sequence (BOS) token. Give `true` or `false`, or `auto` "
        "to follow the tokenizer's files.",
        manual="tokenizers.md#framing",
        check=_check_framing_choice,
        recipe=InRecipe.BY_EFFECT,
        no_effect=[BESIDE_MESSAGES_FIELD],
    )
    eos: bool | str = key(
        "auto",
        "Whether each document ends with the end-of-sequence (EOS) token. Give `true` or `false`. With `auto`, a "
        "document ends with exactly one EOS token, if the tokenizer has one.",
        manual="tokenizers.md#framing",
        check=_check_framing_choice,
        recipe=InRecipe.BY_EFFECT,
        no_effect=[BESIDE_MESSAGES_FIELD],
    )
    bos_token: str | None = key(
        None,
        "The token that starts each document, given by its text, such as `<s>`.",
        default_text="the tokenizer's",
        recipe=InRecipe.BY_EFFECT,
    )
    eos_token: str | None = key(
        None,
        "The token that ends each document, given by its text, such as `</s>`.",
        default_text="the tokenizer's",
        overview="encode.eos_token=TOKEN",
        recipe=InRecipe.BY_EFFECT,
    )
    special_tokens: str = key(
        "text",
        "What happens if a document contains the text of a special token, such as `</s>`. With `text`, it is encoded "
        "as ordinary characters. With `match`, it becomes that special token.",
        choices=["text", "match"],
        recipe=InRecipe.ALWAYS,
    )
    engine: str = key(
        "auto",
        "The library that does the encoding. It changes the speed, and never the token ids.",
        manual="tokenizers.md#engines",
        choices=["auto", "tokenizers", "gigatoken"],
        read_by=[Group.TOKENIZES, "plan", "compare"],
        changes_result=False,
    )
