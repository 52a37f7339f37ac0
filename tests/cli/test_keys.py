"""No key is ignored in silence."""

import pytest

from pipeline.cli.arguments import parse_arguments
from pipeline.cli.keys import check_sweep, idle_keys, unknown_key
from pipeline.config import COMMANDS, KEYS
from pipeline.errors import ConfigError
from tests.support.mill import cli, configure


def test_a_key_without_effect_gets_a_warning_and_no_error(mill):
    mill.write("a.jsonl", ["text"])
    assert "warning:" not in mill.cli().stderr
    words = [f"output.dir={mill.out}", f"export.dir={mill.folder / 'e'}"]
    done = cli("export", *words, "corpus.exclude=b.jsonl", "pack.seed=1", "executor.time=1")
    assert done.returncode == 0
    for shown in (
        "pack.seed (see mix.seed)",
        "corpus.exclude (see mix.",
        "or executor=ray: executor.time",
    ):
        assert shown in done.stderr
    assert "warning:" not in cli("export", *words).stderr


def test_every_key_is_read_by_some_command():
    assert not [key.name for key in KEYS.values() if not key.commands]


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("run", {"snapshot": 1}),
        ("run", {"tokenizer__path": ".", "train__seed": 1}),
        ("run", {"task__index": 0, "gates__max_drift": 0.1}),
        ("gc", {"workers": 2}),
        ("pack", {"pack__pad_id": 0}),
        ("pack", {"select__split_seed": 1}),
        ("pack", {"pack__fim_spm_rate": 1}),
    ],
)
def test_the_last_key_is_the_one_named(command, keys):
    given = [key.replace("__", ".") for key in keys]
    (warning,) = idle_keys(command, given, configure(**keys))
    assert f": {given[-1]}" in warning


def test_keys_that_the_corpus_gives_nothing_to_work_on_are_named(mill, caplog):
    mill.write("a.jsonl", ["text"])
    stats = mill.run(corpus__id_field="nope", corpus__text_unit="line").stats
    assert [item["message"] for item in stats["attention"]] == ["No record has the field nope."]
    assert "corpus.text_unit has no effect" in caplog.text


def test_two_kept_fields_cannot_share_a_column(mill):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(ConfigError, match="source and record_source"):
        mill.run(corpus__keep_fields=["source", "record_source"])


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *{"corpus.text": "corpus.text_field", "output.path": "output.dir", "pack.seq_len": "pack.length"}.items(),
        *{
            "num_proc": "workers",
            "out": "output.dir",
            "copus.path": "corpus.path",
            "pack.lenght": "pack.length",
        }.items(),
        *dict.fromkeys(["pack.size", "corpus.name", "verbose", "seed", "gc.days", "corpus.limit"]).items(),
    ],
)
def test_the_hint_is_right_or_absent(key, meant):
    assert unknown_key(key).remedy.startswith(f"Did you mean {meant}?" if meant else "`tokenmill")


@pytest.mark.parametrize(
    ("command", "key", "values"),
    [("pack", "pack__length", (8, 16)), ("export", "export__name", "ab"), ("run", "encode__bos", (True, False))],
)
def test_a_sweep_cannot_overwrite_itself(command, key, values):
    def sweep(*folders):
        target = COMMANDS[command].writes.replace(".", "__")
        check_sweep(command, [configure(**{key: v, target: f}) for v, f in zip(values, folders, strict=True)])

    sweep("one", "two")
    with pytest.raises(ConfigError, match="its own folder"):
        sweep("one", "./one/")


def test_an_unquoted_time_in_a_config_file_is_not_a_number(tmp_path):
    (tmp_path / "job.yaml").write_text("defaults: [config, _self_]\nexecutor: {time: 12:00:00, tasks: 12}\n")
    shown = cli("--config-name", "job", "--cfg", "job", cwd=tmp_path).stdout
    assert "12:00:00" in shown
    assert "tasks: 12\n" in shown


def test_help_for_a_command_shows_its_keys_alone():
    shown = cli("gc", "--help").stdout
    assert "gc.keep  (default: 3)" in shown
    assert "tokenmill gc output.dir=" in shown
    assert "corpus.path" not in shown


@pytest.mark.parametrize("name", ["validation_fraction", "split_seed"])
def test_the_split_has_its_keys_under_select(name):
    assert f"Did you mean select.{name}?" in unknown_key(f"pack.{name}").remedy


@pytest.mark.parametrize("key", ["corpus.limit", "limit"])
def test_a_key_of_another_command_is_not_suggested(key):
    with pytest.raises(ConfigError) as caught:
        parse_arguments(["run", f"{key}=100"])
    assert str(caught.value) == f"There is no key {key}.\n`tokenmill run --help` lists the keys."


def test_a_key_of_this_command_is_suggested():
    with pytest.raises(ConfigError, match="Did you mean show.limit"):
        parse_arguments(["show", "limit=3"])
