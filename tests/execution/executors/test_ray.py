"""A real Ray cluster with two nodes. It only ever starts in a network namespace that has nothing but loopback.

The first test runs the others there, in a pytest of its own.
"""

import os
import signal
import socket
import subprocess
import sys

import pytest

from pipeline.execution.executors.ray import shares_by_work
from pipeline.execution.work import Range
from tests.support import needs, texts
from tests.support.mill import data, until

IS_INSIDE = "TOKENMILL_TEST_NAMESPACE" in os.environ
# Each of these stops a call that Ray would make to a metadata address or to another host.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
NO_TPU = {"TPU": 0}
# Every share is with Ray from the start, so all would be made if nothing stopped them.
ALL_AT_ONCE = {"executor__concurrency": 100, "encode__engine": "tokenizers"}


def namespace():
    needs.program("ip")
    for flags in ("--net", "--net --map-root-user"):
        words = [needs.program("unshare"), *flags.split(), "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            return words
    return needs.missing("no network namespace can be made, and Ray is never started outside one")


if not IS_INSIDE:

    @pytest.mark.parametrize(
        ("count", "cost", "shares"), [(5000, 24_000_000, 5000), (4096, 1 << 17, 512), (5000, 10, 64), (3, 10, 3)]
    )
    def test_shares_follow_the_amount_of_work_and_not_the_size_of_the_cluster(count, cost, shares):
        tasks = [Range(str(number), cost) for number in range(count)]
        cut = shares_by_work(tasks)
        assert len(cut) == shares
        assert [task for share in cut for task in share] == tasks

    @pytest.mark.slow
    def test_ray_in_a_namespace(tmp_path):
        (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
        environment |= QUIET | {"HOME": str(tmp_path), "TOKENMILL_TEST_NAMESPACE": "1"}
        # Ray lowers its workers' priority by default, so the tests that run beside this one would starve them.
        environment["RAY_worker_niceness"] = "0"
        words = [*namespace(), sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}/t", __file__]
        done = subprocess.run(words, env=environment, cwd=needs.ROOT, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout[-6000:]

else:

    @pytest.fixture(scope="module")
    def ray_cluster():
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        assert QUIET.items() <= os.environ.items()
        from ray.cluster_utils import Cluster

        small = {"resources": NO_TPU, "object_store_memory": 100 << 20}
        checks = {"health_check_period_ms": 1000, "health_check_failure_threshold": 5}
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": checks, **small}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            cluster.grow = lambda: cluster.add_node(num_cpus=1, **small)
            cluster.grow()
            cluster.grow()
            yield cluster
        finally:
            cluster.shutdown()

    @pytest.fixture
    def on_ray(mill, ray_cluster):
        for number in range(24):
            mill.write(f"{number}.jsonl", [f"{number} {text}" for text in texts.real(40)] * 12)
        return {"executor": "ray", "executor__address": ray_cluster.address}

    def test_it_starts_no_cluster(mill):
        mill.write("a.jsonl", ["text"])
        for address in ("auto", "local"):
            done = mill.cli(executor="ray", executor__address=address)
            assert (done.returncode, "Ray cluster" in done.stderr) == (2, True), done.stderr

    def test_every_job_gives_the_local_result_although_a_node_dies(mill, on_ray, ray_cluster):
        mill.keys |= {"encode__engine": "tokenizers", "select__validation_fraction": 0.1}
        mill.run()
        for job, key in {"run": "output__dir", "pack": "pack__dir", "export": "export__dir"}.items():
            local, spread = (mill.folder / f"{job}-{way}" for way in ("local", "ray"))
            keys = {"select__dedup": "near"} if job == "export" else {}
            getattr(mill, job)(**{key: local}, **keys)
            process = mill.start(job, **{key: spread}, **keys, **on_ray)
            if job != "export":
                until(lambda: [*spread.glob("parts/*.json"), *spread.glob(".tokenmill/work/*/*/*.json")])  # noqa: B023
                ray_cluster.remove_node(next(iter(ray_cluster.worker_nodes)), allow_graceful=False)
                assert process.poll() is None
                ray_cluster.grow()
            _, log = process.communicate(timeout=200)
            assert process.returncode == 0, log
            assert "on Ray" in log, log
            assert data(spread) == data(local)
        assert "verifying" in mill.cli("verify", **on_ray).stderr

    def test_our_errors_keep_their_exit_codes(mill, on_ray):
        mill.write("bad.jsonl.gz", b"not gzip")
        done = mill.cli(**on_ray)
        assert (done.returncode, "bad.jsonl.gz is truncated" in done.stderr) == (4, True), done.stderr
        assert "Traceback" not in done.stderr
        assert len(mill.receipts()) == 24

    def until_idle(cluster):
        script = f"import ray; ray.init({cluster.address!r})\nwhile ray.available_resources().get('CPU', 0) < 2: pass"
        subprocess.run([sys.executable, "-c", script], check=True, timeout=120)

    def test_a_stop_ends_the_tasks(mill, on_ray, ray_cluster):
        process = mill.start(**on_ray, **ALL_AT_ONCE)
        until(mill.receipts)
        process.send_signal(signal.SIGTERM)
        _, log = process.communicate(timeout=30)
        assert process.returncode == 143, log
        until_idle(ray_cluster)
        assert 0 < mill.run().made < 24

    def test_a_python_caller_that_outlives_its_job_leaves_no_tasks_running(mill, on_ray, ray_cluster):
        script = "import sys, pipeline.cli.app as app; print(app.run_command_line(sys.argv[1:]), flush=True); input()"
        words = [sys.executable, "-c", script, *mill.words(**on_ray, **ALL_AT_ONCE)]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            until(mill.receipts)
            process.send_signal(signal.SIGTERM)
            assert process.stdout.readline() == "143\n"
            until_idle(ray_cluster)
            assert len(mill.receipts()) < 24
            process.communicate("\n")

    def test_a_folder_that_only_this_process_sees_is_refused(mill, on_ray):
        private = mill.folder / "private"
        private.mkdir()
        words = [sys.executable, "-m", "pipeline", *mill.words(**on_ray, output__dir=private / "out")]
        script = 'mount -t tmpfs none "$0" && exec "$@"'
        done = subprocess.run(
            ["unshare", "--mount", "sh", "-c", script, private, *words], capture_output=True, text=True
        )
        assert (done.returncode, "does not see" in done.stderr) == (2, True), done.stderr

    def test_a_node_with_other_code_is_refused(mill, on_ray):
        script = "import pipeline.version as v; v.__version__ = '9'; from pipeline.__main__ import main; main()"
        done = subprocess.run([sys.executable, "-c", script, *mill.words(**on_ray)], capture_output=True, text=True)
        assert (done.returncode, "this machine tokenmill 9" in done.stderr) == (2, True), done.stderr
        assert not mill.receipts()
