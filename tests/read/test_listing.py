"""Which files are data, what they are called, and how they are divided into units."""

import http.server
import logging
from functools import partial

import datasets
import pyarrow as pa
import pytest

from pipeline.errors import CorpusError, StorageError
from pipeline.execution.phase import cut_shares
from pipeline.read.shard import Shard
from pipeline.read.units import divide
from tests.support import formats, servers
from tests.support.mill import configure, contents, jsonl


def sources(mill):
    return list(dict.fromkeys(row["source"] for row in mill.rows()))


def test_what_is_not_data_is_passed_over_and_named(mill, caplog):
    others = ["README.md", "_SUCCESS", ".hidden.jsonl", "b.jsonl.tmp", "dataset_info.json", "notes.pdf", "LICENSE.txt"]
    for name in ["b.jsonl", "deep/er/a.jsonl", *others]:
        mill.write(name, ["text"])
    (mill.corpus / "link.jsonl").symlink_to("b.jsonl")
    (mill.corpus / "deep/loop").symlink_to("..")
    mill.out = mill.keys["output__dir"] = mill.corpus / "tokens"
    caplog.set_level(logging.INFO, "tokenmill")
    mill.run()
    assert sources(mill) == ["b.jsonl", "deep/er/a.jsonl"]
    assert mill.run().status == "unchanged"
    for name in [*others[:4], "notes.pdf", "link.jsonl", "tokenmill output (tokens)"]:
        assert name in caplog.text
    assert mill.json("manifest")["passed_over"]["metadata"] == 4


@pytest.mark.parametrize(
    ("paths", "keys", "expected"),
    [
        (["en/a.jsonl"], {}, ["a.jsonl"]),
        (["*/a.jsonl"], {}, ["de [1]/a.jsonl", "en/a.jsonl"]),
        (["**/b.*"], {}, ["en/b.jsonl"]),
        (["de [1]/*"], {}, ["a.jsonl"]),
        (["en", "de [1]", "en/a.jsonl"], {}, ["de [1]/a.jsonl", "en/a.jsonl", "en/b.jsonl"]),
        (["."], {"corpus__exclude": ["de [1]", "b.*"]}, ["en/a.jsonl"]),
        (["."], {"corpus__include": ["b.*"]}, ["en/b.jsonl"]),
    ],
)
def test_files_folders_globs_and_lists(mill, paths, keys, expected):
    for name in ("en/a.jsonl", "en/b.jsonl", "de [1]/a.jsonl"):
        mill.write(name, [name])
    mill.run(corpus__path=[f"{mill.corpus}/{path}" for path in paths], **keys)
    assert [row["source"] for row in mill.rows()] == expected


def test_a_broken_link_is_an_error_not_a_loss(mill):
    mill.write("a.jsonl", ["text"])
    (mill.corpus / "b.jsonl").symlink_to("nowhere")
    with pytest.raises(CorpusError, match="Cannot read b.jsonl"):
        mill.run()


