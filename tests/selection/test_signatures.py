"""One pass computes all that a selection needs of the documents' words, and the output keeps it."""

import shutil

import pytest

from pipeline import MixSource
from pipeline.selection.words import of_rows
from pipeline.selection.words import texts as decoding
from tests.support import formats, needs, texts
from tests.support.mill import contents

pytestmark = pytest.mark.long

WORDS = texts.prose()
PAGES = [" ".join(WORDS[start : start + 200]) + "." for start in range(0, 1600, 200)]


@pytest.fixture
def keys(mill, caplog):
    """An output with a short page, a near copy and a leak, and the keys that leave those out."""
    mill.write("a.jsonl", [*PAGES[:4], "Too short."])
    mill.write("b.jsonl", [*PAGES[4:], f"{PAGES[0]} Again."])
    mill.run()
    items = [{"question": PAGES[5][:200], "note": PAGES[6][:200]}, {"question": "Why?"}]
    (mill.folder / "test.jsonl").write_bytes(formats.lines(items))
    caplog.set_level("INFO")
    return {
        "select__quality": ["gopher"],
        "select__thresholds": {"alphabetic_words": None},
        "select__dedup": "near",
        "select__benchmarks": [str(mill.folder / "test.jsonl")],
        "select__benchmark_fields": ["question"],
    }


def verdicts(mill, **keys):
    return {(row["source"], row["row"]): row["reason"] for row in mill.removed(**keys)}


ALL_THREE = {("a.jsonl", 4): "quality", ("b.jsonl", 1): "benchmark", ("b.jsonl", 4): "near"}


def test_each_part_is_decoded_once(mill, keys, monkeypatch):
    decoded = mill.folder / "decoded"

    def decode(self, ids, decode=decoding.Decoder.decode):
        with decoded.open("a") as file:
            print(len(ids), file=file)
        return decode(self, ids)

    monkeypatch.setattr(decoding.Decoder, "decode", decode)
    assert verdicts(mill, **keys) == ALL_THREE
    assert decoded.read_text().split() == ["5", "5"]


def test_another_threshold_searches_nothing_and_has_the_same_figures(mill, keys, caplog):
    first = mill.select(**keys)
    assert "indexing benchmarks" in caplog.text
    assert "signing" in caplog.text
    caplog.clear()
    keys["select__thresholds"] |= {"min_words": 1}
    second = mill.select(**keys)
    assert "indexing benchmarks" not in caplog.text
    assert "signing" not in caplog.text
    assert second.benchmarks == first.benchmarks
    assert [(file.items, file.unchecked, file.removed) for file in second.benchmarks] == [(2, 1, 1)]
    assert (first.removed.quality, second.removed.quality) == (1, 0)


def test_other_items_fields_or_sizes_are_searched_for_anew(mill, keys):
    def leaks(**changed):
        return [place for place, reason in verdicts(mill, **keys | changed).items() if reason == "benchmark"]

    assert leaks() == [("b.jsonl", 1)]
    assert leaks(select__benchmark_fields=["note"]) == [("b.jsonl", 2)]
    (mill.folder / "test.jsonl").write_bytes(formats.lines([{"question": f"{PAGES[7][:56]} {'xa xb xc xd ' * 5}"}]))
    assert leaks() == []
    assert leaks(select__overlap_words=6) == [("b.jsonl", 3)]


def test_a_refresh_is_searched_too(mill, keys):
    verdicts(mill, **keys)
    mill.write("c.jsonl", [PAGES[5].upper()])
    mill.run()
    assert verdicts(mill, **keys) == ALL_THREE | {("c.jsonl", 0): "benchmark"}


def test_only_the_missing_kinds_are_computed(mill, keys):
    mill.select(select__dedup="near")
    stamps = {path: path.stat().st_mtime_ns for path in mill.out.glob("signatures/*")}
    assert verdicts(mill, **keys) == ALL_THREE
    assert {path: path.stat().st_mtime_ns for path in stamps} == stamps
    assert len(list(mill.out.glob("signatures/*"))) == 2 * len(stamps)


def test_signatures_do_not_depend_on_the_size_of_chunks(mill, keys, monkeypatch):
    mill.select(**keys)
    expected = contents(mill.out / "signatures")
    shutil.rmtree(mill.out / "signatures")
    monkeypatch.setattr(of_rows, "_CHUNK_TOKENS", 1)
    mill.select(**keys)
    assert contents(mill.out / "signatures").keys() == expected.keys()  # The names have the files' checksums.


def test_a_part_is_measured_if_any_of_its_sources_has_rules(mill, keys):
    sources = {
        "all": MixSource(dir=mill.out, include=["b.jsonl"], quality=[]),
        "judged": MixSource(dir=mill.out, include=["a.jsonl"]),
    }
    assert verdicts(mill, **keys, mix__sources=sources) == ALL_THREE


def test_an_item_may_have_a_lone_surrogate(mill, keys):
    (mill.folder / "test.jsonl").write_text(f'{{"question": "\\ud83d {" ".join(filter(str.isalpha, WORDS[:10]))}"}}')
    assert mill.select(**keys).benchmarks[0].items == 1


def test_the_space_that_sentencepiece_adds_is_not_measured(mill):
    mill.write("a.jsonl", ["x" * 29 + ".", "x" * 30 + "."])
    mill.keys["tokenizer__path"] = needs.tokenizer("tinyllama-v1.1")
    mill.run()
    assert [(row["row"], row["match"]) for row in mill.removed(select__quality=["fineweb"])] == [(0, "short_lines")]
