"""`compare` by group gives what a slow recount of each group's own text gives."""

import json
import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest

from pipeline.errors import ConfigError
from pipeline.stats import groups
from tests.support import formats, needs
from tests.support.browser import SCRIPT, opened
from tests.support.mill import cli

LANGUAGES = {
    "en": ["The cat sat on the mat.", "all in lower case\n\tand indented"],
    "fr": ["Où est l'hôtel ?"],
    "am": ["ሰላም ለዓለም 😀", "ጤና ይስጥልኝ"],
    f"{SCRIPT}\x1b[1m": ["plain"],
    None: ["no language"],
}


def write_corpus(mill):
    for number in range(2):
        records = [{"lang": name, "text": texts[number % len(texts)]} for name, texts in LANGUAGES.items()]
        mill.write(f"folder{number}/a.jsonl", formats.lines(records))
    mill.keys["corpus__keep_fields"] = ["lang", "text"]


def ink(text):
    return Counter("".join(text.split()).encode())


def as_normalized(text, name):
    """BERT decomposes accented letters, and that alone is no loss."""
    return unicodedata.normalize("NFD", text) if name == "bert" else text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "tinyllama-v1.1"])
def test_the_figures_of_each_group(new_mill, name):
    mill = new_mill(needs.tokenizer(name))
    write_corpus(mill)
    mill.run()
    mill.write("folder0/later.jsonl", formats.lines([{"lang": "fr", "text": "Déjà vu"}]))
    unk = (mill.run().stats["unk"] or {}).get("id")
    decode = mill.decode
    ways = {
        "lang": lambda row: row["lang"] or "(none)",
        "folder": lambda row: row["source"][:7],
        "source": lambda row: row["source"],
    }
    for by, name_of in ways.items():
        found = {group["name"]: group for group in mill.compare(compare__by=by).outputs[0]["groups"]}
        assert found.keys() == set(map(name_of, mill.rows()))
        for label, group in found.items():
            rows = [row for row in mill.rows() if name_of(row) == label]
            text, ids = "".join(row["text"] for row in rows), [id for row in rows for id in row["input_ids"]]
            lost, size = ink(as_normalized(text, name)) - ink(decode(ids, skip_special_tokens=True)), len(text.encode())
            figures = [group[key] for key in ("documents", "bytes_per_token", "unk_rate", "text_lost")]
            assert figures == [len(rows), size / len(ids), ids.count(unk) / len(ids), lost.total() / size]
        if by == "lang":
            assert (found["am"]["text_lost"] > 0.2) == (name in ("bert", "t5"))


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_the_table_has_a_cell_for_each_group_and_output(mill, width):
    write_corpus(mill)
    outputs, page = [mill.out, mill.folder / "gpt2"], mill.folder / "new/compared.html"
    mill.run(), mill.run(output__dir=outputs[1], tokenizer__path=needs.tokenizer("gpt2"))
    printed = cli("compare", *outputs, "compare.by=lang", f"compare.report={page}").stdout
    tiny, gpt2 = [sum(len(row["input_ids"]) for row in mill.rows(output) if row["lang"] == "en") for output in outputs]
    over_best = f"+{tiny / gpt2 - 1:.1%}"
    (line,) = [line for line in printed.splitlines() if line.startswith("en ")]
    assert line.split()[3:] == [over_best, "*", "best"]
    assert "\x1b" not in printed
    with opened(page, width) as shown:
        assert shown.locator("#groups td.best, #groups td.behind").count() == 2 * (1 + len(LANGUAGES))
        assert shown.locator("#groups tr:has(b:text-is('en')) td + td b").all_inner_texts() == [over_best, "best"]
        assert SCRIPT in shown.inner_text("#groups")


def test_a_grouping_that_was_not_counted_is_refused(mill, monkeypatch):
    monkeypatch.setattr(groups, "MAX_GROUPS", 4)
    write_corpus(mill)
    mill.run()
    for keys, message in [
        ({"compare__by": "lang"}, "no counts by lang"),
        ({"compare__by": "url"}, "Choose folder, source, lang, text, or"),
        ({"compare__report": mill.corpus / "folder0/a.jsonl"}, "ends in .html"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mill.compare(**keys)


def test_an_output_of_the_first_release_has_all_but_the_text_lost(tmp_path):
    output = shutil.copytree(needs.ROOT / "tests/fixtures/format-1/output", tmp_path / "out")
    (compared,) = json.loads(cli("compare", output, "compare.by=folder", "format=json").stdout)["outputs"]
    assert sum(group["tokens"] for group in compared["groups"]) == compared["tokens"]
    assert {group["text_lost"] for group in compared["groups"]} == {None}


@pytest.mark.parametrize("size", [5, 200_000, 200_001])
def test_bytes_are_counted_alike_in_pairs(size):
    values = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    assert groups._count_bytes_in_pairs(values).tolist() == np.bincount(values, minlength=256).tolist()
