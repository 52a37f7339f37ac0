"""A file is an outlier only if it is large enough to judge, and differs both unusually and noticeably."""

from pipeline.stats.counts import SourceCounts
from pipeline.stats.outliers import find_outliers


def files(*bytes_per_token, tokens=1000):
    return [
        SourceCounts(f"{n}", tokens=tokens, text_bytes=int(rate * tokens)) for n, rate in enumerate(bytes_per_token)
    ]


def test_a_file_is_judged_from_a_thousand_tokens_on():
    usual = files(4, 4, 4, 4)
    assert find_outliers([*usual, SourceCounts("odd", tokens=1000, text_bytes=1000)]) == {"odd": ["bytes_per_token"]}
    assert find_outliers([*usual, SourceCounts("odd", tokens=999, text_bytes=999)]) == {}


def test_files_that_vary_widely_have_no_outlier():
    assert find_outliers(files(2, 3, 4, 5, 6)) == {}


def test_a_slight_difference_from_identical_files_is_no_outlier():
    assert find_outliers(files(4, 4, 4, 4, 4.5)) == {}
