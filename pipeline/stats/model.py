"""The content of stats.json, which docs/statistics.md describes, and the figures of a selection."""

import msgspec

from pipeline.stats.counts import Example, Loss, Place, SourceCounts
from pipeline.version import FORMAT_VERSION

# Why a document can be left out, in the order of the steps, each with its words for a report.
REASONS = {
    "length": "too short or long",
    "where": "failing a condition",
    "domain": "from blocked domains",
    "quality": "of low quality",
    "benchmark": "benchmark leaks",
    "exact": "exact copies",
    "near": "near copies",
}


class Records(msgspec.Struct, omit_defaults=True):
    """Those `blocked` are among those `rejected`."""

    read: int
    empty: int
    rejected: int
    blocked: int = 0


class SpecialToken(msgspec.Struct):
    id: int
    token: str
    roles: list[str]
    reserved: bool
    used: bool
    inserted: int
    from_text: int
    literals: int
    documents: int
    places: list[Place]


class Unk(msgspec.Struct):
    id: int
    tokens: int
    rate: float


class MarkerPair(msgspec.Struct):
    open: str
    close: str
    unbalanced_documents: int
    places: list[Place]


class Doubled(msgspec.Struct):
    bos: int
    eos: int


class Share(msgspec.Struct):
    tokens: int
    share: float


class RunLength(Share):
    length: int


class SplitRuns(Share):
    runs: int


class WhitespaceToken(msgspec.Struct):
    id: int
    text: str
    count: int
    added: bool


class Whitespace(Share):
    by_class: dict[str, Share]
    by_run_length: list[RunLength]
    split_runs: SplitRuns
    space_led: Share
    by_token: list[WhitespaceToken]

    def most_used(self, count: int) -> list[WhitespaceToken]:
        return sorted((token for token in self.by_token if token.count), key=lambda token: -token.count)[:count]


class Sampled(msgspec.Struct):
    sampled: int
    share: float


class Estimates(msgspec.Struct):
    estimate: bool
    seed: int
    sampled_documents: int
    saved_by_added_whitespace: Share | None
    whitespace_loss: Sampled
    other_loss: Sampled
    losses: list[Loss] = []


class LengthBucket(msgspec.Struct, rename={"start": "from", "end": "to"}):
    start: int
    end: int
    documents: int


class Lengths(msgspec.Struct):
    min: int
    max: int
    mean: float
    percentiles: dict[str, int]
    histogram: list[LengthBucket]


class FrequentToken(msgspec.Struct):
    id: int
    text: str
    count: int
    share: float


class Vocabulary(msgspec.Struct):
    size: int
    used: int
    coverage: float
    top: list[FrequentToken]


class SourceRow(SourceCounts):
    """`outlier` names the rates in which it stands out."""

    bytes_per_token: float = 0
    whitespace_share: float = 0
    unk_rate: float = 0
    outlier: list[str] = msgspec.field(default_factory=list)


class Breakdown(msgspec.Struct):
    count: int
    outliers: int
    listed: list[SourceRow]


class Role(msgspec.Struct):
    """`tokens` counts all that the template writes for the role's turns."""

    turns: int
    tokens: int


class Chat(msgspec.Struct):
    roles: dict[str, Role]
    trained_tokens: int
    trained_share: float
    example: Example
    rows: int | None = None


class Change(msgspec.Struct):
    before: int | float
    now: int | float
    relative: float | None


class Attention(msgspec.Struct):
    topic: str
    message: str
    advice: str


class Headline(msgspec.Struct, kw_only=True):
    """The figures by which snapshots and outputs are compared."""

    documents: int
    tokens: int
    text_bytes: int
    bytes_per_token: float
    whitespace_share: float
    special_inserted: int
    special_from_text: int
    special_literals: int
    unk_rate: float
    rejected: int


class Stats(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    documents: int
    tokens: int
    text_bytes: int
    bytes_per_token: float
    records: Records
    kept_fields: dict[str, int]
    special_tokens_mode: str
    special_tokens: list[SpecialToken]
    unk: Unk | None
    markers: list[MarkerPair]
    doubled: Doubled
    whitespace: Whitespace
    estimates: Estimates
    lengths: Lengths
    vocabulary: Vocabulary
    sources: Breakdown
    folders: Breakdown
    masked: dict[str, int] = {}
    chat: Chat | None = None
    change: dict[str, Change] | None = None
    attention: list[Attention] = []

    def headline(self) -> Headline:
        return Headline(
            documents=self.documents,
            tokens=self.tokens,
            text_bytes=self.text_bytes,
            bytes_per_token=self.bytes_per_token,
            whitespace_share=self.whitespace.share,
            special_inserted=sum(token.inserted for token in self.special_tokens),
            special_from_text=sum(token.from_text for token in self.special_tokens),
            special_literals=sum(token.literals for token in self.special_tokens),
            unk_rate=self.unk.rate if self.unk else 0.0,
            rejected=self.records.rejected,
        )


class Removed(msgspec.Struct, frozen=True):
    """Counts of documents, by reason."""

    length: int = 0
    where: int = 0
    domain: int = 0
    quality: int = 0
    benchmark: int = 0
    exact: int = 0
    near: int = 0


class SourceFigures(msgspec.Struct, frozen=True):
    """What the train split takes of a source. `documents` counts each copy, and `considered` all that it offers.

    `unspaced` counts the documents that the quality rules on words could not judge.
    """

    name: str
    available_tokens: int
    tokens: int
    documents: int
    epochs: float
    share: float
    validation_documents: int
    validation_tokens: int
    removed: Removed
    removed_tokens: int = 0
    considered: int = 0
    trained_tokens: int = 0
    unspaced: int = 0


class StageFigures(msgspec.Struct, frozen=True):
    name: str
    sources: list[SourceFigures]


class RuleFigures(msgspec.Struct, frozen=True):
    """A condition, a listed domain or a quality rule, and the documents that it was the first to leave out."""

    reason: str
    match: str
    removed: int


class BenchmarkFigures(msgspec.Struct):
    """One file. `unchecked` counts its strings that are too short to look for, and `removed` the documents."""

    name: str
    items: int = 0
    strings: int = 0
    unchecked: int = 0
    removed: int = 0


class SelectFigures(msgspec.Struct, frozen=True, kw_only=True):
    sources: list[SourceFigures] = []
    removed: Removed = Removed()
    benchmarks: list[BenchmarkFigures] = []
    rules: list[RuleFigures] = []
    stages: list[StageFigures] = []
