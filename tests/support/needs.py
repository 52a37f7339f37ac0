"""Things from outside the project. Without one a test skips, except in CI, where it fails."""

import atexit
import functools
import gzip
import os
import shutil
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("conf", "docs", "pipeline", "scripts", "tests", "pyproject.toml", "README.md", "Makefile")
HUB = {
    "gpt2": "openai-community/gpt2",
    "roberta": "FacebookAI/roberta-base",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "pythia": "EleutherAI/pythia-70m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
RECENT = ["claude-legacy", "command-r", "deepseek", "gemma", "glm-4.6", "llama3", "nemo", "o200k-harmony", "qwen2"]


def costly(what):
    """Call this before a test does something slow, such as starting a server. `make test-quick` skips the test here."""
    if os.environ.get("TOKENMILL_QUICK_TESTS"):
        pytest.skip(f"make test-quick leaves out tests that {what}")


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(path):
    found = ROOT.parent / "shared" / path
    if not found.exists():
        missing(f"../shared/{path} is not beside this checkout")
    return found


def program(name):
    costly("start other programs")
    return shutil.which(name) or missing(f"{name} is not installed")


def environment(name, target):
    costly("start other programs")
    python = ROOT / ".venvs" / name / "bin/python"
    return python if python.exists() else missing(f".venvs/{name} is missing: run `make {target}`")


@functools.cache
def _download(repo):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=["tokenizer*.json", "*config.json", "special_tokens*.json"]))
    except Exception as error:
        return f"cannot fetch {repo} from the Hub: {error}"


@functools.cache
def _unpacked(name):
    folder = Path(tempfile.mkdtemp(prefix="recent-tokenizer-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    packed = shared(f"recent-tokenizers/{name}/tokenizer.json.gz")
    (folder / "tokenizer.json").write_bytes(gzip.decompress(packed.read_bytes()))
    return folder


def tokenizer(name):
    """The folder of a Hub tokenizer by its short name, or of one in ../shared."""
    costly("load large tokenizers")
    if name in RECENT:
        return _unpacked(name)
    if name not in HUB:
        return shared(f"real-tokenizers/{name}")
    folder = _download(HUB[name])
    return missing(folder) if isinstance(folder, str) else folder
