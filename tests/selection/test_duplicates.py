"""Copies go, the first one stays, and nothing else is touched."""

import json
import random
import re
import shutil
from collections import Counter, defaultdict
from functools import partial

import pytest

from pipeline import MixSource
from pipeline.execution import exchange
from pipeline.selection import documents, signatures
from pipeline.selection.dedup import pairs
from tests.support import formats, needs, texts
from tests.support.browser import SCRIPT, opened
from tests.support.mill import cli, read_table
from tests.support.sweeps import sweep

pytestmark = pytest.mark.long

WORDS = texts.prose()
NEAR = {"select__dedup": "near"}


def passage(number, size=200):
    return " ".join(WORDS[number * size : (number + 1) * size])


def edited(text, count, rng):
    words = text.split()
    for _ in range(count):
        words[rng.randrange(len(words))] = f"edit{rng.randrange(10**9)}"
    return " ".join(words)


def similarities(corpus):
    """The exact Jaccard similarity of every pair that shares a run of five words."""
    words = [re.findall(r"[^\W_]+", text.lower()) for text in corpus]
    runs = [{tuple(own[n : n + 5]) for n in range(len(own) - 4)} for own in words]
    holders, shared = defaultdict(list), Counter()
    for number, own in enumerate(runs):
        for run in own:
            shared.update((earlier, number) for earlier in holders[run])
            holders[run].append(number)
    return {(a, b): count / (len(runs[a]) + len(runs[b]) - count) for (a, b), count in shared.items()}


def reasons(rows):
    return {row["row"]: (row["reason"], row["match_row"]) for row in rows}


@pytest.mark.parametrize("name", sweep(["gpt2", "tinyllama-v1.1", "bert"], quick=["gpt2"]))
def test_near_copies_agree_with_an_exact_computation(new_mill, name):
    mill, rng, corpus = new_mill(needs.tokenizer(name)), random.Random(0), []
    stock = [word for word in WORDS + " ".join(texts.real(120, 30_000)).split() if word.isascii() and len(word) < 40]
    while len(stock) > 2000:
        size = rng.choice([30, 80, 200, 400, 1500])
        text, stock = " ".join(stock[:size]), stock[size:]
        corpus += [text, edited(text, int(size * rng.choice([0.002, 0.005, 0.009, 0.02, 0.07, 0.1])), rng) + " end"]
    rng.shuffle(corpus)
    mill.write("a.jsonl", corpus)
    mill.run()
    exact, removed = similarities(corpus), reasons(mill.removed(**NEAR))
    close = [pair for pair, similarity in exact.items() if similarity >= 0.9]
    assert len(close) > 200
    assert sum(0.3 < similarity <= 0.5 for similarity in exact.values()) > 50
    assert sum(later in removed for _, later in close) >= 0.99 * len(close)
    assert all(exact[match, row] > 0.6 and match not in removed for row, (_, match) in removed.items())
    stricter = reasons(mill.removed(**NEAR, select__similarity=0.97))
    assert stricter.keys() < removed.keys()
    assert all(exact[match, row] > 0.9 for row, (_, match) in stricter.items())


def test_short_wordless_and_unspaced_documents(mill):
    rng = random.Random(0)
    chinese = ["".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(300)) for _ in range(2)]
    corpus = [
        *("!!!", "???", "🙂", "!!!"),
        *("yes", "no", "Yes ", "no no", "red fish", "fish red"),
        *(chinese[0], chinese[1], f"{chinese[0][:150]}。\n改{chinese[0][151:]}", chinese[0][:100] + chinese[1][:200]),
        *(passage(1), passage(1).upper().replace(" ", "\r\n")),
        *(f"number {number}" for number in range(3000)),
    ]
    mill.write("a.jsonl", corpus)
    mill.run()
    assert reasons(mill.removed(**NEAR)) == {3: ("exact", 0), 6: ("near", 4), 12: ("near", 10), 15: ("near", 14)}
    assert reasons(mill.removed(select__dedup="exact")) == {3: ("exact", 0)}


def test_a_chain_of_edits_keeps_what_has_drifted_and_matches_name_what_stayed(mill):
    first, second, third = (" ".join(WORDS[start : start + 100]) for start in (5000, 5007, 5014))
    mill.write("a.jsonl", [first, second, third, second])
    mill.run()
    assert reasons(mill.removed(**NEAR)) == {1: ("near", 0), 3: ("exact", 0)}


def counted_pairs(counts, *arguments, find_pairs=pairs._pairs_in_bucket):
    for numbers, matches in find_pairs(*arguments):
        with counts.open("a") as file:
            print(len(numbers), file=file)
        yield numbers, matches


