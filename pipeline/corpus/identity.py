"""How a document is recognised: by purge, by exact deduplication and by the validation split.

A document has three kinds of identity. Each survives a change that the others do not.

    Kind     What it is                                     Survives                      Used by
    name     its id or, without one, its file and row       an edit, another tokenizer    purge, the split
    text     the text as it is read from the corpus         a new id, another tokenizer   purge
    tokens   what the output stores in place of the text    a new id, losing the corpus   purge, dedup, the split

Outputs and packs store hashes of these, so no function in this file may ever change its result.
"""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from pipeline.arrays import Ragged
from pipeline.corpus.batch import Batch
from pipeline.storage.sealed import checksum_of

_MASKED_PREFIX = "masked-id:"
NameKind = Literal["id", "file", "row"]
# Checksums of texts or of token sequences, each with the length of what was hashed. With the lengths, a search for
# copies has to hash only the few documents that are just as long.
Checksums = dict[str, int]


class Name(NamedTuple):
    """A string that stands for a document in a blocklist."""

    value: str
    kind: NameKind


def names_of(id: str | None, source: str, row: int) -> list[Name]:
    """Return the names of a document: its id or, if it has none, both `a.jsonl:12` and `a.jsonl`."""
    if id:
        return [Name(id.strip(), "id")]
    return [Name(f"{source}:{row}", "row"), Name(source, "file")]


def name_hash(name: str) -> str:
    """Return the hash that the ledger and the receipts store in place of a name."""
    if name.startswith(_MASKED_PREFIX):
        return name.removeprefix(_MASKED_PREFIX)
    return xxhash.xxh3_128_hexdigest(name.encode())


def masked_id(id: str) -> str:
    """Return what the output stores for an id that holds personal data. It has the same `name_hash` as the id."""
    return _MASKED_PREFIX + name_hash(id.strip())


def texts_of(batch: Batch) -> Ragged:
    """Return the UTF-8 text of each document. The fields of a pair or a conversation are joined."""
    return Ragged.side_by_side([Ragged.of(column) for column in batch.texts])


def checksum_at(rows: Ragged, index: int) -> str:
    """Return the checksum of one row, which is a text or a sequence of tokens."""
    return checksum_of([rows[index].tobytes()])


def checksums_at(rows: Ragged, index: int) -> Checksums:
    """Return the checksum of one row together with its length."""
    return {checksum_at(rows, index): len(rows[index])}


def checksums_by_length(rows: Ragged, lengths: Collection[int]) -> Iterator[tuple[int, str]]:
    """Yield the index and the checksum of each row that has one of these lengths."""
    candidates = np.flatnonzero(np.isin(rows.lengths, list(lengths)))
    for index in candidates.tolist():
        yield index, checksum_at(rows, index)
