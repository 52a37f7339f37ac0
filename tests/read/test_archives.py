"""An archive gives the rows of the folder that it holds. A WET file gives its pages."""

import gzip
import io
import tarfile
import zipfile

import pyarrow as pa
import pytest

from pipeline.errors import CorpusError
from tests.support import formats, needs, servers
from tests.support.hub import Site
from tests.support.mill import jsonl

pytestmark = pytest.mark.long

# Not in the order of their names.
FILES = {
    "z/b.JSONL.gz": gzip.compress(jsonl(["Two.", "Three."]) + b"bad\n"),
    "a.txt": b"One.",
    "m/c.parquet": formats.parquet(pa.table({"text": ["Four."]})),
    "empty.txt": b"",
    "__MACOSX/._a.txt": b"junk",
    ".git/x.txt": b"junk",
    "README.md": b"junk",
    "LICENSE.txt": b"junk",
    "notes.md": b"junk",
}


def tar(files):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return sink.getvalue()


def zip_(files):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return sink.getvalue()


ARCHIVES = {
    "c.tar": tar,
    "c.tar.gz": lambda files: gzip.compress(tar(files)),
    "c.TGZ": lambda files: gzip.compress(tar(files)),
    "c.tar.zst": lambda files: formats.COMPRESSORS[".zst"](tar(files)),
    "c.zip": zip_,
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_gives_the_rows_of_its_folder(mill, name):
    mill.keys["corpus__max_bad_fraction"] = 0.5
    for path, data in FILES.items():
        mill.write(f"../folder/{name}/{path}", data)
    mill.write(name, ARCHIVES[name](FILES))
    mill.run()
    assert mill.texts() == ["One.", "Four.", "Two.", "Three."]
    assert mill.rows()[0]["source"] == f"{name}/a.txt"
    assert mill.result() == mill.from_scratch(corpus__path=mill.folder / "folder")
    assert mill.run().status == "unchanged"
    assert mill.verify().ok
    assert mill.run(corpus__exclude=["z"]).documents == 2
    assert mill.run(corpus__include=[f"{name}/*.txt"]).documents == 1


@pytest.mark.parametrize("name", ["c.tar.gz", "c.zip"])
def test_an_archive_at_a_url_and_one_within_it(mill, name):
    with servers.serving(Site()) as site:
        site.commit({name: ARCHIVES[name]({"a.txt": b"One.", "inner.zip": zip_({"b.txt": b"Two."})})})
        mill.run(corpus__path=f"{site.url}/{name}", corpus__format="text")
    assert [row["source"] for row in mill.rows()] == [f"{name}/a.txt", f"{name}/inner.zip/b.txt"]


@pytest.mark.parametrize("name", ["c.tar.gz", "c.zip"])
@pytest.mark.parametrize("place", ["", "c/"])
def test_an_archive_beside_its_unpacked_files_doubles_none_and_loses_none(mill, name, place):
    mill.write(name, ARCHIVES[name]({"a.txt": b"One.", "b.txt": b"Two."}))
    mill.write(f"{place}a.txt", "One.")
    mill.write(f"{place}b.txt", "Six.")
    mill.run()
    assert sorted(mill.texts()) == ["One.", "Six.", "Two."]
    mill.write(f"{place}b.txt", "Two.")
    mill.run()
    assert [row["source"] for row in mill.rows()] == [f"{place}a.txt", f"{place}b.txt"]


WHOLE = {"a.txt": b"One." * 200, "b.txt": b"Two."}
BROKEN = {
    **{f"cut-at-{end}.tar": tar(WHOLE)[:end] for end in (100, 700, 1536, 1600, 2560)},
    "header.tar": tar(WHOLE)[:1536] + b"x" * 512 + tar(WHOLE)[2048:],
    "twice.tar": tar(WHOLE) * 2,
    "cut.tar.gz": gzip.compress(tar(WHOLE))[:-4],
    "cut.zip": zip_(WHOLE)[:-10],
    "member.zip": zip_({"a.jsonl.gz": gzip.compress(jsonl(["text"]))[:-5]}),
    "deep.zip": zip_({"a.zip": zip_({"b.zip": zip_({"c.zip": zip_(WHOLE)})})}),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_archive_publishes_nothing(mill, name):
    mill.write(name, BROKEN[name])
    with pytest.raises(CorpusError, match=f"(?s){name}.*corpus.exclude"):
        mill.run()
    assert not (mill.out / "state.json").exists()


def test_the_limit_on_a_record_holds_for_a_member_and_markdown_alone_is_data(mill):
    mill.write("c.zip", zip_({"large.md": b"x" * 5_000_000, "small.md": b"# One", "README.md": b"junk"}))
    mill.run(corpus__max_record_mb=0.001, corpus__max_bad_fraction=0.5)
    assert mill.texts() == ["# One"]
    assert mill.rejects()[0]["source"] == "c.zip/large.md"


def warc(kind, text):
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: http://a.example/\r\nWARC-Record-ID: <urn:{len(text)}>\r\n"
    )
    return f"{head}Content-Length: {len(text)}\r\n\r\n".encode() + text + b"\r\n\r\n"


@pytest.mark.parametrize("format", ["auto", "text", "jsonl"])
def test_a_real_wet_file_gives_its_page(mill, format):
    path = needs.shared("faults/whirlwind.warc.wet.gz")
    assert mill.run(corpus__path=path, corpus__format=format, corpus__keep_fields=["url"]).stats["text_bytes"] == 4456
    (row,) = mill.rows()
    assert row["id"] == "<urn:uuid:ba729a40-ff84-4085-8d48-0a5b2ee0c42d>"
    assert "wikipedia.org" in row["url"]


def test_a_cut_wet_file_is_refused_wherever_a_record_is_incomplete(mill):
    first, second = warc("warcinfo", b"about") + warc("conversion", b"One."), warc("conversion", b"Second page.")
    for end in range(3, len(second) - 4, 9):
        mill.write("a.wet", first + second[:end])
        with pytest.raises(CorpusError, match="a.wet"):
            mill.run(workers=1)
    mill.write("a.wet", first + second + warc("conversion", b"\xff") + warc("conversion", b""))
    assert mill.run(corpus__max_bad_fraction=0.5).stats["records"] == {"read": 4, "empty": 1, "rejected": 1}


@pytest.mark.parametrize(
    ("name", "data", "shown"),
    [
        ("a.warc", warc("response", b"<html>"), "response records"),
        ("a.bin", tar(WHOLE), "tar archive"),
        ("a.txt", warc("conversion", b"x"), "WARC"),
    ],
)
@pytest.mark.parametrize("unit", ["file", "line"])
def test_a_container_is_never_taken_for_text(mill, name, data, shown, unit):
    mill.write(name, data)
    with pytest.raises(CorpusError, match=shown):
        mill.run(corpus__format="text", corpus__text_unit=unit)
