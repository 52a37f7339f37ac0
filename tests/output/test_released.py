"""What earlier releases stored. The fixtures were written by them, and must never be written again."""

import json
import shutil
from dataclasses import replace

import datasets
import pytest

import pipeline
from pipeline.corpus.formats import FORMATS
from pipeline.encoders.text import TextEncoder
from pipeline.errors import RefusedError
from tests.support.mill import Mill, contents, read_table
from tests.support.needs import ROOT

# Each output's fixture and folder, and the keys that made it.
OUTPUTS = {
    "first": ("format-1", "output", {"corpus__max_bad_fraction": 0.5}),
    "trained": (
        "format-1-derived",
        "output",
        {
            "tokenizer__path": None,
            "tokenizer__preset": "chat-roles",
            "train__vocab_size": 320,
            "corpus__split_mb": 8e-4,
        },
    ),
    "text": (
        "format-1-sealed",
        "text",
        {"corpus__keep_fields": ["language"], "corpus__split_mb": 0.003, "corpus__blocklist": "takedowns.txt"},
    ),
    "chat": ("format-1-sealed", "chat", {"corpus__path": "talks", "corpus__messages_field": "messages"}),
}


@pytest.fixture
def released(tmp_path, monkeypatch):
    def open_output(name):
        fixture, folder, keys = OUTPUTS[name]
        mill = Mill(tmp_path, "tokenizer")
        shutil.copytree(ROOT / "tests/fixtures" / fixture, tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        mill.out = tmp_path / folder
        mill.keys |= {"output__dir": folder} | keys
        return mill

    return open_output


@pytest.mark.parametrize("name", OUTPUTS)
def test_every_snapshot_loads_verifies_shows_packs_and_survives_gc(released, name):
    mill = released(name)
    rows = mill.rows()
    assert datasets.load_from_disk(mill.out).to_list() == rows
    for number in mill.gc(gc__keep=9).kept:
        own = pipeline.load(mill.out, snapshot=number)
        assert mill.verify(snapshot=number).ok
        assert mill.statistics(snapshot=number)["documents"] == len(own)
        assert mill.show(snapshot=number).documents[0].input_ids == own[0]["input_ids"]
        assert mill.pack(snapshot=number, pack__dir=f"p{number}").figures["splits"]["train"]["documents"] == len(own)
    mill.gc(gc__keep=1)
    assert mill.verify().ok
    assert pipeline.load(mill.out).to_list() == rows


@pytest.mark.parametrize(("name", "made"), [("first", 2), ("trained", 7), ("text", 0)])
def test_a_refresh_makes_the_first_releases_units_again_and_no_others(released, name, made):
    mill = released(name)
    rows = mill.rows()
    tokenizer = mill.json("tokenizer/tokenizer")
    first = mill.json("manifest")["snapshot"]
    result = mill.run()
    assert (result.made, result.status) == (made, "published" if made else "unchanged")
    assert mill.rows() == rows
    assert mill.json("tokenizer/tokenizer") == tokenizer
    assert mill.run().status == "unchanged"
    assert mill.verify(snapshot=first).ok
    assert pipeline.load(mill.out, snapshot=first).to_list() == rows
    mill.gc(gc__keep=1)
    assert mill.verify().ok


def test_a_refresh_corrects_conversations(released):
    mill = released("chat")
    rows = mill.rows()
    with pytest.raises(RefusedError, match="Refresh it"):
        mill.select(select__dedup="near")
    assert mill.run().made == 1
    assert mill.json("tokenmill")["format_version"] == 2
    assert [row["input_ids"] for row in mill.rows()] == [row["input_ids"] for row in rows]
    assert sum(mill.rows()[0]["assistant_masks"]) < sum(rows[0]["assistant_masks"])
    assert mill.verify(snapshot=1).ok
    assert mill.run().status == "unchanged"


@pytest.mark.parametrize("name", ["trained", "text"])
def test_a_later_file_gives_the_result_of_a_build_from_scratch(released, name):
    mill = released(name)
    mill.write("later.jsonl", ["added later"])
    mill.run()
    assert mill.result() == mill.from_scratch(tokenizer__path=mill.out / "tokenizer", train__vocab_size=None)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("trained", {"pack__length": 64, "select__validation_fraction": 0.2, "select__split_seed": 3}),
        ("text", {"pack__length": 128, "select__validation_fraction": 0.25}),
    ],
)
def test_the_same_keys_give_the_same_splits_and_rows(released, name, keys):
    mill = released(name)
    assert mill.verify(pack__dir="pack", export__dir="export").ok
    mill.pack(pack__dir="again", **keys)
    for split in ("train", "validation"):
        assert read_table(mill.folder / "again" / split) == read_table(mill.folder / "pack" / split)
    mill.export(export__dir="anew", **(keys if name == "text" else {}))
    for file in (mill.folder / "export").glob("corpus*"):
        assert (mill.folder / "anew" / file.name).read_bytes() == file.read_bytes()


def test_a_mix_and_a_selection_open_and_signatures_are_reused(released):
    mill = released("text")
    assert mill.verify(pack__dir="mix", select__dir="selection").ok
    assert {piece.name for piece in mill.show(pack__dir="mix", show__index=0).documents} <= {"text", "chat"}
    before = json.loads((mill.folder / "selection/tokenmill.json").read_text())["figures"]["removed"]
    signatures = contents(mill.out / "signatures")
    removed = mill.select(select__dedup="near").removed
    assert (removed.exact, removed.near) == (before["exact"], before["near"]) == (1, 1)
    assert signatures.items() <= contents(mill.out / "signatures").items()


def test_a_pack_of_the_first_release_is_replaced(released):
    mill = released("trained")
    assert not mill.pack(pack__dir="pack", select__validation_fraction=0.2, select__split_seed=3).up_to_date
    assert mill.verify(pack__dir="pack").ok
    assert len(datasets.load_from_disk("pack")["train"][0]["input_ids"]) > 64


@pytest.mark.parametrize("what", ["reader", "encoder"])
def test_a_raised_revision_makes_its_units_again(mill, monkeypatch, what):
    mill.write("a.jsonl", ["text"])
    mill.write("b.txt", "plain")
    mill.run()
    if what == "reader":
        monkeypatch.setitem(FORMATS, "text", replace(FORMATS["text"], revision=9))
    else:
        monkeypatch.setattr(TextEncoder, "revision", 9)
    assert mill.run().made == (1 if what == "reader" else 2)
    assert mill.run().status == "unchanged"
