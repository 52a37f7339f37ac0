"""The counts of one unit, as its receipt stores them. `tally.py` adds them up.

These structs are a stored format: a field's name, and in an `array_like` struct its position, must stay as it is. A new
field needs a default, or the receipts of earlier releases would not load.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
import numpy as np

from pipeline.arrays import Ints
from pipeline.read.batch import Reject
from pipeline.stats.examples import ChatExample, Excerpt, Loss

# How many excerpts are kept for each special token, and for each pair of markers.
MAX_EXCERPTS = 3
# Rows that are shorter than this many tokens are counted in a histogram. Longer ones are rare, and are listed.
LONG_ROW = 8192
# A file's mix of tokens is counted in this many buckets. An id falls into the bucket `id % MIX_BUCKETS`.
MIX_BUCKETS = 128
# How many of a file's most common texts are kept.
MAX_COMMON_TEXTS = 4


class Occurrences(msgspec.Struct):
    """How often something was seen, such as one special token's string."""

    count: int = 0  # the occurrences
    documents: int = 0  # the documents that have any
    places: list[Excerpt] = []  # an excerpt from each of the first such documents

    @property
    def missing_excerpts(self) -> int:
        return MAX_EXCERPTS - len(self.places)

    def add(self, other: "Occurrences") -> None:
        self.count += other.count
        self.documents += other.documents
        self.places += other.places[: self.missing_excerpts]


class SourceCounts(msgspec.Struct, forbid_unknown_fields=True):
    """The counts of one file, or their sum over several. These are also the columns of sources.parquet."""

    source: str  # the file's path below the corpus's folder, or the name of a folder
    documents: int = 0  # records that were tokenized
    tokens: int = 0  # all their tokens, the inserted ones included
    text_bytes: int = 0  # their text, in UTF-8
    whitespace_tokens: int = 0  # tokens that are whitespace alone
    unk_tokens: int = 0  # tokens that are unk
    special_literals: int = 0  # occurrences of any special token's string in the text
    empty: int = 0  # records whose text is empty
    rejected: int = 0  # records that are rejects
    blocked: int = 0  # those of the rejects whose id is on the blocklist

    @property
    def records(self) -> int:
        return self.documents + self.empty + self.rejected

    def add(self, other: "SourceCounts") -> None:
        for name in SOURCE_COUNT_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(other, name))


SOURCE_COUNT_FIELDS = tuple(name for name in SourceCounts.__struct_fields__ if name != "source")


def total_of(sources: Collection[SourceCounts]) -> SourceCounts:
    total = SourceCounts("")
    for name in SOURCE_COUNT_FIELDS:
        setattr(total, name, sum(getattr(source, name) for source in sources))
    return total


class CommonText(NamedTuple):
    """A text that may be the most common one of its file."""

    documents: int  # how many have this text
    text_bytes: int
    row: int  # the first of them


class Profile(msgspec.Struct, array_like=True):
    """The counts of one file that serve only to judge it. `profiles.py` makes them, and `delivery.py` uses them."""

    sampled: int = 0  # the documents in which the next three were counted
    markup: int = 0  # those that have a tag, such as `<p>`
    doubled_spaces: int = 0  # those that have two spaces after many of their words
    mix: bytes = b""  # how many of their tokens fall into each bucket, as `pack_mix` stores it
    mojibake: int = 0  # all documents that have mojibake or a replacement character
    mojibake_row: int = 0  # the first of them
    common_texts: dict[int, CommonText] = {}  # by the hash of the text
    special_strings: dict[str, int] = {}  # how often it has each string of a special token, of any well-known model

    def add(self, other: "Profile") -> None:
        self.sampled += other.sampled
        self.markup += other.markup
        self.doubled_spaces += other.doubled_spaces
        if self.mix and other.mix:
            self.mix = pack_mix(unpack_mix(self.mix) + unpack_mix(other.mix))
        else:
            self.mix = self.mix or other.mix
        if not self.mojibake:
            self.mojibake_row = other.mojibake_row
        self.mojibake += other.mojibake
        for text_hash, text in other.common_texts.items():
            known = self.common_texts.get(text_hash)
            self.common_texts[text_hash] = known._replace(documents=known.documents + text.documents) if known else text
        for string, count in other.special_strings.items():
            self.special_strings[string] = self.special_strings.get(string, 0) + count

    def drop_rare_texts(self) -> None:
        if len(self.common_texts) > MAX_COMMON_TEXTS:
            ranked = sorted(self.common_texts.items(), key=lambda item: -item[1].documents)
            self.common_texts = dict(ranked[:MAX_COMMON_TEXTS])


