"""`Work.map`: receipts, replay, and the workers that a job's phases share."""

import os
import re
from functools import partial

import numpy as np
import psutil
import pytest

from pipeline.config import ExecutorConfig
from pipeline.execution.executors.local import Local, Share
from pipeline.execution.phase import IN_PROCESS, TRIVIAL_COST
from pipeline.execution.pool import shared_pool
from pipeline.execution.runner import Deferred
from pipeline.execution.work import Range, TaskReceipt, Work
from pipeline.storage.disk import DiskStorage
from pipeline.storage.parts import Part
from tests.support import needs, texts

TASKS = [Range(f"task {number}", 1, start=number) for number in range(4)]


class Squared(TaskReceipt, frozen=True, kw_only=True):
    files: list[Part]
    pid: int


class HasOpen(TaskReceipt, frozen=True, kw_only=True):
    answer: bool


def square(work, task, prefix):
    return Squared(files=[work.write_numbers(prefix, value=np.array([task.start**2]))], pid=os.getpid())


@pytest.fixture
def work_with(tmp_path):
    storage = DiskStorage(str(tmp_path))
    with storage.working():
        yield lambda executor, fork=True: Work(storage, "work", fork, executor)


def two_phases(work):
    work.map("first", TASKS, partial(square, work), Squared)
    receipts = work.map("second", TASKS, partial(square, work), Squared)
    return [int(work.read_numbers(receipt.files[0])["value"][0]) for receipt in receipts]


def test_a_share_stops_at_a_phase_that_needs_others_and_a_replay_goes_on_from_the_receipts(work_with):
    with pytest.raises(Deferred) as stopped:
        two_phases(work_with(Share(ExecutorConfig(), IN_PROCESS, index=0, count=2)))
    assert stopped.value.made == 2
    replay = Local(ExecutorConfig(), IN_PROCESS)
    assert two_phases(work_with(replay)) == [0, 1, 4, 9]
    assert replay.tasks_run == 6


def test_a_task_runs_again_if_a_file_that_its_receipt_names_is_gone(work_with, tmp_path):
    two_phases(work_with(Local(ExecutorConfig(), IN_PROCESS)))
    next(tmp_path.glob("work/second/000003.*.arrow")).unlink()
    replay = Local(ExecutorConfig(), IN_PROCESS)
    assert two_phases(work_with(replay)) == [0, 1, 4, 9]
    assert replay.tasks_run == 1


def pids_of(work, title, tasks):
    return {receipt.pid for receipt in work.map(title, tasks, partial(square, work), Squared)}


def test_all_phases_of_a_job_use_the_same_workers(work_with):
    work = work_with(Local(ExecutorConfig(), 2))
    with shared_pool():
        first = pids_of(work, "first", TASKS)
        assert pids_of(work, "second", TASKS) == first
    assert len(first - {os.getpid()}) == 2


def test_without_a_fork_python_is_started_only_for_work_that_is_worth_it(work_with):
    needs.costly("start other programs")
    work = work_with(Local(ExecutorConfig(), 1), fork=False)
    with shared_pool():
        assert pids_of(work, "small", TASKS) == {os.getpid()}
        worker = pids_of(work, "large", [Range("large", TRIVIAL_COST + 1)])
        assert worker != {os.getpid()}
        assert pids_of(work, "small again", TASKS) == worker


def test_a_pack_with_near_dedup_and_a_validation_split_has_few_phases(mill, caplog):
    mill.write("a.jsonl", texts.real(10, 500))
    mill.run()
    caplog.clear()
    caplog.set_level("INFO")
    mill.pack(pack__dir=mill.folder / "p", select__dedup="near", select__validation_fraction=0.3)
    assert len(re.findall(r": \d+ tasks? with", caplog.text)) == 16


def has_open(path, task, prefix):
    return HasOpen(answer=str(path) in [file.path for file in psutil.Process().open_files()])


def test_a_worker_does_not_keep_the_lock_of_a_driver_that_was_killed(work_with, tmp_path):
    work = work_with(Local(ExecutorConfig(), 1))
    look = partial(has_open, tmp_path / ".tokenmill/run.lock")
    with work.storage.exclusive():
        assert look(TASKS[0], "").answer
        assert work.map("looking", TASKS[:1], look, HasOpen) == [HasOpen(answer=False)]
