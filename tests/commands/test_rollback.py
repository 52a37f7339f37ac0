"""`rollback` publishes an earlier snapshot's rows again, and never undoes a takedown."""

import itertools
import json
import shutil

import datasets
import pytest

import pipeline
from pipeline.errors import BusyError, ConfigError, DamagedError, RefusedError
from pipeline.output.output import Output
from tests.output import test_released
from tests.support import formats
from tests.support.crashes import crash_at
from tests.support.mill import cli, contents, read_table
from tests.support.nights import good_nights, pages
from tests.support.takedowns import SECRET, block, ids_of, records

pytestmark = pytest.mark.long

released = test_released.released


def rows_of(mill, number):
    return read_table(mill.out / f"snapshots/{number:06}").to_pylist()


def refused(mill, number, match, **keys):
    before = contents(mill.out)
    with pytest.raises(RefusedError, match=match):
        mill.rollback(snapshot=number, **keys)
    assert contents(mill.out) == before


def test_it_publishes_the_old_rows_from_the_output_alone_and_names_what_would_come_back(mill):
    good_nights(mill, 1, 2, 3)
    rows, stats = mill.result()
    mill.write("night-1.jsonl", pages(11))
    (mill.corpus / "night-2.jsonl").unlink()
    good_nights(mill, 4)
    later = mill.rows()
    parts = contents(mill.out / "parts")

    done = cli("rollback", f"output.dir={mill.out}", "snapshot=3")
    assert done.stdout.splitlines()[1:] == [
        "The next refresh would add again: night-4.jsonl",
        "The next refresh would replace again: night-1.jsonl",
        "The next refresh would drop again: night-2.jsonl",
        "To prevent that, restore the earlier files, and leave bad new files out with corpus.exclude, before the next "
        "run or purge.",
    ]
    assert mill.result() == (rows, stats)
    assert datasets.load_from_disk(mill.out).to_list() == rows
    assert contents(mill.out / "parts") == parts
    assert [mill.json("manifest")[field] for field in ("snapshot", "previous", "restores")] == [5, 4, 3]
    assert (mill.out / "stats.json").stat().st_size % 1024 == 5
    last = mill.history().runs[-1]
    assert (last.status, last.snapshot, last.restores, last.documents) == ("published", 5, 3, 90)

    plan = mill.plan()
    assert (plan.added, plan.changed, plan.removed) == (["night-4.jsonl"], ["night-1.jsonl"], ["night-2.jsonl"])
    mill.gc(gc__keep=1)
    assert mill.verify().ok
    assert mill.rows() == rows
    mill.run()
    assert mill.rows() == later


def test_with_the_file_excluded_the_next_refresh_changes_nothing(mill):
    good_nights(mill, 1, 2)
    result = mill.rollback(snapshot=1)
    refresh = mill.run(corpus__exclude=result.next_refresh.added)
    assert (refresh.status, refresh.snapshot, refresh.made) == ("unchanged", 3, 0)


def test_it_can_be_repeated_continued_and_undone(mill):
    good_nights(mill, 1, 2, 3)
    assert mill.rollback(snapshot=3).status == "unchanged"
    assert mill.rollback(snapshot=2).snapshot == 4
    again = mill.rollback(snapshot=2)
    assert (again.status, again.snapshot, again.next_refresh.added) == ("unchanged", 4, ["night-3.jsonl"])
    assert mill.rollback(snapshot=1).next_refresh.added == ["night-2.jsonl", "night-3.jsonl"]
    assert mill.rollback(snapshot=3).next_refresh.added == []
    assert mill.rows() == rows_of(mill, 3)


def test_it_needs_a_snapshot_that_is_kept_and_the_lock(mill):
    good_nights(mill, 1, 2, 3)
    mill.gc(gc__keep=2)
    for number in (None, 1, 9):
        with pytest.raises(ConfigError, match="has: 3, 2"):
            mill.rollback(snapshot=number)
    with Output(str(mill.out)).storage.exclusive(), pytest.raises(BusyError):
        mill.rollback(snapshot=2)


