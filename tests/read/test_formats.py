"""Files as people really save them give the clean result, or a message that names the cause."""

import bz2
import datetime
import gzip
import json
import lzma

import pyarrow as pa
import pytest

from pipeline.errors import CorpusError
from pipeline.zstd import zstd
from tests.support import formats

TEXTS = ["one, two; three", 'a "quote"\nand\r\na\ttab ', "é\u2028\x00\\ [{😀"]
RECORDS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
LINES = formats.lines(RECORDS)
CSV = formats.delimited(RECORDS)


def table(texts, ids=("0", "1", "2")):
    return pa.table({"id": ids, "text": texts})


def test_every_format_and_compression_mixes_in_one_corpus(mill):
    names = []
    for name, write in formats.WRITERS.items():
        for suffix, compress in formats.COMPRESSORS.items():
            names.append(name + suffix)
            mill.write(names[-1], compress(write(RECORDS)))
    mill.run()
    assert mill.texts() == TEXTS * len(names)
    places = [(row["source"], row["row"], row["id"]) for row in mill.rows()]
    assert places == [(name, row, str(row)) for name in sorted(names) for row in range(3)]


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    return compressor.compress(data) + compressor.flush()


VARIANTS = {
    "bom.jsonl": b"\xef\xbb\xbf" + LINES,
    "crlf.jsonl": LINES.replace(b"\n", b"\r\n"),
    "cr.jsonl": LINES.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n" + LINES.replace(b"\n", b"\n \r\n\n"),
    "no-final-newline.jsonl": LINES.rstrip(),
    "UPPER.JSONL": LINES,
    "capital.jsonl": LINES.replace(b'"text"', b'"Text"'),
    "nan.jsonl": LINES.replace(b'{"id"', b'{"score": NaN, "odd": "\\ud800", "id"'),
    "types.jsonl": formats.lines({"id": n, "meta": [1, "x", {}][n], "text": t} for n, t in enumerate(TEXTS)),
    "members.jsonl.gz": gzip.compress(LINES[:50]) + gzip.compress(LINES[50:]),
    "frames.jsonl.zst": zstd.compress(LINES[:50]) + zstd.compress(LINES[50:]),
    "streams.jsonl.bz2": bz2.compress(LINES[:50]) + bz2.compress(LINES[50:]),
    "padded.jsonl.xz": lzma.compress(LINES[:50]) + bytes(4) + lzma.compress(LINES[50:]) + bytes(8),
    "window.jsonl.zst": long_window(LINES),
    "array.jsonl": json.dumps(RECORDS, indent=1).encode(),
    "objects.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "bom.json": b"\xef\xbb\xbf" + json.dumps(RECORDS).encode(),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "bom.csv": b"\xef\xbb\xbf" + CSV,
    "title.csv": b"Export of May\r\n\r\n" + CSV + b",\r\n\r\n",
    "capital.csv": CSV.replace(b"id,text", b"ID,Text"),
    "large.parquet": formats.parquet(table(pa.array(TEXTS, pa.large_string()), [0, 1, 2])),
    "dictionary.parquet": formats.parquet(table(pa.array(TEXTS).dictionary_encode())),
    "binary.parquet": formats.parquet(table(pa.array(TEXTS, pa.binary()))),
    "view.parquet": formats.parquet(table(pa.array(TEXTS, pa.string_view()))),
    "view.arrow": formats.arrow(table(pa.array(TEXTS, pa.string_view()))),
    "capital.parquet": formats.parquet(table(TEXTS).rename_columns(["id", "Text"])),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_ordinary_variant_gives_the_clean_result(mill, name):
    mill.write(name, VARIANTS[name])
    assert mill.run().stats["records"] == {"read": 3, "empty": 0, "rejected": 0}
    assert mill.texts() == TEXTS
    assert [(row["row"], row["id"]) for row in mill.rows()] == [(0, "0"), (1, "1"), (2, "2")]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", '{"text": "déjà"}'), ("a.csv", "text\ndéjà"), ("a.txt", "déjà")]
)
def test_another_encoding_is_named_and_then_read(mill, name, text, encoding):
    mill.write(name, text.encode(encoding))
    with pytest.raises(CorpusError, match=f"(?si){name}.*{encoding.removesuffix('-le')}.*corpus.encoding"):
        mill.run()
    mill.run(corpus__encoding=encoding)
    assert mill.texts() == ["déjà"]


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.parquet", "stream.arrow", "a.csv"])
def test_a_missing_text_field_lists_the_fields_that_are_there(mill, name):
    mill.write(name, formats.WRITERS[name]([{"url": "x", "body": "hello"}]))
    with pytest.raises(CorpusError, match=r"fields: 'url', 'body'.*corpus.text_field"):
        mill.run(corpus__max_bad_fraction=1)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_and_kept_fields(mill, name):
    records = [{"doc": {"body": "a", "url": "x"}, "source": "web", "year": 1999}, {"doc": {"body": "b"}}]
    mill.write(name, formats.WRITERS[name](records))
    mill.run(corpus__text_field="doc.body", corpus__keep_fields=["doc.url", "source", "year"])
    assert mill.texts() == ["a", "b"]
    kept = [(row["id"], row["doc.url"], row["record_source"], row["year"], row["source"]) for row in mill.rows()]
    assert kept == [(None, "x", "web", "1999", name), (None, None, None, None, name)]