def pack_mix(counts: Ints) -> bytes:
    """Store the counts in the narrowest unsigned type that holds them. For a small file that is a byte each."""
    return counts.astype(np.min_scalar_type(counts.max()).newbyteorder("<")).tobytes()


def unpack_mix(packed: bytes) -> Ints:
    if not packed:
        return np.zeros(MIX_BUCKETS, np.int64)
    return np.frombuffer(packed, f"<u{len(packed) // MIX_BUCKETS}").astype(np.int64)


class GroupCounts(msgspec.Struct, array_like=True):
    """The counts of a group of documents, such as those in one language. `groups.py` makes them."""

    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    unk_tokens: int = 0
    # For each byte value, its count in the text minus its count in the tokens' strings. Zeros are left out.
    balance: dict[int, int] = {}

    @property
    def lost_bytes(self) -> int:
        """The bytes of text that no token spells. A changed letter counts, and whitespace does not."""
        return sum(surplus for surplus in self.balance.values() if surplus > 0)

    def add(self, other: "GroupCounts") -> None:
        self.documents += other.documents
        self.tokens += other.tokens
        self.text_bytes += other.text_bytes
        self.unk_tokens += other.unk_tokens
        for byte, surplus in other.balance.items():
            self.balance[byte] = self.balance.get(byte, 0) + surplus


# For each way to group documents, the counts of each group: `{"language": {"fr": ...}}`. None means too many groups.
Groupings = dict[str, dict[str, GroupCounts] | None]


class SampleCounts(msgspec.Struct, frozen=True, array_like=True):
    """What `spot_checks.py` found in one sampled document, or the sum over many."""

    documents: int = 0
    tokens: int = 0  # their tokens, without framing
    tokens_saved: int = 0  # the extra tokens that they would need if the tokenizer had no added whitespace tokens
    whitespace_loss: int = 0  # documents whose whitespace differs after encoding and decoding
    other_loss: int = 0  # documents whose other characters differ

    def __add__(self, other: "SampleCounts") -> "SampleCounts":
        return SampleCounts(
            self.documents + other.documents,
            self.tokens + other.tokens,
            self.tokens_saved + other.tokens_saved,
            self.whitespace_loss + other.whitespace_loss,
            self.other_loss + other.other_loss,
        )


class HashedCounts(NamedTuple):
    """The result of checking one sampled document, with the hash by which it was sampled."""

    text_hash: int
    counts: SampleCounts


class HashedLoss(NamedTuple):
    """An example of a loss, with the hash by which its document was sampled."""

    text_hash: int
    loss: Loss


class Counts(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """All that was counted in one unit, or in several. The two histograms are packed, as `tally.py` describes.

    `events` has these keys:

    - `without_id`: documents that have no id field.
    - `dropped_lines.NAME`: what `corpus.drop_lines` took, as `Batch.dropped_lines` counts it.
    - `masked.KIND`: strings of personal data of that kind that were masked.
    - `doubled_bos`, `doubled_eos`: rows whose text has that token right beside the inserted one.
    - `split_runs`, `split_run_tokens`: runs of two or more whitespace tokens, and the tokens in them.
    - `turns.ROLE`, `tokens.ROLE`: the messages of a role in conversations, and the tokens written for them.
    - `trained`: the tokens of conversations that are trained on.
    - `added_by_rows`: the tokens in all rows of a conversation but its last, if it gives several.
    - `prompts.all`, `prompts.templated`: the records that were rendered, and those among them whose prompt already
      starts with a marker of the chat template.
    - `prompts.templated_in_messages`: those among the latter that `chat.template=none` cannot read, such as lists of
      messages.
    """

    tokens: bytes  # a histogram of how often each id occurs, inserted or not
    inserted: dict[int, int]  # how often each id was inserted
    lengths: bytes  # a histogram of how many rows have each length below LONG_ROW
    long_lengths: list[int]  # the length of each other row
    literals: dict[int, Occurrences]  # the strings of special tokens in the text, by the token's id
    unbalanced: dict[int, Occurrences]  # the rows in which a pair of markers does not balance, by the opener's id
    events: dict[str, int]
    kept_fields: dict[str, int]  # how many documents have each of `corpus.keep_fields`
    sources: list[SourceCounts]
    rejects: list[Reject]  # the first few, and the first of each source, for error messages
    sampled: SampleCounts  # the sum over the one document in 256 that `spot_checks.py` samples
    # If that sample is too small, the documents with the lowest hashes replace it. These are their results.
    lowest: list[HashedCounts]
    losses: list[HashedLoss] = []  # a few examples from the sample
    example: ChatExample | None = None
    profiles: dict[str, Profile] = {}  # by source; an earlier release counted none
    groups: Groupings = {}  # only in the counts of a single unit
