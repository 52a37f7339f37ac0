"""Check a sample of the documents in ways that would be too costly for all, and estimate the corpus's figures.

Each sampled text is encoded again with the reference library, `tokenizers`, to find out:

1. whether the fast engine, if one is in use, gives the same ids;
2. whether the ids decode to the same text, and if not, whether whitespace or other characters are lost;
3. how many tokens the tokenizer's added whitespace tokens save.

A hash of a document's text decides whether it is sampled, so the sample does not depend on files, units or workers. It
is one document in 256 or, in a corpus so small that this gives fewer than 50, the 50 with the lowest hashes.

A unit cannot know how large the whole corpus is. So a unit that samples fewer than 50 also checks its next lowest
hashes, up to 50, and stores a result for each. If the corpus turns out small, `Tally` picks the lowest 50 of those.
"""

import os
import re
import unicodedata
from dataclasses import dataclass, replace

import numpy as np

from pipeline.arrays import Ints, Ragged, strings
from pipeline.config import EncodeConfig
from pipeline.read.batch import Batch
from pipeline.stats.counts import HashedCounts, HashedLoss, SampleCounts
from pipeline.stats.examples import Loss, with_command
from pipeline.stats.model import Estimates, Sampled, Share
from pipeline.stats.sources import ratio
from pipeline.stats.tally import MIN_SAMPLE, SAMPLE_THRESHOLD, Tally
from pipeline.tokenizer.engines.choice import Engines, counter_without_whitespace
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import WHITESPACE, TokenText

# The seed of the hash. Receipts store hashes, so it cannot change.
SEED = 1
# A sampled text is cut to this length, so that one huge document cannot make the checks slow.
MAX_CHARACTERS = 16_000
_MAX_BYTES_IN_A_CHARACTER = 4
_MAX_HASH = 2**64 - 1
# How many characters an example of a loss shows on each side of the difference.
_EXCERPT_MARGIN = 30
_WHITESPACE_CHARACTER = re.compile(f"[{WHITESPACE}]")
# A table for `str.translate`.
_DELETE_WHITESPACE = dict.fromkeys(map(ord, WHITESPACE))


class DisagreementError(Exception):
    """The fast engine gave other ids than the reference. The worker then redoes the unit with the reference."""


@dataclass(frozen=True, order=True)
class SampledText:
    """A document to check. These sort by their hash."""

    text_hash: int
    source: str
    row: int
    text: str


class Sampler:
    """Picks the documents to check, from the batches of one unit."""

    def __init__(self) -> None:
        self._picked = 0
        self._reserve: list[SampledText] = []  # the documents with the lowest hashes of those not picked, in order

    def pick(self, batch: Batch, hashes: Ints) -> list[SampledText]:
        """Return the documents that are sampled at the fixed rate. While those are few, keep others in reserve.

        `hashes` has the hash of each row's first text, with `SEED`.
        """
        texts = Ragged.of(batch.texts[0])

        def sampled_text(index: int) -> SampledText:
            start_of_text = texts[index][: _MAX_BYTES_IN_A_CHARACTER * MAX_CHARACTERS]
            text = start_of_text.tobytes().decode("utf-8", "ignore")[:MAX_CHARACTERS]
            source, row = batch.source_and_row(index)
            return SampledText(int(hashes[index]), source, row, text)

        picked = list(map(sampled_text, np.flatnonzero(hashes < SAMPLE_THRESHOLD).tolist()))
        self._picked += len(picked)
        if self._picked < MIN_SAMPLE:
            hash_to_beat = self._reserve[-1].text_hash if len(self._reserve) == MIN_SAMPLE else _MAX_HASH
            candidates = np.flatnonzero((hashes >= SAMPLE_THRESHOLD) & (hashes <= hash_to_beat))
            lowest = candidates[np.argsort(hashes[candidates], kind="stable")[:MIN_SAMPLE]]
            self._reserve += map(sampled_text, lowest.tolist())
            self._reserve = sorted(self._reserve)[:MIN_SAMPLE]
        return picked

    def top_up(self) -> list[SampledText]:
        """Return, at the end of the unit, the documents that bring its sample up to `MIN_SAMPLE`."""
        shortfall = max(0, MIN_SAMPLE - self._picked)
        return self._reserve[:shortfall]


