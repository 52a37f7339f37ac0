"""Sources that name one output are views of it: its rows are deduplicated once, and their passes add up."""

import re
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import MixSource, MixStage
from pipeline.errors import RefusedError
from pipeline.selection import documents
from pipeline.selection.filters.length import LengthFilter
from pipeline.selection.strata import queues_for, serve
from tests.support import formats
from tests.support.mill import read_table

pytestmark = pytest.mark.long

ALL = set(range(600))
BEST = {number for number in ALL if number % 5 >= 3}
EVEN = {number for number in ALL if number % 2 == 0}
CONDITIONS = {"web": [], "best": ["score>=4"], "even": ["parity==0"], "odd": ["parity==1"]}


def write(mill, name, numbers):
    records = ({"id": f"{name}{n}", "text": f"{n:04}", "score": 1 + n % 5, "parity": n % 2} for n in numbers)
    mill.write(name, formats.lines(records))


def tokenized(mill):
    mill.keys |= {"corpus__keep_fields": ["score", "parity"], "pack__strategy": "none", "workers": 1}
    for start in range(0, 600, 200):
        write(mill, f"{start}.jsonl", range(start, start + 200))
    mill.run()
    return mill


@pytest.fixture(scope="module")
def web(new_mill):
    return tokenized(new_mill())


@pytest.fixture(scope="module")
def length(web):
    """The tokens of a document. All have the same number."""
    (length,) = {row["length"] for row in web.rows()}
    return length


def views(mill, **keys_of_view):
    return {name: MixSource(dir=mill.out, where=CONDITIONS[name], **keys) for name, keys in keys_of_view.items()}


def packed(mill, folder, **keys):
    """The figures, and the numbers of the documents in each split."""
    figures = mill.pack(pack__dir=folder, **keys).figures
    decode = mill.decode
    rows = {split: read_table(folder / split)["input_ids"].to_pylist() for split in figures["splits"]}
    return figures, {split: [int(decode(ids)) for ids in own] for split, own in rows.items()}


def stage(tokens, **weights):
    return MixStage(tokens=tokens, weights=weights)


@pytest.mark.parametrize("dedup", ["off", "exact", "near"])
def test_a_view_is_no_copy_of_its_output_whichever_comes_first(web, length, tmp_path, dedup):
    keys = {"select__dedup": dedup, "mix__stages": {"a": stage(300 * length, web=1), "b": stage(80 * length, best=1)}}
    figures, splits = packed(web, tmp_path / "one", mix__sources=views(web, web={}, best={}), **keys)
    assert packed(web, tmp_path / "other", mix__sources=views(web, best={}, web={}), **keys)[1] == splits
    assert figures["removed"]["exact"] == 0
    first, second = set(splits["train_a"]), set(splits["train_b"])
    assert (len(first), len(second)) == (300, 80)
    assert 100 < len(first & BEST) < 140
    assert second <= BEST - first


def test_copies_and_the_split_are_decided_once_for_all_views(mill, monkeypatch):
    monkeypatch.setattr(documents, "WINDOW", 5000)
    write(mill, "copies.jsonl", range(50))
    tokenized(mill)
    (mill.folder / "link").symlink_to(mill.out)
    sources = views(mill, best={}) | {"web": MixSource(dir=f"{mill.folder}/link/")}
    keys = {"select__dedup": "exact", "select__validation_fraction": 0.2}
    _, alone = packed(mill, mill.folder / "alone", **keys)
    figures, splits = packed(mill, mill.folder / "p", mix__sources=sources, **keys)
    assert [source["removed"]["exact"] for source in figures["sources"]] == [20, 50]
    held = set(alone["validation"])
    assert set(splits["validation_web"]) == held
    assert set(splits["validation_best"]) == held & BEST
    assert Counter(splits["train"]) == Counter(ALL - held) + Counter(BEST - held)
    copies = [row for row in mill.removed(mix__sources=sources, **keys) if row["reason"] == "exact"]
    assert {(row["source"], row["match_source"]) for row in copies} == {("copies.jsonl", "0.jsonl")}
    assert all(row["row"] == row["match_row"] for row in copies)


def test_a_filter_of_the_whole_selection_judges_each_row_once(web, monkeypatch, tmp_path):
    def find(self, rows, source, candidates, original=LengthFilter.find):
        with (tmp_path / "judged").open("a") as file:
            print(len(candidates), file=file)
        return original(self, rows, source, candidates)

    monkeypatch.setattr(LengthFilter, "find", find)
    web.select(mix__sources=views(web, best={}, web={}, even={}), select__min_tokens=1)
    assert sum(map(int, (tmp_path / "judged").read_text().split())) == 600


