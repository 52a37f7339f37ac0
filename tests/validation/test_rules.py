"""Every rule is tripped by one change to a sound tokenizer, and not by the sound one."""

import pytest

import pipeline
from pipeline.validation import RULES
from pipeline.validation.page import render
from tests.support import tiny
from tests.support.mill import configure
from tests.support.needs import ROOT

T, C = "tokenizer.json", "tokenizer_config.json"
SIZE = tiny.files()[T]["added_tokens"][-1]["id"] + 1


def setting(name, **fields):
    return lambda files: files.setdefault(name, {}).update(fields)


def model(**fields):
    return lambda files: files[T]["model"].update(fields)


def flags(place, **values):
    return lambda files: files[T]["added_tokens"][place].update(values)


def adding(*contents, **values):
    return lambda files: files[T]["added_tokens"].extend(
        tiny.added(id, content, **values) for id, content in enumerate(contents, SIZE)
    )


def without_byte(files):
    vocab = files[T]["model"]["vocab"]
    vocab["spare"] = vocab.pop(tiny.ALPHABET[4])


def unigram_without_unk(files):
    pieces = [[piece, -1.0] for piece in files[T]["model"]["vocab"]]
    files[T].update(pre_tokenizer=None, model={"type": "Unigram", "unk_id": None, "vocab": pieces})


def rename(files, old, new):
    files[new] = files.pop(old)


def chat_template(source):
    return setting(C, chat_template=source)


