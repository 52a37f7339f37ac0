"""The content of stats.json, as structs. `Stats` is the whole file, and comes last because it uses all the others.

The field names are public: users' programs read them, and docs/statistics.md describes them. A new field needs a
default, so that the files of earlier releases still load.

A share or a rate is a fraction of all tokens, the inserted ones included, unless its comment says otherwise.
"""

import msgspec

from pipeline.stats.counts import SourceCounts
from pipeline.stats.examples import ChatExample, Excerpt, Loss
from pipeline.version import FORMAT_VERSION


class Records(msgspec.Struct, omit_defaults=True):
    """What became of the corpus's records: `read` is the documents, plus `empty`, plus `rejected`."""

    read: int
    empty: int  # records whose text is empty
    rejected: int  # records that could not be used, or are blocked
    blocked: int = 0  # those of the rejected whose id is on the blocklist


class SpecialToken(msgspec.Struct):
    """One special token, whether it occurs or not."""

    id: int
    token: str
    roles: list[str]  # what the tokenizer uses it as, such as "eos"
    reserved: bool  # whether it is named like a spare slot of the vocabulary, such as `<|unused7|>`
    used: bool  # whether its id occurs at all
    inserted: int  # how often framing, a chat template or the masking of personal data put it in
    from_text: int  # how often it came out of encoding a text
    literals: int  # how often its string is in the text, whether or not that became the token
    documents: int  # the documents that have its string
    places: list[Excerpt]  # the first of those


class Unk(msgspec.Struct):
    """The token that stands for text which the tokenizer cannot spell."""

    id: int
    tokens: int  # how often it occurs
    rate: float


class MarkerPair(msgspec.Struct):
    """Two special tokens that enclose something."""

    open: str
    close: str
    unbalanced_documents: int  # those that close it when it is not open, or end with it open
    places: list[Excerpt]  # the first of those, at the marker that is at fault


class Doubled(msgspec.Struct):
    """How many documents have a BOS, or an EOS, from their text right beside the inserted one."""

    bos: int
    eos: int


class Share(msgspec.Struct):
    """A number of tokens, and their share."""

    tokens: int
    share: float


class RunLength(Share):
    """The occurrences of all whitespace tokens of one length. A token of four spaces has the length 4."""

    length: int  # in characters


class SplitRuns(Share):
    """The tokens in runs of two or more whitespace tokens."""

    runs: int  # how many such runs there are


class WhitespaceToken(msgspec.Struct):
    """One whitespace token of the vocabulary, whether it occurs or not."""

    id: int
    text: str
    count: int  # how often it occurs
    added: bool  # whether it is one of the tokenizer's added tokens, and not from its model


class Whitespace(Share):
    """The tokens that are whitespace alone."""

    by_class: dict[str, Share]  # by what they consist of, such as "tabs"
    by_run_length: list[RunLength]
    split_runs: SplitRuns
    space_led: Share  # all tokens that start with a space, words included
    by_token: list[WhitespaceToken]

    def most_used(self, count: int) -> list[WhitespaceToken]:
        used = [token for token in self.by_token if token.count]
        return sorted(used, key=lambda token: -token.count)[:count]


class Sampled(msgspec.Struct):
    """The sampled documents that have some property."""

    sampled: int
    share: float  # of the sampled documents


class Estimates(msgspec.Struct):
    """The figures that come from a sample. All others are exact."""

    estimate: bool  # always true, as a reminder to whoever reads the file
    seed: int  # of the hash that picks the sample
    sampled_documents: int
    # The further tokens that the corpus would need without the added whitespace tokens, and their share of that larger
    # total. None if the tokenizer has no such tokens.
    saved_by_added_whitespace: Share | None
    whitespace_loss: Sampled  # documents whose whitespace differs after encoding and decoding
    other_loss: Sampled  # documents whose other characters differ
    losses: list[Loss] = []  # examples of both


class LengthBucket(msgspec.Struct, rename={"start": "from", "end": "to"}):
    """How many rows have from `start` to `end` tokens, both included."""

    start: int
    end: int
    documents: int  # the rows, of which a conversation may give several


class Lengths(msgspec.Struct):
    """The lengths of the rows, in tokens."""

    min: int
    max: int
    mean: float
    percentiles: dict[str, int]  # under keys such as "p50"
    histogram: list[LengthBucket]


class FrequentToken(msgspec.Struct):
    """One of the most frequent tokens."""

    id: int
    text: str
    count: int  # how often it occurs
    share: float


class RareToken(msgspec.Struct):
    """An entry that is unused or very rare."""

    id: int
    text: str
    count: int  # how often it occurs


class Undertrained(msgspec.Struct):
    """The entries that a model would hardly see in this corpus. Their embeddings stay near their random start, so they
    become its glitch tokens."""

    unused: int  # the entries that never occur
    rare: int  # those that do, but fewer than `rare_below` times
    rare_below: int
    longest: list[RareToken]  # of both kinds, without special tokens


class Vocabulary(msgspec.Struct):
    """How much of the vocabulary the corpus uses."""

    size: int  # its entries
    used: int  # those that occur
    coverage: float  # `used` as a fraction of `size`
    top: list[FrequentToken]
    undertrained: Undertrained | None = None  # None in an earlier release's file


