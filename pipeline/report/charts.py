"""The bar charts of report.html, as numbers. The template draws each bar with CSS, so the page needs no script."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.report.formatting import WHITESPACE_CLASS_LABELS, visible
from pipeline.stats.model import Stats, Whitespace
from pipeline.stats.sources import ratio

# How many bars the charts of the most frequent tokens have.
_TOP_WHITESPACE_TOKENS = 6
_TOP_TOKENS = 10
# Whitespace tokens that are longer than this many characters are counted together, in the last bar.
_MAX_WHITESPACE_LENGTH = 32


@dataclass(frozen=True)
class Bar:
    label: str
    count: int
    share: float  # the count as a fraction of all tokens, or of all rows
    size: float  # the bar's length, as a percentage of the chart's longest


@dataclass(frozen=True)
class Charts:
    whitespace_by_class: list[Bar]
    whitespace_by_length: list[Bar]
    top_whitespace: list[Bar]
    top_tokens: list[Bar]
    row_lengths: list[Bar]


class _Value(NamedTuple):
    label: str
    amount: int


def charts_of(stats: Stats) -> Charts:
    whitespace = stats.whitespace
    by_class = [_Value(WHITESPACE_CLASS_LABELS[name], share.tokens) for name, share in whitespace.by_class.items()]
    top_whitespace = [
        _Value(visible(token.text), token.count) for token in whitespace.most_used(_TOP_WHITESPACE_TOKENS)
    ]
    top_tokens = [_Value(visible(token.text), token.count) for token in stats.vocabulary.top[:_TOP_TOKENS]]
    row_lengths = [_Value(_power_of_two_label(bucket.start), bucket.documents) for bucket in stats.lengths.histogram]
    return Charts(
        whitespace_by_class=_bars(by_class, stats.tokens),
        whitespace_by_length=_bars(_whitespace_by_length(whitespace), stats.tokens),
        top_whitespace=_bars(top_whitespace, stats.tokens),
        top_tokens=_bars(top_tokens, stats.tokens),
        row_lengths=_bars(row_lengths, sum(rows.amount for rows in row_lengths)),
    )


def _bars(values: list[_Value], total: int) -> list[Bar]:
    largest = max((value.amount for value in values), default=0)
    bars = []
    for label, amount in values:
        bars.append(Bar(label, amount, share=ratio(amount, total), size=round(ratio(100 * amount, largest), 1)))
    return bars


def _whitespace_by_length(whitespace: Whitespace) -> list[_Value]:
    """Return a value for every length up to the longest that occurs, so that the axis has no gaps."""
    tokens_by_length = {entry.length: entry.tokens for entry in whitespace.by_run_length if entry.tokens}
    longest = min(max(tokens_by_length, default=0), _MAX_WHITESPACE_LENGTH)
    values = [_Value(str(length), tokens_by_length.get(length, 0)) for length in range(1, longest + 1)]
    if longer := sum(tokens for length, tokens in tokens_by_length.items() if length > longest):
        values.append(_Value(f"{longest + 1}+", longer))
    return values


def _power_of_two_label(length: int) -> str:
    """Return a label such as 512, 4k or 1M."""
    if length >= 2**20:
        return f"{length // 2**20}M"
    if length >= 2**10:
        return f"{length // 2**10}k"
    return str(length)
