"""How a document is recognised again: by a takedown, by exact deduplication and by the validation split.

A *takedown* keeps a listed document out of an output for good. The *split* holds documents out of a pack's training
rows, and must still know them after a refresh.

A document has three kinds of identity. Each survives a change that the others do not, so none can be dropped.

    Kind     What it is                                     Survives                       Used by
    name     its id or, without one, its file and row       an edit, another tokenizer     takedowns, the split
    text     the text as it is read from the corpus         a new name, another tokenizer  takedowns
    tokens   what the output stores in place of the text    a new name, losing the corpus  takedowns, dedup, the split

One kind can be hashed in several ways. A takedown stores 128-bit hashes of exactly what a user lists or a part holds.
Dedup and the split compare a row's *contents*: its tokens without the BOS and EOS around them or, for a conversation, a
hash of it (see `RowReader.contents` in `encode/reader.py`). So they work across the outputs of a mix. The split handles
every document, so it uses 64-bit *keys* that NumPy can compute and sort.

Outputs and packs store all these hashes, so no function in this file may ever change its result.
"""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.read.batch import Batch
from pipeline.storage.sealed import checksum_of

# Stands before the hash that is stored in place of an id with personal data.
MASKED_PREFIX = "masked-id:"
NameKind = Literal["id", "file", "row"]
# Checksums of texts or of token sequences, each with the length of what was hashed. With the lengths, a search for
# copies has to hash only the few documents that are just as long.
Checksums = dict[str, int]
# Stands in for a key that a document does not have.
NO_KEY = 0
# Each sort of key has its own seed, so that all of them can be kept in one sorted array. The seed 5 is taken by
# `selection/sources.py`.
_CONTENT_SEED = 1
_ID_SEED = 2
_FILE_OF_ID_SEED = 3
_FILE_OF_ROW_SEED = 4
_MIX_SOURCE_SEED = 6


# For takedowns


class Name(NamedTuple):
    """A string that stands for a document in a blocklist."""

    value: str
    kind: NameKind


def names_of(id: str | None, source: str, row: int) -> list[Name]:
    """Return the names of a document: its id or, if that is missing or blank, both `a.jsonl:12` and `a.jsonl`."""
    if id and id.strip():
        return [Name(id.strip(), "id")]
    return [Name(f"{source}:{row}", "row"), Name(source, "file")]


def name_hash(name: str) -> str:
    """Return the hash that the ledger and the receipts store in place of a name."""
    if name.startswith(MASKED_PREFIX):
        return name.removeprefix(MASKED_PREFIX)
    return xxhash.xxh3_128_hexdigest(name.encode())


def masked_id(id: str) -> str:
    """Return what the output stores for an id that holds personal data: a prefix, and the id's hash.

    `name_hash` only takes that prefix off again, so a blocklist that has the id still finds the document.
    """
    return MASKED_PREFIX + name_hash(id.strip())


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


# For exact deduplication


def content_hashes(contents: pa.Array) -> pa.Array:
    """Return a 128-bit hash of each document's contents. Documents with equal hashes are exact copies."""
    digests = b"".join(map(xxhash.xxh3_128_digest, contents.to_pylist()))
    offsets = np.arange(0, len(digests) + 1, 16)
    return Ragged(np.frombuffer(digests, np.uint8), offsets).as_binary()


# For the validation split


def holdout_keys(rows: pa.RecordBatch, contents: pa.Array, mix_source: str, *, by_position: bool) -> pa.RecordBatch:
    """Return the keys by which a pack remembers that it has held these rows out. One match is enough.

    Take the document with the id 7, in row 3 of `a.jsonl`, in the output that a mix calls `web` (the `mix_source`):

        Key       Is a hash of       Is needed where
        content   its contents       it has no id, or gets another
        id        7                  it is edited, or moves to another file
        place     a.jsonl, 7         ids repeat, as when each file numbers its records from 1
        member    web, a.jsonl, 7    file names repeat too, in the several outputs of a mix
        position  a.jsonl, row 3     `by_position` is set. Earlier releases knew conversations by this key alone.

    A document without an id has `NO_KEY` for `id`, `place` and `member`. The exception is the first row of a file,
    which for a text file is all of it. Its `place` is its position.
    """
    positions = position_keys(rows)
    ids = _id_keys(rows)
    places = _with_file(rows, ids)
    starts_a_file = arrays.nulls(rows["id"]) & (arrays.view(rows["row"]) == 0)
    places[starts_a_file] = positions[starts_a_file]
    source_key = arrays.row_hashes(arrays.strings([mix_source]), _MIX_SOURCE_SEED)
    keys = {
        "content": arrays.row_hashes(contents, _CONTENT_SEED),
        "id": ids,
        "place": places,
        "member": np.where(places == NO_KEY, NO_KEY, arrays.scramble(places + source_key)),
        "position": positions if by_position else np.full(len(rows), NO_KEY, np.uint64),
    }
    return arrays.record_batch({name: arrays.numbers(values) for name, values in keys.items()})


def position_keys(rows: pa.RecordBatch) -> Ints:
    """Return the key of each row's file and row number. A mix also draws its documents by this key."""
    return arrays.scramble(_file_keys(rows, _FILE_OF_ROW_SEED) + arrays.view(rows["row"]).astype(np.uint64))


def id_in_file_keys(rows: pa.RecordBatch) -> Ints:
    """Return the key of each row's id together with its file, or `NO_KEY` for a row without an id."""
    return _with_file(rows, _id_keys(rows))


def _with_file(rows: pa.RecordBatch, id_keys: Ints) -> Ints:
    keys = arrays.scramble(id_keys + _file_keys(rows, _FILE_OF_ID_SEED))
    keys[arrays.nulls(rows["id"])] = NO_KEY
    return keys


def _id_keys(rows: pa.RecordBatch) -> Ints:
    keys = np.full(len(rows), NO_KEY, np.uint64)
    with_id = np.flatnonzero(~arrays.nulls(rows["id"]))
    if len(with_id):
        keys[with_id] = arrays.row_hashes(Ragged.of(rows["id"]).take(with_id).as_binary(), _ID_SEED)
    return keys


def _file_keys(rows: pa.RecordBatch, seed: int) -> Ints:
    """Return the hash of each row's file name. Each distinct name is hashed once."""
    files = rows["source"].dictionary_encode()
    hashes = arrays.row_hashes(Ragged.of(files.dictionary).as_binary(), seed)
    return hashes[arrays.view(files.indices)]
