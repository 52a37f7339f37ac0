"""The figures by which `tokenmill compare` sets outputs side by side. The field names are those of its JSON.

With `compare.by`, each output is also broken down into *groups*: by top-level folder, by source file, or by the values
of a kept field such as the language. No text or token is read for that. The groups were counted during tokenizing, and
are added up here from the receipts of the snapshot's units of work. If the receipts lack them, folders and files still
have most of their figures in sources.parquet.
"""

from collections import defaultdict

import msgspec
import pyarrow as pa

from pipeline.errors import ConfigError, DamagedError
from pipeline.output.columns import ROW_COLUMNS
from pipeline.output.receipts import read_receipts, receipt_path
from pipeline.output.snapshot import SOURCES, Snapshot
from pipeline.stats.counts import GroupCounts, Groupings
from pipeline.stats.groups import MAX_GROUPS
from pipeline.stats.model import Headline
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


class Compared(Headline, kw_only=True):
    """One output's column in a comparison: its headline figures, and these."""

    dir: str  # the output's folder
    snapshot: int
    tokenizer: str  # where the tokenizer came from
    vocabulary: int  # its number of entries
    coverage: float  # the share of those that occur
    documents_losing_text: float  # the share of sampled documents whose text changes in encoding and decoding
    groups: list[Group] = msgspec.field(default_factory=list)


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
        return [
            _group(name, counts, text_lost=ratio(counts.lost_bytes, counts.text_bytes))
            for name, counts in sorted(counts_by_name.items())
        ]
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
            groups.append(_group(source.source, counts, text_lost=None))
    return groups


def _group(name: str, counts: GroupCounts, text_lost: float | None) -> Group:
    return Group(
        name=name,
        documents=counts.documents,
        tokens=counts.tokens,
        text_bytes=counts.text_bytes,
        bytes_per_token=ratio(counts.text_bytes, counts.tokens),
        unk_rate=ratio(counts.unk_tokens, counts.tokens),
        text_lost=text_lost,
    )
