"""Corpora on a web server, on the Hub and in a bucket, each as that service really behaves."""

import gzip
import json
import os
import time

import datasets
import pyarrow as pa
import pytest

from pipeline import remote
from pipeline.build import worker
from pipeline.errors import ConfigError, CorpusError, SourceChangedError, StorageError
from tests.support import formats, servers
from tests.support.hub import Site
from tests.support.mill import jsonl

pytestmark = pytest.mark.long


@pytest.fixture
def site(mill):
    with servers.serving(Site()) as site:
        mill.environment |= {"HF_ENDPOINT": site.url, "HF_HOME": str(mill.folder / "hf"), "HF_HUB_DISABLE_XET": "1"}
        mill.environment |= {"HF_HUB_CACHE": str(mill.folder / "hf/hub")}
        mill.keys["workers"] = 1
        yield site


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_hub_file_that_changes_in_mid_run_is_read_at_one_commit(mill, site):
    def version(word):
        return {
            "data/a.jsonl": formats.lines([{"text": word, "padding": "x" * 100_000}] * 100),
            "data/b.jsonl": jsonl(["b"]),
        }

    site.commit(version("old"))
    site.before = lambda path: site.commit(version("new")) if len(site.downloads()) == 2 else None
    succeeds(mill.cli(corpus__path="hf://datasets/o/d/data"))
    assert len(site.commits) == 2
    assert mill.texts() == ["old"] * 100 + ["b"]
    result = json.loads(succeeds(mill.cli(corpus__path="hf://datasets/o/d/data", format="json")))
    assert (result["made"], result["reused"], mill.texts()[0], mill.rows()[0]["source"]) == (1, 1, "new", "a.jsonl")


def test_a_datasets_api_calls_do_not_grow_with_its_files(mill, site):
    site.commit({f"data/train-{number:03}.jsonl": jsonl([str(number)]) for number in range(100)})
    succeeds(mill.cli(corpus__path=None, corpus__dataset="o/d"))
    assert mill.texts() == list(map(str, range(100)))
    assert sum("/api/" in line for line in site.requests) < 30


def test_an_unchanged_bucket_is_not_downloaded_again_and_a_changed_one_is_noticed(mill, site):
    site.commit({"data/a.jsonl": jsonl(["old"])})
    site.before = lambda path: site.commit({"data/a.jsonl": jsonl(["new"])}) if site.downloads() else None
    succeeds(mill.cli(corpus__path="hf://buckets/o/b/data"))
    assert mill.texts() == ["new"]
    site.requests.clear()
    assert "Nothing changed" in succeeds(mill.cli(corpus__path="hf://buckets/o/b/data"))
    assert not site.downloads()


@pytest.mark.parametrize(
    ("name", "content", "option", "keys"),
    [
        ("a.txt", b"one\ntwo\n\nthree", "", {"corpus__text_unit": "line"}),
        ("a.txt", b"one\ntwo\n\nthree", "sample_by: paragraph", {"corpus__separator": ""}),
        ("a.csv", b"id~text\n1~one\n2~two\n", "sep: '~'", {"corpus__delimiter": "~"}),
        ("a.parquet", formats.parquet(pa.table({"text": ["a", "b"]})), "filters: [[text, '==', a]]", None),
    ],
)
def test_a_cards_option_is_named_and_then_gives_the_texts_of_load_dataset(mill, name, content, option, keys):
    mill.write(name, content)
    mill.write("README.md", f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n  {option}\n---\n")
    mill.keys |= {"corpus__path": None, "corpus__dataset": mill.corpus}
    named = next(iter(keys or {"no such option": 0})).replace("__", ".")
    with pytest.raises(CorpusError, match=f"(?s){option.partition(':')[0]}.*{named}"):
        mill.run()
    if keys:
        mill.run(**keys)
        loaded = datasets.load_dataset(str(mill.corpus), split="train", cache_dir=mill.folder / "cache")
        assert mill.texts() == list(filter(None, loaded["text"]))


@pytest.mark.parametrize("status", [503, 429])
def test_a_busy_server_is_asked_again(mill, site, status):
    site.commit({"a.jsonl": jsonl(["text"])})
    end = time.monotonic() + 1
    site.before = lambda path: status if time.monotonic() < end else None
    assert mill.run(corpus__path=f"{site.url}/a.jsonl").documents == 1


@pytest.mark.parametrize(
    ("status", "error", "attempts"),
    [(404, CorpusError, 1), (410, CorpusError, 1), (403, StorageError, 1), (500, StorageError, 3)],
)
def test_only_a_file_that_is_gone_is_called_missing(mill, site, monkeypatch, status, error, attempts):
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0))
    site.before = lambda path: status
    with pytest.raises(error):
        mill.run(corpus__path=f"{site.url}/a.jsonl")
    assert site.requests.count("GET /a.jsonl") == attempts


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl"])
def test_a_file_served_with_content_encoding_is_unpacked_once(mill, site, name):
    site.commit({name: gzip.compress(jsonl(["text"]))})
    site.headers["Content-Encoding"] = "gzip"
    mill.run(corpus__path=f"{site.url}/{name}")
    assert mill.texts() == ["text"]


def test_a_key_is_text(mill, bucket, s3):
    names = ["a.jsonl", "b::c.jsonl", "b?v=1.jsonl", "d%20#e*.jsonl", "day-1/lang=en/f.jsonl", "me@x:y.jsonl"]
    for name in names:
        s3.pipe_file(f"{bucket}/c/{name}", jsonl([name]))
    mill.run(corpus__path=f"{bucket}/c", workers=1)
    assert mill.texts() == [row["source"] for row in mill.rows()] == names
    plan = mill.plan(corpus__path=f"{bucket}/c/day-?/lang=en/*.jsonl")
    assert (plan.changes.unchanged, plan.changes.removed) == (1, 5)
    with pytest.raises(ConfigError, match="carries credentials") as caught:
        mill.run(corpus__path=f"{bucket}/c/a.jsonl?X-Amz-Signature=hunter2")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ConfigError, match="::"):
        mill.run(output__dir=mill.folder / "o::x")


def test_an_arrow_stream_cut_after_data_that_looks_like_its_end_is_refused(mill):
    whole = formats.arrow(pa.table({"text": list("ab"), "id": [1, 4294967295]}))
    assert whole[-16:-8] == whole[-8:]
    mill.write("a.arrow", whole[:-8])
    with pytest.raises(CorpusError, match="no end marker"):
        mill.run()


def test_an_arrow_file_that_is_cut_in_mid_read_kills_no_worker(mill, monkeypatch, caplog):
    path, read_unit = mill.write("a.arrow", formats.arrow(pa.table({"text": ["x" * 10_000] * 100}))), worker.read_unit

    def cutting(*arguments):
        for number, block in enumerate(read_unit(*arguments)):
            if number == 2:
                os.truncate(path, path.stat().st_size // 2)
            yield block

    monkeypatch.setattr(worker, "read_unit", cutting)
    with pytest.raises(SourceChangedError):
        mill.run()
    assert "SIGBUS" not in caplog.text


def test_a_worker_that_sees_other_inode_numbers_keeps_its_parts(mill, monkeypatch):
    from pipeline.read import shard

    real = shard.local_stamp
    monkeypatch.setattr(shard, "local_stamp", lambda stat: real(stat).replace(f":{stat.st_ino}:", ":1:"))
    mill.write("a.jsonl", ["text"])
    assert (mill.run(task__index=0, task__count=1).made, mill.run().made) == (1, 0)
