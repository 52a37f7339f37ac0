"""What begins to matter at billions of tokens, with smaller constants."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.config import ExecutorConfig
from pipeline.execution import exchange, scan
from pipeline.execution.executors.local import Local
from pipeline.execution.phase import IN_PROCESS
from pipeline.execution.work import Range, Work
from pipeline.read import units
from pipeline.read.shard import Shard
from pipeline.selection import documents, removed
from pipeline.storage import s3
from pipeline.storage.disk import DiskStorage
from pipeline.storage.places import open_storage
from pipeline.storage.ranges import ByteRange, read_joined
from pipeline.write import order
from tests.support import formats, servers, texts
from tests.support.mill import configure, read_table

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("count", "size", "form"),
    [(25_000, 2 * 10**9, ("parquet", None)), (25_000, 10**9, ("jsonl", "gzip")), (100_000, 10**8, ("jsonl", "zstd"))],
)
def test_a_huge_corpus_has_few_enough_units_to_be_mapped(count, size, form):
    planned = units.divide([Shard(f"{n:06}", "", size, "", *form) for n in range(count)], configure().corpus)
    assert 5000 < len(planned) <= 30_000
    assert sum(len(unit.shards) for unit in planned) == count


def test_new_files_get_no_huge_units_where_the_known_ones_have_used_up_the_number(monkeypatch):
    monkeypatch.setattr(units, "MOST_UNITS", 300)
    shards = [Shard(f"{n:06}", "", 2 * 10**9, "", "parquet", None) for n in range(250)]
    known = {unit.shards[0].source: unit.scale for unit in units.divide(shards[:9], configure().corpus)}
    planned = units.divide(shards, configure().corpus, known)
    assert max(unit.size for unit in planned) == 2 * 10**9
    assert len(planned) < 600


def test_a_file_keeps_its_units_when_the_corpus_outgrows_them(mill, monkeypatch):
    monkeypatch.setattr(units, "MOST_UNITS", 12)
    mill.keys |= {"corpus__split_mb": 0.002, "output__part_mb": 0.02}
    lines = [f"line {number} " * 10 for number in range(200)]
    mill.write("a.jsonl", lines)
    first = mill.run().made
    mill.write("b.jsonl", lines * 3)
    result = mill.run()
    assert first > 5
    assert result.reused == first
    assert len(mill.json("manifest")["parts"]) <= 12
    assert mill.texts() == lines * 4
    assert mill.run().status == "unchanged"
    assert mill.verify().ok


@pytest.fixture
def many(mill, monkeypatch):
    monkeypatch.setattr(scan, "TASK_BYTES", 1)
    for number in range(6):
        mill.write(f"{number}.jsonl", formats.lines({"id": f"{number}-{n}", "text": f"t{number}{n}"} for n in range(3)))
    mill.run()
    return mill


def test_shares_of_verify_read_each_part_once_and_the_last_run_has_the_verdict(many, caplog):
    next(many.out.glob("parts/*.arrow")).write_bytes(b"")
    assert many.verify(task__index=0, task__count=2).is_share
    many.verify(task__index=1, task__count=2)
    caplog.set_level("INFO")
    assert len(many.verify().problems) == 1
    assert "verifying" not in caplog.text
    assert not DiskStorage(str(many.out)).files(scan.SCANS)


def test_a_new_blocklist_a_search_and_a_purge_go_through_workers_and_shares(many):
    assert [found.id for found in many.show(show__text="t4").documents] == ["4-0", "4-1", "4-2"]
    many.keys["corpus__blocklist"] = many.folder / "ids"
    (many.folder / "ids").write_text("3-1")
    assert sum(many.run(task__index=index, task__count=2).made for index in (0, 1, 0, 1)) == 1
    assert many.purge().matched == 1
    assert len(many.rows()) == 17


@pytest.mark.slow
def test_the_requests_of_a_refresh_and_of_gc_follow_what_changed(new_mill, bucket, s3_port):
    def requests(count):
        mill = new_mill()
        mill.keys["output__dir"] = f"{bucket}/{count}"
        for number in range(count):
            mill.write(f"{number:03}.jsonl", [str(number)])
        mill.run()
        mill.write("new.jsonl", ["new"])
        with servers.serving(servers.Relay(s3_port)) as relay:
            mill.environment["AWS_ENDPOINT_URL"] = relay.url
            assert mill.cli().returncode == mill.cli("gc", gc__keep=1).returncode == 0
        return len(relay.requests)

    assert requests(60) < requests(6) + 25


def test_near_deduplication_needs_under_200_bytes_of_scratch_for_a_short_document(mill, monkeypatch):
    words = texts.prose()
    mill.write("a.jsonl", [" ".join(random.Random(n).sample(words, 25)) for n in range(5000)])
    mill.run()
    peaks = []

    def delete(self, paths, real=DiskStorage.delete):
        peaks.append(sum(entry.size for entry in self.files(".tokenmill/work").values()))
        real(self, paths)

    monkeypatch.setattr(DiskStorage, "delete", delete)
    mill.select(select__dedup="near", select__dir=mill.folder / "s")
    assert 50 < max(peaks) / 5000 < 200


def test_a_huge_pack_has_a_bounded_number_of_files(mill, monkeypatch):
    mill.write("a.jsonl", texts.real(60))
    mill.run()
    mill.pack(pack__dir=mill.folder / "a", pack__length=64)
    monkeypatch.setattr(documents, "WINDOW", 1000)
    monkeypatch.setattr(order, "MOST_TASKS", 3)
    mill.pack(pack__dir=mill.folder / "b", pack__length=64)
    assert len(list(mill.folder.glob("b/train/*.arrow"))) == 3
    assert read_table(mill.folder / "a/train") == read_table(mill.folder / "b/train")


def test_a_long_list_of_removed_documents_has_several_files_with_the_same_rows(mill, monkeypatch):
    for number in range(8):
        mill.write(f"{number}.jsonl", [f"text {n}" for n in range(50)])
    mill.run()
    whole = mill.removed(select__dedup="exact")
    monkeypatch.setattr(documents, "WINDOW", 500)
    monkeypatch.setattr(removed, "ROWS_A_FILE", 100)
    mill.select(select__dedup="exact", select__dir=mill.folder / "cut")
    files = sorted(mill.folder.glob("cut/*.parquet"))
    assert [file.name for file in files] == [f"removed-0000{number}.parquet" for number in range(4)]
    assert pq.read_table(files).to_pylist() == whole
    assert len(whole) == 350


def test_neighbouring_ranges_come_in_one_request_and_in_the_order_asked_for():
    files = {"a": bytes(range(100)), "short": b"xyz"}
    requests = []

    def fetch(ranges):
        requests.extend(ranges)
        return [files.get(path, b"")[start:end] for path, start, end in ranges]

    wanted = [ByteRange(path, start, start + 2) for start in (0, 4, 2, 50, 0) for path in ("a", "short", "missing")]
    assert list(read_joined(wanted, fetch)) == [files.get(path, b"")[start:end] for path, start, end in wanted]
    assert [own for own in requests if own.path == "a"] == [("a", 0, 6), ("a", 50, 52)]
    assert len(requests) == 6


@pytest.mark.parametrize(("fan_out", "most_requests"), [(256, 12), (8, 8)])
def test_an_exchange_on_s3_is_read_in_bands_and_keeps_the_order(bucket, monkeypatch, fan_out, most_requests):
    monkeypatch.setattr(exchange, "FAN_OUT", fan_out)
    rows = pa.record_batch({"value": range(960), exchange.BUCKET: [number % 64 for number in range(960)]})
    tasks = [Range(str(start), 1, start) for start in (0, 320, 640)]
    work = Work(open_storage(f"{bucket}/work"), "work", fork=False, executor=Local(ExecutorConfig(), IN_PROCESS))
    empty = exchange.Exchange(work, rows.schema, 64)
    filled = empty.partition("partitioning", tasks, lambda task: [rows.slice(task.start, 320)])
    requests = []
    in_threads = s3._in_threads
    monkeypatch.setattr(s3, "_in_threads", lambda read, ranges: requests.extend(ranges) or in_threads(read, ranges))
    found = [pa.concat_batches(list(own))["value"].to_pylist() for own in filled.read_each(range(64))]
    assert found == [list(range(bucket, 960, 64)) for bucket in range(64)]
    assert 0 < len(requests) <= most_requests
