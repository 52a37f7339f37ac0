"""The phases that choose documents, and the selection that comes of them."""

from collections import Counter
from collections.abc import Collection, Generator, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.checks import token_count
from pipeline.config import MixConfig, SelectConfig
from pipeline.errors import ConfigError, plural, redact
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import Work, WorkPhase
from pipeline.output.columns import IDS
from pipeline.selection.benchmarks import Benchmarks, Index
from pipeline.selection.dedup.duplicates import Duplicates
from pipeline.selection.dedup.signatures import sign
from pipeline.selection.documents import Documents
from pipeline.selection.filters import Filter, make_filters
from pipeline.selection.held_out import Counting, HeldOut, Memory
from pipeline.selection.mixing import LastPass, LastPassFinder, Remainder, quotas, sampling_keys
from pipeline.selection.sources import PartGroup, Sources, require_column
from pipeline.selection.statuses import STATUS_OF, FilterCounts, Status, apply_filters
from pipeline.stats.model import REASONS, Removed, SelectFigures, SourceFigures
from pipeline.stats.sources import ratio
from pipeline.storage.parts import Part

TRAIN = "train"


@dataclass(frozen=True)
class SelectionSpec:
    sources: Sources
    options: SelectConfig
    mix: MixConfig

    @cached_property
    def benchmarks(self) -> Benchmarks | None:
        return Benchmarks.of(self.options) if self.options.benchmarks else None

    def __post_init__(self) -> None:
        if self.options.split_by != "ids":
            require_column(self.sources, self.options.split_by, "select.split_by")
        if self.options.benchmarks or self.options.dedup_mode == "near":
            for source in self.sources.inputs:
                source.require_comparable()

    @property
    def is_mixed(self) -> bool:
        return self.sources.is_mix or self.mix.tokens is not None

    def settings(self) -> dict[str, Any]:
        """The keys that are not at their defaults. With the sources' snapshots, they make the same selection again."""
        defaults = asdict(SelectConfig())
        options = asdict(replace(self.options, dir=None, dedup=self.options.dedup_mode))
        del options["max_lost_fraction"]
        changed = {key: value for key, value in options.items() if value != defaults[key]}
        if self.benchmarks:
            changed["benchmarks"] = list(map(redact, self.benchmarks.paths))
            changed["benchmark_digests"] = self.benchmarks.digests
        settings: dict[str, Any] = {"select": changed} if changed or self.is_mixed else {}
        if self.sources.limit:
            settings |= asdict(self.sources.limit)
        if not self.is_mixed:
            return settings
        sources = {
            s.name: {k: v for k, v in asdict(s.options).items() if k not in ("dir", "snapshot")}
            for s in self.sources.inputs
        }
        mix = {
            "sources": sources,
            "tokens": token_count(self.mix.tokens),
            "max_epochs": self.mix.max_epochs,
            "seed": self.mix.seed,
        }
        return settings | {"mix": mix}

    def phases(self, work: Work, memory: Memory | None) -> Generator[Phase[Any], None, "Selection"]:
        """Without a `memory`, the folder holds nothing out for good."""
        inputs = self.sources.inputs
        filters = yield from make_filters(work, self.sources, self.options, self.benchmarks)
        counts, held_out = yield from self._decide(work, filters, memory or Memory(SelectConfig()))
        by_reason = {filter.reason: filter for filter in filters}
        whole = [1] * len(inputs), [LastPass()] * len(inputs)
        selection = Selection(self, work, by_reason, counts, held_out if memory else None, *whole)
        for number, source in enumerate(inputs):
            if limit := self.sources.limit:
                lengths = selection.too_long(number)
                limit.check(source.name, lengths, selection.considered(number) - lengths.total())
            if source.options.include and not selection.considered(number):
                raise ConfigError(
                    f"mix.sources.{source.name}.include matches no document of {source.snapshot.storage.root}.",
                    "Its patterns are for the `source` column, which sources.parquet in the output lists.",
                )
            if source.options.weight and not selection.count("tokens", number, Status.TRAIN):
                raise ConfigError(
                    f"The source {source.name} has a weight, and no tokens to train on: {selection.why_empty(number)}.",
                    "Of a set of copies, the one in the first source stays. Check their order, and the select.* keys.",
                )
        return (yield from self._mix(selection)) if self.is_mixed else selection

    def _mix(self, selection: "Selection") -> Generator[Phase[Any], None, "Selection"]:
        inputs = self.sources.inputs
        available = [selection.count("tokens", number, Status.TRAIN) for number in range(len(inputs))]
        wanted = quotas(inputs, available, self.mix)
        shares = [divmod(quota, tokens or 1) for quota, tokens in zip(wanted, available, strict=True)]
        tasks = [Remainder(inputs[n].name, available[n], n, rest) for n, (_, rest) in enumerate(shares) if rest]
        finder = LastPassFinder(selection.work, inputs, self.sources.groups, selection.counts, self.mix.seed)
        receipts = yield from WorkPhase(selection.work, "mixing", tasks, finder, LastPass).run()
        found = {task.source: receipt for task, receipt in zip(tasks, receipts, strict=True)}
        last = [found.get(number, LastPass()) for number in range(len(inputs))]
        return replace(selection, passes=[whole for whole, _ in shares], last=last)

    def _decide(
        self, work: Work, filters: list[Filter], memory: Memory
    ) -> Generator[Phase[Any], None, tuple[list[FilterCounts], Part | None]]:
        groups = self.sources.groups
        holds_out = bool(self.options.validation_fraction or memory.options.validation_fraction or memory.file)
        if not groups or not (holds_out or self.settings()):
            return list(map(FilterCounts.of_all, groups)), None
        task = partial(apply_filters, work, self.sources, filters, self.options, keyed=holds_out)
        counts = yield from WorkPhase(work, "selecting", groups, task, FilterCounts).run()
        deduplicate = partial(self._deduplicate, work)
        if holds_out:
            return (yield from HeldOut(work, self.sources, self.options, memory, counts).phases(deduplicate))
        return (yield from deduplicate(counts)), None

    def _deduplicate(self, work: Work, counts: list[FilterCounts]) -> Counting:
        if self.options.dedup_mode == "off":
            return counts
        is_near = self.options.dedup_mode == "near"
        signatures = yield from sign(work, self.sources, ["near", "exact"] if is_near else ["exact"])
        duplicates = Duplicates(work, self.sources, signatures, counts)
        return (yield from duplicates.remove(self.options.similarity if is_near else None))


