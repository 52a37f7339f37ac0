"""Lists of blocked domains are opened as a corpus is, and apply to the sources that have URLs."""

import gzip
import io
import tarfile

import pytest

from pipeline import MixSource
from pipeline.errors import ConfigError
from pipeline.selection.filters.domain_lists import find_lists, read_domains
from tests.support import formats
from tests.support.mill import cli

URLS = [
    "https://good.org/",
    "https://www.bad.com/page",
    "http://ann@worse.net/",
    "http://93.184.216.34/?to=ann@mail.org",
    "93.184.216.34:8080/page",
    "93.184.216.34",
    "http://[2606:2800:220:1::25c8]/",
    "http://93.184.216.35/",
]


@pytest.fixture(scope="module")
def pages(new_mill):
    mill = new_mill()
    mill.write("a.jsonl", formats.lines({"text": "a page", "url": url} for url in URLS))
    mill.run(corpus__keep_fields=["url"], corpus__mask=["email", "ip"])
    return mill


def blocked(mill, lists):
    return {row["row"]: row["match"] for row in mill.removed(select__blocked_domains=lists)}


def tar_gz(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return sink.getvalue()


LISTS = {
    "list.gz": gzip.compress(b"bad.com\n"),
    "list.txt.zst": formats.COMPRESSORS[".zst"](b"bad.com"),
    "fineweb.tar.gz": tar_gz({"urls": b"good.org/one-page\n", "domains": b"bad.com\n"}),
    "ut1.tgz": tar_gz({"adult/domains": b"bad.com\n", "adult/usage": b"org\n", "README": b"Read this."}),
    "sheet.csv": b'"bad.com",,\r\n,,\r\n',
    "table.csv": b"Blocked sites\n\nrank;domain;score\n1;bad.com;0.5\n",
    "hosts": b"# caf\xe9\n0.0.0.0 bad.com\n",
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_as_it_is_published(pages, tmp_path, name):
    (tmp_path / name).write_bytes(LISTS[name])
    assert blocked(pages, tmp_path / name) == {1: "bad.com"}


@pytest.mark.parametrize(
    ("first_row", "entries"),
    [("domain", []), ("site", []), ("Host,", []), ("ru", ["ru"]), ('"RU",,', ["ru"]), (".site", ["site"])],
)
def test_the_header_of_a_table_is_told_from_a_top_level_domain(tmp_path, first_row, entries):
    path = tmp_path / "list.csv"
    path.write_text(f"{first_row}\nbad.com\n")
    assert list(read_domains(str(path), list(find_lists(str(path))))) == [*entries, "bad.com"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_cell_of_a_table_may_have_line_breaks(tmp_path, separator, line_end):
    rows = [
        '# a comment with one " in it',
        '"why it is\nblocked"|domain|note',
        'spam|a.com|"seen on\ngood.org\n\nand ""elsewhere"""',
        '"case #3,\ngood.org"|b.com|',
        '5" disks|c.com|',
    ]
    path = tmp_path / "list.csv"
    path.write_text("\n".join(rows).replace("|", separator), newline=line_end)
    assert list(read_domains(str(path), list(find_lists(str(path))))) == ["a.com", "b.com", "c.com"]


def test_several_lists_a_folder_or_a_pattern_and_a_change_in_any_is_noticed(pages, tmp_path):
    (tmp_path / "a.txt").write_text("bad.com")
    (tmp_path / "b.txt").write_text("worse.net")
    both = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for lists in (tmp_path, tmp_path / "*.txt", both):
        assert blocked(pages, lists) == {1: "bad.com", 2: "worse.net"}
    (tmp_path / "b.txt").write_text("good.org")
    assert blocked(pages, both) == {0: "good.org", 1: "bad.com"}
    done = cli("select", f"output.dir={pages.out}", f"select.blocked_domains=[{both[0]},{both[1]}]")
    assert "good.org" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.gz", gzip.compress(b"bad.com\n" * 99)[:-9], "select.blocked_domains: cut.gz is truncated"),
        ("wide.txt", "bad.com".encode("utf-16"), "it is UTF-16, not UTF-8.\n"),
        ("two.csv", b"domain,seen on\nbad.com,good.org\n", "Line 2 of two.csv"),
        ("open.csv", b'a.com,"two\nlines"\nb.com,"spam\nc.com,ads\n', "Line 3 of open.csv"),
        ("empty.txt", b"# nothing\n", "empty.txt lists no domain"),
        ("odd.tar.gz", tar_gz({"domains": b"a.com\nb.com/page\n"}), "Line 2 of odd.tar.gz/domains"),
    ],
    ids=["cut", "UTF-16", "two domains in a row", "an open quote", "empty", "not a domain"],
)
def test_a_list_that_cannot_be_read_is_named(pages, tmp_path, name, content, message):
    (tmp_path / "good.txt").write_text("bad.com")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        blocked(pages, [tmp_path / "good.txt", tmp_path / name])


def test_masking_hides_no_host_from_the_list_and_leaves_no_address_in_a_url(pages, tmp_path):
    (tmp_path / "list").write_text("93.184.216.34\n2606:2800:0220:1::25C8\n")
    addresses = dict.fromkeys([3, 4, 5], "93.184.216.34") | {6: "[2606:2800:220:1::25c8]"}
    assert blocked(pages, tmp_path / "list") == addresses
    assert [row["url"].partition("#masked-id:")[0] for row in pages.rows()[2:6]] == [
        "http://worse.net/",
        "http://93.184.216.34/?to=email@example.com",
        "93.184.216.34:8080/page",
        "192.0.2.1",
    ]


@pytest.mark.parametrize("keep_fields", [[], ["url"]])
def test_a_source_without_urls_is_passed_over_and_the_list_is_refused_if_none_has_any(pages, mill, keep_fields):
    mill.write("a.jsonl", ["no URL"])
    mill.run(corpus__keep_fields=keep_fields)
    (mill.folder / "list").write_text("bad.com")
    keys = {"select__blocked_domains": mill.folder / "list"}
    sources = {"plain": MixSource(dir=mill.out), "web": MixSource(dir=pages.out)}
    assert [source.removed.domain for source in mill.select(mix__sources=sources, **keys).sources] == [0, 1]
    for url_field in ("url", "source", "id", "row"):
        with pytest.raises(ConfigError, match="no domain could be blocked"):
            mill.select(select__url_field=url_field, **keys)
