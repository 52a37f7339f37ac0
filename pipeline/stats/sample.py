"""Checks too costly for every document, made on a sample that a seeded hash of the text picks.

The sample is one document in 256 or, if that gives fewer than 50, the 50 with the lowest hashes.
Either way it does not depend on how the corpus is sharded.
"""

import heapq
import re
from functools import cached_property

import xxhash
from tokenizers import CompiledTokenizer

from pipeline.corpus.records import Document
from pipeline.stats.counts import LEAST_SAMPLE, Tally, Trial
from pipeline.tokenizer.engine import Engine, plain_ids
from pipeline.tokenizer.spec import Spec, compile_tokenizer
from pipeline.tokenizer.surfaces import WHITESPACE, Surfaces

SEED = 1
ONE_IN = 256
MOST_CHARACTERS = 16_000
_THRESHOLD = 2**64 // ONE_IN
_SPACING = re.compile(f"[{WHITESPACE}]")
_NO_WHITESPACE = dict.fromkeys(map(ord, WHITESPACE))


class Sample:
    """Collects the sampled texts of one unit."""

    def __init__(self) -> None:
        self._count = 0
        self._spare: list[tuple[int, str]] = []  # a heap of the lowest hashes above the threshold

    def pick(self, documents: list[Document]) -> list[tuple[int, str]]:
        """The documents below the threshold, with their hashes."""
        picked = []
        for document in documents:
            key = xxhash.xxh3_64_intdigest(document.utf8[0], SEED)
            if key < _THRESHOLD:
                picked.append((key, document.texts[0][:MOST_CHARACTERS]))
            elif len(self._spare) < LEAST_SAMPLE:
                heapq.heappush(self._spare, (-key, document.texts[0][:MOST_CHARACTERS]))
            elif -key > self._spare[0][0]:
                heapq.heapreplace(self._spare, (-key, document.texts[0][:MOST_CHARACTERS]))
        self._count += len(picked)
        return picked

    def top_up(self) -> list[tuple[int, str]]:
        """The further documents that bring a small sample to its least size."""
        return sorted((-key, text) for key, text in self._spare)[: max(0, LEAST_SAMPLE - self._count)]


class Examiner:
    def __init__(self, spec: Spec, engine: Engine, special_tokens: str) -> None:
        self._spec, self._engine, self._as_text = spec, engine, special_tokens == "text"
        self._added_whitespace = Surfaces(spec).added_whitespace

    @cached_property
    def _without_added_whitespace(self) -> CompiledTokenizer:
        tokens = [token for text, token in self._spec.added.items() if text not in self._added_whitespace]
        return compile_tokenizer(self._spec.effective | {"added_tokens": tokens, "post_processor": None})

    def examine(self, tally: Tally, picked: list[tuple[int, str]]) -> None:
        for (key, text), ids in zip(picked, self._engine.encode([text for _, text in picked]), strict=True):
            back = self._spec.compiled.decode(ids.tolist(), skip_special_tokens=False)
            lost = back != text
            other = lost and back.translate(_NO_WHITESPACE) != text.translate(_NO_WHITESPACE)
            spacing = lost and (not other or _SPACING.findall(back) != _SPACING.findall(text))
            saved = 0
            if self._added_whitespace:
                saved = len(plain_ids(self._without_added_whitespace, text, as_text=self._as_text)) - len(ids)
            trial = Trial(1, len(ids), saved, int(spacing), int(other))
            if key < _THRESHOLD:
                tally.sampled += trial
            if tally.sampled.documents < LEAST_SAMPLE:
                tally.lowest.append((key, trial))
