"""The keys for learning a vocabulary, and for adding to one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.config.commands import Group
from pipeline.config.key import SEED, Between, InRecipe, NoEffect, Section, key

if TYPE_CHECKING:
    from pipeline.config.root import Config


def _trains_no_new_vocabulary(config: "Config") -> bool:
    tokenizer = config.tokenizer
    is_plain_preset = not tokenizer.path and not tokenizer.vocabulary
    return not is_plain_preset and tokenizer.vocabulary != "train"


def _learns_nothing(config: "Config") -> bool:
    return _trains_no_new_vocabulary(config) and not config.train.extend


_WITHOUT_NEW_VOCABULARY = NoEffect(_trains_no_new_vocabulary, "without a preset or tokenizer.vocabulary=train")
_WITHOUT_TRAINING = NoEffect(_learns_nothing, "without a preset, tokenizer.vocabulary=train or train.extend")


@dataclass(kw_only=True)
class TrainConfig(Section):
    """How a vocabulary is learned from the corpus, and how tokens are added to a pretrained one."""

    READ_BY = (Group.READS_CORPUS,)

    vocab_size: int | None = key(
        None,
        "The size of the vocabulary, including the special tokens.",
        default_text="the tokenizer's, or 32,000",
        limits=Between(1, 2**24),
        read_by=[Group.LOADS_TOKENIZER],
        recipe=InRecipe.BY_EFFECT,
    )
    # `split` and `sample_mb` default to None, so that an output can keep a vocabulary of an earlier release's defaults.
    split: str | None = key(
        None,
        "The regular expression with which a new vocabulary splits text into words, named after the model that it "
        "comes from. It is not used if the tokenizer.json has a pre-tokenizer of its own.",
        manual="tokenizers.md#training-a-vocabulary",
        default_text="`o200k`",
        choices=("o200k", "qwen", "llama3", "gpt2"),
        recipe=InRecipe.BY_EFFECT,
        no_effect=[_WITHOUT_NEW_VOCABULARY],
    )
    add_tokens: list[str] = key(
        [],
        "Special tokens to append to the tokenizer. The existing tokens keep their token ids, and no corpus is needed.",
        manual="tokenizers.md#extending-a-pretrained-tokenizer",
        read_by=[Group.LOADS_TOKENIZER],
        recipe=InRecipe.BY_EFFECT,
    )
    extend: int | None = key(
        None,
        "The number of tokens to learn from the corpus and append to a pretrained BPE tokenizer. The existing tokens "
        "keep their token ids.",
        manual="tokenizers.md#extending-a-pretrained-tokenizer",
        limits=Between(1, 2**23),
        recipe=InRecipe.BY_EFFECT,
    )
    sample_mb: float | None = key(
        None,
        "The largest amount of text to learn from, in megabytes. If the corpus is larger, a sample of this size is "
        "taken.",
        manual="tokenizers.md#the-sample",
        default_text="1,000, or 100 for `train.extend`",
        limits=Between(0.001),
        recipe=InRecipe.BY_EFFECT,
        no_effect=[_WITHOUT_TRAINING],
    )
    balance_by: str | None = key(
        None,
        "Gives small groups of documents, such as rare languages, more room in the sample. Give `folder` to group by "
        "the corpus's folders, or name a field of the records. Each group's share of the sample is proportional to "
        "the square root of its size.",
        manual="tokenizers.md#the-sample",
        recipe=InRecipe.BY_EFFECT,
        no_effect=[_WITHOUT_TRAINING],
    )
    seed: int = key(
        0,
        "The random seed that chooses the sample.",
        limits=SEED,
        recipe=InRecipe.BY_EFFECT,
        no_effect=[_WITHOUT_TRAINING],
    )
