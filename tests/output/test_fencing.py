"""With no lock in force, as after a lapsed lease or where locks are local to a node, no change undoes another."""

import errno
import fcntl
import os
import random
import signal
import threading
import time
import traceback
from contextlib import nullcontext

import pytest

import pipeline
from pipeline.errors import BusyError, ConfigError, TokenmillError
from pipeline.output.output import Output
from pipeline.storage import lease
from pipeline.storage.disk import DiskStorage
from pipeline.storage.places import open_storage
from pipeline.storage.s3 import S3Storage
from tests.support.mill import until


@pytest.fixture(params=["disk", "s3"])
def unlocked(request, mill, monkeypatch):
    for kind in (DiskStorage, S3Storage):
        monkeypatch.setattr(kind, "exclusive", lambda self: nullcontext())
    if request.param == "s3":
        mill.keys["output__dir"] = request.getfixturevalue("bucket") + "/out"
    mill.keys["workers"] = 1
    for text in ("first", "second"):
        mill.write("a.jsonl", [text])
        mill.run()
    return mill


def pause(monkeypatch, mill, method, is_the_moment, meanwhile):
    """Run `meanwhile` just before the first call of a storage's method that fits."""
    kind = type(open_storage(str(mill.keys["output__dir"])))
    real, waiting = getattr(kind, method), [meanwhile]

    def paused(self, *arguments):
        arguments = [list(arguments[0])] if method == "delete" else arguments
        if waiting and is_the_moment(str(arguments)):
            waiting.pop()()
        return real(self, *arguments)

    monkeypatch.setattr(kind, method, paused)
    return waiting


@pytest.mark.slow
def test_a_pin_that_comes_too_late_fails(unlocked, monkeypatch):
    pause(monkeypatch, unlocked, "put", lambda call: "pinned" in call, lambda: unlocked.gc(gc__keep=1))
    with pytest.raises(ConfigError, match="gc has dropped snapshot 1"):
        unlocked.pin(snapshot=1)
    assert not Output(str(unlocked.keys["output__dir"])).is_pinned(1)


@pytest.mark.slow
def test_a_gc_that_missed_a_pin_fails(unlocked, monkeypatch):
    pause(monkeypatch, unlocked, "swap", lambda call: "state.json" in call, lambda: unlocked.pin(snapshot=1))
    with pytest.raises(BusyError):
        unlocked.gc(gc__keep=1)
    assert unlocked.gc(gc__keep=1).kept == [1, 2]
    assert unlocked.verify(snapshot=1).ok


@pytest.mark.slow
def test_a_commit_that_gc_has_overtaken_fails_and_one_beside_a_pin_does_not(unlocked, monkeypatch):
    unlocked.write("a.jsonl", ["third"])
    pause(monkeypatch, unlocked, "put", lambda call: "000003/stats.json" in call, unlocked.gc)
    with pytest.raises(BusyError):
        unlocked.run()
    assert unlocked.verify().ok
    waiting = pause(monkeypatch, unlocked, "put", lambda call: "000004/stats.json" in call, unlocked.pin)
    assert (unlocked.run().snapshot, waiting) == (4, [])
    assert unlocked.gc(gc__keep=1).kept == [2, 4]
    assert unlocked.verify().ok


@pytest.mark.slow
def test_a_paused_gc_deletes_nothing_of_a_run_that_wants_its_units_back(unlocked, monkeypatch):
    def revert():
        unlocked.write("a.jsonl", ["first"])
        assert unlocked.run().snapshot == 3

    waiting = pause(monkeypatch, unlocked, "delete", lambda call: "000001" in call, revert)
    unlocked.gc(gc__keep=1)
    assert not waiting
    assert unlocked.verify().ok
    assert unlocked.run().status == "unchanged"
    assert unlocked.gc(gc__keep=1).dropped == [2]
    assert unlocked.verify().ok


ACTORS = []


@pytest.fixture(autouse=True)
def no_actor_is_left():
    yield
    while ACTORS:
        if (actor := ACTORS.pop()).code is None:
            actor.send(signal.SIGKILL)


