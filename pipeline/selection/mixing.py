"""How many tokens a mix takes of each source in each stage, and which documents those are.

A source is gone through again and again in the order of its documents' sampling keys. A stage takes the stretch
between two positions, so it goes on where the one before stopped.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints, in_groups
from pipeline.checks import token_count
from pipeline.config import MixConfig
from pipeline.errors import ConfigError, RefusedError
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import TaskReceipt, Work, WorkPhase
from pipeline.selection.documents import seeded_keys
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.selection.statuses import FilterCounts, Status

FIGURES = ("documents", "tokens", "trained")
_BIN_BITS = 16
_SHIFT = np.uint64(64 - _BIN_BITS)
_LEAST_TASK_DOCUMENTS = 1 << 22
_MOST_TASKS = 256


def _exact(number: float) -> Fraction:
    return Fraction(str(number))


def measure_of(mix: MixConfig) -> str:
    """Which of the figures the weights and the budget count."""
    return "trained" if mix.by == "trained_tokens" else "tokens"


def quotas(sources: list[MixInput], available: list[int], mix: MixConfig) -> list[list[int]]:
    """For each source, what it has given by the end of each stage."""
    if not mix.stages:
        return [[quota] for quota in _of_one_stage(sources, available, mix)]
    found = []
    for source, tokens in zip(sources, available, strict=True):
        shares = (
            (token_count(stage.tokens) or 0)
            * _exact(stage.weights.get(source.name, 0))
            / sum(map(_exact, stage.weights.values()))
            for stage in mix.stages.values()
        )
        found.append(list(accumulate(map(int, shares))))
        if found[-1][-1] > tokens * _exact(mix.max_epochs):
            raise RefusedError(
                f"The stages need {found[-1][-1] / tokens:.2f} passes over {source.name}, which has {tokens:,} tokens, "
                f"and mix.max_epochs is {mix.max_epochs:g}.",
                f"Lower their tokens or the weights of {source.name}, or raise mix.max_epochs.",
            )
    return found


def _of_one_stage(sources: list[MixInput], available: list[int], mix: MixConfig) -> list[int]:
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


def sampling_keys(source: MixInput, seed: int, places: Ints) -> Ints:
    """By file and row, which a purge or a new file does not change, and which the rows of a conversation share."""
    return seeded_keys(xxhash.xxh3_64_intdigest(source.name.encode(), seed), places)


@dataclass(frozen=True)
class Position:
    """After whole `passes`, and the documents whose keys are below `cut`. The figures count all that lies before it."""

    passes: int = 0
    cut: int = 0
    documents: int = 0
    tokens: int = 0
    trained: int = 0

    def copies(self, keys: Ints) -> Ints:
        return self.passes + (keys < self.cut)


@dataclass(frozen=True)
class _Stretch:
    """A task: some groups of one source."""

    groups: list[PartGroup]

    @property
    def name(self) -> str:
        return self.groups[0].name

    @property
    def cost(self) -> int:
        return sum(group.rows for group in self.groups)

    @property
    def source(self) -> int:
        return self.groups[0].source


@dataclass(frozen=True)
class PositionFinder:
    """In two readings, which keep only a histogram of the keys, and then the documents of a few of its bins."""

    work: Work
    sources: Sources
    counts: list[FilterCounts]
    mix: MixConfig

    def find(self, totals: list[list[int]]) -> Generator[Phase[Any], None, list[list[Position]]]:
        """`totals` has the figures of a whole pass over each source. Gives where each stage ends in each source."""
        measure = FIGURES.index(measure_of(self.mix))
        available = [total[measure] for total in totals]
        wanted = quotas(self.sources.inputs, available, self.mix)
        rests = [{quota % (whole or 1) for quota in own} - {0} for own, whole in zip(wanted, available, strict=True)]
        tasks = [task for source, own in enumerate(rests) if own for task in self._stretches(source)]
        counted = yield from WorkPhase(self.work, "mixing", tasks, self._histogram, TaskReceipt).run()
        before = {task.source: np.zeros((len(FIGURES), 1 + (1 << _BIN_BITS)), np.int64) for task in tasks}
        for task, receipt in zip(tasks, counted, strict=True):
            before[task.source][:, 1:] += np.cumsum(self._read(receipt), axis=1)
        bins = {
            source: {rest: int(np.searchsorted(sums[measure], rest, side="right")) - 1 for rest in rests[source]}
            for source, sums in before.items()
        }
        listed = yield from WorkPhase(self.work, "mixing exactly", tasks, partial(self._list, bins), TaskReceipt).run()

        def position(source: int, quota: int) -> Position:
            passes, rest = divmod(quota, available[source] or 1)
            figures = passes * np.array(totals[source])
            if not rest:
                return Position(passes, 0, *figures.tolist())
            own = [self._read(r) for task, r in zip(tasks, listed, strict=True) if task.source == source]
            keys, *columns = np.concatenate(own, axis=1)
            inside = np.flatnonzero(keys.view(np.uint64) >> _SHIFT == bins[source][rest])
            inside = inside[np.argsort(keys[inside])]
            sums = before[source][:, bins[source][rest], None] + [arrays.offsets_of(c[inside]) for c in columns]
            taken = int(np.searchsorted(sums[measure], rest, side="right")) - 1
            taken = int(np.searchsorted(keys[inside], keys[inside[taken]]))  # to the first row of its conversation
            return Position(passes, int(keys.view(np.uint64)[inside[taken]]), *(figures + sums[:, taken]).tolist())

        return [[position(source, quota) for quota in own] for source, own in enumerate(wanted)]

    def _stretches(self, source: int) -> Iterator[_Stretch]:
        groups = [group for group in self.sources.groups if group.source == source]
        size = max(_LEAST_TASK_DOCUMENTS, sum(group.rows for group in groups) // _MOST_TASKS)
        return map(_Stretch, in_groups(groups, lambda group: group.rows, size))

    def _read(self, receipt: TaskReceipt) -> Ints:
        return np.stack(list(map(arrays.view, self.work.read_whole(receipt.files[0]).columns)))

    def _candidates(self, task: _Stretch) -> Iterator[tuple[Ints, Ints]]:
        """The keys of the documents to train on, and their figures."""
        for group in task.groups:
            decisions = self.counts[group.number].read(self.work)
            own = np.flatnonzero(decisions.statuses == Status.TRAIN)
            keys = sampling_keys(self.sources.inputs[task.source], self.mix.seed, decisions.places[own])
            yield keys, np.stack([np.ones_like(own), decisions.lengths[own], decisions.trained[own]])

    def _histogram(self, task: _Stretch, stem: str) -> TaskReceipt:
        sums = np.zeros((len(FIGURES), 1 << _BIN_BITS), np.int64)
        for keys, figures in self._candidates(task):
            for total, values in zip(sums, figures, strict=True):
                np.add.at(total, keys >> _SHIFT, values)
        return TaskReceipt(files=[self.work.write_numbers(stem, **dict(zip(FIGURES, sums, strict=True)))])

    def _list(self, bins: dict[int, dict[int, int]], task: _Stretch, stem: str) -> TaskReceipt:
        found = []
        for keys, figures in self._candidates(task):
            own = np.isin((keys >> _SHIFT).astype(np.int64), list(bins[task.source].values()))
            found.append(np.vstack([keys[own].view(np.int64), figures[:, own]]))
        columns = dict(zip(("key", *FIGURES), np.concatenate(found, axis=1), strict=True))
        return TaskReceipt(files=[self.work.write_numbers(stem, **columns)])
