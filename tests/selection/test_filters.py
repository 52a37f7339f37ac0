"""Conditions, domains and quality rules."""

import json
import math

import pytest

from pipeline import MixSource
from pipeline.errors import ConfigError, RefusedError
from pipeline.selection.words.quality import measure
from pipeline.selection.words.texts import Texts
from tests.support import formats, needs, oracle, texts
from tests.support.mill import cli

pytestmark = pytest.mark.long

PAGES = [
    {"score": 10, "language": "en", "url": "https://good.org/bad.com"},
    {"score": "3.0", "language": "de", "url": "HTTP://user@WWW.Bad.com.:80/x"},
    {"score": 2.5, "language": "fr", "url": "notbad.com"},
    {"score": -1, "url": "http://bücher.example/"},
    {"language": "en"},
]
GOOD = " ".join(f"The {word}ish reader finds sentence number {word} rather pleasant." for word in "abcdefghijkl")


@pytest.fixture(scope="module")
def pages(new_mill):
    mill = new_mill()
    mill.write("a.jsonl", formats.lines(page | {"text": "same text"} for page in PAGES))
    mill.run(corpus__keep_fields=["score", "language", "url"])
    return mill


def left_out(mill, **keys):
    return {row["row"]: row["match"] for row in mill.removed(**keys)}


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("score>=3", [0, 1]),
        ("score == 3", [1]),
        ("score!=3", [0, 2, 3]),
        ("language in en, de", [0, 1, 4]),
        ("language not in en", [1, 2]),
        ("language<f", [0, 1, 4]),
        ("length>1", [0, 1, 2, 3, 4]),
    ],
)
def test_a_condition(pages, condition, kept):
    assert left_out(pages, select__where=[condition]) == {row: condition for row in range(5) if row not in kept}


def test_conditions_on_a_command_line_and_for_one_source(pages):
    done = cli("select", f"output.dir={pages.out}", "select.where=[score>=3,language in fr,de]", "format=json")
    assert json.loads(done.stdout)["removed"]["where"] == 4, done.stderr
    sources = {name: MixSource(dir=pages.out, where=[f"language=={name}"]) for name in ("en", "de")}
    result = pages.select(mix__sources=sources, select__where=["score>0"])
    assert [source.documents for source in result.sources] == [1, 1]


def test_conditions_as_python_writes_them_and_keys_that_would_do_nothing(mill, caplog):
    mill.write(
        "a.jsonl", formats.lines({"text": "a", "ok": ok, "lang": lang} for ok, lang in ((True, "en"), (False, "fr")))
    )
    mill.run(corpus__keep_fields=["ok", "lang", "url"])
    for condition in ("ok!=True", "lang not in {en,de}"):
        assert left_out(mill, select__where=[condition]) == {0: condition}
    for condition in ("length<1k", "ok==true and lang in en"):
        with pytest.raises(ConfigError, match=condition):
            mill.select(select__where=[condition])
    (mill.folder / "list").write_text("bad.com")
    with pytest.raises(ConfigError, match="has the field url"):
        mill.select(select__blocked_domains=mill.folder / "list")
    mill.select(select__thresholds={"min_words": 200})
    assert "no effect without gopher in select.quality: select.thresholds.min_words" in caplog.text


@pytest.mark.parametrize(
    ("keys", "error", "named"),
    [
        ({"select__where": ["score=3"]}, ConfigError, "score=3"),
        ({"select__where": ["score>1 and score<4"]}, ConfigError, "not a condition"),
        ({"select__where": ["score>=3 language==en"]}, ConfigError, "not a condition"),
        ({"select__where": ["score!=3 or 4"]}, ConfigError, "not a condition"),
        ({"select__where": ["score>=3k"]}, ConfigError, "not a condition"),
        ({"select__where": ["language not in en de"]}, ConfigError, "not a condition"),
        ({"select__where": ["year>3"]}, ConfigError, "year names no column"),
        ({"select__where": ["score>99"]}, RefusedError, "leave nothing.*score>99"),
        ({"select__quality": ["gofer"]}, ConfigError, "gofer"),
        ({"select__quality": ["gopher"], "select__thresholds": {"min_word": 1}}, ConfigError, "min_words"),
        ({"select__blocked_domains": "absent.txt"}, ConfigError, "absent.txt"),
        ({"select__dedup": "exact", "select__dedup_by": "year"}, ConfigError, "year names no column"),
    ],
)
def test_a_mistake_is_named(pages, keys, error, named):
    with pytest.raises(error, match=named):
        pages.select(**keys)


