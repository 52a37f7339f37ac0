"""The formats of a corpus. To add one, write its reader and give it a row here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from pipeline.corpus.fields import Fields
from pipeline.corpus.formats.delimited import read_delimited
from pipeline.corpus.formats.jsonl import read_json
from pipeline.corpus.formats.plain import read_plain
from pipeline.corpus.formats.tables import read_arrow, read_parquet
from pipeline.corpus.formats.wet import read_wet
from pipeline.corpus.records import Block
from pipeline.corpus.shard import Shard


@dataclass(frozen=True)
class Format:
    """`read` gets the file's unpacked bytes, in which it may seek only if `seeks` is set.

    Raise `revision` with any correction that changes the rows of a file: a refresh then reads such files again.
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
SUFFIXES = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}


def reader_revision(shard: Shard) -> int:
    """An archive may hold any format, so it follows the corrections of all."""
    if shard.format in FORMATS:
        return FORMATS[shard.format].revision
    return 1 + sum(format.revision - 1 for format in FORMATS.values())