class SourceRow(SourceCounts):
    """The counts of a file or a folder, with its rates. Those are relative to its own tokens."""

    bytes_per_token: float = 0
    whitespace_share: float = 0
    unk_rate: float = 0
    outlier: list[str] = msgspec.field(default_factory=list)  # the rates in which it differs sharply from the rest


class Breakdown(msgspec.Struct):
    """The corpus by file, or by top-level folder."""

    count: int  # how many there are
    outliers: int  # how many differ sharply from the rest
    listed: list[SourceRow]  # up to a limit: the outliers first, and then the largest


class Role(msgspec.Struct):
    """One role in conversations, such as "user"."""

    turns: int  # its messages
    tokens: int  # all that the template writes for them, markers included


class Chat(msgspec.Struct):
    """The figures of a corpus of conversations."""

    roles: dict[str, Role]
    trained_tokens: int  # the tokens whose loss mask is 1
    trained_share: float
    example: ChatExample
    rows: int | None = None  # more than the documents if some give several rows; None in an earlier release's file
    added_tokens: int | None = None  # the tokens of those further rows; None in an earlier release's file


class Change(msgspec.Struct):
    """One figure in the previous snapshot, and in this one."""

    before: int | float
    now: int | float
    relative: float | None  # the change as a fraction of `before`, or None if that is 0


class Attention(msgspec.Struct):
    """A finding: something that a person should look at."""

    topic: str  # a fixed word for its kind, for programs
    message: str  # what was found
    advice: str  # what to do about it
    new: bool = False  # whether it came with this snapshot, and did not stand in the previous one


class RisenToken(msgspec.Struct):
    """A token that is more frequent in some delivered files than in the earlier ones."""

    id: int
    text: str
    share: float  # of those files' tokens
    usual: float  # of the earlier files' tokens


class Deviation(msgspec.Struct):
    """A figure in which delivered files are far from the earlier ones."""

    figure: str  # such as "whitespace_share"
    value: float
    usual: float | None  # None if no earlier file has this figure


class Difference(msgspec.Struct, kw_only=True):
    """A delivered file that is unlike the earlier ones, or several small files that were judged together."""

    sources: list[str]  # the file, or the first few of the small ones
    files: int  # how many files were judged together
    documents: int
    deviations: list[Deviation]  # the most telling first
    special_strings: list[str] = []  # the most frequent strings of special tokens in them
    risen_tokens: list[RisenToken] = []  # the tokens whose share rose most


class Damage(msgspec.Struct, kw_only=True):
    """A delivered file with damaged documents, or several small files that were judged together."""

    sources: list[str]  # the file, or the first few of the small ones
    files: int  # how many files were judged together
    kind: str  # "mojibake" or "copies", whichever there is more of, or "truncated" for a file that has no bytes left
    documents: int  # all their documents or, if truncated, those that they had
    damaged: int  # the damaged ones
    usual: float  # the share of such documents in the earlier files
    row: int | None = None  # of an example, in the first of `sources`
    unit: str | None = None  # the id of the unit that has the example, by which it is found although unpublished
    show: str = ""  # the command that prints the example

    @property
    def excess(self) -> float:
        """The share of damaged documents beyond the usual one."""
        return self.damaged / self.documents - self.usual


class Delivery(msgspec.Struct, kw_only=True):
    """The files that are new or changed since the previous snapshot, and what was lost. In a first build, all files."""

    files: int
    documents: int
    tokens: int
    text_bytes: int
    bytes_per_token: float  # this and the next two are 0 if there are no tokens
    whitespace_share: float
    unk_rate: float
    special_literals: int
    rejected: int
    lost_files: int = 0  # files that are gone or have no documents left, and were not just renamed
    lost_documents: int = 0  # their documents, and those by which other files have shrunk
    lost_sources: list[str] = []  # the few files that have lost most
    damage: list[Damage] = []  # up to a limit, the worst first
    differences: list[Difference] = []  # up to a limit, the largest files first


class Headline(msgspec.Struct, kw_only=True):
    """The figures by which snapshots and outputs are compared. `Stats.headline` shows where each comes from."""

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
    """The statistics of one snapshot."""

    format_version: int = FORMAT_VERSION
    documents: int  # the records that were tokenized
    tokens: int  # all their tokens, the inserted ones included
    text_bytes: int  # their text, in UTF-8
    bytes_per_token: float
    records: Records
    kept_fields: dict[str, int]  # how many documents have each of `corpus.keep_fields`
    special_tokens_mode: str  # "text" or "match", as `encode.special_tokens` says
    special_tokens: list[SpecialToken]
    unk: Unk | None  # None if the tokenizer can spell any text
    markers: list[MarkerPair]  # empty in the mode "text"
    doubled: Doubled
    whitespace: Whitespace
    estimates: Estimates
    lengths: Lengths
    vocabulary: Vocabulary
    sources: Breakdown
    folders: Breakdown
    dropped_lines: dict[str, int] = {}  # `lines`, `bytes` and `emptied` documents; empty without `corpus.drop_lines`
    masked: dict[str, int] = {}  # how many strings of each kind of personal data were masked
    chat: Chat | None = None  # None unless the documents are conversations
    change: dict[str, Change] | None = None  # for each field of `Headline`; None in the first snapshot
    delivery: Delivery | None = None  # None in an earlier release's file
    attention: list[Attention] = []  # the findings: losses, then what else is new, then what stood before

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
