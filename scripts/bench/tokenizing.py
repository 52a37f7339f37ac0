"""Measurements of `tokenmill run` on plain text.

Most compare it with "bare gigatoken": a few lines around the fastest engine that we use, which only write the raw ids.
The ratio says what everything else costs, such as validation, statistics and the ability to resume.
"""

import gzip
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from harness import GPT2, HERE, Bench, read_texts, report, report_ratio, shards_of, text_bytes_of
from timing import Timing, do_nothing, race

BERT = "google-bert/bert-base-uncased"
# The tokenizers that are timed against the `tokenizers` library, and not against gigatoken.
OTHER_TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small")
# The tokenizers of well-known models. Each has its targets: our time over bare gigatoken's, and the megabytes of the
# largest process. o200k takes the longest to load, and we load it twice, since the reference checks the fast engine.
FAMILIES = {
    "llama3": (1.0, 500),
    "qwen2": (1.0, 400),
    "deepseek": (1.0, 400),
    "o200k-harmony": (1.2, 500),
    "gemma": (1.0, 600),
    "tinyllama-v1.1": (1.0, 400),
}
# The file formats, each with its target for our time over bare gigatoken's.
FORMATS = {"gz": 1.0, "jsonl": 1.1, "zst": 1.0, "parquet": 1.1}


def formats(bench: Bench) -> None:
    """Compare with bare gigatoken on the same documents in each file format."""
    for file_format, max_ratio in FORMATS.items():
        folder = bench.corpus / file_format
        ours, bare = race([bench.ours(folder), bench.rival("bare_gigatoken", folder)], bench.rounds)
        report_ratio(f"our time / bare gigatoken's, {file_format}", ours, bare, f"<= {max_ratio}")


def peers(bench: Bench) -> None:
    """Compare with datatrove and `datasets.map`. They are slow, so they get one round on two shards, scaled up."""
    two_shards = bench.copy_corpus("two", shards=2)
    scale_up = _size_of(bench.gzip_corpus) / _size_of(two_shards)
    engines = [bench.ours(bench.gzip_corpus), bench.ours(bench.gzip_corpus, "encode.engine=tokenizers")]
    ours, ours_slow_engine = race(engines, bench.rounds)
    rivals = [
        bench.rival("with_old_tokenizers", two_shards, python=bench.oracle_python),
        bench.rival("with_datatrove", two_shards, python=bench.oracle_python),
        bench.rival("with_datasets", two_shards, python=bench.oracle_python),
    ]
    old_library, datatrove, datasets = race(rivals, rounds=1)
    for name, peer in (("datatrove", datatrove), ("datasets.map", datasets)):
        peer_seconds = scale_up * peer.seconds
        report(f"our throughput / {name}'s", peer_seconds / ours.seconds, ">= 30", ours, peer)
        lead = peer_seconds / ours_slow_engine.seconds
        report("the same with encode.engine=tokenizers", lead, ">= 15", ours_slow_engine, peer)
        # This shows how much of the peer's time is due to the older library that it depends on.
        report("tokenizers 0.23 alone / that peer's time", old_library.seconds / peer.seconds, "", old_library, peer)


def _size_of(corpus: Path) -> int:
    return sum(shard.stat().st_size for shard in corpus.iterdir())


def workers(bench: Bench) -> None:
    """Measure what a second worker gains, and what the statistics cost."""
    corpus = bench.gzip_corpus
    contenders = [bench.ours(corpus), bench.ours(corpus, "workers=1"), bench.rival("without_statistics", corpus)]
    two, one, no_statistics = race(contenders, bench.rounds)
    report("throughput of 2 workers / 1", one.seconds / two.seconds, ">= 1.7", two, one)
    report("share of a run spent on statistics", 1 - no_statistics.seconds / two.seconds, "<= 0.15", two, no_statistics)


