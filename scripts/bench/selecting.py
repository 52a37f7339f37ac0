"""The measurements of deduplication and of the check against benchmarks."""

import gzip
import json
import random
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet as pq
from harness import GPT2, Bench, report
from timing import Contender, race, time_once

_NEAR = "select.dedup=near"
_PART_DOCUMENTS = 3000


def _select(bench: Bench, output: Path, *keys: str) -> Contender:
    """From cold, and with the list and the report."""
    selecting = bench.derived("select", f"output.dir={output}", *keys)

    def prepare() -> None:
        selecting.prepare()
        shutil.rmtree(output / "signatures", ignore_errors=True)

    return Contender(selecting.command, prepare)


def _texts(shard: Path) -> list[str]:
    with gzip.open(shard) as file:
        return [json.loads(line)["text"] for line in file]


def _bytes_of_text(output: Path) -> int:
    return int(json.loads((output / "stats.json").read_text())["text_bytes"])


def _benchmark(bench: Bench) -> Path:
    """50,000 items of 60 words. One in ten is from the corpus, and the others have its words in another order."""
    rng, path = random.Random(0), bench.work / "items.jsonl"
    words = " ".join(_texts(min((bench.prose / "prose").iterdir()))).split()
    with path.open("w") as file:
        for number in range(50_000):
            start = rng.randrange(len(words) - 60)
            item = rng.choices(words, k=60) if number % 10 else words[start : start + 60]
            print(json.dumps({"question": " ".join(item[:45]), "answer": " ".join(item[45:])}), file=file)
    return path


def dedup(bench: Bench) -> None:
    leaks = _select(bench, bench.out, f"select.benchmarks={_benchmark(bench)}")
    for repo in (GPT2, "qwen2"):
        contenders = [bench.ours(bench.prose / "prose", repo=repo), _select(bench, bench.out, _NEAR), leaks]
        run, near, checked = race(contenders, bench.rounds)
        report(f"near deduplication / tokenizing, {repo}", near.seconds / run.seconds, "<= 2", near, run)
        report(f"50,000 benchmark items / tokenizing, {repo}", checked.seconds / run.seconds, "<= 2", checked, run)
        report("the largest process, in MB", max(near.megabytes, checked.megabytes), "<= 500")


def dedup_peer(bench: Bench) -> None:
    part = bench.work / "part"
    part.mkdir()
    size = 0
    for shard in sorted((bench.prose / "prose").iterdir())[:2]:
        texts = _texts(shard)[:_PART_DOCUMENTS]
        size += sum(len(text.encode()) for text in texts)
        (part / shard.name).write_bytes(gzip.compress("".join(f"{json.dumps({'text': t})}\n" for t in texts).encode()))
    tokens = bench.work / "tokens"
    time_once(bench.ours(bench.prose / "prose", f"output.dir={tokens}").command)
    theirs = bench.rival("minhash_with_datatrove", part, python=bench.oracle_python)
    near, peer = race([_select(bench, tokens, _NEAR), theirs], bench.rounds)
    lead = _bytes_of_text(tokens) / near.seconds / (size / peer.seconds)
    report(f"throughput / that of datatrove's MinHash on {size / 1e6:.0f} MB", lead, ">= 50", near, peer)


def dedup_scale(bench: Bench) -> None:
    """The tenth is that of each shard, so that it has as many parts."""
    tenth = bench.work / "tenth"
    tenth.mkdir()
    for shard in (bench.prose / "short").iterdir():
        lines = gzip.decompress(shard.read_bytes()).splitlines(keepends=True)
        (tenth / shard.name).write_bytes(gzip.compress(b"".join(lines[: len(lines) // 10]), 1))
    outputs = {tenth: bench.work / "few", bench.prose / "short": bench.work / "many"}
    for corpus, output in outputs.items():
        time_once(bench.ours(corpus, f"output.dir={output}").command)
    few, many = race([_select(bench, output, _NEAR) for output in outputs.values()], bench.rounds)
    report("time to deduplicate ten times the documents", many.seconds / few.seconds, "<= 12", few, many)
    report("the largest process, in MB", many.megabytes, "<= 500")


def _runs(words: list[str]) -> set[tuple[str, ...]]:
    return {tuple(words[start : start + 5]) for start in range(len(words) - 4)}


def dedup_recall(bench: Bench) -> None:
    """Each passage is followed by a copy with some words replaced. Their similarity is computed exactly."""
    rng, corpus, similarities = random.Random(0), bench.work / "pairs.jsonl", []
    texts = (text for shard in sorted((bench.prose / "once").iterdir()) for text in _texts(shard))
    stock = re.findall("[a-z]+", " ".join(texts).lower())
    with corpus.open("w") as file:
        for start in range(0, min(len(stock) - 500, 10_000_000), 500):
            words = stock[start : start + 500]
            edited = set(rng.sample(range(500), rng.randrange(1, 50)))
            copy = [f"x{rng.randrange(10**9)}" if place in edited else word for place, word in enumerate(words)]
            similarities.append(len(_runs(words) & _runs(copy)) / len(_runs(words) | _runs(copy)))
            file.writelines(f"{json.dumps({'text': ' '.join(side)})}\n" for side in (words, copy))
    time_once(bench.ours(corpus).command)
    time_once(_select(bench, bench.out, _NEAR).command)
    removed = set(pq.read_table(bench.work / "select/removed.parquet")["row"].to_pylist())
    for low, high in pairwise([0, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 1]):
        found = [2 * pair + 1 in removed for pair, similarity in enumerate(similarities) if low <= similarity < high]
        report(
            f"% removed of {len(found):,} copies at {low} to {high}",
            100 * sum(found) / len(found),
            ">= 99" * (high == 1),
        )
