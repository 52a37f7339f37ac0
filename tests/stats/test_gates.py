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
