"""Time tokenmill against its peers and against itself. docs/performance.md has the method.

CORPUS has the folders gz, jsonl, zst and parquet, with the same documents in each. Every figure
is a ratio of medians from one run, since times drift from day to day.
"""

import argparse
import compileall
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from timing import Contender, race, time_once

HERE = Path(__file__).resolve().parent
GPT2 = "openai-community/gpt2"
OTHER_TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased", "google-t5/t5-small")


def report(what: str, figure: float, target: str, *timings: object) -> None:
    """`target` is such as `<= 1.2`, or empty."""
    verdict = ""
    if target:
        sign, bound = target.split()
        verdict = "met" if (figure <= float(bound) if sign == "<=" else figure >= float(bound)) else "MISSED"
    print(
        f"| {what} | {figure:.2f} | {target} | {verdict} | {'; '.join(map(str, timings))} |",
        flush=True,
    )


class Bench:
    def __init__(self, corpus: Path, work: Path, peers: str, rounds: int) -> None:
        self.corpus, self.work, self.peers_python, self.rounds = corpus, work, peers, rounds
        self.gz, self.out = corpus / "gz", work / "out"

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)

    def tokenizer(self, repo: str) -> str:
        """A local folder, so that no contender waits for the Hub."""
        return snapshot_download(repo, allow_patterns=["tokenizer*.json", "*config.json", "special_tokens_map.json"])

    def ours(self, corpus: Path, *keys: str, repo: str = GPT2, prepare: Callable[[], None] | None = None) -> Contender:
        folders = [f"tokenizer.path={self.tokenizer(repo)}", f"corpus.path={corpus}", f"output.dir={self.out}"]
        return Contender([sys.executable, "-m", "pipeline", "run", *folders, "workers=2", *keys], prepare or self.clear)

    def rival(self, name: str, corpus: Path, repo: str = GPT2, python: str = sys.executable) -> Contender:
        tokenizer = f"{self.tokenizer(repo)}/tokenizer.json"
        return Contender([python, HERE / "rivals.py", name, tokenizer, self.out, *sorted(corpus.iterdir())], self.clear)

    def copy(self, name: str, shards: int | None = None) -> Path:
        folder = self.work / name
        folder.mkdir(parents=True)
        for shard in sorted(self.gz.iterdir())[:shards]:
            shutil.copy(shard, folder)
        return folder

    def gigatoken(self) -> None:
        for form, target in (("gz", "<= 1.0"), ("jsonl", "<= 1.2"), ("zst", "<= 1.2"), ("parquet", "<= 1.2")):
            folder = self.corpus / form
            ours, bare = race([self.ours(folder), self.rival("bare_gigatoken", folder)], self.rounds)
            report(f"our time / bare gigatoken's, {form}", ours.seconds / bare.seconds, target, ours, bare)

    def peers(self) -> None:
        """The peers get two shards, and their throughput is compared with ours on all."""
        two = self.copy("two", 2)
        scale = sum(shard.stat().st_size for shard in self.gz.iterdir()) / sum(s.stat().st_size for s in two.iterdir())
        names = ("old_tokenizers", "datatrove", "datasets")
        rivals = [self.rival(f"with_{name}", two, python=self.peers_python) for name in names]
        fast, plain, library, *peers = race(
            [self.ours(self.gz), self.ours(self.gz, "encode.engine=tokenizers"), *rivals], self.rounds
        )
        for name, peer in zip(("datatrove", "datasets.map"), peers, strict=True):
            report(f"our throughput / {name}'s", scale * peer.seconds / fast.seconds, ">= 30", fast, peer)
            report("the same with encode.engine=tokenizers", scale * peer.seconds / plain.seconds, ">= 15", plain, peer)
            report("tokenizers 0.23 alone / that peer's time", library.seconds / peer.seconds, "", library, peer)

    def tokenizers(self) -> None:
        for repo in OTHER_TOKENIZERS:
            ours, bare = race(
                [self.ours(self.gz, repo=repo), self.rival("bare_tokenizers", self.gz, repo)], self.rounds
            )
            report(f"our time / a bare tokenizers loop's, {repo}", ours.seconds / bare.seconds, "<= 1.2", ours, bare)

    def workers(self) -> None:
        two, one, bare = race(
            [self.ours(self.gz), self.ours(self.gz, "workers=1"), self.rival("without_statistics", self.gz)],
            self.rounds,
        )
        report("throughput of 2 workers / 1", one.seconds / two.seconds, ">= 1.7", two, one)
        report("share of a run spent on statistics", 1 - bare.seconds / two.seconds, "<= 0.15", two, bare)

    def scale(self) -> None:
        for number in range(10):
            self.copy(f"tenfold/{number}")
        once, tenfold = race([self.ours(self.gz), self.ours(self.work / "tenfold")], self.rounds)
        report("time for ten times the data", tenfold.seconds / once.seconds, "<= 10.5", once, tenfold)
        report("memory for ten times the data", tenfold.megabytes / once.megabytes, "<= 1.1", once, tenfold)

    def refresh(self) -> None:
        corpus = self.copy("changing")

        def change() -> None:
            with gzip.open(min(corpus.iterdir()), "at") as shard:
                shard.write(json.dumps({"text": f"added at {time.time()}"}) + "\n")

        steps = [self.ours(corpus), self.ours(corpus, prepare=lambda: None), self.ours(corpus, prepare=change)]
        full, none, one = race(steps, self.rounds)
        report("refresh with one shard changed / full run", one.seconds / full.seconds, "<= 0.35", one, full)
        report("refresh with nothing changed / full run", none.seconds / full.seconds, "<= 0.20", none, full)

    def files(self) -> None:
        results = []
        for count in (10_000, 100_000):
            folder = self.work / f"files-{count}"
            for number in range(count):
                (folder / f"{number // 1000}").mkdir(parents=True, exist_ok=True)
                (folder / f"{number // 1000}/{number}.txt").write_text(f"This is small file number {number}.\n" * 20)
            time.sleep(2)  # until then their stamps are not trusted
            results.append(race([self.ours(folder), self.ours(folder, prepare=lambda: None)], self.rounds))
        (few, few_again), (many, many_again) = results
        report("seconds to refresh 10,000 unchanged files", few_again.seconds, "<= 5", few_again)
        report("the same for 100,000 / 10,000", many_again.seconds / few_again.seconds, "<= 10", many_again)
        report("first run of 100,000 files / 10,000", many.seconds / few.seconds, "<= 10", many, few)

    def pack(self) -> None:
        packed = self.work / "packed"
        command = [sys.executable, "-m", "pipeline", "pack", f"output.dir={self.out}", f"pack.dir={packed}"]
        packers = [
            Contender([*command, f"pack.strategy={strategy}"], lambda: shutil.rmtree(packed, ignore_errors=True))
            for strategy in ("concat", "best_fit")
        ]
        tokenizing, *packing = race([self.ours(self.gz, "encode.engine=tokenizers"), *packers], self.rounds)
        for name, timing in zip(("concat", "best_fit"), packing, strict=True):
            report(
                f"{name} / tokenizing with tokenizers",
                timing.seconds / tokenizing.seconds,
                "<= 1.0",
                timing,
                tokenizing,
            )
        fill = json.loads((packed / "tokenmill.json").read_text())["figures"]["splits"]["train"]["fill"]
        report("best_fit's fill at 2048, in percent", 100 * fill, ">= 99")

    def driver(self) -> None:
        self.clear()
        time_once(self.ours(self.copy("one", 1)).command)
        command = [sys.executable, str(HERE / "simulate.py"), str(self.out), "100000"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            megabytes = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
            figures = json.loads(process.stdout.read() if process.stdout else b"")
        report("seconds to plan and publish 100,000 simulated shards", figures["published_seconds"], "<= 60", figures)
        report("the driver's GB", megabytes / 1000, "<= 2")


SECTIONS = ("gigatoken", "peers", "workers", "refresh", "pack", "files", "driver", "tokenizers", "scale")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peers", required=True, help="a Python that has datatrove and tokenizers 0.23")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()
    if not (options.corpus / "gz").is_dir():
        parser.error(f"{options.corpus} has no folder gz. Run: make bench CORPUS=FOLDER")
    compileall.compile_dir(HERE.parents[1] / "pipeline", quiet=1)
    os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    disable_progress_bars()
    print("| Measure | Figure | Target | | Medians |\n| --- | ---: | --- | --- | --- |")
    for section in options.only:
        with tempfile.TemporaryDirectory() as work:
            getattr(Bench(options.corpus.resolve(), Path(work), options.peers, options.rounds), section)()


if __name__ == "__main__":
    main()
