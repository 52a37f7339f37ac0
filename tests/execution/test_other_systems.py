"""What macOS lacks is taken away here, on Linux, so that every fallback runs. No test has run on a Mac itself."""

import os
import signal

import psutil
import pytest

from tests.support import texts
from tests.support.mill import data, until

# Every process of a command runs this as Python starts.
WITHOUT_LINUX = """
import errno, os, sys, types

del os.sched_getaffinity, os.posix_fadvise, os.POSIX_FADV_DONTNEED

def hide_linux_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/sys/", "/proc/self/cgroup", "/sys/fs/")):
        raise FileNotFoundError(errno.ENOENT, "No such file", arguments[0])

sys.addaudithook(hide_linux_files)

from pipeline import memory
from pipeline.execution import phase, pool

c_library_without_extras = types.SimpleNamespace(CDLL=lambda name: object())
memory.ctypes = pool.ctypes = c_library_without_extras
pool.sys = types.SimpleNamespace(platform="darwin")
phase.TRIVIAL_COST = 0  # Otherwise a small job would start no worker.
"""


@pytest.fixture
def without_linux(mill):
    (mill.folder / "sitecustomize.py").write_text(WITHOUT_LINUX)
    search_path = filter(None, [str(mill.folder), os.environ.get("PYTHONPATH")])
    mill.environment = {"PYTHONPATH": os.pathsep.join(search_path)}
    return mill


@pytest.mark.slow
def test_a_run_and_a_pack_give_the_same_bytes(without_linux):
    mill = without_linux
    for number in range(3):
        mill.write(f"{number}.jsonl", [str(number), *texts.real(10)])
    done = mill.cli(workers=None)
    assert done.returncode == 0, done.stderr
    assert mill.result() == mill.from_scratch()

    keys = {"select__dedup": "near", "select__validation_fraction": 0.2}
    done = mill.cli("pack", pack__dir=mill.folder / "fallbacks", **keys)
    assert done.returncode == 0, done.stderr
    mill.pack(pack__dir=mill.folder / "linux", **keys)
    assert data(mill.folder / "fallbacks") == data(mill.folder / "linux")


def test_workers_are_spawned_and_end_when_the_driver_is_killed(without_linux):
    mill = without_linux
    for number in range(24):
        mill.write(f"{number}.jsonl", [f"{number} {text}" for text in texts.real(40)] * 6)
    with mill.start(encode__engine="tokenizers") as driver:
        until(mill.receipts)
        children = psutil.Process(driver.pid).children()
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        driver.send_signal(signal.SIGKILL)
    assert len(workers) == 2
    until(lambda: not any(map(is_alive, workers)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
