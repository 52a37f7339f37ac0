"""The counts of one unit, as its receipt stores them, and the sum of many."""

from collections import Counter
from collections.abc import Iterable

import msgspec
import numpy as np
import numpy.typing as npt
from backports import zstd

from pipeline.corpus.records import Reject

Int64s = npt.NDArray[np.int64]
FIRST_PLACES = 3
FIRST_REJECTS = 5
LONG_DOCUMENT = 8192
LEAST_SAMPLE = 50
_LARGE = 255


class Place(msgspec.Struct, frozen=True):
    source: str
    row: int
    excerpt: str


class Sighting(msgspec.Struct):
    """How often something was seen, in how many documents, and where first."""

    count: int = 0
    documents: int = 0
    places: list[Place] = []

    def add(self, other: "Sighting") -> None:
        self.count += other.count
        self.documents += other.documents
        self.places += other.places[: FIRST_PLACES - len(self.places)]


class SourceCounts(msgspec.Struct):
    source: str
    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    whitespace_tokens: int = 0
    unk_tokens: int = 0
    special_literals: int = 0
    empty: int = 0
    rejected: int = 0

    def add(self, other: "SourceCounts") -> None:
        for name in SOURCE_FIGURES:
            setattr(self, name, getattr(self, name) + getattr(other, name))


SOURCE_FIGURES = SourceCounts.__struct_fields__[1:]


class Trial(msgspec.Struct, frozen=True, array_like=True):
    """What the costly checks found in sampled documents: in one, or summed over many."""

    documents: int = 0
    tokens: int = 0
    tokens_saved: int = 0
    whitespace_loss: int = 0
    other_loss: int = 0

    def __add__(self, other: "Trial") -> "Trial":
        return Trial(*map(sum, zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)))


class Counts(msgspec.Struct, kw_only=True):
    """`tokens` counts each id, inserted or not. `lengths` counts documents by length, below LONG_DOCUMENT."""

    tokens: bytes
    inserted: dict[int, int]
    lengths: bytes
    long_lengths: list[int]
    literals: dict[int, Sighting]
    unbalanced: dict[int, Sighting]
    events: dict[str, int]
    kept_fields: dict[str, int]
    sources: list[SourceCounts]
    rejects: list[Reject]
    sampled: Trial
    lowest: list[tuple[int, Trial]]


def _pack(values: Int64s) -> bytes:
    """A byte for each count, then those that do not fit one. Publishing unpacks one of these for every unit."""
    data = np.minimum(values, _LARGE).astype(np.uint8).tobytes() + values[values >= _LARGE].astype("<i8").tobytes()
    options: dict[int, int] = {
        zstd.CompressionParameter.checksum_flag: 1,
        zstd.CompressionParameter.compression_level: 1,
    }
    return zstd.compress(data, options=options)


def _add_packed(total: Int64s, packed: bytes) -> None:
    data = zstd.decompress(packed)
    small = np.frombuffer(data, np.uint8, len(total))
    total += small
    total[np.flatnonzero(small == _LARGE)] += np.frombuffer(data, "<i8", offset=len(total)) - _LARGE


class Tally:
    """The sum of counts. Add them in the order of the rows, so that first places are the first."""

    def __init__(self, vocabulary_size: int) -> None:
        self.tokens = np.zeros(vocabulary_size, np.int64)
        self.inserted: Counter[int] = Counter()
        self.lengths = np.zeros(LONG_DOCUMENT, np.int64)
        self.long_lengths: Counter[int] = Counter()
        self.literals: dict[int, Sighting] = {}
        self.unbalanced: dict[int, Sighting] = {}
        self.events: Counter[str] = Counter()
        self.kept_fields: Counter[str] = Counter()
        self.sources: dict[str, SourceCounts] = {}
        self.rejects: list[Reject] = []
        self.sampled = Trial()
        self.lowest: list[tuple[int, Trial]] = []

    def source(self, name: str) -> SourceCounts:
        return self.sources.get(name) or self.sources.setdefault(name, SourceCounts(name))

    def add(self, counts: Counts) -> None:
        _add_packed(self.tokens, counts.tokens)
        _add_packed(self.lengths, counts.lengths)
        self.inserted.update(counts.inserted)
        self.long_lengths.update(counts.long_lengths)
        self.events.update(counts.events)
        self.kept_fields.update(counts.kept_fields)
        for mine, theirs in ((self.literals, counts.literals), (self.unbalanced, counts.unbalanced)):
            for id, sighting in theirs.items():
                mine.setdefault(id, Sighting()).add(sighting)
        for source in counts.sources:
            self.source(source.source).add(source)
        self.add_rejects(counts.rejects)
        self.sampled += counts.sampled
        if self.sampled.documents < LEAST_SAMPLE:
            self.lowest = sorted(self.lowest + counts.lowest, key=lambda item: item[0])[:LEAST_SAMPLE]

    def add_rejects(self, rejects: Iterable[Reject]) -> None:
        """Keep the first few, and the first of every source, which tells why a whole file failed."""
        for reject in rejects:
            if len(self.rejects) < FIRST_REJECTS or self.rejects[-1].source != reject.source:
                self.rejects.append(reject)

    def sample(self) -> Trial:
        """The documents sampled at the fixed rate or, if those are too few, the lowest hashes."""
        if self.sampled.documents >= LEAST_SAMPLE:
            return self.sampled
        return sum((trial for _, trial in self.lowest), Trial())

    def total(self) -> SourceCounts:
        return SourceCounts("", *(sum(getattr(s, name) for s in self.sources.values()) for name in SOURCE_FIGURES))

    def freeze(self) -> Counts:
        return Counts(
            tokens=_pack(self.tokens),
            inserted=dict(self.inserted),
            lengths=_pack(self.lengths),
            long_lengths=sorted(self.long_lengths.elements()),
            literals=self.literals,
            unbalanced=self.unbalanced,
            events=dict(self.events),
            kept_fields=dict(self.kept_fields),
            sources=sorted(self.sources.values(), key=lambda source: source.source),
            rejects=self.rejects,
            sampled=self.sampled,
            lowest=self.lowest if self.sampled.documents < LEAST_SAMPLE else [],
        )
