"""An output keeps the figures of its runs, and a stopped run leaves a report."""

import itertools
import json
import shutil

import msgspec
import pytest

from pipeline.build.history import History
from pipeline.errors import ConfigError
from pipeline.output.output import Output
from tests.output import test_released
from tests.support import formats
from tests.support.crashes import crash_at
from tests.support.mill import cli, contents
from tests.support.nights import garbled, good_nights, pages, stopped
from tests.support.takedowns import SECRET, block

released = test_released.released


def stored(mill):
    return [json.loads(line) for line in (mill.out / "history.jsonl").read_text().splitlines()]


def snapshots(mill):
    return [run.snapshot for run in mill.history().runs]


def test_each_run_that_publishes_or_is_stopped_has_a_line_with_its_figures(mill):
    good_nights(mill, 1, 2)
    stats = mill.json("stats")
    second_night = [row["length"] for row in mill.rows() if row["source"] == "night-2.jsonl"]
    mill.run()
    mill.write("bad.jsonl", garbled(3))
    stopped(mill)

    runs = json.loads(cli("history", f"output.dir={mill.out}", "format=json").stdout)["runs"]
    assert runs == stored(mill)
    assert [(run["status"], run["snapshot"], run["documents"]) for run in runs] == [
        ("published", 1, 30),
        ("published", 2, 60),
        ("stopped", None, 90),
    ]
    assert runs[1]["time"] == mill.json("manifest")["created"]
    assert runs[1]["tokens"] == sum(row["length"] for row in mill.rows())
    assert runs[1]["whitespace_share"] == stats["whitespace"]["share"]
    assert runs[1]["delivery"]["tokens"] == sum(second_night)
    assert runs[1]["delivery"]["bytes_per_token"] == len("".join(pages(2)).encode()) / sum(second_night)
    assert runs[2]["failed_gates"] == [
        {"gate": "gates.max_damaged", "limit": 0.25, "figure": "mojibake", "value": 1.0, "usual": 0.0}
    ]
    lines = cli("history", f"output.dir={mill.out}").stdout.splitlines()
    assert lines[2].split()[2:6] == ["2", "60", f"{stats['tokens']:,}", f"{sum(second_night):,}"]
    assert lines[3].endswith("gates.max_damaged (mojibake)")


def test_a_stopped_run_names_its_report_and_its_gates_until_the_next_snapshot(mill):
    good_nights(mill, 1, 2)
    published = (mill.out / "report.html").read_bytes()
    mill.write("bad.jsonl", garbled(3))
    done = mill.cli(format="json")
    error = json.loads(done.stdout)
    assert error["exit_code"] == 6
    assert [(gate["gate"], gate["sources"]) for gate in error["gates"]] == [("gates.max_damaged", ["bad.jsonl"])]
    assert error["report"] == str(mill.out / "stopped.html")
    assert error["report"] in done.stderr
    assert "bad.jsonl" in (mill.out / "stopped.html").read_text()
    assert (mill.out / "report.html").read_bytes() == published
    assert mill.verify().ok

    mill.write("bad.jsonl", pages(3))
    mill.run()
    assert not (mill.out / "stopped.html").exists()
    assert snapshots(mill) == [1, 2, None, 3]


@pytest.mark.parametrize("gates", [{}, {"gates__max_special_literals": 0}], ids=["default gates", "a gate is set"])
def test_a_run_that_succeeds_with_nothing_changed_deletes_the_stopped_report(mill, gates):
    good_nights(mill, 1, 2)
    bad = mill.write("bad.jsonl", garbled(3))
    stopped(mill)
    assert (mill.out / "stopped.html").exists()
    bad.unlink()
    mill.run(**gates)
    assert not (mill.out / "stopped.html").exists()
    mill.run(**gates)
    assert snapshots(mill) == [1, 2, None]


def test_a_gate_that_stops_a_first_or_an_unchanged_run_is_recorded_too(mill):
    mill.write("a.jsonl", [SECRET["text"]])
    assert stopped(mill, gates__max_special_literals=0).report
    assert snapshots(mill) == [None]
    mill.run()
    assert stopped(mill, gates__max_special_literals=0).report
    assert snapshots(mill) == [None, 1, None]
    assert "gates.max_special_literals" in (mill.out / "stopped.html").read_text()


