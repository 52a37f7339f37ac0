"""The figures by source file and by folder, their outliers, and the gates that they must pass to be published."""

from collections.abc import Callable, Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.config import CorpusConfig, GatesConfig
from pipeline.corpus.batch import Reject
from pipeline.errors import CorpusError, GateError, plural, some
from pipeline.stats.counts import FIRST_REJECTS, SOURCE_FIGURES, SourceCounts, total_of
from pipeline.stats.model import Breakdown, SourceRow

MOST_LISTED = 500
_LEAST_PEERS = 4
_LEAST_TOKENS = 1000
# A figure must be this far from the median, as well as five robust deviations, to stand out.
_LEAST_GAP = {"bytes_per_token": (0.25, 0.0), "whitespace_share": (0.0, 0.10), "unk_rate": (0.0, 0.01)}
_DRIFTING = ("documents", "tokens", "bytes_per_token", "whitespace_share")
_KEPT = "Nothing was published. The finished parts are kept, so the next run reuses them."


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def rates(counts: SourceCounts) -> dict[str, float]:
    return {
        "bytes_per_token": ratio(counts.text_bytes, counts.tokens),
        "whitespace_share": ratio(counts.whitespace_tokens, counts.tokens),
        "unk_rate": ratio(counts.unk_tokens, counts.tokens),
    }


def folder_of(source: str) -> str:
    return source.partition("/")[0] if "/" in source else "."


def by_folder(sources: Iterable[SourceCounts]) -> list[SourceCounts]:
    folders: dict[str, SourceCounts] = {}
    for source in sources:
        name = folder_of(source.source)
        (folders.get(name) or folders.setdefault(name, SourceCounts(name))).add(source)
    return list(folders.values())


def describe(rows: list[SourceCounts]) -> Breakdown:
    """The count of rows and of outliers, and a bounded list: outliers first, then the largest."""
    marks = _outliers(rows)
    order = sorted(range(len(rows)), key=lambda index: (index not in marks, -rows[index].tokens, rows[index].source))
    listed = [
        msgspec.convert(
            msgspec.structs.asdict(rows[index]) | rates(rows[index]) | {"outlier": marks.get(index, [])}, SourceRow
        )
        for index in order[:MOST_LISTED]
    ]
    return Breakdown(len(rows), len(marks), listed)


def _outliers(rows: list[SourceCounts]) -> dict[int, list[str]]:
    peers = {index: rates(row) for index, row in enumerate(rows) if row.tokens >= _LEAST_TOKENS}
    marks: dict[int, list[str]] = {}
    indexes = np.array(list(peers))
    if len(peers) < _LEAST_PEERS:
        return marks
    for name, (relative, absolute) in _LEAST_GAP.items():
        values = np.array([figures[name] for figures in peers.values()])
        median = _median(values)
        gaps = np.abs(values - median)
        for index in indexes[gaps > max(5 * 1.4826 * _median(gaps), relative * median + absolute)].tolist():
            marks.setdefault(index, []).append(name)
    return marks


def _median(values: np.ndarray) -> float:
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def to_parquet(columns: dict[str, pa.Array]) -> bytes:
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    table = pa.Table.from_arrays(list(columns.values()), names=list(columns))
    pq.write_table(table, sink, compression="zstd", use_dictionary=False)
    return bytes(sink.getvalue())


def write_sources(sources: list[SourceCounts]) -> bytes:
    figures = {name: arrays.numbers(np.array([getattr(s, name) for s in sources], np.int64)) for name in SOURCE_FIGURES}
    return to_parquet({"source": arrays.strings([source.source for source in sources])} | figures)


def read_sources(data: bytes) -> list[SourceCounts]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    return msgspec.convert(table.to_pylist(), list[SourceCounts])


