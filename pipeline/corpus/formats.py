"""The formats of a corpus. To add one, write its reader and give it a row here."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from pipeline.corpus.delimited import read_delimited
from pipeline.corpus.fields import Fields
from pipeline.corpus.jsonl import read_json
from pipeline.corpus.plain import read_plain
from pipeline.corpus.records import Block
from pipeline.corpus.shard import Shard
from pipeline.corpus.tables import read_arrow, read_parquet


@dataclass(frozen=True)
class Format:
    """`read` gets the file's unpacked bytes, in which it may seek only if `seeks` is set."""

    suffixes: tuple[str, ...]
    read: Callable[[IO[bytes], Shard, Fields], Iterator[Block]]
    seeks: bool = False


FORMATS = {
    "jsonl": Format((".jsonl", ".ndjson"), read_json),
    "json": Format((".json",), read_json),
    "parquet": Format((".parquet", ".pq"), read_parquet, seeks=True),
    "arrow": Format((".arrow", ".feather"), read_arrow, seeks=True),
    "csv": Format((".csv",), read_delimited),
    "tsv": Format((".tsv",), read_delimited),
    "text": Format((".txt", ".text"), read_plain),
}
SUFFIXES = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}


def kind_of(name: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name says."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix in COMPRESSIONS:
        return SUFFIXES.get(os.path.splitext(stem)[1]), COMPRESSIONS[suffix]
    return SUFFIXES.get(suffix), None
