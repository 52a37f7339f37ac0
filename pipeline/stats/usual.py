"""Say what is usual among some files, and in which figures another file deviates from that.

This one rule judges a delivery against the earlier files (`delivery.py`), and a corpus's files against each other
(`outliers.py`). No fixed threshold would do: how far a healthy file strays depends on its folder, and on its size. So a
figure *deviates* only if it passes three tests:

1. It is more than five standard deviations from the median of the other files. The standard deviation is estimated
   from their median distance to the median, so that a few bad files do not inflate it. It is then widened by the larger
   of two allowances: a file with fewer documents strays further by chance, and a few files say little of what is usual.
2. It is not in or near the range of the others, leaving aside the most extreme tenth. A folder may hold two kinds of
   files, and then another one of the rarer kind is no news.
3. The distance matters. Where files are very alike, the first two tests would flag any difference.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from pipeline.stats.counts import Profile, SourceCounts, total_of, unpack_mix
from pipeline.stats.model import Deviation
from pipeline.stats.sources import rates, ratio

Shares = npt.NDArray[np.float64]
_MIN_STANDARD_DEVIATIONS = 5
# For normally distributed values, the standard deviation is this many times the median distance to the median.
_STANDARD_DEVIATION_PER_MEDIAN_DISTANCE = 1.4826
# At each end of the range, this share of the files is left aside, and at least so many.
_EXTREME_SHARE = 0.1
_MIN_EXTREME_FILES = 2
# A value is near the range if at most this share of its distance from the median lies outside the range.
_NEAR_THE_RANGE = 0.25
# A shorter document says less about the mix of tokens, and counts as a fraction of one.
_TOKENS_OF_A_FULL_DOCUMENT = 20


@dataclass(frozen=True)
class FileSet:
    """One file, or several that are judged as one. Files that an earlier release tokenized have no profile."""

    names: list[str]
    counts: SourceCounts
    profile: Profile | None = None

    @classmethod
    def joined(cls, sets: Sequence["FileSet"]) -> "FileSet":
        if len(sets) == 1:
            return sets[0]
        profiles = [files.profile for files in sets if files.profile]
        total = Profile()
        for profile in profiles:
            total.add(profile)
        names = [name for files in sets for name in files.names]
        return cls(names, total_of([files.counts for files in sets]), total if len(profiles) == len(sets) else None)

    @cached_property
    def values(self) -> dict[str, float]:
        """Every figure that is known, apart from `token_mix`, which depends on what the files are compared with."""
        counts = self.counts
        values = rates(counts)
        values["bytes_per_document"] = ratio(counts.text_bytes, counts.documents)
        values["special_strings"] = ratio(counts.special_literals, counts.documents)
        if profile := self.profile:
            values["special_strings"] = ratio(sum(profile.special_strings.values()), counts.documents)
            values["markup"] = ratio(profile.markup, profile.sampled)
            values["doubled_spaces"] = ratio(profile.doubled_spaces, profile.sampled)
        return values

    @cached_property
    def mix(self) -> Shares | None:
        """The *mix of tokens*: a coarse histogram of the sampled ids, as the share that each of its buckets has."""
        if self.profile is None:
            return None
        counts = unpack_mix(self.profile.mix)
        return counts / counts.sum() if counts.any() else None

    def documents_behind(self, figure: "Figure") -> float:
        """Return how many documents a figure was measured on."""
        if not figure.is_sampled or self.profile is None:
            return max(1, self.counts.documents)
        fullness = min(1, ratio(self.counts.tokens, self.counts.documents) / _TOKENS_OF_A_FULL_DOCUMENT)
        return max(1, self.profile.sampled * (fullness if figure is TOKEN_MIX else 1))


def _log(value: float) -> float:
    return math.log(max(value, 1e-9))


class Figure(NamedTuple):
    """How one figure is judged. The distances are measured after `scale`, so with `_log` they are ratios."""

    name: str
    # The standard deviation to allow for a single document. For n documents it is smaller by the root of n.
    noise: float
    # The least distance that matters is this, plus `min_fraction` of the usual value after `scale`.
    min_distance: float
    min_fraction: float = 0
    scale: Callable[[float], float] = float
    # 1 if only a rise counts, -1 if only a fall, and 0 for both.
    direction: int = 0
    is_sampled: bool = False


BYTES_PER_TOKEN = Figure("bytes_per_token", noise=0.5, min_distance=math.log(1.25), scale=_log)
WHITESPACE_SHARE = Figure("whitespace_share", noise=0.12, min_distance=0.10)
UNK_RATE = Figure("unk_rate", noise=0.02, min_distance=0.01)
TOKEN_MIX = Figure("token_mix", noise=0.3, min_distance=0.1, direction=1, is_sampled=True)
# All figures, starting with those that say most about the cause.
FIGURES = (
    Figure("special_strings", noise=0.3, min_distance=0, min_fraction=0.5, scale=math.sqrt, direction=1),
    Figure("markup", noise=0.35, min_distance=0.2, direction=1, is_sampled=True),
    Figure("doubled_spaces", noise=0.35, min_distance=0.2, direction=1, is_sampled=True),
    Figure("bytes_per_document", noise=1.0, min_distance=math.log(2), scale=_log, direction=-1),
    WHITESPACE_SHARE,
    UNK_RATE,
    BYTES_PER_TOKEN,
    TOKEN_MIX,
)


class _Norm(NamedTuple):
    """One figure among the usual files. All but `usual` are measured after the figure's `scale`."""

    usual: float | None  # the median, or None if no file has the figure
    center: float
    spread: float  # the standard deviation
    low: float
    high: float
    files: int
    documents: float  # of a typical file

    def standard_deviation(self, noise: float, documents: float) -> float:
        """Return how far a healthy file of so many documents strays by chance. `noise` is that of one document.

        The mean of n documents has the variance noise² / n. The spread already holds that for a typical file, so only
        the larger of two allowances is added.
        """
        for_a_smaller_file = 1 / documents - 1 / self.documents
        # The median is itself uncertain, like a mean over the documents of all the usual files.
        for_few_files = 1 / (min(documents, self.documents) * self.files)
        return math.sqrt(self.spread**2 + noise**2 * max(for_a_smaller_file, for_few_files))


