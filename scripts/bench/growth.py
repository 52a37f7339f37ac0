"""What each command costs at one size, and at ten times that: time, memory, scratch space and S3 requests."""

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

from harness import GPT2, TOKENMILL, Bench, report
from timing import Timing, time_once

_SHARD_BYTES = 4_000_000
_SHARDS = 10
# Ten times as many are still too few to be grouped, so each is a unit.
_SMALL_SHARDS = 6
_NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}


def _write(bench: Bench, folder: Path, shards: int, size: int) -> None:
    """Each shard has the words in an order of its own, so that no document is a copy."""
    folder.mkdir()
    with gzip.open(min((bench.prose / "prose").iterdir())) as file:
        words = " ".join(json.loads(line)["text"] for line in file.readlines(size)).split()
    for number in range(shards):
        random.Random(number).shuffle(words)
        texts = (" ".join(words[start : start + 500]) for start in range(0, len(words), 500))
        (folder / f"{number:03}.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))


def _commands(bench: Bench, corpus: Path, root: str) -> Iterator[tuple[str, list[str]]]:
    keys = [f"output.dir={root}/out", "workers=2"]
    run = [*TOKENMILL, "run", f"tokenizer.path={bench.tokenizer(GPT2)}", f"corpus.path={corpus}", *keys]
    yield "run", run
    (corpus / "new.jsonl").write_text('{"text": "One more."}\n')
    yield "a refresh with one new file", run
    yield "gc", [*TOKENMILL, "gc", keys[0], "gc.keep=1"]
    yield "verify", [*TOKENMILL, "verify", *keys]
    yield "near deduplication", [*TOKENMILL, "select", *keys, "select.dedup=near", f"select.dir={root}/select"]
    for command in ("pack", "export"):
        yield command, [*TOKENMILL, command, *keys, f"{command}.dir={root}/{command}"]


def _with_scratch(command: list[str], root: Path) -> tuple[Timing, int]:
    """The most that the work folders held, of what a look every 50 ms can see."""
    done = threading.Event()
    sizes = [0]

    def watch() -> None:
        while not done.wait(0.05):
            with suppress(FileNotFoundError):
                files = (path.stat() for path in root.glob("*/.tokenmill/work/**/*.*"))
                sizes.append(sum(file.st_size for file in files))

    threading.Thread(target=watch, daemon=True).start()
    try:
        return time_once(command), max(sizes)
    finally:
        done.set()


@contextmanager
def _bucket(log: Path) -> Iterator[None]:
    """A local S3 server, which logs a line for each request."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ |= _NO_METADATA | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_DEFAULT_REGION": "us-east-1"}
    words = [str(Path(sys.executable).with_name("moto_server")), "-H", "127.0.0.1", "-p", str(port)]
    with log.open("w") as file, subprocess.Popen(words, stdout=file, stderr=file) as server:
        try:
            while "Running on" not in log.read_text() and server.poll() is None:
                time.sleep(0.1)
            s3fs.S3FileSystem().mkdir("bench")
            yield
        finally:
            server.kill()


def growth(bench: Bench) -> None:
    """Requests follow files and not bytes, so they are counted with small shards."""
    costs: dict[str, list[tuple[Timing, int]]] = {}
    requests: dict[str, list[int]] = {}
    log = bench.work / "s3.log"
    for shards in (_SHARDS, 10 * _SHARDS):
        root = bench.work / f"disk-{shards}"
        _write(bench, bench.work / f"large-{shards}", shards, _SHARD_BYTES)
        for name, command in _commands(bench, bench.work / f"large-{shards}", str(root)):
            costs.setdefault(name, []).append(_with_scratch(command, root))
        stats = json.loads((root / "out/stats.json").read_text())
        report(f"million tokens in {stats['documents']:,} documents", stats["tokens"] / 1e6, "")
    with _bucket(log):
        for shards in (_SMALL_SHARDS, 10 * _SMALL_SHARDS):
            _write(bench, bench.work / f"small-{shards}", shards, 10_000)
            for name, command in _commands(bench, bench.work / f"small-{shards}", f"s3://bench/{shards}"):
                before = log.read_text().count(" HTTP/1.1")
                time_once(command)
                requests.setdefault(name, []).append(log.read_text().count(" HTTP/1.1") - before)
    for name, ((small, small_scratch), (large, large_scratch)) in costs.items():
        report(f"{name}: time at ten times the size", large.seconds / small.seconds, "<= 10.5", small, large)
        report("its memory", large.megabytes / small.megabytes, "<= 2")
        if small_scratch:
            report("its scratch bytes", large_scratch / small_scratch, "<= 11", small_scratch, large_scratch)
        report("its S3 requests", requests[name][1] / requests[name][0], "<= 10", *requests[name])