def check_records(
    sources: list[SourceCounts], rejects: list[Reject], text_files: set[str], corpus: CorpusConfig
) -> None:
    """`rejects` are the first ones. A plain text file may be all bad, since it is often one record."""
    total = total_of(sources)
    read = total.documents + total.empty + total.rejected
    bad = total.rejected - total.blocked

    def places(chosen: list[Reject]) -> str:
        return "".join(f"\n  {r.source}:{r.line}: {r.reason}" for r in chosen[:FIRST_REJECTS])

    ruined = [
        s.source for s in sources if s.rejected and not s.documents + s.empty + s.blocked and s.source not in text_files
    ]
    if ruined:
        raise CorpusError(
            "Every record is bad in "
            f"{some(ruined)}:{places([r for r in rejects if r.source in ruined[:FIRST_REJECTS]])}",
            f"Mend the cause, or leave the file out with corpus.exclude. {_KEPT}",
        )
    if read and bad / read > corpus.max_bad_fraction:
        raise CorpusError(
            f"{bad:,} of {plural(read, 'record')} ({bad / read:.2%}) could not be read, "
            f"which is over corpus.max_bad_fraction={corpus.max_bad_fraction:g}:{places(rejects)}",
            f"Mend them, or raise corpus.max_bad_fraction. {_KEPT}",
        )
    if not total.documents + total.blocked:
        raise CorpusError(
            f"The corpus has no documents: {plural(len(sources), 'file')} with {plural(total.empty, 'empty text')} "
            f"and {plural(total.rejected, 'bad record')}.{places(rejects)}",
            "Check corpus.path and corpus.text_field. Nothing was published.",
        )


def check_gates(sources: list[SourceCounts], before: list[SourceCounts] | None, gates: GatesConfig) -> None:
    """`before` has the sources of the previous snapshot, if there is one to drift from."""
    failures = list(_ceilings(sources, gates))
    if before is not None and gates.max_drift is not None:
        failures += _drift(sources, before, gates.max_drift)
    if failures:
        raise GateError("\n".join(failures), f"Mend or exclude these sources, or change the gate. {_KEPT}")


def _figures(counts: SourceCounts) -> dict[str, float]:
    return rates(counts) | {
        "documents": counts.documents,
        "tokens": counts.tokens,
        "special_literals": counts.special_literals,
    }


def _blame(sources: list[SourceCounts], excess: Callable[[SourceCounts], float], figure: str) -> str:
    worst = sorted((source for source in sources if excess(source) > 0), key=excess, reverse=True)
    return some(f"{source.source} ({_figures(source)[figure]:.6g})" for source in worst)


def _ceilings(sources: list[SourceCounts], gates: GatesConfig) -> Iterator[str]:
    total = _figures(total_of(sources))
    unk = gates.max_unk_rate
    whitespace = gates.max_whitespace_share
    checks: list[tuple[str, float | None, Callable[[SourceCounts], float]]] = [
        ("unk_rate", unk, lambda s: s.unk_tokens - (unk or 0) * s.tokens),
        ("whitespace_share", whitespace, lambda s: s.whitespace_tokens - (whitespace or 0) * s.tokens),
        ("special_literals", gates.max_special_literals, lambda s: s.special_literals),
    ]
    for figure, ceiling, excess in checks:
        if ceiling is not None and total[figure] > ceiling:
            yield (
                f"gates.max_{figure}={ceiling:g} failed at {total[figure]:.6g}. Caused by: "
                f"{_blame(sources, excess, figure)}."
            )


def _drift(sources: list[SourceCounts], before: list[SourceCounts], ceiling: float) -> list[str]:
    old = _figures(total_of(before))
    new = _figures(total_of(sources))
    moved = [
        f"{name} {old[name]:.6g} to {new[name]:.6g}"
        for name in _DRIFTING
        if abs(new[name] - old[name]) > ceiling * old[name]
    ]
    if not moved:
        return []
    earlier, later = ({source.source: source for source in side} for side in (before, sources))
    gaps = {
        name: later.get(name, SourceCounts(name)).tokens - earlier.get(name, SourceCounts(name)).tokens
        for name in sorted(earlier.keys() | later.keys())
        if earlier.get(name) != later.get(name)
    }
    causes = some(f"{name} ({gaps[name]:+,} tokens)" for name in sorted(gaps, key=lambda name: -abs(gaps[name])))
    return [f"gates.max_drift={ceiling:g} failed: {', '.join(moved)}. Caused by: {causes}."]
