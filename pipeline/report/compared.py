"""The figures by which `tokenmill compare` sets tokenizers side by side. The field names are those of its JSON.

A column of the comparison is an output, or a candidate that `commands/comparing/` has measured on a sample. The rest of
this module reads the figures of outputs.

With `compare.by`, each output is also broken down into *groups*: by top-level folder, by source file, or by the values
of a field in `corpus.keep_fields`, such as the language. No text or token is read for that. The groups were counted
during tokenizing, and are added up here from the receipts of the snapshot's units of work. If the receipts lack them,
folders and files still have most of their figures in sources.parquet.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import pyarrow as pa

from pipeline.errors import ConfigError, DamagedError
from pipeline.output.columns import ROW_COLUMNS
from pipeline.output.receipts import read_receipts, receipt_path
from pipeline.output.snapshot import SOURCES, Snapshot
from pipeline.stats.counts import GroupCounts, Groupings
from pipeline.stats.groups import MAX_GROUPS
from pipeline.stats.model import Headline, Stats
from pipeline.stats.sources import by_folder, ratio, read_sources


class Group(msgspec.Struct, kw_only=True):
    """One output's figures for one group of documents."""

    name: str
    documents: int
    tokens: int
    text_bytes: int
    bytes_per_token: float
    unk_rate: float  # the share of its tokens that stand for text which the tokenizer cannot spell
    text_lost: float | None  # the share of `text_bytes` that the tokens do not give back; None if it was not counted
    # These two are counted only on a sample, and are None for an output.
    tokens_per_word: float | None = None  # a word is a run of characters without whitespace
    whitespace_share: float | None = None  # the share of its tokens that are whitespace alone
    over_best: float = 0.0  # how many more tokens it has than in the best column, where 0.25 means 25%

    @classmethod
    def of(cls, name: str, counts: GroupCounts) -> "Group":
        return cls(
            name=name,
            documents=counts.documents,
            tokens=counts.tokens,
            text_bytes=counts.text_bytes,
            bytes_per_token=ratio(counts.text_bytes, counts.tokens),
            unk_rate=ratio(counts.unk_tokens, counts.tokens),
            # Bytes are lost from the normalized text, which can be longer than the original.
            text_lost=min(ratio(counts.lost_bytes, counts.text_bytes), 1.0),
        )


class Piece(msgspec.Struct):
    """The text of one token, or of several that share the bytes of a character."""

    text: str
    tokens: int


class Example(msgspec.Struct):
    """A line of text, and how one tokenizer cuts it."""

    title: str  # "Code", "Numbers" or the name of a script
    text: str
    pieces: list[Piece]


class Compared(Headline, kw_only=True):
    """One column of a comparison: its headline figures, and these."""

    dir: str  # the output's folder, or the candidate as the user named it
    snapshot: int | None  # None for a candidate
    tokenizer: str  # where the tokenizer came from
    vocabulary: int  # its number of entries
    coverage: float  # the share of those that occur
    # The shares of the spot-checked documents whose text, or whose whitespace, changes in encoding and decoding.
    documents_losing_text: float
    documents_losing_whitespace: float
    over_best: float = 0.0  # as in `Group`, for all documents
    groups: list[Group] = msgspec.field(default_factory=list)
    # Only a candidate has these: the text in the sample and in the entire corpus, and the example lines.
    sample_bytes: int | None = None
    corpus_bytes: int | None = None
    examples: list[Example] = msgspec.field(default_factory=list)

    @classmethod
    def of(cls, stats: Stats, *, dir: str, snapshot: int | None, tokenizer: str) -> "Compared":
        return cls(
            dir=dir,
            snapshot=snapshot,
            tokenizer=tokenizer,
            vocabulary=stats.vocabulary.size,
            coverage=stats.vocabulary.coverage,
            documents_losing_text=stats.estimates.other_loss.share,
            documents_losing_whitespace=stats.estimates.whitespace_loss.share,
            **msgspec.structs.asdict(stats.headline()),
        )

    @property
    def loses_text(self) -> bool:
        return bool(self.documents_losing_text) or any(group.text_lost for group in self.groups)


def rank(columns: list[Compared]) -> None:
    """Fill in `over_best`, for the columns and for each of their groups. The best is the one with the fewest tokens."""
    _set_over_best(columns)
    groups_by_name = defaultdict(list)
    for column in columns:
        for group in column.groups:
            groups_by_name[group.name].append(group)
    for groups in groups_by_name.values():
        _set_over_best(groups)


def _set_over_best(rivals: Sequence[Compared | Group]) -> None:
    fewest = min(rival.tokens for rival in rivals)
    for rival in rivals:
        rival.over_best = (rival.tokens - fewest) / max(fewest, 1)


class _GroupsOfUnit(msgspec.Struct):
    """The one field of a receipt's counts that is needed here. The decoder skips the others, which are large."""

    groups: Groupings = {}


def groups_of(snapshot: Snapshot, by: str) -> list[Group]:
    """Return a snapshot's groups. `by` is "folder", "source" or the name of a kept field."""
    root = snapshot.storage.root
    kept_fields = _kept_fields(snapshot)
    choices = ["folder", "source", *kept_fields]
    if by not in choices:
        raise ConfigError(
            f"compare.by={by} is not a way to group the documents of {root}.",
            f"Choose {', '.join(choices)}, or tokenize with the field in corpus.keep_fields.",
        )
    counts_by_name = _counts_from_receipts(snapshot, by)
    if counts_by_name is not None:
        return [Group.of(name, counts) for name, counts in sorted(counts_by_name.items())]
    if by in kept_fields:
        raise ConfigError(
            f"{root} has no counts by {by}. Either that field has long values or more than {MAX_GROUPS} different "
            "ones, or an earlier release made the output.",
            "Choose a field with a few short values, such as a language, or tokenize into a new output.dir.",
        )
    return _groups_from_sources(snapshot, by)


def _kept_fields(snapshot: Snapshot) -> list[str]:
    """Return the string columns that the user kept from the corpus, as opposed to those that every row has."""
    return [field.name for field in snapshot.schema if pa.types.is_string(field.type) and field.name not in ROW_COLUMNS]


def _counts_from_receipts(snapshot: Snapshot, by: str) -> dict[str, GroupCounts] | None:
    """Add up each group over all units. Return None if any unit did not count this grouping."""
    storage = snapshot.storage
    totals = defaultdict[str, GroupCounts](GroupCounts)
    for unit_id, receipt in read_receipts(storage, snapshot.manifest.units):
        if receipt is None:
            raise DamagedError(
                f"{storage.root}/{receipt_path(unit_id)} is missing or corrupt.", "Run `tokenmill verify`."
            )
        if not receipt.has_counts:
            return None
        if not receipt.parts:  # a unit without documents has no groups
            continue
        groups = msgspec.json.decode(receipt.counts, type=_GroupsOfUnit).groups.get(by)
        if groups is None:
            return None
        for name, counts in groups.items():
            totals[name].add(counts)
    return totals


def _groups_from_sources(snapshot: Snapshot, by: str) -> list[Group]:
    sources = read_sources(snapshot.read(SOURCES))
    if by == "folder":
        sources = by_folder(sources)
    groups = []
    for source in sources:
        if source.documents:
            counts = GroupCounts(source.documents, source.tokens, source.text_bytes, source.unk_tokens)
            groups.append(msgspec.structs.replace(Group.of(source.source, counts), text_lost=None))
    return groups
