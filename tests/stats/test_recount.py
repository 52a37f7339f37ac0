"""Every exact figure equals a slow, obvious recount from the texts and the oracle's ids."""

import itertools
import json
import math
import re
from collections import Counter
from unittest import mock

import pyarrow.parquet as pq
import pytest

from pipeline.read import batch as batches
from tests.support import needs, oracle, texts, tiny
from tests.support.mill import timeless

pytestmark = pytest.mark.long

TEXTS = texts.real(12) + texts.awkward(200) + ["word " * 9000]
WHITE_SPACE = re.compile("[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]+")


def surface(name, token, is_added):
    if name == "tinyllama-v1.1":
        byte = re.fullmatch("<0x(..)>", token)
        return bytes.fromhex(byte[1]).decode(errors="replace") if byte else token.replace("▁", " ")
    if name == "bert" or is_added:
        return token
    return bytes(map(tiny.ALPHABET.index, token)).decode(errors="replace")


def kind(text):
    patterns = {"spaces": " +", "tabs": "\t+", "newlines": "\n+", "crlf": "(\r\n)+|\r+", "other_unicode": "[^ \t\r\n]+"}
    return next((name for name, pattern in patterns.items() if re.fullmatch(pattern, text)), "mixed")


@pytest.mark.parametrize("mode", ["text", "match"])
@pytest.mark.parametrize("name", ["pythia", "tinyllama-v1.1", "bert"])
def test_figures_equal_a_recount(mill, name, mode):
    folder = needs.tokenizer(name)
    files = {"code/a.jsonl": TEXTS[:6], "code/b.jsonl": TEXTS[6:12], "odd.jsonl": TEXTS[12:]}
    for source, content in files.items():
        mill.write(source, content)
    stats = mill.run(tokenizer__path=folder, encode__special_tokens=mode).stats
    answer = oracle.ask("encode", folder=folder, texts=TEXTS, as_text=mode == "text", template=False)
    added = {token["id"]: token for token in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]}
    special = {id: token["content"] for id, token in added.items() if token["special"]}
    surfaces = {id: surface(name, token, id in added) for token, id in answer["vocab"].items() if id not in special}
    blank = {id: text for id, text in surfaces.items() if WHITE_SPACE.fullmatch(text)}
    table = mill.rows()
    rows = [row["input_ids"] for row in table]
    counts, from_text = Counter(itertools.chain(*rows)), Counter(itertools.chain(*answer["ids"]))
    size = sum(len(text.encode()) for text in TEXTS)

    assert (stats["documents"], stats["tokens"], stats["text_bytes"]) == (len(TEXTS), counts.total(), size)
    assert stats["bytes_per_token"] == size / counts.total()
    assert [row["length"] for row in table] == list(map(len, rows))

    assert {token["id"]: token["token"] for token in stats["special_tokens"]} == special
    for token in stats["special_tokens"]:
        id, string = token["id"], token["token"]
        holders = [(row["source"], row["row"]) for row, text in zip(table, TEXTS, strict=True) if string in text]
        assert (token["inserted"], token["from_text"]) == (counts[id] - from_text[id], from_text[id])
        assert (token["literals"], token["documents"]) == (sum(text.count(string) for text in TEXTS), len(holders))
        assert [(place["source"], place["row"]) for place in token["places"]] == holders[:3]
        assert all(string in place["excerpt"] for place in token["places"])
        assert token["used"] == (counts[id] > 0)
    unk = {"id": 100, "tokens": counts[100], "rate": counts[100] / counts.total()}
    assert stats["unk"] == (unk if name == "bert" else None)

    whitespace = stats["whitespace"]
    assert whitespace["by_token"] == [
        {"id": id, "text": blank[id], "count": counts[id], "added": id in added} for id in sorted(blank)
    ]
    assert whitespace["tokens"] == sum(counts[id] for id in blank)
    for group, figures in whitespace["by_class"].items():
        assert figures["tokens"] == sum(counts[id] for id in blank if kind(blank[id]) == group)
    assert {row["length"]: row["tokens"] for row in whitespace["by_run_length"]} == {
        length: sum(counts[id] for id in blank if len(blank[id]) == length) for length in map(len, blank.values())
    }
    runs = [len(list(run)) for row in rows for white, run in itertools.groupby(row, blank.__contains__) if white]
    assert whitespace["split_runs"]["runs"] == sum(run > 1 for run in runs)
    assert whitespace["split_runs"]["tokens"] == sum(run for run in runs if run > 1)
    assert whitespace["space_led"]["tokens"] == sum(counts[id] for id, text in surfaces.items() if text[0] == " ")

    lengths = sorted(map(len, rows))
    assert (stats["lengths"]["min"], stats["lengths"]["max"]) == (lengths[0], lengths[-1])
    for label, value in stats["lengths"]["percentiles"].items():
        assert value == lengths[math.ceil(len(lengths) * int(label[1:]) / 100) - 1]
    buckets = stats["lengths"]["histogram"]
    assert [b["documents"] for b in buckets] == [sum(b["from"] <= n <= b["to"] for n in lengths) for b in buckets]
    assert sum(bucket["documents"] for bucket in buckets) == len(rows)

    assert (stats["vocabulary"]["used"], stats["vocabulary"]["size"]) == (len(counts), len(answer["vocab"]))
    top = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:30]
    assert [(token["id"], token["count"]) for token in stats["vocabulary"]["top"]] == top
    histogram = pq.read_table(mill.out / "tokens.parquet").to_pylist()
    assert {row["token"]: row["count"] for row in histogram} == {t: counts[id] for t, id in answer["vocab"].items()}

    assert [len(stats[key]["listed"]) for key in ("sources", "folders")] == [3, 2]
    for listed in stats["sources"]["listed"] + stats["folders"]["listed"]:
        prefix = listed["source"].replace(".", "odd") if listed["source"] == "." else listed["source"]
        own = [row["input_ids"] for row in table if row["source"].startswith(prefix)]
        assert (listed["documents"], listed["tokens"]) == (len(own), sum(map(len, own)))
        assert listed["whitespace_tokens"] == sum(id in blank for ids in own for id in ids)


def test_figures_and_estimates_do_not_depend_on_sharding_batches_or_workers(new_mill):
    def figures(count, shards, batch, workers):
        mill, given = new_mill(), texts.awkward(count)
        for number in range(shards):
            mill.write(f"{number}.jsonl", given[len(given) * number // shards : len(given) * (number + 1) // shards])
        with mock.patch.object(batches, "BATCH_BYTES", batch):
            stats = mill.run(workers=workers, encode__special_tokens="match").stats
        for item in stats["special_tokens"] + stats["markers"]:
            item["places"] = [place["excerpt"] for place in item["places"]]
        return [row["input_ids"] for row in mill.rows()], timeless(stats) | {"sources": None}

    for count in (300, 20_000):  # too few for the fixed sampling rate, and enough
        assert figures(count, 1, 2**20, 1) == figures(count, 3, 20_000, 2)
