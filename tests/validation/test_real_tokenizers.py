"""Tokenizers from public repositories: their known defects are found, and sound ones make little noise."""

import pytest

import pipeline
from tests.support import needs
from tests.support.mill import configure

DEFECTS = {
    "bert-ner": "stored-truncation",
    "clip-sdxl-pad-bang": "special-token-is-ordinary-text",
    "deepseek-coder-finetune": "decoder-corrupts-text",
    "falcon-40b": "role-id-differs-from-model-config",
    "llama1-empty-specials": "malformed-special-token",
    "swe-gpt": "id-beyond-vocab-size",
    "t5-flux": "whitespace-lost",
    "smollm2": "bytes-dropped",
}
BROKEN = {"clip-sdxl-pad-bang", "llama1-empty-specials", "swe-gpt"}
PRESET_WARNINGS = {
    "byte-bpe": set(),
    "chat-roles": set(),
    "dialog-102k": {"title-above-json", "role-lookalike-unassigned"},
    "multitask-102k": {"special-token-listed-twice", "role-lookalike-unassigned"},
    "whitespace-32k": {"cleanup-beside-whitespace-tokens"},
}


def rules(result, severity):
    return {finding.rule for finding in result.findings if finding.severity == severity}


@pytest.mark.slow
def test_every_folder_gets_the_right_verdict():
    names = [*needs.HUB, *(folder.name for folder in needs.shared("real-tokenizers").glob("*/"))]
    assert set(DEFECTS) < set(names)
    for name in names:
        result = pipeline.validate(configure(tokenizer__path=needs.tokenizer(name)))
        assert result.ok == (name not in BROKEN), (name, result.findings)
        if name in DEFECTS:
            assert DEFECTS[name] in rules(result, "warning") | rules(result, "error"), name
        else:
            assert len(rules(result, "warning")) <= 3, (name, result.findings)


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("gpt2", {"bos": "<|endoftext|>", "eos": "<|endoftext|>"}),
        ("bert", {"unk": "[UNK]", "pad": "[PAD]", "sep": "[SEP]", "cls": "[CLS]", "mask": "[MASK]"}),
        ("roberta", {"bos": "<s>", "eos": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}),
        ("t5", {"eos": "</s>", "pad": "<pad>", "unk": "<unk>"}),
    ],
)
def test_old_repositories_get_their_roles_by_hub_id(name, roles):
    needs.tokenizer(name)
    assert pipeline.validate(configure(tokenizer__path=needs.HUB[name])).roles.items() >= roles.items()


@pytest.mark.parametrize("name", PRESET_WARNINGS)
def test_what_validation_finds_in_a_preset(name):
    result = pipeline.validate(configure(tokenizer__preset=name))
    assert result.ok
    assert rules(result, "warning") == PRESET_WARNINGS[name]
