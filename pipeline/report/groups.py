"""Add up what the receipts of a snapshot say of one way to group its documents."""

from collections import defaultdict

import msgspec
import pyarrow as pa

from pipeline.errors import ConfigError, DamagedError
from pipeline.report.comparison import Group
from pipeline.stats.counts import GroupCounts, Groupings
from pipeline.stats.groups import MOST_GROUPS, text_lost
from pipeline.stats.sources import by_folder, ratio, read_sources
from pipeline.store.columns import ROW_COLUMNS
from pipeline.store.receipts import read_receipts, receipt_path
from pipeline.store.snapshot import SOURCES, Snapshot


class _Grouped(msgspec.Struct):
    groups: Groupings = {}


def groups_of(snapshot: Snapshot, by: str) -> list[Group]:
    root = snapshot.storage.root
    kept = [field.name for field in snapshot.schema if pa.types.is_string(field.type) and field.name not in ROW_COLUMNS]
    if by not in ("folder", "source", *kept):
        raise ConfigError(
            f"compare.by={by} names no grouping of {root}.",
            f"Choose {', '.join(['folder', 'source', *kept])}, or tokenize with the field in corpus.keep_fields.",
        )
    if (counted := _from_receipts(snapshot, by)) is not None:
        return [_group(name, own, ratio(text_lost(own), own.text_bytes)) for name, own in sorted(counted.items())]
    if by in kept:
        raise ConfigError(
            f"{root} has no counts by {by}. That field has long values or more than {MOST_GROUPS} of them, "
            "or an earlier release made the output.",
            "Choose a field such as a language, or tokenize into a new output.dir.",
        )
    files = read_sources(snapshot.read(SOURCES))
    return [
        _group(file.source, GroupCounts(file.documents, file.tokens, file.text_bytes, file.unk_tokens), None)
        for file in (by_folder(files) if by == "folder" else files)
        if file.documents
    ]


def _from_receipts(snapshot: Snapshot, by: str) -> dict[str, GroupCounts] | None:
    storage, ids, totals = snapshot.storage, snapshot.manifest.units, defaultdict[str, GroupCounts](GroupCounts)
    for id, receipt in read_receipts(storage, ids):
        if receipt is None:
            raise DamagedError(f"{storage.root}/{receipt_path(id)} is missing or corrupt.", "Run `tokenmill verify`.")
        if not receipt.has_counts:
            return None
        groups = msgspec.json.decode(receipt.counts, type=_Grouped).groups.get(by) if receipt.parts else {}
        if groups is None:
            return None
        for name, counts in groups.items():
            totals[name].add(counts)
    return totals


def _group(name: str, counts: GroupCounts, lost: float | None) -> Group:
    return Group(
        name=name,
        documents=counts.documents,
        tokens=counts.tokens,
        text_bytes=counts.text_bytes,
        bytes_per_token=ratio(counts.text_bytes, counts.tokens),
        unk_rate=ratio(counts.unk_tokens, counts.tokens),
        text_lost=lost,
    )
