"""Disks that have no hard links, such as exFAT and buckets mounted by FUSE. Many have no symbolic links either."""

import errno
import fcntl
import os
import threading

import datasets
import pytest

import pipeline
from pipeline.errors import RefusedError
from pipeline.storage.disk import DiskStorage

pytestmark = pytest.mark.long


def failing_with(number):
    def call(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture(params=["exfat", "fuse"])
def no_links(request, monkeypatch):
    """exFAT answers EPERM and has no symbolic links. A FUSE driver answers ENOSYS, and this one has them."""
    monkeypatch.setattr(os, "link", failing_with(errno.EPERM if request.param == "exfat" else errno.ENOSYS))
    if request.param == "exfat":
        monkeypatch.setattr(os, "symlink", failing_with(errno.EPERM))


def test_every_command_works(mill, no_links):
    packed = mill.folder / "packed"
    mill.keys |= {"pack__strategy": "none", "workers": 1}
    for count in (2, 3):
        mill.write("a.jsonl", [f"text {number}" for number in range(count)])
        mill.run()
        mill.pack(pack__dir=packed)
        mill.export(export__dir=mill.folder / "exported")
    mill.pin(snapshot=1)
    assert mill.gc(gc__keep=1).kept == [1, 2]
    assert len(pipeline.load(mill.out)) == 3
    assert len(datasets.load_from_disk(packed)["train"]) == 3
    assert mill.verify(pack__dir=packed, export__dir=mill.folder / "exported").ok


def test_no_swap_is_lost_among_many_at_once(tmp_path, no_links):
    storage = DiskStorage(str(tmp_path))
    storage.swap("n", b"0", None)
    wins = []

    def add():
        for _ in range(15):
            data, version = storage.read_versioned("n")
            wins.append(storage.swap("n", b"%d" % (int(data) + 1), version))

    threads = [threading.Thread(target=add) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(wins) == 60
    assert int(storage.read("n")) == sum(wins)


def test_a_disk_without_locks_either_is_refused_before_any_work(mill, no_links, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOSYS))
    mill.write("a.jsonl", ["text"])
    with pytest.raises(RefusedError, match="neither hard links nor file locks"):
        mill.run()
    assert not (mill.out / "parts").exists()
