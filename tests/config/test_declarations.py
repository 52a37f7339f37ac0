"""Each key and command is declared once, and all else follows from that."""

import re

import pytest

import pipeline
from pipeline.cli.help import command_help
from pipeline.config import COMMANDS, KEYS, find_key, recipe_entries
from pipeline.config.commands import Group
from pipeline.config.page import render
from tests.support.mill import configure
from tests.support.needs import ROOT

ALL_KEYS = [each for key in KEYS.values() for each in (key, *key.entry_keys())]


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == render(), "run `make docs`"


def test_every_meaning_is_in_whole_sentences_without_links():
    assert not [key.name for key in ALL_KEYS if not re.fullmatch(r"[A-Z`].* .*\.", key.declared.meaning)]
    assert not [key.name for key in ALL_KEYS if "](" in key.declared.meaning]


def test_declarations_name_only_commands_and_keys_that_exist():
    for key in ALL_KEYS:
        readers = list(key.declared.read_by)
        for case in key.declared.no_effect:
            readers += case.commands or []
        assert set(readers) <= {*COMMANDS, *Group}, key.name
        assert find_key(key.declared.alternative or key.name), key.name


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_a_public_function_and_help_for_exactly_its_keys(name):
    assert COMMANDS[name].function_name in pipeline.__all__
    assert callable(getattr(pipeline, COMMANDS[name].function_name))
    shown = re.findall(r"^  ([\w.]+)(?:=|  \(default)", command_help(name), re.MULTILINE)
    assert sorted(shown) == sorted(key.name for key in ALL_KEYS if name in key.commands)


def test_the_default_recipe_never_changes():
    """With another entry here, every existing output would ask for a rebuild."""
    assert recipe_entries(pipeline.Config()) == {
        "corpus.format": "auto",
        "corpus.encoding": "utf-8",
        "corpus.id_field": "id",
        "corpus.keep_fields": [],
        "corpus.delimiter": None,
        "corpus.quoted": True,
        "corpus.text_unit": "file",
        "corpus.separator": None,
        "corpus.newlines": "keep",
        "corpus.max_record_mb": 64.0,
        "encode.special_tokens": "text",
    }


def test_a_later_key_enters_the_recipe_where_it_is_set_and_spellings_do_not_count():
    entries = recipe_entries(configure(corpus__records_field="data", corpus__encoding="UTF8", corpus__max_record_mb=1))
    assert entries["corpus.records_field"] == "data"
    assert entries["corpus.encoding"] == "utf-8"
    assert repr(entries["corpus.max_record_mb"]) == "1.0"
