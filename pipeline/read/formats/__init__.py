"""The file formats of a corpus, with one reader for each.

A reader is a function `read(file, shard, fields)`. It gets a shard's decompressed bytes, and yields *blocks*: runs of
whole records that it has found, and that are parsed only on demand (see `read/records.py`). It reports trouble in one
of two ways:

- If one record is bad and the next can still be found, that record becomes a *reject*, and reading goes on.
- If it cannot tell where the next record starts, it raises `UnreadableError`, or `EOFError` for a truncated file. The
  run then stops, since any number of records might be lost.

Most readers have a fast path that parses a regular block at once, and a slow path for a block with anything unusual.

    plain.py       Plain text. Read this one first; it is the simplest. `lines.py` finds the lines.
    jsonl.py       JSON Lines. It hands other JSON to `json_arrays.py`, which finds records by `json_structure.py`.
                   Both parse with `json_records.py`.
    delimited.py   CSV and TSV: `csv_header.py` finds the header, and `csv_arrow.py` or `csv_rows.py` parses the rows.
    tables.py      Parquet and Arrow files. `table_blocks.py` turns their batches into blocks.
    wet.py         Common Crawl's WET files.

To add a format, write its reader and give it an entry in `FORMATS`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from pipeline.read.fields import Fields
from pipeline.read.formats.delimited import read_delimited
from pipeline.read.formats.jsonl import read_json
from pipeline.read.formats.plain import read_plain
from pipeline.read.formats.tables import read_arrow, read_parquet
from pipeline.read.formats.wet import read_wet
from pipeline.read.records import Block
from pipeline.read.shard import Shard


@dataclass(frozen=True)
class Format:
    """A file format that a corpus may have.

    Attributes:
        suffixes: The endings of file names that mean this format.
        read: The reader.
        seeks: Whether the reader jumps around in the file. Otherwise it gets a stream that can only be read forwards.
        revision: Raise this with any correction that changes the rows of a file. A refresh then reads such files again.
    """

    suffixes: tuple[str, ...]
    read: Callable[[IO[bytes], Shard, Fields], Iterator[Block]]
    seeks: bool = False
    revision: int = 1


FORMATS = {
    "jsonl": Format((".jsonl", ".ndjson"), read_json),
    "json": Format((".json",), read_json),
    "parquet": Format((".parquet", ".pq"), read_parquet, seeks=True),
    "arrow": Format((".arrow", ".feather"), read_arrow, seeks=True),
    "csv": Format((".csv",), read_delimited),
    "tsv": Format((".tsv",), read_delimited),
    "text": Format((".txt", ".text"), read_plain),
    "wet": Format((".wet",), read_wet),
}
# The name of the format for each suffix.
SUFFIXES = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}


def reader_revision(shard: Shard) -> int:
    """Return the revision of the shard's reader. An archive may hold any format, so its revision rises with each."""
    if shard.format in FORMATS:
        return FORMATS[shard.format].revision
    corrections = sum(format.revision - 1 for format in FORMATS.values())
    return 1 + corrections
