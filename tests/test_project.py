"""What lies around the package: its installs, make targets and scheduler examples."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.output.output import Output
from tests.support import needs
from tests.support.manual import outside_make
from tests.support.needs import ROOT, SOURCES
from tests.support.sweeps import sweep

pytestmark = pytest.mark.long

BIN = Path(sys.executable).parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", sweep(["wheel", "git"], quick=["wheel"]))
def test_an_installed_copy_runs_outside_the_checkout(mill, checkout, way):
    pip, site = [sys.executable, "-m", "pip"], mill.folder / "site"
    if way == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", checkout, cwd=mill.folder)
        (source,) = mill.folder.glob("*.whl")
    else:
        git = [needs.program("git"), "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *words)
        source = f"git+{checkout.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    shutil.rmtree(checkout)
    outside = {"cwd": mill.folder, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import pipeline.config as c; print(c.CONF_DIR)", **outside).startswith(str(site))
    keys = ["corpus=sample", "corpus.include=ast.py", "tokenizer=chat-roles", "train.vocab_size=400", "output.dir=out"]
    run(site / "bin/tokenmill", *keys, **outside)
    assert mill.rows()[0]["source"] == "ast.py"
    assert (mill.out / "report.html").exists()


@pytest.mark.slow
def test_make_targets_pass_on_awkward_paths_and_clean_spares_data(mill, checkout, installed, tiny_tokenizer):
    corpus = mill.write("it's a $b ${c} $(shell touch ran), corpus/a.jsonl", ["text"]).parent
    (corpus / "ids").write_text("some id")
    variables = [f"TOKENIZER={tiny_tokenizer}", f"CORPUS={corpus}", f"BLOCKLIST={corpus}/ids", "ARGS=workers=1"]
    targets = [
        "validate",
        "plan",
        "tokenize",
        "refresh",
        "stats",
        "history",
        "verify",
        "gc",
        "show",
        "compare",
        "select",
        "pack",
        "export",
        "purge",
        "help",
        "clean",
    ]
    shown = run(needs.program("make"), *targets, *variables, cwd=checkout, env=outside_make())
    assert "Nothing changed" in shown
    assert "make submit" in shown
    assert "match nothing: some id" in shown
    assert set(os.listdir(checkout)) == {*SOURCES, "out", "packed", "megatron"}
    assert len(pipeline.load(checkout / "out")) == 1


def test_make_rolls_back_and_prints_the_history(mill, checkout, installed):
    for text in ("first", "second"):
        mill.write("a.jsonl", [text])
        mill.run()
    make = [needs.program("make"), f"OUT={mill.out}"]
    run(*make, "rollback", "ARGS=snapshot=1", cwd=checkout, env=outside_make())
    assert mill.texts() == ["first"]
    assert "rollback to 1" in run(*make, "history", cwd=checkout, env=outside_make())


def test_make_targets_reach_a_pack(mill, checkout, installed):
    for count in (2, 3):
        mill.write("a.jsonl", [f"text {number}" for number in range(count)])
        mill.run()
        mill.pack(pack__dir=checkout / "my pack")

    def make(*words):
        return run(needs.program("make"), *words, cwd=checkout, env=outside_make())

    shown = make("pin", "verify", "PACKED=my pack", "ARGS=snapshot=1")
    assert "pinned, at my pack/snapshots/000001" in shown
    assert "Snapshot 1 of my pack is sound" in shown
    assert "kept: 1, 2" in make("gc", "ARGS='pack.dir=my pack' gc.keep=1")


def test_the_example_of_a_mix_works_through_make(mill, checkout, installed):
    mill.write("a.jsonl", [f"text {number}" for number in range(100)])
    mill.run()
    for name in ("web", "code", "maths"):
        shutil.copytree(mill.out, mill.folder / name)
    example = (ROOT / "scripts/mix.yaml").read_text().replace("/data/", f"{mill.folder}/").replace("2B", "4000")
    (checkout / "my mix.yaml").write_text(example)
    shown = run(needs.program("make"), "select", "pack", "MIX=my mix.yaml", cwd=checkout, env=outside_make())
    assert len(re.findall(r"maths .* 3\.00 ", shown)) == 2
    assert (checkout / "packed/validation_web").is_dir()


def localized(name, mill):
    """An example of scripts/, with its paths changed as its comment says."""
    text = (ROOT / "scripts" / name).read_text().replace("/data/tokenizer", str(mill.keys["tokenizer__path"]))
    text = text.replace("/opt/tokenmill/.venv/bin", str(BIN)).replace("/opt/tokenmill", str(ROOT))
    return text.replace("/data/tokens", str(mill.out)).replace("/data/", f"{mill.folder}/")


@pytest.mark.slow
def test_the_cron_line_is_silent_unless_the_refresh_fails(mill):
    *_, setting, job = localized("tokenmill.cron", mill).splitlines()
    command = ["env", "-i", "PATH=/usr/bin:/bin", setting, "sh", "-c", job.split(maxsplit=5)[5]]
    assert "exited with 4" in run(*command)
    mill.write("a.jsonl", ["text"])
    assert run(*command) == ""
    assert mill.texts() == ["text"]
    with Output(str(mill.out)).storage.exclusive():
        assert run(*command) == ""


def test_the_systemd_units_are_valid_and_their_command_works(mill):
    units = [mill.folder / name for name in ("tokenmill.service", "tokenmill.timer")]
    for unit in units:
        unit.write_text(localized(unit.name, mill))
    run(needs.program("systemd-analyze"), "verify", "--recursive-errors=no", *units)
    mill.write("a.jsonl", ["text"])
    run("env", *" ".join(re.findall("(?:Environment|ExecStart)=(.*)", units[0].read_text())).split())
    assert mill.texts() == ["text"]
