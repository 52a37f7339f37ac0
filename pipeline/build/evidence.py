"""Gather what is needed to judge a run's delivery, and turn the judgement into the `delivery` of stats.json.

A *delivery* is the files that are new or changed since the previous snapshot. `stats/delivery.py` judges it, from
counts alone. This file supplies the previous snapshot's counts, and adds two things that help a person to act:

- For damage, the command that prints an example. A stopped run publishes nothing, so the command names the unit.
- For a difference, the tokens whose share rose most. The delivered files' tokens are counted in their new parts. The
  usual ones are taken from the receipts of earlier files, so no old part is read.

A run without damage or differences reads neither parts nor receipts here.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.build.changes import compare_sources
from pipeline.build.phase import UnitTracker
from pipeline.config import GatesConfig
from pipeline.errors import DamagedError
from pipeline.output.columns import IDS
from pipeline.output.receipts import UnitReceipt, read_receipts
from pipeline.output.snapshot import PROFILES, SOURCES, TOKENS, Snapshot
from pipeline.read.listing.files import Listing
from pipeline.read.units import Unit
from pipeline.stats.counts import Counts
from pipeline.stats.delivery import Comparison, DamagedFiles, DifferentFiles
from pipeline.stats.examples import show_command
from pipeline.stats.model import Damage, Delivery, Difference, RisenToken
from pipeline.stats.profiles import read_profiles
from pipeline.stats.sources import rates, read_sources
from pipeline.stats.tally import Histogram, Tally
from pipeline.stats.usual import FileSet
from pipeline.storage.parts import read_part
from pipeline.tokenizer.token_text import TokenText

# Damage is reported if a file's share of damaged documents exceeds the usual share by more than this, or by more than
# `gates.max_damaged` if that is lower.
_MIN_REPORTED_EXCESS = 0.02
# How many damaged and different files stats.json lists, and how many of the small files that were judged as one.
_MAX_LISTED = 100
_MAX_NAMES = 5
# Only so many of each get an example or their risen tokens, since those take reading.
_MAX_ILLUSTRATED = 10
_RISEN_TOKENS = 5
_ENOUGH_TOKENS = 500_000
_ENOUGH_EARLIER_UNITS = 8


@dataclass
class Evidence:
    """The delivery of one run. `tally` is the sum over all its units, old and new."""

    tally: Tally
    previous: Snapshot | None
    listing: Listing
    tracker: UnitTracker
    gates: GatesConfig

    @cached_property
    def comparison(self) -> Comparison:
        """The corpus now and before. If the earlier counts are damaged, the run is judged like a first build."""
        now = {
            name: FileSet([name], counts, self.tally.profiles.get(name)) for name, counts in self.tally.sources.items()
        }
        previous = self.previous
        if previous is None or not previous.has(SOURCES):
            return Comparison(now)
        profiles = read_profiles(previous.read(PROFILES)) if previous.has(PROFILES) else {}
        before = {}
        for counts in read_sources(previous.read(SOURCES)):
            before[counts.source] = FileSet([counts.source], counts, profiles.get(counts.source))
        changed = set(compare_sources(previous, self.listing, self.tracker.digests).changed)
        if not self._has_same_recipe:
            # The earlier files have just been tokenized again, and only those counts can be compared with new files'.
            before |= {name: now[name] for name in before if name in now and self._shard_of(name) not in changed}
        return Comparison(now, before, changed, self._units_by_shard.keys())

    def delivery(self) -> Delivery:
        comparison = self.comparison
        total = comparison.total
        limit = self.gates.max_damaged
        min_excess = _MIN_REPORTED_EXCESS if limit is None else min(limit, _MIN_REPORTED_EXCESS)
        damaged = [found for found in comparison.damaged if found.harm.excess > min_excess]
        damage = [*self._truncated()]
        damage += [self._damage(found, rank) for rank, found in enumerate(damaged[:_MAX_LISTED])]
        total_rates = rates(total)
        return Delivery(
            files=len(comparison.delivered),
            documents=total.documents,
            tokens=total.tokens,
            text_bytes=total.text_bytes,
            bytes_per_token=total_rates["bytes_per_token"],
            whitespace_share=total_rates["whitespace_share"],
            unk_rate=total_rates["unk_rate"],
            special_literals=total.special_literals,
            rejected=total.rejected,
            lost_files=sum(loss.is_total for loss in comparison.losses),
            lost_documents=sum(loss.documents for loss in comparison.losses),
            lost_sources=[loss.source for loss in comparison.losses[:_MAX_NAMES]],
            damage=damage[:_MAX_LISTED],
            differences=[
                self._difference(found, rank) for rank, found in enumerate(comparison.different[:_MAX_LISTED])
            ],
        )

    @property
    def _has_same_recipe(self) -> bool:
        return self.previous is not None and self.previous.manifest.recipe == self.tracker.worker.recipe

    # Damage

    def _truncated(self) -> Iterator[Damage]:
        """Yield the files that had documents and have no bytes, unless the user has allowed any loss."""
        if self.tracker.worker.fields.corpus.max_removed_fraction >= 1:
            return
        empty = {shard.source for shard in self.listing.shards if not shard.size}
        for loss in self.comparison.losses:
            if loss.is_total and self._shard_of(loss.source) in empty:
                count = loss.documents
                yield Damage(sources=[loss.source], files=1, kind="truncated", documents=count, damaged=count, usual=0)

    def _damage(self, found: DamagedFiles, rank: int) -> Damage:
        names = [found.source, *(name for name in found.files.names[:_MAX_NAMES] if name != found.source)]
        damage = Damage(
            sources=names[:_MAX_NAMES],
            files=len(found.files.names),
            kind=found.harm.kind,
            documents=found.files.counts.documents,
            damaged=found.harm.damaged,
            usual=found.harm.usual,
            row=found.row,
        )
        if self.comparison.before is None:
            damage.show = show_command(".", found.source, found.row)
        elif rank < _MAX_ILLUSTRATED and self._has_same_recipe:  # `show` decodes with the published tokenizer
            damage.unit = self._unit_with_example(found)
            damage.show = show_command(".", found.source, found.row, unit=damage.unit)
        return damage

    def _unit_with_example(self, found: DamagedFiles) -> str | None:
        """Return the id of the unit that has the example. A large file has many, whose profiles tell which it is."""
        for receipt in self._receipts(self._units_by_shard[self._shard_of(found.source)]):
            profile = msgspec.json.decode(receipt.counts, type=Counts).profiles.get(found.source)
            if profile is None:
                continue
            example_rows = [text.row for text in profile.common_texts.values()]
            if found.row in example_rows or (profile.mojibake and found.row == profile.mojibake_row):
                return receipt.unit
        return None

    # Differences

    def _difference(self, found: DifferentFiles, rank: int) -> Difference:
        files = found.files
        strings = files.profile.special_strings if files.profile else {}
        return Difference(
            sources=files.names[:_MAX_NAMES],
            files=len(files.names),
            documents=files.counts.documents,
            deviations=found.deviations,
            special_strings=sorted(strings, key=lambda string: -strings[string])[:_MAX_NAMES],
            risen_tokens=self._risen_tokens(found) if rank < _MAX_ILLUSTRATED else [],
        )

    def _risen_tokens(self, found: DifferentFiles) -> list[RisenToken]:
        try:
            delivered = self._delivered_tokens(found.files.names)
            earlier = self._earlier_tokens(found.compared_with)
        except DamagedError:
            return []  # An illustration is no reason to stop a run. `verify` finds such damage.
        if not delivered.any() or not earlier.any():
            return []
        shares = delivered / delivered.sum()
        usual = earlier / earlier.sum()
        spec = self.tracker.worker.spec
        token_text = TokenText.of_spec(spec)
        risen = []
        for id in np.argsort(usual - shares, kind="stable")[:_RISEN_TOKENS].tolist():
            if shares[id] > usual[id]:
                text = token_text.of(spec.compiled.id_to_token(id) or "")
                risen.append(RisenToken(id, text, float(shares[id]), float(usual[id])))
        return risen

    def _delivered_tokens(self, names: list[str]) -> Histogram:
        """Count the first tokens of these files."""
        import pyarrow.compute as pc  # imported late, to keep start-up quick

        worker = self.tracker.worker
        histogram = np.zeros(worker.spec.size, np.int64)
        wanted = arrays.strings(names)
        for receipt in self._receipts(self._units_of(names)):
            for part in receipt.parts:
                for rows in read_part(worker.storage, part, ""):
                    ids = rows[IDS].filter(pc.is_in(rows["source"], wanted))
                    histogram += np.bincount(Ragged.of(ids).values, minlength=len(histogram))
                    if histogram.sum() >= _ENOUGH_TOKENS:
                        return histogram
        return histogram

    def _earlier_tokens(self, names: list[str]) -> Histogram:
        """Count the tokens of some units that hold only these files. If there are none, take the earlier corpus's."""
        delivered = {file.counts.source for file in self.comparison.delivered}
        shards = set(map(self._shard_of, names)) - set(map(self._shard_of, delivered))
        units = [unit for unit in self._units_of(names) if all(shard.source in shards for shard in unit.shards)]
        if not units:
            return self._tokens_of_previous_snapshot()
        tally = Tally(self.tracker.worker.spec.size)
        spread_out = units[:: max(1, len(units) // _ENOUGH_EARLIER_UNITS)]
        for receipt in islice(self._receipts(spread_out), _ENOUGH_EARLIER_UNITS):
            tally.add(msgspec.json.decode(receipt.counts, type=Counts))
        return tally.tokens

    def _tokens_of_previous_snapshot(self) -> Histogram:
        """Return the counts of its tokens.parquet, or zeros if other settings make them useless for a comparison."""
        import pyarrow.parquet as pq  # imported late, to keep start-up quick

        histogram = np.zeros(self.tracker.worker.spec.size, np.int64)
        if self.previous and self._has_same_recipe:
            file = pq.ParquetFile(pa.BufferReader(self.previous.read(TOKENS)))
            table = file.read(["id", "count"], use_threads=False)
            ids = arrays.view(table["id"].combine_chunks())
            histogram[ids] = arrays.view(table["count"].combine_chunks())
        return histogram

    # From a file's name to its units

    @cached_property
    def _units_by_shard(self) -> dict[str, list[Unit]]:
        units = defaultdict(list)
        for unit in self.tracker.units:
            for shard in unit.shards:
                units[shard.source].append(unit)
        return dict(units)

    def _shard_of(self, source: str) -> str:
        """Return the listed file that a source is, or the archive that it is in. For one that is gone, return ""."""
        while source and source not in self._units_by_shard:
            source, _, _ = source.rpartition("/")
        return source

    def _units_of(self, sources: list[str]) -> list[Unit]:
        shards = dict.fromkeys(map(self._shard_of, sources))
        by_name = {unit.name: unit for shard in shards for unit in self._units_by_shard.get(shard, ())}
        return list(by_name.values())

    def _receipts(self, units: list[Unit]) -> Iterator[UnitReceipt]:
        for unit in units:
            for _, receipt in read_receipts(self.tracker.worker.storage, self.tracker.ids[unit]):
                if receipt and receipt.has_counts:
                    yield receipt
