"""The measurements of tokenizing."""

import gzip
import json
import os
import subprocess
import sys
import tarfile
import time

from harness import GPT2, HERE, Bench, report
from timing import race, time_once

BERT = "google-bert/bert-base-uncased"
OTHER_TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small")
# With the memory that the largest process may take, in MB.
FAMILIES = {"llama3": 500, "qwen2": 400, "deepseek": 400, "o200k-harmony": 500, "gemma": 600, "tinyllama-v1.1": 400}


def short(bench: Bench) -> None:
    lines = bench.prose / "short"
    ours, bare = race([bench.ours(lines), bench.rival("bare_gigatoken", lines)], bench.rounds)
    report("our time / bare gigatoken's, one-line documents", ours.seconds / bare.seconds, "<= 1.1", ours, bare)
    report("the largest process, in MB", ours.megabytes, "<= 400")
    records = (json.dumps({"text": "Some text.", "numbers": [1] * count}) for count in [1000] * 20_000 + [15_000_000])
    (bench.work / "numbers.json").write_text(f"[{','.join(records)}]")
    (timing,) = race([bench.ours(bench.work / "numbers.json")], 1)
    report("MB for a JSON array with many unread numbers", timing.megabytes, "<= 400", timing)


def families(bench: Bench) -> None:
    prose = bench.prose / "prose"
    line = bench.work / "line"
    line.mkdir()
    (line / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "One line."}\n'))
    for name, megabytes in FAMILIES.items():
        contenders = [
            *(bench.ours(prose, repo=name), bench.ours(prose, repo=name, prepare=lambda: None)),
            bench.rival("bare_gigatoken", prose, name),
            *(bench.ours(line, repo=name), bench.rival("bare_gigatoken", line, name)),
        ]
        ours, again, bare, our_start, bare_start = race(contenders, bench.rounds)
        report(f"our time / bare gigatoken's, {name}", ours.seconds / bare.seconds, "<= 1.0", ours, bare)
        steady = (ours.seconds - our_start.seconds) / (bare.seconds - bare_start.seconds)
        report("the same without each side's start-up", steady, "<= 0.85")
        report("the same for one line", our_start.seconds / bare_start.seconds, "<= 1.6", our_start, bare_start)
        report("a refresh with nothing to do / its one line", again.seconds / bare_start.seconds, "<= 1.6", again)
        report("the largest process, in MB", ours.megabytes, f"<= {megabytes}")


def wordpiece(bench: Bench) -> None:
    ours, earlier = race(
        [bench.ours(bench.prose / "prose", repo=BERT), bench.earlier(bench.prose / "prose", BERT)], bench.rounds
    )
    report("our throughput / the baseline's, BERT", earlier.seconds / ours.seconds, ">= 2.5", ours, earlier)


def one_file(bench: Bench) -> None:
    joined, book = bench.work / "all.jsonl.gz", bench.work / "book.txt"
    shards = sorted((bench.prose / "prose").iterdir())
    joined.write_bytes(b"".join(shard.read_bytes() for shard in shards))
    two, one = race([bench.ours(joined, f"workers={count}", repo="qwen2") for count in (2, 1)], bench.rounds)
    report("throughput of 2 workers / 1, one gzip file", one.seconds / two.seconds, ">= 1.4", two, one)
    lines = (line for shard in shards[:2] for line in gzip.decompress(shard.read_bytes()).splitlines())
    text = "\n".join(json.loads(line)["text"] for line in lines).encode()[:59_000_000].decode("utf-8", "ignore")
    book.write_text(text + "\U0001fae9")
    for name in (GPT2, "qwen2", "gemma"):
        (timing,) = race([bench.ours(book, repo=name)], 1)
        report(f"MB for one document of 59 MB, {name}", timing.megabytes, "<= 800", timing)


