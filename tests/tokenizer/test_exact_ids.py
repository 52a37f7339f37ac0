"""Every id equals that of `tokenizers` 0.23."""

import json

import pytest

from tests.support import needs, oracle, texts, tiny
from tests.support.mill import read_table

pytestmark = pytest.mark.long

# The EOS that a document gets beyond its tokenizer's template.
EXTRA_EOS = {"gpt2": 50256, "roberta": None, "bert": None, "t5": None, "pythia": 0, "tinyllama-v1.1": 2}
BOS = {"roberta": 0, "tinyllama-v1.1": 1}
TEXTS = texts.real() + texts.awkward(300)
T5_SPECIALS = ("</s>", "<unk>", "<pad>", "<extra_id_0>")


@pytest.mark.parametrize("mode", ["text", "match"])
@pytest.mark.parametrize("name", EXTRA_EOS)
def test_ids_equal_the_oracles(mill, name, mode):
    folder, eos = needs.tokenizer(name), EXTRA_EOS[name]
    given = [t for t in TEXTS if (name, mode) != ("t5", "text") or not any(s in t for s in T5_SPECIALS)]
    mill.write("a.jsonl", given[:100])
    mill.write("b.jsonl", given[100:])
    mill.run(tokenizer__path=folder, encode__special_tokens=mode)
    expected = oracle.ask("encode", folder=folder, texts=given, as_text=mode == "text")["ids"]
    if mode == "match" and name in BOS:  # a text that brings its own gets no second one
        expected = [ids[1:] if ids[:2] == [BOS[name]] * 2 else ids for ids in expected]
    if eos is not None:
        expected = [ids if mode == "match" and ids[-1:] == [eos] else [*ids, eos] for ids in expected]
    assert [row["input_ids"] for row in mill.rows()] == expected


def test_a_unigram_model_keeps_special_strings_as_text(mill):
    given = ["a</s>b", "</s>", "x <pad> y <extra_id_0>"]
    mill.write("a.jsonl", given)
    stats = mill.run(tokenizer__path=needs.tokenizer("t5")).stats
    for row in mill.rows():
        assert row["input_ids"][-1] == 1
        assert not {0, 1, 32099} & set(row["input_ids"][:-1])
    eos = next(token for token in stats["special_tokens"] if token["token"] == "</s>")
    assert (eos["inserted"], eos["from_text"], eos["literals"]) == (3, 0, 2)


@pytest.mark.parametrize("name", ["bert", "roberta", "t5"])
def test_pairs_follow_the_pair_template(mill, name):
    pairs = [["one two", "three"], ["a question?", ""], ["", "an answer"]]
    mill.write("a.jsonl", "\n".join(json.dumps({"text": a, "reply": b}) for a, b in pairs))
    mill.run(tokenizer__path=needs.tokenizer(name), corpus__pair_field="reply")
    expected = oracle.ask("encode", folder=needs.tokenizer(name), texts=pairs)
    assert [row["input_ids"] for row in mill.rows()] == expected["ids"]
    assert [row["token_type_ids"] for row in mill.rows()] == expected["types"]


def test_autotokenizer_loads_the_outputs_tokenizer_with_our_ids(new_mill):
    given, mills = [" leading space", "if x:\n    y = 12345", *texts.real(2)], []
    for name in EXTRA_EOS:
        mills.append(new_mill(needs.tokenizer(name)))
        mills[-1].write("a.jsonl", given)
        mills[-1].run(encode__bos=False, encode__eos=False)
    answers = oracle.ask("auto", folders=[mill.out / "tokenizer" for mill in mills], texts=given)
    for mill, answer in zip(mills, answers, strict=True):
        assert [row["input_ids"] for row in mill.rows()] == answer["ids"]
        assert answer["roles"] == mill.json("validation")["roles"]
        assert answer["size"] == mill.json("stats")["vocabulary"]["size"]


def test_stored_truncation_padding_and_dropout_are_switched_off(mill, tmp_path):
    mill.write("a.jsonl", ["the other " * 50, "a"])
    expected, _ = mill.from_scratch()
    files = tiny.files()
    files["tokenizer.json"]["model"]["dropout"] = 0.5
    files["tokenizer.json"] |= {
        "truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 2, "pad_token": "<pad>"},
    }
    mill.run(tokenizer__path=tiny.save(tmp_path / "cutting", files), encode__engine="tokenizers")
    assert mill.rows() == expected


A = 6 + ord("a")


@pytest.mark.parametrize(
    ("single", "config", "keys", "text", "expected"),
    [
        (None, {}, {}, "a", [A, 1]),
        (None, {"add_bos_token": True}, {}, "a", [0, A, 1]),
        (None, {}, {"encode__bos": True, "encode__eos": False}, "a", [0, A]),
        ("<s> $A", {}, {"encode__eos": True}, "a", [0, A, 1]),
        ("<s> $A </s>", {"add_bos_token": True}, {"encode__eos": True}, "a", [0, A, 1]),
        ("<s> $A </s>", {}, {"encode__bos": False}, "a", [A, 1]),
        ("<s> $A </s>", {}, {"encode__eos": False}, "a", [0, A]),
        (None, {}, {"encode__special_tokens": "match"}, "a</s>", [A, 1]),
        (None, {}, {"encode__special_tokens": "match", "encode__eos": True}, "a</s>", [A, 1, 1]),
    ],
)
def test_framing(mill, tmp_path, single, config, keys, text, expected):
    files = tiny.files()
    files["tokenizer.json"]["post_processor"] = single and tiny.template(single)
    files["tokenizer_config.json"] |= config
    mill.write("a.jsonl", [text])
    mill.run(tokenizer__path=tiny.save(tmp_path / "framed", files), **keys)
    assert mill.rows()[0]["input_ids"] == expected


@pytest.mark.parametrize(("largest", "dtype"), [(65535, "uint16"), (65536, "uint32")])
def test_the_dtype_is_the_smallest_that_fits(mill, tmp_path, largest, dtype):
    files = tiny.files(filler=largest - tiny.files()["tokenizer.json"]["added_tokens"][-1]["id"])
    mill.write("a.jsonl", ["    "])
    mill.run(tokenizer__path=tiny.save(tmp_path / "large", files))
    assert mill.rows()[0]["input_ids"] == [largest, tiny.EOS]
    assert read_table(mill.out).schema.field("input_ids").type.value_type == dtype


@pytest.mark.parametrize("environment", ["oracle4", "oracle"], ids=["transformers 4", "transformers 5"])
def test_the_exported_tokenizer_keeps_its_prefix_space_and_all_its_templates(mill, environment):
    files = tiny.files() | {"chat_template.jinja": "plain"}
    files["tokenizer.json"]["pre_tokenizer"]["add_prefix_space"] = True
    folder = tiny.save(mill.folder / "tokenizer", files)
    tiny.save(folder / "additional_chat_templates", {"tool_use.jinja": "tools"})
    mill.write("a.jsonl", ["the world"])
    mill.run(tokenizer__path=folder)
    (answer,) = oracle.ask("auto", environment, folders=[mill.out / "tokenizer"], texts=["the world"])
    assert answer["ids"] == [mill.rows()[0]["input_ids"][:-1]]
    assert mill.texts() == [" the world"]
    assert answer["templates"] == {"default": "plain", "tool_use": "tools"}
    (folder / "additional_chat_templates/tool_use.jinja").unlink()
    assert mill.run(tokenizer__path=folder).made == 0
    assert mill.gc(gc__keep=1).dropped == [1]
    assert not list(mill.out.rglob("tool_use.jinja"))