@pytest.mark.parametrize(
    "pattern", ["parts/*.arrow", "snapshots/000001/tokens.parquet", "snapshots/000001/rejects.jsonl"]
)
def test_a_damaged_snapshot_is_not_published(mill, pattern):
    good_nights(mill, 1)
    (path,) = mill.out.glob(pattern)
    mill.write("night-1.jsonl", pages(2))
    mill.run()
    path.write_bytes(b"cut")
    with pytest.raises(DamagedError, match="Snapshot 1 of"):
        mill.rollback(snapshot=1)
    assert mill.json("state")["snapshots"] == [1, 2]


def test_it_leaves_a_snapshot_whose_manifest_is_damaged(mill):
    good_nights(mill, 1, 2)
    (mill.out / "snapshots/000002/manifest.json").write_text("{")
    assert mill.rollback(snapshot=1).next_refresh is None
    assert mill.rows() == rows_of(mill, 1)
    assert mill.verify().ok


def test_it_undoes_a_rebuild_with_another_recipe(mill):
    good_nights(mill, 1)
    mill.run(output__rebuild=True, output__dtype="uint32")
    assert mill.rollback(snapshot=1).recipe_differs
    assert mill.run().status == "unchanged"


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_the_old_rows_or_the_new(mill, tmp_path):
    good_nights(mill, 1, 2)
    wanted, before = rows_of(mill, 1), mill.rows()
    shutil.copytree(mill.out, tmp_path / "before")
    for step in itertools.count():
        has_crashed = crash_at(step, lambda: mill.rollback(snapshot=1), steps=("replace",))
        assert mill.rows() in (before, wanted)
        assert mill.rollback(snapshot=1).snapshot == 3
        assert mill.rows() == wanted
        assert mill.verify().ok
        assert len((mill.out / "history.jsonl").read_text().splitlines()) == 3
        if not has_crashed:
            break
        shutil.rmtree(mill.out)
        shutil.copytree(tmp_path / "before", mill.out)
    assert step > 10


@pytest.fixture
def with_secret(mill):
    """Snapshot 1 lacks the secret document, and snapshot 2 has it."""
    mill.write("a.jsonl", formats.lines(records("a")))
    mill.run()
    mill.write("b.jsonl", formats.lines([SECRET, *records("b")]))
    mill.run()
    return mill


def test_a_blocked_document_does_not_come_back_and_stays_blocked(with_secret):
    mill = with_secret
    block(mill, SECRET["id"])
    mill.run()
    del mill.keys["corpus__blocklist"]
    refused(mill, 2, "snapshot 2 holds 1 document")
    assert mill.rollback(snapshot=1).snapshot == 4
    refused(mill, 2, "snapshot 2 holds 1 document")
    mill.run()
    assert ids_of(mill) == ["a0", "a1", "a2", "b0", "b1", "b2"]


def test_a_blocklist_that_no_run_has_seen_is_obeyed(with_secret):
    mill = with_secret
    mill.rollback(snapshot=1)
    block(mill, SECRET["id"])
    refused(mill, 2, "holds 1 document")


def test_a_purged_document_does_not_come_back_even_if_the_purge_was_killed(with_secret, monkeypatch):
    mill = with_secret
    mill.write("b.jsonl", formats.lines([SECRET | {"id": "renamed"}, *records("b")]))
    mill.run()
    block(mill, "renamed")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "delete", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        mill.purge()
    refused(mill, 2, "holds 1 document", corpus__blocklist=None)
    mill.purge()
    with pytest.raises(ConfigError, match="no snapshot 2"):
        mill.rollback(snapshot=2)
    assert mill.rollback(snapshot=1).documents == 3


def test_a_document_that_is_blocked_by_its_row_does_not_come_back_from_another_row(mill):
    mill.write("a.jsonl", [SECRET["text"]])
    mill.run()
    mill.write("a.jsonl", ["first", SECRET["text"]])
    block(mill, "a.jsonl:1")
    mill.run()
    refused(mill, 1, "holds 1 document")


