"""Measurements of near deduplication, and of finding documents that quote a test set.

Each `select` here starts without stored hashes, and writes its list and its report.
"""

import gzip
import json
import random
import re
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet as pq
from harness import GPT2, Bench, as_json_lines, read_texts, report, shards_of, text_bytes_of
from timing import race, time_once

_NEAR_DEDUP = "select.dedup=near"
_PASSAGE_WORDS = 500
_MAX_PASSAGES = 20_000
_SIMILARITY_BANDS = [0, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 1]


def dedup(bench: Bench) -> None:
    """Compare near deduplication, and the search for a test set, with tokenizing the same text."""
    find_quotations = bench.cold_select(bench.out, f"select.benchmarks={write_test_set(bench)}")
    deduplicate = bench.cold_select(bench.out, _NEAR_DEDUP)
    for name in (GPT2, "qwen2"):
        contenders = [bench.ours(bench.long_prose, tokenizer=name), deduplicate, find_quotations]
        run, near, searched = race(contenders, bench.rounds)
        report(f"near deduplication / tokenizing, {name}", near.seconds / run.seconds, "<= 2", near, run)
        report(f"50,000 benchmark items / tokenizing, {name}", searched.seconds / run.seconds, "<= 2", searched, run)
        report("the largest process, in MB", max(near.megabytes, searched.megabytes), "<= 500")


def write_test_set(bench: Bench) -> Path:
    """Write 50,000 items of 60 words. One in ten is a passage of the corpus, and the others are random words of it."""
    rng = random.Random(0)
    words = " ".join(read_texts(shards_of(bench.long_prose)[0])).split()
    path = bench.work / "items.jsonl"
    with path.open("w") as file:
        for number in range(50_000):
            start = rng.randrange(len(words) - 60)
            item = words[start : start + 60] if number % 10 == 0 else rng.choices(words, k=60)
            print(json.dumps({"question": " ".join(item[:45]), "answer": " ".join(item[45:])}), file=file)
    return path


def dedup_peer(bench: Bench) -> None:
    """Compare near deduplication with datatrove's MinHash, which gets one round on a sample because it is slow."""
    sample, sample_bytes = bench.prose_sample(documents_per_shard=3000)
    # The rival clears `bench.out`, so our output has to lie elsewhere.
    output = bench.work / "tokens"
    bench.tokenize(bench.long_prose, f"output.dir={output}")
    datatrove = bench.rival("minhash_with_datatrove", sample, python=bench.oracle_python)
    (ours,) = race([bench.cold_select(output, _NEAR_DEDUP)], bench.rounds)
    (theirs,) = race([datatrove], rounds=1)
    our_rate = text_bytes_of(output) / ours.seconds
    their_rate = sample_bytes / theirs.seconds
    what = f"throughput / that of datatrove's MinHash on {sample_bytes / 1e6:.0f} MB"
    report(what, our_rate / their_rate, ">= 50", ours, theirs)


def dedup_scale(bench: Bench) -> None:
    """Check that ten times the documents take about ten times as long."""
    # The small corpus has a tenth of every shard, so that both outputs have the same number of files.
    tenth = bench.work / "tenth"
    tenth.mkdir()
    for shard in shards_of(bench.short_prose):
        lines = gzip.decompress(shard.read_bytes()).splitlines(keepends=True)
        (tenth / shard.name).write_bytes(gzip.compress(b"".join(lines[: len(lines) // 10]), compresslevel=1))

    contenders = []
    for corpus, output in ((tenth, bench.work / "few"), (bench.short_prose, bench.work / "many")):
        bench.tokenize(corpus, f"output.dir={output}")
        contenders.append(bench.cold_select(output, _NEAR_DEDUP))
    few, many = race(contenders, bench.rounds)
    report("time to deduplicate ten times the documents", many.seconds / few.seconds, "<= 12", few, many)
    report("the largest process, in MB", many.megabytes, "<= 500")


def dedup_recall(bench: Bench) -> None:
    """Measure how many edited copies are found, by their true similarity. This measures accuracy, and not speed.

    tokenmill estimates the similarity of long documents from a sample of hashes, which blurs its threshold of 0.8.
    """
    corpus = bench.work / "pairs.jsonl"
    similarity_by_row = _write_edited_copies(bench, corpus)
    bench.tokenize(corpus)
    time_once(bench.cold_select(bench.out, _NEAR_DEDUP).command)
    removed_rows = set(pq.read_table(bench.work / "select/removed.parquet")["row"].to_pylist())

    for low, high in pairwise(_SIMILARITY_BANDS):
        copies = {row for row, similarity in similarity_by_row.items() if low <= similarity < high}
        percent_removed = 100 * len(copies & removed_rows) / len(copies)
        report(f"% removed of {len(copies):,} copies at {low} to {high}", percent_removed, ">= 99" if high == 1 else "")


def _write_edited_copies(bench: Bench, path: Path) -> dict[int, float]:
    """Write passages of prose, each followed by a copy in which 1 to 49 words are replaced.

    Returns the exact similarity of each copy to its passage, by the copy's row in the file.
    """
    rng = random.Random(0)
    texts = []
    for shard in shards_of(bench.prose / "once"):
        texts += read_texts(shard)
    words = re.findall("[a-z]+", " ".join(texts).lower())

    similarity_by_row = {}
    starts = range(0, len(words) - _PASSAGE_WORDS, _PASSAGE_WORDS)[:_MAX_PASSAGES]
    with path.open("w") as file:
        for number, start in enumerate(starts):
            passage = words[start : start + _PASSAGE_WORDS]
            copy = list(passage)
            for index in sorted(rng.sample(range(_PASSAGE_WORDS), rng.randrange(1, 50))):
                copy[index] = f"x{rng.randrange(10**9)}"
            file.write(as_json_lines([" ".join(passage), " ".join(copy)]))
            similarity_by_row[2 * number + 1] = _similarity(passage, copy)
    return similarity_by_row


def _similarity(first: list[str], second: list[str]) -> float:
    """Return the Jaccard similarity of two texts' runs of five words, which is what `select.similarity` refers to."""
    first_runs = _runs_of_five(first)
    second_runs = _runs_of_five(second)
    return len(first_runs & second_runs) / len(first_runs | second_runs)


def _runs_of_five(words: list[str]) -> set[tuple[str, ...]]:
    return {tuple(words[start : start + 5]) for start in range(len(words) - 4)}
