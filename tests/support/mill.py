"""A corpus folder and an output, with short ways to run tokenmill on them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

import pipeline
from pipeline.storage.places import open_storage
from pipeline.tokenizer.library import compile_tokenizer
from tests.support import needs

COMMAND = [sys.executable, "-m", "pipeline"]


def configure(**keys):
    """`corpus__path=...` stands for `corpus.path=...`."""
    config = pipeline.Config()
    for key, value in keys.items():
        section, _, name = key.rpartition("__")
        owner = getattr(config, section) if section else config
        getattr(owner, name)
        setattr(owner, name, str(value) if isinstance(value, Path) else value)
    return config


def cli(*words, **options):
    needs.costly("start other programs")
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=150, **options)


def _heed_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def read_table(folder):
    """The rows as plain pyarrow reads them, by way of state.json."""
    names = [file["filename"] for file in json.loads((folder / "state.json").read_text())["_data_files"]]
    return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(folder / name))).read_all() for name in names)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def data(root):
    """What a reader of the folder gets."""
    storage = open_storage(str(root))
    names = [name for name in storage.files() if name.endswith((".arrow", ".bin", ".idx", ".index"))]
    names = [name for name in names if not name.startswith(".tokenmill")]
    assert names
    return {name: xxhash.xxh3_64_hexdigest(storage.read(name)) for name in names}


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


class Mill:
    def __init__(self, folder, tokenizer):
        self.folder, self.corpus, self.out = folder, folder / "corpus", folder / "out"
        self.corpus.mkdir(parents=True)
        self.environment = {}
        self.keys = {"tokenizer__path": tokenizer, "corpus__path": self.corpus, "output__dir": self.out, "workers": 2}

    def write(self, name, content):
        """Bytes, a string, or a list of texts for JSON Lines."""
        path = self.corpus / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = jsonl(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def config(self, **keys):
        return configure(**self.keys | keys)

    def __getattr__(self, stage):
        if stage.startswith("_"):
            raise AttributeError(stage)
        return lambda **keys: getattr(pipeline, stage)(self.config(**keys))

    def words(self, **keys):
        return [f"{key.replace('__', '.')}={value}" for key, value in (self.keys | keys).items() if value is not None]

    def cli(self, command="run", **keys):
        return cli(command, *self.words(**keys), env=os.environ | self.environment)

    def start(self, command="run", **keys):
        """A real process, in a group of its own as under a shell."""
        needs.costly("start other programs")
        words, pipe, env = [*COMMAND, command, *self.words(**keys)], subprocess.PIPE, os.environ | self.environment
        return subprocess.Popen(
            words, stdout=pipe, stderr=pipe, text=True, start_new_session=True, env=env, preexec_fn=_heed_ctrl_c
        )

    def rows(self, out=None):
        return read_table(out or self.out).to_pylist()

    @property
    def decode(self):
        return compile_tokenizer(self.json("tokenizer/tokenizer")).decode

    def texts(self):
        """The documents, decoded again, without their last token (the EOS)."""
        decode = self.decode
        return [decode(row["input_ids"][:-1], skip_special_tokens=False) for row in self.rows()]

    def json(self, name):
        return json.loads((self.out / f"{name}.json").read_text())

    def rejects(self):
        return [json.loads(line) for line in (self.out / "rejects.jsonl").read_bytes().splitlines()]

    def removed(self, **keys):
        """The rows of removed.parquet, for these keys."""
        folder = self.folder / "selection"
        self.select(select__dir=folder, **keys)
        return pq.read_table(folder / "removed.parquet").to_pylist()

    def receipts(self):
        return list(self.out.glob("parts/*.json"))

    def from_scratch(self, **keys):
        """The rows and statistics of a clean build of the corpus as it is now."""
        out = self.folder / f"scratch-{os.urandom(4).hex()}"
        stats = self.run(**{"output__dir": out, "workers": 1} | keys).stats
        return self.rows(out), timeless(stats)

    def result(self):
        return self.rows(), timeless(self.json("stats"))


def timeless(stats):
    """Statistics without what depends on the previous snapshot."""
    of_the_corpus = [item for item in stats["attention"] if item["topic"] not in ("loss", "damage", "difference")]
    findings = sorted((item["topic"], item["message"], item["advice"]) for item in of_the_corpus)
    return stats | {"change": None, "delivery": None, "attention": findings}


def as_first_released(mill, **changes):
    """Make the current snapshot look as that release would have written it."""
    manifest = {key: value for key, value in mill.json("manifest").items() if key not in ("seal", "encoder", "writer")}
    for path in ("manifest.json", f"snapshots/{manifest['snapshot']:06}/manifest.json"):
        (mill.out / path).write_text(json.dumps(manifest | changes))
