"""A real Slurm with two nodes, without accounting."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pipeline.execution import phase, scan
from pipeline.selection import documents
from tests.support import texts
from tests.support.mill import cli, data, until
from tests.support.sweeps import sweep

pytestmark = pytest.mark.xdist_group("slurm")


def slurm(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


@pytest.fixture
def batch(mill, cluster):
    for number in range(6):
        mill.write(f"{number}.jsonl", [str(number), *texts.real(5)])
    mill.keys |= {"workers": 1}
    return mill


def submit(mill, *words):
    return cli("executor=slurm", "format=json", *mill.words(), *words)


def queue():
    return slurm("squeue", "--noheader", "--array", "--format=%i").split()


def test_it_waits_and_publishes_the_rows_of_a_local_run(batch):
    done = submit(batch, "executor.tasks=50", "executor.partition=debug", "executor.sbatch.comment=two words")
    assert done.returncode == 0, done.stderr
    assert "submitted 3 tasks" in done.stderr
    assert json.loads(done.stdout)["made"] == 6
    assert batch.result() == batch.from_scratch()
    scripts = [script.read_text() for script in batch.out.glob("slurm/*/*_submission.sh")]
    assert len(scripts) == 2
    assert not any("wckey" in script for script in scripts)
    assert "Comment=two words" in slurm("scontrol", "show", "job", re.search(r"as job (\d+)", done.stderr)[1])
    assert json.loads(submit(batch).stdout)["status"] == "unchanged"


@pytest.mark.slow
def test_a_task_that_is_cancelled_again_is_named_and_a_new_submission_does_only_its_share(batch):
    process = batch.start(executor="slurm", executor__tasks=2, executor__sbatch__hold="true")
    jobs = until(lambda: len(jobs := queue()) == 3 and jobs)
    (victim,) = [job for job in jobs if job.endswith("_1")]
    second = submit(batch)
    assert (second.returncode, "still in Slurm's queue" in second.stderr) == (75, True)
    slurm("scancel", victim)
    slurm("scontrol", "release", ",".join(job for job in jobs if job != victim))
    again = until(lambda: len(now := queue()) == 3 and not set(now) & set(jobs) and now, 60)
    slurm("scancel", *(job for job in again if "_" in job))
    slurm("scontrol", "release", *(job for job in again if "_" not in job))
    _, log = process.communicate(timeout=120)
    assert process.returncode == 9
    assert re.search(r"Task 1 did not finish .*5.jsonl.*\n  Log: .*_1_0_log.out", log)
    assert not (batch.out / "state.json").exists()
    result = json.loads(submit(batch, "executor.tasks=1").stdout)
    assert (result["made"], result["reused"]) == (3, 3)
    assert batch.result() == batch.from_scratch()


@pytest.mark.slow
def test_a_requeued_task_goes_on_from_its_finished_parts(batch):
    for number in range(6, 30):
        batch.write(f"{number}.jsonl", texts.real(40) * 12)
    batch.keys["encode__engine"] = "tokenizers"
    result = json.loads(submit(batch, "executor.tasks=1", "executor.wait=false").stdout)
    job = result["submission"]["array_job"]
    until(lambda: len(batch.receipts()) > 1)
    slurm("scontrol", "requeue", job)
    until(lambda: "PENDING" in slurm("squeue", "--noheader", f"--job={job}", "--format=%T"))
    finished = {path: path.stat().st_mtime_ns for path in batch.receipts()}
    assert len(finished) < 30
    until(lambda: not queue(), 120)
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in finished.items())
    batch.run(output__dir=batch.folder / "local", workers=2)
    assert batch.json("manifest")["parts"] == json.loads((batch.folder / "local/manifest.json").read_text())["parts"]
    assert batch.json("stats") == json.loads((batch.folder / "local/stats.json").read_text())


def test_a_corrupt_shard_is_named_with_its_task_and_log(batch):
    batch.write("9.jsonl.gz", b"not gzip")
    done = submit(batch, "executor.tasks=1")
    assert done.returncode == 9
    assert "Task 0 did not finish 9.jsonl.gz. 9.jsonl.gz is truncated" in done.stderr
    assert "9.jsonl.gz is truncated" in Path(re.search(r"Log: (.*)", done.stderr)[1]).read_text()


def test_ctrl_c_says_what_is_queued_and_how_to_cancel_it(batch):
    process = batch.start(executor="slurm", executor__tasks=2, executor__sbatch__hold="true")
    next(line for line in process.stderr if "submitted" in line)
    until(lambda: "nanosleep" in Path(f"/proc/{process.pid}/wchan").read_text() or not queue())
    os.killpg(process.pid, signal.SIGINT)
    log = process.stderr.read()
    assert (process.wait(30), "3 pending" in log) == (130, True), log
    slurm(*re.search(r"scancel \S+", log)[0].split())
    until(lambda: not queue())


def test_a_job_that_slurm_refuses_gets_its_reason(batch):
    done = submit(batch, "executor.partition=absent")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "partition" in done.stderr.lower()


@pytest.mark.slow
def test_a_users_dependency_holds_back_the_tasks_and_no_inherited_variable_hides_them(batch):
    theirs = slurm("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true").strip()
    batch.environment = {"SBATCH_JOB_NAME": "mine", "SQUEUE_STATES": "RUNNING", "SLURM_ARRAY_JOB_ID": "99999"}
    batch.environment["SLURM_ARRAY_TASK_ID"] = "7"
    batch.out = batch.keys["output__dir"] = batch.folder / 'it\'s "a" $b `c` #d; e'
    process = batch.start(executor="slurm", executor__tasks=1, executor__sbatch__dependency=f"afterok:{theirs}")
    until(lambda: len(queue()) == 3)
    assert batch.cli(executor="slurm").returncode == 75
    assert not batch.receipts()
    slurm("scontrol", "release", theirs)
    _, log = process.communicate(timeout=120)
    assert process.returncode == 0, log
    batch.write("later.jsonl", ["more"])
    assert batch.cli(executor="slurm").returncode == 0
    first, second = sorted(batch.out.glob("slurm/*"))
    batch.gc(gc__keep=1)
    assert (first.exists(), second.exists()) == (False, True)


def test_a_log_path_that_slurm_would_expand_is_refused_before_anything_is_queued(batch):
    done = submit(batch, f"output.dir={batch.folder}/top-10%ile")
    assert (done.returncode, "executor.log_dir" in done.stderr, queue()) == (2, True, [])


def busy(mill):
    for number in range(6, 40):
        mill.write(f"{number}.jsonl", [f"{number} {text}" for text in texts.real(40)] * 12)
    mill.keys |= {"encode__engine": "tokenizers", "executor__tasks": 2, "executor__cpus": 4}


def running():
    return dict(line.split() for line in slurm("squeue", "--noheader", "--states=R", "--format=%N %i").splitlines())


def is_on_node_b(environment, cluster):
    return environment.get("SLURMD_NODENAME") == "b" and environment.get("SLURM_CONF", "").startswith(str(cluster))


@pytest.mark.slow
def test_it_submits_again_for_a_task_that_was_stopped_while_it_made_progress(batch):
    busy(batch)
    process = batch.start(executor="slurm", executor__tasks=1)
    until(lambda: len(batch.receipts()) > 1)
    slurm("scancel", *running().values())
    _, log = process.communicate(timeout=150)
    assert process.returncode == 0, log
    assert sum("submitted 1 task" in path.read_text() for path in batch.out.glob("slurm/*/*.out")) == 1
    batch.run(output__dir=batch.folder / "local", workers=2)
    assert data(batch.out) == data(batch.folder / "local")


@pytest.mark.slow
@pytest.mark.parametrize("job", ["run", "pack"])
def test_a_node_that_dies_changes_no_byte(batch, cluster, job):
    busy(batch)
    key = {"run": "output__dir", "pack": "pack__dir"}[job]
    if job == "pack":
        batch.run()
    getattr(batch, job)(**{key: batch.folder / "local"}, workers=2)
    process = batch.start(job, **{key: batch.folder / "spread"}, executor="slurm")
    until(lambda: len(running()) == 2 and list(batch.folder.glob("spread/**/scratch/*")))
    daemon = psutil.Process(int((cluster / "slurmd-b.pid").read_text()))
    tasks = [own for own in psutil.process_iter(["environ"]) if is_on_node_b(own.info["environ"] or {}, cluster)]
    assert tasks
    daemon.kill()
    slurm("scontrol", "update", "NodeName=b", "State=DOWN", "Reason=test")
    for task in tasks:
        with suppress(psutil.NoSuchProcess):
            task.kill()
    slurm("slurmd", "-N", "b")
    _, log = process.communicate(timeout=240)
    assert process.returncode == 0, log
    assert data(batch.folder / "spread") == data(batch.folder / "local")
    until(lambda: slurm("sinfo", "--noheader", "--format=%t").split() == ["idle"])


def test_a_scan_is_a_job_too(batch, monkeypatch, caplog):
    batch.run()
    monkeypatch.setattr(scan, "TASK_BYTES", 1)
    caplog.set_level("INFO")
    next(batch.out.glob("parts/*.arrow")).unlink()
    assert len(batch.verify(executor__name="slurm").problems) == 1
    assert "verifying: submitted 3 tasks" in caplog.text


@pytest.mark.slow
def test_a_large_result_is_checked_by_an_array(batch, monkeypatch):
    (batch.folder / "sitecustomize.py").write_text(
        "from pipeline.execution.executors import slurm\nslurm.CHECKED_BY_ONE_JOB = 0"
    )
    monkeypatch.setenv("PYTHONPATH", str(batch.folder))
    batch.run()
    assert batch.export(executor__name="slurm", export__dir=batch.folder / "e").status == "published"
    assert any("checking: submitted" in log.read_text() for log in batch.folder.glob("e/slurm/*/*.out"))


@pytest.mark.slow
@pytest.mark.parametrize(("trivial_cost", "arrays"), [(phase.TRIVIAL_COST, 1), (0, 11)])
def test_a_pack_queues_only_for_phases_that_are_worth_it(batch, monkeypatch, trivial_cost, arrays):
    """With several tasks in a phase, and no work counted as trivial, only the phases of one task are not queued."""
    (batch.folder / "sitecustomize.py").write_text(
        "from pipeline.execution.executors import slurm\nfrom pipeline.selection import documents\n"
        f"slurm.TRIVIAL_COST = {trivial_cost}\ndocuments.WINDOW = 20_000"
    )
    monkeypatch.setenv("PYTHONPATH", str(batch.folder), prepend=os.pathsep)
    monkeypatch.setattr(documents, "WINDOW", 20_000)
    batch.run()
    batch.keys |= {"select__dedup": "near", "select__validation_fraction": 0.3, "executor__tasks": 1}
    batch.pack(pack__dir=batch.folder / "local")
    shutil.rmtree(batch.out / "signatures")
    batch.pack(pack__dir=batch.folder / "spread", executor__name="slurm")
    logs = "".join(log.read_text() for log in batch.folder.glob("spread/slurm/*/*.out"))
    assert 1 + logs.count(": submitted") == arrays
    assert data(batch.folder / "spread") == data(batch.folder / "local")


# What a compute node does to PATH as Python starts, at a site where it has no Slurm commands, or may not submit.
RESTRICTED_NODE = """
import os
if "SLURM_JOB_ID" in os.environ:
    os.environ["PATH"] = {path!r}
    from pipeline.execution.executors import slurm
    from pipeline.selection import documents
    slurm.TRIVIAL_COST = 0
    documents.WINDOW = 20_000
