"""The keys that mix several outputs in chosen proportions.

A mix has named sources, and may have named stages. Each of those is a small section of its own, whose keys are
reached as `mix.sources.NAME.KEY` and `mix.stages.NAME.KEY`.
"""

import re
from dataclasses import dataclass
from typing import Any

from pipeline.config.checks import check_token_count
from pipeline.config.commands import Group
from pipeline.config.key import SEED, Between, NoEffect, Section, key
from pipeline.config.sections.select import QUALITY_RULE_SETS
from pipeline.errors import ConfigError

_WITHOUT_MIX = NoEffect(
    lambda config: not config.mix.sources and not config.mix.tokens, "without mix.sources or mix.tokens"
)
_WEIGHT = Between(0)


@dataclass(kw_only=True)
class MixSource(Section):
    """A view of an output that a mix draws on. Several sources may name the same output."""

    dir: str | None = key(None, "The folder of the output that this mix source reads.")
    snapshot: int | None = key(
        None,
        "The number of that output's snapshot to read. By default it is the current one, but an existing pack or "
        "export with stages stays on the snapshot that it was made from.",
        default_text="the current one",
    )
    include: list[str] = key(
        [],
        "Shell patterns. If you give any, this mix source takes only the documents of the input files that match one "
        "of them.",
    )
    weight: float | None = key(
        None, "This mix source's share of the tokens, relative to the weights of the others.", limits=_WEIGHT
    )
    epochs: float | None = key(
        None,
        "How many times all documents of this mix source are taken. Give either this or a weight.",
        limits=Between(0),
    )
    where: list[str] = key([], "Conditions for this mix source alone, in addition to `select.where`.")
    quality: list[str] | None = key(
        None,
        "The sets of quality rules for this mix source, in place of `select.quality`. `[]` applies none.",
        choices=QUALITY_RULE_SETS,
    )


@dataclass(kw_only=True)
class MixStage(Section):
    """One stage of training, with its own budget of tokens and its own proportions."""

    tokens: Any = key(None, "The number of tokens in this stage, such as `500M` or `2B`.", check=check_token_count)
    weights: dict[str, float] = key({}, "The weight of each mix source in this stage, as in `{web: 80, code: 20}`.")
    length: int | None = key(
        None,
        "The number of tokens in a packed row of this stage.",
        default_text="`pack.length`",
        limits=Between(1, 2**24),
    )


@dataclass(kw_only=True)
class MixConfig(Section):
    """A [mix](mixes.md) draws on several outputs with the same tokenizer, in proportions that you set."""

    READ_BY = (Group.SELECTS,)

    sources: dict[str, MixSource] = key(
        {},
        "The mix sources, each under a name of your choice. A mix source is an output, or a part of one. They take "
        "the place of `output.dir`.",
        read_by=[Group.SELECTS, "verify"],
    )
    tokens: Any = key(
        None,
        "The total number of training tokens, such as `500M` or `2B`. A mix source that is too small for its share "
        "is repeated.",
        default_text="as many as are possible without repeats",
        check=check_token_count,
    )
    stages: dict[str, MixStage] = key(
        {},
        "The stages of training, each under a name of your choice. Each stage is written as a split of its own. "
        "Stages take the place of `mix.tokens` and of the mix sources' weights.",
        manual="mixes.md#stages",
    )
    by: str = key(
        "tokens",
        "What the weights and the numbers of tokens count. `tokens` counts all tokens, and `trained_tokens` only "
        "those that the model is trained on, such as the answers of a conversation.",
        choices=["tokens", "trained_tokens"],
    )
    max_epochs: float = key(
        4,
        "The largest number of times that one document may be used, counted over all mix sources that have it. A mix "
        "that would need more is refused.",
        limits=Between(0.000001, 10**6),
        no_effect=[_WITHOUT_MIX],
    )
    seed: int = key(
        0,
        "The random seed that chooses the documents when only a part of a mix source is needed. It also sets the "
        "order of an export.",
        limits=SEED,
        no_effect=[_WITHOUT_MIX],
    )
    same_framing: bool = key(
        True,
        "Whether all mix sources must have the same BOS and EOS tokens and the same chat template. Set it to false "
        "to mix outputs that differ in those.",
    )

    def check(self) -> None:
        for name, source in self.sources.items():
            self._check_source(name, source)

        has_amounts = any(source.weight is not None or source.epochs is not None for source in self.sources.values())
        if self.stages and (has_amounts or self.tokens is not None):
            raise ConfigError(
                "With mix.stages, each stage has its own tokens and weights.",
                "Drop mix.tokens, and the weight and the epochs of each source.",
            )
        for name, stage in self.stages.items():
            self._check_stage(name, stage)

    def _check_source(self, name: str, source: MixSource) -> None:
        prefix = f"mix.sources.{name}"
        _check_split_name(prefix, name)
        if source.weight is not None and source.epochs is not None:
            raise ConfigError(f"{prefix} has both a weight and epochs.", "Give one of them.")
        others_have_weights = any(other.weight is not None for other in self.sources.values())
        if source.weight is None and source.epochs is None and others_have_weights:
            raise ConfigError(
                f"{prefix} has no weight, and other sources have one.",
                f"Set {prefix}.weight, or take it whole with epochs=1.",
            )

    def _check_stage(self, name: str, stage: MixStage) -> None:
        prefix = f"mix.stages.{name}"
        _check_split_name(prefix, name)
        if stage.tokens is None:
            raise ConfigError(f"{prefix} has no tokens.", "Write it as {tokens: 2B, weights: {web: 80, code: 20}}.")
        for source_name in sorted(stage.weights):
            if source_name not in self.sources:
                raise ConfigError(
                    f"{prefix}.weights names no source: {source_name}.", "Add it to mix.sources, or correct the name."
                )
        weights = stage.weights.values()
        if not any(weights) or not all(_WEIGHT.includes(weight) for weight in weights):
            raise ConfigError(
                f"{prefix}.weights gives no shares.", "No weight may be negative, and at least one must be above 0."
            )


def _check_split_name(prefix: str, name: str) -> None:
    """The name of a source or a stage becomes part of a split's name, in which `datasets` allows few characters."""
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise ConfigError(f"{prefix} cannot name a split.", "Use only letters, digits and underscores.")