@pytest.mark.parametrize(
    "listed",
    ["bad.com\nbücher.example", "\ufeff# ads\r\n127.0.0.1 localhost\r\n\r\n0.0.0.0 BAD.com. xn--bcher-kva.example # x"],
)
def test_a_domain_blocks_its_hosts_and_no_others(pages, tmp_path, listed):
    (tmp_path / "list").write_text(listed)
    assert left_out(pages, select__blocked_domains=tmp_path / "list") == {1: "bad.com", 3: "xn--bcher-kva.example"}
    (tmp_path / "list").write_text("a.com\nhttps://b.com/page")
    with pytest.raises(ConfigError, match="Line 2"):
        pages.select(select__blocked_domains=tmp_path / "list")


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_copies_count_only_within_a_group(pages, dedup):
    assert left_out(pages, select__dedup=dedup, select__dedup_by="language") == {4: "a.jsonl:0"}


def test_measures_by_hand():
    found = measure(Texts.of_strings(["- don't stop...\n\nab cd ab cd #\n\nab cd ab cd #", "", "日本語の文章です。"]))
    first = {name: values[0] for name, values in found.items()}
    assert (first["words"], first["word_length"], first["hashes"], first["ellipses"]) == (11, 25 / 11, 2 / 15, 1 / 15)
    assert (first["bullet_lines"], first["ellipsis_lines"], first["repeated_paragraphs"]) == (1 / 5, 1 / 5, 1 / 3)
    assert (first["top_2gram"], first["repeated_5grams"], first["repeated_line_chars"]) == (20 / 45, 9 / 45, 13 / 45)
    assert found["words"][1] == 0
    assert math.isnan(found["words"][2])
    assert found["punctuated_lines"][2] == 1


def test_quality_is_measured_once_shown_as_text_and_collected_with_its_part(mill, caplog):
    chinese = "".join(chr(0x4E00 + number * 7) for number in range(200)) + "。"
    mill.write("a.jsonl", [GOOD, "<b>Too</b> short.", GOOD.replace(". ", "\n"), GOOD.replace(". ", ".\r\n"), chinese])
    mill.run()
    keys = {"select__quality": ["gopher", "fineweb"]}
    assert left_out(mill, **keys) == {1: "min_words", 2: "punctuated_lines"}
    assert mill.select(**keys).sources[0].unspaced == 1
    page = (mill.folder / "selection/report.html").read_text()
    assert "threshold of min_words" in page
    assert "&lt;b&gt;Too" in page
    assert "stayed with" in page
    caplog.set_level("INFO")
    assert 2 not in left_out(mill, **keys, select__thresholds={"punctuated_lines": None})
    assert "signing" not in caplog.text
    mill.write("a.jsonl", [GOOD])
    mill.run()
    mill.gc(gc__keep=1)
    assert not list(mill.out.glob("signatures/*"))


def test_a_tokenizer_that_loses_lines_is_refused(mill):
    mill.write("a.jsonl", [GOOD])
    mill.run(tokenizer__path=needs.tokenizer("bert"))
    with pytest.raises(RefusedError, match="needs the text's lines"):
        mill.select(select__quality=["gopher"])


@pytest.mark.slow
def test_the_verdicts_agree_with_datatroves(mill):
    documents = texts.english()
    mill.write("a.jsonl", documents)
    mill.run()
    expected = oracle.ask("quality", texts=documents)
    for rule_set, least in {"gopher": 0.97, "repetition": 0.97, "fineweb": 0.99}.items():
        ours = left_out(mill, select__quality=[rule_set], select__thresholds={"stop_words": 2})
        agreed = [(row not in ours) == stays for row, stays in enumerate(expected[rule_set])]
        assert sum(agreed) >= least * len(documents), (rule_set, sum(agreed))
        assert 0 < len(ours) < len(documents), (rule_set, sum(agreed))