@dataclass(frozen=True)
class SelectedBatch:
    """Documents of one split. The `copy`-th of the `copies` of each, and their `positions` in their snapshot."""

    split: int
    documents: Documents
    positions: Ints
    copy: int
    copies: Ints


@dataclass(frozen=True)
class Selection:
    """The status of each document, and for each source its whole `passes` and the `last` one.

    `held_out` is the file by which the folder will remember its split.
    """

    spec: SelectionSpec
    work: Work
    filters: dict[str, Filter]
    counts: list[FilterCounts]
    held_out: Part | None
    passes: list[int]
    last: list[LastPass]

    @cached_property
    def splits(self) -> list[str]:
        sources = self.spec.sources
        held_out = [f"validation_{source.name}" for source in sources.inputs] if sources.is_mix else ["validation"]
        return [TRAIN, *held_out] if self.spec.options.validation_fraction else [TRAIN]

    @property
    def index(self) -> Index | None:
        return next((filter for filter in self.filters.values() if isinstance(filter, Index)), None)

    def matches(self, reason: str) -> Counter[int]:
        return sum((Counter(counted.matches.get(reason, {})) for counted in self.counts), Counter())

    def too_long(self, source: int) -> Counter[int]:
        """The lengths of its rows that do not fit a pack's."""
        lengths: Counter[int] = Counter()
        for group, counted in zip(self.spec.sources.groups, self.counts, strict=True):
            lengths.update(counted.matches.get("length", {}) if group.source == source else {})
        del lengths[0]
        return lengths

    def count(self, figure: str, source: int, status: int) -> int:
        pairs = zip(self.spec.sources.groups, self.counts, strict=True)
        return sum(getattr(counted, figure)[status] for group, counted in pairs if group.source == source)

    def considered(self, source: int) -> int:
        documents = self.spec.sources.inputs[source].snapshot.manifest.rows
        return documents - self.count("documents", source, Status.NOT_INCLUDED)

    def why_empty(self, source: int) -> str:
        counts = {words: self.count("documents", source, STATUS_OF[reason]) for reason, words in REASONS.items()}
        counts["held out"] = self.count("documents", source, Status.VALIDATION)
        causes = "".join(f", {count:,} {words}" for words, count in counts.items() if count)
        return f"{self.spec.sources.inputs[source].name} has {plural(self.considered(source), 'document')}{causes}"

    def in_split(self, figure: str, split: int) -> int:
        """Its `documents` or `tokens`."""
        if split:
            return self.count(figure, split - 1, Status.VALIDATION)
        return sum(self._trained(figure, source) for source in range(len(self.passes)))

    def _trained(self, figure: str, source: int) -> int:
        return self.passes[source] * self.count(figure, source, Status.TRAIN) + int(getattr(self.last[source], figure))

    def _removed(self, sources: Collection[int]) -> Removed:
        return Removed(**{r: sum(self.count("documents", n, STATUS_OF[r]) for n in sources) for r in STATUS_OF})

    def figures(self) -> SelectFigures:
        total = self.in_split("tokens", 0)
        rows = []
        for number, source in enumerate(self.spec.sources.inputs):
            available = self.count("tokens", number, Status.TRAIN)
            tokens = self._trained("tokens", number)
            row = SourceFigures(
                name=source.name,
                available_tokens=available,
                tokens=tokens,
                documents=self._trained("documents", number),
                epochs=ratio(tokens, available),
                share=ratio(tokens, total),
                validation_documents=self.count("documents", number, Status.VALIDATION),
                validation_tokens=self.count("tokens", number, Status.VALIDATION),
                removed=self._removed([number]),
                removed_tokens=sum(self.count("tokens", number, status) for status in STATUS_OF.values()),
                considered=self.considered(number),
            )
            rows.append(row)
        benchmarks = self.index.figures(self.matches("benchmark")) if self.index else []
        return SelectFigures(sources=rows, removed=self._removed(range(len(rows))), benchmarks=benchmarks)

    def statuses(self, group: PartGroup) -> Ints:
        return self.counts[group.number].read(self.work).statuses

    def read(self, group: PartGroup, metadata: list[str]) -> Iterator[SelectedBatch]:
        """What is taken of a group, with the number of its source as `origin`, and these columns."""
        sources = self.spec.sources
        statuses = self.statuses(group)
        for place, rows in sources.batches(group):
            documents = _documents(rows, sources, group.source, metadata).with_metadata(
                "origin", np.full(rows.num_rows, group.source, np.int16)
            )
            positions = np.arange(group.first + place.start, group.first + place.stop)
            drawn = sampling_keys(sources.inputs[group.source], self.spec.mix.seed, positions)
            copies = (statuses[place] == Status.TRAIN) * (
                self.passes[group.source] + (drawn < self.last[group.source].cut)
            )
            for copy in range(int(copies.max(initial=0))):
                own = np.flatnonzero(copies > copy)
                yield SelectedBatch(0, documents.take(own), positions[own], copy, copies[own])
            if len(own := np.flatnonzero(statuses[place] == Status.VALIDATION)):
                yield SelectedBatch(
                    1 + group.source, documents.take(own), positions[own], 0, np.ones(len(own), np.int64)
                )


def _documents(rows: pa.RecordBatch, sources: Sources, source: int, metadata: list[str]) -> Documents:
    ids = Ragged.of(rows[IDS])
    tokens = {IDS: ids.values.astype(sources.dtypes[IDS], copy=False)}
    for column in sources.columns:
        if column in sources.inputs[source].encoder.columns:
            tokens[column.name] = Ragged.of(rows[column.name]).values
        else:
            tokens[column.name] = np.full(len(ids.values), column.absent, column.dtype)
    lengths = sources.lengths(rows, sources.inputs[source])
    if lengths.sum() < len(ids.values):
        is_kept = arrays.ranks(ids.lengths) < np.repeat(lengths, ids.lengths)
        tokens = {name: values[is_kept] for name, values in tokens.items()}
    return Documents(tokens, arrays.offsets_of(lengths), rows.select(metadata))