def test_max_epochs_counts_a_document_over_all_its_views(web, length, tmp_path):
    keys = {"mix__sources": views(web, web={"weight": 3}, best={"weight": 2}), "mix__max_epochs": 1}
    with pytest.raises(RefusedError, match="1.60 passes over the documents that web and best share") as refusal:
        packed(web, tmp_path, mix__tokens=600 * length, **keys)
    largest = int(re.search(r"mix.tokens=(\d+)", refusal.value.remedy)[1])
    # Of each token, web takes 3/5 from 600 documents, and best 2/5 from 240 of them.
    assert largest == pytest.approx(length / (0.6 / 600 + 0.4 / 240), abs=5)
    for budget in (largest, None):
        figures, splits = packed(web, tmp_path, mix__tokens=budget, **keys)
        assert max(Counter(splits["train"]).values()) == 1
        assert [source["documents"] for source in figures["sources"]] == pytest.approx([225, 150], abs=2)
        assert figures["sources"][1]["epochs"] == pytest.approx(1, abs=0.01)

    figures, splits = packed(web, tmp_path, **keys | {"mix__tokens": 600 * length, "mix__max_epochs": 2})
    uses = Counter(splits["train"])
    assert {uses[number] for number in BEST} == {1, 2}
    assert {uses[number] for number in ALL - BEST} == {0, 1}
    assert [source["epochs"] for source in figures["sources"]] == pytest.approx([1, 1.6], abs=0.01)


def test_max_epochs_counts_over_the_stages_and_the_epochs_of_views(web, length, tmp_path):
    stages = {"a": stage(300 * length, web=1), "b": stage(200 * length, best=1)}
    with pytest.raises(RefusedError, match="stages need .* passes over the documents that web and best share"):
        packed(web, tmp_path, mix__sources=views(web, web={}, best={}), mix__stages=stages, mix__max_epochs=1)
    sources = views(web, even={"epochs": 2}, best={"epochs": 3})
    with pytest.raises(RefusedError, match="5.00 passes over the documents that even and best share"):
        packed(web, tmp_path, mix__sources=sources)
    _, splits = packed(web, tmp_path, mix__sources=sources, mix__max_epochs=5)
    assert Counter(splits["train"]) == Counter(2 * list(EVEN) + 3 * list(BEST))


def test_a_last_stage_with_a_new_view_changes_no_earlier_row(web, length, tmp_path):
    first = {"a": stage(200 * length, web=1)}
    _, before = packed(web, tmp_path, mix__sources=views(web, web={}), mix__stages=first)
    stages = first | {"b": stage(100 * length, best=1, web=1), "c": stage(100 * length, even=1)}
    _, after = packed(web, tmp_path, mix__sources=views(web, even={}, best={}, web={}), mix__stages=stages)
    assert after["train_a"] == before["train_a"]
    assert max(Counter(after["train_a"] + after["train_b"] + after["train_c"]).values()) == 1


def test_two_snapshots_of_an_output_are_views_of_the_rows_that_they_share(mill, length):
    tokenized(mill)
    write(mill, "100.jsonl", range(600, 800))
    mill.run()
    sources = {"old": MixSource(dir=mill.out, snapshot=1), "new": MixSource(dir=mill.out, snapshot=2)}
    stages = {"a": stage(400 * length, old=1), "b": stage(400 * length, new=1)}
    keys = {"mix__sources": sources, "mix__stages": stages, "select__dedup": "exact", "mix__max_epochs": 1}
    _, splits = packed(mill, mill.folder / "p", **keys)
    assert set(splits["train_a"]) < ALL
    assert sorted(splits["train_a"] + splits["train_b"]) == list(range(800))


WEIGHTS = st.dictionaries(st.sampled_from(list(CONDITIONS)), st.integers(1, 5), min_size=1)


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(300, 4000), WEIGHTS), min_size=1, max_size=3))
def test_any_stages_get_their_shares_and_repeat_evenly(web, length, tmp_path_factory, plan):
    stages = {f"s{number}": stage(tokens, **weights) for number, (tokens, weights) in enumerate(plan)}
    keys = {"mix__sources": views(web, best={}, web={}, even={}, odd={}), "mix__stages": stages, "mix__max_epochs": 99}
    figures, splits = packed(web, tmp_path_factory.mktemp("p"), **keys)
    for (tokens, weights), counted, numbers in zip(plan, figures["stages"], splits.values(), strict=True):
        assert sum(source["documents"] for source in counted["sources"]) == len(numbers)
        for source in counted["sources"]:
            share = tokens * weights.get(source["name"], 0) / sum(weights.values())
            assert source["tokens"] == pytest.approx(share, abs=4 * length)
    uses = Counter(number for numbers in splits.values() for number in numbers)
    for alike in (BEST & EVEN, BEST - EVEN, EVEN - BEST, ALL - BEST - EVEN):
        counts = [uses[number] for number in alike]
        assert max(counts) - min(counts) <= 1


def test_a_source_takes_a_fair_sample_of_its_least_used_documents():
    queues = queues_for({0, 1}, {(0,): 300, (0, 1): 100})
    serve(queues, [200, 80])
    assert [queue.passes for queue in queues] == [Fraction(1, 2), Fraction(13, 10)]
    serve(queues, [150, 0])
    assert [queue.taken for queue in queues] == [300, 130]
    serve(queues, [37, 0])
    assert [queue.taken for queue in queues] == [330, 137]
