"""Mixes in stages, and the tokens that a model will see."""

import shutil
from collections import Counter
from dataclasses import replace
from itertools import chain

import pyarrow.parquet as pq
import pytest

from pipeline import MixSource, MixStage
from pipeline.errors import ConfigError, DamagedError, RefusedError
from tests.support.mill import cli, read_table
from tests.support.talks import TEMPLATE, talk, write

pytestmark = pytest.mark.long

STABLE = {"stable": MixStage(tokens="3k", weights={"web": 80, "code": 20})}
BOTH = STABLE | {"anneal": MixStage(tokens=2000, weights={"web": 50, "code": 50}, length=128)}


@pytest.fixture(scope="module")
def mix(new_mill):
    mills = {"web": new_mill(), "code": new_mill()}
    for (name, mill), count in zip(mills.items(), (600, 120), strict=True):
        mill.write("a.jsonl", [f"{name} {number}" for number in range(count)])
        mill.run()
    mills["web"].keys["mix__sources"] = {name: MixSource(dir=mill.out) for name, mill in mills.items()}
    return mills["web"]


def documents(mix, folder):
    return [mix.decode(ids) for ids in read_table(folder)["input_ids"].to_pylist()]


def test_a_stage_goes_on_where_the_one_before_stopped(mix, tmp_path):
    keys = {"mix__stages": BOTH, "select__validation_fraction": 0.1, "pack__strategy": "none"}
    figures = mix.pack(**keys, pack__dir=tmp_path).figures
    stable, anneal, held = (documents(mix, tmp_path / n) for n in ("train_stable", "train_anneal", "validation_code"))
    uses = Counter(stable + anneal)
    assert max(count for text, count in uses.items() if "web" in text) == 1
    assert not uses.keys() & set(held)
    assert {uses[f"code {number}"] for number in range(120) if f"code {number}" not in held} == {1, 2}
    assert len(set(stable)) == len(stable)
    for stage, wanted in zip(figures["stages"], ([2400, 600], [1000, 1000]), strict=True):
        assert [source["tokens"] for source in stage["sources"]] == pytest.approx(wanted, abs=10)


def test_a_later_stage_changes_no_earlier_row_and_all_tokens_are_counted(mix, tmp_path):
    mix.pack(mix__stages=STABLE, pack__dir=tmp_path / "a", pack__length=64)
    mix.pack(mix__stages=BOTH, pack__dir=tmp_path / "b", pack__length=64, select__validation_fraction=0)
    stable, anneal = (read_table(tmp_path / f"b/train_{name}")["input_ids"].to_pylist() for name in BOTH)
    assert stable == read_table(tmp_path / "a/train_stable")["input_ids"].to_pylist()
    assert (len(stable[0]), len(anneal[0])) == (64, 128)
    mix.export(mix__stages=BOTH, export__dir=tmp_path / "e")
    assert (tmp_path / "e/corpus_train_anneal.bin").stat().st_size == 2 * sum(map(len, anneal))
    for folder in "be":
        counted = pq.read_table(tmp_path / folder / "tokens.parquet").to_pydict()
        assert dict(zip(counted["id"], counted["count"], strict=True)) == Counter(chain(*stable, *anneal))
    mix.select(mix__stages=BOTH, select__dir=tmp_path / "s")
    seen, never = (tmp_path / "s/report.html").read_text().split("It will never see")
    assert "anneal" in seen
    assert "&lt;/s&gt;" in seen
    assert "&lt;s&gt;" in never


def test_a_blocked_document_moves_few_others_into_a_later_stage(mill):
    mill.write("a.jsonl", [f"web {number}" for number in range(600)])
    stages = dict.fromkeys("ab", MixStage(tokens=1500, weights={"web": 1}))
    mill.keys |= {"mix__sources": {"web": MixSource(dir=mill.out)}, "mix__stages": stages, "pack__strategy": "none"}
    mill.run()
    mill.pack(pack__dir=mill.folder / "before")
    (mill.folder / "list").write_text("a.jsonl:0")
    mill.run(corpus__blocklist=mill.folder / "list")
    mill.pack(pack__dir=mill.folder / "after")
    first, second = (set(documents(mill, mill.folder / name)) for name in ("before/train_a", "after/train_b"))
    assert len(first) > 100
    assert not first & second


def test_an_empty_stage_is_named(mix, tmp_path):
    with pytest.raises(RefusedError, match="mix.stages.tiny.tokens"):
        mix.pack(mix__stages={"tiny": MixStage(tokens=1, weights={"web": 1})} | STABLE, pack__dir=tmp_path)


def test_a_budget_below_one_document_is_named_as_the_cause(mill):
    mill.write("a.jsonl", [f"{number:03}" * 400 for number in range(5)])
    length = mill.run().tokens // 5
    mill.keys |= {"pack__dir": mill.folder / "p", "mix__sources": {"w": MixSource(dir=mill.out)}}
    cause = f"would have no document.*room for 100 tokens of w, whose documents have {length:,} on average"
    with pytest.raises(RefusedError, match=f"(?s)The stage a {cause}.*Raise mix.stages.a.tokens"):
        mill.pack(mix__stages={"a": MixStage(tokens=100, weights={"w": 1})})
    with pytest.raises(RefusedError, match=f"(?s)The mix {cause}.*Raise mix.tokens"):
        mill.pack(mix__sources={"w": MixSource(dir=mill.out, weight=1)}, mix__tokens=100)