def test_a_saved_dataset_is_read_without_its_cache_files(mill):
    splits = {name: datasets.Dataset.from_dict({"text": [f"{name} 1", f"{name} 2"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(mill.corpus, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(mill.corpus).map(lambda row: {"text": "cached"})
    assert list(mill.corpus.glob("train/cache-*"))
    mill.run(corpus__split="train")
    assert mill.texts() == ["train 1", "train 2"]


CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: "en/train-*"}, {split: test, path: "en/test-*"}]
- config_name: de
  data_files: [{split: train, path: "de/*"}]
---
"""


def test_a_dataset_repository_resolves_to_the_files_of_one_config_and_split(mill, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", mill.folder / "cache")
    mill.write("README.md", CARD)
    for name in ("en/train-0.jsonl", "en/train-1.jsonl", "en/test-0.jsonl", "de/train-0.jsonl"):
        mill.write(name, [name])
    mill.keys |= {"corpus__path": None, "corpus__dataset": mill.corpus, "corpus__config": "en"}
    mill.run()
    assert mill.texts() == sources(mill) == ["en/train-0.jsonl", "en/train-1.jsonl"]
    with pytest.raises(CorpusError, match="one of: train, test"):
        mill.run(corpus__split="dev")


def test_a_web_url_is_read_and_its_secrets_are_not_stored(mill, monkeypatch):
    mill.write("a.jsonl.gz", formats.COMPRESSORS[".gz"](jsonl(["from the web"])))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=mill.corpus)
    with servers.serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        base = f"http://user:hunter2@127.0.0.1:{server.server_port}"
        done = mill.cli(corpus__path=f"{base}/a.jsonl.gz?X-Amz-Signature=abc123")
        assert done.returncode == 0, done.stderr
        assert (mill.texts(), sources(mill)) == (["from the web"], ["a.jsonl.gz"])
        assert mill.run(corpus__path=f"{base}/a.jsonl.gz?X-Amz-Signature=renewed").status == "unchanged"
        with pytest.raises(CorpusError, match="Several files"):
            mill.run(corpus__path=[f"{base}/a.jsonl.gz?shard={number}" for number in range(2)])
        with pytest.raises((CorpusError, StorageError)) as caught:
            mill.run(corpus__path=f"{base}/absent.jsonl?X-Amz-Signature=abc123")
    everything = b"".join(contents(mill.out).values()) + f"{done.stdout}{done.stderr}{caught.value}".encode()
    assert b"hunter2" not in everything
    assert b"abc123" not in everything


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_large_file_is_split_with_the_same_rows(mill, name):
    records = [{"text": f"document {number} " * (number % 7) if number % 50 else None} for number in range(500)]
    table = formats.parquet(pa.Table.from_pylist(records), row_group_size=40, compression="none")
    mill.write(name, formats.lines(records).replace(b"}\n", b"}\n\n", 30) if name == "a.jsonl" else table)
    mill.keys["corpus__max_bad_fraction"] = 0.1
    whole = mill.from_scratch()
    assert mill.run(corpus__split_mb=0.004).made >= 4
    assert mill.result() == whole
    assert mill.rejects()[-1]["line"] == (481 if name == "a.jsonl" else 451)


def test_a_file_that_cannot_be_split_still_gives_parts_of_a_bounded_size(mill):
    mill.write("a.jsonl.gz", formats.COMPRESSORS[".gz"](jsonl(["x" * 100_000] * 50)))
    assert mill.run(output__part_mb=2).made == 1
    sizes = [part["bytes"] for part in mill.json("manifest")["parts"]]
    assert len(sizes) > 2
    assert max(sizes) < 4.5e6


def shards(count, size):
    return [Shard(f"{number:06}.txt", "", size(number), "", "text", None) for number in range(count)]


def test_100_000_small_files_give_a_few_units_and_adding_one_redoes_only_its_group():
    corpus, before = configure().corpus, shards(100_001, lambda number: 2000)
    units = set(divide(before, corpus))
    assert 10 < len(units) < 200
    assert len(units - set(divide(before[:500] + before[501:], corpus))) == 1


def test_shares_are_balanced_by_bytes():
    units = divide(shards(400, lambda number: 10**7 * (1 + number // 100)), configure().corpus)
    shares = cut_shares(units, 7)
    sizes = [sum(unit.size for unit in part) for part in shares]
    assert [unit for part in shares for unit in part] == units
    assert max(sizes) < 1.06 * min(sizes)


def test_a_delta_table_is_refused_unless_its_log_is_excluded(mill):
    mill.write("part-0.parquet", formats.WRITERS["a.parquet"]([{"text": "perhaps deleted"}]))
    mill.write("_delta_log/0.json", '{"remove": {"path": "part-0.parquet"}}')
    with pytest.raises(CorpusError, match="(?s)Delta table.*corpus.exclude=_delta_log"):
        mill.run()
    assert mill.run(corpus__exclude=["_delta_log"]).documents == 1


def test_an_exclusion_may_be_typed_from_the_working_directory(mill, monkeypatch):
    for name in ("a.c", "readme.c", "README.md"):
        mill.write(name, name)
    monkeypatch.chdir(mill.folder)
    mill.run(corpus__format="text", corpus__exclude=["corpus/a.c"])
    assert mill.texts() == ["readme.c"]
