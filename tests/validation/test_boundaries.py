"""Where each rule draws its line: cases just inside a defect, and harmless ones that resemble it."""

import pytest

import pipeline
from tests.support import tiny
from tests.support.mill import configure
from tests.validation.test_rules import (
    CHAT,
    SIZE,
    TURNS,
    C,
    T,
    adding,
    chat_template,
    model,
    setting,
    validate,
    without_byte,
)


@pytest.fixture
def severities(tmp_path):
    """Return a function that changes a sound tokenizer, and gives the severity of each finding of one rule."""

    def find(rule, *changes, **keys):
        def apply_all(files):
            for change in changes:
                change(files)

        result = validate(tmp_path, apply_all, **keys)
        assert rule not in [skipped.rule for skipped in result.skipped]
        return [finding.severity for finding in result.findings if finding.rule == rule]

    return find


def without_eos(files):
    del files[C]["eos_token"]


@pytest.mark.parametrize(
    ("keys", "severity"),
    [({}, "info"), ({"encode__eos_token": "<|last|>"}, "error"), ({"encode__special_tokens": "match"}, "error")],
    ids=["idle", "inserted by framing", "matched in text"],
)
def test_a_special_token_beyond_vocab_size_is_an_error_if_a_row_can_have_it(severities, keys, severity):
    changes = [adding("<|last|>"), setting("config.json", vocab_size=SIZE)]
    assert severities("id-beyond-vocab-size", *changes, **keys) == [severity]


def test_a_model_that_has_every_byte_needs_no_unk(severities):
    assert severities("unk-token-missing", model(unk_token="<unk>")) == []


def test_a_harmless_unk_that_is_also_eos_asks_for_no_change(tmp_path):
    result = validate(tmp_path, setting(C, unk_token="</s>"))
    (finding,) = [finding for finding in result.findings if finding.rule == "unk-is-eos-or-bos"]
    assert finding.severity == "info"
    assert finding.remedy == "There is nothing to do."


def test_a_missing_byte_that_becomes_unk_is_not_dropped(severities):
    assert severities("bytes-dropped", without_byte, model(unk_token="<|unused0|>")) == []


def test_a_special_token_that_merges_build_is_ordinary_text(severities):
    def merge_exclamation_marks(files):
        files[T]["added_tokens"].pop()
        files[T]["model"]["vocab"]["!!"] = SIZE - 1
        files[T]["model"]["merges"].append(["!", "!"])

    assert severities("special-token-is-ordinary-text", merge_exclamation_marks, setting(C, pad_token="!!")) == [
        "error"
    ]


def test_a_special_token_that_is_a_plain_word_is_ordinary_text(severities):
    assert severities("special-token-is-ordinary-text", adding("padding")) == ["error"]


def test_a_template_that_uses_an_undefined_token_is_an_error(severities):
    change = setting(T, post_processor=tiny.template("<nowhere> $A"))
    assert severities("template-token-mismatch", change) == ["error"]


def test_the_ids_of_the_pair_template_are_checked_too(severities):
    change = setting(T, post_processor=tiny.template("$A", "$A </s> $B", ids={"</s>": 9}))
    assert severities("template-token-mismatch", change) == ["error"]


def test_a_series_that_doubles_has_no_gap(severities):
    runs = ["\t" * length for length in (2, 4, 8, 16)]
    assert severities("gap-in-whitespace-series", adding(*runs, special=False)) == []


def test_a_series_in_which_just_half_of_the_steps_skip_has_a_gap(severities):
    runs = ["\t" * length for length in (2, 3, 5)]
    assert severities("gap-in-whitespace-series", adding(*runs, special=False)) == ["warning"]


def test_tokens_that_are_named_after_their_ids_have_no_gap(severities):
    tokens = [f"<x{SIZE}>", f"<x{SIZE + 1}>", "<other>", f"<x{SIZE + 3}>"]
    assert severities("gap-in-numbered-series", adding(*tokens)) == []


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["</think>"], ["warning"]),
        (["<a>", "</a>", "<b>", "<c>", "</c>"], ["warning"]),
        (["<b>"], []),
        (["<issue_start>"], []),
    ],
    ids=["closing", "among pairs", "alone", "like StarCoder"],
)
def test_which_markers_need_a_partner(severities, tokens, expected):
    assert severities("unpaired-marker", adding(*tokens)) == expected


def test_a_user_may_go_without_a_separator(severities):
    assert severities("no-document-separator", without_eos, encode__eos=False) == []


def test_asking_for_an_eos_that_does_not_exist_is_an_error(severities):
    assert severities("framing-token-missing", without_eos, encode__eos=True) == ["error"]


def test_a_doubled_eos_is_an_error(severities):
    assert severities("doubled-bos-or-eos", setting(T, post_processor=tiny.template("$A </s> </s>"))) == ["error"]


def test_a_chosen_eos_may_differ_from_the_models_config(severities):
    change = setting("config.json", eos_token_id=tiny.EOS)
    assert severities("role-id-differs-from-model-config", change, encode__eos_token="<|unused0|>") == []


def test_conversations_may_end_with_the_end_of_a_turn(severities):
    changes = [adding("<|im_end|>"), setting(C, eos_token="<|im_end|>"), chat_template(TURNS % "<|im_end|>")]
    assert severities("eos-is-end-of-turn", *changes, **CHAT) == []


def test_an_answer_may_end_with_any_id_at_which_generation_stops(severities):
    stops = setting("generation_config.json", eos_token_id=[tiny.EOS, tiny.SPECIALS.index("<|/user|>")])
    assert severities("answer-does-not-stop", chat_template(TURNS % "<|/user|>"), stops, **CHAT) == []


def test_training_on_every_token_needs_no_certain_mask(severities):
    change = chat_template("{{ messages | map(attribute='content') | join }}")
    assert severities("chat-mask-uncertain", change, chat__train_on="all", **CHAT) == []


def test_a_real_context_length_is_no_placeholder(severities):
    assert severities("unlimited-max-length", setting(C, model_max_length=1_048_576)) == []


def test_the_code_of_the_model_is_not_the_tokenizers(severities):
    assert severities("remote-code", setting("config.json", auto_map={"AutoModel": "code.Model"})) == []


def test_a_flag_that_tokenizer_json_switches_off_eats_no_whitespace(severities):
    change = setting(C, added_tokens_decoder={"0": {"content": "<s>", "lstrip": True}})
    assert severities("token-eats-whitespace", change) == []


def test_a_config_without_a_vocabulary_passes_validation_but_stops_a_run(mill, tmp_path):
    folder = tiny.save(tmp_path / "config", {C: tiny.files()[C]})
    assert pipeline.validate(configure(tokenizer__path=folder)).ok
    mill.write("a.jsonl", ["text"])
    with pytest.raises(pipeline.TokenmillError, match="error no-vocabulary"):
        mill.run(tokenizer__path=folder)


def test_an_entry_that_only_the_config_names_is_checked_against_vocab_size(severities):
    def end_with_the_last_entry(files):
        files[T]["added_tokens"].pop()
        files[T]["model"]["vocab"]["<|endoftext|>"] = SIZE - 1
        files[C]["eos_token"] = "<|endoftext|>"

    too_small = setting("config.json", vocab_size=SIZE - 1)
    assert severities("id-beyond-vocab-size", end_with_the_last_entry, too_small) == ["error"]