def test_a_copy_of_a_purged_document_does_not_come_back_from_another_recipe(mill):
    # Snapshot 1 has the blocklist but not the listed document, so the ledger never gets its tokens for that recipe.
    block(mill, SECRET["id"])
    mill.write("a.jsonl", formats.lines([SECRET | {"id": "mirror"}, *records("a")]))
    mill.run()
    mill.write("b.jsonl", formats.lines([SECRET, *records("b")]))
    mill.run(output__rebuild=True, output__dtype="uint32")
    mill.purge(output__dtype="uint32")
    refused(mill, 1, "cannot be checked for copies")
    assert "mirror" not in ids_of(mill)


def test_a_snapshot_with_other_ids_is_not_trusted(mill):
    mill.write("a.jsonl", formats.lines([SECRET | {"url": "u"}, {"id": "a", "url": "v", "text": "text"}]))
    mill.run(corpus__id_field="url")
    block(mill, SECRET["id"])
    mill.run(output__rebuild=True)
    refused(mill, 1, "ids from the field 'url'")


@pytest.mark.parametrize("name", ["first", "trained", "text", "masked"])
def test_a_snapshot_of_an_earlier_release_can_be_restored(released, name):
    mill = released(name)
    number, rows = mill.json("manifest")["snapshot"], mill.rows()
    mill.write("late.jsonl", pages(1))
    mill.run()
    refreshed = mill.rows()
    assert mill.rollback(snapshot=number, corpus__blocklist=None).next_refresh.added == ["late.jsonl"]
    assert pipeline.load(mill.out).to_list() == rows
    assert not (mill.out / "profiles.parquet").exists()
    assert mill.verify().ok
    mill.run()
    assert mill.rows() == refreshed


def test_what_an_earlier_release_blocked_does_not_come_back(released):
    mill = released("masked")
    del mill.keys["corpus__blocklist"]
    assert "a-3" in [row["id"] for row in rows_of(mill, 2)]
    with pytest.raises(RefusedError, match="holds 1 document"):
        mill.rollback(snapshot=2)


def test_compare_takes_two_snapshots_of_one_output(mill):
    good_nights(mill, 1, 2)
    by_key = cli("compare", mill.out, "compare.snapshots=[1,2]", "format=json")
    outputs = json.loads(by_key.stdout)["outputs"]
    assert [(output["snapshot"], output["documents"]) for output in outputs] == [(1, 30), (2, 60)]
    by_folder = cli("compare", mill.out / "snapshots/000001", mill.out)
    assert "snapshot 1" in by_folder.stdout
    assert "snapshot 2" in by_folder.stdout
    assert by_folder.stderr == ""
    with pytest.raises(ConfigError, match="no snapshot 7"):
        mill.compare(compare__snapshots=[1, 7])


def test_snapshots_with_different_text_are_not_ranked_but_show_what_has_changed(mill):
    good_nights(mill, 1, 2)
    (mill.corpus / "night-2.jsonl").unlink()
    mill.write("night-3.jsonl", pages(3, count=10))
    mill.run()
    gone = sum(row["length"] for row in rows_of(mill, 2) if row["source"] == "night-2.jsonl")
    added = sum(row["length"] for row in mill.rows() if row["source"] == "night-3.jsonl")
    report = mill.folder / "compared.html"
    printed = cli(
        "compare", mill.out, "compare.snapshots=[2,3]", "compare.by=source", f"compare.report={report}"
    ).stdout
    total, *files = (line.split() for line in printed.split("\n\n")[0].splitlines()[2:])
    assert total[-1] == f"{added - gone:+,}"
    assert files == [
        ["night-2.jsonl", f"{gone:,}", "0", f"-{gone:,}"],
        ["night-3.jsonl", "0", f"{added:,}", f"+{added:,}"],
    ]
    assert f"<td>-{gone:,}</td>" in report.read_text()
    assert "best" not in printed
