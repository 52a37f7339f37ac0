"""The statistics count the entries that a model would hardly see, and list the longest."""

import shutil

import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.stats import summary
from tests.support import needs
from tests.support.browser import opened
from tests.support.mill import configure

# The tokens are "a" 20 times, " the" 10 times, "in" 9 times, and EOS.
TEXT = "a" * 20 + " the" * 10 + "in" * 9


@pytest.mark.parametrize(("tokens_per_occurrence", "rare_below", "rare"), [(10_000_000, 10, 2), (2, 20, 3)])
def test_unused_and_rare_entries_are_counted(mill, monkeypatch, tokens_per_occurrence, rare_below, rare):
    monkeypatch.setattr(summary, "_TOKENS_PER_RARE_OCCURRENCE", tokens_per_occurrence)
    mill.write("a.jsonl", [TEXT])
    undertrained = mill.run().stats["vocabulary"]["undertrained"]
    counts = pq.read_table(mill.out / "tokens.parquet")["count"].to_pylist()
    assert undertrained["unused"] == counts.count(0)
    assert (undertrained["rare_below"], undertrained["rare"]) == (rare_below, rare)


def test_the_longest_are_listed_and_shown(mill):
    mill.write("a.jsonl", [TEXT])
    longest = mill.run().stats["vocabulary"]["undertrained"]["longest"]
    # The special tokens are longer, and " the" occurs just often enough.
    assert [(token["text"], token["count"]) for token in longest[:4]] == [("    ", 0), (" t", 0), ("he", 0), ("in", 9)]
    with opened(mill.out / "report.html", 360) as page:
        assert "268 entries never occur, and 2 more occur fewer than 10 times" in page.inner_text("#undertrained")
        assert page.locator("#undertrained .chips span").all_inner_texts()[:4] == ["·×4 0", "·t 0", "he 0", "in 9"]


def test_the_statistics_of_an_earlier_release_are_shown_without_them(tmp_path):
    output = shutil.copytree(needs.ROOT / "tests/fixtures/format-1/output", tmp_path / "out")
    assert "undertrained" not in pipeline.statistics(configure(output__dir=output))["vocabulary"]
    assert "hardly see" not in (output / "report.html").read_text()
