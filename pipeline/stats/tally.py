"""A running sum of counts. A worker counts its batches into one, and publishing adds all units' counts into another.

Numbers are simply added. Of examples, only a few are kept, by rules that do not depend on how the corpus is cut into
units: excerpts are the first in the corpus's order, and sampled documents are those with the lowest hashes.

Every receipt holds a histogram with an entry for each id, and publishing reads many receipts, so histograms are packed.
Most of their counts are small. Each takes one byte, where 255 means that the count follows at the end as an int64:
[3, 1000, 0] is the bytes 3, 255, 0 and then 1000. The whole is compressed with zstd.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from pipeline.read.batch import Reject
from pipeline.stats.counts import (
    LONG_ROW,
    Counts,
    Groupings,
    HashedCounts,
    HashedLoss,
    Occurrences,
    Profile,
    SampleCounts,
    SourceCounts,
    total_of,
)
from pipeline.stats.examples import ChatExample, Loss
from pipeline.zstd import zstd

Histogram = npt.NDArray[np.int64]
# How many rejects an error message lists.
MAX_LISTED_REJECTS = 5
# A document is sampled if the 64-bit hash of its text is below this, which is so for one in 256.
SAMPLE_THRESHOLD = 2**64 // 256
# If that gives fewer documents than this, the sample is this many documents with the lowest hashes instead.
MIN_SAMPLE = 50
# How many examples are kept of losing only whitespace, and how many of losing other text.
_LOSSES_OF_A_KIND = 2
# In a packed histogram, the byte for a count that does not fit a byte.
_OVERFLOW = 255


class Tally:
    """Counts in a form that can be added to. Each attribute means what the field of that name in `Counts` does."""

    def __init__(self, vocabulary_size: int) -> None:
        self.tokens: Histogram = np.zeros(vocabulary_size, np.int64)
        self.inserted: Counter[int] = Counter()
        self.lengths: Histogram = np.zeros(LONG_ROW, np.int64)
        self.long_lengths: Counter[int] = Counter()
        self.literals: dict[int, Occurrences] = {}
        self.unbalanced: dict[int, Occurrences] = {}
        self.events: Counter[str] = Counter()
        self.kept_fields: Counter[str] = Counter()
        self.sources: dict[str, SourceCounts] = {}
        self.profiles: dict[str, Profile] = {}
        self.rejects: list[Reject] = []
        self.sampled = SampleCounts()
        self.lowest: list[HashedCounts] = []
        self.losses: list[HashedLoss] = []
        self.example: ChatExample | None = None
        self.groups: Groupings = {}

    def add(self, counts: Counts) -> None:
        """Add stored counts. Do so in the order of the corpus, so that the examples which are kept are the first.

        Groups are not added. Only `tokenmill compare` needs them, and it reads them from the receipts.
        """
        _add_packed(self.tokens, counts.tokens)
        _add_packed(self.lengths, counts.lengths)
        self.inserted.update(counts.inserted)
        self.long_lengths.update(counts.long_lengths)
        self.events.update(counts.events)
        self.kept_fields.update(counts.kept_fields)
        _add_occurrences(self.literals, counts.literals)
        _add_occurrences(self.unbalanced, counts.unbalanced)
        for source in counts.sources:
            self.source(source.source).add(source)
        for name, profile in counts.profiles.items():
            self.add_profile(name, profile)
        self.add_rejects(counts.rejects)
        self.add_losses(counts.losses)
        self.example = self.example or counts.example
        self.sampled += counts.sampled
        if self.has_too_few_sampled:
            self.lowest = sorted(self.lowest + counts.lowest, key=lambda document: document.text_hash)[:MIN_SAMPLE]

    def freeze(self) -> Counts:
        """Return the counts in their stored form."""
        for profile in self.profiles.values():
            profile.drop_rare_texts()
        return Counts(
            tokens=_pack(self.tokens),
            inserted=dict(self.inserted),
            lengths=_pack(self.lengths),
            long_lengths=sorted(self.long_lengths.elements()),
            literals=self.literals,
            unbalanced=self.unbalanced,
            events=dict(self.events),
            kept_fields=dict(self.kept_fields),
            sources=self.sorted_sources(),
            rejects=self.rejects,
            sampled=self.sampled,
            lowest=self.lowest if self.has_too_few_sampled else [],
            losses=self.losses,
            example=self.example,
            profiles=self.profiles,
            groups=self.groups,
        )

    def source(self, name: str) -> SourceCounts:
        """Return a source's counts, to add to. They start at zero."""
        if name not in self.sources:
            self.sources[name] = SourceCounts(name)
        return self.sources[name]

    def add_profile(self, name: str, profile: Profile) -> None:
        """Add to a source's profile. The tally may keep the given object, and change it later."""
        if name in self.profiles:
            self.profiles[name].add(profile)
        else:
            self.profiles[name] = profile

    def sorted_sources(self) -> list[SourceCounts]:
        return sorted(self.sources.values(), key=lambda source: source.source)

    def total(self) -> SourceCounts:
        return total_of(self.sources.values())

    def events_under(self, prefix: str) -> dict[str, int]:
        """Return the events whose keys start with a prefix such as "masked.", by the rest of the key."""
        keys = sorted(key for key in self.events if key.startswith(prefix))
        return {key.removeprefix(prefix): self.events[key] for key in keys}

    def add_rejects(self, rejects: Iterable[Reject]) -> None:
        """Keep the first few rejects, and the first of every source, which tells why a whole file failed."""
        for reject in rejects:
            if len(self.rejects) < MAX_LISTED_REJECTS or self.rejects[-1].source != reject.source:
                self.rejects.append(reject)

    @property
    def has_too_few_sampled(self) -> bool:
        """Whether the sample is `lowest`, because the fixed rate has so far given too few documents."""
        return self.sampled.documents < MIN_SAMPLE

    def sample_counts(self) -> SampleCounts:
        """Return the sum over the sample."""
        if self.has_too_few_sampled:
            return sum((document.counts for document in self.lowest), SampleCounts())
        return self.sampled

    def sample_losses(self) -> list[Loss]:
        """Return the examples of losses that are in the corpus's sample.

        A small unit checks extra documents in case the sample needs them. Those that it does not need are left out.
        """
        if self.has_too_few_sampled:
            highest_hash = max((document.text_hash for document in self.lowest), default=0)
        else:
            highest_hash = SAMPLE_THRESHOLD - 1
        return [example.loss for example in self.losses if example.text_hash <= highest_hash]

    def would_keep_loss(self, text_hash: int, *, whitespace_only: bool) -> bool:
        """Return whether `add_losses` may keep an example with this hash, and so whether it is worth making."""
        same_kind = _losses_of_kind(self.losses, whitespace_only=whitespace_only)
        return sum(example.text_hash < text_hash for example in same_kind) < _LOSSES_OF_A_KIND

    def add_losses(self, losses: list[HashedLoss]) -> None:
        """Keep the examples with the lowest hashes, of each kind."""
        if not losses:
            return
        by_hash = sorted(self.losses + losses)
        of_text = _losses_of_kind(by_hash, whitespace_only=False)
        of_whitespace = _losses_of_kind(by_hash, whitespace_only=True)
        self.losses = of_text[:_LOSSES_OF_A_KIND] + of_whitespace[:_LOSSES_OF_A_KIND]


def _losses_of_kind(losses: list[HashedLoss], *, whitespace_only: bool) -> list[HashedLoss]:
    return [example for example in losses if example.loss.whitespace_only == whitespace_only]


def _add_occurrences(total: dict[int, Occurrences], more: dict[int, Occurrences]) -> None:
    for token_id, occurrences in more.items():
        total.setdefault(token_id, Occurrences()).add(occurrences)


def _pack(histogram: Histogram) -> bytes:
    small = np.minimum(histogram, _OVERFLOW).astype(np.uint8)
    large = histogram[histogram >= _OVERFLOW].astype("<i8")
    options: dict[int, int] = {
        zstd.CompressionParameter.checksum_flag: 1,
        zstd.CompressionParameter.compression_level: 1,
    }
    return zstd.compress(small.tobytes() + large.tobytes(), options=options)


def _add_packed(total: Histogram, packed: bytes) -> None:
    data = zstd.decompress(packed)
    small = np.frombuffer(data, np.uint8, count=len(total))
    large = np.frombuffer(data, "<i8", offset=len(total))
    total += small
    total[np.flatnonzero(small == _OVERFLOW)] += large - _OVERFLOW  # the line above has added the overflow byte
