"""Each trainer's files, read as their descriptions say, and by the trainers' own code."""

import gzip
import shutil
import struct
import subprocess
from itertools import chain, pairwise

import numpy as np
import pytest

from pipeline.errors import ConfigError
from pipeline.selection import documents
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec
from tests.support import needs, texts, tiny

pytestmark = pytest.mark.long


def megatron(stem):
    index = stem.with_suffix(".idx").read_bytes()
    lengths = np.frombuffer(index, "<i4", struct.unpack_from("<Q", index, 18)[0], 34)
    return np.split(np.fromfile(stem, "<u2"), np.cumsum(lengths)[:-1])


def nanotron(path):
    ids = np.fromfile(path, "<u2")
    first, count, _ = path.with_suffix(".ds.metadata").read_text().split("\n")
    assert first.endswith("|2")
    assert int(count) == len(ids)
    return [ids[a:b] for a, b in pairwise([0, *np.fromfile(f"{path}.index", "<u8").tolist()])]


def olmo(path):
    lines = gzip.decompress(path.with_suffix(".csv.gz").read_bytes()).split()
    return [np.fromfile(path, "<u2")[slice(*map(int, line.split(b",")))] for line in lines]


def llmc(path):
    ids = np.fromfile(path, "<u2", offset=1024)
    assert np.fromfile(path, "<i4", 256).tolist() == [20240520, 1, len(ids), *[0] * 253]
    return np.split(ids, np.flatnonzero(ids == 1)[:-1] + 1)


READERS = {megatron: "corpus-*.bin", nanotron: "train/*.ds", olmo: "train/*.npy", llmc: "train/*.bin"}


@pytest.fixture(scope="module")
def source(new_mill):
    mill = new_mill()
    for number in range(3):
        mill.write(f"{number}.jsonl", [f"{number} {text}" for text in texts.real(30, 900)])
    mill.run()
    return mill


@pytest.mark.parametrize("read", READERS)
def test_parts_hold_every_document_and_end_near_their_size(source, tmp_path, monkeypatch, read):
    monkeypatch.setattr(documents, "WINDOW", 7000)
    keys = {"export__dir": tmp_path, "export__format": read.__name__, "export__part_tokens": "5k"}
    source.export(**keys)
    parts = [[ids.tolist() for ids in read(path)] for path in sorted(tmp_path.glob(READERS[read]))]
    original = [row["input_ids"] for row in source.rows()]
    found = list(chain(*parts))
    assert sorted(found) == sorted(original)
    assert (found == original) == (read in (megatron, olmo))
    sizes = [sum(map(len, part)) for part in parts]
    assert len(sizes) > 4
    assert all(abs(size - 5000) < max(map(len, original)) for size in sizes[:-1])
    assert source.export(**keys).up_to_date
    assert source.verify(export__dir=tmp_path).ok


def test_the_command_prints_the_trainers_arguments_and_a_new_format_replaces_the_old(source, tmp_path):
    assert f"--data-path {tmp_path}/corpus --split 100,0,0" in source.cli("export", export__dir=tmp_path).stdout
    keys = {"export__dir": tmp_path, "select__validation_fraction": 0.2}
    assert f"--valid-data-path {tmp_path}/corpus_validation" in source.cli("export", **keys).stdout
    assert f"-j '{tmp_path}/validation/*.bin'" in source.cli("export", **keys, export__format="llmc").stdout
    assert not list(tmp_path.glob("corpus*"))


def named_tokenizer(mill, folder):
    """Export for nanotron, and return the name that the files give their tokenizer."""
    mill.export(export__dir=folder, export__format="nanotron")
    return (folder / "train/corpus-00000.ds.metadata").read_text().split("|")[0]


def test_nanotron_exports_of_one_tokenizer_name_its_origin(source, mill, tmp_path):
    mill.write("a.jsonl", ["Another corpus."])
    mill.run(tokenizer__path=source.keys["tokenizer__path"])
    mill.keys["tokenizer__path"] = None
    assert named_tokenizer(source, tmp_path / "a") == str(source.keys["tokenizer__path"])
    assert named_tokenizer(mill, tmp_path / "b") == str(source.keys["tokenizer__path"])
    assert not list(tmp_path.glob("[ab]/tokenizer*"))


