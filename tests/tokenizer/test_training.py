"""Training a new vocabulary: its split, its sample, and what an output keeps."""

import json
import random
import shutil
import unicodedata

import pytest

from pipeline.errors import ConfigError, RefusedError, TokenizerError
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText
from pipeline.tokenizer.vocabulary.splits import PATTERNS, named_pre_tokenizer, split_step
from tests.support import formats, oracle, texts, tiny
from tests.support.needs import ROOT

HINDI = "हिन्दी भारत की राजभाषा है और किताबें पढ़ना अच्छा लगता है"
CORPUS = [*texts.real(6), *[f"{HINDI} 2024 Café cafe\u0301 getName();\n"] * 200]
PRESET = {"tokenizer__path": None, "tokenizer__preset": "chat-roles", "train__vocab_size": 700}
BYTES = tiny.BYTE_LEVEL | {"use_regex": False}
DIGITS = {"type": "Digits", "individual_digits": True}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def skeleton(mill, **fields):
    """The keys that train a tokenizer.json with these fields and no vocabulary."""
    model = {"type": "BPE", "vocab": {}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [tiny.added(0, "</s>")], "model": model} | fields
    folder = tiny.save(mill.folder / "skeleton", {"tokenizer.json": tokenizer})
    return {"tokenizer__path": folder, "tokenizer__vocabulary": "train", "train__vocab_size": 700}


def saved(mill):
    return Spec.merge(read_files(str(mill.out / "tokenizer")))


def entries(mill):
    spec = saved(mill)
    return {TokenText(spec).of(token) for token in spec.model_vocab}


@pytest.mark.parametrize(
    ("split", "learned", "not_learned"),
    [
        (None, {" भारत", "202", "();\n", "Name"}, {" getName"}),
        ("o200k", {" भारत", "202", "();\n", "Name"}, {" getName"}),
        ("qwen", {" भारत", "();\n", " getName"}, {"20", "202"}),
        ("llama3", {"202", "();\n", " getName"}, {" भारत"}),
        ("gpt2", {" 2024", " getName"}, {" भारत", "();\n"}),
    ],
)
def test_each_split_learns_its_own_words_and_gets_the_fast_engine(mill, caplog, split, learned, not_learned):
    mill.write("a.jsonl", CORPUS)
    mill.run(**PRESET, train__split=split)
    assert learned <= entries(mill)
    assert not not_learned & entries(mill)
    assert mill.json("manifest")["engine"]["name"] == "gigatoken"
    assert mill.texts() == CORPUS
    assert ("cuts words at vowel signs" in caplog.text) == (" भारत" in not_learned)


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer", "learned", "not_learned"),
    [
        ("NFC", named_pre_tokenizer("o200k"), {" café"}, {" cafe\u0301"}),
        ("Lowercase", None, {" getname", " भारत"}, {" Café"}),
        (None, sequence(DIGITS, tiny.BYTE_LEVEL), {" getName"}, {"20", " 2"}),
        (None, sequence(split_step(r"\p{N}{2}|\S+?(?=\s)"), BYTES), {"20", "24", "getName();"}, {"2024"}),
    ],
)
def test_a_tokenizer_is_trained_with_its_own_steps(mill, normalizer, pre_tokenizer, learned, not_learned):
    mill.write("a.jsonl", CORPUS)
    normalizer = normalizer and {"type": normalizer}
    mill.train(**skeleton(mill, normalizer=normalizer, pre_tokenizer=pre_tokenizer))
    assert learned <= entries(mill)
    assert not not_learned & entries(mill)
    assert saved(mill).stored["normalizer"] == normalizer
    assert saved(mill).stored["pre_tokenizer"] == (pre_tokenizer or named_pre_tokenizer("o200k"))


def test_both_ways_of_finding_words_learn_the_same(new_mill):
    def merges(pattern):
        mill = new_mill()
        mill.write("a.jsonl", CORPUS)
        mill.train(**skeleton(mill, normalizer={"type": "NFC"}, pre_tokenizer=sequence(split_step(pattern), BYTES)))
        return saved(mill).merges.pairs()

    assert merges(PATTERNS["o200k"]) == merges(f"(?:{PATTERNS['o200k']})")


