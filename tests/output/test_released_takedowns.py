"""What earlier releases blocked or purged stays out, although they kept no ledger. The first release had neither."""

import json

import pytest

from pipeline.encode.conversation import ChatEncoder
from pipeline.errors import DamagedError
from pipeline.read import masking
from tests.output import test_released
from tests.support import formats
from tests.support.mill import contents
from tests.support.takedowns import block, ids_of

WITH_TAKEDOWNS = ["text", "masked", "purged chat"]
released = test_released.released


@pytest.fixture(autouse=True)
def revisions_as_released(monkeypatch):
    """A correction to masking or to chat makes their units again, which would hide the work that takedowns cause."""
    monkeypatch.setattr(ChatEncoder, "revision", 2)
    monkeypatch.setattr(masking, "REVISION", 1)


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", WITH_TAKEDOWNS)
def test_a_run_without_the_list_does_no_work_and_a_rebuild_brings_nothing_back(released, name):
    mill = released(name)
    del mill.keys["corpus__blocklist"]
    names = [(row["source"], row["row"]) for row in mill.rows()]
    before = contents(mill.out)
    assert mill.plan().units_to_do == 0
    assert contents(mill.out) == before
    result = mill.run()
    assert (result.status, result.made) == ("unchanged", 0)
    assert mill.json("tokenmill")["format_version"] == 3
    assert not (mill.out / ".tokenmill/blocked").exists()
    assert mill.run(output__rebuild=True, output__dtype="uint32").reused == 0
    assert [(row["source"], row["row"]) for row in mill.rows()] == names


def test_a_blocklist_without_a_purge_is_remembered_even_if_the_manifest_is_damaged(released):
    mill = released("masked")
    (mill.out / "purged.json").unlink()
    ids = ids_of(mill)
    max(mill.out.glob("snapshots/*/manifest.json")).write_text("{")
    mill.run(corpus__blocklist=None, output__rebuild=True)
    assert ids_of(mill) == ids


def test_copies_of_what_format_2_purged_are_dropped_and_those_of_what_it_blocked_are_not(released):
    mill = released("masked")
    by_id = {record["id"]: record for record in read_records(mill.corpus / "a.jsonl")}
    without_id = read_records(mill.corpus / "b.jsonl")[5]
    copies = [record | {"id": f"copy {n}"} for n, record in enumerate([by_id["a-2"], without_id, by_id["a-3"]])]
    mill.write("z.jsonl", formats.lines(copies))
    assert mill.run(corpus__blocklist=None).made == 1
    assert [row["id"] for row in mill.rows() if row["source"] == "z.jsonl"] == ["copy 2"]


def test_a_row_that_format_2_purged_does_not_come_back_by_moving(released):
    mill = released("masked")
    mill.write("b.jsonl", formats.lines([{"text": "a new first row"}, *read_records(mill.corpus / "b.jsonl")]))
    mill.run(corpus__blocklist=None, purge__keep_copies=True)
    assert [reject["line"] for reject in mill.rejects() if reject["source"] == "b.jsonl"] == [6, 7]


@pytest.mark.parametrize("name", ["text", "masked"])
def test_a_further_purge_keeps_what_the_earlier_one_found(released, name):
    mill = released(name)
    ids = ids_of(mill)
    block(mill, ids[0])
    result = mill.purge(purge__drop_pinned=True)
    assert ids_of(mill) == ids[1:]
    assert result.held[0] == 1
    assert 1 not in result.dropped


def test_damaged_checksums_of_format_2_stop_a_run(released):
    mill = released("masked")
    next(mill.out.glob(".tokenmill/blocked/by-place/*")).write_text("{")
    with pytest.raises(DamagedError, match="by-place"):
        mill.run()
