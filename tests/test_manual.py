"""The manual works as it is written, and leaves nothing out."""

import json
import re

import datasets
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline import errors
from pipeline.config import COMMANDS, flatten
from tests.support import formats, needs
from tests.support.manual import ANSWERS, follow, lay_out_inputs
from tests.support.mill import Mill, jsonl
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_readme(checkout, installed):
    needs.tokenizer("gpt2"), needs.program("make")
    (checkout / "data").mkdir()
    (checkout / "data/a.jsonl").write_bytes(jsonl(["Hello world", "hello  WORLD"]))
    printed = follow("README.md", checkout, PYTEST_ADDOPTS="--help")  # or `make test` would come here again
    assert (checkout / "out/report.html").exists()
    assert "usage: pytest" in printed
    assert "Hello│·world" in printed
    assert list(datasets.load_from_disk(checkout / "packed")["train"]["input_ids"]) == [[15496, 995, 50256]]


@pytest.mark.slow
def test_the_guide_to_pretraining(tmp_path):
    lay_out_inputs(tmp_path)
    assert "Row 0 of train" in follow("docs/guide-pretraining.md", tmp_path)
    removed = pq.read_table(tmp_path / "selection/removed.parquet").to_pylist()
    assert [(row["id"], row["reason"]) for row in removed] == [
        ("page-1", "exact"),
        ("page-2", "benchmark"),
        ("page-3", "where"),
        ("page-4", "domain"),
        ("page-5", "quality"),
    ]
    assert json.loads((tmp_path / "web/stats.json").read_text())["masked"]["email"] == 1
    assert list(datasets.load_from_disk(tmp_path / "packed")) == ["train", "validation_web", "validation_code"]


def test_the_guide_to_chat(tmp_path):
    lay_out_inputs(tmp_path)
    assert re.search(r" \+ A│.*⟦</s>⟧\n", follow("docs/guide-chat.md", tmp_path))
    rows = datasets.load_from_disk(tmp_path / "packed")["train"]
    assert sum(map(len, rows["seq_lengths"])) == 1 + len(ANSWERS)
    assert "assistant_masks" in rows.column_names


def test_the_example_of_show_is_what_it_prints(tmp_path):
    mill = Mill(tmp_path, needs.tokenizer("gpt2"))
    mill.write("notes.jsonl", jsonl(["-"] * 6) + formats.lines([{"id": "note-7", "text": "Dear Ada,\n\tit works."}]))
    mill.run()
    printed = mill.cli("show", show__id="note-7").stdout.splitlines()[:3]
    assert "\n".join(["```text", *printed, ""]) in (ROOT / "docs/show.md").read_text()


def test_the_manual_has_every_key_exit_code_and_statistic(mill):
    def page(name):
        return (ROOT / f"docs/{name}.md").read_text()

    assert not [key for key in flatten(pipeline.Config()) if f"`{key}`" not in page("configuration")]
    assert not [name for name in COMMANDS if f"`{name}" not in page("configuration")]
    assert not [name for name in pipeline.__all__ if name.islower() and f"`{name}" not in page("python")]
    for kind in errors.TokenmillError.__subclasses__():
        assert f"| {kind.exit_code} |" in page("unattended")
    mill.write("a.jsonl", ["text"])
    assert not [field for field in mill.run().stats if f"`{field}" not in page("statistics")]
    assert not [field for field in mill.json("manifest") if f"`{field}`" not in page("output")]


def test_every_key_that_the_manual_names_exists():
    keys = set(flatten(pipeline.Config()))
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    for page in PAGES:
        named = set(re.findall(rf"(?<![\w/.-])((?:{sections})\.[a-z_]+)(?=[`=])", page.read_text()))
        assert not {key for key in named - keys if not key.endswith((".json", ".yaml", ".idx", ".bin"))}, page.name


def test_the_manuals_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                page.name,
                anchor,
            )