class SpotChecker:
    """Runs the checks on sampled documents, for one tokenizer."""

    def __init__(self, spec: Spec, engines: Engines, encode: EncodeConfig) -> None:
        self._spec = spec
        self._engines = engines
        # Counts a text's tokens as if there were no added whitespace tokens. None if there are none anyway.
        self._count_without_added_whitespace = counter_without_whitespace(spec, encode)

    def check(self, tally: Tally, documents: list[SampledText]) -> None:
        """Add the documents' results to the tally, or raise `DisagreementError`."""
        if not documents:
            return
        texts = strings([document.text for document in documents])
        reference_ids = self._engines.reference.encode(texts)
        if self._engines.is_fast and not self._engines.active.encode(texts).equals(reference_ids):
            raise DisagreementError
        for index, document in enumerate(documents):
            self._check_document(tally, document, reference_ids[index].tolist())

    def _check_document(self, tally: Tally, document: SampledText, ids: list[int]) -> None:
        text = document.text
        decoded = self._spec.compiled.decode(ids, skip_special_tokens=False)
        if decoded != text:
            # Canonically equivalent texts are the same text, so an "é" that comes back in its other form is no loss.
            text, decoded = unicodedata.normalize("NFC", text), unicodedata.normalize("NFC", decoded)
        differs = decoded != text
        loses_text = differs and _without_whitespace(decoded) != _without_whitespace(text)
        # Texts that differ, and agree in all other characters, differ in whitespace, if only in where it stands.
        whitespace_only = differs and not loses_text
        loses_whitespace = whitespace_only or (loses_text and _whitespace_of(decoded) != _whitespace_of(text))
        tokens_saved = 0
        if self._count_without_added_whitespace:
            tokens_saved = self._count_without_added_whitespace(document.text) - len(ids)
        counts = SampleCounts(
            documents=1,
            tokens=len(ids),
            tokens_saved=tokens_saved,
            whitespace_loss=int(loses_whitespace),
            other_loss=int(loses_text),
        )

        if document.text_hash < SAMPLE_THRESHOLD:
            tally.sampled += counts
        if tally.has_too_few_sampled:
            tally.lowest.append(HashedCounts(document.text_hash, counts))
        if differs and tally.would_keep_loss(document.text_hash, whitespace_only=whitespace_only):
            loss = _example_of_loss(replace(document, text=text), decoded, whitespace_only=whitespace_only)
            tally.add_losses([HashedLoss(document.text_hash, loss)])


def summarize_estimates(tally: Tally, token_text: TokenText, total_tokens: int) -> Estimates:
    sample = tally.sample_counts()
    saved = None
    if token_text.added_whitespace:
        # The sample is encoded without framing, so its rate applies to the tokens that came from text.
        tokens_from_text = total_tokens - tally.inserted.total()
        saved = Share(
            tokens=round(ratio(sample.tokens_saved, sample.tokens) * tokens_from_text),
            share=ratio(sample.tokens_saved, sample.tokens + sample.tokens_saved),
        )
    return Estimates(
        estimate=True,
        seed=SEED,
        sampled_documents=sample.documents,
        saved_by_added_whitespace=saved,
        whitespace_loss=Sampled(sample.whitespace_loss, ratio(sample.whitespace_loss, sample.documents)),
        other_loss=Sampled(sample.other_loss, ratio(sample.other_loss, sample.documents)),
        losses=list(map(with_command, tally.sample_losses())),
    )


def _example_of_loss(document: SampledText, decoded: str, *, whitespace_only: bool) -> Loss:
    """Return both texts around their first difference. If more than whitespace differs, whitespace is ignored."""
    text = document.text
    if whitespace_only:
        text_offset = decoded_offset = _common_prefix_length(text, decoded)
    else:
        same_characters = _common_prefix_length(_without_whitespace(text), _without_whitespace(decoded))
        text_offset = _offset_after_non_blank(text, same_characters)
        decoded_offset = _offset_after_non_blank(decoded, same_characters)
    return Loss(
        document.source,
        document.row,
        whitespace_only,
        before=_text_around(text, text_offset),
        after=_text_around(decoded, decoded_offset),
    )


def _without_whitespace(text: str) -> str:
    return text.translate(_DELETE_WHITESPACE)


def _whitespace_of(text: str) -> list[str]:
    return _WHITESPACE_CHARACTER.findall(text)


def _common_prefix_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are texts, not paths)


def _offset_after_non_blank(text: str, count: int) -> int:
    """Return the offset after the first `count` characters that are not whitespace. The text must have that many."""
    one_non_blank = f"[{WHITESPACE}]*+[^{WHITESPACE}]"
    match = re.match(f"(?:{one_non_blank}){{{count}}}", text)
    assert match is not None
    return match.end()


def _text_around(text: str, offset: int) -> str:
    return text[max(0, offset - _EXCERPT_MARGIN) : offset + _EXCERPT_MARGIN]