def test_the_history_outlives_gc_and_purge_and_the_stopped_report_does_not(mill):
    good_nights(mill, 1, 2)
    mill.gc(gc__keep=1)
    late = mill.write("Quentin.jsonl", formats.lines([SECRET]))
    stopped(mill, gates__max_special_literals=0)
    assert "Zxyler" in (mill.out / "stopped.html").read_text()
    late.unlink()
    block(mill, SECRET["id"])
    mill.run()  # This publishes the list, so that the purge itself has nothing to publish.
    late = mill.write("Quentin.jsonl", formats.lines([SECRET | {"id": "other"}]))
    stopped(mill, gates__max_special_literals=0)
    late.unlink()

    result = mill.purge()
    assert "stopped.html" in result.files
    assert result.foreign == []
    assert [path for path, data in contents(mill.out).items() if b"Zxyler" in data or b"Quentin" in data] == []
    assert snapshots(mill) == [1, 2, None, 3, None]


@pytest.mark.slow
def test_a_kill_at_any_write_neither_loses_nor_doubles_a_line(mill, tmp_path):
    good_nights(mill, 1)
    mill.write("night-2.jsonl", pages(2))
    shutil.copytree(mill.out, tmp_path / "before")
    for step in itertools.count():
        has_crashed = crash_at(step, mill.tokenize, steps=("replace",))
        assert snapshots(mill) == mill.json("state")["snapshots"]
        mill.tokenize()
        assert [run["snapshot"] for run in stored(mill)] == [1, 2]
        if not has_crashed:
            break
        shutil.rmtree(mill.out)
        shutil.copytree(tmp_path / "before", mill.out)
    assert step > 10


def test_a_damaged_line_is_passed_over_and_worked_out_again(mill, caplog):
    good_nights(mill, 1, 2)
    path = mill.out / "history.jsonl"
    first, second = path.read_bytes().splitlines()
    path.write_bytes(second + b"\r\n\n" + first[:40])
    assert snapshots(mill) == [1, 2]
    assert "1 line of" in caplog.text
    good_nights(mill, 3)
    mill.gc(gc__keep=1)
    assert snapshots(mill) == [1, 2, 3]


def test_two_writers_keep_each_others_lines(mill):
    good_nights(mill, 1)
    output = Output(str(mill.out))
    first, second = (History(output.storage, output.head()) for _ in range(2))
    for number, history in ((2, first), (3, second)):
        history.save(msgspec.structs.replace(history.runs[0], snapshot=number))
    assert [run["snapshot"] for run in stored(mill)] == [1, 2, 3]


@pytest.mark.parametrize("name", ["first", "text", "masked"])
def test_an_output_of_an_earlier_release_has_the_history_of_its_snapshots(released, name):
    mill = released(name)
    before = contents(mill.out)
    result = mill.history()
    assert contents(mill.out) == before
    assert [run.snapshot for run in result.runs] == result.kept
    assert result.runs[-1].tokens == sum(row["length"] for row in mill.rows())
    assert result.runs[-1].delivery is None
    mill.gc(gc__keep=1)
    assert mill.history().runs == result.runs


def test_a_folder_that_is_no_output_is_refused_and_not_created(mill):
    with pytest.raises(ConfigError, match="is not an output"):
        mill.history()
    assert not mill.out.exists()


@pytest.mark.slow
def test_history_stop_and_rollback_in_a_bucket(mill, bucket, s3):
    mill.keys["output__dir"] = f"{bucket}/out"
    good_nights(mill, 1, 2)
    mill.write("bad.jsonl", garbled(3))
    assert b"bad.jsonl" in s3.cat(stopped(mill).report)
    assert mill.rollback(snapshot=1).documents == 30
    assert mill.verify().ok
    mill.gc(gc__keep=1)
    assert [json.loads(line)["snapshot"] for line in s3.cat(f"{bucket}/out/history.jsonl").splitlines()] == [
        1,
        2,
        None,
        3,
    ]
    assert not s3.exists(f"{bucket}/out/stopped.html")
