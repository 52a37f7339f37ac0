"""The examples of docs/architecture.md are applied to a copy of the package, and then used from the command line."""

import gzip
import json
import os
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support import needs
from tests.support.mill import cli


def apply_section(heading, checkout):
    """Write the section's new files, and apply its diffs. Return the paths that it touches."""
    page = (needs.ROOT / "docs/architecture.md").read_text()
    section = page.split(f"\n### {heading}\n")[1].split("\n##")[0]
    touched = []
    for language, first_line, body in re.findall(r"^```(\w+)\n(.*?)\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
        path = first_line.split()[1]
        touched.append(path)
        if language == "python":
            (checkout / path).write_text(body)
        else:
            for hunk in body.split("@@\n"):
                apply_hunk(hunk, checkout / path)
    return touched


def apply_hunk(hunk, file):
    lines = hunk.splitlines(keepends=True)
    before = "\n" + "".join(line[1:] for line in lines if not line.startswith("+"))
    after = "\n" + "".join(line[1:] for line in lines)
    text = file.read_text()
    assert text.count(before) == 1, f"the page's context is not in {file} exactly once: {before!r}"
    file.write_text(text.replace(before, after))


@pytest.fixture
def package(tmp_path):
    """A folder with a copy of the package, which `python -m pipeline` imports when it runs there."""
    folder = tmp_path / "package"
    # With the compiled files and their dates, only what a test changes is compiled again.
    shutil.copytree(needs.ROOT / "pipeline", folder / "pipeline")
    shutil.copytree(needs.ROOT / "conf", folder / "conf")
    return folder


def run_in(package, command, *words):
    done = cli(command, "workers=1", *words, cwd=package, env=os.environ | {"PYTHONPATH": str(package)})
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_new_filter_reaches_the_results_the_list_the_report_and_the_fingerprint(mill, package):
    mill.write("a.jsonl", ["a real text", "Lorem ipsum dolor", "a real text", "put your text here", "more", "and more"])
    mill.run()
    mill.pack(pack__dir=mill.folder / "packed")
    touched = apply_section("Adding a filter", package)
    assert len(touched) == 3  # its own file, the registry and its key
    keys = [f"output.dir={mill.out}", "select.drop_placeholders=true"]

    selection = mill.folder / "selection"
    printed = run_in(package, "select", *keys, "select.dedup=exact", f"select.dir={selection}")
    assert re.search(r"left out of +with placeholder text +exact copies +share\n *output +2 +1 ", printed)
    assert re.search(r"lorem ipsum +placeholder +1\n", printed)
    listed = pq.read_table(selection / "removed.parquet").to_pylist()
    assert [(row["row"], row["reason"], row["match"]) for row in listed] == [
        (1, "placeholder", "lorem ipsum"),
        (2, "exact", "a.jsonl:0"),
        (3, "placeholder", "your text here"),
    ]
    report = (selection / "report.html").read_text()
    assert "<b>2</b>with placeholder text" in report
    assert "Lorem ipsum dolor" in report.split('<section id="placeholder">')[1]

    pack = ["pack", f"pack.dir={mill.folder / 'packed'}", "format=json"]
    without_filter = json.loads(run_in(package, *pack, keys[0]))
    assert without_filter["up_to_date"]
    assert without_filter["figures"]["removed"]["placeholder"] == 0
    with_filter = json.loads(run_in(package, *pack, *keys))
    assert not with_filter["up_to_date"]
    assert with_filter["figures"]["removed"]["placeholder"] == 2
    assert with_filter["figures"]["splits"]["train"]["documents"] == 4


def test_a_new_corpus_format_is_read_by_its_suffix(mill, package):
    apply_section("Adding a corpus format", package)
    mill.write("a.ft", "__label__news first text\nno label\n__label__sport second text\n")
    mill.write("b.ft.gz", gzip.compress(b"__label__news third text\n"))
    run_in(package, "run", *mill.words(workers=None, corpus__max_bad_fraction=0.5))
    assert mill.texts() == ["first text", "second text", "third text"]
    (reject,) = map(json.loads, (mill.out / "rejects.jsonl").read_text().splitlines())
    assert (reject["source"], reject["line"]) == ("a.ft", 2)
    assert reject["reason"] == "the line does not start with a label"


def test_a_new_export_format_is_written(mill, package):
    apply_section("Adding an export format", package)
    mill.write("a.jsonl", ["one", "two words", "and a third text"])
    mill.run()
    folder = mill.folder / "exported"
    printed = run_in(package, "export", f"output.dir={mill.out}", f"export.dir={folder}", "export.format=flat")
    (ids_file,) = folder.glob("train/*.ids")
    assert f"give my trainer: --data {ids_file.parent}\n" in printed
    documents = [row["input_ids"] for row in mill.rows()]
    assert np.fromfile(ids_file, "<u2").tolist() == [token for ids in documents for token in ids]
    assert np.fromfile(ids_file.with_suffix(".lengths"), "<i4").tolist() == [len(ids) for ids in documents]
