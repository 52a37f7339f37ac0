"""Decide which documents each stage of a mix takes from each source.

1. `quotas.py` turns the weights and budgets into the tokens that each stage wants of each source.
2. `strata.py` serves those quotas from queues of documents, stage by stage. A queue goes on where it stopped, so a
   stage gets the documents that earlier ones have not used.
3. `cuts.py` finds the documents at which each such claim starts and ends.

The result is a `Mixture`. It is a few numbers for each claim, from which any task can tell how often a stage has a
document. A document's place in its queue comes from a hash of its file and row. A purge or a new file changes no other
document's hash, and all rows of one conversation have the same, so they are taken together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import xxhash

from pipeline.arrays import Ints
from pipeline.config import MixConfig
from pipeline.execution.work import Work
from pipeline.selection.cuts import CutFinder, Point, Position, SampledDocuments
from pipeline.selection.documents import seeded_keys
from pipeline.selection.quotas import quotas, refuse_too_many_passes
from pipeline.selection.sources import Sources
from pipeline.selection.statuses import FIGURES, CountsByGroup
from pipeline.selection.strata import Claim, Queue, Stratum, queues_for, serve


class Portion(NamedTuple):
    """What one stage takes of one stratum, for one source: all that lies between two positions."""

    stage: int
    source: int
    stratum: Stratum
    start: Position
    end: Position

    def count(self, figure: str) -> int:
        return int(getattr(self.end, figure) - getattr(self.start, figure))


@dataclass(frozen=True)
class Mixture:
    """What each stage takes."""

    portions: list[Portion]
    # The seed of each stratum's sampling keys.
    seeds: dict[Stratum, int]
    # For each stage, the tokens that it wants of each source. Whole documents make a portion a little less or more.
    quotas: list[list[int]]

    @classmethod
    def of_one_pass(cls, sources: Sources, pooled: CountsByGroup) -> Self:
        """Return the mixture of a selection that has no mix: one stage takes each document of its only source once."""
        portions = []
        for stratum, figures in _totals(sources, pooled).items():
            after_one_pass = Position(passes=1, **dict(zip(FIGURES, figures.tolist(), strict=True)))
            portions.append(Portion(0, 0, stratum, Position(), after_one_pass))
        return cls(portions, seeds={(0,): 0}, quotas=[[sum(portion.count("tokens") for portion in portions)]])

    def copies(self, source: int, stratum: Stratum, position_keys: Ints) -> Iterator[tuple[int, Ints]]:
        """Yield each stage in which a source takes of a stratum, and how often that has each of these documents."""
        portions = [portion for portion in self.portions if (portion.source, portion.stratum) == (source, stratum)]
        if portions:
            keys = seeded_keys(self.seeds[stratum], position_keys)
            for portion in portions:
                yield portion.stage, portion.end.copies(keys) - portion.start.copies(keys)


def measure_of(mix: MixConfig) -> str:
    """Return which of the `FIGURES` the weights and the budget count."""
    return "trained" if mix.by == "trained_tokens" else "tokens"


def find_mixture(work: Work, sources: Sources, pooled: CountsByGroup, mix: MixConfig) -> Mixture:
    """Run the steps of the module's description."""
    totals = _totals(sources, pooled)
    measure = FIGURES.index(measure_of(mix))
    sizes = {stratum: int(figures[measure]) for stratum, figures in totals.items()}
    stage_quotas = quotas(sources.inputs, sizes, mix)
    seeds = _seeds(sources, list(totals), stage_quotas, mix.seed)
    finder = CutFinder(SampledDocuments(work, sources, pooled, seeds), totals, measure)

    claims: list[tuple[int, Claim]] = []
    queues: list[Queue] = []
    used_sources: set[int] = set()
    for stage, quota_of_source in enumerate(stage_quotas):
        used_sources.update(source for source, quota in enumerate(quota_of_source) if quota)
        # A source that this stage is the first to use may divide a queue. So the queues are made anew for each stage,
        # and each goes on from where its documents' earlier queue has stopped.
        earlier_queue_of = {stratum: queue for queue in queues for stratum in queue.strata}
        queues = queues_for(used_sources, sizes)
        for queue in queues:
            earlier = earlier_queue_of.get(queue.strata[0])
            if earlier and earlier.strata == queue.strata:
                queue.taken = earlier.taken
            elif earlier:
                # A new view has divided the queue. Only the documents can say how much each half has given so far.
                reached = Point(earlier.strata, earlier.taken)
                finder.search([reached, *_points_of(claims)])
                positions = [finder.position(reached, stratum) for stratum in queue.strata]
                queue.taken = sum(getattr(position, measure_of(mix)) for position in positions)
        claims += [(stage, claim) for claim in serve(queues, quota_of_source)]
    refuse_too_many_passes(queues, sources.inputs, mix)

    finder.search(_points_of(claims))
    portions = []
    for stage, claim in claims:
        for stratum in claim.strata:
            start = finder.position(Point(claim.strata, claim.start), stratum)
            end = finder.position(Point(claim.strata, claim.end), stratum)
            portions.append(Portion(stage, claim.source, stratum, start, end))
    return Mixture(portions, seeds, stage_quotas)


def _totals(sources: Sources, pooled: CountsByGroup) -> dict[Stratum, Ints]:
    """Return the `FIGURES` of one pass over each stratum."""
    totals: dict[Stratum, Ints] = {}
    for group in sources.original_groups:
        for stratum, figures in pooled[group.number].by_stratum(group).items():
            if any(figures):
                totals[stratum] = totals.get(stratum, 0) + np.array(figures, np.int64)
    return totals


def _seeds(sources: Sources, strata: list[Stratum], stage_quotas: list[list[int]], seed: int) -> dict[Stratum, int]:
    """Seed each stratum by the name of the first source that takes of it, so that a later stage changes no order."""
    in_order_of_use = [source for own in stage_quotas for source, quota in enumerate(own) if quota]
    seeds = {}
    for stratum in strata:
        first = next((source for source in in_order_of_use if source in stratum), stratum[0])
        seeds[stratum] = xxhash.xxh3_64_intdigest(sources.inputs[first].name.encode(), seed)
    return seeds


def _points_of(claims: list[tuple[int, Claim]]) -> Iterator[Point]:
    for _, claim in claims:
        yield Point(claim.strata, claim.start)
        yield Point(claim.strata, claim.end)
