"""What every measurement starts from: the corpora, a folder to work in, and the contenders."""

import compileall
import gzip
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from timing import Contender

HERE = Path(__file__).resolve().parent
GPT2 = "openai-community/gpt2"
TOKENMILL = [sys.executable, "-m", "pipeline"]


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


@dataclass
class Bench:
    """`corpus` has one text in four formats, and `prose` the folders prose and short. `baseline` is a commit."""

    corpus: Path
    prose: Path
    tokenizers: list[Path]
    baseline: str
    work: Path
    oracle_python: str
    rounds: int

    def __post_init__(self) -> None:
        self.gz, self.out = self.corpus / "gz", self.work / "out"

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)

    def tokenizer(self, name: str) -> Path:
        """A local folder, so that no contender waits for the Hub. A bare name is sought among `tokenizers`."""
        if "/" in name:
            return Path(
                snapshot_download(name, allow_patterns=["tokenizer*.json", "*config.json", "special_tokens_map.json"])
            )
        found = next((folder / name for folder in self.tokenizers if (folder / name).is_dir()), None)
        if found is None:
            raise SystemExit(f"No folder of --tokenizers has {name}.")
        if (found / "tokenizer.json").exists():
            return found
        (self.work / name).mkdir(exist_ok=True)
        (self.work / name / "tokenizer.json").write_bytes(gzip.decompress((found / "tokenizer.json.gz").read_bytes()))
        return self.work / name

    def ours(self, corpus: Path, *keys: str, repo: str = GPT2, prepare: Callable[[], None] | None = None) -> Contender:
        folders = [f"tokenizer.path={self.tokenizer(repo)}", f"corpus.path={corpus}", f"output.dir={self.out}"]
        return Contender([*TOKENMILL, "run", *folders, "workers=2", *keys], prepare or self.clear)

    def earlier(self, corpus: Path, repo: str = GPT2) -> Contender:
        """The same run with the code of the baseline commit."""
        code = self.work / "baseline"
        if not code.exists():
            subprocess.run(["git", "clone", "--quiet", "--no-checkout", HERE.parents[1], code], check=True)
            subprocess.run(["git", "-C", code, "checkout", "--quiet", self.baseline], check=True)
            compileall.compile_dir(code / "pipeline", quiet=1)
        return Contender(["env", "-C", code, *self.ours(corpus, repo=repo).command], self.clear)

    def derived(self, command: str, *keys: str) -> Contender:
        """A `select`, a `pack` or an `export` into a folder that is emptied first."""
        folder = self.work / command
        words = [*TOKENMILL, command, f"{command}.dir={folder}", "workers=2", *keys]
        return Contender(words, lambda: shutil.rmtree(folder, ignore_errors=True))

    def rival(self, name: str, corpus: Path, repo: str = GPT2, python: str = sys.executable) -> Contender:
        tokenizer = f"{self.tokenizer(repo)}/tokenizer.json"
        return Contender([python, HERE / "rivals.py", name, tokenizer, self.out, *sorted(corpus.iterdir())], self.clear)

    def copy(self, name: str, shards: int | None = None) -> Path:
        folder = self.work / name
        folder.mkdir(parents=True)
        for shard in sorted(self.gz.iterdir())[:shards]:
            shutil.copy(shard, folder)
        return folder