class Usual:
    """What is usual among these files, of which there must be at least one."""

    def __init__(self, sets: Sequence[FileSet]) -> None:
        self.sets = sets
        self._norms: dict[str, _Norm] = {}

    def deviations(self, files: FileSet, figures: Iterable[Figure] = FIGURES) -> list[Deviation]:
        """Return the figures that pass all three tests."""
        found = []
        for figure in figures:
            if deviation := self.beyond_chance(files, figure):
                norm = self._norm(figure)
                distance = abs(figure.scale(deviation.value) - norm.center)
                if distance > figure.min_distance + figure.min_fraction * norm.center:
                    found.append(deviation)
        return found

    def beyond_chance(self, files: FileSet, figure: Figure) -> Deviation | None:
        """Return the figure if it passes the first two tests, however small the distance is."""
        value = self._distance_of_mix(files) if figure is TOKEN_MIX else files.values.get(figure.name)
        if value is None:
            return None
        norm = self._norm(figure)
        scaled = figure.scale(value)
        distance = scaled - norm.center
        is_in_harmless_direction = distance * figure.direction < 0
        by_chance = norm.standard_deviation(figure.noise, files.documents_behind(figure))
        if is_in_harmless_direction or abs(distance) <= _MIN_STANDARD_DEVIATIONS * by_chance:
            return None
        margin = _NEAR_THE_RANGE * abs(distance)
        if norm.low - margin <= scaled <= norm.high + margin:
            return None
        return Deviation(figure.name, value, norm.usual)

    def _norm(self, figure: Figure) -> _Norm:
        if figure.name not in self._norms:
            self._norms[figure.name] = self._measure(figure)
        return self._norms[figure.name]

    def _measure(self, figure: Figure) -> _Norm:
        if figure is TOKEN_MIX:
            known = self._with_mix
            # Each file is part of the mean, which pulls the mean towards it. The factor undoes that.
            factor = len(known) / max(1, len(known) - 1)
            values = [factor * (self._distance_of_mix(files) or 0) for files in known]
        else:
            known = [files for files in self.sets if figure.name in files.values]
            values = [files.values[figure.name] for files in known]
        if not known:
            # An earlier release did not count markup or doubled spaces. Most text has neither.
            return _Norm(None, center=0, spread=0, low=0, high=0, files=1, documents=math.inf)
        scaled = list(map(figure.scale, values))
        center = median(scaled)
        spread = _STANDARD_DEVIATION_PER_MEDIAN_DISTANCE * median(abs(value - center) for value in scaled)
        low, high = usual_range(scaled)
        documents = median(files.documents_behind(figure) for files in known)
        return _Norm(median(values), center, spread, low, high, len(known), documents)

    @cached_property
    def _with_mix(self) -> list[FileSet]:
        return [files for files in self.sets if files.mix is not None]

    @cached_property
    def _mean_mix(self) -> Shares:
        mean: Shares = np.array([files.mix for files in self._with_mix]).mean(axis=0)
        return mean

    def _distance_of_mix(self, files: FileSet) -> float | None:
        """Return the Jensen-Shannon distance to the usual mix: 0 for the same mix, and 1 for no bucket in common."""
        if files.mix is None or not self._with_mix:
            return None
        middle = (files.mix + self._mean_mix) / 2
        divergence = _entropy(middle) - (_entropy(files.mix) + _entropy(self._mean_mix)) / 2
        return math.sqrt(max(0, divergence))


def usual_range(values: Sequence[float]) -> tuple[float, float]:
    """Return the least and the greatest value without the extreme ones. Of under five, only the middle is left."""
    ordered = sorted(values)
    extremes = min(max(_MIN_EXTREME_FILES, int(_EXTREME_SHARE * len(ordered))), (len(ordered) - 1) // 2)
    return ordered[extremes], ordered[-1 - extremes]


def _entropy(shares: Shares) -> float:
    present = shares[shares > 0]
    return float(-(present * np.log2(present)).sum())
