"""The charts of an output's history in report.html, as coordinates. `nights.html.jinja` draws them in SVG.

A *night* is a run that refreshes an output, as a scheduler starts one every night. Its *delivery* is the files that
were new or changed. The charts are there to show a slow drift, which no single night gives away. Three choices serve
that:

- A chart has a dot for each night's delivery, beside a line for the whole corpus. The corpus dilutes a drift, so its
  line barely moves. A second line, the median of the nearby dots, takes out their noise.
- The axis covers the usual values only, and need not start at 0. One bad night would otherwise flatten all the others.
  A value beyond the axis is drawn as an arrow at its edge.
- The caption compares the first deliveries with the last, in numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median, quantiles
from typing import NamedTuple

from pipeline.report.formatting import compact
from pipeline.stats.history import DeliveryFigures, Run

# How many of the latest runs are drawn.
_MAX_RUNS = 365
# The median of this many deliveries makes one point of the trend, and one end of the caption's comparison.
_WINDOW = 7
# A delivery is off the axis if it is this many interquartile ranges outside the quartiles.
_FENCE = 3
# The axis spans at least this fraction of its largest value, so that a steady figure looks steady.
_MIN_SPAN = 0.04
# The caption is highlighted from this relative change on, provided that the first and last deliveries do not overlap.
_NOTABLE_CHANGE = 0.02
# The area of the plot, in the units of the SVG's viewBox. The template has these numbers too.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 10, 126

Figures = Run | DeliveryFigures


class _Figure(NamedTuple):
    title: str
    value: Callable[[Figures], float | None]  # None for a rate whose denominator is 0
    format: Callable[[float], str]
    of_corpus: bool = True
    of_deliveries: bool = True


def _per(count: int, total: int, unit: int) -> float | None:
    return unit * count / total if total else None


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else compact(value)


_FIGURES = (
    _Figure("Tokens in the corpus", lambda it: it.tokens, compact, of_deliveries=False),
    _Figure("Tokens delivered", lambda it: it.tokens, compact, of_corpus=False),
    _Figure("Bytes per token", lambda it: it.bytes_per_token if it.tokens else None, "{:.2f}".format),
    _Figure("Whitespace share", lambda it: it.whitespace_share if it.tokens else None, "{:.2%}".format),
    _Figure(
        "Special-token strings per million tokens",
        lambda it: _per(it.special_literals, it.tokens, 10**6),
        _three_digits,
    ),
    _Figure(
        "Rejects per thousand records", lambda it: _per(it.rejected, it.documents + it.rejected, 1000), _three_digits
    ),
)


class Dot(NamedTuple):
    """One delivery."""

    x: float
    y: float
    off_axis: int  # 1 if its value is above the axis, -1 if below, and otherwise 0
    is_stopped: bool
    label: str


@dataclass(frozen=True)
class NightChart:
    title: str
    ticks: list[tuple[float, str]]  # the height and the label of each line of the grid
    corpus: str  # the points of a line, as SVG takes them
    trend: str
    dots: list[Dot]
    caption: str
    has_drifted: bool


@dataclass(frozen=True)
class Nights:
    runs: list[Run]
    charts: list[NightChart]
    rollbacks: list[float]  # the x of each


class _Axis(NamedTuple):
    low: float
    high: float

    def y(self, value: float) -> float:
        fraction = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(_BOTTOM - fraction * (_BOTTOM - _TOP), 1)


def nights_of(history: list[Run]) -> Nights | None:
    """Lay out the charts of these runs, which are oldest first. One run alone makes no chart."""
    runs = history[-_MAX_RUNS:]
    if len(runs) < 2:
        return None
    xs = [round(_LEFT + (_RIGHT - _LEFT) * index / (len(runs) - 1), 1) for index in range(len(runs))]
    rollbacks = [x for x, run in zip(xs, runs, strict=True) if run.restores]
    return Nights(runs, [_chart(figure, dict(zip(xs, runs, strict=True))) for figure in _FIGURES], rollbacks)


def _chart(figure: _Figure, runs: dict[float, Run]) -> NightChart:
    """Lay out one figure's chart. The keys of `runs`, and of each series of values below, are x coordinates."""
    corpus: dict[float, float] = {}
    delivered: dict[float, float] = {}
    for x, run in runs.items():
        if figure.of_corpus and run.status == "published" and (value := figure.value(run)) is not None:
            corpus[x] = value
        # A first build delivers the whole corpus, and is no night like the others.
        is_a_night = figure.of_deliveries and run.previous is not None
        if is_a_night and run.delivery and (value := figure.value(run.delivery)) is not None:
            delivered[x] = value
    published = {x: value for x, value in delivered.items() if runs[x].status == "published"}
    trend = _running_median(published)
    axis = _axis_for([*corpus.values(), *trend.values(), *_without_outliers(list(published.values()))])

    dots = []
    for x, value in delivered.items():
        run = runs[x]
        name = f"snapshot {run.snapshot}" if run.snapshot else "stopped"
        off_axis = (value > axis.high) - (value < axis.low)
        dots.append(
            Dot(x, axis.y(value), off_axis, not run.snapshot, f"{run.time[:10]}, {name}: {figure.format(value)}")
        )
    caption, has_drifted = _caption(figure, list(corpus.values()), list(published.values()))
    return NightChart(
        title=figure.title,
        ticks=[(axis.y(value), figure.format(value)) for value in (axis.low, sum(axis) / 2, axis.high)],
        corpus=" ".join(f"{x},{axis.y(value)}" for x, value in corpus.items()),
        trend=" ".join(f"{x},{axis.y(value)}" for x, value in trend.items()),
        dots=dots,
        caption=caption,
        has_drifted=has_drifted,
    )


def _running_median(series: dict[float, float]) -> dict[float, float]:
    """Return the median around each point. Too few points for one window have no trend."""
    values = list(series.values())
    if len(values) < _WINDOW:
        return {}
    reach = _WINDOW // 2
    return {x: median(values[max(0, index - reach) : index + reach + 1]) for index, x in enumerate(series)}


def _without_outliers(values: list[float]) -> list[float]:
    if len(values) < _WINDOW:
        return values
    first, _, third = quantiles(values)
    margin = _FENCE * (third - first)
    # The margin is 0 if most nights have one value, usually 0. Every other night would then be an outlier, and the
    # chart would be flat. So all values are kept.
    return [value for value in values if first - margin <= value <= third + margin] if margin else values


def _axis_for(values: list[float]) -> _Axis:
    if not any(values):
        return _Axis(0, 1)
    low, high = min(values), max(values)
    shortfall = max(0, _MIN_SPAN * high - (high - low))
    return _Axis(max(0, low - shortfall / 2), high + shortfall / 2)


def _caption(figure: _Figure, corpus: list[float], delivered: list[float]) -> tuple[str, bool]:
    """Compare the start of a chart with its end, and say whether the deliveries have drifted."""
    count = min(_WINDOW, len(delivered) // 2)
    if count >= 3:
        first, last = delivered[:count], delivered[-count:]
        before, now = median(first), median(last)
        are_apart = min(last) > max(first) or max(last) < min(first)
        has_drifted = count == _WINDOW and are_apart and abs(now - before) > _NOTABLE_CHANGE * before
        return f"First {count} deliveries to last {count}: {_change(figure, before, now)}", has_drifted
    if len(corpus) > 1:
        return f"The corpus: {_change(figure, corpus[0], corpus[-1])}", False
    return "", False


def _change(figure: _Figure, before: float, now: float) -> str:
    relative = f" ({now / before - 1:+.1%})" if before else ""
    return f"{figure.format(before)} → {figure.format(now)}{relative}"
