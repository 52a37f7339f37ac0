"""`tokenizers` 0.23 beside version 1."""

import subprocess

import pytest

from pipeline.tokenizer.library import IS_OLD
from tests.support import needs, oracle

pytestmark = pytest.mark.skipif(IS_OLD, reason="it compares the two versions from the side of version 1")


def old(mill, **keys):
    words = [needs.environment("oracle", "test"), "-m", "pipeline", "run", *mill.words(**keys)]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.slow
def test_a_refresh_under_the_other_version_is_refused_only_where_rows_could_differ(mill):
    mill.write("a.jsonl", ["one\u061dtwo"])
    mill.run()
    assert "Nothing changed" in old(mill).stdout
    mill.keys |= {"tokenizer__path": needs.tokenizer("bert"), "output__rebuild": True}
    mill.run()
    assert "Unicode tables" in old(mill, output__rebuild=False).stderr
    assert "times slower" in old(mill).stderr


def test_recent_marks_get_the_ids_of_the_installed_version(mill):
    folder, texts = needs.tokenizer("pythia"), ["a\u07fd\u0334", "e\u0301\u1df6\u0334"]
    mill.write("a.jsonl", texts)
    assert old(mill, tokenizer__path=folder, encode__eos=False).returncode == 0
    assert [row["input_ids"] for row in mill.rows()] == oracle.ask("encode", folder=folder, texts=texts)["ids"]
