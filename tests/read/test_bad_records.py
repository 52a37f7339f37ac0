"""Records read = documents + empty + rejected, and nothing good is lost with something bad."""

import gzip
import json
import resource
import shlex
import subprocess
import sys
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import CorpusError
from pipeline.read import batch, streams
from tests.support import formats, oracle, texts
from tests.support.mill import COMMAND, jsonl

BAD_JSON = {
    b'{"text": "a" "b"}': "malformed JSON",
    b'{"text": "\xff"}': "invalid UTF-8",
    b'{"text": "\\ud800"}': "lone surrogate",
    b'{"text": null}': "null",
    b'{"body": "a"}': "no field 'text'",
    b'{"text": 5}': "a number",
    b'{"text": ["a"]}': "a list",
    b"17": "not an object",
}


def test_each_bad_record_is_rejected_alone_with_its_line_and_reason(mill):
    bad = BAD_JSON | {b'{"text": "cut sh': "malformed JSON", b"[" * 100_000: "nested too deeply"}
    mill.write("a.jsonl", b"\n" + b"".join(line + b"\n" + jsonl(["good", ""]) for line in bad))
    assert mill.run(corpus__max_bad_fraction=0.5).stats["records"] == {"read": 30, "empty": 10, "rejected": 10}
    assert mill.texts() == ["good"] * 10
    for number, (reject, reason) in enumerate(zip(mill.rejects(), bad.values(), strict=True)):
        assert (reject["source"], reject["line"]) == ("a.jsonl", 2 + 3 * number)
        assert reason in reject["reason"]


def render(form, records):
    """A record is a text, or the number of a way to be bad."""
    if form in ("jsonl", "json"):
        items = [json.dumps({"text": r}).encode() if isinstance(r, str) else list(BAD_JSON)[r] for r in records]
        return b"\n".join(items) if form == "jsonl" else b"[" + b",\n".join(items) + b"]"
    if form == "csv":
        bad = (b"1,\xff", b"1,a,b", b"1")
        cells = [b'1,"%s"' % r.replace('"', '""').encode() if isinstance(r, str) else bad[r % 3] for r in records]
        return b"\r\n".join([b"id,text", *cells])
    values = [r.encode() if isinstance(r, str) else (None, b"\xff")[r % 2] for r in records]
    table = pa.table({"text": pa.array(values, pa.binary()).view(pa.string())})
    return formats.parquet(table, row_group_size=3) if form == "parquet" else formats.arrow(table)


TEXT = st.lists(st.sampled_from([*texts.AWKWARD, *'",\\{}[]']), max_size=6).map("".join)
FILE = st.tuples(
    st.sampled_from(["jsonl", "json", "csv", "parquet", "arrow"]),
    st.sampled_from(["", "", ".gz", ".zst"]),
    st.lists(TEXT | st.integers(0, len(BAD_JSON) - 1), max_size=20).map(lambda records: [*records, "last"]),
)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(FILE, min_size=1, max_size=4), st.integers(1, 2000), st.integers(40, 300), st.sampled_from([24, 1e-4]))
def test_any_mix_of_good_and_bad_records_is_accounted_for(new_mill, files, batch_bytes, block, split_mb):
    mill, records = new_mill(), []
    for number, (form, suffix, content) in enumerate(files):
        name = f"{number}.{form}{suffix}"
        mill.write(name, formats.COMPRESSORS[suffix](render(form, content)))
        records += [(name, row, record) for row, record in enumerate(content)]
    with (
        mock.patch.object(batch, "BATCH_BYTES", batch_bytes),
        mock.patch.object(streams, "BLOCK_BYTES", block),
    ):
        stats = mill.run(corpus__max_bad_fraction=1, corpus__split_mb=split_mb).stats
    good = [item for item in records if isinstance(item[2], str) and item[2]]
    bad = [name for name, _, record in records if isinstance(record, int)]
    assert [(row["source"], row["row"], text) for row, text in zip(mill.rows(), mill.texts(), strict=True)] == good
    assert [reject["source"] for reject in mill.rejects()] == bad
    assert stats["records"] == {
        "read": len(records),
        "empty": len(records) - len(good) - len(bad),
        "rejected": len(bad),
    }


def test_too_many_bad_records_publish_nothing_and_raising_the_limit_reuses_the_work(mill):
    mill.write("a.jsonl", jsonl(["good"] * 9) + b"oops\n")
    with pytest.raises(CorpusError, match=r"(?s)1 of 10 records.*max_bad_fraction=0.001.*a.jsonl:10: malformed"):
        mill.run()
    assert not (mill.out / "state.json").exists()
    result = mill.run(corpus__max_bad_fraction=0.1)
    assert (result.documents, result.made) == (9, 0)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_a_file_of_only_bad_records_fails_and_an_empty_one_is_counted(mill, form):
    mill.write("good.jsonl", ["good"])
    mill.write(f"z.{form}", render(form, [0, 1]) + b"\n" * (form == "jsonl"))
    with pytest.raises(CorpusError, match=f"Every record is bad in z.{form}"):
        mill.run(corpus__max_bad_fraction=1)
    mill.write(f"z.{form}", b"")
    assert mill.run().changes.added == 2