def test_the_split_of_a_file_outranks_the_key_and_that_of_a_preset_does_not(new_mill, caplog):
    own, preset = new_mill(), new_mill()
    for mill in (own, preset):
        mill.write("a.jsonl", CORPUS)
    own.train(**skeleton(own, pre_tokenizer=tiny.BYTE_LEVEL), train__split="qwen")
    assert saved(own).stored["pre_tokenizer"] == tiny.BYTE_LEVEL
    assert "train.split has no effect" in caplog.text
    preset.train(**PRESET | {"tokenizer__preset": "byte-bpe"}, train__split="qwen")
    assert saved(preset).stored["pre_tokenizer"] == named_pre_tokenizer("qwen")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}}, "the pre-tokenizer Metaspace"),
        ({"pre_tokenizer": BYTES}, "a pre-tokenizer that does not split"),
        ({"normalizer": {"type": "Prepend", "prepend": "▁"}}, "SentencePiece's mark"),
        ({"model": {"type": "Unigram", "vocab": []}}, "a Unigram model"),
    ],
)
def test_a_skeleton_that_we_cannot_train_is_refused(mill, fields, named):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(TokenizerError, match=rf"(?s){named}.*tokenizer.vocabulary=PATH"):
        mill.run(**skeleton(mill, **fields))


def test_train_without_a_task_names_the_keys_that_suit_the_tokenizer(mill):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(ConfigError, match=r"(?s)has a vocabulary.*train\.add_tokens or train\.extend"):
        mill.train()
    with pytest.raises(ConfigError, match=r"(?s)has no vocabulary.*Add tokenizer\.vocabulary=train"):
        mill.train(**skeleton(mill) | {"tokenizer__vocabulary": None})
    with pytest.raises(TokenizerError, match="not valid JSON"):
        mill.train(tokenizer__path=tiny.save(mill.folder / "broken", {"tokenizer.json": "{"}))


def test_held_out_text_takes_as_few_tokens_as_with_the_trainer_of_tokenizers(mill):
    words = texts.prose()
    documents = [" ".join(words[start : start + 200]) for start in range(0, len(words), 200)]
    mill.write("a.jsonl", documents[::2])
    mill.train(**skeleton(mill) | {"train__vocab_size": 2001})
    theirs = oracle.ask("train", pattern=PATTERNS["o200k"], size=2000, texts=documents[::2], held_out=documents[1::2])
    ours = len(saved(mill).compiled.encode_batch(documents[1::2], as_text=True).values)
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("by", ["folder", "language"])
def test_balancing_gives_a_small_language_more_entries(new_mill, by):
    def greek_entries(**keys):
        rng = random.Random(0)
        greek = [" ".join(rng.choices(["και", "είναι", "γλώσσα", "κόσμος", "θάλασσα"], k=100))]
        mill = new_mill()
        for language, documents in (("en", texts.real(40)), ("el", greek)):
            mill.write(f"{language}/a.jsonl", formats.lines({"text": text, "language": language} for text in documents))
        mill.train(**PRESET, **keys)
        return {text for text in entries(mill) if "GREEK" in unicodedata.name(text[-1], "")}

    assert " θάλασσα" not in greek_entries()
    assert " θάλασσα" in greek_entries(train__balance_by=by)


@pytest.mark.parametrize("key", [{"train__split": "qwen"}, {"train__balance_by": "folder"}, {"train__sample_mb": 64}])
def test_other_settings_do_not_replace_a_vocabulary_unasked(mill, key):
    mill.write("a.jsonl", CORPUS)
    mill.run(**PRESET)
    with pytest.raises(RefusedError, match=next(iter(key)).replace("__", ".")):
        mill.run(**PRESET, **key)


def test_a_vocabulary_of_an_earlier_release_is_kept_unless_another_is_asked_for(mill):
    shutil.copytree(ROOT / "tests/fixtures/format-1-derived/output", mill.out)
    mill.write("a.jsonl", CORPUS)
    mill.keys |= PRESET | {"train__vocab_size": 320}
    for keys in ({}, {"train__split": "gpt2"}, {"train__sample_mb": 64}, {"output__rebuild": True}):
        assert not mill.train(**keys).trained
    for keys in ({"train__split": "o200k"}, {"train__sample_mb": 1000}, {"train__balance_by": "folder"}):
        with pytest.raises(RefusedError):
            mill.train(**keys)


def test_added_tokens_join_those_of_a_preset(mill):
    mill.write("a.jsonl", CORPUS)
    assert mill.train(**PRESET, train__add_tokens=["<|mine|>"]).entries == 700
    assert saved(mill).special["<|mine|>"] == 20
    assert (
        "<|mine|>"
        in json.loads((mill.out / "tokenizer/tokenizer_config.json").read_text())["additional_special_tokens"]
    )
