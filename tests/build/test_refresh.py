"""A rerun does only what is needed, and gives what a build from scratch gives."""

import json
import os
import pickle
import shutil

import datasets
import pyarrow as pa
import pytest

import pipeline
from pipeline.build import worker
from pipeline.errors import RefusedError, SourceChangedError
from pipeline.read import shard
from tests.support import texts, tiny
from tests.support.mill import contents, jsonl

pytestmark = pytest.mark.long


@pytest.fixture
def built(mill):
    for name in "abc":
        mill.write(f"{name}.jsonl", [f"{name} one", f"{name} two"])
    mill.run()
    return mill


def test_datasets_and_pyarrow_open_the_output_memory_mapped(mill):
    mill.write("a.jsonl", texts.real(40))
    mill.run()
    before = pa.total_allocated_bytes()
    opened = [datasets.load_from_disk(mill.out), datasets.load_from_disk(mill.out / "snapshots/000001")]
    opened.append(pipeline.load(mill.out))
    assert pa.total_allocated_bytes() == before
    for dataset in opened:
        assert dataset.column_names == ["input_ids", "length", "source", "row", "id"]
        assert dataset.to_list() == mill.rows()
    for path in mill.out.rglob("*.json"):
        assert path.name == "tokenizer.json" or json.loads(path.read_text())["format_version"] == 1


def test_only_what_changed_is_tokenized(built):
    built.write("a.jsonl", ["a rewritten"])
    built.write("0.jsonl", ["added, and first"])
    (built.corpus / "c.jsonl").unlink()
    before = contents(built.out)
    plan = built.plan()
    assert (plan.added, plan.changed, plan.removed) == (["0.jsonl"], ["a.jsonl"], ["c.jsonl"])
    assert plan.bytes_to_do == len(jsonl(["a rewritten", "added, and first"]))
    assert contents(built.out) == before
    result = built.run()
    assert (result.snapshot, result.made, result.reused) == (2, 2, 1)
    assert built.json("manifest")["changes"] == {"added": 1, "changed": 1, "removed": 1, "unchanged": 1}
    assert built.result() == built.from_scratch()


def test_touching_copying_and_moving_change_nothing(built):
    before = contents(built.out)
    (built.corpus / "a.jsonl").touch()
    assert built.run(workers=1).status == "unchanged"
    assert contents(built.out) == before
    corpus, out = shutil.copytree(built.corpus, built.folder / "copy"), built.out.rename(built.folder / "moved")
    tokenizer = shutil.copytree(built.keys["tokenizer__path"], built.folder / "tokenizer")
    (tokenizer / "tokenizer.json").write_text(json.dumps(tiny.files()["tokenizer.json"], indent=4, sort_keys=True))
    result = built.run(corpus__path=corpus, output__dir=out, tokenizer__path=tokenizer)
    assert (result.status, result.made) == ("unchanged", 0)


@pytest.mark.parametrize("settling", [0, shard._SETTLING_NS], ids=["trusted stamp", "fresh file"])
def test_a_rewrite_with_the_same_size_and_mtime_is_noticed(mill, monkeypatch, settling):
    monkeypatch.setattr(shard, "_SETTLING_NS", settling)
    stat = mill.write("a.jsonl", ["old"]).stat()
    mill.run()
    os.utime(mill.write("a.jsonl", ["new"]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    mill.run()
    assert mill.texts() == ["new"]


def rewrite_in_mid_read(monkeypatch, path, versions):
    read_unit = worker.read_unit

    def interrupted(*arguments):
        for batch in read_unit(*arguments):
            content = path.read_bytes()
            if (version := int(content[10:11]) + 1) < versions:
                with path.open("r+b") as file:
                    file.write(jsonl([str(version) * 1000] * 3000))
            yield batch

    monkeypatch.setattr(worker, "read_unit", interrupted)


def test_a_file_that_changes_while_it_is_read_is_never_published_mixed(mill, monkeypatch):
    rewrite_in_mid_read(monkeypatch, mill.write("a.jsonl", ["0" * 1000] * 3000), versions=2)
    mill.run()
    assert set(mill.texts()) == {"1" * 1000}


def test_a_file_that_never_rests_is_named(mill, monkeypatch):
    rewrite_in_mid_read(monkeypatch, mill.write("a.jsonl", ["0" * 1000] * 3000), versions=10)
    with pytest.raises(SourceChangedError, match="a.jsonl changed while"):
        mill.run()
    assert not (mill.out / "state.json").exists()


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ({"encode__bos": True}, r"framing: saved 'A </s>\(1\)', present '<s>\(0\) A </s>\(1\)'"),
        ({"corpus__id_field": "url"}, "corpus.id_field: saved 'id', present 'url'"),
        ({"encode__special_tokens": "match"}, "saved 'text', present 'match'"),
    ],
)
def test_another_recipe_is_refused_unless_rebuild_is_set(built, keys, shown):
    before = contents(built.out)
    with pytest.raises(RefusedError, match=f"(?s){shown}.*output.rebuild=true"):
        built.run(**keys)
    assert built.plan(**keys).refused
    assert contents(built.out) == before
    assert built.run(**keys, output__rebuild=True).made == 3
    assert built.result() == built.from_scratch(**keys)


def test_an_older_snapshot_keeps_its_rows_and_its_tokenizer(built):
    rows, old = built.rows(), (built.out / "tokenizer/tokenizer.json").read_bytes()
    other = tiny.save(built.folder / "other", tiny.files(filler=3))
    with pytest.raises(RefusedError, match="tokenizer: saved .*content"):
        built.run(tokenizer__path=other)
    built.run(tokenizer__path=other, output__rebuild=True)
    assert pipeline.load(built.out, snapshot=1).to_list() == rows != built.rows()
    assert (built.out / "snapshots/000001/tokenizer/tokenizer.json").read_bytes() == old
    assert (built.out / "tokenizer/tokenizer.json").read_bytes() != old


def test_a_missing_mount_is_refused(built):
    for name, shown in (("ab", "2 of its 3 input files"), ("c", "holds no data files")):
        for letter in name:
            (built.corpus / f"{letter}.jsonl").unlink()
        with pytest.raises(RefusedError, match=f"(?s){shown}.*corpus.max_removed_fraction"):
            built.run()
    assert len(built.rows()) == 6
    built.run(corpus__max_removed_fraction=1)
    assert len(datasets.load_from_disk(built.out)) == len(pipeline.load(built.out)) == 0
    assert built.verify().ok


def test_readers_are_undisturbed_and_map_is_never_stale(built):
    def total(dataset):
        return sum(dataset.map(lambda row: {"n": row["length"]})["n"])

    dataset, rows = datasets.load_from_disk(built.out), built.rows()
    pickled = pickle.dumps(dataset)
    assert total(dataset) == built.json("stats")["tokens"]
    built.write("c.jsonl", ["much longer than it was before", "and a second"])
    built.run()
    assert dataset.to_list() == pickle.loads(pickled).to_list() == rows
    assert total(datasets.load_from_disk(built.out)) == built.json("stats")["tokens"]


@pytest.mark.slow
def test_many_small_files_share_parts_and_one_more_redoes_one_group(mill):
    for number in range(3000):
        mill.write(f"{number // 100}/{number}.txt", f"file {number} " * 1000)
    first = mill.run()
    assert 2 <= first.made <= 20
    mill.write("15/new.txt", "new")
    assert mill.run().made == 1
    assert mill.json("manifest")["changes"] == {"added": 1, "changed": 0, "removed": 0, "unchanged": 3000}
