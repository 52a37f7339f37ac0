"""How many tokens a mix takes of each source, and which documents fill a pass that is not whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain

import numpy as np
import xxhash

from pipeline.arrays import Ints
from pipeline.checks import token_count
from pipeline.config import MixConfig
from pipeline.errors import ConfigError, RefusedError
from pipeline.jobs.work import TaskReceipt, Work
from pipeline.selection.documents import seeded_keys
from pipeline.selection.sources import MixInput, PartGroup
from pipeline.selection.statuses import FilterCounts, Status

_BIN_BITS = 16


def _exact(number: float) -> Fraction:
    return Fraction(str(number))


def quotas(sources: list[MixInput], available: list[int], mix: MixConfig) -> list[int]:
    """Sources with a number of passes come first. The others share the rest of the budget by their weights."""
    weights = {n: _exact(s.options.weight) for n, s in enumerate(sources) if s.options.weight is not None}
    passes = {
        n: _exact(1 if s.options.epochs is None else s.options.epochs)
        for n, s in enumerate(sources)
        if n not in weights
    }
    for index, count in passes.items():
        if count > _exact(mix.max_epochs):
            raise RefusedError(
                f"{sources[index].name} is to have {float(count):g} passes, and mix.max_epochs is {mix.max_epochs:g}.",
                "Lower its epochs, or raise mix.max_epochs.",
            )
    taken = {index: int(count * available[index]) for index, count in passes.items()}
    fixed = sum(taken.values())
    budget = token_count(mix.tokens)
    total = sum(weights.values())
    if budget is not None and (not total or budget < fixed):
        problem = (
            f"is less than the {fixed:,} tokens that the sources with epochs take"
            if total
            else "has no source with a weight to fill it"
        )
        raise ConfigError(f"mix.tokens={mix.tokens} {problem}.", "Change the budget, or give sources a weight.")
    if total:
        once, scarcest = min((available[n] * total / weight, n) for n, weight in weights.items() if weight)
        name = sources[scarcest].name
        most = once * _exact(mix.max_epochs)
        rest = min(once, most) if budget is None else Fraction(budget - fixed)
        if rest > most:
            raise RefusedError(
                f"mix.tokens={mix.tokens} needs {float(rest / once):.2f} passes over {name}, and mix.max_epochs is "
                f"{mix.max_epochs:g}. The largest budget that fits is {fixed + int(most):,} tokens.",
                f"Set mix.tokens={fixed + int(most)}, lower the weight of {name}, or raise mix.max_epochs.",
            )
        taken |= {index: int(rest * weight / total) for index, weight in weights.items()}
    return [taken.get(index, 0) for index in range(len(sources))]


def sampling_keys(source: MixInput, seed: int, positions: Ints) -> Ints:
    """The documents with the lowest sampling_keys get the pass that is not whole."""
    return seeded_keys(xxhash.xxh3_64_intdigest(f"sampling_keys of {source.name}".encode(), seed), positions)


class LastPass(TaskReceipt, frozen=True, kw_only=True):
    """It takes the documents whose sampling_keys are below `cut`."""

    cut: int = 0
    documents: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Remainder:
    """A task: find the documents of a source that come closest to `wanted` tokens, without exceeding them."""

    name: str
    cost: int
    source: int
    wanted: int


@dataclass(frozen=True)
class LastPassFinder:
    work: Work
    sources: list[MixInput]
    groups: list[PartGroup]
    counts: list[FilterCounts]
    seed: int

    def __call__(self, task: Remainder, stem: str) -> LastPass:
        """In two readings, which hold only a histogram of the sampling_keys and then one of its bins."""
        tokens, documents = np.zeros((2, 1 << _BIN_BITS), np.int64)
        shift = np.uint64(64 - _BIN_BITS)
        for drawn, lengths in self._candidates(task.source):
            bins = (drawn >> shift).astype(np.int64)
            tokens += np.bincount(bins, lengths, len(tokens)).astype(np.int64)
            documents += np.bincount(bins, minlength=len(tokens))
        last = int(np.searchsorted(np.cumsum(tokens), task.wanted, side="right"))
        inside = (
            zip(drawn[own].tolist(), lengths[own].tolist(), strict=True)
            for drawn, lengths in self._candidates(task.source)
            for own in [drawn >> shift == last]
        )
        taken = int(tokens[:last].sum())
        count = int(documents[:last].sum())
        for key, length in sorted(chain.from_iterable(inside)):
            if taken + length > task.wanted:
                return LastPass(cut=key, documents=count, tokens=taken)
            taken += length
            count += 1
        raise AssertionError("a remainder is less than a whole pass")

    def _candidates(self, source: int) -> Iterator[tuple[Ints, Ints]]:
        for group, counted in zip(self.groups, self.counts, strict=True):
            if group.source == source:
                decisions = counted.read(self.work)
                trained = np.flatnonzero(decisions.statuses == Status.TRAIN)
                yield sampling_keys(self.sources[source], self.seed, group.first + trained), decisions.lengths[trained]
