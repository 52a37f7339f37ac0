"""Whether a block is read at once or record by record makes no difference."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import CorpusConfig
from pipeline.encode import choose_encoder
from pipeline.errors import CorpusError
from pipeline.read import streams
from pipeline.read.formats import json_records
from pipeline.read.listing.files import list_corpus
from pipeline.read.reader import in_batches, read_unit
from pipeline.read.records import Columns
from pipeline.read.units import divide
from tests.support import formats
from tests.support.sweeps import sweep

pytestmark = pytest.mark.long

ODD_LINES = [
    *(b"", b"  ", b"{}", b"[]", b"null", b'{"text": null}', b'{"text": 1}', b'{"text": ""}', b' {"text": "a"} '),
    *(b'{"Text": "a"}', b'{"text": "a", "ID": "x"}', b'{"text": "a", "\\u0049d": "x"}', b'{"text": "a", "id": null}'),
    *(
        b'{"text": "a", "id": 7}',
        b'{"text": "a", "id": 1.50}',
        b'{"text": "a", "id": true}',
        b'{"text": "a", "id": [1]}',
    ),
    *(b'{"text": "a", "id": 99999999999999999999}', b'{"text": "a", "id": -0}', b'{"text": "a", "id": NaN}'),
    *(b'{"text": "a", "text": "b"}', b'{"text": "a"}{"text": "b"}', b'{"text": "a"}\0{"text": "b"}', b'{"text": "a",}'),
    *(b'{"text": "\\udc00"}', b'{"text": "\\ud800"}', b'{"text": "a", "x": "\\ud800"}', b'{"text": "a", "x": "\xff"}'),
    *(b'{"text": "a\tb"}', b'{"text": "a\\u0000b\\r\\nc"}', b'{"text": "a", "x": Inf}', b'{"text": "a", "x": 1e999}'),
    *(
        b'{"text": "a", "x": ' + b"[" * 3000 + b"]" * 3000 + b"}",
        b'{"text": "a", "x": {}',
        b'"y": {}}',
        b'{"text": "a"}\r',
    ),
    *(
        b'{"text": "a", "m": null}',
        b'{"text": "a", "m": {"URL": "u"}}',
        b'{"text": "a", "m.url": "v", "m": {"url": "u"}}',
    ),
    *(b'{"text": "a", "x": 01}', b'{"text": "a", "x": 1.}', b'{"text": "a", "x": tru}', b'{"text": "a", "x": "\\q"}'),
    *(b'{"text": "\xff"}', b'{"text": "a", "m": {"url": "\xed\xa0\x80"}}', b'{"text": "a"} null {}', b'{"text": "a"}}'),
    *(b'{"text": "a", "m": 3}', b'\xef\xbb\xbf{"text": "a"}', b'{"text": "%s"}' % (b"long " * 900)),
]
ODD_ROWS = [
    *(
        b"",
        b",",
        b" , ",
        b"1,",
        b"1",
        b"1,a,b",
        b'1,"a\nb"',
        b'1,"a\r\nb"',
        b'1,"a\rb"',
        b'1,"a""b"',
        b'1,a"b"',
        b"1,a\r",
    ),
    *(b'1,"a"b', b'"",""', b"1,\xff", b"1,NA", b"null,null", b"1, a ", b"\xef\xbb\xbf1,a", b"1,a\0b", b"\xc2\xa0,\x1c"),
]


def read(folder, at_once, block_bytes, **keys):
    """Every document and reject, or that the file is refused; and whether any block was read at once."""
    corpus = CorpusConfig(path=folder, max_record_mb=0.008, **keys)
    fields = choose_encoder(corpus).fields(corpus)
    (unit,) = divide(list_corpus(corpus).shards, corpus)
    with (
        formats.reading_at_once(at_once),
        mock.patch.object(streams, "BLOCK_BYTES", block_bytes),
        mock.patch.object(Columns, "of_paths", wraps=Columns.of_paths) as of_paths,
    ):
        try:
            (batch,) = in_batches(read_unit(unit, None, fields, int), fields)
        except CorpusError:
            return "refused", False
        columns = [column.to_pylist() for column in (*batch.origins.columns, *batch.texts, *batch.metadata.values())]
        return (columns, batch.rejects, +batch.empty), of_paths.called


def both_ways(folder, block_bytes=1 << 20, **keys):
    at_once, was_at_once = read(folder, True, block_bytes, **keys)
    assert at_once == read(folder, False, block_bytes, **keys)[0]
    return was_at_once


@pytest.mark.parametrize("unread", [{}, {"x": "a"}, {"x": 0.5}, {"x": [1]}], ids=str)
@pytest.mark.parametrize("id", sweep(["x", 5, None], quick=["x"]))
@pytest.mark.parametrize("keys", [{}, {"keep_fields": ["m.url"], "newlines": "lf"}], ids=["plain", "nested"])
def test_any_odd_line_among_regular_ones(tmp_path, id, keys, unread):
    regular = json.dumps({"text": "é\r\n", "m": {"url": "u"}} | unread | ({"id": id} if id else {})).encode()
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([regular] * 3))
    assert both_ways(tmp_path, **keys)
    for line in ODD_LINES:
        for lines in ([regular, line, regular], [line, regular], [regular, line]):
            (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
            both_ways(tmp_path, **keys)


@pytest.mark.skipif(not json_records._ARROW_IS_STRICT, reason="this version of Arrow is not used for JSON")
def test_records_of_one_shape_are_read_without_an_object_for_each(tmp_path):
    records = [{"id": n, "Text": "é", "meta": {"score": 0.5, "ok": True, "note": None}} for n in range(3)]
    (tmp_path / "a.jsonl").write_bytes(formats.lines(records))
    with mock.patch.object(json_records, "_decoder", side_effect=AssertionError):
        assert both_ways(tmp_path)


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from([*ODD_ROWS, *[b"7,plain text"] * 20]), max_size=12), st.integers(20, 200), st.booleans()
)
def test_any_mix_of_csv_rows(tmp_path_factory, rows, block_bytes, quoted):
    folder = tmp_path_factory.mktemp("csv")
    (folder / "a.csv").write_bytes(b"\n".join([b"id,text", b"0,first", *rows, b""]))
    assert both_ways(folder, block_bytes, quoted=quoted) or set(rows) & set(ODD_ROWS)


@settings(max_examples=80)
@given(
    st.lists(st.text('a \n"\\,[]{}é', min_size=1, max_size=12), min_size=1, max_size=8),
    st.sampled_from([None, 1]),
    st.integers(8, 90),
)
def test_an_array_gives_its_elements_and_their_lines_wherever_blocks_end(tmp_path_factory, texts, indent, block_bytes):
    folder = tmp_path_factory.mktemp("array")
    content = json.dumps([{"text": text, "more": [{}, [1, 2]]} for text in texts], indent=indent)
    (folder / "a.json").write_text(content)
    assert both_ways(folder, block_bytes)
    (_, rows, lines, found, _), rejects, _ = read(folder, 1, block_bytes)[0]
    assert (found, rows, rejects) == (texts, list(range(len(texts))), [])
    starts = [number for number, line in enumerate(content.split("\n"), 1) if line == " {"]
    assert lines == (starts if indent else [1] * len(texts))


@pytest.mark.parametrize("name", formats.WRITERS)
def test_a_regular_file_of_any_format_is_read_as_columns(tmp_path, name):
    (tmp_path / name).write_bytes(formats.WRITERS[name]([{"id": n, "text": f"text {n}"} for n in range(5)]))
    assert both_ways(tmp_path)
