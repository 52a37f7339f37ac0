"""Turn a mix's weights, epochs and budgets into the number of tokens to take from each source.

For example, `web` has 900 tokens and the weight 3, `code` has 100 tokens and the weight 1, and the budget is 800.
Then `web` gives 600 tokens, and `code` gives 200, which is two passes over it. Without a budget, the mix would be as
large as it can be without repeating anything: 300 and 100.

`mix.max_epochs` limits the passes over a document, whichever sources they come from. So quotas are tried on the queues
of `strata.py`, and the largest mix that fits is found by bisection.

Shares are computed in fractions, so that a weight of 0.1 is exactly a tenth, and no quota is off by one.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction
from operator import attrgetter

from pipeline.config import MixConfig, MixStage
from pipeline.config.checks import token_count
from pipeline.errors import ConfigError, RefusedError
from pipeline.selection.sources import MixInput
from pipeline.selection.strata import Queue, Stratum, queues_for, serve


def quotas(sources: list[MixInput], sizes: dict[Stratum, int], mix: MixConfig) -> list[list[int]]:
    """Return, for each stage, how many tokens it takes of each source. `sizes` has the tokens of each stratum."""
    if mix.stages:
        return [_quotas_of_stage(stage, sources) for stage in mix.stages.values()]
    return [_quotas_without_stages(sources, sizes, mix)]


def refuse_too_many_passes(queues: list[Queue], sources: list[MixInput], mix: MixConfig) -> None:
    """Refuse a mix that has taken more than `mix.max_epochs` passes of one of its queues."""
    busiest = max(queues, key=attrgetter("passes"), default=None)
    if busiest is None or busiest.passes <= _exact(mix.max_epochs):
        return
    amounts = "stages" if mix.stages else "epochs"
    names = " or ".join(sources[source].name for source in busiest.sources)
    lower = f"their tokens or the weights of {names}" if mix.stages else f"the epochs of {names}"
    raise RefusedError(
        f"The {amounts} need {_passes_over(busiest, sources)} ({busiest.size:,} tokens), "
        f"and mix.max_epochs is {mix.max_epochs:g}.",
        f"Lower {lower}, or raise mix.max_epochs.",
    )


def _quotas_of_stage(stage: MixStage, sources: list[MixInput]) -> list[int]:
    tokens_per_weight = (token_count(stage.tokens) or 0) / sum(map(_exact, stage.weights.values()), Fraction())
    return [int(tokens_per_weight * _exact(stage.weights.get(source.name, 0))) for source in sources]


@dataclass(frozen=True)
class _Proportions:
    """A mix without stages, whose size is still open. `weighted` is what the sources with weights give together."""

    sizes: dict[Stratum, int]
    # For each source: the tokens that its epochs come to, and its share of the weighted tokens. One of the two is 0.
    fixed: list[int]
    shares: list[Fraction]

    def quotas(self, weighted: Fraction | int) -> list[int]:
        return [fixed + int(weighted * share) for fixed, share in zip(self.fixed, self.shares, strict=True)]

    def queues_after(self, weighted: Fraction | int) -> list[Queue]:
        quota_of_source = self.quotas(weighted)
        queues = queues_for({source for source, quota in enumerate(quota_of_source) if quota}, self.sizes)
        serve(queues, quota_of_source)
        return queues

    def largest(self, ceiling: Fraction, most_passes: Fraction) -> Fraction:
        """Return the most weighted tokens, up to the ceiling, with which no document gets more than so many passes."""

        def passes(weighted: Fraction | int) -> Fraction:
            return max((queue.passes for queue in self.queues_after(weighted)), default=Fraction())

        if passes(ceiling) <= most_passes:
            return ceiling
        return Fraction(bisect_right(range(int(ceiling) + 1), most_passes, key=passes) - 1)


def _quotas_without_stages(sources: list[MixInput], sizes: dict[Stratum, int], mix: MixConfig) -> list[int]:
    """The sources without a weight give their epochs. The others share the rest of the budget by their weights."""
    available = [sum(size for stratum, size in sizes.items() if index in stratum) for index in range(len(sources))]
    fixed = [int(_epochs_of(source) * tokens) for source, tokens in zip(sources, available, strict=True)]
    weights = [_exact(source.options.weight or 0) for source in sources]
    _check_budget(mix, sum(fixed), has_weights=any(weights))
    if not any(weights):
        return fixed
    proportions = _Proportions(sizes, fixed, [weight / sum(weights) for weight in weights])
    refuse_too_many_passes(proportions.queues_after(0), sources, mix)

    # With this many tokens, the scarcest source gives exactly one pass.
    at_one_pass = min(tokens / share for tokens, share in zip(available, proportions.shares, strict=True) if share)
    max_epochs = _exact(mix.max_epochs)
    budget = token_count(mix.tokens)
    if budget is None:
        # The weighted sources give as much as they can without repeating a document among themselves. That shrinks if,
        # together with the sources that have epochs, they would exceed `mix.max_epochs`.
        weighted_alone = replace(proportions, fixed=[0] * len(sources))
        without_repeats = weighted_alone.largest(at_one_pass, Fraction(1))
        ceiling = min(without_repeats, at_one_pass * max_epochs)
        return proportions.quotas(proportions.largest(ceiling, max_epochs))

    wanted = Fraction(budget - sum(fixed))
    most = proportions.largest(min(wanted, at_one_pass * max_epochs), max_epochs)
    if most < wanted:
        busiest = max(proportions.queues_after(wanted), key=attrgetter("passes"))
        names = " or ".join(sources[source].name for source in busiest.sources if weights[source])
        largest_budget = sum(fixed) + int(most)
        raise RefusedError(
            f"mix.tokens={mix.tokens} needs {_passes_over(busiest, sources)}, and mix.max_epochs is "
            f"{mix.max_epochs:g}. The largest budget that fits is {largest_budget:,} tokens.",
            f"Set mix.tokens={largest_budget}, lower the weight of {names}, or raise mix.max_epochs.",
        )
    return proportions.quotas(wanted)


def _epochs_of(source: MixInput) -> Fraction:
    """A source with neither a weight nor epochs is taken once."""
    options = source.options
    if options.weight is not None:
        return Fraction()
    return _exact(1 if options.epochs is None else options.epochs)


def _check_budget(mix: MixConfig, fixed: int, *, has_weights: bool) -> None:
    budget = token_count(mix.tokens)
    remedy = "Change the budget, or give sources a weight."
    if budget is not None and not has_weights:
        raise ConfigError(f"mix.tokens={mix.tokens} has no source with a weight to fill it.", remedy)
    if budget is not None and budget < fixed:
        raise ConfigError(
            f"mix.tokens={mix.tokens} is less than the {fixed:,} tokens that the sources with epochs take.", remedy
        )


def _passes_over(queue: Queue, sources: list[MixInput]) -> str:
    """Return, for a message, "1.30 passes over web" or "1.30 passes over the documents that web and best share"."""
    names = " and ".join(sources[source].name for source in queue.sources)
    documents = f"the documents that {names} share" if len(queue.sources) > 1 else names
    return f"{float(queue.passes):.2f} passes over {documents}"


def _exact(number: float) -> Fraction:
    """Return the number as the user wrote it. `Fraction(0.1)` would be the nearest float, which is not a tenth."""
    return Fraction(str(number))
