"""Refuse to publish a snapshot whose counts show that something went wrong.

`check_records` always applies, and is about records that could not be read. `check_gates` applies the keys under
`gates`, of which there are three kinds:

- `max_damaged` limits the damage in a delivered file. It is the only one that is on by default.
- A *ceiling*, such as `max_unk_rate`, limits a figure of the whole corpus.
- `max_drift` limits how far a delivered file's rates are from the usual ones, and how much the corpus shrinks.

Both run after all tokenizing and before the commit. So readers keep the previous snapshot, and no work is lost. Each
error names the files that caused it.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from pipeline.config import CorpusConfig, GatesConfig
from pipeline.errors import CorpusError, FailedGate, GateError, plural, some
from pipeline.read.batch import Reject
from pipeline.stats.counts import SourceCounts, total_of
from pipeline.stats.delivery import Comparison
from pipeline.stats.delivery_findings import describe_damage, named
from pipeline.stats.examples import show_command
from pipeline.stats.model import Damage
from pipeline.stats.sources import rates
from pipeline.stats.tally import MAX_LISTED_REJECTS

# How many files a failed gate names, and for how many of them a gate fails separately.
_MAX_SOURCES = 5
_MAX_FAILURES = 20
# What messages call each figure.
_FIGURE_NAMES = {
    "documents": "the number of documents",
    "tokens": "the number of tokens",
    "special_literals": "the number of special tokens' strings in the text",
    "bytes_per_token": "the number of bytes per token",
    "whitespace_share": "the share of whitespace tokens",
    "unk_rate": "the share of unk tokens",
}
_NOTHING_PUBLISHED = "Nothing was published. The finished parts are kept, so the next run reuses them."


class JudgedDelivery(NamedTuple):
    """What the gates need to know of a run's new and changed files."""

    comparison: Comparison
    damage: list[Damage]
    output: str  # the folder, for the command that prints an example


class _Ceiling(NamedTuple):
    figure: str  # its key is `gates.max_FIGURE`
    limit: float
    excess: Callable[[SourceCounts], float]  # how much a file contributes to exceeding the limit


class _ShrunkFile(NamedTuple):
    source: str
    state: str  # "gone" or "changed"
    tokens: int  # how many it has lost


def check_records(
    sources: list[SourceCounts], rejects: list[Reject], text_files: set[str], corpus: CorpusConfig
) -> None:
    """Refuse a corpus that has a wholly bad file, too many bad records, or no documents.

    `rejects` are the examples that the tally kept. `text_files` names the plain text files. Such a file is often a
    single record, so it is not refused for being wholly bad. Its record still counts as a bad one.
    """
    bad_files = [source.source for source in sources if _is_wholly_bad(source) and source.source not in text_files]
    if bad_files:
        examples = [reject for reject in rejects if reject.source in bad_files[:MAX_LISTED_REJECTS]]
        raise CorpusError(
            f"Every record is bad in {some(bad_files)}:{_listed(examples)}",
            f"Correct the cause, or leave the file out with corpus.exclude. {_NOTHING_PUBLISHED}",
        )

    total = total_of(sources)
    bad_records = total.rejected - total.blocked
    if total.records and bad_records / total.records > corpus.max_bad_fraction:
        raise CorpusError(
            f"{bad_records:,} of {plural(total.records, 'record')} ({bad_records / total.records:.2%}) could not be "
            f"read, which is over corpus.max_bad_fraction={corpus.max_bad_fraction:g}:{_listed(rejects)}",
            f"Correct those records, or raise corpus.max_bad_fraction to leave them out. {_NOTHING_PUBLISHED}",
        )

    if not total.documents and not total.blocked:
        raise CorpusError(
            f"The corpus has no documents: it has {plural(len(sources), 'file')} with "
            f"{plural(total.empty, 'empty text')} and {plural(total.rejected, 'bad record')}.{_listed(rejects)}",
            "Check corpus.path and corpus.text_field. Nothing was published.",
        )


def check_gates(
    sources: list[SourceCounts],
    previous: list[SourceCounts] | None,
    gates: GatesConfig,
    delivery: JudgedDelivery | None = None,
) -> None:
    """Refuse a corpus that fails any gate. `previous` has the sources of the previous snapshot, if there is one."""
    failures = []
    remedies = []
    if delivery and (damage := list(islice(_damage_failures(delivery, gates.max_damaged), _MAX_FAILURES))):
        failures += damage
        remedies.append(
            "Correct or restore these files, or leave them out with corpus.exclude. "
            "If they are meant to be so, run once with gates.max_damaged=null."
        )
    if ceilings := [failure for ceiling in _ceilings(gates) if (failure := _ceiling_failure(sources, ceiling))]:
        failures += ceilings
        remedies.append("Correct these files, leave them out with corpus.exclude, or raise the limit.")
    if gates.max_drift is not None and previous is not None:
        drifts = list(_shrinking_failures(sources, previous, gates.max_drift))
        if delivery:
            drifts += islice(_drift_failures(delivery.comparison, gates.max_drift), _MAX_FAILURES)
        if drifts:
            failures += drifts
            remedies.append(
                "If the corpus was meant to change so much, run once with gates.max_drift=null. "
                "If not, restore the files that are gone or changed, and leave out new ones with corpus.exclude."
            )
    if failures:
        lines = []
        # Documents and tokens can shrink at once. They are two failures with one message.
        for message, show in dict.fromkeys((failure.message, failure.show) for failure in failures):
            lines += [message, f"  For an example: {show}"] if show else [message]
        raise GateError("\n".join(lines), " ".join([*remedies, _NOTHING_PUBLISHED]), failures)


