"""The figures of a selection: what it takes of each source, and what it leaves out and why.

They are the JSON of `select`, and a part of that of `pack` and `export`. Folders store them too, so the names of these
fields must never change, and a new field needs a default.
"""

from typing import TYPE_CHECKING

import msgspec

from pipeline.selection.filters import REASONS
from pipeline.selection.filters.benchmarks import BenchmarkFigures


class _CountsByReason(msgspec.Struct, frozen=True):
    def total(self) -> int:
        return sum(msgspec.structs.astuple(self))


# `Removed` counts the documents that were left out. It has a field for each reason of the registry, such as
# `removed.exact`. A type checker cannot follow a class that is built at run time, so it is given a stand-in.
if TYPE_CHECKING:

    class Removed(_CountsByReason, frozen=True):
        def __getattr__(self, reason: str) -> int: ...

else:
    Removed = msgspec.defstruct(
        "Removed", [(reason.name, int, 0) for reason in REASONS], bases=(_CountsByReason,), module=__name__
    )


class SourceFigures(msgspec.Struct, frozen=True):
    """What a selection makes of one source."""

    name: str
    # The tokens that could be trained on, after the filters, deduplication and the validation split.
    available_tokens: int
    # What is taken for training. A document that a mix repeats counts each time.
    tokens: int
    documents: int
    # The mean passes over its documents: what it and all other views of its output take of them, divided by
    # `available_tokens`.
    epochs: float
    # This source's share of the whole mix.
    share: float
    validation_documents: int
    validation_tokens: int
    removed: Removed
    removed_tokens: int = 0
    # All documents of the source, except those outside its `include` patterns.
    considered: int = 0
    # Those of `tokens` that have a loss.
    trained_tokens: int = 0
    # The documents that the quality rules on words could not judge, because their script has no spaces.
    unspaced: int = 0


class StageFigures(msgspec.Struct, frozen=True):
    """What one stage of a mix takes of each source."""

    name: str
    sources: list[SourceFigures]


class RuleFigures(msgspec.Struct, frozen=True):
    """One match of a filter, such as a condition or a domain, and how many documents it was the first to leave out."""

    reason: str
    match: str
    removed: int


class SelectFigures(msgspec.Struct, frozen=True, kw_only=True):
    """The whole selection. A document that several sources have counts for each of them."""

    sources: list[SourceFigures] = []
    removed: Removed = Removed()
    benchmarks: list[BenchmarkFigures] = []
    rules: list[RuleFigures] = []
    stages: list[StageFigures] = []
