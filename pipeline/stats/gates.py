"""Refuse to publish a snapshot whose counts show that something went wrong.

`check_records` always applies, and is about records that could not be read. `check_gates` applies the limits that the
user has set under `gates`: a *ceiling* on a figure of the whole corpus, or on its *drift* since the previous snapshot.

Both run after all tokenizing and before the commit. So readers keep the previous snapshot, and no work is lost. Each
error names the files that caused it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.config import CorpusConfig, GatesConfig
from pipeline.errors import CorpusError, GateError, plural, some
from pipeline.read.batch import Reject
from pipeline.stats.counts import SourceCounts, total_of
from pipeline.stats.sources import rates
from pipeline.stats.tally import MAX_LISTED_REJECTS

# The figures that `gates.max_drift` applies to.
_DRIFT_FIGURES = ("documents", "tokens", "bytes_per_token", "whitespace_share")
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


class _Ceiling(NamedTuple):
    figure: str  # its key is `gates.max_FIGURE`
    limit: float
    excess: Callable[[SourceCounts], float]  # how much a file contributes to exceeding the limit


class _FileChange(NamedTuple):
    source: str
    state: str  # "new", "gone" or "changed"
    tokens: int  # how many it has gained, or lost if negative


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


def check_gates(sources: list[SourceCounts], previous: list[SourceCounts] | None, gates: GatesConfig) -> None:
    """Refuse a corpus that fails any gate. `previous` has the sources of the previous snapshot, if there is one."""
    failures = []
    remedies = []
    for ceiling in _ceilings(gates):
        if failure := _ceiling_failure(sources, ceiling):
            failures.append(failure)
    if failures:
        remedies.append("Correct these files, leave them out with corpus.exclude, or raise the limit.")
    if failure := _drift_failure(sources, previous, gates.max_drift):
        failures.append(failure)
        remedies.append(
            "If the corpus was meant to change so much, run once with gates.max_drift=null. "
            "If not, restore the files that are gone or changed, and leave out new ones with corpus.exclude."
        )
    if failures:
        raise GateError("\n".join(failures), " ".join([*remedies, _NOTHING_PUBLISHED]))


def _is_wholly_bad(source: SourceCounts) -> bool:
    bad_records = source.rejected - source.blocked
    return bad_records > 0 and bad_records == source.records


def _listed(rejects: list[Reject]) -> str:
    return "".join(f"\n  {reject.source}:{reject.line}: {reject.reason}" for reject in rejects[:MAX_LISTED_REJECTS])


def _figures(counts: SourceCounts) -> dict[str, float]:
    """Return every figure that a gate can apply to."""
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


def _ceiling_failure(sources: list[SourceCounts], ceiling: _Ceiling) -> str | None:
    figure = ceiling.figure
    value = _figures(total_of(sources))[figure]
    if value <= ceiling.limit:
        return None
    culprits = [source for source in sources if ceiling.excess(source) > 0]
    culprits.sort(key=ceiling.excess, reverse=True)
    causes = some(f"{source.source} ({_shown(_figures(source)[figure])})" for source in culprits)
    return (
        f"gates.max_{figure}={ceiling.limit} failed, because {_FIGURE_NAMES[figure]} is {_shown(value)}. "
        f"Caused by: {causes}."
    )


def _drift_failure(
    sources: list[SourceCounts], previous: list[SourceCounts] | None, max_drift: float | None
) -> str | None:
    if previous is None or max_drift is None:
        return None
    before = _figures(total_of(previous))
    now = _figures(total_of(sources))
    drifts = []
    for figure in _DRIFT_FIGURES:
        if abs(now[figure] - before[figure]) > max_drift * before[figure]:
            direction = "rose" if now[figure] > before[figure] else "fell"
            drifts.append(f"{_FIGURE_NAMES[figure]} {direction} from {_shown(before[figure])} to {_shown(now[figure])}")
    if not drifts:
        return None
    changes = _changed_files(sources, previous)
    causes = some(f"{change.source} ({change.state}, {change.tokens:+,} tokens)" for change in changes)
    return f"gates.max_drift={max_drift} failed, because {', and '.join(drifts)}. Caused by: {causes}."


def _changed_files(sources: list[SourceCounts], previous: list[SourceCounts]) -> list[_FileChange]:
    """Return the files that are new, gone or counted differently, with the largest change in tokens first."""
    before = {source.source: source for source in previous}
    now = {source.source: source for source in sources}
    changes = []
    for name in sorted(before.keys() | now.keys()):
        if name not in before:
            changes.append(_FileChange(name, "new", now[name].tokens))
        elif name not in now:
            changes.append(_FileChange(name, "gone", -before[name].tokens))
        elif now[name] != before[name]:
            changes.append(_FileChange(name, "changed", now[name].tokens - before[name].tokens))
    return sorted(changes, key=lambda change: -abs(change.tokens))


def _shown(value: float) -> str:
    """Show a count in full, and a rate to six significant digits. Neither gets an exponent."""
    if isinstance(value, int):
        return f"{value:,}"
    return np.format_float_positional(value, precision=6, fractional=False, trim="-")
