"""A pack keeps numbered snapshots as an output does, and the same commands look after them."""

import itertools
import json
import shutil

import datasets
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.errors import BusyError, ConfigError, DamagedError
from pipeline.output.derived import DerivedFolder
from pipeline.storage.disk import DiskStorage
from tests.support import formats
from tests.support.crashes import crash_at
from tests.support.mill import cli, configure, contents

pytestmark = pytest.mark.long


def grow(mill, count):
    """Publish a snapshot of the output with this many documents."""
    mill.write("a.jsonl", formats.lines({"id": f"d{n}", "text": f"text number {n}"} for n in range(count)))
    mill.run()


def pack(mill, **keys):
    return mill.pack(pack__dir=mill.folder / "packed", **keys)


def on_pack(mill, command, **keys):
    """Run a command that is given the pack alone."""
    return getattr(pipeline, command)(configure(pack__dir=mill.folder / "packed", workers=1, **keys))


def rows(folder):
    return {name: split.to_list() for name, split in datasets.load_from_disk(folder).items()}


@pytest.fixture(scope="module")
def five_packs(new_mill):
    """Five results in one folder, and the rows that a trainer got of each when it was the current one."""
    mill = new_mill()
    mill.keys |= {"pack__length": 16, "select__validation_fraction": 0.3, "workers": 1}
    history = {}
    for number in range(1, 6):
        grow(mill, 20 + number)
        result = pack(mill)
        assert (result.number, result.path) == (number, f"{mill.folder}/packed/snapshots/{number:06}")
        history[number] = rows(mill.folder / "packed")
        shutil.copytree(mill.folder / "packed", mill.folder / f"as-of-{number}")
    return mill, history


@pytest.fixture
def packed(five_packs, mill):
    """A copy of those five that a test may change."""
    original, history = five_packs
    for name in ("packed", "out", "corpus"):
        shutil.copytree(original.folder / name, mill.folder / name, dirs_exist_ok=True)
    shutil.rmtree(mill.out / ".tokenmill/derived")
    mill.keys |= {"pack__length": 16, "select__validation_fraction": 0.3, "workers": 1}
    return mill, history


def test_every_snapshot_opens_with_all_its_splits_after_later_packs(five_packs):
    mill, history = five_packs
    assert list(history[1]) == ["train", "validation"]
    assert history[1] != history[5]
    for number, expected in history.items():
        assert rows(mill.folder / f"packed/snapshots/{number:06}") == expected
    assert pipeline.load(mill.folder / "packed", snapshot=2)["train"].to_list() == history[2]["train"]


def test_a_snapshot_keeps_a_split_that_later_ones_lack(packed):
    mill, history = packed
    pack(mill, select__validation_fraction=0, select__forget_held_out=True)
    assert list(rows(mill.folder / "packed")) == ["train"]
    assert rows(mill.folder / "packed/snapshots/000005") == history[5]
    on_pack(mill, "gc", gc__keep=1)
    assert not (mill.folder / "packed/validation").exists()


def test_gc_keeps_the_last_and_the_pinned(packed):
    mill, history = packed
    folder = mill.folder / "packed"
    assert on_pack(mill, "pin", snapshot=1).path == f"{folder}/snapshots/000001"
    (folder / "snapshots/000002/notes.txt").write_text("mine")
    before = contents(folder)
    rehearsal = on_pack(mill, "gc", gc__dry_run=True)
    assert contents(folder) == before
    result = on_pack(mill, "gc")
    assert (result.kept, result.dropped) == ([1, 3, 4, 5], [2])
    assert set(before) - set(contents(folder)) == set(result.files) == set(rehearsal.files)
    assert (folder / "snapshots/000002/notes.txt").exists()
    for number in result.kept:
        assert rows(folder / f"snapshots/{number:06}") == history[number]
        assert on_pack(mill, "verify", snapshot=number).ok
    with pytest.raises(ConfigError, match="no snapshot 2"):
        on_pack(mill, "pin", snapshot=2)
    on_pack(mill, "unpin", snapshot=1)
    assert on_pack(mill, "gc", gc__keep=1).dropped == [1, 3, 4]
    assert len(list(folder.glob("train/*.arrow"))) == 1
    assert pack(mill).up_to_date


def test_pack_deletes_snapshots_only_if_it_is_given_gc_keep_and_spares_the_pinned(packed):
    mill, _ = packed
    on_pack(mill, "pin", snapshot=2)
    pack(mill, gc__keep=1)
    assert sorted(path.name for path in mill.folder.glob("packed/snapshots/0*")) == ["000002", "000005"]


