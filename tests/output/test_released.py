"""What earlier releases stored. The fixtures were written by them, and must never be written again."""

import itertools
import json
import shutil
from dataclasses import replace

import datasets
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.encode.text import TextEncoder
from pipeline.errors import RefusedError
from pipeline.read.formats import FORMATS
from tests.support.crashes import crash_at
from tests.support.mill import Mill, contents, read_table
from tests.support.needs import ROOT

pytestmark = pytest.mark.long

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
    # The ids a-2 and b.jsonl:5 were purged, and a-3 was blocked later. Snapshot 3 is pinned.
    "masked": (
        "format-2",
        "text",
        {"corpus__keep_fields": ["language"], "corpus__mask": ["email", "ip"], "corpus__blocklist": "takedowns.txt"},
    ),
    "purged chat": (
        "format-2",
        "chat",
        {"corpus__path": "talks", "corpus__messages_field": "messages", "corpus__blocklist": "talk-takedowns.txt"},
    ),
    "pairs": ("format-2", "pairs", {"corpus__path": "sentences", "corpus__pair_field": "second"}),
    "preferences": (
        "format-2",
        "preferences",
        {
            "corpus__path": "choices",
            "corpus__text_field": "prompt",
            "corpus__chosen_field": "chosen",
            "corpus__rejected_field": "rejected",
        },
    ),
}
# Releases up to format 2 drew the validation split by token ids.
OLD_DRAW = {"select__split_by": "ids"}
FORMAT_2_KEYS = {"pack__length": 128, "select__validation_fraction": 0.2, "select__dedup": "near"}
FORMAT_2_SPLIT = FORMAT_2_KEYS | OLD_DRAW
FORMAT_2_SOURCES = {"web": pipeline.MixSource(dir="text"), "code": pipeline.MixSource(dir="code")}
FORMAT_2_STAGES = {
    "stable": pipeline.MixStage(tokens=1500, weights={"web": 80, "code": 20}),
    "anneal": pipeline.MixStage(tokens=600, weights={"web": 50, "code": 50}),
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


@pytest.mark.parametrize("name", [name for name in OUTPUTS if name != "preferences"])
def test_every_snapshot_loads_verifies_shows_packs_and_survives_gc(released, name):
    mill = released(name)
    rows = mill.rows()
    assert datasets.load_from_disk(mill.out).to_list() == rows
    for number in mill.gc(gc__keep=9).kept:
        own = pipeline.load(mill.out, snapshot=number)
        assert mill.verify(snapshot=number).ok
        assert mill.statistics(snapshot=number)["documents"] == len(own)
        assert mill.show(snapshot=number).documents[0].input_ids == own[0]["input_ids"]
        packed = mill.pack(snapshot=number, pack__dir=f"p{number}", corpus__blocklist=None)
        assert packed.figures["splits"]["train"]["documents"] == len(own)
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
    mill.pack(pack__dir="again", **keys, **OLD_DRAW)
    for split in ("train", "validation"):
        assert read_table(mill.folder / "again" / split) == read_table(mill.folder / "pack" / split)
    mill.export(export__dir="anew", **(keys | OLD_DRAW if name == "text" else {}))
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


def test_an_unchanged_output_of_format_2_refreshes_without_new_work(released):
    mill = released("pairs")
    rows = mill.rows()
    result = mill.run()
    assert (result.status, result.made) == ("unchanged", 0)
    assert mill.rows() == rows
    assert mill.verify().ok


@pytest.mark.parametrize("name", ["purged chat", "preferences"])
def test_a_refresh_makes_the_conversations_of_format_2_again_without_a_rebuild(released, name):
    mill = released(name)
    rows = mill.rows()
    manifest = mill.json("manifest")
    result = mill.run()
    assert (result.status, result.made) == ("published", len(manifest["units"]))
    for row in rows:
        row["compared"]["background"] = ""  # format 2 lacks this field, and these records have no system message
    assert mill.rows() == rows  # none of the corrections applies to these records
    assert mill.verify().ok
    assert mill.verify(snapshot=manifest["snapshot"]).ok
    assert mill.run().status == "unchanged"


def test_a_masked_output_of_format_2_is_made_again_once_without_a_rebuild(released):
    mill = released("masked")
    names = [(row["source"], row["row"]) for row in mill.rows()]
    result = mill.run()
    assert (result.status, result.reused) == ("published", 0)
    assert [(row["source"], row["row"]) for row in mill.rows()] == names
    assert mill.verify().ok
    assert mill.run().status == "unchanged"


@pytest.mark.parametrize("folder", ["pack", "stages", "preference-pack", "nanotron", "selection"])
def test_the_derived_folders_of_format_2_verify(released, folder):
    mill = released("masked")
    key = {"nanotron": "export__dir", "selection": "select__dir"}.get(folder, "pack__dir")
    assert mill.verify(output__dir=None, **{key: folder}).problems == []


def test_the_same_keys_give_the_packs_of_format_2(released):
    mill = released("masked")
    mix = {"mix__sources": FORMAT_2_SOURCES, "mix__stages": FORMAT_2_STAGES, "corpus__mask": []}
    mill.pack(pack__dir="new-pack", **FORMAT_2_SPLIT)
    mill.pack(pack__dir="new-stages", output__dir=None, **mix, **FORMAT_2_SPLIT)
    mill.pack(pack__dir="new-preference-pack", output__dir="preferences", corpus__mask=[], corpus__blocklist=None)
    for folder in ("pack", "stages", "preference-pack"):
        stored = datasets.load_from_disk(folder)
        made_again = datasets.load_from_disk(f"new-{folder}")
        assert list(made_again) == list(stored)
        for split in stored:
            assert made_again[split].to_list() == stored[split].to_list()


def test_a_stage_that_is_added_to_a_pack_of_format_2_changes_no_earlier_split(released):
    mill = released("masked")
    before = split_rows("stages")
    stages = FORMAT_2_STAGES | {"last": pipeline.MixStage(tokens=600, weights={"web": 1})}
    keys = {"pack__dir": "stages", "output__dir": None, "corpus__mask": [], **FORMAT_2_KEYS}
    mill.pack(mix__sources=FORMAT_2_SOURCES, mix__stages=stages, **keys)
    after = split_rows("stages")
    assert after.pop("train_last")
    assert after == before


def test_a_pack_of_format_2_shows_its_rows_and_remembers_what_it_held_out(released):
    mill = released("masked")
    assert mill.show(pack__dir="stages", show__split="train_anneal", show__index=0).documents
    with pytest.raises(RefusedError, match="forget_held_out"):
        mill.pack(pack__dir="pack", **FORMAT_2_SPLIT | {"select__validation_fraction": 0})


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("trained", {"select__validation_fraction": 0.2, "select__split_seed": 3}),
        ("text", {"select__validation_fraction": 0.25}),
        ("masked", {"select__validation_fraction": 0.2, "select__dedup": "near"}),
    ],
)
def test_what_any_release_held_out_stays_held_out_under_the_default_draw(released, name, keys):
    mill = released(name)
    keys = keys | {"pack__strategy": "none"}
    mill.pack(pack__dir="old-draw", **keys, **OLD_DRAW)
    mill.pack(pack__dir="default-draw", **keys)
    mill.pack(pack__dir="pack", **keys)
    old, default, both = (
        {tuple(row["input_ids"]) for row in split_rows(folder)["validation"]}
        for folder in ("old-draw", "default-draw", "pack")
    )
    assert old
    assert both == old | default


