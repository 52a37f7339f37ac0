"""Borrowing a vocabulary moves no id, unless the config declares that id for another token."""

import pytest

from pipeline.errors import TokenizerError
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.reachability import unreachable_entries
from pipeline.tokenizer.spec import Spec
from tests.support import needs, oracle, tiny

MARKERS = ["<|im_start|>", "<|im_end|>"]


def load(folder):
    return Spec.merge(read_files(str(folder)))


def borrowed(mill, donor, config, model_config=None, **keys):
    files = {"tokenizer_config.json": config} | ({"config.json": model_config} if model_config else {})
    mill.train(tokenizer__path=tiny.save(mill.folder / "config", files), tokenizer__vocabulary=donor, **keys)
    return load(mill.out / "tokenizer")


def declaring(**ids):
    decoder = {str(id): {"content": f"<{name}>", "special": True} for name, id in ids.items()}
    return {"eos_token": "</s>", "added_tokens_decoder": decoder}


@pytest.mark.parametrize("vocab_size", [272, 320])
def test_a_size_that_holds_the_donor_cuts_nothing(mill, tiny_tokenizer, vocab_size):
    spec = borrowed(mill, tiny_tokenizer, {"eos_token": "<end>"}, {"vocab_size": vocab_size})
    assert spec.vocab == load(tiny_tokenizer).vocab | {"<end>": 272}


def test_chat_markers_are_appended_to_gpt2(mill):
    config = {"eos_token": "<|endoftext|>", "additional_special_tokens": MARKERS}
    spec = borrowed(mill, needs.tokenizer("gpt2"), config)
    assert spec.vocab == load(needs.tokenizer("gpt2")).vocab | {"<|im_start|>": 50257, "<|im_end|>": 50258}
    assert [entry["token"] for entry in mill.json("tokenizer/new_tokens")] == MARKERS


def test_a_model_that_is_no_bpe_can_be_appended_to(mill):
    spec = borrowed(mill, needs.tokenizer("bert"), {"sep_token": "[SEP]", "additional_special_tokens": MARKERS})
    assert spec.vocab == load(needs.tokenizer("bert")).vocab | {"<|im_start|>": 30522, "<|im_end|>": 30523}


@pytest.mark.parametrize(
    ("declared", "changed"),
    [
        ({"new": 272}, {"<new>": 272}),
        ({"new": 103}, {"<new>": 103, "a": 272}),
        ({"new": 264}, {"<new>": 264, "Ġthe": 272}),
        ({"new": 271}, {"<new>": 271, "    ": 272}),
        ({"pad": 103}, {"<pad>": 103, "a": 2}),
    ],
)
def test_only_the_token_whose_id_is_declared_gives_way(mill, tiny_tokenizer, declared, changed):
    spec = borrowed(mill, tiny_tokenizer, declaring(**declared))
    assert spec.vocab == load(tiny_tokenizer).vocab | changed
    assert spec.compiled.encode("a the    ") == [spec.vocab[token] for token in ("a", "Ġthe", "    ")]


def test_an_id_beyond_a_gap_is_refused(mill, tiny_tokenizer):
    with pytest.raises(TokenizerError, match="fills only 273 of the 301 entries"):
        borrowed(mill, tiny_tokenizer, declaring(new=300))


def test_a_smaller_size_leaves_out_the_last_merges(mill, tiny_tokenizer):
    spec = borrowed(mill, tiny_tokenizer, {"eos_token": "<end>"}, train__vocab_size=266)
    kept = {token: id for token, id in load(tiny_tokenizer).vocab.items() if id < 265}
    assert spec.vocab == kept | {"<end>": 265}


@pytest.mark.parametrize("name", ["gpt2", pytest.param("llama3", marks=pytest.mark.slow)])
def test_a_preset_moves_only_the_ids_that_it_declares(mill, name):
    mill.write("a.jsonl", ["Hello, world!\n    Bye"])
    mill.run(tokenizer__path=None, tokenizer__vocabulary=needs.tokenizer(name))
    donor, spec = load(needs.tokenizer(name)), load(mill.out / "tokenizer")
    moved = [
        id for token, id in donor.model_vocab.items() if token not in spec.added and spec.vocab.get(token, id) != id
    ]
    assert moved == list(range(7))
    assert not [entry for entry in unreachable_entries(spec) if "ĠĠ" not in entry[1]]
    (answer,) = oracle.ask("auto", folders=[mill.out / "tokenizer"], texts=mill.texts())
    assert answer["ids"] == [mill.rows()[0]["input_ids"][:-1]]
