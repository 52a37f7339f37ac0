"""What is to be selected, and the steps that select it. `select`, `pack` and `export` all start with these.

1. **Filter.** Each document gets a status from its own content: train, validation (by the hash split), or the reason
   to leave it out. See `statuses.py`.
2. **Deduplicate.** Copies are found among the documents that are left. See `dedup/`.
3. **Hold out.** Copies of validation documents, and those of earlier results, are kept out of train. See `held_out.py`.
4. **Mix.** The weights and budgets decide how much of each source each stage takes. See `mixing.py`.

A step that the settings do not ask for is skipped. None of them copies tokens: the result, a `Selection`, has a few
numbers for each document, and says which rows of the sources to read.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from pipeline.config import MixConfig, MixSource, SelectConfig
from pipeline.config.checks import token_count
from pipeline.errors import ConfigError, RefusedError, some
from pipeline.execution.work import Work
from pipeline.selection.dedup.duplicates import find_duplicates
from pipeline.selection.filters import configure_filters
from pipeline.selection.filters.filter import Filter
from pipeline.selection.held_out import HeldOut
from pipeline.selection.holdout_ledger import HoldoutLedger
from pipeline.selection.mixing import FIGURES, Position, PositionFinder
from pipeline.selection.select import Selection
from pipeline.selection.sources import FOLDER, Sources
from pipeline.selection.statuses import STATUS_OF, FilterCounts, Status, apply_filters
from pipeline.storage.parts import Part


@dataclass(frozen=True)
class SelectionSpec:
    """The sources and the settings of a selection. Creating it checks that the sources have what the settings need."""

    sources: Sources
    options: SelectConfig
    mix: MixConfig

    def __post_init__(self) -> None:
        options = self.options
        for source in self.sources.inputs:
            source.require_column(options.split_by, f"select.split_by={options.split_by}, and", also=("ids",))
            if options.dedup_by is not None:
                source.require_column(options.dedup_by, f"select.dedup_by={options.dedup_by}, and", also=(FOLDER,))
            if options.dedup_mode == "near":
                source.reader.require_words()

    def select(self, work: Work, ledger: HoldoutLedger | None) -> Selection:
        """Run the steps. `ledger` says what the folder has held out before. It is None if nobody trains on it."""
        sources = self.sources
        filters = [each_filter.prepare(work, sources) for each_filter in self.filters]
        holds_out = bool(self.options.validation_fraction or (ledger and ledger.holds_anything_out))
        if sources.groups and (filters or holds_out or self.settings() or sources.unsplittable):
            filter_group = partial(apply_filters, work, sources, filters, self.options, keyed=holds_out)
            filtered = work.map("selecting", sources.groups, filter_group, FilterCounts)
            counts, new_ledger = self._deduplicate_and_hold_out(work, filtered, ledger, holds_out=holds_out)
        else:  # Every document is trained on, so none has to be read.
            counts = filtered = [FilterCounts.of_all(group) for group in sources.groups]
            new_ledger = None
        selection = Selection(
            sources=sources,
            options=self.options,
            mix=self.mix,
            work=work,
            filters={each_filter.reason.name: each_filter for each_filter in filters},
            counts=counts,
            unspaced=[counted.unspaced for counted in filtered],
            held_out=new_ledger,
            ends=[],
        )
        for number in range(len(sources.inputs)):
            self._refuse_if_emptied(selection, number)
        return replace(selection, ends=self._stage_ends(selection))

    def _deduplicate_and_hold_out(
        self, work: Work, filtered: list[FilterCounts], ledger: HoldoutLedger | None, *, holds_out: bool
    ) -> tuple[list[FilterCounts], Part | None]:
        """Return the final counts of each group of parts, and the file of the folder's new ledger, if it needs one."""
        duplicates = None
        if self.options.dedup_mode != "off":
            duplicates = find_duplicates(work, self.sources, filtered, self.options)
        if not holds_out:
            return (duplicates.remove() if duplicates else filtered), None
        held_out = HeldOut(work, self.sources, self.options, ledger or HoldoutLedger.empty(), filtered, duplicates)
        holdouts = held_out.hold_out()  # This also stores which documents are copies.
        counts = [counted for holdout in holdouts for counted in holdout.recount.counts]
        return counts, (held_out.write_ledger(holdouts) if ledger else None)

    def _stage_ends(self, selection: Selection) -> list[list[Position]]:
        """Return, for each source, where each stage ends. Without a mix, the one stage is one pass over the source."""
        totals = []
        for number in range(len(self.sources.inputs)):
            totals.append([selection.count(figure, number, Status.TRAIN) for figure in FIGURES])
        if self.is_mixed:
            return PositionFinder(selection.work, self.sources, selection.counts, self.mix).find(totals)
        return [[Position(1, 0, *total)] for total in totals]

    def _refuse_if_emptied(self, selection: Selection, number: int) -> None:
        """Refuse settings that leave nothing of the source with this number, and say which setting it is."""
        source = self.sources.inputs[number]
        considered = selection.considered(number)
        if limit := self.sources.limit:
            too_long = selection.too_long(number)
            limit.check(source.name, too_long, considered - too_long.total())
        if source.options.include and not considered:
            raise ConfigError(
                f"mix.sources.{source.name}.include matches no document of {source.snapshot.storage.root}.",
                "Its patterns are for the `source` column, which sources.parquet in the output lists.",
            )
        filtered_out = sum(selection.count("documents", number, STATUS_OF[reason]) for reason in selection.filters)
        if filtered_out == considered:
            failed = [f"{rule.match} ({rule.removed:,})" for rule in selection.rules([number]) if rule.removed]
            if failed:
                raise RefusedError(
                    f"The filters leave nothing: {selection.why_empty(number)}. They failed on: {some(failed)}.",
                    "Check the select.* keys that these rules come from. Nothing was replaced.",
                )
        weights = [source.options.weight, *(stage.weights.get(source.name) for stage in self.mix.stages.values())]
        if any(weights) and not selection.count("tokens", number, Status.TRAIN):
            raise ConfigError(
                f"The source {source.name} has a weight, and no tokens to train on: {selection.why_empty(number)}.",
                "Of a set of copies, the one in the first source stays. Check their order, and the select.* keys.",
            )

    @cached_property
    def filters(self) -> list[Filter]:
        """The filters that the keys switch on."""
        return configure_filters(self.sources, self.options)

    @property
    def is_mixed(self) -> bool:
        """Whether there are named sources or a token budget. A budget makes a mix even of a single output."""
        return self.sources.is_mix or self.mix.tokens is not None

    def settings(self) -> dict[str, Any]:
        """Return the settings that, with the sources' snapshots, make the same selection again.

        A result stores them, and is up to date as long as they are the same. Keys at their defaults are left out, so
        that a release with a new key does not outdate every result.
        """
        settings: dict[str, Any] = {}
        select_settings = self._select_settings()
        if select_settings or self.is_mixed:
            settings["select"] = select_settings
        if self.sources.limit:
            settings |= asdict(self.sources.limit)
        if self.is_mixed:
            settings["mix"] = self._mix_settings()
        return settings

    def _select_settings(self) -> dict[str, Any]:
        defaults = asdict(SelectConfig())
        options = asdict(replace(self.options, dir=None, dedup=self.options.dedup_mode))
        del options["max_lost_fraction"]  # It decides whether a result is published, and not what is in it.
        settings = {key: value for key, value in options.items() if value != defaults[key]}
        for each_filter in self.filters:
            settings |= each_filter.settings()
        return settings

    def _mix_settings(self) -> dict[str, Any]:
        mix = self.mix
        settings: dict[str, Any] = {
            "sources": {source.name: _source_settings(source.options) for source in self.sources.inputs},
            "tokens": token_count(mix.tokens),
            "max_epochs": mix.max_epochs,
            "seed": mix.seed,
        }
        if mix.stages:
            settings["stages"] = [
                {"name": name, **asdict(stage), "tokens": token_count(stage.tokens)}
                for name, stage in mix.stages.items()
            ]
        if mix.by != MixConfig.by:
            settings["by"] = mix.by
        return settings


def _source_settings(options: MixSource) -> dict[str, Any]:
    settings: dict[str, Any] = {"include": options.include, "weight": options.weight, "epochs": options.epochs}
    if options.where:
        settings["where"] = options.where
    if options.quality is not None:
        settings["quality"] = options.quality
    return settings
