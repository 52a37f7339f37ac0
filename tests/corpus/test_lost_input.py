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


def test_stray_quotes_in_a_tsv(mill):
    rows = [f"{n}\t{chr(34) * (n == 10)}text{chr(34) * (n == 60)}\n" for n in range(100)]
    mill.write("a.tsv", "id\ttext\n" + "".join(rows))
    with pytest.raises(CorpusError, match="quote on line 12 joins lines"):
        mill.run()
    assert mill.run(corpus__quoted=False).documents == 100
    assert mill.run(corpus__delimiter="\t", output__rebuild=True).documents == 50


def test_a_file_that_looks_like_data_is_read_or_excluded(mill):
    for name in ("a.jsonl", "a.jsonl.1", "a.jsonl.sha256"):
        mill.write(name, ["text"])
    with pytest.raises(CorpusError, match="(?s)a.jsonl.1 looks like data.*corpus.exclude=a.jsonl.1"):
        mill.run()
    assert mill.run(corpus__exclude=["a.jsonl.1"]).documents == 1


def test_names_in_a_zip_from_a_mac(mill):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("XXXXXX/a.txt", "text")
    mill.write("c.zip", sink.getvalue().replace(b"XXXXXX", "语料".encode()))
    mill.run()
    assert mill.rows()[0]["source"] == "c.zip/语料/a.txt"
