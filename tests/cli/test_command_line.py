"""The command as a person types it."""

import json
import os

import pytest

from pipeline.config import COMMANDS
from tests.support import servers, texts, tiny
from tests.support.mill import cli, contents


def test_help_shows_commands_keys_and_examples():
    done = cli("--help")
    assert done.returncode == 0
    assert all(word in done.stdout for word in (*COMMANDS, "corpus.path=", "Examples:"))
    assert cli("--version").stdout.startswith("tokenmill ")


@pytest.mark.slow
def test_every_command_prints_one_json_value_and_leaves_no_litter(mill):
    mill.write("a.jsonl", ["some text"])
    words = [*mill.words(), "pack.dir=packed", "export.dir=megatron"]
    further_words = {"purge": [f"corpus.blocklist={mill.write('ids', 'an id')}"], "rollback": ["snapshot=1"]}
    words.append("corpus.exclude=ids")
    for command in (name for name in COMMANDS if name != "train"):
        done = cli(command, *words, *further_words.get(command, []), "format=json", cwd=mill.folder)
        assert (done.returncode, json.loads(done.stdout)["format_version"]) == (0, 1), done.stderr
    assert sorted(os.listdir(mill.folder)) == ["corpus", "megatron", "out", "packed"]


def test_awkward_paths_and_values_need_no_inner_quotes(mill, tmp_path):
    corpus = mill.write("données, v=1.10 [ß] ~(x)'s/a.txt", "one\n<|endoftext|>\ntwo").parent
    keys = ["corpus.separator=<|endoftext|>", "output.dir=1.10", f"tokenizer.path={tiny.save(tmp_path / 'a,b {c}')}"]
    done = cli(f"corpus.path={corpus}", *keys, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    mill.out = tmp_path / "1.10"
    assert mill.texts() == ["one", "two"]


@pytest.mark.parametrize(
    ("words", "code", "shown"),
    [
        (["rnu"], 2, "Did you mean run?"),
        (["corpus.txt_field=body"], 2, "Did you mean corpus.text_field?"),
        (["+wokers=1"], 2, "Did you mean workers?"),
        (["workers=many"], 2, "workers: Value 'many'"),
        (["pack.seed=null"], 2, "pack.seed cannot be null"),
        (["corpus.include=null"], 2, "corpus.include cannot be null"),
        (["workers=0"], 2, "at least 1"),
        (["tokenizer=gpt2"], 2, "tokenizer.path=gpt2"),
        (["encode.eos=maybe"], 2, "auto, true, false"),
        (["task.index=3", "task.count=3"], 2, "from 0 to task.count - 1"),
        (["output.dir=null"], 2, "output.dir is not set"),
        (["tokenizer.path=./absent"], 3, "does not exist"),
        (["tokenizer.path=someone/unreachable"], 3, "could not be fetched from the Hub"),
        (["corpus.path=absent"], 4, "does not exist"),
        (["corpus.path=empty"], 4, "holds no data files"),
        (["output.dir=corpus"], 5, "not a tokenmill output: a.jsonl"),
        (["--workers", "2"], 2, "Write it as workers=VALUE"),
        (["--config-name", "absent"], 2, "no config file absent.yaml"),
        (["corpus.split=validation"], 2, "no saved DatasetDict"),
        (["corpus.separator=\\n\\n"], 2, "Leave it empty for a blank line"),
        (["tokenizer.path=chat-roles"], 3, "tokenizer=chat-roles"),
        (["stats", "output.dir=out/snapshots/000002"], 2, "Give out in its place, and add snapshot=2"),
        (["stats"], 2, "no published snapshot"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_gets_a_short_message_and_does_no_damage(mill, words, code, shown):
    mill.write("a.jsonl", ["text"])
    (mill.folder / "empty").mkdir()
    before = contents(mill.folder)
    nowhere = {"HF_ENDPOINT": f"http://127.0.0.1:{servers.free_port()}"}
    others = [word for word in mill.words() if word.split("=")[0] not in {own.split("=")[0] for own in words}]
    done = cli(*others, *words, cwd=mill.folder, env=os.environ | nowhere)
    assert (done.returncode, done.stdout) == (code, ""), done.stderr
    assert shown in done.stderr
    assert len(done.stderr.splitlines()) <= 4
    assert contents(mill.folder) == before
    assert not mill.out.exists()


def test_validate_exits_3_with_its_findings_as_json(tmp_path):
    done = cli("validate", f"tokenizer.path={tiny.save(tmp_path, {'tokenizer.json': '{'})}", "format=json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["rule"], finding["file"]) == (3, "unreadable-file", "tokenizer.json")


def test_a_config_file_of_the_users_own(mill):
    mill.write("a.jsonl", '{"body": "text"}')
    config = mill.folder / "nightly.yaml"
    config.write_text("defaults: [config, _self_]\ncorpus: {text_field: body}\nencode: {eos: true}\n")
    flags = ["--config-dir", mill.folder, "--config-name", "nightly"]
    assert "text_field: body" in cli(*flags, "--cfg", "job").stdout
    assert cli(*flags, *mill.words()).returncode == 0
    assert mill.texts() == ["text"]
    config.write_text("corpus: {text_field: body}\n")
    assert "Nothing changed" in cli(*flags, *mill.words()).stdout
    config.write_text("corpus: {text_feild: body}\n")
    assert "Did you mean corpus.text_field?" in cli(*flags, *mill.words()).stderr


@pytest.mark.parametrize("defaults", ["", "defaults: [config, _self_]\n"])
def test_a_group_on_the_command_line_outranks_the_users_file(tmp_path, defaults):
    (tmp_path / "nightly.yaml").write_text(defaults + "tokenizer: {path: theirs}\ncorpus: {path: theirs}\n")
    words = ["--config-name", "nightly.yaml", "corpus.max_bad_fraction=0.25", "corpus=sample", "tokenizer=byte-bpe"]
    shown = cli(*words, "executor=slurm", "--cfg", "job", cwd=tmp_path).stdout
    assert "theirs" not in shown
    assert all(line in shown for line in ("preset: byte-bpe", "name: slurm", "format: text", "max_bad_fraction: 0.25"))


@pytest.mark.parametrize("flag", ["--config-dir", "--config-path"])
def test_the_users_file_may_be_called_config(mill, flag):
    mill.write("a.jsonl", ["text"])
    (mill.folder / "configs").mkdir()
    (mill.folder / "configs/config.yaml").write_text("encode: {bos: true}\n")
    assert cli(flag, "configs", "--config-name", "config", *mill.words(), cwd=mill.folder).returncode == 0
    assert mill.texts() == ["<s>text"]


def test_a_mistyped_key_is_reported_as_json_too():
    assert json.loads(cli("wokers=1", "format=json").stdout)["exit_code"] == 2


@pytest.mark.slow
def test_a_sweep_over_tokenizers_is_compared(mill):
    mill.write("a.jsonl", texts.real())
    sweep = ["--multirun", "tokenizer=chat-roles,byte-bpe", "train.vocab_size=500", "corpus.path=corpus"]
    assert "its own folder" in cli(*sweep, "output.dir=sweep", cwd=mill.folder).stderr
    done = cli(*sweep, "output.dir=sweep/${tokenizer.preset}/out", "format=json", cwd=mill.folder)
    runs = {run["output"]: run for run in json.loads(done.stdout)}
    compared = json.loads(cli("compare", "sweep", "format=json", cwd=mill.folder).stdout)["outputs"]
    assert [(row["tokenizer"], row["special_inserted"]) for row in compared] == [("byte-bpe", 40), ("chat-roles", 20)]
    assert all(row["tokens"] == runs[row["dir"]]["tokens"] for row in compared)
    assert f"{compared[0]['tokens']:,}" in cli("compare", *runs, cwd=mill.folder).stdout
    assert sorted(os.listdir(mill.folder)) == ["corpus", "sweep"]
