"""The rules that audit a vocabulary: entries that no text gives, and classes that rebuild the tokenizer."""

import json
import subprocess

import pytest

import pipeline
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.probes import ALL_PROBES
from pipeline.tokenizer.reachability import Cause, unreachable_entries
from pipeline.tokenizer.rebuilt import rebuilt_by_class
from pipeline.tokenizer.spec import Spec
from tests.support import needs, tiny
from tests.support.mill import configure

T, C = "tokenizer.json", "tokenizer_config.json"


def findings(folder, rule):
    result = pipeline.validate(configure(tokenizer__path=folder))
    return [finding for finding in result.findings if finding.rule == rule]


def extended(tokenizer, entries, merges=()):
    """Append entries and merges to the model, and move the added tokens that follow it."""
    vocab = tokenizer["model"]["vocab"]
    for token in tokenizer["added_tokens"]:
        if token["content"] not in vocab:
            token["id"] += len(entries)
    vocab.update({entry: id for id, entry in enumerate(entries, len(vocab))})
    tokenizer["model"]["merges"] += merges
    return tokenizer


def real(name):
    return json.loads((needs.tokenizer(name) / T).read_text())


@pytest.mark.parametrize(
    ("entries", "merges", "cause"),
    [
        (["ab"], [["a", "b"]], None),
        (["ab"], [], Cause.NO_MERGE),
        (["a1"], [], Cause.NO_MERGE),
        (["λόγος"], [], Cause.NO_MERGE),  # not written in the byte alphabet
        (["λ"], [], Cause.NO_MERGE),
        (["ä¸"], [], Cause.NO_MERGE),  # two of the three bytes of 中
        (["ä¸"], [["ä", "¸"]], None),
        (["her"], [["h", "er"]], Cause.MERGE_PREEMPTED),  # "h e" comes before "e r"
        (["her"], [["he", "r"]], None),
        (["a1"], [["a", "1"]], Cause.TEXT_TAKEN),
        (["'t"], [["'", "t"]], None),
        (["[unused3]"], [], None),
    ],
)
def test_the_cause_of_an_unreachable_entry(tmp_path, entries, merges, cause):
    files = tiny.files()
    extended(files[T], entries, merges)
    found = unreachable_entries(Spec.merge(read_files(str(tiny.save(tmp_path, files)))))
    assert [(entry.token, entry.cause) for entry in found] == ([(entries[0], cause)] if cause else [])


@pytest.mark.parametrize(
    ("entries", "merges", "severity"),
    [(["ab"], [], "warning"), (["her"], [["h", "er"]], "warning"), (["a1"], [["a", "1"]], "info")],
)
def test_what_the_pre_tokenizer_cuts_apart_is_only_a_note(tmp_path, entries, merges, severity):
    files = tiny.files()
    extended(files[T], entries, merges)
    (finding,) = findings(tiny.save(tmp_path, files), "token-unreachable")
    assert finding.severity == severity


def test_a_model_that_looks_words_up_needs_no_merge_for_a_whole_word(tmp_path):
    files = tiny.files()
    extended(files[T], ["Ġword", "twoĠwords"])["model"]["ignore_merges"] = True
    (finding,) = findings(tiny.save(tmp_path, files), "token-unreachable")
    assert "gives 1 of the entries" in finding.message
    assert "'two words'" in finding.message


@pytest.mark.parametrize(("name", "prefix"), [("gpt2", "Ġ"), ("tinyllama-v1.1", "▁")])
def test_500_entries_that_no_merge_makes(tmp_path, name, prefix):
    letters = str.maketrans("0123456789", "abcdefghij")
    entries = [f"{prefix}zq{number:03}".translate(letters) for number in range(500)]
    folder = tiny.save(tmp_path, {T: extended(real(name), entries)})
    (finding,) = findings(folder, "token-unreachable")
    assert finding.severity == "warning"
    assert "No text gives 500 of the entries, because no merge makes them" in finding.message


