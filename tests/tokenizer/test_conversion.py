"""Each remedy for a vocabulary in another form is run as it is written, and gives the ids of the form's own library."""

import base64
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import needs, texts

pytestmark = pytest.mark.slow
PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEXTS = [*texts.real(3), " lead,  naïve\n\n日本語😀\t\t12345"]


def python(code, **names):
    script = "".join(f"{name} = {value!r}\n" for name, value in names.items()) + code
    return subprocess.check_output([needs.environment("oracle", "test"), "-c", script], text=True)


def mistral_file(name):
    return Path(python("import mistral_common; print(mistral_common.__path__[0])").strip()) / "data" / name


def converted(mill, file, **names):
    remedies = {mill.validate(tokenizer__path=place).findings[0].remedy for place in (file, file.parent)}
    (remedy,) = remedies
    new = mill.folder / "new"
    python(re.search("`(from .*?)`", remedy)[1], FILE=str(file), FOLDER=str(file.parent), NEW_FOLDER=str(new), **names)
    mill.write("a.jsonl", TEXTS)
    assert "encode.bos=true" in remedy
    mill.run(tokenizer__path=new, encode__bos=True)
    return [row["input_ids"] for row in mill.rows()]


@pytest.fixture
def folder(mill):
    (mill.folder / "given").mkdir()
    return mill.folder / "given"


def test_tekken(mill, folder):
    file = Path(shutil.copy(mistral_file("tekken_240911.json"), folder / "tekken.json"))
    code = "from mistral_common.tokens.tokenizers.tekken import Tekkenizer; t = Tekkenizer.from_file(FILE)\n"
    code += "print([t.encode(text, True, True) for text in TEXTS])"
    assert converted(mill, file) == json.loads(python(code, FILE=str(file), TEXTS=TEXTS))


def test_sentencepiece(mill, folder):
    file = Path(shutil.copy(mistral_file("tokenizer.model.v1"), folder / "tokenizer.model"))
    code = "import sentencepiece as s; print(s.SentencePieceProcessor(FILE).encode(TEXTS, add_bos=True, add_eos=True))"
    assert converted(mill, file) == json.loads(python(code, FILE=str(file), TEXTS=TEXTS))


@pytest.mark.parametrize("name", ["a.tiktoken", "tokenizer.model"])
def test_tiktoken(mill, folder, name):
    vocab = json.loads(mistral_file("tekken_240911.json").read_text())["vocab"][:5000]
    (folder / name).write_text("".join(f"{entry['token_bytes']} {entry['rank']}\n" for entry in vocab))
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in vocab}
    code = "import tiktoken; e = tiktoken.Encoding('e', pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens={})\n"
    code += "print([[5000, *e.encode(text), 5002] for text in TEXTS])"
    names = {"SPECIAL_TOKENS": ["<|b|>", "<|gap|>", "<|e|>"], "BOS": "<|b|>", "EOS": "<|e|>", "PATTERN": PATTERN}
    assert converted(mill, folder / name, **names) == json.loads(
        python(code, PATTERN=PATTERN, RANKS=ranks, TEXTS=TEXTS)
    )
