"""Find the files or folders that differ sharply from the rest, and list the most notable ones for stats.json.

A file is an outlier in a rate, such as bytes per token, if it is far from the median of all files in two senses:

1. By more than five standard deviations. The deviation is estimated from the median distance to the median, so that
   the outliers themselves do not inflate it.
2. By an amount that matters. Where files are very alike the deviation is nearly 0, and the first test alone would flag
   any difference.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from pipeline.stats.counts import SourceCounts
from pipeline.stats.model import Breakdown, SourceRow
from pipeline.stats.sources import rates

# How many files, and how many folders, stats.json lists.
MAX_LISTED = 500
# The rates of a file with fewer tokens vary too much by chance, so it is not judged.
_MIN_TOKENS = 1000
# With fewer files to judge, there is no "rest" to differ from.
_MIN_FILES = 4
_MIN_DEVIATIONS = 5
# For normally distributed values, the standard deviation is this many times the median distance to the median.
_DEVIATION_PER_MEDIAN_DISTANCE = 1.4826


class _Distance(NamedTuple):
    relative: float = 0.0  # as a fraction of the median
    absolute: float = 0.0


# The least distance from the median that matters, for each rate.
_MIN_DISTANCE = {
    "bytes_per_token": _Distance(relative=0.25),
    "whitespace_share": _Distance(absolute=0.10),
    "unk_rate": _Distance(absolute=0.01),
}


def breakdown(sources: list[SourceCounts]) -> Breakdown:
    """Count these files or folders and their outliers, and list the outliers first and then the largest."""
    outliers = find_outliers(sources)
    ranked = sorted(sources, key=lambda source: (source.source not in outliers, -source.tokens, source.source))
    listed = []
    for source in ranked[:MAX_LISTED]:
        fields = msgspec.structs.asdict(source) | rates(source) | {"outlier": outliers.get(source.source, [])}
        listed.append(msgspec.convert(fields, SourceRow))
    return Breakdown(count=len(sources), outliers=len(outliers), listed=listed)


def find_outliers(sources: list[SourceCounts]) -> dict[str, list[str]]:
    """Return the name of each outlier, with the names of the rates in which it stands out."""
    judged = [source for source in sources if source.tokens >= _MIN_TOKENS]
    if len(judged) < _MIN_FILES:
        return {}
    all_rates = list(map(rates, judged))
    outliers: dict[str, list[str]] = {}
    for rate, min_distance in _MIN_DISTANCE.items():
        values = np.array([source_rates[rate] for source_rates in all_rates])
        median = _median(values)
        distances = np.abs(values - median)
        is_unusual = distances > _MIN_DEVIATIONS * _DEVIATION_PER_MEDIAN_DISTANCE * _median(distances)
        matters = distances > min_distance.relative * median + min_distance.absolute
        for index in np.flatnonzero(is_unusual & matters).tolist():
            outliers.setdefault(judged[index].source, []).append(rate)
    return outliers


def _median(values: np.ndarray) -> float:
    """Return the median. `np.median` imports `numpy.ma` on its first call, which would slow down every small run."""
    ordered = np.sort(values)
    lower_middle = ordered[(len(ordered) - 1) // 2]
    upper_middle = ordered[len(ordered) // 2]
    return float(lower_middle + upper_middle) / 2