def test_a_kept_date_becomes_a_string(mill):
    mill.write("a.parquet", formats.parquet(pa.table({"text": ["a"], "day": [datetime.date(2020, 1, 2)]})))
    mill.run(corpus__keep_fields=["day"])
    assert mill.rows()[0]["day"] == "2020-01-02"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [" a\r\nb\r\n\r\n---\r\nc \r\n"]),
        ({"corpus__newlines": "lf"}, [" a\nb\n\n---\nc \n"]),
        ({"corpus__text_unit": "line"}, [" a", "b", "---", "c "]),
        ({"corpus__separator": "---"}, [" a\r\nb\r\n", "c "]),
        ({"corpus__separator": ""}, [" a\r\nb", "---\r\nc "]),
    ],
)
def test_plain_text(mill, keys, expected):
    mill.write("a.txt", "\ufeff a\r\nb\r\n\r\n---\r\nc \r\n")
    mill.run(**keys)
    assert mill.texts() == expected


def test_a_source_tree_is_read_as_text(mill):
    for name in ("src/a.c", "Makefile", "data.json", ".git/config"):
        mill.write(name, name)
    mill.run(corpus__format="text")
    assert mill.texts() == ["Makefile", "data.json", "src/a.c"]


def test_a_space_after_each_delimiter_is_not_part_of_the_text_and_indentation_is(mill):
    mill.write("a.csv", 'id, note, text\n1, "a ""b"",\nc",   indented\n 2, , "  quoted, too"\n3,x,tight\n')
    mill.run()
    assert mill.texts() == ["  indented", "  quoted, too", "tight"]
    assert [row["id"] for row in mill.rows()] == ["1", " 2", "3"]


def test_an_array_on_one_line_of_a_jsonl_file_names_the_key_that_reads_it(mill):
    mill.write("a.jsonl", json.dumps(RECORDS))
    with pytest.raises(CorpusError, match="corpus.format=json"):
        mill.run()
    mill.run(corpus__format="json")
    assert mill.texts() == TEXTS


def test_a_tsv_with_bare_quotes_names_the_key_that_reads_it(mill):
    mill.write("a.tsv", 'id\ttext\n1\t"Well, he said\n2\tand left\n')
    with pytest.raises(CorpusError, match="corpus.quoted=false"):
        mill.run()
    mill.run(corpus__quoted=False)
    assert mill.texts() == ['"Well, he said', "and left"]