def test_the_pack_may_be_given_as_output_dir(packed):
    mill, history = packed
    as_output = {"output__dir": mill.folder / "packed"}
    assert mill.pin(snapshot=1, **as_output).snapshot == 1
    assert mill.gc(gc__keep=1, **as_output).kept == [1, 5]
    assert mill.verify(snapshot=1, **as_output).snapshot == 1
    for shown in (
        mill.show(snapshot=1, show__index=0, **as_output),
        on_pack(mill, "show", snapshot=1, show__index=0),
    ):
        assert [id for piece in shown.documents for id in piece.input_ids] == history[1]["train"][0]["input_ids"]


def test_beside_an_output_snapshot_is_the_outputs_and_gc_takes_both(packed):
    mill, history = packed
    both = {"pack__dir": mill.folder / "packed"}
    assert mill.pin(snapshot=2, **both).output == str(mill.out)
    result = mill.pack(snapshot=2, **both)
    assert (result.snapshot, result.number) == (2, 6)
    assert rows(result.path) == history[2]
    collected = mill.gc(gc__keep=1, **both)
    assert (collected.kept, collected.others[0].kept) == ([2, 5], [6])


def test_pack_prints_the_path_and_a_snapshots_folder_gets_advice_that_works(packed):
    mill, _ = packed
    path = f"{mill.folder}/packed/snapshots/000005"
    assert path in mill.cli("pack", pack__dir=mill.folder / "packed").stdout
    assert "add snapshot=5" in cli("pin", f"pack.dir={path}").stderr
    with pytest.raises(ConfigError, match="is one snapshot of") as error:
        mill.gc(output__dir=mill.out / "snapshots/000001")
    assert "snapshot=" not in error.value.remedy


def test_verify_reads_the_snapshot_that_it_is_given(packed):
    mill, _ = packed
    state = json.loads((mill.folder / "packed/snapshots/000001/train/state.json").read_text())
    data = mill.folder / "packed/snapshots/000001/train" / state["_data_files"][0]["filename"]
    data.write_bytes(data.read_bytes()[:-8])
    assert on_pack(mill, "verify").ok
    assert data.name in on_pack(mill, "verify", snapshot=1).problems[0]
    with pytest.raises(DamagedError):
        pipeline.load(mill.folder / "packed", snapshot=1)


@pytest.mark.parametrize(
    "path",
    [
        "tokenmill.json",
        "train/state.json",
        "tokenizer/tokenizer.json",
        "snapshots/history.json",
        "snapshots/000005/manifest.json",
        "snapshots/000005/train/state.json",
    ],
)
def test_verify_finds_a_damaged_small_file_and_pack_repairs_it(packed, path):
    mill, history = packed
    damaged = mill.folder / "packed" / path
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert path in on_pack(mill, "verify").problems[0]
    result = pack(mill)
    assert on_pack(mill, "verify").problems == []
    assert rows(result.path) == rows(mill.folder / "packed") == history[5]
    assert rows(mill.folder / "packed/snapshots/000001") == history[1]


def test_purge_finds_a_document_in_every_kept_snapshot_and_pack_spares_the_pinned(mill):
    for count in (5, 6, 7):
        grow(mill, count)
        pack(mill)
    first = rows(mill.folder / "packed/snapshots/000001")
    on_pack(mill, "pin", snapshot=1)
    (mill.folder / "ids.txt").write_text("d3\n")
    mill.keys |= {"corpus__blocklist": mill.folder / "ids.txt", "pack__dir": mill.folder / "packed"}
    assert len(mill.purge(purge__dry_run=True).derived) == 3
    with pytest.raises(DamagedError):
        mill.purge()
    mill.pack()
    assert rows(mill.folder / "packed/snapshots/000001") == first
    with pytest.raises(DamagedError, match="(?s)snapshot 1.*unpin"):
        mill.purge()
    on_pack(mill, "unpin", snapshot=1)
    mill.pack()
    assert mill.purge().derived == []
    assert len(list(mill.folder.glob("packed/train/*.arrow"))) == 1


def test_a_gc_that_missed_a_pin_deletes_nothing(packed, monkeypatch):
    mill, history = packed
    delete = DerivedFolder.delete

    def overtaken(*arguments):
        on_pack(mill, "pin", snapshot=1)
        delete(*arguments)

    monkeypatch.setattr(DerivedFolder, "delete", overtaken)
    with pytest.raises(BusyError):
        on_pack(mill, "gc", gc__keep=1)
    assert rows(mill.folder / "packed/snapshots/000001") == history[1]