FIRST = {"a": MixStage(tokens=1000, weights={"web": 1})}
FIRST_AND_SECOND = FIRST | {"b": MixStage(tokens=1000, weights={"web": 1})}


@pytest.fixture
def refreshed(mill):
    """An output with a second snapshot, and a pack of one stage from its first."""
    mill.write("a.jsonl", [f"web {number}" for number in range(400)])
    mill.keys |= {"mix__sources": {"web": MixSource(dir=mill.out)}, "mix__stages": FIRST}
    mill.keys |= {"pack__dir": mill.folder / "p", "pack__strategy": "none", "export__dir": mill.folder / "e"}
    mill.run()
    mill.pack()
    mill.export()
    mill.write("b.jsonl", [f"web {number}" for number in range(400, 1000)])
    mill.run()
    return mill


def test_a_folder_with_stages_stays_on_its_snapshots_until_others_are_named(refreshed, caplog):
    mill = refreshed
    trained = documents(mill, mill.folder / "p/train_a")
    assert mill.pack().up_to_date
    assert "stays on snapshot 1" in caplog.text
    assert "mix.sources.web.snapshot=2" in caplog.text
    assert mill.export().up_to_date
    assert mill.pack(mix__stages=FIRST_AND_SECOND).snapshot == 1
    assert documents(mill, mill.folder / "p/train_a") == trained
    assert not set(trained) & set(documents(mill, mill.folder / "p/train_b"))
    assert mill.pack(mix__sources={"web": MixSource(dir=mill.out, snapshot=2)}).snapshot == 2
    assert mill.pack().snapshot == 2
    assert mill.pack(pack__dir=mill.folder / "new").snapshot == 2


def test_a_new_view_and_a_moved_output_stay_on_the_snapshot_too(refreshed):
    moved = refreshed.out.rename(refreshed.folder / "moved")
    sources = {"new": MixSource(dir=moved, where=["length>0"]), "web": MixSource(dir=moved)}
    figures = refreshed.pack(mix__sources=sources).figures
    assert [source["considered"] for source in figures["sources"]] == [400, 400]


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_a_folder_with_stages_stops_if_its_snapshot_is_gone(refreshed, is_made_anew):
    if is_made_anew:
        shutil.rmtree(refreshed.out)
        refreshed.run()
    else:
        refreshed.gc(gc__keep=1, pack__dir=None, export__dir=None)
    number = 1 if is_made_anew else 2
    with pytest.raises(RefusedError, match=f"(?s)snapshot 1 of .* is gone.*mix.sources.web.snapshot={number}"):
        refreshed.pack()
    assert refreshed.pack(mix__sources={"web": MixSource(dir=refreshed.out, snapshot=number)}).status == "published"


def test_after_a_purge_the_stages_of_two_views_are_named_once_and_move_together(refreshed):
    mill = refreshed
    views = {"web": MixSource(dir=mill.out), "short": MixSource(dir=mill.out, where=["length<99"])}
    mill.keys |= {"mix__sources": views, "pack__dir": None}
    shutil.rmtree(mill.folder / "p")
    mill.export()
    (mill.folder / "takedowns").write_text("a.jsonl:7")
    with pytest.raises(DamagedError, match="what was made from it is not") as refusal:
        mill.purge(corpus__blocklist=mill.folder / "takedowns")
    lines = refusal.value.message.splitlines()
    assert len(lines) == len(set(lines))
    with pytest.raises(RefusedError, match="set mix.sources.web.snapshot=3 mix.sources.short.snapshot=3"):
        mill.export()
    mill.export(mix__sources={name: replace(view, snapshot=3) for name, view in views.items()})
    mill.purge(corpus__blocklist=mill.folder / "takedowns")
    assert mill.verify(mix__sources={}, mix__stages={}).ok


def test_stages_on_a_command_line_and_their_mistakes(mix):
    words = [f"mix.sources.web.dir={mix.out}", "mix.stages.z.tokens=1k", "mix.stages.z.weights.web=1"]
    assert "Stage z:" in cli("select", *words).stdout
    with pytest.raises(RefusedError, match="passes over code"):
        mix.select(mix__stages=BOTH, mix__max_epochs=1)
    with pytest.raises(ConfigError, match="names no source: books"):
        mix.select(mix__stages={"a": MixStage(tokens=1, weights={"books": 1})})


def test_shares_by_trained_tokens(mix, mill):
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    write(mill, *(talk("Q" * 30, f"{number}") for number in range(300)))
    mill.run(chat__template=mill.folder / "t.jinja", corpus__messages_field="messages")
    sources = {"chat": MixSource(dir=mill.out, weight=1), "web": MixSource(dir=mix.out, weight=1)}
    result = mill.pack(mix__sources=sources, mix__by="trained_tokens", mix__tokens=1000, pack__dir=mill.folder / "p")
    assert [source["trained_tokens"] for source in result.figures["sources"]] == pytest.approx([500, 500], abs=10)
    assert sum(chain(*read_table(mill.folder / "p/train")["assistant_masks"].to_pylist())) == pytest.approx(
        1000, abs=20
    )
