"""One suite for both kinds of storage."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from pipeline.build import commit
from pipeline.errors import BusyError, RefusedError
from pipeline.output.output import Output
from pipeline.storage.places import open_storage
from pipeline.storage.storage import write


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    return str(tmp_path / "out") if request.param == "disk" else request.getfixturevalue("bucket") + "/out"


@pytest.fixture
def storage(root):
    storage = open_storage(root)
    with storage.working():
        yield storage


def test_files_are_written_listed_read_and_deleted(storage):
    assert (storage.children("a"), storage.files("a"), storage.read("a/x")) == ([], {}, None)
    for path, content in {"a/x": b"one", "a/b/y": b"", "ab": b"three"}.items():
        write(storage, path, content)
    assert storage.children("a") == ["b", "x"]
    assert {path: entry.size for path, entry in storage.files("a").items()} == {"a/x": 3, "a/b/y": 0}
    assert list(storage.read_many(["ab", "none", "a/b/y"])) == [b"three", None, b""]
    with storage.open("ab") as file:
        assert file.read() == b"three"
    storage.delete(["a/x", "none"])
    assert storage.read("a/x") is None


def test_a_write_that_fails_leaves_no_partial_file(storage):
    def blocks():
        yield b"half"
        raise ValueError

    with pytest.raises(ValueError):
        write(storage, "file", blocks())
    assert storage.read("file") is None


def test_swap_writes_only_over_the_version_that_was_read(storage):
    assert storage.swap("state", b"1", None)
    assert not storage.swap("state", b"other", None)
    _, version = storage.read_versioned("state")
    assert storage.swap("state", b"2", version)
    assert not storage.swap("state", b"3", version)
    assert storage.read("state") == b"2"


def test_one_holder_at_a_time(storage, root):
    with storage.exclusive(), pytest.raises(BusyError, match="in use by process"), open_storage(root).exclusive():
        pass
    with open_storage(root).exclusive():
        pass


@pytest.mark.slow
def test_refresh_verify_gc_load_and_pack(mill, root):
    mill.keys["output__dir"] = root
    mill.write("a.jsonl", ["one", "two"])
    mill.write("b.jsonl", ["three"])
    mill.run(task__index=0, task__count=1)
    assert mill.run().made == 0
    mill.write("b.jsonl", ["changed"])
    result = mill.run()
    rows, stats = mill.from_scratch()
    assert (result.made, result.stats["whitespace"], pipeline.load(root).to_list()) == (1, stats["whitespace"], rows)
    assert pipeline.load(root, snapshot=1)[2]["length"] != rows[2]["length"]
    assert mill.gc(gc__keep=1).dropped == [1]
    storage = open_storage(root)
    assert len(storage.files("parts")) == 4
    assert not storage.files("snapshots/000001")
    assert mill.pack(pack__dir=mill.folder / "packed").figures["splits"]["train"]["tokens"] == stats["tokens"]
    part = Output(root).snapshot().manifest.parts[0]
    with storage.working():
        write(storage, part.path, bytes(part.bytes))
    assert mill.verify().problems == [f"{part.path} does not have its checksum"]
    assert mill.run().made == 1
    assert mill.verify().ok


def test_a_place_with_other_files_is_refused(mill, storage, root):
    write(storage, "thesis.pdf", b"mine")
    mill.write("a.jsonl", ["text"])
    with pytest.raises(RefusedError, match="thesis.pdf"):
        mill.run(output__dir=root)
    assert set(storage.children()) <= {"thesis.pdf", ".tokenmill"}


@pytest.mark.slow
def test_two_publishers_that_race_leave_one_whole_snapshot(mill, root, monkeypatch):
    """With the lock out of action, as after a lapsed lease, the conditional writes alone decide."""
    mill.keys["output__dir"] = root
    mill.write("a.jsonl", ["old"])
    mill.run()
    for name in ("x.jsonl", "y.jsonl"):
        mill.write(name, [name])
    mill.run(task__index=0, task__count=1)
    barrier, publish, storage = threading.Barrier(2, timeout=60), commit.publish, open_storage(root)
    monkeypatch.setattr(type(storage), "exclusive", lambda self: threading.Lock())
    monkeypatch.setattr(commit, "publish", lambda *arguments: (barrier.wait(), publish(*arguments)))
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(mill.run, corpus__exclude=[name]) for name in ("x.jsonl", "y.jsonl")]
    assert {type(run.exception()) for run in runs} == {type(None), BusyError}
    assert json.loads(storage.read("state.json"))["snapshots"] == [1, 2]
    assert mill.verify().ok
    assert list(pipeline.load(root)["source"]) == ["a.jsonl", "x.jsonl" if runs[0].exception() else "y.jsonl"]


def test_a_swap_on_disk_needs_no_listing(tmp_path, monkeypatch):
    storage, real = open_storage(str(tmp_path)), os.replace
    assert storage.swap("state", b"first", None)
    version = storage.read_versioned("state")[1]

    def overtaken(*arguments):
        monkeypatch.setattr(os, "replace", real)
        assert storage.swap("state", b"quick", version)
        real(*arguments)

    for listing in ("listdir", "scandir"):
        monkeypatch.setattr(os, listing, None)
    monkeypatch.setattr(os, "replace", overtaken)
    assert not storage.swap("state", b"slow", version)
    monkeypatch.undo()
    assert storage.read("state") == b"quick"