MANY = [{"text": f"document {number}"} for number in range(300)]
CORRUPT = {
    **{f"a.jsonl{s}": compress(formats.lines(MANY))[:-9] for s, compress in formats.COMPRESSORS.items() if s},
    **{name: formats.WRITERS[name](MANY)[:-8] for name in ("a.parquet", "stream.arrow", "file.arrow", "array.json")},
    "open-quote.csv": b'text\n"one\ntwo\n',
    "unsaid.jsonl": gzip.compress(formats.lines(MANY)),
    "plain.jsonl.gz": formats.lines(MANY),
    **{
        f"later-stream.jsonl{s}": compress(jsonl(["one"])) + bytes(8) + compress(formats.lines(MANY))[8:]
        for s, compress in formats.COMPRESSORS.items()
        if s
    },
    "joined.arrow": formats.WRITERS["stream.arrow"](MANY) * 2,
    "mixed-ends.jsonl": formats.lines(MANY) + formats.lines(MANY).replace(b"\n", b"\r"),
    "stray-quotes.json": b'[{"Text": "a"}, {"Text": "b"c"}, {"Text": "d"}, {"Text": "e"f"}]',
    "inner-quotes.csv": b'id,text\nx,"He said "hi" and\nthen, he left\nfor good, they say"\n',
    "no-such-column.csv": b"id,type,content\n1,image,a cat\n2,text,hello\n3,text,world\n",
    "no-such-lone-column.csv": b"content\na cat\ntext\nhello\n",
}


@pytest.mark.parametrize("name", CORRUPT)
def test_a_corrupt_file_is_named_and_the_others_are_kept(mill, name):
    mill.write(name, CORRUPT[name])
    mill.write("z.jsonl", ["good"])
    with pytest.raises(CorpusError, match=f"(?s){name}.*corpus.exclude"):
        mill.run(workers=1)
    assert not (mill.out / "state.json").exists()
    assert mill.run(corpus__exclude=[name]).made == 0
    assert mill.texts() == ["good"]


PEAK = "import os, subprocess, sys; _, s, u = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0); print(s, u.ru_maxrss)"


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.jsonl.gz", b'{"text": "', b'"}\n{"text": "good"}\n'),
        ("a.json.gz", b'[{"text": "', b'"}, {"text": "good"}]'),
        ("a.csv.gz", b'text\n"', b'"\ngood\n'),
        ("a.txt.gz", b"", b"\ngood\n"),
    ],
    ids=["jsonl", "json", "csv", "text"],
)
@pytest.mark.slow
def test_a_gigabyte_on_one_line_is_rejected_without_being_held(mill, name, before, after):
    mill.write(name, gzip.compress(before) + gzip.compress(b"a" * 2**24) * 64 + gzip.compress(after))
    words = mill.words(corpus__max_bad_fraction=0.5, corpus__text_unit="line")
    output = subprocess.check_output(
        [sys.executable, "-c", PEAK, *COMMAND, "tokenize", *words],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
    )
    status, kilobytes = map(int, output.splitlines()[-1].split())
    assert (status, mill.texts()) == (0, ["good"])
    assert "corpus.max_record_mb=64" in mill.rejects()[0]["reason"]
    assert kilobytes < 400_000


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet", "arrow"])
def test_the_record_limit_holds_in_every_format(mill, form):
    mill.write(f"a.{form}", render(form, ["before", "x" * 2000, "after"]))
    mill.run(corpus__max_record_mb=0.001, corpus__max_bad_fraction=0.5)
    assert mill.texts() == ["before", "after"]


def test_a_20_mb_book_is_exact(mill, tiny_tokenizer):
    chapter = "".join(texts.real()) + "Ende – fin.\nX"
    count = 20_000_000 // len(chapter) + 1
    mill.write("book.txt", (chapter + "\n.") * count)
    mill.run()
    (ids,) = oracle.ask("encode", folder=tiny_tokenizer, texts=[chapter + "\n."])["ids"]
    assert mill.rows()[0]["input_ids"] == [*ids * count, 1]


@pytest.mark.parametrize("roots", [["."], ["en", "de"]])
def test_the_suggested_exclusion_leaves_out_that_file_alone(mill, roots):
    mill.write("de/part 0.jsonl.gz", b"corrupt")
    for name in ("en/part 0.jsonl.gz", "en/de/part 0.jsonl.gz"):
        mill.write(name, gzip.compress(jsonl([name])))
    mill.keys["corpus__path"] = [str(mill.corpus / root) for root in roots]
    with pytest.raises(CorpusError) as caught:
        mill.run()
    mill.run(corpus__exclude=shlex.split(caught.value.remedy.splitlines()[0].partition("corpus.exclude=")[2]))
    assert mill.texts() == ["en/de/part 0.jsonl.gz", "en/part 0.jsonl.gz"]


@pytest.mark.parametrize("content", ["id,text,\n1,whole,\n2,one, two\n", "text\nwhole\nDear John,\n"])
def test_a_text_is_never_cut_at_a_stray_delimiter(mill, content):
    mill.write("a.csv", content)
    mill.run(corpus__max_bad_fraction=0.5)
    assert mill.texts() == ["whole"]
    assert [reject["line"] for reject in mill.rejects()] == [3]


def test_blank_quoted_texts_are_records(mill):
    mill.write("a.csv", 'text\n"  "\n\n""\nlast\n')
    assert mill.run().stats["records"] == {"read": 3, "empty": 1, "rejected": 0}
    assert mill.texts() == ["  ", "last"]


def test_files_that_are_valid_and_suspicious_are_named(mill):
    mill.write("a.tsv", 'id\ttext\n1\t"It begins\n2\tmiddle\n3\tit ends"\n')
    mill.write("b.jsonl.gz", b"")
    assert "a quote on line 2 joins lines" in mill.cli().stderr
    shown = mill.cli(corpus__quoted=False).stderr
    assert "as a failed write leaves: b.jsonl.gz" in shown