"""


@pytest.mark.parametrize("sbatch", sweep(["missing", "refuses", "refuses the follower"], quick=["refuses"]))
def test_a_job_that_cannot_submit_does_the_rest_itself(batch, monkeypatch, sbatch):
    programs = batch.folder / "programs"
    programs.mkdir()
    path = str(programs)
    if sbatch != "missing":
        allowed = f'grep -q -- --dependency "$1" || exec {shutil.which("sbatch")} "$@"'
        refusal = "echo 'Access/permission denied' >&2; exit 1"
        (programs / "sbatch").write_text(f"#!/bin/sh\n{allowed if 'follower' in sbatch else ''}\n{refusal}\n")
        (programs / "sbatch").chmod(0o755)
        path += os.pathsep + os.environ["PATH"]
    (batch.folder / "sitecustomize.py").write_text(RESTRICTED_NODE.format(path=path))
    monkeypatch.setenv("PYTHONPATH", str(batch.folder), prepend=os.pathsep)
    monkeypatch.setattr(documents, "WINDOW", 20_000)
    batch.run()
    batch.keys |= {"select__validation_fraction": 0.3, "executor__tasks": 1}
    batch.pack(pack__dir=batch.folder / "local")
    assert batch.pack(pack__dir=batch.folder / "spread", executor__name="slurm").status == "published"
    logs = "".join(log.read_text() for log in batch.folder.glob("spread/slurm/*/*.out"))
    assert logs.count("does the rest of the work itself") == 1
    assert data(batch.folder / "spread") == data(batch.folder / "local")
    assert queue() == []


def test_another_cluster_is_refused_since_squeue_would_not_see_its_jobs(batch):
    assert "SLURM_CLUSTERS" in submit(batch, "executor.sbatch.clusters=other").stderr
