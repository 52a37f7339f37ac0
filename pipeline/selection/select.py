"""The phases that choose documents, and the choice that comes of them."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.arrays import Ints, Ragged
from pipeline.checks import token_count
from pipeline.config import MixConfig, SelectConfig
from pipeline.errors import ConfigError
from pipeline.jobs.job import Phase
from pipeline.jobs.work import Work, WorkPhase
from pipeline.selection.census import Census, CensusTaker, Fate
from pipeline.selection.documents import IDS, Documents
from pipeline.selection.mixing import LastPass, LastPassFinder, Remainder, lots, quotas
from pipeline.selection.sources import ABSENT_VALUES, PartGroup, Sources, require_column
from pipeline.stats.sources import ratio

TRAIN = "train"


class SourceFigures(msgspec.Struct, frozen=True):
    """What the train split takes of a source. `documents` counts each copy."""

    name: str
    available_tokens: int
    tokens: int
    documents: int
    epochs: float
    share: float
    validation_documents: int
    validation_tokens: int
    removed: "Removed"


class Removed(msgspec.Struct, frozen=True):
    """Counts of documents."""

    length: int = 0
    benchmark: int = 0
    exact: int = 0
    near: int = 0


@dataclass(frozen=True)
class Selection:
    sources: Sources
    options: SelectConfig
    mix: MixConfig

    def __post_init__(self) -> None:
        if self.options.split_by != "ids":
            require_column(self.sources, self.options.split_by, "select.split_by")

    @property
    def is_mixed(self) -> bool:
        return self.sources.is_mix or self.mix.tokens is not None

    def settings(self) -> dict[str, Any]:
        """The keys that are not at their defaults. With the sources' snapshots, they make the same choice again."""
        defaults = asdict(SelectConfig(validation_fraction=0.0, split_seed=0))
        changed = {key: value for key, value in asdict(self.options).items() if value != defaults[key]}
        if not self.is_mixed:
            return {"select": changed} if changed else {}
        sources = {
            s.name: {k: v for k, v in asdict(s.options).items() if k not in ("dir", "snapshot")}
            for s in self.sources.each
        }
        mix = {
            "sources": sources,
            "tokens": token_count(self.mix.tokens),
            "max_epochs": self.mix.max_epochs,
            "seed": self.mix.seed,
        }
        return {"select": changed, "mix": mix}

    def phases(self, work: Work) -> Generator[Phase[Any], None, "Choice"]:
        groups, each = self.sources.groups, self.sources.each
        censuses = list(map(Census.of_all, groups))
        if self.settings():
            census = WorkPhase(work, "selecting", groups, CensusTaker(work, self.sources, self.options), Census)
            yield census
            censuses = census.receipts()
        choice = Choice(self, work, censuses, [1] * len(each), [LastPass()] * len(each))
        for index, source in enumerate(each):
            if (
                source.options.include
                and choice.count("documents", index, Fate.NOT_INCLUDED) == source.snapshot.manifest.documents
            ):
                raise ConfigError(
                    f"mix.sources.{source.name}.include matches no document of {source.snapshot.storage.root}.",
                    "Its patterns are for the `source` column, which sources.parquet in the output lists.",
                )
        if not self.is_mixed:
            return choice
        available = [choice.count("tokens", index, Fate.TRAIN) for index in range(len(each))]
        shares = [
            divmod(quota, tokens or 1)
            for quota, tokens in zip(quotas(each, available, self.mix), available, strict=True)
        ]
        tasks = [Remainder(each[n].name, available[n], n, rest) for n, (_, rest) in enumerate(shares) if rest]
        finder = WorkPhase(work, "mixing", tasks, LastPassFinder(work, each, groups, censuses, self.mix.seed), LastPass)
        yield finder
        found = {task.source: receipt for task, receipt in zip(tasks, finder.receipts(), strict=True)}
        return replace(
            choice, passes=[whole for whole, _ in shares], last=[found.get(n, LastPass()) for n in range(len(each))]
        )