TURNS = "{%% for m in messages %%}{{ m.content }}%s{%% endfor %%}"
CHAT = {"corpus__messages_field": "messages"}
# rule: (the change, a value that the message must show, further keys)
TRIPS = {
    "no-end-of-document": (
        lambda f: (f[C].pop("eos_token"), f[T].update(post_processor=tiny.template("<s> $A"))),
        "<s>(0) A",
    ),
    "chat-template-fails": (chat_template("{% for m in messages %}"), "not valid Jinja", CHAT),
    "chat-mask-uncertain": (chat_template("{{ messages | map(attribute='content') | join }}"), "loop", CHAT),
    "chat-marker-splits": (chat_template(TURNS % "<|bot|>"), "<|bot|>", CHAT),
    "answer-does-not-stop": (chat_template(TURNS % "<|/user|>"), "no EOS", CHAT),
    "chat-doubles-bos": (chat_template("<s><s>" + TURNS % "</s>"), "<s><s>", CHAT),
    "chat-strips-reasoning": (
        chat_template((TURNS % "</s>").replace("m.content", "m.content.split('</think>')[-1]")),
        "strips all reasoning",
        CHAT,
    ),
    "unreadable-file": (lambda f: f.update({T: "version https://git-lfs.github.com/spec/v1"}), "Git LFS"),
    "wrong-field-type": (flags(0, id="zero"), "Expected `int`"),
    "title-above-json": (lambda f: f.update({C: 'My config\n{"eos_token": "</s>"}'}), "My config"),
    "vocabulary-needs-conversion": (lambda f: rename(f, T, "tokenizer.model"), "tokenizer.model"),
    "no-vocabulary": (lambda f: f.pop(T), "no vocabulary"),
    "empty-vocabulary": (model(vocab={}, merges=[]), "encodes to nothing"),
    "tokenizer-does-not-load": (model(merges=[["no", "such"]]), "`tokenizers` says"),
    "stored-truncation": (setting(T, truncation={"max_length": 512}), "512"),
    "stored-padding": (setting(T, padding={"strategy": "BatchLongest"}), "BatchLongest"),
    "stored-dropout": (model(dropout=0.1), "0.1"),
    "class-rebuilds-tokenizer": (setting(C, tokenizer_class="LlamaTokenizerFast"), "Metaspace"),
    "remote-code": (setting(C, auto_map={"AutoTokenizer": ["own.Tokenizer", None]}), "own.Tokenizer"),
    "unlimited-max-length": (setting(C, model_max_length=10**30), "1000000"),
    "malformed-special-token": (setting(C, unk_token=""), "unk_token is ''"),
    "special-token-not-in-vocabulary": (setting(C, mask_token="<mask>"), "<mask>"),
    "unk-token-missing": (unigram_without_unk, "None"),
    "declared-id-mismatch": (flags(-1, id=SIZE + 5), f"declared as {SIZE + 5} and loads as {SIZE - 1}"),
    "duplicate-id": (lambda f: f[T]["model"]["vocab"].update(twin=70), "70 is"),
    "holes-in-ids": (lambda f: (f[T]["added_tokens"].pop(), f[T]["model"]["vocab"].update(far=SIZE + 2)), "3 ids"),
    "template-token-mismatch": (setting(T, post_processor=tiny.template("<s> $A", ids={"<s>": 9})), "inserted as 9"),
    "id-beyond-vocab-size": (setting("config.json", vocab_size=SIZE - 1), f"ids reach {SIZE - 1}"),
    "id-beyond-dtype": (lambda f: f.update(tiny.files(filler=66_000)), "65535", {"output__dtype": "uint16"}),
    "special-token-is-ordinary-text": (setting(C, pad_token="!"), "'!'"),
    "no-document-separator": (lambda f: f[C].pop("eos_token"), "no EOS"),
    "framing-token-missing": (lambda f: f[C].pop("bos_token"), "no BOS", {"encode__bos": True}),
    "doubled-bos-or-eos": (setting(T, post_processor=tiny.template("<s> <s> $A")), "<s>(0) <s>(0) A"),
    "pair-without-separator": (lambda f: None, "A B", {"corpus__pair_field": "reply"}),
    "unk-is-eos-or-bos": (lambda f: (without_byte(f), model(unk_token="</s>")(f)), "unknown text becomes '</s>'"),
    "role-id-differs-from-model-config": (setting("generation_config.json", eos_token_id=[2, 3]), "[2, 3]"),
    "roles-differ-between-files": (setting("special_tokens_map.json", eos_token="<pad>"), "'<pad>' here"),
    "flags-differ-between-files": (
        setting(C, added_tokens_decoder={"0": {"content": "<s>", "normalized": True}}),
        "normalized of '<s>'",
    ),
    "role-token-not-special": (flags(1, special=False), "'</s>'"),
    "add-token-flag-contradicts-template": (setting(C, add_bos_token=True), "adds no BOS"),
    "eos-is-end-of-turn": (lambda f: (adding("<|im_end|>")(f), f[C].update(eos_token="<|im_end|>")), "im_end"),
    "special-token-listed-twice": (setting(C, additional_special_tokens=["<|user|>"] * 2), "<|user|>"),
    "role-lookalike-unassigned": (lambda f: f[C].pop("pad_token"), "'<pad>' (pad is not set)"),
    "pad-is-eos": (setting(C, pad_token="</s>"), "'</s>'"),
    "bos-is-eos": (setting(C, bos_token="</s>"), "'</s>'"),
    "whitespace-lost": (setting(T, normalizer={"type": "Replace", "pattern": {"String": "\t"}, "content": ""}), "tabs"),
    "bytes-dropped": (without_byte, "0x04"),
    "text-altered": (setting(T, normalizer={"type": "Lowercase"}), "English"),
    "no-decoder": (setting(T, decoder=None), "no decoder"),
    "decoder-corrupts-text": (setting(T, decoder={"type": "Fuse"}), "decodes as"),
    "token-eats-whitespace": (flags(1, lstrip=True), "'</s>' (lstrip)"),
    "special-token-splits": (flags(1, single_word=True), "'</s>'"),
    "token-unreachable": (lambda f: f[T]["model"]["merges"].remove(["Ċ", "Ċ"]), "'\\n\\n'"),
    "cleanup-beside-whitespace-tokens": (setting(C, clean_up_tokenization_spaces=True), "1 added"),
    "unpaired-marker": (adding("<|tel_start|>"), "<|tel_end|>"),
    "gap-in-numbered-series": (adding("<|unused1|>", "<|unused2|>", "<|unused4|>"), "lacks 3"),
    "gap-in-whitespace-series": (adding("\t" * 2, "\t" * 3, "\t" * 4, "\t" * 6, special=False), "no run of 5"),
}


