"""Serve the quotas of a mix's sources, so that passes are counted for each document, over all sources that have it.

Sources can be views of one output, and overlap. A *stratum* is the documents that exactly the same sources have, and is
named by those sources. With `web`, and `best` for a quarter of it, there are two: (web) and (web, best). A source that
shares nothing is a single stratum.

A `Queue` goes through a stratum in a fixed random order, again and again, and serves all its sources in turn. So no
document comes twice while its stratum has an unused one, and the queue's passes are those of its documents. A source
takes its quota from its queues like this:

1. Each whole pass over the source is one pass over each queue.
2. The rest comes from the documents that were used least so far. It is a fair sample of them: each queue gives in
   proportion to how many tokens of those it has.

Within a stage, larger sources are served first. Say that `web` has 400 tokens and a quota of 200, and `best` has 100 of
those and a quota of 80. `web` takes half of each queue. `best` then takes the other 50 tokens of its queue, and 30 once
more, which makes 1.3 passes. Had `best` been served first, `web` would have taken only 13 tokens of their shared queue,
in place of 50. The mix would then have 93 tokens of the best documents, and not 130.

Only tokens are counted here. `cuts.py` finds the documents that they stand for.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

# The indices of the sources that have some documents, in ascending order.
Stratum = tuple[int, ...]


@dataclass
class Queue:
    """Documents that are gone through in one order.

    A source that has taken nothing yet divides no queue, so a queue can have several strata. That is why adding a last
    stage with a new view leaves the earlier stages as they were.
    """

    strata: tuple[Stratum, ...]
    # The sources that it serves.
    sources: tuple[int, ...]
    # The tokens in one pass, and those that have been taken in all.
    size: int
    taken: int = 0

    @property
    def passes(self) -> Fraction:
        return Fraction(self.taken, self.size)


class Claim(NamedTuple):
    """What a source takes of a queue: the tokens from `start` up to `end`, counted through all passes."""

    source: int
    strata: tuple[Stratum, ...]
    start: int
    end: int


def queues_for(sources: Collection[int], sizes: dict[Stratum, int]) -> list[Queue]:
    """Return the queues that serve these sources. `sizes` has the tokens of each stratum."""
    strata_of: dict[tuple[int, ...], list[Stratum]] = defaultdict(list)
    for stratum in sorted(sizes):
        served = tuple(source for source in stratum if source in sources)
        if served and sizes[stratum]:
            strata_of[served].append(stratum)
    return [Queue(tuple(strata), served, sum(map(sizes.__getitem__, strata))) for served, strata in strata_of.items()]


def serve(queues: list[Queue], quotas: list[int]) -> list[Claim]:
    """Take each source's quota of tokens from the queues, which move on by that much."""
    queues_of: dict[int, list[Queue]] = defaultdict(list)
    for queue in queues:
        for source in queue.sources:
            queues_of[source].append(queue)
    size_of = {source: sum(queue.size for queue in own) for source, own in queues_of.items()}

    claims = []
    for source in sorted(size_of, key=lambda source: (-size_of[source], source)):
        passes, rest = divmod(quotas[source], size_of[source])
        for queue, share in zip(queues_of[source], _spread(rest, queues_of[source]), strict=True):
            end = queue.taken + passes * queue.size + share
            if end > queue.taken:
                claims.append(Claim(source, queue.strata, queue.taken, end))
            queue.taken = end
    return claims


def _spread(tokens: int, queues: list[Queue]) -> list[int]:
    """Divide less than one pass among the queues: from the least used documents first, and from none twice."""
    shares = [0] * len(queues)
    while tokens:
        # For each queue that has more to give: the pass that it is in.
        pass_of = {
            index: (queue.taken + shares[index]) // queue.size
            for index, queue in enumerate(queues)
            if shares[index] < queue.size
        }
        lowest_pass = min(pass_of.values())
        # Each queue in that pass offers the rest of it, but never more than one whole pass in this call.
        offers = {}
        for index in pass_of:
            if pass_of[index] == lowest_pass:
                queue = queues[index]
                up_to_end_of_pass = (lowest_pass + 1) * queue.size - queue.taken
                offers[index] = min(up_to_end_of_pass, queue.size) - shares[index]

        offered = sum(offers.values())
        wanted = min(tokens, offered)
        tokens -= wanted
        for index, offer in offers.items():
            # What one share is rounded down by goes to the later ones.
            share = wanted * offer // offered
            shares[index] += share
            wanted -= share
            offered -= offer
    return shares
