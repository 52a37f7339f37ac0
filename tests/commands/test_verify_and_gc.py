import json

import pytest

import pipeline
from pipeline.errors import ConfigError, CorpusError, DamagedError
from pipeline.storage.sealed import seal_json
from tests.support.mill import contents

pytestmark = pytest.mark.long


@pytest.fixture
def built(mill):
    mill.write("a.jsonl", ["first " * 50])
    mill.write("b.jsonl", b'{"text": "second"}\nbad\n')
    mill.keys["corpus__max_bad_fraction"] = 0.5
    mill.run()
    return mill


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-8])


@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()], ids=["short", "missing"])
def test_a_short_or_missing_part_is_refused_by_load_and_remade(built, damage):
    expected = built.result()
    damage(built.out / built.json("manifest")["parts"][0]["path"])
    with pytest.raises(DamagedError):
        pipeline.load(built.out)
    assert built.run().made == 1
    assert built.verify().ok
    assert built.result() == expected


@pytest.mark.parametrize("damage", [flip, cut, lambda path: path.unlink()], ids=["flipped", "short", "missing"])
@pytest.mark.parametrize(
    "pattern", ["parts/*.arrow", "parts/*.rejects", "snapshots/*/stats.json", "snapshots/*/tokenizer/tokenizer.json"]
)
def test_verify_finds_damage_and_the_next_run_mends_it(built, pattern, damage):
    expected, path = built.result(), min(built.out.glob(pattern))
    damage(path)
    result = built.verify()
    assert not result.ok
    assert path.name in result.problems[0]
    built.run()
    assert built.verify().ok
    assert built.result() == expected


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda manifest: manifest.update(tokens=1), "not those of its parts"),
        (lambda manifest: manifest["parts"][0].update(rows=9) or manifest.update(documents=10), "has 1 rows"),
        (lambda manifest: manifest["tokenizer"].update(size=50), "has the id"),
    ],
)
def test_verify_checks_rows_ids_and_totals(built, change, shown):
    manifest = built.json("manifest")
    change(manifest)
    del manifest["seal"]
    (built.out / "snapshots/000001/manifest.json").write_bytes(seal_json(json.dumps(manifest).encode()))
    done = built.cli("verify")
    assert (done.returncode, shown in done.stdout) == (7, True)


def test_a_lost_state_is_named_and_rebuild_recovers_without_tokenizing(built):
    expected = built.result()
    (built.out / "state.json").unlink()
    with pytest.raises(DamagedError, match="output.rebuild=true"):
        built.run()
    assert built.run(output__rebuild=True).made == 0
    assert built.result() == expected


def test_gc_keeps_the_last_and_the_pinned_and_all_that_is_not_ours(built):
    history = {1: built.rows()}
    for number in range(2, 6):
        built.write("a.jsonl", [f"version {number}"])
        built.run()
        history[number] = built.rows()
    built.pin(snapshot=2)
    foreign = [built.out / name for name in ("notes.txt", "parts/cache-1.arrow", "snapshots/000001/mine.txt")]
    for path in foreign:
        path.write_text("mine")
    before = contents(built.out)
    rehearsal = built.gc(gc__keep=2, gc__dry_run=True)
    assert contents(built.out) == before
    result = built.gc(gc__keep=2)
    assert (result.kept, result.dropped) == ([2, 4, 5], [1, 3])
    assert set(before) - set(contents(built.out)) == set(result.files) == set(rehearsal.files)
    assert all(path.exists() for path in foreign)
    assert len(built.receipts()) == 4
    for number in result.kept:
        assert pipeline.load(built.out, number).to_list() == history[number]
    with pytest.raises(ConfigError, match="no snapshot 1"):
        pipeline.load(built.out, 1)
    built.unpin(snapshot=2)
    assert built.gc(gc__keep=2).dropped == [2]


def test_gc_spares_the_parts_of_tasks_that_await_their_publish(built):
    built.write("c.jsonl", ["made by a task"])
    built.run(task__index=0, task__count=1)
    assert built.gc(gc__keep=1).files == []
    assert built.run().made == 0


def test_a_lowered_limit_on_rejects_holds_though_nothing_changed(built):
    with pytest.raises(CorpusError, match="b.jsonl:2"):
        built.run(corpus__max_bad_fraction=0)
    assert built.run().status == "unchanged"


def test_a_later_format_is_refused(built):
    (built.out / "tokenmill.json").write_text('{"format_version": 99, "kind": "output"}')
    with pytest.raises(pipeline.TokenmillError, match="Upgrade tokenmill"):
        built.run()


@pytest.mark.parametrize("verified", [True, False])
def test_a_damaged_copy_of_the_tokenizer_is_found_and_mended(built, verified):
    copy = built.out / "tokenizer/tokenizer.json"
    sound = copy.read_bytes()
    flip(copy)
    if verified:
        assert built.verify().problems == ["tokenizer/tokenizer.json is missing or does not have its checksum"]
    assert built.run().made == 0
    assert copy.read_bytes() == sound
    assert built.verify().ok


@pytest.mark.parametrize("loss", ["its own state", "a rollback", "the top files"])
def test_a_pin_holds_whatever_else_is_lost(built, loss):
    first_state = (built.out / "state.json").read_bytes()
    built.write("a.jsonl", ["pinned"])
    built.run()
    built.pin()
    parts = [built.out / part["path"] for part in built.json("manifest")["parts"]]
    built.write("a.jsonl", ["third"])
    built.run()
    if loss == "its own state":
        (built.out / "snapshots/000002/state.json").unlink()
    elif loss == "a rollback":
        (built.out / "state.json").write_bytes(first_state)
    else:
        (built.out / "state.json").unlink()
        (built.out / "manifest.json").unlink()
    before = contents(built.out / "snapshots/000002")
    for text in ("fourth", "fifth"):
        built.write("a.jsonl", [text])
        built.run()
        built.gc(gc__keep=1)
    assert contents(built.out / "snapshots/000002") == before
    assert all(part.exists() for part in parts)
    built.unpin(snapshot=2)
    assert 2 not in built.gc(gc__keep=1).kept
    assert built.texts()[0] == "fifth"