def refresh(bench: Bench) -> None:
    """Compare a full run with a second run over the same output, after no change and after a change to one shard."""
    corpus = bench.copy_corpus("changing")

    def change_one_shard() -> None:
        with gzip.open(shards_of(corpus)[0], "at") as shard:
            shard.write(json.dumps({"text": f"added at {time.time()}"}) + "\n")

    steps = [bench.ours(corpus), bench.ours(corpus, prepare=do_nothing), bench.ours(corpus, prepare=change_one_shard)]
    full, unchanged, changed = race(steps, bench.rounds)
    report("refresh with one shard changed / full run", changed.seconds / full.seconds, "<= 0.35", changed, full)
    report("refresh with nothing changed / full run", unchanged.seconds / full.seconds, "<= 0.20", unchanged, full)


def files(bench: Bench) -> None:
    """Check that the time of a run and of a refresh grows no faster than the number of small files."""
    timings = []
    for count in (10_000, 100_000):
        corpus = bench.work / f"files-{count}"
        for number in range(count):
            folder = corpus / str(number // 1000)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.txt").write_text(f"This is small file number {number}.\n" * 20)
        time.sleep(2)  # tokenmill does not trust the modification time of a newer file, and would hash it again.
        timings.append(race([bench.ours(corpus), bench.ours(corpus, prepare=do_nothing)], bench.rounds))
    (few, few_again), (many, many_again) = timings
    report("seconds to refresh 10,000 unchanged files", few_again.seconds, "<= 5", few_again)
    report("the same for 100,000 / 10,000", many_again.seconds / few_again.seconds, "<= 10", many_again)
    report("first run of 100,000 files / 10,000", many.seconds / few.seconds, "<= 10", many, few)


def driver(bench: Bench) -> None:
    """Measure the process that plans and publishes a run, on 100,000 simulated shards. See simulate.py."""
    bench.tokenize(bench.copy_corpus("one", shards=1))
    command = [sys.executable, str(HERE / "simulate.py"), str(bench.out), "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        _, _, usage = os.wait4(process.pid, 0)
        figures = json.loads(process.stdout.read() if process.stdout else b"")
    report("seconds to plan and publish 100,000 simulated shards", figures["published_seconds"], "<= 60", figures)
    report("the driver's GB", usage.ru_maxrss * 1024 / 1e9, "<= 2")


def other_tokenizers(bench: Bench) -> None:
    """Compare with a plain loop over the `tokenizers` library."""
    corpus = bench.gzip_corpus
    for name in OTHER_TOKENIZERS:
        contenders = [bench.ours(corpus, tokenizer=name), bench.rival("bare_tokenizers", corpus, name)]
        ours, bare = race(contenders, bench.rounds)
        report(f"our time / a bare tokenizers loop's, {name}", ours.seconds / bare.seconds, "<= 1.2", ours, bare)


def scale(bench: Bench) -> None:
    """Check that ten times the data takes ten times as long, and no more memory."""
    for number in range(10):
        bench.copy_corpus(f"tenfold/{number}")
    once, tenfold = race([bench.ours(bench.gzip_corpus), bench.ours(bench.work / "tenfold")], bench.rounds)
    report("time for ten times the data", tenfold.seconds / once.seconds, "<= 10.5", once, tenfold)
    report("memory for ten times the data", tenfold.megabytes / once.megabytes, "<= 1.1", once, tenfold)


def short(bench: Bench) -> None:
    """Measure records with little text, where the cost of each record outweighs that of its tokens."""
    corpus = bench.short_prose
    ours, bare = race([bench.ours(corpus), bench.rival("bare_gigatoken", corpus)], bench.rounds)
    report_ratio("our time / bare gigatoken's, one-line documents", ours, bare, "<= 1.2")
    report("the largest process, in MB", ours.megabytes, "<= 400")

    # A parser that built every value of these records would need many times the size of the file.
    list_lengths = [1000] * 20_000 + [15_000_000]
    records = (json.dumps({"text": "Some text.", "numbers": [1] * length}) for length in list_lengths)
    array_file = bench.work / "numbers.json"
    array_file.write_text(f"[{','.join(records)}]")
    (timing,) = race([bench.ours(array_file)], rounds=1)
    report("MB for a JSON array with many unread numbers", timing.megabytes, "<= 400", timing)


def families(bench: Bench) -> None:
    """Compare with bare gigatoken for the tokenizers of well-known models.

    These are large, and take seconds to load. A run on a single line measures that start-up, so that it can be
    subtracted.
    """
    prose = bench.long_prose
    one_line = bench.work / "line"
    one_line.mkdir()
    (one_line / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "One line."}\n'))
    for name, (max_ratio, max_megabytes) in FAMILIES.items():
        contenders = [
            bench.rival("bare_gigatoken", one_line, name),
            bench.ours(one_line, tokenizer=name),
            bench.rival("bare_gigatoken", prose, name),
            bench.ours(prose, tokenizer=name),
            bench.ours(prose, tokenizer=name, prepare=do_nothing),
        ]
        bare_start, our_start, bare, ours, again = race(contenders, bench.rounds)
        report_ratio(f"our time / bare gigatoken's, {name}", ours, bare, f"<= {max_ratio}")
        report_ratio("the same without each side's start-up", ours.minus(our_start), bare.minus(bare_start), "<= 0.9")
        report_ratio("the same for one line", our_start, bare_start, "<= 1.6")
        report_ratio("a refresh with nothing to do / its one line", again, bare_start, "<= 1.6")
        _report_throughput(bench, ours)
        report("the largest process, in MB", ours.megabytes, f"<= {max_megabytes}")


def _report_throughput(bench: Bench, ours: Timing) -> None:
    """Report the rate of the run whose output is in `bench.out`."""
    megabytes = text_bytes_of(bench.out) / 1e6
    report("MB of text a second", megabytes / ours.seconds, "", rounds=[megabytes / seconds for seconds in ours.rounds])


def wordpiece(bench: Bench) -> None:
    """Compare our own WordPiece engine with the baseline commit, which used the `tokenizers` library for BERT."""
    contenders = [bench.baseline_run(bench.long_prose, BERT), bench.ours(bench.long_prose, tokenizer=BERT)]
    baseline, ours = race(contenders, bench.rounds)
    report_ratio("our throughput / the baseline's, BERT", baseline, ours, ">= 2.5")
    _report_throughput(bench, ours)


def one_file(bench: Bench) -> None:
    """Measure two hard shapes of corpus: one large compressed file, and one huge document."""
    shards = shards_of(bench.long_prose)
    joined = bench.work / "all.jsonl.gz"
    joined.write_bytes(b"".join(shard.read_bytes() for shard in shards))
    two, one = race([bench.ours(joined, f"workers={count}", tokenizer="qwen2") for count in (2, 1)], bench.rounds)
    report("throughput of 2 workers / 1, one gzip file", one.seconds / two.seconds, ">= 1.4", two, one)

    text = "\n".join(read_texts(shards[0]) + read_texts(shards[1]))
    text = text.encode()[:59_000_000].decode("utf-8", "ignore")
    book = bench.work / "book.txt"
    # The engines may disagree on an emoji this new, so a part of the document takes the slower of them.
    book.write_text(text + "\U0001fae9")
    for name in (GPT2, "qwen2", "gemma"):
        (timing,) = race([bench.ours(book, tokenizer=name)], rounds=1)
        report(f"MB for one document of 59 MB, {name}", timing.megabytes, "<= 800", timing)


def archives(bench: Bench) -> None:
    """Compare the same records as JSON Lines, inside a tar archive, and as one JSON array."""
    lines = b"".join(gzip.decompress(shard.read_bytes()) for shard in shards_of(bench.short_prose)[:4])
    (bench.work / "a.jsonl").write_bytes(lines)
    (bench.work / "a.json").write_bytes(b"[%s]" % lines.rstrip().replace(b"\n", b","))
    (bench.work / "a.jsonl.gz").write_bytes(gzip.compress(lines, compresslevel=1))
    with tarfile.open(bench.work / "a.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(bench.work / "a.jsonl", "a.jsonl")

    names = ["a.tar.gz", "a.jsonl.gz", "a.json", "a.jsonl"]
    tar, gzipped, array, plain = race([bench.ours(bench.work / name, "workers=1") for name in names], bench.rounds)
    report("time for a .tar.gz / a .jsonl.gz, one worker", tar.seconds / gzipped.seconds, "<= 1.3", tar, gzipped)
    report("time for a JSON array / JSON Lines, one worker", array.seconds / plain.seconds, "<= 2", array, plain)