def test_the_same_keys_give_the_export_and_the_selection_of_format_2(released):
    mill = released("masked")
    mill.export(export__dir="anew", export__format="nanotron", select__validation_fraction=0.2, **OLD_DRAW)
    for name in ("train/corpus-00000.ds", "train/corpus-00000.ds.index", "validation/corpus-00000.ds"):
        assert (mill.folder / "anew" / name).read_bytes() == (mill.folder / "nanotron" / name).read_bytes()
    stored = pq.read_table(mill.folder / "selection/removed.parquet").to_pylist()
    shutil.rmtree(mill.folder / "selection")
    assert mill.removed(select__dedup="near", select__where=["language==en"]) == stored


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


def split_rows(folder):
    return {name: split.to_list() for name, split in datasets.load_from_disk(folder).items()}


def first_result_of_the_format_2_pack():
    """The rows of each split, read from the files that the old manifest names."""
    files = json.loads((ROOT / "tests/fixtures/format-2/pack/manifests/000001.json").read_text())["files"]
    paths = {name.partition("/")[0]: name for name in files if name.endswith(".arrow")}
    return {
        split: datasets.Dataset.from_file(str(ROOT / "tests/fixtures/format-2/pack" / path)).to_list()
        for split, path in paths.items()
    }


def test_the_results_of_a_format_2_pack_are_read_without_a_write_and_become_snapshots(released):
    mill = released("masked")
    alone = {"output__dir": None, "pack__dir": "pack"}
    first, second = first_result_of_the_format_2_pack(), split_rows("pack")
    before = contents(mill.folder / "pack")
    assert mill.verify(snapshot=1, **alone).ok
    shown = mill.show(snapshot=1, show__index=0, **alone).documents
    assert [id for piece in shown for id in piece.input_ids] == first["train"][0]["input_ids"]
    assert mill.gc(gc__keep=1, gc__dry_run=True, **alone).dropped == [1]
    assert contents(mill.folder / "pack") == before

    assert mill.pack(pack__dir="pack", **FORMAT_2_SPLIT).number == 3
    assert split_rows("pack/snapshots/000001") == first
    assert split_rows("pack/snapshots/000002") == second == split_rows("pack")
    assert json.loads((mill.folder / "pack/tokenmill.json").read_text())["format_version"] == 3
    assert not (mill.folder / "pack/manifests").exists()


@pytest.mark.parametrize(
    ("name", "key", "folder"),
    [
        ("trained", "pack__dir", "pack"),
        ("trained", "export__dir", "export"),
        ("text", "pack__dir", "mix"),
        ("text", "select__dir", "selection"),
        ("masked", "pack__dir", "stages"),
        ("masked", "export__dir", "nanotron"),
    ],
)
def test_a_derived_folder_of_any_release_can_be_pinned_and_collected(released, name, key, folder):
    mill = released(name)
    alone = {"output__dir": None, key: folder}
    before = contents(mill.folder / folder)
    path = mill.pin(**alone).path
    assert mill.gc(gc__keep=1, **alone).kept == [1]
    assert mill.verify(**alone).problems == []
    data = {name: content for name, content in before.items() if not name.startswith(("tokenmill.json", "manifests/"))}
    assert data.items() <= contents(mill.folder / folder).items()
    if key == "pack__dir":
        assert split_rows(path) == split_rows(folder)


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_packs_conversion_loses_no_result(released):
    mill = released("masked")
    alone = {"output__dir": None, "pack__dir": "pack"}
    first, second = first_result_of_the_format_2_pack(), split_rows("pack")
    for step in itertools.count():
        shutil.rmtree("pack")
        shutil.copytree(ROOT / "tests/fixtures/format-2/pack", "pack")
        if not crash_at(step, lambda: mill.gc(**alone)):
            break
        assert split_rows("pack") == second
        assert mill.verify(**alone).problems == []
        assert mill.gc(**alone).kept == [1, 2]
        assert split_rows("pack/snapshots/000001") == first
    assert step > 10
