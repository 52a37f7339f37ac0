"""Corpus and output on a real S3 server, behind a relay that can fail."""

import json
import time

import pyarrow as pa
import pytest

import pipeline
from pipeline import remote
from pipeline.errors import BusyError, ConfigError, StorageError
from pipeline.storage import lease
from pipeline.storage import s3 as s3_storage
from pipeline.storage.places import open_storage
from tests.support import formats, servers, texts
from tests.support.mill import jsonl, timeless, until


@pytest.fixture
def cloud(mill, s3, bucket):
    """A mill whose corpus and output are in the bucket, and the result of the same run on disk."""
    records = [{"text": text} for text in texts.real()]
    mill.write("a.jsonl.gz", formats.COMPRESSORS[".gz"](formats.lines(records)))
    mill.write("deep/b [1].parquet", formats.parquet(pa.Table.from_pylist(records), row_group_size=5))
    mill.write("README.md", "not data")
    for number in range(4):
        mill.write(f"c{number}.jsonl", formats.lines(records))
    expected = mill.from_scratch()
    for path in filter(lambda path: path.is_file(), mill.corpus.rglob("*")):
        s3.pipe_file(f"{bucket}/corpus/{path.relative_to(mill.corpus)}", path.read_bytes())
    mill.keys |= {"corpus__path": f"{bucket}/corpus", "output__dir": f"{bucket}/out"}
    return mill, expected


@pytest.fixture
def relay(s3_port, mill):
    """The processes that the mill starts reach the server through this."""
    with servers.serving(servers.Relay(s3_port)) as relay:
        mill.environment["AWS_ENDPOINT_URL"] = relay.url
        yield relay


def result(mill):
    return pipeline.load(mill.keys["output__dir"]).to_list(), timeless(mill.statistics())


@pytest.mark.slow
def test_s3_gives_the_rows_of_a_local_run_and_refreshes_by_etag(cloud, s3, bucket, relay):
    mill, expected = cloud
    first = mill.cli(corpus__split_mb=0.05)
    assert first.returncode == 0, first.stderr
    assert result(mill) == expected
    stored = b"".join(s3.cat(f"{bucket}/out", recursive=True, on_error="omit").values())
    assert b"test-secret-key" not in stored + first.stderr.encode()
    assert b"test-key-id" not in stored

    s3.pipe_file(f"{bucket}/corpus/c0.jsonl", (mill.corpus / "c0.jsonl").read_bytes())
    relay.requests.clear()
    assert "Nothing changed" in mill.cli(corpus__split_mb=0.05).stdout
    assert relay.requests
    assert not [line for line in relay.requests if "/corpus/" in line or "/parts/" in line]

    s3.pipe_file(f"{bucket}/corpus/c0.jsonl", jsonl(["changed"]))
    assert mill.plan(corpus__path=f"{bucket}/corpus/**/*.*").changed == ["c0.jsonl"]


@pytest.mark.slow
def test_a_server_that_drops_out_in_mid_run_changes_nothing(cloud, relay):
    mill, expected = cloud
    process = mill.start()
    until(lambda: any(line.startswith("PUT") and "/parts/" in line for line in relay.requests))
    end = time.monotonic() + 4
    relay.is_down = lambda: time.monotonic() < end
    _, log = process.communicate(timeout=120)
    assert (process.returncode, relay.cuts > 0) == (0, True), log
    assert result(mill) == expected
    assert mill.verify().ok


@pytest.mark.slow
def test_a_killed_run_needs_no_clean_up(cloud, relay):
    mill, expected = cloud
    process = mill.start()
    until(lambda: sum(line.startswith("DELETE") for line in relay.requests) >= 2)  # follows each receipt
    process.kill()
    process.communicate()
    assert mill.run().reused >= 2
    assert result(mill) == expected


