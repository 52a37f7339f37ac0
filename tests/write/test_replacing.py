"""A result is replaced whole, by a sound one that has something in it, and never with a purged document."""

import os
import pickle
import subprocess
import sys

import datasets
import pytest

import pipeline
from pipeline import MixSource
from pipeline.errors import ConfigError, DamagedError, RefusedError, redact
from pipeline.execution.phase import Phase
from pipeline.write.pack import PackJob
from tests.support import formats, needs
from tests.support.crashes import crash_at
from tests.support.mill import cli, contents, read_table

pytestmark = pytest.mark.long


def write(mill, count, name="a.jsonl"):
    mill.write(name, formats.lines({"id": f"d{n}", "text": f"text {n} of {name}"} for n in range(count)))


def block(mill, *ids):
    mill.keys["corpus__blocklist"] = mill.folder / "blocked.txt"
    mill.keys["corpus__blocklist"].write_text("".join(f"{id}\n" for id in ids))


@pytest.fixture
def made(mill):
    write(mill, 20)
    mill.run()
    mill.keys |= {"pack__dir": mill.folder / "p", "export__dir": mill.folder / "e", "pack__strategy": "none"}
    return mill


def documents(mill):
    return len(read_table(mill.folder / "p/train"))


def once_before(monkeypatch, owner, method, action):
    real = getattr(owner, method)

    def late(*arguments):
        monkeypatch.setattr(owner, method, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(owner, method, late)


def test_a_pickled_reader_keeps_its_rows_for_as_many_results_as_are_kept(made):
    made.pack()
    reader = pickle.dumps(datasets.load_from_disk(made.folder / "p")["train"])
    for count in (21, 22):
        write(made, count)
        made.run(), made.pack()
        assert (len(pickle.loads(reader)), documents(made)) == (20, count)
    made.pack(gc__keep=1)
    assert len(list(made.folder.glob("p/train/*.arrow"))) == 1
    assert made.verify().ok


@pytest.mark.parametrize("command", ["pack", "export"])
def test_nothing_and_far_less_do_not_replace_a_result(made, command):
    derive = getattr(made, command)
    derive()
    before = derive().figures
    with pytest.raises(RefusedError, match="Nothing is left to train on: output has 20 documents, 20 too short"):
        derive(select__min_tokens=5000)
    write(made, 5)
    made.run()
    with pytest.raises(RefusedError, match="(?s)only 5 are left.*select.max_lost_fraction"):
        derive()
    assert derive(snapshot=1).figures == before
    assert not derive(select__max_lost_fraction=1).up_to_date


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("command", "folder"), [("pack", "p"), ("export", "e")])
def test_damage_is_never_published_and_is_mended_after_verify(made, command, folder):
    derive = getattr(made, command)
    derive(**{f"{command}__dir": made.folder / "clean"})
    derive(task__index=0, task__count=1)
    flip(max(made.folder.glob(f"{folder}/.tokenmill/work/*/[pj][ao][ci]*/*.[aj][ro][ri]*"), key=os.path.getsize))
    derive()
    (name,) = (
        path.relative_to(made.folder / "clean")
        for p in ("*.bin", "*/*.arrow")
        for path in (made.folder / "clean").glob(p)
    )
    assert (made.folder / folder / name).read_bytes() == (made.folder / "clean" / name).read_bytes()
    flip(made.folder / folder / name)
    assert not made.verify().ok
    assert not derive().up_to_date
    assert made.verify().ok


def test_a_pack_whose_snapshot_is_collected_plans_again(made, monkeypatch):
    once_before(monkeypatch, PackJob, "write", lambda: (write(made, 21), made.run(), made.gc(gc__keep=1)))
    assert (made.pack().snapshot, documents(made)) == (2, 21)


def test_a_purge_just_before_the_commit_reaches_the_pack(made, monkeypatch):
    def purge():
        block(made, "d3")
        with pytest.raises(DamagedError, match="unfinished work"):
            made.purge()

    once_before(monkeypatch, PackJob, "commit", purge)
    assert (made.pack().snapshot, documents(made)) == (2, 19)
    assert made.purge().derived == []


def test_purge_fails_until_every_pack_and_export_is_remade(made):
    made.pack(), made.export()
    folders = {key: made.keys.pop(key) for key in ("pack__dir", "export__dir")}
    block(made, "d3")
    assert len(made.purge(purge__dry_run=True).derived) == 2
    for command, left in (("pack", "pe"), ("export", "e")):
        with pytest.raises(DamagedError) as error:
            made.purge()
        assert [name for name in "pe" if f"{made.folder / name}:" in error.value.message] == list(left)
        getattr(made, command)(**folders)
    assert made.purge().matched == 1
    assert len(list(made.folder.glob("p/train/*.arrow"))) == 1


