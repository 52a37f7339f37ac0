"""Work with the counts of source files: their rates, their sums by folder, and sources.parquet.

stats.json lists only some files, since a corpus may have a million. sources.parquet has a row for each, with the fields
of `SourceCounts` as columns. It is what a later run compares with.
"""

from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.stats.counts import SOURCE_COUNT_FIELDS, SourceCounts


def ratio(part: float, total: float) -> float:
    """Divide, with 0 as the result for a total of 0."""
    return part / total if total else 0.0


def rates(counts: SourceCounts) -> dict[str, float]:
    """Return the figures that do not grow with a file's size, by which files can be compared."""
    return {
        "bytes_per_token": ratio(counts.text_bytes, counts.tokens),
        "whitespace_share": ratio(counts.whitespace_tokens, counts.tokens),
        "unk_rate": ratio(counts.unk_tokens, counts.tokens),
    }


def folder_of(source: str) -> str:
    """Return a file's top-level folder in the corpus, or "." if it is in none."""
    return source.partition("/")[0] if "/" in source else "."


def by_folder(sources: Iterable[SourceCounts]) -> list[SourceCounts]:
    """Add up the files of each top-level folder."""
    folders: dict[str, SourceCounts] = {}
    for source in sources:
        name = folder_of(source.source)
        if name not in folders:
            folders[name] = SourceCounts(name)
        folders[name].add(source)
    return list(folders.values())


def write_sources(sources: list[SourceCounts]) -> bytes:
    """Return the content of sources.parquet."""
    columns = {"source": arrays.strings([source.source for source in sources])}
    for name in SOURCE_COUNT_FIELDS:
        values = [getattr(source, name) for source in sources]
        columns[name] = arrays.numbers(np.array(values, np.int64))
    return to_parquet(columns)


def read_sources(data: bytes) -> list[SourceCounts]:
    """Parse the content of sources.parquet."""
    import pyarrow.parquet as pq  # imported late, to keep start-up quick

    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    return msgspec.convert(table.to_pylist(), list[SourceCounts])


def to_parquet(columns: dict[str, pa.Array]) -> bytes:
    """Return a Parquet file with these columns."""
    import pyarrow.parquet as pq  # imported late, to keep start-up quick

    sink = pa.BufferOutputStream()
    table = pa.Table.from_arrays(list(columns.values()), names=list(columns))
    pq.write_table(table, sink, compression="zstd", use_dictionary=False)
    return bytes(sink.getvalue())
