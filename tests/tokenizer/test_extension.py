"""Adding tokens to a pretrained tokenizer: special ones by name, and ordinary ones that are learned."""

import json
import random
import shutil
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.arrays import Ragged
from pipeline.build.learning import _HeldOut
from pipeline.errors import ConfigError, RefusedError, TokenizerError
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.reachability import unreachable_entries
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText
from pipeline.tokenizer.vocabulary.continued_bpe import continue_training
from tests.support import needs, oracle, texts, tiny
from tests.support.mill import cli, configure

TOOLS = ["<|tool|>", "<|/tool|>"]


def foreign(count, seed=0):
    """Documents of made-up words in Greek letters, and in Ethiopic ones, which most vocabularies lack."""
    rng = random.Random(0)
    syllables = [[a + b for a in "κλμνπρστ" for b in "αεηιοω"], list("ሀለሐመሠረሰሸቀበ")]
    words = ["".join(rng.choices(script, k=rng.randint(2, 4))) for script in syllables for _ in range(150)]
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=40)) + ", 2024.\n" for _ in range(count)]


def load(folder):
    return Spec.merge(read_files(str(folder)))


def assert_is_sound_extension(old, mill, count):
    new, listed = load(mill.out / "tokenizer"), mill.json("tokenizer/new_tokens")
    assert old.vocab.items() <= new.vocab.items()
    assert [entry["id"] for entry in listed] == list(range(old.size, old.size + count))
    assert new.size == old.size + count
    assert not [entry for entry in unreachable_entries(new) if entry[0] >= old.size]
    old_tokens = {id: token for token, id in old.vocab.items()}
    for entry in listed:
        assert new.vocab[entry["token"]] == entry["id"]
        if entry["token"] not in TOOLS:
            spelled = b"".join(TokenText.of_spec(old).bytes_of(old_tokens[id]) for id in entry["pieces"])
            assert spelled == TokenText.of_spec(new).bytes_of(entry["token"])

    # Putting each new token's pieces in its place gives back the old ids, so no text gets longer.
    pieces = {entry["id"]: entry["pieces"] for entry in listed}
    for text in [*foreign(3, seed=1), *texts.real(2), *texts.awkward(50)]:
        ids = new.compiled.encode(text, as_text=True)
        assert [piece for id in ids for piece in pieces.get(id, [id])] == old.compiled.encode(text, as_text=True)


def test_special_tokens_are_appended_without_a_corpus(mill, tiny_tokenizer):
    done = cli(
        "train", f"tokenizer.path={tiny_tokenizer}", "train.add_tokens=[<|tool|>,<|/tool|>]", f"output.dir={mill.out}"
    )
    assert "Added 2 tokens, for 274 entries" in done.stdout
    old, new = load(tiny_tokenizer), load(mill.out / "tokenizer")
    assert new.vocab == old.vocab | {"<|tool|>": 272, "<|/tool|>": 273}
    assert set(TOOLS) <= set(new.special)
    assert mill.json("tokenizer/new_tokens")[0] == {
        "id": 272,
        "token": TOOLS[0],
        "pieces": old.compiled.encode(TOOLS[0]),
    }


def test_a_saved_tokenizer_is_not_replaced_unasked(mill):
    assert mill.train(train__add_tokens=TOOLS).trained
    assert not mill.train(train__add_tokens=TOOLS).trained
    with pytest.raises(RefusedError, match="holds another tokenizer"):
        mill.train(train__add_tokens=["<|other|>"])
    assert mill.train(train__add_tokens=["<|other|>"], output__rebuild=True).new_tokens == 1
    mill.write("a.jsonl", ["text"])
    mill.run(train__add_tokens=["<|other|>"])
    assert not mill.train(train__add_tokens=["<|other|>"]).trained
    with pytest.raises(RefusedError, match="has rows that were made with another tokenizer"):
        mill.train(train__add_tokens=TOOLS, output__rebuild=True)