def test_retries_are_bounded(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0))
    attempts = []

    def request():
        attempts.append(1)
        raise ConnectionError("no route to https://me:hunter2@store/x?Signature=abc")

    with pytest.raises(StorageError, match="Cannot reach s3://bucket/x: no route to https://store/x\n"):
        remote.retry("s3://bucket/x", request)
    assert len(attempts) == 3


def test_the_lease_of_another_host_holds_until_it_lapses(bucket, s3):
    def held(age):
        record = {"holder": "x", "host": "elsewhere", "pid": 1, "renewed": time.time() - age}
        s3.pipe_file(f"{bucket}/{lease.PATH}", json.dumps(record).encode())
        with open_storage(bucket).exclusive():
            pass

    with pytest.raises(BusyError, match="on elsewhere"):
        held(5)
    held(lease.EXPIRE_SECONDS + 5)


def test_wrong_places_get_a_message(mill, bucket):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(pipeline.TokenmillError, match="does not exist, or matches nothing"):
        mill.run(corpus__path=f"{bucket}/absent")
    with pytest.raises(StorageError, match="bucket exists"):
        mill.run(output__dir=f"{bucket}-absent/out")
    with pytest.raises(ConfigError, match="carries credentials") as caught:
        mill.run(output__dir=bucket.replace("//", "//key:hunter2@"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_a_conflict_is_no_lost_race(mill, bucket, relay):
    body, refused = b"<Error><Code>ConditionalRequestConflict</Code><Message>again</Message></Error>", set()

    def conflict(head):
        key = head.split()[1]
        if head.startswith("put") and "\nif-" in head and key not in refused:
            refused.add(key)
            return b"HTTP/1.1 409 Conflict\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)

    relay.answer = conflict
    mill.write("a.jsonl", ["text"])
    done = mill.cli(output__dir=f"{bucket}/out")
    assert done.returncode == 0, done.stderr
    assert {key.rpartition("/")[2] for key in refused} == {"lease.json", "manifest.json", "state.json", "history.jsonl"}


@pytest.mark.slow
def test_gc_aborts_the_uploads_that_a_kill_left_and_no_others(mill, bucket, s3):
    mill.write("a.jsonl", ["text"])
    mill.run(output__dir=f"{bucket}/out", workers=1)
    name = bucket.removeprefix("s3://")
    for key in ("out/parts/half.arrow", "outside/theirs"):
        s3.call_s3("create_multipart_upload", Bucket=name, Key=key)
    mill.gc(output__dir=f"{bucket}/out")
    assert [upload["Key"] for upload in s3.list_multipart_uploads(name)] == ["outside/theirs"]


def test_a_stream_of_many_pieces_arrives_whole_or_not_at_all(bucket, s3):
    def blocks(fails):
        yield from (bytes([number]) * (1 << 20) for number in range(20))
        if fails:
            raise ValueError

    storage = open_storage(bucket)
    with pytest.raises(ValueError):
        storage.put_stream(blocks(True), "file", 20 << 20)

    assert storage.read("file") is None
    assert not s3.list_multipart_uploads(bucket.removeprefix("s3://"))
    storage.put_stream(blocks(False), "file", 20 << 20)

    assert storage.read("file") == b"".join(blocks(False))


def test_pieces_are_equal_and_few_enough_for_any_size(bucket, s3, monkeypatch):
    assert s3_storage._chunk_bytes(2 * 10**12) * 10_000 >= 2 * 10**12
    assert list(map(len, s3_storage._equal_chunks([b"a" * 7, b"b" * 2, b"c" * 9], 4))) == [4, 4, 4, 4, 2]
    monkeypatch.setattr(s3_storage, "_MAX_SINGLE_COPY_BYTES", 100)
    data = bytes(range(251)) * 80_000
    s3.pipe_file(f"{bucket}/a", data)
    open_storage(bucket).copy("a", "b")
    assert s3.cat_file(f"{bucket}/b") == data
    assert s3.info(f"{bucket}/b")["ETag"].endswith('-2"')
