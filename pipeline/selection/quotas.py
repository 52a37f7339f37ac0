"""Turn a mix's weights, epochs and budgets into the number of tokens to take from each source.

For example, `web` has 900 tokens and the weight 3, `code` has 100 tokens and the weight 1, and the budget is 800.
Then `web` gives 600 tokens, and `code` gives 200, which is two passes over it. Without a budget, the mix would be as
large as it can be without repeating anything: 300 and 100.

All of this is computed in fractions, so that a weight of 0.1 is exactly a tenth, and no quota is off by one.
"""

from fractions import Fraction

from pipeline.config import MixConfig
from pipeline.config.checks import token_count
from pipeline.errors import ConfigError, RefusedError
from pipeline.selection.sources import MixInput


def quotas(sources: list[MixInput], available: list[int], mix: MixConfig) -> list[list[int]]:
    """Return, for each source, how many tokens it has given in all by the end of each stage.

    `available` has the tokens in one pass over each source.
    """
    if mix.stages:
        return [_quotas_by_stage(source.name, tokens, mix) for source, tokens in zip(sources, available, strict=True)]
    return [[quota] for quota in _quotas_without_stages(sources, available, mix)]


def _quotas_by_stage(name: str, available: int, mix: MixConfig) -> list[int]:
    running_totals = []
    total = 0
    for stage in mix.stages.values():
        share = _exact(stage.weights.get(name, 0)) / sum(map(_exact, stage.weights.values()))
        total += int(share * (token_count(stage.tokens) or 0))
        running_totals.append(total)
    if total > available * _exact(mix.max_epochs):
        raise RefusedError(
            f"The stages need {total / available:.2f} passes over {name}, which has {available:,} tokens, "
            f"and mix.max_epochs is {mix.max_epochs:g}.",
            f"Lower their tokens or the weights of {name}, or raise mix.max_epochs.",
        )
    return running_totals


def _quotas_without_stages(sources: list[MixInput], available: list[int], mix: MixConfig) -> list[int]:
    """Serve the sources that have no weight first. The others share the rest of the budget by their weights."""
    taken = [0] * len(sources)
    weights: dict[int, Fraction] = {}
    for index, source in enumerate(sources):
        if source.options.weight is None:
            taken[index] = int(_epochs_of(source, mix) * available[index])
        else:
            weights[index] = _exact(source.options.weight)
    fixed = sum(taken)
    total_weight = sum(weights.values())
    _check_budget(mix, fixed, has_weights=total_weight > 0)
    if total_weight:
        shares = {index: weight / total_weight for index, weight in weights.items() if weight}
        weighted_tokens = _weighted_tokens(sources, available, shares, fixed, mix)
        for index, share in shares.items():
            taken[index] = int(weighted_tokens * share)
    return taken


def _epochs_of(source: MixInput, mix: MixConfig) -> Fraction:
    epochs = _exact(1 if source.options.epochs is None else source.options.epochs)
    if epochs > _exact(mix.max_epochs):
        raise RefusedError(
            f"{source.name} is to have {float(epochs):g} passes, and mix.max_epochs is {mix.max_epochs:g}.",
            "Lower its epochs, or raise mix.max_epochs.",
        )
    return epochs


def _check_budget(mix: MixConfig, fixed: int, *, has_weights: bool) -> None:
    budget = token_count(mix.tokens)
    remedy = "Change the budget, or give sources a weight."
    if budget is not None and not has_weights:
        raise ConfigError(f"mix.tokens={mix.tokens} has no source with a weight to fill it.", remedy)
    if budget is not None and budget < fixed:
        raise ConfigError(
            f"mix.tokens={mix.tokens} is less than the {fixed:,} tokens that the sources with epochs take.", remedy
        )


def _weighted_tokens(
    sources: list[MixInput], available: list[int], shares: dict[int, Fraction], fixed: int, mix: MixConfig
) -> Fraction:
    """Return how many tokens the sources with weights give together. The scarcest of them limits that."""
    # At this many tokens, the scarcest source has been through exactly one pass.
    at_one_pass, scarcest = min((available[index] / share, index) for index, share in shares.items())
    most = at_one_pass * _exact(mix.max_epochs)
    budget = token_count(mix.tokens)
    if budget is None:
        return min(at_one_pass, most)
    wanted = Fraction(budget - fixed)
    if wanted > most:
        name = sources[scarcest].name
        largest_budget = fixed + int(most)
        raise RefusedError(
            f"mix.tokens={mix.tokens} needs {float(wanted / at_one_pass):.2f} passes over {name}, and mix.max_epochs "
            f"is {mix.max_epochs:g}. The largest budget that fits is {largest_budget:,} tokens.",
            f"Set mix.tokens={largest_budget}, lower the weight of {name}, or raise mix.max_epochs.",
        )
    return wanted


def _exact(number: float) -> Fraction:
    """Return the number as the user wrote it. `Fraction(0.1)` would be the nearest float, which is not a tenth."""
    return Fraction(str(number))
