"""Measure how the cost of each command grows with the corpus, to catch anything that grows faster than linearly.

Each command runs once on a corpus, and once on ten times as much. Time, memory and scratch space are measured on disk.
S3 requests are counted against a local S3 server. They depend on the number of files and not on their size, so that
corpus has tiny shards.
"""

import gzip
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from harness import GPT2, TOKENMILL, Bench, as_json_lines, report, shards_of
from timing import Timing, time_once

_DISK_SHARDS = 10
_DISK_SHARD_BYTES = 4_000_000
# tokenmill groups small files if there are many. Ten times this number is still too few for that.
_S3_SHARDS = 6
_S3_SHARD_BYTES = 10_000
_DOCUMENT_WORDS = 500


class _Cost(NamedTuple):
    timing: Timing
    scratch_bytes: int


def growth(bench: Bench) -> None:
    small_costs = _costs_on_disk(bench, _DISK_SHARDS)
    large_costs = _costs_on_disk(bench, 10 * _DISK_SHARDS)
    log = bench.work / "s3.log"
    with _local_s3_server(log):
        few_requests = _requests_on_s3(bench, _S3_SHARDS, log)
        many_requests = _requests_on_s3(bench, 10 * _S3_SHARDS, log)

    for step, small in small_costs.items():
        large = large_costs[step]
        time_ratio = large.timing.seconds / small.timing.seconds
        report(f"{step}: time at ten times the size", time_ratio, "<= 10.5", small.timing, large.timing)
        report("its memory", large.timing.megabytes / small.timing.megabytes, "<= 2")
        if small.scratch_bytes:
            scratch_ratio = large.scratch_bytes / small.scratch_bytes
            report("its scratch bytes", scratch_ratio, "<= 11", small.scratch_bytes, large.scratch_bytes)
        few, many = few_requests[step], many_requests[step]
        report("its S3 requests", many / few, "<= 10", few, many)


def _costs_on_disk(bench: Bench, shards: int) -> dict[str, _Cost]:
    corpus = _write_corpus(bench, f"large-{shards}", shards, _DISK_SHARD_BYTES)
    root = bench.work / f"disk-{shards}"
    costs = {step: _measure_with_scratch(command, root) for step, command in _steps(bench, corpus, str(root))}
    stats = json.loads((root / "out/stats.json").read_text())
    report(f"million tokens in {stats['documents']:,} documents", stats["tokens"] / 1e6, "")
    return costs


def _requests_on_s3(bench: Bench, shards: int, server_log: Path) -> dict[str, int]:
    def requests_so_far() -> int:
        return server_log.read_text().count(" HTTP/1.1")

    corpus = _write_corpus(bench, f"small-{shards}", shards, _S3_SHARD_BYTES)
    requests = {}
    for step, command in _steps(bench, corpus, f"s3://bench/{shards}"):
        before = requests_so_far()
        time_once(command)
        requests[step] = requests_so_far() - before
    return requests


def _steps(bench: Bench, corpus: Path, root: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the name and the command of each step. Run each before taking the next, which may add a file."""
    output = f"output.dir={root}/out"
    keys = [output, "workers=2"]
    run = [*TOKENMILL, "run", f"tokenizer.path={bench.tokenizer_path(GPT2)}", f"corpus.path={corpus}", *keys]
    yield "run", run
    (corpus / "new.jsonl").write_text(as_json_lines(["One more."]))
    yield "a refresh with one new file", run
    yield "gc", [*TOKENMILL, "gc", output, "gc.keep=1"]
    yield "verify", [*TOKENMILL, "verify", *keys]
    yield "near deduplication", [*TOKENMILL, "select", *keys, "select.dedup=near", f"select.dir={root}/select"]
    for command in ("pack", "export"):
        yield command, [*TOKENMILL, command, *keys, f"{command}.dir={root}/{command}"]


def _write_corpus(bench: Bench, name: str, shards: int, shard_bytes: int) -> Path:
    """Write shards that all have the same words, each in another order, so that no document is a duplicate."""
    with gzip.open(shards_of(bench.long_prose)[0]) as file:
        words = " ".join(json.loads(line)["text"] for line in file.readlines(shard_bytes)).split()
    folder = bench.work / name
    folder.mkdir()
    for number in range(shards):
        random.Random(number).shuffle(words)
        texts = [" ".join(words[start : start + _DOCUMENT_WORDS]) for start in range(0, len(words), _DOCUMENT_WORDS)]
        (folder / f"{number:03}.jsonl").write_text(as_json_lines(texts))
    return folder


def _measure_with_scratch(command: list[str], root: Path) -> _Cost:
    """Time a command, and watch the size of its temporary files. A peak shorter than 50 ms can be missed."""
    has_ended = threading.Event()
    sizes = [0]

    def watch() -> None:
        while not has_ended.wait(0.05):
            with suppress(FileNotFoundError):  # The command deletes files while we look.
                scratch_files = root.glob("*/.tokenmill/work/**/*.*")
                sizes.append(sum(path.stat().st_size for path in scratch_files))

    threading.Thread(target=watch, daemon=True).start()
    try:
        timing = time_once(command)
        return _Cost(timing, max(sizes))
    finally:
        has_ended.set()


@contextmanager
def _local_s3_server(log: Path) -> Iterator[None]:
    """Run moto's S3 server on loopback, with an empty bucket named `bench`. It logs one line for each request."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, free_port = probe.getsockname()
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        # With these, botocore does not go looking for credentials on the network.
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "a",
        "AWS_SECRET_ACCESS_KEY": "b",
    }
    command = [str(Path(sys.executable).with_name("moto_server")), "-H", "127.0.0.1", "-p", str(free_port)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while "Running on" not in log.read_text() and server.poll() is None:
                time.sleep(0.1)
            s3fs.S3FileSystem().mkdir("bench")
            yield
        finally:
            server.kill()