@dataclass(frozen=True)
class Taken:
    """Documents of one split. The `copy`-th of the `copies` of each, and their `positions` in their snapshot."""

    split: int
    documents: Documents
    positions: Ints
    copy: int
    copies: Ints


@dataclass(frozen=True)
class Choice:
    """The fate of each document, and for each source its whole `passes` and the `last` one."""

    selection: Selection
    work: Work
    censuses: list[Census]
    passes: list[int]
    last: list[LastPass]

    @cached_property
    def splits(self) -> list[str]:
        sources = self.selection.sources
        held_out = [f"validation_{source.name}" for source in sources.each] if sources.is_mix else ["validation"]
        return [TRAIN, *held_out] if self.selection.options.validation_fraction else [TRAIN]

    def count(self, figure: str, source: int, fate: Fate) -> int:
        pairs = zip(self.selection.sources.groups, self.censuses, strict=True)
        return sum(getattr(census, figure)[fate] for group, census in pairs if group.source == source)

    def in_split(self, figure: str, split: int) -> int:
        """Its `documents` or `tokens`."""
        if split:
            return self.count(figure, split - 1, Fate.VALIDATION)
        return sum(self._trained(figure, source) for source in range(len(self.passes)))

    def _trained(self, figure: str, source: int) -> int:
        return self.passes[source] * self.count(figure, source, Fate.TRAIN) + int(getattr(self.last[source], figure))

    def removed(self, sources: Iterable[int]) -> Removed:
        fates = (Fate.LENGTH, Fate.BENCHMARK, Fate.EXACT, Fate.NEAR)
        return Removed(*(sum(self.count("documents", source, fate) for source in sources) for fate in fates))

    def figures(self) -> list[SourceFigures]:
        total, rows = self.in_split("tokens", 0), []
        for index, source in enumerate(self.selection.sources.each):
            available, tokens = self.count("tokens", index, Fate.TRAIN), self._trained("tokens", index)
            row = SourceFigures(
                name=source.name,
                available_tokens=available,
                tokens=tokens,
                documents=self._trained("documents", index),
                epochs=ratio(tokens, available),
                share=ratio(tokens, total),
                validation_documents=self.count("documents", index, Fate.VALIDATION),
                validation_tokens=self.count("tokens", index, Fate.VALIDATION),
                removed=self.removed([index]),
            )
            rows.append(row)
        return rows

    def fates(self, group: PartGroup) -> Ints:
        found = [fates for fates, _ in self.censuses[group.number].read(self.work)]
        return np.concatenate(found) if found else np.zeros(group.rows, np.uint8)

    def read(self, group: PartGroup, about: list[str]) -> Iterator[Taken]:
        """What is taken of a group, with the number of its source as `origin`, and these columns."""
        sources, fates = self.selection.sources, self.fates(group)
        for place, rows in sources.batches(group):
            documents = _documents(rows, sources.dtypes, about).with_about(
                "origin", np.full(rows.num_rows, group.source, np.int16)
            )
            positions = np.arange(group.first + place.start, group.first + place.stop)
            drawn = lots(sources.each[group.source], self.selection.mix.seed, positions)
            copies = (fates[place] == Fate.TRAIN) * (self.passes[group.source] + (drawn < self.last[group.source].cut))
            for copy in range(int(copies.max(initial=0))):
                own = np.flatnonzero(copies > copy)
                yield Taken(0, documents.take(own), positions[own], copy, copies[own])
            if len(own := np.flatnonzero(fates[place] == Fate.VALIDATION)):
                yield Taken(1 + group.source, documents.take(own), positions[own], 0, np.ones(len(own), np.int64))


def _documents(rows: pa.RecordBatch, dtypes: dict[str, str], about: list[str]) -> Documents:
    ids = Ragged.of(rows[IDS])
    tokens = {
        name: Ragged.of(rows[name]).values.astype(dtype, copy=False)
        if name in rows.schema.names
        else np.full(len(ids.values), ABSENT_VALUES.get(name, 0), dtype)
        for name, dtype in dtypes.items()
    }
    return Documents(tokens, ids.offsets, rows.select(about))
