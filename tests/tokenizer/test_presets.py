"""The five presets, from their files to rows and statistics."""

import json
import shutil

import pytest

import pipeline
from pipeline.config import CONF_DIR
from pipeline.errors import RefusedError, TokenizerError
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec
from tests.support import needs, oracle, texts, tiny
from tests.support.mill import configure, read_table
from tests.support.parity import assert_engines_agree

PRESETS = ["multitask-102k", "chat-roles", "whitespace-32k", "dialog-102k", "byte-bpe"]
SMALL = {"tokenizer__path": None, "tokenizer__preset": "chat-roles", "train__vocab_size": 600}


def declared(name):
    text = (CONF_DIR / f"presets/{name}.json").read_text()
    return json.loads(text[text.index("{") :])


@pytest.fixture(scope="module")
def trained(new_mill):
    """Each preset at its full size. Numbered words make a corpus that is rich enough, and quick to learn."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [f" {a}{b}{c}{d}" for a in letters for b in letters for c in letters for d in letters[:7]]
    mills = {}
    for name in PRESETS:
        mill = mills[name] = new_mill(None)
        mill.keys["tokenizer__preset"] = name
        mill.write("a.jsonl", [*texts.real(), *texts.awkward(100)])
        mill.write("b.jsonl", ["".join(words[start::40]) * 2 for start in range(40 if "102k" in name else 10)])
        mill.run()
    return mills


def vocabulary(mill):
    tokenizer = json.loads((mill.out / "tokenizer/tokenizer.json").read_text())
    return tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}


@pytest.mark.xdist_group("presets")
@pytest.mark.slow
class TestAtFullSize:
    @pytest.mark.parametrize("name", PRESETS)
    def test_it_validates_round_trips_and_has_its_size(self, trained, name):
        mill, size = trained[name], 102_400 if "102k" in name else 32_000
        assert sorted(vocabulary(mill).values()) == list(range(size))
        assert set(tiny.ALPHABET) <= set(vocabulary(mill))
        assert pipeline.validate(configure(tokenizer__path=mill.out / "tokenizer")).ok
        dtype = read_table(mill.out).schema.field("input_ids").type.value_type
        assert dtype == ("uint32" if size > 2**16 else "uint16")
        prefix = "<s>" if name == "byte-bpe" else ""
        given = [*texts.real(), *texts.awkward(100)]
        assert mill.texts()[: len(given)] == [prefix + text for text in given]

    @pytest.mark.parametrize("name", PRESETS)
    def test_both_engines_agree(self, trained, name):
        assert_engines_agree(trained[name].out / "tokenizer")

    def test_autotokenizer_gives_the_same_ids_and_roles(self, trained):
        given = [*texts.real(), *texts.awkward(100)]
        answers = oracle.ask("auto", folders=[mill.out / "tokenizer" for mill in trained.values()], texts=given)
        for (name, mill), answer in zip(trained.items(), answers, strict=True):
            start = int(name == "byte-bpe")
            assert [row["input_ids"][start:-1] for row in mill.rows()[: len(given)]] == answer["ids"]
            assert answer["size"] == len(vocabulary(mill))
            assert answer["roles"] == mill.json("validation")["roles"]
            for key, token in declared(name).items():
                if key.endswith("_token") and isinstance(token, str):
                    assert answer["roles"][key.removesuffix("_token")] == token

    def test_multitask_has_its_specials_in_listed_order(self, trained):
        listed = declared("multitask-102k")["additional_special_tokens"]
        assert (len(listed), len(set(listed))) == (120, 118)
        entries = vocabulary(trained["multitask-102k"])
        assert [entries[token] for token in dict.fromkeys(listed)] == list(range(118))

    @pytest.mark.parametrize("name", ["chat-roles", "whitespace-32k"])
    def test_declared_ids_and_flags_hold(self, trained, name):
        stored = json.loads((trained[name].out / "tokenizer/tokenizer.json").read_text())["added_tokens"]
        assert {str(token.pop("id")): token for token in stored} == declared(name)["added_tokens_decoder"]

    def test_no_entry_is_wasted_on_a_run_that_added_tokens_shadow(self, trained):
        entries = vocabulary(trained["whitespace-32k"])
        assert [entries[" " * run] for run in range(2, 30)] in ([*range(31972, 32000)], [*range(31999, 31971, -1)])
        assert not [token for token in entries if "ĠĠ" in token]

    def test_dialog_keeps_inserted_and_found_apart(self, trained, mill):
        mill.write("a.jsonl", ["one <s> two", "three"])
        folder = trained["dialog-102k"].out / "tokenizer"
        tokens = mill.run(tokenizer__path=folder, encode__special_tokens="match").stats["special_tokens"]
        first = tokens[0]
        assert (len(tokens), first["token"], first["roles"]) == (110, "<s>", ["bos", "eos", "unk"])
        assert (first["inserted"], first["from_text"], first["literals"]) == (2, 1, 1)

    def test_byte_bpe_keeps_its_steps_and_frames_pairs(self, trained, mill):
        folder = trained["byte-bpe"].out / "tokenizer"
        stored, original = json.loads((folder / "tokenizer.json").read_text()), declared("byte-bpe")
        for key in ("added_tokens", "pre_tokenizer", "post_processor"):
            assert stored[key] == original[key]
        mill.write("a.jsonl", '{"text": "a", "second": "b"}')
        mill.run(tokenizer__path=folder, corpus__pair_field="second")
        a, b = (stored["model"]["vocab"][letter] for letter in "ab")
        assert mill.rows()[0]["input_ids"] == [0, a, 3, b, 1]
        assert mill.rows()[0]["token_type_ids"] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_the_file_as_received(name):
    (received,) = needs.shared(f"reference-configs/{name}").iterdir()
    assert received.read_bytes() == (CONF_DIR / f"presets/{name}.json").read_bytes()


@pytest.mark.parametrize("name", ["dialog-102k", "byte-bpe"])
def test_a_file_under_any_name_trains_as_its_preset_does(mill, tmp_path, name):
    mill.write("a.jsonl", texts.real())
    renamed = shutil.copy(CONF_DIR / f"presets/{name}.json", tmp_path / "received (1).txt")
    mill.run(tokenizer__path=renamed, tokenizer__vocabulary="train", train__vocab_size=600)
    assert mill.result() == mill.from_scratch(**SMALL | {"tokenizer__preset": name})


def test_training_does_not_depend_on_sharding_and_does_on_the_seed(new_mill):
    def learned(shards, seed):
        mill = new_mill()
        for number in range(shards):
            mill.write(f"{number}.jsonl", texts.real(40)[number::shards])
        assert mill.train(**SMALL, train__sample_mb=0.05, train__seed=seed).entries == 600
        return vocabulary(mill)

    assert learned(1, 0) == learned(5, 0) != learned(1, 1)


def test_a_refresh_never_retrains(mill):
    mill.write("a.jsonl", texts.real())
    assert mill.train(**SMALL).trained
    before = vocabulary(mill)
    mill.write("b.jsonl", ["zqzq xkxk " * 5000])
    assert not mill.train(**SMALL).trained
    mill.run(**SMALL)
    mill.write("a.jsonl", ["other"])
    shutil.rmtree(mill.out / "vocabularies")
    assert mill.run(**SMALL).made == 1
    assert vocabulary(mill) == before
    with pytest.raises(RefusedError, match=r"train.vocab_size: saved 600, present 280"):
        mill.run(**SMALL | {"train__vocab_size": 280})


def test_a_corpus_too_small_gets_the_numbers(mill):
    mill.write("a.jsonl", ["a few words"])
    with pytest.raises(TokenizerError, match=r"(?s)too small for 600 entries: .* 11 bytes .*train.vocab_size=2\d\d"):
        mill.run(**SMALL)


def test_a_size_that_contradicts_the_declared_ids_is_refused(mill):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(TokenizerError, match=r"(?s)600 entries .* up to 31999.*at least 32000"):
        mill.run(**SMALL | {"tokenizer__preset": "whitespace-32k"})


def test_a_config_alone_does_not_train_unasked(mill):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(TokenizerError, match="tokenizer.vocabulary=train"):
        mill.run(tokenizer__path=CONF_DIR / "presets/chat-roles.json")


def test_a_borrowed_vocabulary_is_renumbered_around_the_declared_ids(mill):
    mill.write("a.jsonl", ["if x:\n        the end"])
    mill.run(tokenizer__path=None, tokenizer__vocabulary=needs.tokenizer("gpt2"))
    entries = vocabulary(mill)
    assert sorted(entries.values()) == list(range(32_000))
    assert {entries[" " * 8], entries["Ġend"]} <= set(mill.rows()[0]["input_ids"])
    assert mill.texts() == ["if x:\n        the end"]


def test_a_borrowed_vocabulary_that_fits_keeps_its_ids(mill, tmp_path, tiny_tokenizer):
    mill.write("a.jsonl", ["in the end"])
    config = tiny.save(tmp_path / "config", {"tokenizer_config.json": {"eos_token": "<pad>"}})
    mill.run(tokenizer__path=config, tokenizer__vocabulary=tiny_tokenizer)
    ids = Spec.merge(read_files(str(tiny_tokenizer))).compiled.encode("in the end")
    assert mill.rows()[0]["input_ids"] == [*ids, tiny.PAD]


def test_a_borrowed_vocabulary_that_cannot_fit_is_refused(mill, tiny_tokenizer):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(TokenizerError, match="fills only .* of the 32,000 entries"):
        mill.run(tokenizer__path=None, tokenizer__vocabulary=tiny_tokenizer)
    with pytest.raises(TokenizerError, match="special-token-not-in-vocabulary"):
        mill.run(**SMALL | {"train__vocab_size": None}, tokenizer__vocabulary=needs.tokenizer("bert"))
