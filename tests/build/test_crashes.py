"""Whenever a run ends, the output is the old snapshot or the new one, and the next run goes on."""

import errno
import os
import resource
import shutil
import signal
from itertools import count

import psutil
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pipeline.build import worker
from pipeline.errors import WorkerError
from tests.support import texts
from tests.support.crashes import crash_at
from tests.support.mill import cli, until

pytestmark = pytest.mark.long


@pytest.mark.slow
def test_a_crash_at_every_write_of_a_publish_leaves_the_old_snapshot_or_the_new(mill):
    mill.write("a.jsonl", ["old"])
    mill.run()
    old = mill.rows()
    mill.write("b.jsonl", ["new"])
    mill.run(task__index=0, task__count=1)
    new, start, seen = mill.from_scratch(), shutil.copytree(mill.out, mill.folder / "start"), set()
    for number in count():
        shutil.rmtree(mill.out)
        shutil.copytree(start, mill.out)
        if not crash_at(number, mill.run):
            break
        rows = mill.rows()
        assert rows in (old, new[0])
        assert mill.verify().ok
        assert mill.statistics()["documents"] == len(rows)
        seen.add(len(rows))
        assert mill.run().made == 0
        assert mill.result() == new
        assert mill.json("manifest")["snapshot"] == 2
    assert seen == {1, 2}
    assert number > 20


@pytest.mark.slow
def test_a_crash_at_every_write_of_a_first_run_can_be_resumed(mill):
    mill.write("a.jsonl", ["text"])
    expected = mill.from_scratch()
    for number in count():
        shutil.rmtree(mill.out, ignore_errors=True)
        if not crash_at(number, mill.run):
            break
        mill.run()
        assert mill.result() == expected


@pytest.mark.slow
def test_any_history_gives_what_a_build_from_scratch_gives(new_mill):
    names = st.sampled_from(["a.jsonl", "b.jsonl", "c/d.jsonl", "e.jsonl"])

    class History(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.mill = new_mill()
            self.mill.keys["corpus__max_removed_fraction"] = 1
            self.mill.write("fixed.jsonl", ["always there"])
            self.mill.run()
            self.published = self.mill.rows()

        @rule(name=names, content=st.lists(st.sampled_from(["one", "two", "</s>", "    ", ""]), max_size=3))
        def write(self, name, content):
            self.mill.write(name, content)

        @rule(name=names)
        def remove(self, name):
            (self.mill.corpus / name).unlink(missing_ok=True)

        @rule()
        def run(self):
            self.mill.run()
            assert self.mill.result() == self.mill.from_scratch()
            self.published = self.mill.rows()

        @rule(number=st.integers(0, 26))
        def crash(self, number):
            crash_at(number, self.mill.run)
            if self.mill.rows() != self.published:
                self.published, _ = self.mill.from_scratch()

        @rule(index=st.integers(0, 1))
        def task(self, index):
            self.mill.run(task__index=index, task__count=2)

        @rule(keep=st.integers(1, 2), number=st.integers(0, 20))
        def collect(self, keep, number):
            crash_at(number, lambda: self.mill.gc(gc__keep=keep))

        @invariant()
        def the_published_snapshot_is_whole(self):
            assert self.mill.rows() == self.published
            assert self.mill.verify().ok

        def teardown(self):
            self.run()

    run_state_machine_as_test(History, settings=settings(max_examples=8, stateful_step_count=20))


@pytest.fixture(scope="module")
def slow(new_mill):
    """A corpus that takes long enough to be interrupted, and the fingerprint of a clean run."""
    mill = new_mill()
    mill.keys["encode__engine"] = "tokenizers"
    for number in range(24):
        mill.write(f"{number:02}.jsonl", [f"shard {number}", *texts.real(40) * 12])
    mill.run()
    return mill


@pytest.fixture
def running(slow, mill):
    """A real process in mid-run, on an output that has a first snapshot."""
    mill.keys = slow.keys | {"output__dir": mill.out}
    mill.run(corpus__include=["00.jsonl"])
    process = mill.start()
    until(lambda: len(mill.receipts()) > 2)
    yield mill, process, psutil.Process(process.pid).children()
    process.kill()
    process.communicate()


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.xdist_group("signals")
class TestRealProcesses:
    @pytest.mark.parametrize(
        ("kill", "number", "code"),
        [(os.kill, signal.SIGKILL, -9), (os.kill, signal.SIGTERM, 143), (os.killpg, signal.SIGINT, 130)],
        ids=["kill -9", "SIGTERM", "Ctrl-C"],
    )
    def test_a_stopped_driver_leaves_no_worker_and_the_next_run_goes_on(self, slow, running, kill, number, code):
        mill, process, workers = running
        kill(process.pid, number)
        _, log = process.communicate(timeout=30)
        assert (process.returncode, len(workers), "Traceback" in log) == (code, 2, False)
        until(lambda: not any(map(alive, workers)), 10)
        assert mill.verify().ok
        assert mill.json("manifest")["snapshot"] == 1
        finished = len(mill.receipts())
        assert mill.run().made == 24 - finished
        assert mill.json("manifest")["parts"] == slow.json("manifest")["parts"]
        assert not list(mill.out.glob(".tokenmill/scratch/*"))

    def test_a_killed_workers_unit_is_done_again(self, slow, running):
        mill, process, workers = running
        workers[0].kill()
        _, log = process.communicate(timeout=60)
        assert (process.returncode, "killed by SIGKILL; trying again" in log) == (0, True)
        assert mill.json("manifest")["parts"] == slow.json("manifest")["parts"]

    def test_a_second_run_or_gc_leaves_at_once(self, running):
        mill, process, _ = running
        process.send_signal(signal.SIGSTOP)
        for second in (mill.cli(), mill.cli("gc")):
            assert second.returncode == 75
            assert f"in use by process {process.pid}" in second.stderr
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 0


def test_a_unit_that_always_kills_its_worker_is_named(mill, monkeypatch):
    mill.write("deadly.jsonl", ["text"])
    mill.write("fine.jsonl", ["text"])
    read_unit = worker.read_unit

    def deadly(unit, *rest):
        return os.kill(os.getpid(), signal.SIGKILL) if unit.name == "deadly.jsonl" else read_unit(unit, *rest)

    monkeypatch.setattr(worker, "read_unit", deadly)
    with pytest.raises(WorkerError, match="deadly.jsonl died 3 times. The last one was killed by SIGKILL"):
        mill.run()
    assert len(mill.receipts()) == 1


def test_a_write_that_the_kernel_refuses_keeps_the_snapshot(mill):
    mill.write("a.jsonl", ["small"])
    mill.run()
    mill.write("b.jsonl", texts.real(40))
    done = cli(*mill.words(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert (done.returncode, "Traceback" in done.stderr, "free space" in done.stderr) == (8, False, True)
    assert mill.texts() == ["small"]
    assert mill.verify().ok
    assert mill.run().made == 1


def test_a_full_disk_at_any_flush_leaves_a_whole_snapshot(mill, monkeypatch):
    mill.write("a.jsonl", ["first"])
    mill.run()
    fsync = os.fsync
    for number in range(0, 60, 7):
        mill.write("b.jsonl", [f"round {number}"])
        calls = count()

        def failing(descriptor, calls=calls, number=number):
            if next(calls) >= number:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            try:
                mill.run()
            except OSError as error:
                assert error.errno == errno.ENOSPC
        assert mill.verify().ok
    mill.run()
    assert mill.result() == mill.from_scratch()
