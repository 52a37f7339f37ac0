"""Looking up the merges of a BPE model, which are held as raw JSON."""

import pytest

from pipeline.tokenizer.merges import Merges


@pytest.mark.parametrize("write", [list, " ".join])
def test_a_merge_has_the_rank_of_its_place_in_either_form(write):
    pairs = [(f"a{number}", "é") for number in range(20_000)]  # more than one chunk
    merges = Merges(list(map(write, pairs)))
    assert [merges.rank_of(*pair) for pair in pairs] == list(range(len(pairs)))
    assert merges.rank_of("a", "1é") is None
    assert not merges.has_repeats


def test_a_repeated_merge_has_its_last_rank():
    merges = Merges(["a b", "b c", "a b"])
    assert merges.rank_of("a", "b") == 2
    assert merges.has_repeats


def test_a_model_without_merges_has_no_ranks():
    assert Merges(None).rank_of("a", "b") is None