def test_a_nanotron_export_names_a_hub_tokenizer_by_its_id(mill):
    needs.tokenizer("pythia")
    mill.write("a.jsonl", ["Some text."])
    mill.run(tokenizer__path=needs.HUB["pythia"], workers=1)
    mill.keys["tokenizer__path"] = None
    assert named_tokenizer(mill, mill.folder / "e") == needs.HUB["pythia"]


def test_a_relative_origin_is_made_absolute_and_never_taken_for_a_hub_id(mill, monkeypatch):
    origin = tiny.save(mill.folder / "model")
    mill.write("a.jsonl", ["Some text."])
    monkeypatch.chdir(mill.folder)
    mill.run(tokenizer__path="model", workers=1)
    mill.keys["tokenizer__path"] = None
    assert named_tokenizer(mill, mill.folder / "a") == str(origin)
    monkeypatch.chdir(mill.out)
    assert (mill.folder / "b" / named_tokenizer(mill, mill.folder / "b") / "tokenizer.json").exists()


@pytest.mark.parametrize("case", ["trained", "borrowed", "added", "one file", "gone", "changed"])
def test_a_tokenizer_that_does_not_load_from_its_origin_goes_with_the_export(mill, case):
    origin = tiny.save(mill.folder / "origin")
    preset = {"tokenizer__path": None, "tokenizer__preset": "chat-roles", "train__vocab_size": 400}
    keys = {
        "trained": preset,
        "borrowed": preset | {"tokenizer__vocabulary": origin, "train__vocab_size": 292},
        "added": {"tokenizer__path": origin, "train__add_tokens": ["<|new|>"]},
        "one file": {"tokenizer__path": origin / "tokenizer.json", "encode__eos_token": "</s>"},
    }
    mill.write("a.jsonl", texts.real(20, 900))
    mill.run(**keys.get(case, {"tokenizer__path": origin}))
    if case in ("gone", "changed"):
        shutil.rmtree(origin)
    if case == "changed":
        tiny.save(origin, tiny.files(5))
    mill.keys["tokenizer__path"] = None
    name = named_tokenizer(mill, mill.folder / "a")
    assert name.startswith("tokenizer-")
    assert named_tokenizer(mill, mill.folder / "b") == name
    assert mill.verify(export__dir=mill.folder / "a").ok
    copy = shutil.copytree(mill.folder / "a", mill.folder / "copy")
    assert Spec.merge(read_files(str(copy / name))).vocab == Spec.merge(read_files(str(mill.out / "tokenizer"))).vocab
    mill.export(export__dir=mill.folder / "a", export__format="olmo")
    assert not list(mill.folder.glob("a/tokenizer-*/*"))


READ_BY_THEM = {
    "nanotron": """
from datatrove.utils.dataset import DatatroveFolderDataset
rows = DatatroveFolderDataset("train", seq_len=63, token_size=2)
print(*(id for n in range(len(rows)) for id in rows[n]["input_ids"].tolist()))
""",
    "olmo": """
import glob, numpy
from olmo_core.data import NumpyFSLDataset
from olmo_core.data.utils import iter_document_indices
paths = sorted(glob.glob("train/*.npy"))
for path in paths:
    by_eos = list(iter_document_indices(path, eos_token_id=1, dtype=numpy.uint16, use_array_if_local=True))
    assert by_eos == list(iter_document_indices(path, use_array_if_local=False))
rows = NumpyFSLDataset(*paths, sequence_length=64, pad_token_id=0, eos_token_id=1, vocab_size=1000, dtype=numpy.uint16)
print(*(id for n in range(len(rows)) for id in rows[n]["input_ids"].tolist()))
""",
}


@pytest.mark.heavy
@pytest.mark.parametrize("read", [nanotron, olmo])
def test_the_trainers_own_reader_gives_our_ids(source, tmp_path, read):
    source.export(export__dir=tmp_path, export__format=read.__name__, export__part_tokens="9k")
    parts = [np.concatenate(read(path)).tolist() for path in sorted(tmp_path.glob(READERS[read]))]
    python = needs.environment("heavy", "test-heavy")
    theirs = subprocess.check_output([python, "-c", READ_BY_THEM[read.__name__]], cwd=tmp_path)
    assert list(map(int, theirs.split())) == [id for ids in parts for id in ids[: len(ids) // 64 * 64]]


def test_an_unknown_format_is_refused_with_the_known_ones(source, tmp_path):
    with pytest.raises(ConfigError, match="megatron, nanotron, olmo, llmc"):
        source.export(export__dir=tmp_path / "exported", export__format="megatrn")
    assert not (tmp_path / "exported").exists()
