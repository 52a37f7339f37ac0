"""One line of an output's history.jsonl: the figures of a run that published a snapshot, or that a gate stopped.

The history outlives `gc` and `purge`, so it must never hold anything that a takedown could be about. It has numbers
and fixed words only: no text, no token, no id and no file name. That is why the structs here repeat some fields of
stats.json, and do not embed its structs.

The field names are public, and docs/output.md describes them. A new field needs a default. `build/history.py` reads
and writes the file.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec

from pipeline.errors import FailedGate
from pipeline.stats.model import Delivery, Stats
from pipeline.version import FORMAT_VERSION


class DeliveryFigures(msgspec.Struct, frozen=True, kw_only=True):
    """The numbers of a `Delivery`: the files that were new or changed in a run, and what the corpus lost."""

    files: int
    documents: int
    tokens: int
    bytes_per_token: float
    whitespace_share: float
    unk_rate: float
    special_literals: int
    rejected: int
    lost_files: int
    lost_documents: int

    @classmethod
    def of(cls, delivery: Delivery) -> "DeliveryFigures":
        return msgspec.convert(delivery, cls, from_attributes=True)


class GateFigures(msgspec.Struct, frozen=True, kw_only=True):
    """A `FailedGate` without the files that caused it."""

    gate: str
    limit: float
    figure: str
    value: float
    usual: float | None


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """One run. The figures are of the whole corpus, as the run published it or would have."""

    format_version: int = FORMAT_VERSION
    time: str  # in UTC, as ISO 8601
    status: Literal["published", "stopped"]
    snapshot: int | None  # None if it was stopped
    previous: int | None  # the snapshot that was current before the run
    restores: int | None = None  # for a rollback, the snapshot whose rows it published
    documents: int
    tokens: int
    bytes_per_token: float
    whitespace_share: float
    unk_rate: float
    special_literals: int
    rejected: int
    new_findings: int
    delivery: DeliveryFigures | None  # None for a rollback, and for a snapshot of an earlier release
    failed_gates: list[GateFigures] = []

    @classmethod
    def of(
        cls,
        stats: Stats,
        *,
        time: str,
        snapshot: int | None,
        previous: int | None,
        restores: int | None = None,
        failed_gates: Iterable[FailedGate] = (),
    ) -> "Run":
        """Take the figures from a run's statistics. A run without a `snapshot` is one that was stopped."""
        headline = stats.headline()
        return cls(
            time=time,
            status="stopped" if snapshot is None else "published",
            snapshot=snapshot,
            previous=previous,
            restores=restores,
            documents=headline.documents,
            tokens=headline.tokens,
            bytes_per_token=headline.bytes_per_token,
            whitespace_share=headline.whitespace_share,
            unk_rate=headline.unk_rate,
            special_literals=headline.special_literals,
            rejected=headline.rejected,
            new_findings=sum(finding.new for finding in stats.attention),
            delivery=DeliveryFigures.of(stats.delivery) if stats.delivery else None,
            failed_gates=[msgspec.convert(gate, GateFigures, from_attributes=True) for gate in failed_gates],
        )

    @property
    def position(self) -> tuple[int, bool]:
        """A key that sorts runs without trusting any clock: a stopped run follows the snapshot that it left current."""
        if self.snapshot is None:
            return self.previous or 0, True
        return self.snapshot, False