@pytest.mark.slow
def test_thousands_of_copies_make_few_pairs_and_leave_one(mill, monkeypatch):
    page, rng = passage(3), random.Random(0)
    mill.write("a.jsonl", [page] * 1500 + [f"{page} {number}" for number in range(1500)])
    mill.write("b.jsonl", [edited(page, 1, rng) for _ in range(500)])
    mill.run()
    monkeypatch.setattr(exchange, "PASS_BYTES", 20_000)
    counts = mill.folder / "counts"
    monkeypatch.setattr(pairs, "_pairs_in_bucket", partial(counted_pairs, counts))
    removed = mill.removed(**NEAR)
    assert Counter((row["reason"], row["match"]) for row in removed) == {
        ("exact", "a.jsonl:0"): 1499,
        ("near", "a.jsonl:0"): 2000,
    }
    assert 2000 < sum(map(int, counts.read_text().split())) < 50 * 3500


@pytest.mark.slow
def test_conversations_are_compared_by_their_content(new_mill):
    mill = new_mill(needs.tokenizer("qwen2"))
    mill.keys |= {"corpus__messages_field": "messages", "chat__template": needs.shared("chat-templates/qwen2.5.jinja")}
    mill.keys["encode__eos_token"] = "<|im_end|>"
    talks = [("Hi", "Hello"), ("Hi", "Go"), ("Name a fruit.", "A quince."), ("name a fruit .", "a QUINCE.")]
    records = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in talks]
    mill.write("a.jsonl", formats.lines(records))
    mill.run()
    assert min(row["length"] for row in mill.rows()) > 25  # the template writes a system prompt of its own
    assert reasons(mill.removed(**NEAR, select__similarity=0.6)) == {3: ("near", 2)}


def test_copies_go_across_a_mix_and_before_the_split(new_mill, tmp_path):
    one, two = new_mill(), new_mill()
    one.write("a.jsonl", [passage(number) for number in range(40)])
    two.write("b.jsonl", [f"{passage(number)}{' more' * (number % 2)}" for number in range(20, 60)])
    one.run()
    two.run(encode__bos=True, output__dtype="uint32")
    keys = NEAR | {"mix__sources": {"two": MixSource(dir=two.out), "one": MixSource(dir=one.out)}}
    keys["mix__same_framing"] = False
    removed = one.removed(**keys)
    assert [(row["name"], row["row"], row["reason"], row["match"]) for row in removed] == [
        ("one", row, "near" if row % 2 else "exact", f"two:b.jsonl:{row - 20}") for row in range(20, 40)
    ]
    result = one.pack(**keys, pack__dir=tmp_path, pack__strategy="none", select__validation_fraction=0.4)
    packed = [
        ids for split in result.figures["splits"] for ids in read_table(tmp_path / split)["input_ids"].to_pylist()
    ]
    assert sorted(packed) == sorted(row["input_ids"] for row in one.rows()[:20] + two.rows())
    assert {reason: count for reason, count in result.figures["removed"].items() if count} == {"exact": 10, "near": 10}


def test_a_document_that_an_earlier_step_left_out_displaces_none(mill):
    mill.write("a.jsonl", [passage(1) + " " * 5000, passage(1)])
    mill.write("b.jsonl", [passage(1)])
    mill.run()
    assert [(r["source"], r["reason"]) for r in mill.removed(**NEAR, select__max_tokens=1800)] == [
        ("a.jsonl", "length"),
        ("b.jsonl", "exact"),
    ]
    assert not mill.removed(**NEAR, mix__sources={"b": MixSource(dir=mill.out, include=["b.jsonl"])})


def fill(mill, files):
    rng = random.Random(0)
    for number in range(files):
        mill.write(f"{number}.jsonl", [edited(passage(rng.randrange(30)), rng.randrange(5), rng) for _ in range(25)])


def test_the_result_does_not_depend_on_the_size_of_tasks_and_buckets(mill, monkeypatch):
    fill(mill, 9)
    mill.run()
    expected = mill.removed(**NEAR)
    for module, name, value in ((documents, "WINDOW", 500), (exchange, "PASS_BYTES", 9000), (exchange, "FAN_OUT", 4)):
        monkeypatch.setattr(module, name, value)
    shutil.rmtree(mill.folder / "selection")
    assert mill.removed(**NEAR) == expected
    assert len(expected) > 100


