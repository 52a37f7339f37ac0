"""Records in the shapes that people have them in. Where a key is needed, the error gives it."""

import json
import re
import shlex
import subprocess
import sys
from unittest import mock

import pyarrow as pa
import pytest

from pipeline.errors import ConfigError, CorpusError
from pipeline.read import streams
from tests.support import formats
from tests.support.formats import reading_at_once
from tests.support.mill import COMMAND, cli

TWO = [{"text": "One."}, {"text": "Two."}]


@pytest.fixture(params=[1, 1 << 30], ids=["as columns", "one by one"])
def either_way(request):
    with reading_at_once(request.param == 1):
        yield


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '["One.", "Two."]'),
        ("a.json", '\ufeff[\r\n"One.",\r\n"Two."\r\n]'),
        ("a.json", '{\n"text": "One."\n}\n{\n"text": "Two."\n}'),
        ("a.json", '{"id": 1,\n"text": "One."}\n{"id": 2,\n"text": "Two."}'),
    ],
)
def test_json_that_needs_no_key(mill, name, content):
    mill.write(name, content)
    mill.run()
    assert mill.texts() == ["One.", "Two."]


@pytest.mark.parametrize("block_bytes", [7, 1 << 20])
@pytest.mark.parametrize(
    ("field", "content"),
    [
        ("data", json.dumps({"version": "data", "x": {"data": [1]}, "data": TWO, "y": ["]"]}, indent=1)),
        ("a.b", json.dumps({"b": [1], "a": {"c": [2], "B": TWO}})),
        ("data", '{"data": ["One."]}\n{"data": []}\n{"data": ["Two."]}\n'),
    ],
)
def test_records_under_a_key(mill, field, content, block_bytes):
    mill.write("a.json", content)
    with mock.patch.object(streams, "BLOCK_BYTES", block_bytes):
        assert mill.run(corpus__records_field=field).stats["records"]["read"] == 2
    assert mill.texts() == ["One.", "Two."]
    with pytest.raises(CorpusError, match="no list under 'other'"):
        mill.run(corpus__records_field="other", output__rebuild=True)


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"a.json": {"version": 1, "data": TWO}}, 0),
        ({"a.jsonl": TWO[0], "b.jsonl": {"url": "x", "content": "Two."}}, -1),
    ],
)
def test_the_key_that_the_error_names_reads_the_corpus(mill, files, place):
    for name, record in files.items():
        mill.write(name, json.dumps(record))
    with pytest.raises(CorpusError) as caught:
        mill.run()
    key = re.findall(r"corpus\.\w+_field=\S+", caught.value.message)[place]
    assert cli(*mill.words(), *shlex.split(key)).returncode == 0
    assert mill.texts() == ["One.", "Two."]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_fields_are_joined_or_tried_in_turn(mill, name, either_way):
    mill.write(name, formats.WRITERS[name]([{"title": "Rye", "body": "A {grain}.", "year": 1999}] * 2))
    mill.run(corpus__text_template=r"{{{title}}}\n\n{body}")
    assert mill.texts() == ["{Rye}\n\nA {grain}."] * 2
    mill.run(corpus__text_template="{year}: {title}", output__rebuild=True)
    assert mill.texts()[0] == "1999: Rye"
    mill.run(corpus__text_field=["text", "body", "title"], output__rebuild=True)
    assert mill.texts()[0] == "A {grain}."


def test_a_record_without_a_joined_field_is_a_reject_and_null_is_no_field(mill, either_way):
    mill.write(
        "a.jsonl", formats.lines([{"title": "Rye", "body": "x"}, {"title": "Oat"}, {"body": None, "title": "Pea"}])
    )
    mill.run(corpus__text_template="{title} {body}", corpus__max_bad_fraction=1)
    assert mill.texts() == ["Rye x"]
    assert "no field 'body'" in mill.rejects()[0]["reason"]
    mill.run(corpus__text_field=["body", "title"], output__rebuild=True)
    assert mill.texts() == ["x", "Oat", "Pea"]


@pytest.mark.parametrize("template", ["{title!r}", "{title:>9}", "{}", "{title", "no field", "{a[0]}"])
def test_only_names_stand_in_a_templates_braces(mill, template):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(ConfigError, match="corpus.text_template"):
        mill.run(corpus__text_template=template)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_list_is_indexed(mill, name, either_way):
    mill.write(name, formats.WRITERS[name]([{"a": {"turns": TWO}}, {"a": {"turns": []}}]))
    mill.run(corpus__text_field="a.turns.0.text", corpus__keep_fields=["a.turns.-1.text"], corpus__max_bad_fraction=0.5)
    assert (mill.texts(), mill.rows()[0]["a.turns.-1.text"], len(mill.rejects())) == (["One."], "Two.", 1)


def test_a_table_with_no_rows_has_no_records(mill):
    mill.write("a.jsonl", ["One."])
    mill.write("b.parquet", formats.parquet(pa.table({})))
    mill.write("c.arrow", formats.arrow(pa.table({})))
    assert mill.run().stats["records"]["read"] == 1


def test_markdown_is_data_only_where_there_is_no_other(mill):
    for name in ("a.md", "LICENSE.md", "CHANGELOG.md", "README.md"):
        mill.write(name, name)
    mill.run()
    assert mill.texts() == ["a.md"]
    assert [
        row["source"] for row in mill.from_scratch(corpus__format="text", corpus__include=["README.md", "a.md"])[0]
    ] == ["README.md", "a.md"]
    mill.write("b.jsonl", ["One."])
    assert [row["source"] for row in mill.from_scratch()[0]] == ["b.jsonl"]


def test_a_dolma_root_is_read_without_its_attributes(mill):
    mill.write("documents/a.jsonl.gz", formats.COMPRESSORS[".gz"](formats.lines(TWO)))
    mill.write("attributes/lang/a.jsonl.gz", formats.COMPRESSORS[".gz"](b'{"id": "1", "attributes": {}}\n'))
    mill.write("attributes/lang/real.jsonl", ["Three."])
    mill.run()
    assert mill.texts() == ["Three.", "One.", "Two."]
    assert mill.json("manifest")["passed_over"] == {"Dolma attributes": 1}


PEAK = "import os, subprocess, sys; _, s, u = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0); print(s, u.ru_maxrss)"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.parquet",
            lambda: formats.parquet(
                pa.table({"text": pa.DictionaryArray.from_arrays([0] * 1000, ["the " * 112_000])}), store_schema=False
            ),
        ),
        ("a.jsonl", lambda: b'{"text": "hello", "id": 0.5, "unread": [' + b"{}," * 10_000_000 + b"{}]}\n"),
    ],
    ids=["one repeated text", "a field that nobody reads"],
)
def test_memory_follows_what_is_read_and_decoded(mill, name, content):
    mill.write(name, content())
    # A limit below the repeated text spares the time of tokenizing it. It is decoded all the same.
    words = mill.words(corpus__max_record_mb=0.4 if name == "a.parquet" else 64, corpus__max_bad_fraction=1)
    mill.write("b.jsonl", ["text"])
    output = subprocess.run([sys.executable, "-c", PEAK, *COMMAND, "tokenize", *words], capture_output=True, text=True)
    assert int(output.stdout.split()[-1]) < 400_000
    assert "Traceback" not in output.stderr
    assert len(mill.receipts()) == 2
