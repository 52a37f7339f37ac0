"""Which tokens frame a document, and what is said of a poor choice."""

import json

import pytest

from pipeline.errors import ConfigError, RefusedError, TokenizerError
from tests.support import needs, oracle, tiny
from tests.support.mill import as_first_released

pytestmark = pytest.mark.long


def configured(mill, name, **files):
    content = {"tokenizer.json": (needs.tokenizer(name) / "tokenizer.json").read_text()}
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / name, content | {f"{k}.json": v for k, v in files.items()})
    mill.write("a.jsonl", ["One."])


def warnings(mill, **keys):
    return {finding.rule: finding for finding in mill.validate(**keys).findings if finding.severity != "info"}


def test_the_chosen_eos_frames_counts_and_is_exported(mill):
    configured(mill, "qwen2", tokenizer_config={"eos_token": "<|im_end|>"})
    assert "encode.eos_token" in warnings(mill)["eos-is-end-of-turn"].remedy
    stats = mill.run(encode__eos_token="<|endoftext|>").stats
    assert mill.rows()[0]["input_ids"] == [3966, 13, 151643]
    assert [(t["token"], t["roles"]) for t in stats["special_tokens"] if t["inserted"]] == [("<|endoftext|>", ["eos"])]
    assert mill.json("tokenizer/tokenizer_config")["eos_token"] == "<|endoftext|>"
    assert not [finding for finding in mill.json("validation")["findings"] if finding["severity"] != "info"]


def test_chosen_tokens_replace_those_of_the_template_for_transformers_too(mill):
    files = tiny.files()
    files["tokenizer.json"]["post_processor"] = tiny.template("<s> $A </s>")
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / "tokenizer", files)
    mill.write("a.jsonl", ["a</s>"])
    mill.run(encode__bos_token="<|user|>", encode__eos_token="<|/user|>")
    ids = mill.rows()[0]["input_ids"]
    assert (ids[0], ids[-1], tiny.EOS in ids) == (3, 4, False)
    assert oracle.ask("encode", folder=mill.out / "tokenizer", texts=["a</s>"])["ids"] == [ids]
    with pytest.raises(RefusedError, match="framing"):
        mill.run()


def test_a_chosen_bos_is_added_and_a_string_that_is_no_token_is_refused(mill):
    mill.write("a.jsonl", ["a"])
    mill.run(encode__bos_token="<s>")
    assert mill.rows()[0]["input_ids"][0] == tiny.BOS
    with pytest.raises(ConfigError, match=r"(?s)not a token.*<\|user\|>"):
        mill.run(encode__eos_token="<|usr|>")
    with pytest.raises(TokenizerError, match="ordinary-text"):
        mill.run(encode__eos_token="a")
    done = mill.cli(encode__eos="<|endoftext|>")
    assert (done.returncode, "encode.eos_token" in done.stderr) == (2, True)


def test_harmonys_return_ends_a_turn(mill):
    configured(mill, "o200k-harmony", tokenizer_config={"eos_token": "<|return|>"})
    assert "eos-is-end-of-turn" in warnings(mill)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ids", "warned"),
    [
        # Command R has 1,383 emoji and symbols that are not written in the byte alphabet, so no text gives them.
        ("command-r", [5, 8449, 21, 6], ["token-unreachable"]),
        ("claude-legacy", [0], []),
    ],
)
def test_an_eos_is_known_by_its_name(mill, name, ids, warned):
    configured(mill, name)
    mill.run()
    assert mill.rows()[0]["input_ids"][-len(ids) :] == ids
    findings = mill.json("validation")["findings"]
    assert [finding["rule"] for finding in findings if finding["severity"] != "info"] == warned


@pytest.mark.parametrize("name", [name for name in needs.RECENT if name not in ("command-r", "claude-legacy")])
@pytest.mark.slow
def test_a_recent_tokenizer_gets_no_false_warning(mill, name):
    assert not warnings(mill, tokenizer__path=needs.tokenizer(name))


def test_a_special_id_beyond_the_embedding_is_an_error_only_if_a_row_can_get_it(mill):
    files = tiny.files() | {"config.json": {"vocab_size": 272}}
    files["tokenizer.json"]["added_tokens"].append(tiny.added(272, "<image>"))
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / "tokenizer", files)
    assert not warnings(mill)
    for keys in ({"encode__special_tokens": "match"}, {"encode__eos_token": "<image>"}):
        assert warnings(mill, **keys)["id-beyond-vocab-size"].severity == "error"


def test_rendered_chat_gets_one_bos_and_no_eos_after_its_last_turn(mill):
    mill.write("a.jsonl", ["<s>[INST] Hi [/INST] Hello.</s>", "Hi"])
    mill.run(tokenizer__path=needs.tokenizer("mistral-7b"), encode__special_tokens="match")
    assert [(row["input_ids"][0], row["input_ids"].count(1)) for row in mill.rows()] == [(1, 1), (1, 1)]
    assert mill.json("manifest")["recipe"]["framing"].startswith("<s>(1)? A")
    for name, text, end in (
        ("smollm2", "<|im_start|>user\nHi<|im_end|>\n", [2, 198]),
        ("gpt2", "<|endoftext|>\n", [50256, 198, 50256]),
    ):
        mill.write("a.jsonl", [text])
        mill.run(tokenizer__path=needs.tokenizer(name), encode__special_tokens="match", output__rebuild=True)
        assert mill.rows()[0]["input_ids"][-len(end) :] == end


def test_an_output_of_the_first_release_loses_its_doubled_bos_in_a_refresh(mill):
    files = tiny.files()
    files["tokenizer.json"]["post_processor"] = tiny.template("<s> $A")
    mill.keys |= {"tokenizer__path": tiny.save(mill.folder / "tokenizer", files), "encode__special_tokens": "match"}
    mill.write("a.jsonl", ["<s>its own"])
    mill.run(encode__bos=True)  # which is what auto once did
    as_first_released(mill)
    assert mill.run().made == 1
    assert mill.rows()[0]["input_ids"].count(tiny.BOS) == 1
    assert mill.run().status == "unchanged"


@pytest.mark.slow
def test_a_pattern_that_backtracks_is_named(mill):
    files = tiny.files()
    split = {"type": "Split", "pattern": {"Regex": "(a|aa)+(?=b)|."}, "behavior": "Isolated", "invert": False}
    files["tokenizer.json"]["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, tiny.BYTE_LEVEL]}
    mill.write("a.jsonl", ["a" * 60])
    with pytest.raises(TokenizerError, match="pre-tokenizer's pattern"):
        mill.run(tokenizer__path=tiny.save(mill.folder / "tokenizer", files))


def test_lost_text_is_shown_before_and_after_and_a_cost_is_no_saving(mill):
    mill.write("a.jsonl", ["fine", "a zebra ☃ crossing"])
    (loss,) = mill.run(tokenizer__path=needs.tokenizer("t5")).stats["estimates"]["losses"]
    assert (loss["source"], loss["row"], "☃" in loss["before"], "☃" in loss["after"]) == ("a.jsonl", 1, True, False)
    assert "a zebra ☃ crossing" in (mill.out / "report.html").read_text()
    mill.write("a.jsonl", ["It rained.  Nobody minded.  Afterwards we left."])
    shown = mill.cli(tokenizer__path=needs.tokenizer("pythia"), output__rebuild=True).stdout
    assert "they cost this vocabulary an estimated 7.7%" in shown
    assert "added tokens cost" in (mill.out / "report.html").read_text()
    assert json.loads((mill.out / "stats.json").read_text())["estimates"]["saved_by_added_whitespace"]["share"] < 0
