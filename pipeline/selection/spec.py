"""What is to be selected, and the steps that select it. `select`, `pack` and `export` all start with these.

1. **Filter.** Each document gets a status from its own content: train, validation (by the hash split), or the reason
   to leave it out. See `filtering.py`.
2. **Deduplicate.** Copies are found among the documents that are left. See `dedup/`.
3. **Hold out.** Copies of validation documents, and those of earlier results, are kept out of train. See `held_out.py`.
4. **Mix.** The weights and budgets decide how much of each source each stage takes. See `mixing.py`.

Before those, one pass over the tokens computes what the steps need of each document's words. See `signatures.py`.
Sources that are views of one output share the last three steps, which therefore meet each stored row once.

A step that the settings do not ask for is skipped. None of them copies tokens: the result, a `Selection`, has a few
numbers for each document, and says which rows of the sources to read.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from pipeline.config import MixConfig, MixSource, SelectConfig
from pipeline.config.checks import token_count
from pipeline.errors import ConfigError, RefusedError, some
from pipeline.execution.work import Work
from pipeline.selection.dedup.best import require_field
from pipeline.selection.dedup.duplicates import find_duplicates
from pipeline.selection.dedup.signers import NearSigner, dedup_signers
from pipeline.selection.filtering import Filtering
from pipeline.selection.filters import configure_filters
from pipeline.selection.filters.filter import Filter
from pipeline.selection.held_out import HeldOut
from pipeline.selection.holdout_ledger import HoldoutLedger
from pipeline.selection.mixing import Mixture, find_mixture
from pipeline.selection.select import Selection
from pipeline.selection.signatures import Signatures, Signer, sign
from pipeline.selection.sources import FOLDER, Sources
from pipeline.selection.split import AUTO, TOKEN_IDS, HashSplit
from pipeline.selection.statuses import STATUS_OF, CountsByGroup, FilterCounts, Status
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
            source.require_column(options.split_by, f"select.split_by={options.split_by}, and", also=(AUTO, TOKEN_IDS))
            if options.dedup_by is not None:
                source.require_column(options.dedup_by, f"select.dedup_by={options.dedup_by}, and", also=(FOLDER,))
            if options.dedup_mode == "near":
                source.reader.require_words()
        if options.keep_best and options.ranks_copies:
            require_field(self.sources, options.keep_best)

    def select(self, work: Work, ledger: HoldoutLedger | None) -> Selection:
        """Run the steps. `ledger` says what the folder has held out before. It is None if nobody trains on it."""
        sources = self.sources
        filters = [each_filter.prepare(work, sources) for each_filter in self.filters]
        signatures = sign(work, sources, self.signers(filters))
        filters = [each_filter.with_signatures(signatures) for each_filter in filters]
        holds_out = bool(self.split.fraction or (ledger and ledger.holds_anything_out))
        # If every document is simply taken, the manifests have all counts, and no row needs to be read. Conversations
        # are read even then, to count the tokens that have a loss.
        must_read_rows = filters or holds_out or self.settings() or sources.unsplittable
        if sources.groups and must_read_rows:
            filtered = self._filter(work, filters, ledger, holds_out=holds_out)
            pooled, new_ledger = self._deduplicate_and_hold_out(work, signatures, filtered, ledger, holds_out=holds_out)
        else:
            pooled = filtered = {group.number: FilterCounts.of_all(group) for group in sources.groups}
            new_ledger = None

        # An emptied source is refused before the mix is tried, so the selection starts with a mixture of nothing.
        selection = Selection(
            sources=sources,
            options=self.options,
            mix=self.mix,
            work=work,
            filters={each_filter.reason.name: each_filter for each_filter in filters},
            pooled=pooled,
            drawn=sum(counts.documents[Status.VALIDATION] for counts in filtered.values()),
            undrawn=sum(counts.documents[Status.TRAIN] for counts in filtered.values()),
            new_ledger=new_ledger,
            mixture=Mixture([], {}, []),
        )
        for number in range(len(sources.inputs)):
            self._refuse_if_emptied(selection, number)
        if self.is_mixed:
            return replace(selection, mixture=find_mixture(work, sources, pooled, self.mix))
        return replace(selection, mixture=Mixture.of_one_pass(sources, pooled))

    def _filter(
        self, work: Work, filters: list[Filter], ledger: HoldoutLedger | None, *, holds_out: bool
    ) -> CountsByGroup:
        splits = [self.split] if self.split.fraction else []
        if ledger and ledger.unrecorded_split:
            splits.append(ledger.unrecorded_split)
        filtering = Filtering(work, self.sources, self.options, filters, splits, holds_out, self.is_mixed)
        return self._by_group(work.map("selecting", self.sources.original_groups, filtering.run, FilterCounts))

    def _deduplicate_and_hold_out(
        self,
        work: Work,
        signatures: Signatures,
        filtered: CountsByGroup,
        ledger: HoldoutLedger | None,
        *,
        holds_out: bool,
    ) -> tuple[CountsByGroup, Part | None]:
        """Return the final pooled counts, and the file of the folder's new ledger, if it needs one."""
        sources = self.sources.pooled()
        duplicates = None
        if self.options.dedup_mode != "off":
            duplicates = find_duplicates(work, sources, signatures.only("exact", "near"), filtered, self.options)
        if not holds_out:
            return (self._by_group(duplicates.remove()) if duplicates else filtered), None
        held_out = HeldOut(work, sources, self.split, ledger or HoldoutLedger(), filtered, duplicates)
        holdouts = held_out.hold_out()  # This also stores which documents are copies.
        counts = [counted for holdout in holdouts for counted in holdout.recount.counts]
        return self._by_group(counts), (held_out.write_ledger(holdouts) if ledger else None)

    def _by_group(self, counts: list[FilterCounts]) -> CountsByGroup:
        return {group.number: counted for group, counted in zip(self.sources.original_groups, counts, strict=True)}

    def _refuse_if_emptied(self, selection: Selection, number: int) -> None:
        """Refuse settings that leave nothing of the source with this number, and say which setting it is."""
        source = self.sources.inputs[number]
        considered = selection.considered(number)
        if limit := self.sources.limit:
            too_long = selection.too_long(number)
            limit.check(source.name, source.reader, too_long, considered - too_long.total())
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

    def signers(self, filters: list[Filter]) -> list[Signer]:
        """Return what computes the signatures that these filters and deduplication need."""
        of_filters = [each_filter.signer() for each_filter in filters]
        return [signer for signer in of_filters if signer] + dedup_signers(self.options)

    @property
    def split(self) -> HashSplit:
        return HashSplit.of(self.options)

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
        # These two are not keys, but they decide the result too.
        if self.sources.shares_parts:
            outputs = [source.output for source in self.sources.inputs]
            # For each source, the first source with the same output. [0, 1, 0] says that the third shares the first's.
            settings["views"] = [outputs.index(output) for output in outputs]
        if self.options.dedup_mode == "near":
            settings["near_revision"] = NearSigner.revision
        return settings

    def _select_settings(self) -> dict[str, Any]:
        # In stored settings, a split without `split_by` is one by token ids, as all of the first releases were.
        defaults = asdict(SelectConfig(split_by=TOKEN_IDS if self.split.fraction else AUTO))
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
