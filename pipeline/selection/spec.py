"""What is to be selected, and the phases that do it, in their order."""

from collections.abc import Generator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from pipeline.checks import token_count
from pipeline.config import MixConfig, MixSource, SelectConfig
from pipeline.errors import ConfigError, RefusedError, redact, some
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import Work, WorkPhase
from pipeline.selection.dedup.duplicates import Duplicates
from pipeline.selection.filters import Filters
from pipeline.selection.held_out import Counting, HeldOut, Memory
from pipeline.selection.mixing import FIGURES, Position, PositionFinder
from pipeline.selection.select import Selection
from pipeline.selection.signatures import sign
from pipeline.selection.sources import FOLDER, Sources
from pipeline.selection.statuses import STATUS_OF, FilterCounts, Status, apply_filters

_BY_RULE = ("where", "domain", "quality")


@dataclass(frozen=True)
class SelectionSpec:
    sources: Sources
    options: SelectConfig
    mix: MixConfig

    def __post_init__(self) -> None:
        options = self.options
        for source in self.sources.inputs:
            source.require_column(options.split_by, f"select.split_by={options.split_by}, and", also=("ids",))
            if options.dedup_by is not None:
                source.require_column(options.dedup_by, f"select.dedup_by={options.dedup_by}, and", also=(FOLDER,))
            if options.benchmarks or options.dedup_mode == "near":
                source.require_comparable()

    @cached_property
    def filters(self) -> Filters:
        return Filters.of(self.sources, self.options)

    @property
    def is_mixed(self) -> bool:
        return self.sources.is_mix or self.mix.tokens is not None

    def settings(self) -> dict[str, Any]:
        """The keys that are not at their defaults. With the sources' snapshots, they make the same selection again."""
        defaults = asdict(SelectConfig())
        options = asdict(replace(self.options, dir=None, dedup=self.options.dedup_mode))
        del options["max_lost_fraction"]
        changed = {key: value for key, value in options.items() if value != defaults[key]}
        if benchmarks := self.filters.benchmarks:
            changed |= {"benchmarks": list(map(redact, benchmarks.paths)), "benchmark_digests": benchmarks.digests}
        if domains := self.filters.domains:
            changed |= {"blocked_domains": redact(domains.path), "domain_digests": domains.digest}
        settings: dict[str, Any] = {"select": changed} if changed or self.is_mixed else {}
        if self.sources.limit:
            settings |= asdict(self.sources.limit)
        return settings | {"mix": self._mix_settings()} if self.is_mixed else settings

    def _mix_settings(self) -> dict[str, Any]:
        def of_source(options: MixSource) -> dict[str, Any]:
            own = {"include": options.include, "weight": options.weight, "epochs": options.epochs}
            own |= {"where": options.where} if options.where else {}
            return own if options.quality is None else own | {"quality": options.quality}

        mix = self.mix
        stages = [{"name": name} | asdict(s) | {"tokens": token_count(s.tokens)} for name, s in mix.stages.items()]
        return {
            "sources": {source.name: of_source(source.options) for source in self.sources.inputs},
            "tokens": token_count(mix.tokens),
            "max_epochs": mix.max_epochs,
            "seed": mix.seed,
            **({"stages": stages} if stages else {}),
            **({"by": mix.by} if mix.by != MixConfig.by else {}),
        }

    def phases(self, work: Work, memory: Memory | None) -> Generator[Phase[Any], None, Selection]:
        """Without a `memory`, the folder holds nothing out for good."""
        sources = self.sources
        filters, measures = yield from self.filters.prepare(work)
        known = memory or Memory(SelectConfig())
        holds_out = bool(self.options.validation_fraction or known.options.validation_fraction or known.file)
        counts = filtered = list(map(FilterCounts.of_all, sources.groups))
        held_out = None
        if sources.groups and (holds_out or self.settings() or sources.uncut):
            task = partial(apply_filters, work, sources, filters, measures, self.options, keyed=holds_out)
            filtered = yield from WorkPhase(work, "selecting", sources.groups, task, FilterCounts).run()
            deduplicate = partial(self._deduplicate, work)
            if holds_out:
                counts, held_out = yield from HeldOut(work, sources, self.options, known, filtered).phases(deduplicate)
            else:
                counts = yield from deduplicate(filtered)
        selection = Selection(
            sources=sources,
            options=self.options,
            mix=self.mix,
            work=work,
            filters={filter.reason: filter for filter in filters},
            measures=measures,
            counts=counts,
            unspaced=[counted.unspaced for counted in filtered],
            held_out=held_out if memory else None,
            ends=[],
        )
        self._refuse_emptied(selection)
        totals = [[selection.count(name, n, Status.TRAIN) for name in FIGURES] for n in range(len(sources.inputs))]
        if self.is_mixed:
            return replace(selection, ends=(yield from PositionFinder(work, sources, counts, self.mix).find(totals)))
        return replace(selection, ends=[[Position(1, 0, *total)] for total in totals])

    def _refuse_emptied(self, selection: Selection) -> None:
        for number, source in enumerate(self.sources.inputs):
            considered = selection.considered(number)
            removed = {reason: selection.count("documents", number, status) for reason, status in STATUS_OF.items()}
            if limit := self.sources.limit:
                lengths = selection.too_long(number)
                limit.check(source.name, lengths, considered - lengths.total())
            if source.options.include and not considered:
                raise ConfigError(
                    f"mix.sources.{source.name}.include matches no document of {source.snapshot.storage.root}.",
                    "Its patterns are for the `source` column, which sources.parquet in the output lists.",
                )
            if any(map(removed.get, _BY_RULE)) and considered == sum(map(removed.__getitem__, ("length", *_BY_RULE))):
                rules = some(f"{rule.match} ({rule.removed:,})" for rule in selection.rules([number]) if rule.removed)
                raise RefusedError(
                    f"The filters leave nothing: {selection.why_empty(number)}. They failed on: {rules}.",
                    "Check select.where, select.blocked_domains and select.quality. Nothing was replaced.",
                )
            is_wanted = source.options.weight or any(s.weights.get(source.name) for s in self.mix.stages.values())
            if is_wanted and not selection.count("tokens", number, Status.TRAIN):
                raise ConfigError(
                    f"The source {source.name} has a weight, and no tokens to train on: {selection.why_empty(number)}.",
                    "Of a set of copies, the one in the first source stays. Check their order, and the select.* keys.",
                )

    def _deduplicate(self, work: Work, counts: list[FilterCounts]) -> Counting:
        if self.options.dedup_mode == "off":
            return counts
        is_near = self.options.dedup_mode == "near"
        signatures = yield from sign(work, self.sources, ["near", "exact"] if is_near else ["exact"], "signing")
        duplicates = Duplicates(work, self.sources, signatures, counts)
        return (yield from duplicates.remove(self.options.similarity if is_near else None))
