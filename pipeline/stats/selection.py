"""The figures of a selection, which `select` prints and every pack and export records."""

import msgspec

# Why a document can be left out, in the order of the steps, each with its words for a report.
REASONS = {
    "length": "too short or long",
    "benchmark": "benchmark leaks",
    "exact": "exact copies",
    "near": "near copies",
}


class Removed(msgspec.Struct, frozen=True):
    """Counts of documents, by reason."""

    length: int = 0
    benchmark: int = 0
    exact: int = 0
    near: int = 0


class SourceFigures(msgspec.Struct, frozen=True):
    """What the train split takes of a source. `documents` counts each copy, and `considered` all that it offers."""

    name: str
    available_tokens: int
    tokens: int
    documents: int
    epochs: float
    share: float
    validation_documents: int
    validation_tokens: int
    removed: Removed
    removed_tokens: int = 0
    considered: int = 0


class BenchmarkFigures(msgspec.Struct):
    """One file. `unchecked` counts its strings that are too short to look for, and `removed` the documents."""

    name: str
    items: int = 0
    strings: int = 0
    unchecked: int = 0
    removed: int = 0


class SelectFigures(msgspec.Struct, frozen=True, kw_only=True):
    sources: list[SourceFigures] = []
    removed: Removed = Removed()
    benchmarks: list[BenchmarkFigures] = []
