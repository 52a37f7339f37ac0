"""The text that a tokenizer's entries stand for."""

import pytest

from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText
from tests.support import needs
from tests.support.sweeps import sweep

PREFIXES = {"gpt2": "", "pythia": "", "qwen2": "", "gemma": "", "tinyllama-v1.1": " ", "bert": None, "t5": None}


@pytest.mark.parametrize("name", sweep(list(PREFIXES), quick=["gpt2", "tinyllama-v1.1", "bert"]))
def test_what_encoding_puts_before_a_text(name):
    spec = Spec.merge(read_files(str(needs.tokenizer(name))))
    assert TokenText(spec).added_prefix() == PREFIXES[name]
