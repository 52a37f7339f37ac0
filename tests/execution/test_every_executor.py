"""Each job on each executor and storage gives the files of a clean local run on one worker."""

import json
import os
import pickle
import shutil
from itertools import count

import pytest

import pipeline
from pipeline.execution.executors import EXECUTORS
from pipeline.execution.executors.local import Local
from pipeline.selection import documents
from pipeline.storage.places import open_storage
from tests.support import formats, texts
from tests.support.crashes import crash_at
from tests.support.mill import data, read_table
from tests.support.sweeps import sweep

pytestmark = pytest.mark.long

JOBS = {"run": "output__dir", "pack": "pack__dir", "export": "export__dir"}
SLURM = pytest.param("slurm", marks=[pytest.mark.xdist_group("slurm"), pytest.mark.slow])


def fill(mill):
    for number, text in enumerate(texts.real(4, 3000)):
        pairs = [{"id": f"{number}-{n}", "text": line, "reply": line[::-1]} for n, line in enumerate(text.split("\n"))]
        mill.write(f"{number}.jsonl", formats.lines(pairs))
    mill.keys |= {"corpus__pair_field": "reply", "pack__length": 64, "select__validation_fraction": 0.2}


@pytest.fixture(scope="module")
def clean(new_mill):
    mill = new_mill()
    fill(mill)
    mill.keys |= {key: mill.folder / job for job, key in JOBS.items()} | {"workers": 1}
    for job in JOBS:
        getattr(mill, job)()
    return mill, {job: data(mill.folder / job) for job in JOBS}


@pytest.mark.parametrize("place", sweep(["disk", "s3"], quick=["disk"]))
@pytest.mark.parametrize("executor", ["local", "shares", SLURM])
def test_the_result_does_not_depend_on_where_it_is_made(mill, clean, request, executor, place):
    fill(mill)
    root = request.getfixturevalue("bucket") if place == "s3" else mill.folder
    mill.keys |= {key: f"{root}/{job}" for job, key in JOBS.items()}
    if executor == "slurm":
        request.getfixturevalue("cluster")
        mill.keys |= {"executor__name": "slurm", "executor__tasks": 2, "executor__log_dir": mill.folder / "logs"}
    for job in JOBS:
        run, made = getattr(mill, job), 1
        while executor == "shares" and made:
            shares = [run(task__index=index, task__count=2) for index in (1, 0)]
            assert {share.status for share in shares} == {"share_done"}
            made = sum(share.made for share in shares)
        result = run()
        assert (result.status, result.made > 0) == ("published", executor != "shares")
        assert data(f"{root}/{job}") == clean[1][job]
        assert run().status == "unchanged"
    assert not open_storage(f"{root}/pack").files(".tokenmill/work")


@pytest.mark.parametrize(
    ("executor", "place"),
    [
        ("shares", "disk"),
        pytest.param("local", "s3", marks=pytest.mark.slow),
        pytest.param("slurm", "disk", marks=SLURM.marks),
    ],
)
def test_a_selection_does_not_depend_on_where_it_is_made(mill, request, executor, place):
    words = texts.prose()
    for number in range(2):
        mill.write(f"{number}.jsonl", [" ".join(words[n * 99 : n * 99 + 99 + n % 2 * number]) for n in range(9)])
    (mill.folder / "e.txt").write_text(" ".join(words[:30]))
    mill.run()
    keys = {"select__dedup": "near", "select__benchmarks": [mill.folder / "e.txt"]}
    assert {row["reason"] for row in mill.removed(**keys)} == {"benchmark", "exact", "near"}
    root = request.getfixturevalue("bucket") if place == "s3" else mill.folder
    mill.keys |= {"output__dir": f"{root}/other"}
    mill.run()
    keys["select__dir"], made = f"{root}/elsewhere", 1
    if executor == "slurm":
        request.getfixturevalue("cluster")
        keys |= {"executor__name": "slurm", "executor__tasks": 2}
    while executor == "shares" and made:
        made = sum(mill.select(**keys, task__index=index, task__count=2).made for index in (1, 0))
    result = mill.select(**keys)
    assert (result.status, result.made > 0) == ("published", executor != "shares")
    for name in ("removed.parquet", "report.html"):
        assert open_storage(keys["select__dir"]).read(name) == (mill.folder / "selection" / name).read_bytes()
    assert mill.select(**keys).status == "unchanged"
    assert open_storage(f"{root}/other").files("signatures")


@pytest.mark.slow
def test_type_ids_are_packed_with_the_ids_to_a_bucket(clean, bucket, s3, tmp_path, monkeypatch):
    mill, _ = clean
    monkeypatch.setattr(documents, "WINDOW", 5000)
    assert mill.pack(pack__dir=f"{bucket}/p", select__validation_fraction=0, workers=2).made > 4
    s3.get(f"{bucket}/p", str(tmp_path / "p"), recursive=True)

    def pairs(rows):
        return sorted(pair for row in rows for pair in zip(row["input_ids"], row["token_type_ids"], strict=True))

    original = pipeline.load(mill.keys["output__dir"])
    assert pairs(read_table(tmp_path / "p/train").to_pylist()) == pairs(original)
    assert {kind for _, kind in pairs(original)} == {0, 1}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("victim", ["driver", "worker"])
@pytest.mark.slow
def test_a_kill_at_any_flush_loses_only_unfinished_tasks(clean, tmp_path, job, victim):
    mill, expected = clean
    folder, resumed = tmp_path / job, []

    def run():
        return getattr(mill, job)(**{JOBS[job]: folder})

    total = run().made
    for number in count(0, 3 if job == "run" else 2):
        shutil.rmtree(folder)
        if not crash_at(number, run, steps=["fsync"], victim=victim):
            break
        resumed.append(run().made)
        assert data(folder) == expected[job]
        assert not os.listdir(folder / ".tokenmill/scratch")
    assert resumed
    assert victim == "worker" or (max(resumed), min(resumed)) == (total, 0)


@pytest.mark.parametrize("job", ["pack", "export"])
def test_a_damaged_work_file_is_made_again(clean, tmp_path, job):
    mill, expected = clean
    keys = {JOBS[job]: tmp_path}
    getattr(mill, job)(**keys, task__index=0, task__count=1)
    files = sorted(path for path in tmp_path.glob(".tokenmill/work/*/**/*") if path.is_file())
    for path in files:
        if path.parent.name in ("packing", "joining"):
            path.unlink()
        elif path.suffix != ".json":
            path.write_bytes(bytes(path.stat().st_size))
    getattr(mill, job)(**keys)
    assert len(files) > 4
    assert data(tmp_path) == expected[job]
    assert json.loads((tmp_path / "tokenmill.json").read_text())["pending"] is None


class Elsewhere(Local):
    """Has a copy of each phase made, as another machine would."""

    def run_here(self, phase, tasks):
        super().run_here(pickle.loads(pickle.dumps(phase)), pickle.loads(pickle.dumps(tasks)))


def test_any_phase_can_be_made_in_another_process(mill, clean, monkeypatch, caplog):
    monkeypatch.setitem(EXECUTORS, "local", Elsewhere)
    fill(mill)
    mill.keys |= {key: mill.folder / job for job, key in JOBS.items()}
    for job in JOBS:
        assert getattr(mill, job)().made > 0
        assert data(mill.folder / job) == clean[1][job]
    (mill.folder / "e.txt").write_text(" ".join(texts.prose()[:30]))
    assert mill.removed(select__dedup="near", select__benchmarks=[mill.folder / "e.txt"])
    assert "Planning again" not in caplog.text
