"""One large compressed file is shared among workers, and a killed run goes on inside it."""

import os
from contextlib import suppress

import pytest

from pipeline.build import writer
from pipeline.errors import CorpusError, WorkerError
from pipeline.read import streams
from tests.support import formats
from tests.support.crashes import crash_at
from tests.support.mill import jsonl

pytestmark = pytest.mark.long

LINES = b"".join(jsonl([f"document {number**3}"]) + b"\nbad\n" * (number % 97 == 0) for number in range(1500))


@pytest.fixture
def large(mill, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1500)
    mill.keys |= {"corpus__split_mb": 0.004, "corpus__max_bad_fraction": 0.1}
    return mill


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.txt.gz"])
def test_segments_give_the_rows_of_the_whole_on_any_number_of_workers(large, name, caplog):
    caplog.set_level("INFO")
    large.write(name, formats.COMPRESSORS[name[name.rindex(".") :]](LINES))
    large.keys["corpus__text_unit"] = "line"
    result = large.run(workers=3)
    assert result.made > 5
    assert "1 task with 3 workers" in caplog.text
    assert large.result() == large.from_scratch(corpus__split_mb=0)
    assert [reject["line"] for reject in large.rejects()][:2] == ([3, 102] if "jsonl" in name else [])
    large.run(output__dir=large.folder / "alone", workers=1)
    assert {path.name for path in large.folder.glob("alone/parts/*")} == {
        path.name for path in large.out.glob("parts/*")
    }
    assert (large.run().status, large.verify().ok) == ("unchanged", True)


@pytest.mark.parametrize("lost", [0, 3, -1])
def test_only_a_missing_segment_is_made_again(large, lost):
    large.write("a.jsonl.gz", formats.COMPRESSORS[".gz"](LINES))
    total, expected = large.run().made, large.result()
    (large.out / large.json("manifest")["parts"][lost]["path"]).unlink()
    result = large.run()
    assert (result.made, result.reused, large.result()) == (1, total - 1, expected)


def test_a_killed_run_goes_on_inside_the_file(large):
    large.write("a.jsonl.gz", formats.COMPRESSORS[".gz"](LINES))
    expected = large.from_scratch()

    def run_until_three_receipts():
        real = writer.write
        writer.write = lambda *arguments: real(*arguments) if len(large.receipts()) < 3 else os._exit(1)
        with suppress(WorkerError):
            large.run(workers=1)

    crash_at(10**6, run_until_three_receipts)
    assert large.run().reused == 3
    assert large.result() == expected


def test_a_cut_file_publishes_nothing(large):
    large.write("a.jsonl.gz", formats.COMPRESSORS[".gz"](LINES)[:-6])
    for _ in range(2):
        with pytest.raises(CorpusError, match="truncated"):
            large.run()
    assert not (large.out / "state.json").exists()


def test_a_file_that_was_made_whole_is_reused_whole(large):
    large.write("a.jsonl.gz", formats.COMPRESSORS[".gz"](LINES))
    assert large.run(corpus__split_mb=0).made == 1
    assert large.run().status == "unchanged"