def test_verify_finds_a_purged_document_in_work_files(made):
    made.pack()
    write(made, 21)
    made.run()
    made.pack(task__index=0, task__count=1)
    block(made, "d20")
    with pytest.raises(DamagedError):
        made.purge()
    assert "unfinished work" in made.verify().problems[0]
    made.pack()
    assert made.verify().ok


def test_a_share_that_a_purge_overtakes_withdraws_its_part(made, monkeypatch, caplog):
    made.write("b.jsonl", formats.lines([{"id": "late", "text": "secret"}]))
    config = made.config(task__index=0, task__count=1)
    once_before(monkeypatch, Phase, "run", lambda: (block(made, "late"), made.purge()))
    assert pipeline.run(config).status == "share_done"
    assert "has changed the takedowns" in caplog.text
    assert not [name for name, data in contents(made.out / "parts").items() if b"late" in data]


def test_keys_that_would_be_ignored_to_the_users_harm(made):
    write(made, 21)
    made.run()
    assert made.gc(gc__keep=1, purge__dry_run=True).dry_run
    assert made.verify(snapshot=1).ok
    with pytest.raises(ConfigError, match="mix.sources.NAME.snapshot"):
        made.pack(mix__sources={"a": MixSource(dir=made.out)}, snapshot=1)
    done = cli("run", *made.words(), "corpus.path=other")
    assert done.returncode == 2
    assert "corpus.path=[a,b]" in done.stderr
    block(made, "d3")
    with pytest.raises(ConfigError, match="corpus.blocklist lists"):
        made.pack()
    made.run(), made.pack()
    assert documents(made) == 20


def test_secrets_are_not_stored(made):
    with pytest.raises(ConfigError, match="password") as error:
        made.pack(executor__name="slurm", select__benchmarks=["http://me:hunter2@localhost/a.jsonl?sig=hunter2"])
    assert "hunter2" not in str(error.value)
    assert redact("see http://localhost/a.jsonl?hunter2 there") == "see http://localhost/a.jsonl there"


LOSES_A_SIGNAL = """
import os, signal
from pipeline.__main__ import main
driver = os.getpid()
forks = iter([False, True])
os.register_at_fork(after_in_parent=lambda: next(forks, False) and signal.raise_signal(signal.SIGTERM))
main()
"""


def test_a_signal_during_a_fork_is_not_lost(made):
    done = subprocess.run([sys.executable, "-c", LOSES_A_SIGNAL, "pack", *made.words()], capture_output=True, text=True)
    assert done.returncode == 143
    assert not (made.folder / "p/tokenmill.json").exists()


def test_the_folder_of_a_killed_select_is_swept(made, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(temporary := tmp_path / "tmp"))
    temporary.mkdir()
    assert crash_at(0, lambda: made.select(select__dedup="exact"), steps=["replace"])
    assert os.listdir(temporary)
    made.select()
    assert not os.listdir(temporary)


def test_a_much_smaller_output_replaces_nothing_although_its_snapshot_is_an_earlier_one(mill):
    mill.keys["pack__dir"] = mill.folder / "p"
    for count in (2, 100):
        mill.write("a.jsonl", [f"text {number}" for number in range(count)])
        mill.run()
        if count == 2:
            mill.run(output__dir=mill.folder / "other")
    mill.pack()
    with pytest.raises(RefusedError, match="max_lost_fraction"):
        mill.pack(output__dir=mill.folder / "other")
    mill.pack(snapshot=1, gc__keep=1, gc__dry_run=True)
    assert len(list(mill.folder.glob("p/train/data-*"))) == 2


def test_keys_of_a_run_that_the_snapshot_has_not_obeyed_are_refused(mill, tiny_tokenizer):
    mill.write("sub/a.jsonl", ["ann@example.org"])
    mill.run(corpus__mask=["ip"])
    mill.keys["pack__dir"] = mill.folder / "p"
    for keys, named in (
        ({"corpus__mask": ["email"]}, "corpus.mask=email"),
        ({"corpus__exclude": ["sub"]}, "sub/a.jsonl"),
        ({"tokenizer__path": needs.tokenizer("minimind")}, "tokenizer.path"),
    ):
        with pytest.raises(ConfigError, match=named):
            mill.pack(**keys)
    obeyed = {"corpus__mask": ["ip"], "corpus__exclude": ["b.jsonl"], "tokenizer__path": f"{tiny_tokenizer}/."}
    assert mill.pack(**obeyed).status == "published"
