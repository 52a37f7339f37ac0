"""Hydra's inner quotes mean the same for every key that takes text."""

import json
from typing import Any, get_args, get_origin

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from pipeline.cli.arguments import parse_arguments
from pipeline.cli.overrides import takes_list
from pipeline.config import KEYS, find_key
from pipeline.errors import ConfigError
from tests.support.mill import cli


def text_keys():
    """Every key that takes a text or a list of texts, including those in a mix and the entries of dicts."""
    found = []
    for key in KEYS.values():
        for candidate in key.entry_keys("a") or [find_key(f"{key.name}.a") or key]:
            is_dict = get_origin(candidate.type) is dict
            has_text = {str, Any} & {candidate.type, *get_args(candidate.type)}
            if takes_list(candidate) or (has_text and not is_dict):
                found.append(candidate)
    return found


def value_for_hydra(name, typed, *flags):
    override = parse_arguments([*flags, f"{name}={typed}"]).overrides[-1]
    parsed = OverridesParser.create().parse_override(override)
    return list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else parsed.value()


def test_the_keys_under_test_are_of_every_kind():
    names = {key.name for key in text_keys()}
    assert names >= {"output.dir", "corpus.path", "corpus.include", "encode.bos", "show.text", "mix.sources.a.dir"}
    assert names >= {"corpus.mask_with.a", "executor.sbatch.a", "chat.variables.a", "mix.sources.a.quality"}
    assert names.isdisjoint({"workers", "pack.pad", "select.thresholds.a", "mix.stages.a.weights"})


@pytest.mark.parametrize("key", text_keys(), ids=lambda key: key.name)
def test_inner_quotes_are_never_part_of_the_text(key):
    for typed, text in [
        ("a=1.10", "a=1.10"),
        ("'[EMAIL], <é>'", "[EMAIL], <é>"),
        ('"null"', "null"),
        ("'\"quoted\"'", '"quoted"'),
        (r"'it\'s'", "it's"),
    ]:
        assert value_for_hydra(key.name, typed) == ([text] if takes_list(key) else text)


def test_the_items_of_a_list_or_a_sweep_may_be_quoted():
    assert value_for_hydra("corpus.include", r"""['a,b', c d,"e",'f\'']""") == ["a,b", "c d", "e", "f'"]
    assert value_for_hydra("select.where", "lang=='en'") == ["lang=='en'"]
    assert value_for_hydra("export.name", "'a,b',c", "--multirun") == ["'a,b'", "'c'"]
    assert value_for_hydra("encode.bos", "true,auto", "--multirun") == ["True", "'auto'"]
    assert value_for_hydra("executor", "'slurm'") == "slurm"


def test_quotes_that_do_not_pair_up_are_refused():
    with pytest.raises(ConfigError, match="the same kind of quote inside"):
        parse_arguments(["corpus.mask_with.email='it's'"])


@pytest.mark.parametrize("typed", ["[EMAIL] ${x}", "'[EMAIL] ${x}'"])
def test_a_replacement_reaches_the_text_without_its_quotes(mill, typed):
    mill.write("a.jsonl", ["write to ada@lovelace.org now"])
    done = cli(*mill.words(), "corpus.mask=email", f"corpus.mask_with.email={typed}", "format=json")
    assert json.loads(done.stdout)["status"] == "published", done.stderr
    assert mill.texts() == ["write to [EMAIL] ${x} now"]
