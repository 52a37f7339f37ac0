"""The headline figures by source file and by top-level folder, with outliers marked."""

from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.stats.counts import SOURCE_FIGURES, SourceCounts
from pipeline.stats.model import Breakdown, SourceRow

MOST_LISTED = 500
_LEAST_PEERS = 4
_LEAST_TOKENS = 1000
# A figure must be this far from the median, as well as five robust deviations, to stand out.
_LEAST_GAP = {"bytes_per_token": (0.25, 0.0), "whitespace_share": (0.0, 0.10), "unk_rate": (0.0, 0.01)}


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