def _is_wholly_bad(source: SourceCounts) -> bool:
    bad_records = source.rejected - source.blocked
    return bad_records > 0 and bad_records == source.records


def _listed(rejects: list[Reject]) -> str:
    return "".join(f"\n  {reject.source}:{reject.line}: {reject.reason}" for reject in rejects[:MAX_LISTED_REJECTS])


def _figures(counts: SourceCounts) -> dict[str, float]:
    """Return every figure that a gate can apply to. The totals stay integers, which `_shown` relies on."""
    totals = {"documents": counts.documents, "tokens": counts.tokens, "special_literals": counts.special_literals}
    return rates(counts) | totals


def _ceilings(gates: GatesConfig) -> list[_Ceiling]:
    """Return the ceilings that are set.

    For a rate, a file's excess is the number of its tokens beyond what the limit allows. So a large file that is
    slightly over the limit ranks above a tiny file that is far over it.
    """
    ceilings = []
    if (unk := gates.max_unk_rate) is not None:
        ceilings.append(_Ceiling("unk_rate", unk, lambda file: file.unk_tokens - unk * file.tokens))
    if (share := gates.max_whitespace_share) is not None:
        ceilings.append(_Ceiling("whitespace_share", share, lambda file: file.whitespace_tokens - share * file.tokens))
    if (literals := gates.max_special_literals) is not None:
        ceilings.append(_Ceiling("special_literals", literals, lambda file: file.special_literals))
    return ceilings


def _ceiling_failure(sources: list[SourceCounts], ceiling: _Ceiling) -> FailedGate | None:
    figure = ceiling.figure
    value = _figures(total_of(sources))[figure]
    if value <= ceiling.limit:
        return None
    culprits = [source for source in sources if ceiling.excess(source) > 0]
    culprits.sort(key=ceiling.excess, reverse=True)
    causes = some(f"{source.source} ({_shown(_figures(source)[figure])})" for source in culprits)
    gate = f"gates.max_{figure}"
    message = f"{gate}={ceiling.limit} failed, because {_FIGURE_NAMES[figure]} is {_shown(value)}. Caused by: {causes}."
    names = [source.source for source in culprits[:_MAX_SOURCES]]
    return FailedGate(gate, ceiling.limit, figure, value, None, names, message)


def _damage_failures(delivery: JudgedDelivery, limit: float | None) -> Iterator[FailedGate]:
    if limit is None or delivery.comparison.before is None:  # A first build only reports.
        return
    for damage in delivery.damage:
        if damage.excess <= limit:
            continue
        show = ""
        if damage.unit and damage.row is not None:
            show = show_command(delivery.output, damage.sources[0], damage.row, unit=damage.unit)
        message = f"gates.max_damaged={limit} failed. {describe_damage(damage)}"
        share = damage.damaged / damage.documents
        yield FailedGate("gates.max_damaged", limit, damage.kind, share, damage.usual, damage.sources, message, show)


def _drift_failures(comparison: Comparison, limit: float) -> Iterator[FailedGate]:
    for files, drift in comparison.drifts(limit):
        message = (
            f"gates.max_drift={limit} failed, because {_FIGURE_NAMES[drift.figure]} is usually "
            f"{_shown(drift.usual or 0.0, digits=3)}. "
            f"Caused by: {named(files.names, len(files.names))} ({_shown(drift.value, digits=3)})."
        )
        names = files.names[:_MAX_SOURCES]
        yield FailedGate("gates.max_drift", limit, drift.figure, drift.value, drift.usual, names, message)


def _shrinking_failures(
    sources: list[SourceCounts], previous: list[SourceCounts], limit: float
) -> Iterator[FailedGate]:
    before = _figures(total_of(previous))
    now = _figures(total_of(sources))
    fallen = [figure for figure in ("documents", "tokens") if before[figure] - now[figure] > limit * before[figure]]
    if not fallen:
        return
    falls = [f"{_FIGURE_NAMES[name]} fell from {_shown(before[name])} to {_shown(now[name])}" for name in fallen]
    shrunk = _shrunk_files(sources, previous)
    causes = some(f"{file.source} ({file.state}, {-file.tokens:+,} tokens)" for file in shrunk)
    message = f"gates.max_drift={limit} failed, because {', and '.join(falls)}. Caused by: {causes}."
    names = [file.source for file in shrunk[:_MAX_SOURCES]]
    for figure in fallen:
        yield FailedGate("gates.max_drift", limit, figure, now[figure], before[figure], names, message)


def _shrunk_files(sources: list[SourceCounts], previous: list[SourceCounts]) -> list[_ShrunkFile]:
    """Return the files that are gone, or have fewer documents or tokens, with the largest loss of tokens first."""
    now = {source.source: source for source in sources}
    shrunk = []
    for earlier in previous:
        present = now.get(earlier.source)
        if present is None:
            shrunk.append(_ShrunkFile(earlier.source, "gone", earlier.tokens))
        elif present.tokens < earlier.tokens or present.documents < earlier.documents:
            shrunk.append(_ShrunkFile(earlier.source, "changed", earlier.tokens - present.tokens))
    return sorted(shrunk, key=lambda file: -file.tokens)


def _shown(value: float, digits: int = 6) -> str:
    """Show a count in full, and a rate to so many significant digits. Neither gets an exponent."""
    if isinstance(value, int):
        return f"{value:,}"
    return np.format_float_positional(value, precision=digits, fractional=False, trim="-")