def test_an_added_token_can_end_documents_and_be_named_by_the_config(mill, tmp_path):
    files = tiny.files() | {"config.json": {"vocab_size": 272}}
    files["tokenizer_config.json"]["additional_special_tokens"] = ["<|tool|>"]
    mill.keys |= {"tokenizer__path": tiny.save(tmp_path / "model", files), "encode__eos_token": "<|tool|>"}
    mill.write("a.jsonl", ["<|tool|>"])
    mill.run(train__add_tokens=TOOLS)
    assert mill.rows()[0]["input_ids"] == [*mill.json("tokenizer/new_tokens")[0]["pieces"], 272]


def test_an_added_token_follows_a_gap_in_the_ids(mill, tmp_path):
    files = tiny.files()
    files["tokenizer.json"]["added_tokens"].pop()
    files["tokenizer.json"]["model"]["vocab"]["Ċĉ"] = 500
    mill.train(tokenizer__path=tiny.save(tmp_path / "model", files), train__add_tokens=TOOLS)
    assert load(mill.out / "tokenizer").compiled.encode("<|tool|><|/tool|>\n\t") == [501, 502, 500]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (["<|new|>", "<pad>"], "exists already in .*: '<pad>'"),
        (["he"], "exists already in .*: 'he'"),
        (["<|a|>", "<|a|>"], "more than once"),
        ([""], "an empty token"),
    ],
)
def test_a_token_that_cannot_be_added_is_named(mill, tokens, message):
    with pytest.raises(ConfigError, match=message):
        mill.train(train__add_tokens=tokens)
    assert not mill.out.exists()


def test_an_extension_keeps_every_id_and_reports_on_held_out_text(mill, tiny_tokenizer):
    mill.write("a.jsonl", foreign(200))
    result = mill.train(train__extend=300, train__add_tokens=TOOLS)
    assert (result.entries, result.new_tokens) == (574, 302)
    assert_is_sound_extension(load(tiny_tokenizer), mill, 302)
    # The tiny tokenizer has a token for each byte of this text.
    assert result.tokens_before == result.held_out_bytes
    assert result.tokens_after < 0.3 * result.tokens_before


def test_a_refresh_does_not_extend_again(mill, tiny_tokenizer, tmp_path):
    mill.write("a.jsonl", foreign(50))
    assert mill.plan(train__extend=50).trains
    mill.run(train__extend=50)
    before = mill.json("tokenizer/tokenizer"), mill.json("tokenizer/new_tokens")
    assert mill.json("manifest")["engine"]["name"] == "gigatoken"
    assert not mill.plan(train__extend=50).publishes
    mill.write("b.jsonl", ["zqzq xkxk " * 5000])
    shutil.rmtree(mill.out / "vocabularies")
    assert mill.run(train__extend=50).made == 1
    assert (mill.json("tokenizer/tokenizer"), mill.json("tokenizer/new_tokens")) == before
    with pytest.raises(RefusedError, match="train.extend: saved 50, present 60"):
        mill.run(train__extend=60)
    with pytest.raises(RefusedError):
        mill.run()
    mill.pack(pack__dir=tmp_path / "pack", tokenizer__path=shutil.copytree(tiny_tokenizer, tmp_path / "moved"))
    assert json.loads((tmp_path / "pack/tokenizer/new_tokens.json").read_text()) == before[1]


def test_a_corpus_too_small_says_how_many_tokens_it_gives(mill):
    mill.write("a.jsonl", ["abcd"])
    with pytest.raises(TokenizerError, match=r"(?s)too small for 100 new tokens: it gives only 3\..*train.extend=3 "):
        mill.train(train__extend=100)
    assert mill.train(train__extend=3).new_tokens == 3


def test_a_preset_has_nothing_to_extend(mill):
    with pytest.raises(ConfigError, match="train.extend adds to a pretrained vocabulary"):
        mill.train(tokenizer__path=None, train__extend=10)