def validate(folder, change, **keys):
    files = tiny.files()
    change(files)
    return pipeline.validate(configure(tokenizer__path=tiny.save(folder, files), **keys))


@pytest.mark.parametrize("name", RULES)
def test_a_rule_trips_on_its_defect(tmp_path, name):
    change, shown, *keys = TRIPS[name]
    result = validate(tmp_path, change, **dict(*keys))
    (finding,) = [finding for finding in result.findings if finding.rule == name]
    assert shown in finding.message
    assert finding.severity == RULES[name].severity
    assert finding.file
    assert finding.remedy
    assert finding.severity != "error" or not result.ok


@pytest.mark.parametrize("name", RULES)
def test_a_rule_runs_and_is_silent_on_a_sound_tokenizer(tiny_tokenizer, name):
    result = pipeline.validate(configure(tokenizer__path=tiny_tokenizer))
    assert name not in [item.rule for item in (*result.findings, *result.skipped)]


@pytest.mark.parametrize(("single", "pair"), [("$A $A", "$A $B"), ("<s>", "$A $B"), ("$A", "$A </s>")])
def test_a_template_that_drops_or_repeats_a_text_is_an_error(tmp_path, single, pair):
    assert not validate(tmp_path, setting(T, post_processor=tiny.template(single, pair))).ok


def test_a_hundred_tokens_with_one_fault_are_one_finding(tmp_path):
    result = validate(tmp_path, setting(C, additional_special_tokens=[f"<|x{n}|>" for n in range(100)]))
    (finding,) = result.findings
    assert "and 95 more" in finding.message
    assert (finding.file, finding.key) == (C, "additional_special_tokens")


def test_one_run_reports_everything_and_says_what_it_skipped(tmp_path):
    result = validate(tmp_path, lambda f: (f.pop(T), f[C].update(unk_token="", pad_token="!")))
    assert {"malformed-special-token", "special-token-is-ordinary-text", "no-vocabulary"} <= {
        finding.rule for finding in result.findings
    }
    assert {item.rule for item in result.skipped} == {name for name, rule in RULES.items() if rule.needs_vocabulary}


def test_strict_and_ignore(tmp_path):
    change = TRIPS["stored-dropout"][0]
    assert validate(tmp_path, change).ok
    assert not validate(tmp_path, change, validate__strict=True).ok
    assert validate(tmp_path, change, validate__strict=True, validate__ignore=["stored-dropout"]).ok
    with pytest.raises(pipeline.TokenmillError, match="nearest rule is stored-dropout"):
        validate(tmp_path, change, validate__ignore=["stored_droput"])
    with pytest.raises(pipeline.TokenmillError, match="cannot be waived"):
        validate(tmp_path, change, validate__ignore=["id-beyond-dtype"])


def test_a_token_declared_with_the_next_free_id_is_appended(tmp_path):
    change = setting(C, added_tokens_decoder={str(SIZE): {"content": "<|new|>", "special": True}})
    assert validate(tmp_path, change).findings == []


def test_an_error_stops_a_run_before_anything_is_written(mill, tmp_path):
    validate(tmp_path / "bad", TRIPS["duplicate-id"][0])
    mill.write("a.jsonl", ["text"])
    with pytest.raises(pipeline.TokenmillError, match="duplicate-id") as caught:
        mill.run(tokenizer__path=tmp_path / "bad")
    assert caught.value.exit_code == 3
    assert not mill.out.exists()


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text() == render(), "run `make docs`"
