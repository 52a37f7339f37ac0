"""Checks too costly for every document, made on a sample that a seeded hash of the text picks.

The sample is one document in 256 or, if that gives fewer than 50, the 50 with the lowest hashes.
Either way it does not depend on how the corpus is sharded.
"""

import re
from dataclasses import dataclass

import numpy as np

from pipeline.arrays import Ragged, row_hashes, strings
from pipeline.config import EncodeConfig
from pipeline.corpus.batch import Batch
from pipeline.stats.counts import LEAST_SAMPLE, SAMPLE_THRESHOLD, Loss, SampleCounts, Tally
from pipeline.tokenizer.engines.choice import Engines, counter_without_whitespace
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import WHITESPACE

SEED = 1
MOST_CHARACTERS = 16_000
_EXCERPT_MARGIN = 30
_SPACING = re.compile(f"[{WHITESPACE}]")
_NO_WHITESPACE = dict.fromkeys(map(ord, WHITESPACE))


@dataclass(frozen=True, order=True)
class Picked:
    key: int
    source: str
    row: int
    text: str


class DisagreementError(Exception):
    """The fast engine gave other ids than the reference."""


class Sample:
    """Collects the sampled texts of one unit."""

    def __init__(self) -> None:
        self._count = 0
        self._spare: list[Picked] = []  # the lowest hashes above the threshold

    def pick(self, batch: Batch) -> list[Picked]:
        """The documents below the threshold."""
        texts = Ragged.of(batch.texts[0])
        keys = row_hashes(batch.texts[0], SEED)

        def picked(document: int) -> Picked:
            text = texts[document][: 4 * MOST_CHARACTERS].tobytes().decode("utf-8", "ignore")
            return Picked(int(keys[document]), *batch.place(document), text[:MOST_CHARACTERS])

        found = list(map(picked, np.flatnonzero(keys < SAMPLE_THRESHOLD).tolist()))
        self._count += len(found)
        if self._count < LEAST_SAMPLE:
            ceiling = self._spare[-1].key if len(self._spare) == LEAST_SAMPLE else 2**64 - 1
            others = np.flatnonzero((keys >= SAMPLE_THRESHOLD) & (keys <= ceiling))
            lowest = others[np.argsort(keys[others], kind="stable")[:LEAST_SAMPLE]]
            self._spare = sorted([*self._spare, *map(picked, lowest.tolist())])[:LEAST_SAMPLE]
        return found

    def top_up(self) -> list[Picked]:
        """The further documents that bring a small sample to its least size."""
        return self._spare[: max(0, LEAST_SAMPLE - self._count)]


class Examiner:
    def __init__(self, spec: Spec, engines: Engines, encode: EncodeConfig) -> None:
        self._spec = spec
        self._engines = engines
        self._count_without_whitespace = counter_without_whitespace(spec, encode)

    def examine(self, tally: Tally, picked: list[Picked]) -> None:
        if not picked:
            return
        texts = strings([document.text for document in picked])
        encoded = self._engines.reference.encode(texts)
        if self._engines.is_fast and not self._engines.active.encode(texts).equals(encoded):
            raise DisagreementError
        for index, document in enumerate(picked):
            text = document.text
            ids = encoded[index].tolist()
            back = self._spec.compiled.decode(ids, skip_special_tokens=False)
            lost = back != text
            other = lost and back.translate(_NO_WHITESPACE) != text.translate(_NO_WHITESPACE)
            spacing = lost and (not other or _SPACING.findall(back) != _SPACING.findall(text))
            saved = self._count_without_whitespace(text) - len(ids) if self._count_without_whitespace else 0
            found = SampleCounts(1, len(ids), saved, int(spacing), int(other))
            if document.key < SAMPLE_THRESHOLD:
                tally.sampled += found
            if tally.sampled.documents < LEAST_SAMPLE:
                tally.lowest.append((document.key, found))
            if lost and tally.would_show(document.key, whitespace_only=not other):
                tally.add_losses([(document.key, _loss(document, back, whitespace_only=not other))])


def _loss(document: Picked, back: str, *, whitespace_only: bool) -> Loss:
    """Both texts around their first difference, or their first in more than whitespace."""
    sides = [document.text, back]
    compared = sides if whitespace_only else [side.translate(_NO_WHITESPACE) for side in sides]
    same = next((n for n, (a, b) in enumerate(zip(*compared, strict=False)) if a != b), min(map(len, compared)))
    excerpts = []
    for side in sides:
        ink = re.match(f"(?:[{WHITESPACE}]*+[^{WHITESPACE}]){{{same}}}", side)
        at = same if whitespace_only or ink is None else ink.end()
        excerpts.append(side[max(0, at - _EXCERPT_MARGIN) : at + _EXCERPT_MARGIN])
    return Loss(document.source, document.row, whitespace_only, *excerpts)