@pytest.mark.parametrize(("name", "kind"), [("t5", "Unigram"), ("bert", "WordPiece")])
def test_other_models_take_special_tokens_and_are_refused_for_learning(mill, name, kind):
    mill.keys["tokenizer__path"] = needs.tokenizer(name)
    with pytest.raises(TokenizerError, match=f"is a {kind} tokenizer"):
        mill.train(train__extend=10)
    mill.train(train__add_tokens=TOOLS)
    old = load(needs.tokenizer(name))
    assert load(mill.out / "tokenizer").vocab == old.vocab | {TOOLS[0]: old.size, TOOLS[1]: old.size + 1}


SLOW = [
    "llama3",
    "qwen2",
    "gemma",
    "deepseek",
    "o200k-harmony",
    "nemo",
    "roberta",
    "pythia",
    "smollm2",
    "tinyllama-v1.1",
]


@pytest.mark.parametrize("name", ["gpt2", "mistral-7b", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_real_tokenizer_is_extended_and_loads_in_transformers(mill, name):
    documents = foreign(200)
    mill.write("a.jsonl", documents)
    mill.run(
        tokenizer__path=needs.tokenizer(name),
        train__extend=400,
        train__add_tokens=TOOLS,
        encode__bos=False,
        encode__eos=False,
    )
    old = load(needs.tokenizer(name))
    assert_is_sound_extension(old, mill, 402)
    assert mill.json("manifest")["engine"]["name"] == "gigatoken"
    assert pipeline.validate(configure(tokenizer__path=mill.out / "tokenizer")).ok
    rows = [row["input_ids"] for row in mill.rows()]
    assert sum(map(len, rows)) < 0.7 * len(old.compiled.encode_batch(documents, as_text=True).values)
    assert [mill.decode(rows[0])] == documents[:1]
    for environment in ("oracle", "oracle4")[: 1 + (name == "gpt2")]:
        (answer,) = oracle.ask("auto", environment, folders=[mill.out / "tokenizer"], texts=documents)
        assert answer["ids"] == rows
        assert answer["size"] == old.size + 402


def merged(word, pair):
    result = []
    for token in word:
        if result and (result[-1], token) == pair:
            result[-1] += token
        else:
            result.append(token)
    return result


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(st.text("abc", min_size=1, max_size=12), st.integers(1, 9), min_size=1, max_size=8))
def test_each_merge_is_a_most_frequent_pair_by_a_plain_recount(counts):
    ids = Ragged.from_rows([np.array(["abc".index(letter) for letter in word]) for word in counts], np.uint32)
    words = [list(word) for word in counts]
    for entry in continue_training(ids, np.array(list(counts.values())), list("abc"), {}, lambda token: True):
        savings = Counter()
        for word, count in zip(words, counts.values(), strict=True):
            for pair in set(pairwise(word)):
                savings[pair] += count * (len(word) - len(merged(word, pair)))
        assert savings[entry.merge] == max(savings.values())
        words = [merged(word, entry.merge) for word in words]
    assert words == [[word] for word in counts]


def test_a_merge_never_makes_an_entry_that_exists():
    words = Ragged.from_rows([np.array([0, 1, 2])], np.uint32)
    entries = continue_training(words, np.array([1]), list("abc"), {}, lambda token: token != "ab")
    assert [entry.merge for entry in islice(entries, 5)] == [("b", "c"), ("a", "bc")]


def test_held_out_text_is_never_learned_from_and_nothing_is_lost():
    documents = foreign(100) * 2
    held_out = _HeldOut(5000)
    learned_from = list(held_out.pass_on_others(documents))
    assert Counter(learned_from) + held_out.copies == Counter(documents)
    assert not set(learned_from) & set(held_out.copies)
    assert 3000 < sum(len(text.encode()) for text in held_out.copies.elements()) <= 5000


def test_of_a_single_text_the_end_is_held_out():
    held_out = _HeldOut(10)
    assert list(held_out.pass_on_others(["one two three four five six seven eight"])) == ["one two three four five six"]
    assert list(held_out.copies) == [" seven eight"]