def test_a_pinned_export_keeps_its_files_and_any_other_is_replaced(mill):
    exported = mill.folder / "exported"
    only_export = {"output__dir": None, "export__dir": exported}
    grow(mill, 20)
    mill.export(export__dir=exported)
    first = (exported / "corpus.bin").read_bytes()
    assert [path.name for path in exported.glob("snapshots/000001/*")] == ["manifest.json"]
    mill.pin(**only_export)
    for count in (21, 22):
        grow(mill, count)
        mill.export(export__dir=exported)
    assert (exported / "snapshots/000001/corpus.bin").read_bytes() == first != (exported / "corpus.bin").read_bytes()
    assert mill.gc(**only_export).kept == [1, 3]
    assert mill.verify(snapshot=1, **only_export).ok
    (exported / "snapshots/000001/corpus.idx").unlink()
    assert not mill.verify(snapshot=1, **only_export).ok
    mill.unpin(snapshot=1, **only_export)
    mill.gc(**only_export)
    assert not (exported / "snapshots/000001").exists()


def sync_by_size(source, target):
    """Copy as `aws s3 sync` does at worst: only the files that are missing or have another size."""
    for name, content in contents(source).items():
        path = target / name
        if not path.exists() or path.stat().st_size != len(content):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


@pytest.mark.parametrize("last_synced", [1, 2, 3, 4])
def test_a_node_that_syncs_by_size_gets_the_current_pack(five_packs, tmp_path, last_synced):
    mill, history = five_packs
    sync_by_size(mill.folder / f"as-of-{last_synced}", tmp_path)
    sync_by_size(mill.folder / "packed", tmp_path)
    assert rows(tmp_path) == history[5]
    assert contents(tmp_path) == contents(mill.folder / "packed")
    assert sum(pq.read_table(tmp_path / "tokens.parquet")["count"].to_pylist()) == sum(
        len(row["input_ids"]) for row in history[5]["train"]
    )


@pytest.mark.slow
def test_a_node_that_syncs_by_size_gets_the_current_output(mill):
    node = mill.folder / "node"
    for text in ("aaaa", "bbbb", "cccc"):
        mill.write("a.jsonl", [text])
        mill.run()
        sync_by_size(mill.out, node)
    for name in ("state.json", "manifest.json", "stats.json", "tokens.parquet", "sources.parquet"):
        assert (node / name).read_bytes() == (mill.out / name).read_bytes()


@pytest.mark.slow
def test_snapshots_of_a_pack_in_a_bucket(mill, bucket):
    keys = {"pack__dir": f"{bucket}/packed", "pack__strategy": "none", "workers": 1}
    for count in (2, 3):
        grow(mill, count)
        mill.pack(**keys)
    assert len(pipeline.load(f"{bucket}/packed", snapshot=1)["train"]) == 2
    assert mill.gc(output__dir=None, gc__keep=1, **keys).dropped == [1]
    assert len(pipeline.load(f"{bucket}/packed")["train"]) == 3
    assert mill.verify(**keys).ok


@pytest.mark.slow
@pytest.mark.parametrize("has_symlinks", [True, False])
def test_a_kill_at_any_step_of_a_pack_and_its_gc_leaves_the_kept_snapshots_whole(packed, monkeypatch, has_symlinks):
    mill, history = packed
    if not has_symlinks:
        monkeypatch.setattr(DiskStorage, "replace_together", lambda *arguments: False)
    folder = mill.folder / "packed"
    on_pack(mill, "pin", snapshot=1)
    on_pack(mill, "gc", gc__keep=1)
    grow(mill, 30)
    pack(mill, task__index=0, task__count=1)
    start = shutil.copytree(folder, mill.folder / "start")
    pack(mill, gc__keep=1)
    new = rows(folder)
    for step in itertools.count():
        shutil.rmtree(folder)
        shutil.copytree(start, folder)
        if not crash_at(step, lambda: pack(mill, gc__keep=1)):
            break
        assert rows(folder / "snapshots/000001") == history[1]
        if has_symlinks or (folder / "dataset_dict.json").exists():
            assert rows(folder) in (history[5], new)
        assert rows(pack(mill, gc__keep=1).path) == rows(folder) == new
        assert on_pack(mill, "verify").problems == []
        assert len(list(folder.glob("train/*.arrow"))) == 2
        assert not [path for path in folder.rglob("*") if path.is_symlink()]
    assert step > 20