def test_a_refresh_signs_only_new_parts_and_gc_takes_the_old_signatures(mill):
    def stamps():
        return {path.name: path.stat().st_mtime_ns for path in (mill.out / "signatures").iterdir()}

    fill(mill, 4)
    mill.run()
    mill.removed(**NEAR)
    before = stamps()
    mill.write("1.jsonl", [passage(number) for number in range(30)])
    mill.run()
    refreshed = mill.removed(**NEAR)
    assert before.items() < stamps().items()
    assert (len(before), len(stamps())) == (16, 20)
    mill.gc(gc__keep=1)
    assert {name[:58] for name in stamps()} == {path.name[:58] for path in mill.out.glob("parts/*.arrow")}
    assert len(stamps()) == 16
    fresh = {"output__dir": mill.folder / "fresh"}
    mill.run(**fresh)
    shutil.rmtree(mill.folder / "selection")
    assert mill.removed(**NEAR, **fresh) == refreshed


def test_damaged_signatures_are_made_again_and_an_output_need_not_be_writable(mill, monkeypatch, caplog):
    fill(mill, 2)
    mill.run()
    expected = mill.select(**NEAR).removed
    for path in mill.out.glob("signatures/*.arrow"):
        path.write_bytes(bytes(path.stat().st_size))
    assert mill.select(**NEAR).removed == expected
    assert expected.near
    shutil.rmtree(mill.out / "signatures")

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(signatures, "write", refuse)
    assert mill.select(**NEAR).removed == expected
    assert "cannot be written to" in caplog.text
    assert not (mill.out / "signatures").exists()


def test_off_in_a_config_file_is_no_boolean(mill):
    mill.write("a.jsonl", ["same", "same"])
    mill.run()
    (mill.folder / "job.yaml").write_text("select: {dedup: off}\n")
    for keys, exact in (([], 0), (["select.dedup=exact"], 1)):
        done = cli("select", "--config-name", "job", "output.dir=out", "format=json", *keys, cwd=mill.folder)
        assert json.loads(done.stdout)["removed"]["exact"] == exact


@pytest.mark.parametrize("width", [1280, 360])
def test_the_report_shows_clusters_and_pairs_as_text(mill, width):
    page = f"{SCRIPT} {passage(1)}"
    mill.write(f"{SCRIPT}.jsonl", [page, page, f"{page} <img onload=x>", f"a leak: {passage(2)}", passage(3)])
    (mill.folder / "<b>.jsonl").write_bytes(
        formats.lines([{"id": "<img src=x>", "question": f"{SCRIPT} {passage(2)}"}])
    )
    mill.run()
    mill.removed(**NEAR, select__benchmarks=[mill.folder / "<b>.jsonl"])
    with opened(mill.folder / "selection/report.html", width) as report:
        assert "60.0%" in report.inner_text("#sources")
        assert "<b>.jsonl" in report.inner_text("#benchmarks")
        assert SCRIPT in report.inner_text("#clusters")
        assert report.inner_text("#clusters td >> nth=1") == "2"
        assert "onload" in report.inner_text("#near mark")
        assert WORDS[410] in report.inner_text("#benchmark mark")
        left, right = (side.bounding_box() for side in report.locator("#near .pair > div").all())
        assert (left["y"] == right["y"]) == (width > 1000)


def test_every_visible_character_tells_short_documents_apart(mill):
    distinct = [
        *(f"Is 12 {sign} 7? Answer in one line." for sign in "<>=≠"),
        *("कुल", "कल", "x + 12 = -5", "x + 12 = 5", "(a + b) * c", "a + (b * c)", "a & b", "a | b", "!a", "a!"),
        *(
            "3.14",
            "3,14",
            "3 14",
            "a_b",
            "a b",
            "good 🙂",
            "good 🙁",
            "f[0]",
            "f(0)",
            "x = \u22125",
            "x = 5",
            "他来了。",
            "他来了\uff1f",
        ),
    ]
    mill.write("a.jsonl", [*distinct, "IS 12<7?\nAnswer in one liné.", "(A+B)*C"])
    mill.run()
    copies = {len(distinct): ("near", 0), len(distinct) + 1: ("near", 8)}
    assert reasons(mill.removed(**NEAR)) == copies
    assert reasons(mill.removed(**NEAR, select__similarity=1)) == copies


def test_punctuation_does_not_count_in_long_documents(mill):
    words = [f"word{number}" for number in range(200)]
    mill.write("a.jsonl", [" ".join(words), ", ".join(words), " + ".join(words)])
    mill.run()
    assert reasons(mill.removed(**NEAR, select__similarity=1)) == {1: ("near", 0), 2: ("near", 0)}


def test_a_slightly_longer_copy_is_found_at_every_length(mill):
    originals = [", ".join(f"w{size:03}{number:03}" for number in range(size)) for size in range(35, 100)]
    mill.write("a.jsonl", [*originals, *(f"{text} appended" for text in originals)])
    mill.run()
    count = len(originals)
    assert reasons(mill.removed(**NEAR)) == {count + row: ("near", row) for row in range(count)}
