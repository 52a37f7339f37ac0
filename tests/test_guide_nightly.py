"""The guide to a nightly refresh works as it is written."""

import json
import re
import subprocess

import pytest

import pipeline
from tests.support.manual import follow, lay_out_inputs, outside_make
from tests.support.mill import jsonl, read_table
from tests.support.needs import ROOT
from tests.support.nights import pages

PAGE = "docs/guide-nightly.md"
TEXT = (ROOT / PAGE).read_text()
# The page shows a run on another corpus. These parts of its output are the same for any corpus.
MESSAGES = [
    "gates.max_damaged=0.25 failed. In tuesday.jsonl, 2,000 of 2,000 documents are copies of one text",
    "wednesday.jsonl differs from the earlier files: doubled spaces in 100% of the documents",
    "The next refresh would add again: wednesday.jsonl",
]


def run_in(folder, *command):
    return subprocess.check_output(command, cwd=folder, env=outside_make(), text=True)


@pytest.mark.slow
def test_one_bad_night_is_stopped_and_one_is_rolled_back(tmp_path):
    lay_out_inputs(tmp_path)
    printed = " ".join(follow(PAGE, tmp_path, with_errors=True).split())
    assert "exit code 6" in printed
    assert printed.count("Nothing changed") == 2
    assert [message for message in MESSAGES if message not in TEXT] == []
    assert [message for message in MESSAGES if message not in printed] == []

    output = tmp_path / "tokens"
    runs = [json.loads(line) for line in (output / "history.jsonl").read_text().splitlines()]
    assert [(run["snapshot"], run["restores"]) for run in runs] == [(1, None), (None, None), (2, None), (3, 1)]
    assert read_table(output) == read_table(output / "snapshots/000001")
    assert re.search(r"^tokenmill_exit_code\S+ 0$", (tmp_path / "metrics/tokenmill.prom").read_text(), re.MULTILINE)

    data, tokenizer = re.search(r"(?s)--data-path (\S+) .*-model (\S+)", TEXT).groups()
    assert (tmp_path / f"{data}.bin").stat().st_size == 2 * sum(pipeline.load(output)["length"])
    assert (tmp_path / tokenizer / "tokenizer.json").exists()


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_the_same_script_runs_on_slurm(tmp_path, cluster):
    lay_out_inputs(tmp_path)
    follow(PAGE, tmp_path)
    (executor,) = re.findall(r"(?s)```yaml\n(executor:.*?)```", TEXT)
    settings = tmp_path / "nightly.yaml"
    settings.write_text(executor + settings.read_text())
    (tmp_path / "raw/web/thursday.jsonl").write_bytes(jsonl(pages(1)))
    assert "Published snapshot 4" in run_in(tmp_path, "sh", "nightly.sh")
    assert list(tmp_path.glob("tokens/slurm/*"))