def archives(bench: Bench) -> None:
    """The same records as JSON Lines, in a tar and as one array."""
    lines = b"".join(gzip.decompress(shard.read_bytes()) for shard in sorted((bench.prose / "short").iterdir())[:4])
    (bench.work / "a.jsonl").write_bytes(lines)
    (bench.work / "a.json").write_bytes(b"[%s]" % lines.rstrip().replace(b"\n", b","))
    (bench.work / "a.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    with tarfile.open(bench.work / "a.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(bench.work / "a.jsonl", "a.jsonl")
    names = "a.tar.gz", "a.jsonl.gz", "a.json", "a.jsonl"
    tar, packed, array, plain = race([bench.ours(bench.work / name, "workers=1") for name in names], bench.rounds)
    report("time for a .tar.gz / a .jsonl.gz, one worker", tar.seconds / packed.seconds, "<= 1.3", tar, packed)
    report("time for a JSON array / JSON Lines, one worker", array.seconds / plain.seconds, "<= 2", array, plain)


def formats(bench: Bench) -> None:
    for form in ("gz", "jsonl", "zst", "parquet"):
        folder = bench.corpus / form
        ours, bare = race([bench.ours(folder), bench.rival("bare_gigatoken", folder)], bench.rounds)
        report(f"our time / bare gigatoken's, {form}", ours.seconds / bare.seconds, "<= 1.0", ours, bare)


def peers(bench: Bench) -> None:
    """The peers get two shards, and their throughput is compared with ours on all."""
    two = bench.copy("two", 2)
    scale = sum(shard.stat().st_size for shard in bench.gz.iterdir()) / sum(s.stat().st_size for s in two.iterdir())
    names = ("old_tokenizers", "datatrove", "datasets")
    rivals = [bench.rival(f"with_{name}", two, python=bench.oracle_python) for name in names]
    fast, plain, library, *peers = race(
        [bench.ours(bench.gz), bench.ours(bench.gz, "encode.engine=tokenizers"), *rivals], bench.rounds
    )
    for name, peer in zip(("datatrove", "datasets.map"), peers, strict=True):
        report(f"our throughput / {name}'s", scale * peer.seconds / fast.seconds, ">= 30", fast, peer)
        report("the same with encode.engine=tokenizers", scale * peer.seconds / plain.seconds, ">= 15", plain, peer)
        report("tokenizers 0.23 alone / that peer's time", library.seconds / peer.seconds, "", library, peer)


def other_tokenizers(bench: Bench) -> None:
    for repo in OTHER_TOKENIZERS:
        ours, bare = race(
            [bench.ours(bench.gz, repo=repo), bench.rival("bare_tokenizers", bench.gz, repo)], bench.rounds
        )
        report(f"our time / a bare tokenizers loop's, {repo}", ours.seconds / bare.seconds, "<= 1.2", ours, bare)


def workers(bench: Bench) -> None:
    two, one, bare = race(
        [bench.ours(bench.gz), bench.ours(bench.gz, "workers=1"), bench.rival("without_statistics", bench.gz)],
        bench.rounds,
    )
    report("throughput of 2 workers / 1", one.seconds / two.seconds, ">= 1.7", two, one)
    report("share of a run spent on statistics", 1 - bare.seconds / two.seconds, "<= 0.15", two, bare)


def scale(bench: Bench) -> None:
    for number in range(10):
        bench.copy(f"tenfold/{number}")
    once, tenfold = race([bench.ours(bench.gz), bench.ours(bench.work / "tenfold")], bench.rounds)
    report("time for ten times the data", tenfold.seconds / once.seconds, "<= 10.5", once, tenfold)
    report("memory for ten times the data", tenfold.megabytes / once.megabytes, "<= 1.1", once, tenfold)


def refresh(bench: Bench) -> None:
    corpus = bench.copy("changing")

    def change() -> None:
        with gzip.open(min(corpus.iterdir()), "at") as shard:
            shard.write(json.dumps({"text": f"added at {time.time()}"}) + "\n")

    steps = [bench.ours(corpus), bench.ours(corpus, prepare=lambda: None), bench.ours(corpus, prepare=change)]
    full, none, one = race(steps, bench.rounds)
    report("refresh with one shard changed / full run", one.seconds / full.seconds, "<= 0.35", one, full)
    report("refresh with nothing changed / full run", none.seconds / full.seconds, "<= 0.20", none, full)


def files(bench: Bench) -> None:
    results = []
    for count in (10_000, 100_000):
        folder = bench.work / f"files-{count}"
        for number in range(count):
            (folder / f"{number // 1000}").mkdir(parents=True, exist_ok=True)
            (folder / f"{number // 1000}/{number}.txt").write_text(f"This is small file number {number}.\n" * 20)
        time.sleep(2)  # until then their stamps are not trusted
        results.append(race([bench.ours(folder), bench.ours(folder, prepare=lambda: None)], bench.rounds))
    (few, few_again), (many, many_again) = results
    report("seconds to refresh 10,000 unchanged files", few_again.seconds, "<= 5", few_again)
    report("the same for 100,000 / 10,000", many_again.seconds / few_again.seconds, "<= 10", many_again)
    report("first run of 100,000 files / 10,000", many.seconds / few.seconds, "<= 10", many, few)


def driver(bench: Bench) -> None:
    bench.clear()
    time_once(bench.ours(bench.copy("one", 1)).command)
    command = [sys.executable, str(HERE / "simulate.py"), str(bench.out), "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        megabytes = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
        figures = json.loads(process.stdout.read() if process.stdout else b"")
    report("seconds to plan and publish 100,000 simulated shards", figures["published_seconds"], "<= 60", figures)
    report("the driver's GB", megabytes / 1000, "<= 2")
