"""What all measurements share: `Bench`, which builds the commands to time, and `report`, which prints a result.

A measurement asks its `Bench` for contenders, races them, and reports a ratio:

    ours, bare = race([bench.ours(corpus), bench.rival("bare_gigatoken", corpus)], bench.rounds)
    report_ratio("our time / bare gigatoken's", ours, bare, "<= 1.0")
"""

import compileall
import gzip
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from huggingface_hub import snapshot_download
from timing import Contender, Timing, range_of, time_once

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
GPT2 = "openai-community/gpt2"
TOKENMILL = [sys.executable, "-m", "pipeline"]


@dataclass
class Bench:
    """The inputs and the scratch folder of one measurement. Every command that it builds uses two workers."""

    # Manuals and source code. The same documents are in the subfolders gz, jsonl, zst and parquet.
    corpus: Path
    # Prose in gzipped JSON Lines. The subfolder `once` has each text once, `prose` has it several times over, and
    # `short` has it with one line to a document.
    prose: Path
    tokenizer_folders: list[Path]
    # The commit of an earlier tokenmill to compare with.
    baseline: str
    # An empty folder, which is deleted after the measurement.
    work: Path
    # The interpreter of an environment that has transformers and datatrove, which need an older `tokenizers`.
    oracle_python: str
    rounds: int

    @property
    def gzip_corpus(self) -> Path:
        return self.corpus / "gz"

    @property
    def long_prose(self) -> Path:
        return self.prose / "prose"

    @property
    def short_prose(self) -> Path:
        return self.prose / "short"

    @property
    def out(self) -> Path:
        """The folder that tokenmill and its rivals write their tokens to."""
        return self.work / "out"

    def clear_output(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)

    def ours(
        self, corpus: Path, *keys: str, tokenizer: str = GPT2, prepare: Callable[[], None] | None = None
    ) -> Contender:
        """Return `tokenmill run` on a corpus. Unless `prepare` is given, each run starts without an output."""
        folders = [
            f"tokenizer.path={self.tokenizer_path(tokenizer)}",
            f"corpus.path={corpus}",
            f"output.dir={self.out}",
        ]
        return Contender([*TOKENMILL, "run", *folders, "workers=2", *keys], prepare or self.clear_output)

    def tokenize(self, corpus: Path, *keys: str, tokenizer: str = GPT2) -> None:
        """Write an output for a measurement to start from. The time does not count."""
        time_once(self.ours(corpus, *keys, tokenizer=tokenizer).command)

    def baseline_run(self, corpus: Path, tokenizer: str = GPT2) -> Contender:
        """Return the same run as `ours`, with the code of the baseline commit."""
        checkout = self.work / "baseline"
        if not checkout.exists():
            subprocess.run(["git", "clone", "--quiet", "--no-checkout", REPOSITORY, checkout], check=True)
            subprocess.run(["git", "-C", checkout, "checkout", "--quiet", self.baseline], check=True)
            compileall.compile_dir(checkout / "pipeline", quiet=1)
        # `python -m pipeline` takes the package from the working directory before the installed one.
        return Contender(["env", "-C", checkout, *self.ours(corpus, tokenizer=tokenizer).command], self.clear_output)

    def derived(self, command: str, *keys: str) -> Contender:
        """Return a `select`, `pack` or `export` into a folder of that name, which is deleted before each run."""
        folder = self.work / command
        words = [*TOKENMILL, command, f"{command}.dir={folder}", "workers=2", *keys]
        return Contender(words, lambda: shutil.rmtree(folder, ignore_errors=True))

    def cold_select(self, output: Path, *keys: str) -> Contender:
        """Return a `select` that cannot reuse the hashes and measures which earlier ones have stored in the output."""
        select = self.derived("select", f"output.dir={output}", *keys)

        def prepare() -> None:
            select.prepare()
            shutil.rmtree(output / "signatures", ignore_errors=True)

        return Contender(select.command, prepare)

    def rival(self, name: str, corpus: Path | None, tokenizer: str = GPT2, python: str = sys.executable) -> Contender:
        """Return the program of this name in rivals.py. Without a corpus it only starts up."""
        tokenizer_file = self.tokenizer_path(tokenizer) / "tokenizer.json"
        shards = shards_of(corpus) if corpus else []
        return Contender([python, HERE / "rivals.py", name, tokenizer_file, self.out, *shards], self.clear_output)

    def tokenizer_path(self, name: str) -> Path:
        """Return a local folder with the tokenizer, so that no contender waits for the Hub.

        A name with a slash is downloaded from the Hub. Any other is looked for in `tokenizer_folders`.
        """
        if "/" in name:
            patterns = ["tokenizer*.json", "*config.json", "special_tokens_map.json"]
            return Path(snapshot_download(name, allow_patterns=patterns))
        for parent in self.tokenizer_folders:
            folder = parent / name
            if (folder / "tokenizer.json").exists():
                return folder
            if folder.is_dir():
                unpacked = self.work / name
                unpacked.mkdir(exist_ok=True)
                (unpacked / "tokenizer.json").write_bytes(gzip.decompress((folder / "tokenizer.json.gz").read_bytes()))
                return unpacked
        raise FileNotFoundError(f"No folder of --tokenizers has {name}.")

    def copy_corpus(self, name: str, shards: int | None = None) -> Path:
        """Copy `gzip_corpus`, or only its first `shards` files, into a new folder below `work`."""
        folder = self.work / name
        folder.mkdir(parents=True)
        for shard in shards_of(self.gzip_corpus)[:shards]:
            shutil.copy(shard, folder)
        return folder

    def prose_sample(self, documents_per_shard: int) -> tuple[Path, int]:
        """Write the start of two shards of prose, for a rival that is too slow for all of it.

        Returns the folder, and the bytes of text in it.
        """
        folder = self.work / "sample"
        folder.mkdir()
        text_bytes = 0
        for shard in shards_of(self.long_prose)[:2]:
            with gzip.open(shard) as file:
                lines = list(islice(file, documents_per_shard))
            text_bytes += sum(len(json.loads(line)["text"].encode()) for line in lines)
            (folder / shard.name).write_bytes(gzip.compress(b"".join(lines)))
        return folder, text_bytes