@pytest.mark.parametrize(
    "name",
    [
        "qwen2",
        "roberta",
        "bert",
        "t5",
        # Command R does have unreachable entries, as tests/tokenizer/test_separators.py shows.
        *(pytest.param(name, marks=pytest.mark.slow) for name in needs.RECENT if name not in ("qwen2", "command-r")),
    ],
)
def test_a_sound_vocabulary_gets_no_warning(name):
    assert "warning" not in [finding.severity for finding in findings(needs.tokenizer(name), "token-unreachable")]


@pytest.mark.parametrize(("settings", "differs"), [({"legacy": True}, False), ({}, True)])
def test_mistral_as_transformers_saves_it(tmp_path, settings, differs):
    """Saving writes the effect of `legacy` into tokenizer.json, and drops the setting from the config."""
    tokenizer = real("mistral-7b")
    tokenizer["normalizer"] = None
    tokenizer["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
    tokenizer["added_tokens"].append(tiny.added(32000, "<|im_start|>"))
    folder = tiny.save(tmp_path, {T: tokenizer, C: {"tokenizer_class": "LlamaTokenizer", **settings}})
    assert len(findings(folder, "class-rebuilds-tokenizer")) == differs


@pytest.mark.parametrize(
    ("config", "differs"),
    [
        ({"tokenizer_class": "GPT2Tokenizer"}, False),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, True),
        ({"tokenizer_class": "GPTNeoXTokenizerFast"}, True),  # it adds NFC
        ({"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": True}, False),
    ],
)
def test_the_settings_of_the_config_decide(tmp_path, config, differs):
    files = tiny.files()
    files[C] |= config
    assert len(findings(tiny.save(tmp_path, files), "class-rebuilds-tokenizer")) == differs


def test_other_steps_that_give_the_same_ids_are_no_finding(tmp_path):
    files = tiny.files()
    files[C]["tokenizer_class"] = "GPT2Tokenizer"
    digits = {"type": "Digits", "individual_digits": True}  # no merge of this vocabulary has a digit
    files[T]["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, tiny.BYTE_LEVEL]}
    files[T]["model"]["merges"].remove(["Ġ", "Ġ"])
    assert findings(tiny.save(tmp_path, files), "class-rebuilds-tokenizer") == []


ENCODE_WITH_CLASS = """
import json, sys, transformers
texts, *folders = json.load(sys.stdin)
ids = []
for folder, name in folders:
    tokenizer = getattr(transformers, name).from_pretrained(folder)
    ids.append([tokenizer.encode(text, add_special_tokens=False) for text in texts])
print(json.dumps(ids))
"""


@pytest.mark.slow
def test_each_class_is_rebuilt_as_transformers_does_it(tmp_path):
    python = needs.environment("oracle", "test")
    cases = [
        ("mistral-7b", "LlamaTokenizer", {}),
        ("mistral-7b", "LlamaTokenizer", {"legacy": True}),
        ("mistral-7b", "LlamaTokenizer", {"legacy": True, "add_prefix_space": False}),
        ("mistral-7b", "GemmaTokenizer", {}),
        ("minimind", "GPT2Tokenizer", {"add_prefix_space": True}),
        ("minimind", "RobertaTokenizer", {"add_prefix_space": True}),
        ("minimind", "GPTNeoXTokenizer", {}),
        ("minimind", "Qwen2Tokenizer", {}),
    ]
    texts = [*ALL_PROBES, "in  2024", "cafe\N{COMBINING ACUTE ACCENT}"]
    texts += ["<s>user\nHello", "one <|im_start|> two"]
    folders, predicted = [], []
    for index, (name, class_name, settings) in enumerate(cases):
        tokenizer = real(name)
        first_special = tokenizer["added_tokens"][0]["content"]
        roles = {f"{role}_token": first_special for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")}
        folder = tiny.save(tmp_path / str(index), {T: tokenizer, C: {"tokenizer_class": class_name} | roles | settings})
        folders.append([str(folder), class_name])
        rebuilt = compile_tokenizer(rebuilt_by_class(Spec.merge(read_files(str(folder)))))
        predicted.append([rebuilt.encode(text) for text in texts])
    answer = subprocess.run(
        [python, "-c", ENCODE_WITH_CLASS],
        input=json.dumps([texts, *folders]),
        capture_output=True,
        text=True,
        check=True,
    )
    assert predicted == json.loads(answer.stdout)
