"""Where the gates draw their lines, and what they say."""

import pytest

from pipeline import CorpusConfig, GatesConfig
from pipeline.errors import CorpusError, GateError
from pipeline.stats.counts import SourceCounts
from pipeline.stats.gates import check_gates, check_records


def file(name, tokens, **counts):
    return SourceCounts(name, documents=tokens // 10, tokens=tokens, text_bytes=4 * tokens, **counts)


def failure(sources, previous=None, **gates):
    """Return the error of the gates, or None if they pass."""
    try:
        check_gates(sources, previous, GatesConfig(**gates))
    except GateError as error:
        return error
    return None


def test_a_ceiling_may_be_reached_but_not_passed():
    assert failure([file("a", 100, special_literals=2)], max_special_literals=2) is None
    assert failure([file("a", 100, special_literals=3)], max_special_literals=2)


def test_shrinking_is_drift():
    assert failure([file("a", 700)], [file("a", 1000)], max_drift=0.2)
    assert failure([file("a", 900)], [file("a", 1000)], max_drift=0.2) is None


def test_blocked_records_are_not_bad_records():
    check_records([file("a", 100, rejected=5, blocked=5)], [], set(), CorpusConfig())
    with pytest.raises(CorpusError, match="1 of 15 records"):
        check_records([file("a", 100, rejected=5, blocked=4)], [], set(), CorpusConfig())


def test_drift_is_told_in_whole_numbers_and_with_the_files_that_are_gone():
    kept = file("kept.jsonl", 694_040)
    error = failure([kept], [kept, file("lost.jsonl", 1_000_000)], max_drift=0.2)
    assert error.message == (
        "gates.max_drift=0.2 failed, because the number of documents fell from 169,404 to 69,404, and the number of "
        "tokens fell from 1,694,040 to 694,040. Caused by: lost.jsonl (gone, -1,000,000 tokens)."
    )
    assert "restore the files that are gone" in error.remedy


def test_a_ceiling_is_told_without_exponents():
    sources = [file("a.jsonl", 80_000_000, special_literals=1_694_040, unk_tokens=1000)]
    assert failure(sources, max_special_literals=1_000_000, max_unk_rate=0).message.splitlines() == [
        "gates.max_unk_rate=0 failed, because the share of unk tokens is 0.0000125. Caused by: a.jsonl (0.0000125).",
        "gates.max_special_literals=1000000 failed, because the number of special tokens' strings in the text is "
        "1,694,040. Caused by: a.jsonl (1,694,040).",
    ]
