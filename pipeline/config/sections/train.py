"""The keys for learning a vocabulary."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.config.commands import Group
from pipeline.config.key import SEED, Between, InRecipe, NoEffect, Section, key

if TYPE_CHECKING:
    from pipeline.config.root import Config


def _trains_nothing(config: "Config") -> bool:
    tokenizer = config.tokenizer
    is_plain_preset = not tokenizer.path and not tokenizer.vocabulary
    return not is_plain_preset and tokenizer.vocabulary != "train"


_WITHOUT_TRAINING = NoEffect(_trains_nothing, "without a preset or tokenizer.vocabulary=train")


@dataclass(kw_only=True)
class TrainConfig(Section):
    """How a vocabulary is learned from the corpus, for a tokenizer that has none."""

    READ_BY = (Group.READS_CORPUS,)

    vocab_size: int | None = key(
        None,
        "The number of entries that the vocabulary is to have, including the special tokens.",
        default_text="the tokenizer's, or 32,000",
        limits=Between(1, 2**24),
        read_by=[Group.LOADS_TOKENIZER],
        recipe=InRecipe.BY_EFFECT,
    )
    sample_mb: float = key(
        64,
        "The most text to learn from, in megabytes. Of a larger corpus, a sample is taken.",
        limits=Between(0.001),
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