def shards_of(corpus: Path) -> list[Path]:
    return sorted(corpus.iterdir())


def read_texts(shard: Path, limit: int | None = None) -> list[str]:
    """Return the texts of a gzipped JSON Lines file, or only the first `limit` of them."""
    with gzip.open(shard) as file:
        return [json.loads(line)["text"] for line in islice(file, limit)]


def as_json_lines(texts: Iterable[str]) -> str:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def text_bytes_of(output: Path) -> int:
    """Return the size of the text that an output was made from."""
    return int(json.loads((output / "stats.json").read_text())["text_bytes"])


def print_table_header() -> None:
    print("| Measure | Figure | Target | | Medians and ranges |\n| --- | ---: | --- | --- | --- |")


def report(what: str, figure: float, target: str, *details: object, rounds: Sequence[float] = ()) -> None:
    """Print one row of the table.

    `target` is a bound such as "<= 1.2" or ">= 30", or is empty. `details` are what the figure was computed from.
    `rounds` has the same figure for each single round, and their range is printed beside it.
    """
    verdict = ""
    if target:
        comparison, bound = target.split()
        is_met = figure <= float(bound) if comparison == "<=" else figure >= float(bound)
        verdict = "met" if is_met else "MISSED"
    print_row(what, f"{figure:.2f}{range_of(rounds)}", target, verdict, "; ".join(map(str, details)))


def report_ratio(what: str, numerator: Timing, denominator: Timing, target: str) -> None:
    """Print the ratio of two median times from one race, with the range of that ratio over the rounds."""
    rounds = [above / below for above, below in zip(numerator.rounds, denominator.rounds, strict=True)]
    report(what, numerator.seconds / denominator.seconds, target, numerator, denominator, rounds=rounds)


def print_row(what: str, figure: str = "", target: str = "", verdict: str = "", details: str = "") -> None:
    print(f"| {what} | {figure} | {target} | {verdict} | {details} |", flush=True)
