"""`task.index`: tasks side by side on one output, with no coordinator."""

import json
import subprocess
import sys

import pytest

from pipeline.execution.cpus import cgroup_quotas, usable_cpus
from tests.support import texts
from tests.support.needs import ROOT

pytestmark = pytest.mark.long


@pytest.fixture
def sharded(mill):
    for number, text in enumerate(texts.real(9)):
        mill.write(f"{number}.jsonl", [text, str(number)])
    return mill


@pytest.mark.parametrize(
    "keys",
    [{}, {"tokenizer__path": None, "tokenizer__preset": "byte-bpe", "train__vocab_size": 500}],
    ids=["given", "trained"],
)
def test_tasks_with_duplicates_make_every_part_and_a_plain_run_publishes(sharded, keys):
    sharded.keys |= keys
    tasks = [sharded.start(task__index=index, task__count=3, workers=1) for index in (0, 1, 1, 2)]
    for task in tasks:
        _, log = task.communicate(timeout=120)
        assert task.returncode == 0, log
    assert not (sharded.out / "state.json").exists()
    assert sharded.run().made == 0
    assert sharded.result() == sharded.from_scratch()
    assert sharded.run(task__index=2, task__count=3).made == 0
    assert sharded.run().status == "unchanged"


def test_a_corpus_that_changes_between_tasks_loses_and_doubles_nothing(sharded):
    assert 0 < sharded.run(task__index=0, task__count=2).made < 9
    sharded.write("0.jsonl", ["rewritten"])
    sharded.write("00.jsonl", texts.real(3))
    (sharded.corpus / "1.jsonl").unlink()
    sharded.run(task__index=1, task__count=2)
    assert sharded.run().made < 5
    assert sharded.result() == sharded.from_scratch()


@pytest.mark.slow
def test_the_driver_reads_no_receipt_when_nothing_changed(sharded):
    sharded.run()
    command = [sys.executable, ROOT / "scripts/bench/simulate.py", sharded.out, "3000"]
    figures = json.loads(subprocess.check_output(command))
    assert figures["published_reads"] > 3000
    assert figures["unchanged_reads"] < 20
    assert figures["report_bytes"] < 100_000


def test_workers_default_to_what_slurm_and_the_cgroup_allow(tmp_path, monkeypatch):
    (tmp_path / "self").write_text("0::/pod/box\n")
    (tmp_path / "pod/box").mkdir(parents=True)
    (tmp_path / "pod/cpu.max").write_text("250000 100000\n")
    (tmp_path / "pod/box/cpu.max").write_text("max 100000\n")
    assert list(cgroup_quotas(tmp_path / "self", tmp_path)) == [3]
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert usable_cpus() == 1