class Actor:
    """A real process that stops itself before each change to a file, and is let go one step at a time."""

    def __init__(self, action):
        if pid := os.fork():
            ACTORS.append(self)
            self.pid, self.code = pid, None
            self._wait()
            return
        driver, code = os.getpid(), 1
        for name in ("replace", "unlink"):
            real = getattr(os, name)
            setattr(
                os,
                name,
                lambda *a, real=real, **k: (
                    os.getpid() == driver and signal.raise_signal(signal.SIGSTOP),
                    real(*a, **k),
                )[1],
            )
        try:
            action()
            code = 0
        except TokenmillError:
            code = 2
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _wait(self):
        status = os.waitpid(self.pid, os.WUNTRACED)[1]
        self.code = None if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status)

    def send(self, number):
        os.kill(self.pid, number)
        self._wait()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_runs_pins_gcs_and_kills_in_any_order_leave_every_kept_snapshot_whole(mill, monkeypatch, seed):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    rng, output, pinned = random.Random(seed), Output(str(mill.out)), set()
    mill.keys |= {"workers": 1, "corpus__max_removed_fraction": 1}
    for name in "abc":
        mill.write(f"{name}.jsonl", [name])
    mill.run()
    actors = {}
    for _ in range(70):
        if len(actors) < 3:
            names, number = (
                [f"{n}.jsonl" for n in rng.sample("abc", rng.randint(1, 2))],
                rng.choice(output.snapshots(output.head())),
            )
            actions = {
                "run": lambda names=names: mill.run(corpus__include=names),
                "gc": lambda: mill.gc(gc__keep=1),
                "pin": lambda number=number: mill.pin(snapshot=number),
            }
            kind = rng.choice(["run", "run", "gc", "gc", "pin"])
            actors[Actor(actions[kind])] = number if kind == "pin" else None
        actor = rng.choice(list(actors))
        for _ in range(rng.choice([1, 3, 12, 60])):
            if actor.code is None:
                actor.send(signal.SIGKILL if rng.random() < 0.006 else signal.SIGCONT)
        if actor.code is not None:
            assert actor.code != 1
            pinned |= {number} if (number := actors.pop(actor)) and actor.code == 0 else set()
        kept = output.snapshots(output.head())
        assert pinned <= set(kept)
        for number in kept:
            snapshot = output.snapshot(number)
            assert all(snapshot.has(name) for name in snapshot.manifest.files)
            assert sum(len(batch) for batch in snapshot.batches()) == snapshot.manifest.documents
            assert all((mill.out / f"parts/{id}.json").exists() for id in snapshot.manifest.units)
    for actor in actors:
        if actor.code is None:
            actor.send(signal.SIGKILL)
    mill.run()
    assert mill.verify().ok
    assert len(pipeline.load(mill.out)) == 3
    assert mill.json("manifest")["snapshot"] > 2


def test_of_many_swaps_at_once_exactly_one_wins(tmp_path):
    storage, wins = DiskStorage(str(tmp_path)), []
    storage.swap("n", b"0", None)

    def add():
        for _ in range(15):
            data, version = storage.read_versioned("n")
            wins.append(storage.swap("n", b"%d" % (int(data) + 1), version))

    threads = [threading.Thread(target=add) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert int(storage.read("n")) == sum(wins) >= 15


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_scratch_files_of_the_living_stay_and_those_of_the_dead_go(tmp_path, request, monkeypatch, place):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    root = str(tmp_path) if place == "disk" else request.getfixturevalue("bucket")
    storage = open_storage(root)
    actor = Actor(lambda: (storage.scratch().write_text("half"), os.unlink("never")))
    (theirs,) = tmp_path.rglob("tokenmill-*")
    elsewhere = theirs.with_name(f"tokenmill-othernode.{actor.pid}-a-b")
    elsewhere.touch()
    with open_storage(root).working():
        assert theirs.exists()
        actor.send(signal.SIGKILL)
    assert (theirs.exists(), elsewhere.exists()) == (False, True)
    os.utime(elsewhere, (0, 0))
    with open_storage(root).working():
        assert not elsewhere.exists()


def test_a_file_system_without_locks_works_with_a_warning(mill, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    mill.write("a.jsonl", ["text"])
    assert mill.run().documents == 1
    assert "has no file locks" in caplog.text


def test_a_lease_outlives_its_term_while_it_is_renewed(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 3)
    storage = open_storage(bucket)
    with storage.exclusive():
        first, start = storage.read(lease.PATH), time.monotonic()
        until(lambda: storage.read(lease.PATH) != first and time.monotonic() > start + 3.5)
        with pytest.raises(BusyError), open_storage(bucket).exclusive():
            pass
    with open_storage(bucket).exclusive():
        pass
