"""Undoing the markers gives back every character."""

import itertools
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import MixSource
from pipeline.errors import ConfigError
from pipeline.tokenizer.library import compile_tokenizer
from tests.support import needs, texts, tiny
from tests.support.mill import read_table

MARKERS, PREFIX, SUFFIX, MIDDLE = tiny.SPECIALS[3:], 3, 4, 5
TEXTS = [*texts.real(20, 400), "é漢🙂 " * 40, "a </s> b <|user|>", "x"]


@pytest.fixture(scope="module")
def source(new_mill):
    mill = new_mill()
    mill.write("a.jsonl", TEXTS)
    mill.run()
    return mill


def infilled(mill, folder, **keys):
    keys = {"pack__strategy": "none", "pack__fim_rate": 1, "pack__fim_tokens": MARKERS} | keys
    figures = mill.pack(pack__dir=folder, **keys).figures["splits"]["train"]
    rows = read_table(folder / "train").to_pylist()
    borders = (itertools.pairwise([0, *itertools.accumulate(row["seq_lengths"])]) for row in rows)
    return figures, rows, [row["input_ids"][a:b] for row, own in zip(rows, borders, strict=True) for a, b in own]


def undone(ids, markers=(PREFIX, SUFFIX, MIDDLE)):
    """In both orders, the text is what follows PREFIX, then what follows MIDDLE, then the suffix."""
    if markers[0] not in ids:
        return ids
    prefix, suffix, middle = map(ids.index, markers)
    return ids[:prefix] + ids[prefix + 1 : suffix] + ids[middle + 1 : -1] + ids[suffix + 1 : middle] + ids[-1:]


def spelled(ids):
    vocabulary = [*[""] * len(tiny.SPECIALS), *tiny.ALPHABET, *map("".join, tiny.MERGES), "ĠĠĠĠ"]
    return "".join(vocabulary[id] for id in ids)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    length=st.integers(32, 600),
    rate=st.sampled_from([0.5, 1]),
    spm=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 9),
)
def test_pieces_fit_their_rows_and_keep_their_text(source, tmp_path_factory, length, rate, spm, seed):
    keys = {"pack__strategy": "best_fit", "pack__length": length, "pack__fim_spm_rate": spm, "pack__seed": seed}
    folder = tmp_path_factory.mktemp("fim")
    figures, rows, pieces = infilled(source, folder, pack__fim_rate=rate, workers=2, **keys)
    assert rows == infilled(source, tmp_path_factory.mktemp("fim"), pack__fim_rate=rate, workers=1, **keys)[1]
    assert max(len(row["input_ids"]) for row in rows) <= length
    rearranged = [piece for piece in pieces if PREFIX in piece]
    assert len(rearranged) == figures["fim"] > 0
    assert all(piece[-1] == tiny.EOS for piece in rearranged)
    assert rate < 1 or figures["fim"] + figures["fim_skipped"] == len(pieces)
    assert spm < 1 or all(piece[:2] == [PREFIX, SUFFIX] for piece in rearranged)
    (index,) = (pa.ipc.open_stream(path).read_all().to_pylist() for path in (folder / "index").iterdir())
    found = {}
    for entry, piece in sorted(zip(index, pieces, strict=True), key=lambda pair: pair[0]["start"]):
        found[entry["row"]] = found.get(entry["row"], "") + spelled(undone(piece))
    assert found == {row["row"]: spelled(row["input_ids"]) for row in source.rows()}


def test_each_copy_is_split_differently_and_inside_tokens_too(mill, tmp_path):
    mill.write("a.jsonl", [" the" * 100])
    mill.run()
    _, _, pieces = infilled(mill, tmp_path / "fim", mix__sources={"a": MixSource(dir=mill.out, epochs=4)})
    assert len(set(map(tuple, pieces))) == 4
    assert max(map(len, pieces)) > 100 + 3 + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "given", "markers"),
    [
        ("wizardcoder", [], ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]),
        ("deepseek-coder-finetune", [], ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]),
        ("tinyllama-v1.1", ["<0x01>", "<0x02>", "<0x03>"], ["<0x01>", "<0x02>", "<0x03>"]),
    ],
)
def test_real_tokenizers_gain_no_space_and_lose_none(mill, name, given, markers):
    mill.write("a.jsonl", TEXTS[:-2])
    mill.keys["tokenizer__path"] = needs.tokenizer(name)
    mill.run()
    figures, _, pieces = infilled(mill, mill.folder / "fim", pack__fim_tokens=given, pack__shuffle=False)
    stored = json.loads((mill.out / "tokenizer/tokenizer.json").read_text())
    tokenizer = compile_tokenizer(stored)
    vocabulary = stored["model"]["vocab"] | {token["content"]: token["id"] for token in stored["added_tokens"]}
    assert figures["fim"] == len(pieces)
    for piece, row in zip(pieces, mill.rows(), strict=True):
        assert tokenizer.decode(undone(piece, [vocabulary[m] for m in markers])) == tokenizer.decode(row["input_ids"])


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ({"pack__strategy": "concat"}, "would cut"),
        ({"pack__fim_tokens": []}, "no known fill-in-the-middle markers"),
        ({"pack__fim_tokens": ["<s>", "<pad>", "<absent>"]}, "no <absent>"),
        ({"pack__fim_tokens": ["<s>", "<s>", "<pad>"]}, "three different"),
    ],
)
def test_what_cannot_work_is_refused(source, tmp_path, keys, shown):
    with pytest.raises(ConfigError, match=shown):
        infilled(source, tmp_path, **keys)
