"""Input that is only partly there fails the run."""

import gzip
import io
import zipfile

import pytest

from pipeline.errors import CorpusError, RefusedError
from tests.support.mill import jsonl


def test_a_cut_last_line(mill):
    lines = jsonl(f"text {number}" for number in range(5000))
    mill.write("a.jsonl", lines[:-1])
    assert mill.run().documents == 5000
    mill.write("a.jsonl", lines[: lines.index(b"text 2046")])
    with pytest.raises(CorpusError, match="a.jsonl is truncated.*last line, 2047"):
        mill.run()


@pytest.mark.parametrize("nothing", [b"", gzip.compress(b"\n")], ids=["no bytes", "a blank line"])
def test_emptied_files_count_as_removed(mill, nothing):
    for number in range(10):
        mill.write(f"{number}.jsonl.gz", gzip.compress(jsonl(["text"])))
    mill.run()
    for number in range(9):
        mill.write(f"{number}.jsonl.gz", nothing)
    with pytest.raises(RefusedError, match="(?s)would lose 9 files.*max_removed_fraction"):
        mill.run()
    assert mill.run(corpus__max_removed_fraction=1).documents == 1


def test_one_file_with_most_of_the_documents_counts_as_much_unless_it_is_renamed(mill):
    for name, count in (("a", 1), ("b", 1), ("c", 98)):
        path = mill.write(f"{name}.jsonl", ["text"] * count)
    mill.run()
    path = path.rename(mill.corpus / "d.jsonl")
    assert mill.run().documents == 100
    for lose in (lambda: path.write_bytes(b""), path.unlink):
        lose()
        with pytest.raises(RefusedError, match="would lose 98 of its 100 documents.*d.jsonl"):
            mill.run()


@pytest.mark.parametrize(("name", "mark"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_stray_quotes_in_a_table(mill, name, mark):
    rows = [f"{n}{mark}{chr(34) * (n == 10)}{'text ' * 9}{chr(34) * (n == 60)}\n" for n in range(100)]
    mill.write(name, f"id{mark}text\n" + "".join(rows))
    with pytest.raises(CorpusError, match="quote on line 12 joins lines"):
        mill.run()
    assert mill.run(corpus__quoted=False).documents == 100
    assert mill.run(corpus__delimiter=mark, output__rebuild=True).documents == 50


def test_a_cut_last_row(mill):
    mill.write("a.csv", "id,text,lang\n" + "1,some text,en\n" * 500 + "2,some t")
    with pytest.raises(CorpusError, match="a.csv is truncated.*on line 502"):
        mill.run()


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_hole_of_a_crashed_write(mill, name):
    whole = jsonl(["some text"] * 5000) if name == "a.jsonl" else b"id,text\n" + b"1,some text\n" * 5000
    start, end = (whole.index(b"some", place) for place in (5000, 50_000))
    mill.write(name, whole[:start] + bytes(end - start) + whole[end:])
    with pytest.raises(CorpusError, match="long run of null bytes"):
        mill.run()


@pytest.mark.parametrize("name", ["a.jsonl.1", "a.jsonl-20260101.gz", "b.txt.1", "c.tar.gz.1"])
def test_a_file_that_looks_like_data_is_read_or_excluded(mill, name):
    for own in ("a.jsonl", name, "a.jsonl.sha256"):
        mill.write(own, ["text"])
    with pytest.raises(CorpusError, match=f"(?s){name} looks like data.*corpus.exclude={name}"):
        mill.run()
    assert mill.run(corpus__exclude=[name]).documents == 1


def test_names_in_a_zip_from_a_mac(mill):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("XXXXXX/a.txt", "text")
    mill.write("c.zip", sink.getvalue().replace(b"XXXXXX", "语料".encode()))
    mill.run()
    assert mill.rows()[0]["source"] == "c.zip/语料/a.txt"
