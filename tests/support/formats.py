"""Write records in each format that a corpus may have."""

import bz2
import csv
import gzip
import io
import json
import lzma
from contextlib import contextmanager
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.read.formats import delimited as delimited_reader
from pipeline.read.formats.json_records import JsonBlock
from pipeline.zstd import zstd

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def arrow(table, new=pa.ipc.new_stream):
    sink = io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


def delimited(records, **dialect):
    sink = io.StringIO(newline="")
    writer = csv.DictWriter(sink, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return sink.getvalue().encode()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


WRITERS = {
    "a.jsonl": lines,
    "a.ndjson": lines,
    "lines.json": lines,
    "array.json": lambda records: json.dumps(records).encode(),
    "indented.json": lambda records: json.dumps(records, indent=2).encode(),
    "a.parquet": lambda records: parquet(pa.Table.from_pylist(records), row_group_size=2),
    "stream.arrow": lambda records: arrow(pa.Table.from_pylist(records)),
    "file.arrow": lambda records: arrow(pa.Table.from_pylist(records), pa.ipc.new_file),
    "a.csv": delimited,
    "semicolons.csv": lambda records: delimited(records, delimiter=";"),
    "a.tsv": lambda records: delimited(records, delimiter="\t"),
}


@contextmanager
def reading_at_once(at_once):
    """Every block that can be is parsed as a whole, or none is."""
    with (
        mock.patch.object(delimited_reader, "_MIN_BYTES_FOR_ARROW", 1 if at_once else 1 << 30),
        mock.patch.object(JsonBlock, "columns", JsonBlock.columns if at_once else lambda *_: None),
    ):
        yield
